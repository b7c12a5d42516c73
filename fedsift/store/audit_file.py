"""The owner of a site's audit.csv, which holds a person's decisions.

Whoever writes the file does so through `AuditFile`, which replaces only what it has read.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from filelock import FileLock, Timeout

from fedsift.core.decisions import Decisions
from fedsift.core.errors import InputError, StoreError
from fedsift.data.decisions.audit_cells import (
    COLUMNS,
    DECISION_WORDS,
    KEY_COLUMNS,
    is_decided,
    numbers_in,
    read_copies,
    saved_copies,
)
from fedsift.data.decisions.decision_reader import DecisionReader
from fedsift.data.decisions.spreadsheets import as_saved, unprotected
from fedsift.data.labels.coding import label_key
from fedsift.data.site_data import SiteData
from fedsift.store.audit_table import CLASS_COLUMNS, audit_csv, row_keys, with_numbers
from fedsift.store.files import PRIVATE_FILE, unbatched_writes, write_durably

LOCK_FILE = ".review.lock"
_LOCK_SECONDS = 30


class Conflict(StoreError):
    """Somebody has changed a decision that the writer has not seen."""


@dataclass(frozen=True)
class AuditContents:
    """What a site's audit files hold, for its n rows."""

    cells: pd.DataFrame  # those of audit.csv, by place, with each decision as it was written
    decisions: Decisions  # of all saved copies
    copies: dict[int, str]  # by place, the other file that holds a decision on that row

    @property
    def added_columns(self) -> pd.DataFrame:
        """Those that a person has added, such as remarks."""
        return self.cells.drop(columns=list(COLUMNS), errors="ignore")


class AuditFile:
    """A site's audit.csv, with any copy that a spreadsheet has saved beside it."""

    def __init__(self, path: Path, site: SiteData, classes: list[str]) -> None:
        self.path = path
        self._site = site
        self._classes = classes
        self._version_read: object = None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep fedsift's other processes from writing. A spreadsheet knows of no lock."""
        lock = FileLock(self.path.with_name(LOCK_FILE), _LOCK_SECONDS, mode=PRIVATE_FILE)
        try:
            with lock:
                yield
        except Timeout:
            raise StoreError(f"Another review is writing to {self.path.parent}.") from None

    def has_changed(self) -> bool:
        """Say whether the files are no longer those that were last read or written."""
        return self._version() != self._version_read

    def read(self, as_audited: pd.DataFrame) -> AuditContents:
        """Read the files.

        Args:
            as_audited: The site's `audit_table` by place, for any rows and columns that a
                spreadsheet has lost.

        Raises:
            InputError: A decision cannot be applied to its row.
        """
        site = self._site
        version = self._version()
        copies = read_copies(self.path)
        if not copies:
            raise InputError(f"{self.path} is gone.")
        evidence = site.decisions.undone(site.evidence) if site.decisions else site.evidence
        reader = DecisionReader([copies], row_keys(site), evidence, self._classes)

        saved = copies[0].cells
        lines = reader.lines[: len(saved)]
        saved = saved.assign(decision=saved["decision"].where(lines["decided"], ""))
        kept = lines[lines["place"] >= 0].sort_values("decided", ascending=False, kind="stable")
        kept = kept.drop_duplicates("place")
        saved = saved.loc[kept.index].set_axis(kept["place"].to_numpy())

        cells = as_audited.copy()
        for name in saved.columns.difference(KEY_COLUMNS, sort=False):
            column = saved[name]
            if name in CLASS_COLUMNS:
                column = column.map({cell: reader.class_name(cell) for cell in column.unique()})
            cells[name] = column.reindex(cells.index).fillna(cells.get(name, ""))

        others = reader.lines[len(copies[0].cells) :].query("decided")
        self._version_read = version
        return AuditContents(
            cells, reader.decisions, dict(zip(others["place"], others["path"], strict=True))
        )

    def replace(self, cells: pd.DataFrame) -> None:
        """Write audit.csv's cells, which are on disk on return. Call it inside `locked`.

        Raises:
            Conflict: A file has been saved since it was read.
        """
        order = np.argsort(-numbers_in(cells, "suspicion"), kind="stable")
        text = audit_csv(cells.iloc[order], self._classes)
        if self.has_changed():
            raise Conflict(f"{self.path} has just been saved by another program. Try again.")
        with unbatched_writes():
            write_durably(self.path, text)
        self._version_read = self._version()

    def _version(self) -> object:
        statuses = {copy.name: copy.stat() for copy in saved_copies(self.path)}
        return {name: (s.st_ino, s.st_mtime_ns, s.st_size) for name, s in statuses.items()}


def read_audit(path: Path) -> pd.DataFrame:
    """Return a site's audit as `Run.audits` gives it, with the decisions of all saved copies.

    Raises:
        InputError: A copy cannot be read, or decides a row differently.
    """
    first, *others = read_copies(path)
    table = _plain_cells(first.cells)
    keys = [name for name in ("file", "row") if name in table]
    for other in others:
        if not {*keys, "decision"} <= set(other.cells):
            raise InputError(f"{other.path} lacks the columns of {first.path.name}.")
        decided = _plain_cells(other.cells).query("decision != ''").drop_duplicates(keys)
        copy = table[keys].merge(decided, how="left").fillna("")
        both = (table["decision"] != "") & (copy["decision"] != "")
        for row in table["row"][both & (_meanings(table) != _meanings(copy))]:
            raise InputError(f"{first.path} and {other.path.name} decide row {row} differently.")
        table["decision"] = table["decision"].where(table["decision"] != "", copy["decision"])
    return with_numbers(table)


def _plain_cells(cells: pd.DataFrame) -> pd.DataFrame:
    """Return the cells with no brackets around classes, and no marks in empty decisions."""
    names = cells.columns.intersection([*CLASS_COLUMNS, "decision"])
    cells = cells.assign(**{name: cells[name].map(unprotected) for name in names})
    if "decision" in cells:
        decided = is_decided(cells, cells["suggested"].unique())
        cells["decision"] = cells["decision"].where(decided, "")
    return cells


def _meanings(cells: pd.DataFrame) -> pd.Series:
    """Return each decision so that equal ones are spelled alike, as ``keep`` and its class."""
    decisions = cells["decision"].map(label_key)
    for word, column in DECISION_WORDS.items():
        decisions = decisions.mask(decisions == word, cells[column].map(label_key))
    return decisions.map(lambda cell: as_saved(cell) or cell)
