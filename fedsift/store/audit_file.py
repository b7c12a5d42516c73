"""Read and replace a site's audit.csv, without losing a person's decisions.

People edit the file in spreadsheets while fedsift may also write it. `AuditFile` therefore replaces
only a version that it has read.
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
    """Somebody has saved a change that the writer has not seen."""


@dataclass(frozen=True)
class AuditContents:
    """What audit.csv and its saved copies hold, for a site's n rows.

    A row's place is its index among the site's rows, from 0 to n - 1.

    Attributes:
        cells: The cells of audit.csv, indexed by place, with each decision as it was written.
        decisions: The decisions in all of the files.
        copies: For each place that a copy decides, the path of that copy.
    """

    cells: pd.DataFrame
    decisions: Decisions
    copies: dict[int, str]

    @property
    def added_columns(self) -> pd.DataFrame:
        """The columns that a person has added, such as remarks."""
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
        """Keep fedsift's other processes from writing. Spreadsheets ignore this lock."""
        lock = FileLock(self.path.with_name(LOCK_FILE), _LOCK_SECONDS, mode=PRIVATE_FILE)
        try:
            with lock:
                yield
        except Timeout:
            raise StoreError(f"Another review is writing to {self.path.parent}.") from None

    def has_changed(self) -> bool:
        """Say whether any file has changed since it was last read or written here."""
        return self._version() != self._version_read

    def read(self, as_audited: pd.DataFrame) -> AuditContents:
        """Read audit.csv and its copies, and match their lines to the site's rows.

        Args:
            as_audited: The site's `audit_table`, sorted by place. It supplies any rows and columns
                that a spreadsheet has lost.

        Raises:
            InputError: The file is missing, or a decision cannot be applied to its row.
        """
        version = self._version()
        copies = read_copies(self.path)
        if not copies:
            raise InputError(f"{self.path} is gone.")

        site = self._site
        evidence = site.decisions.undone(site.evidence) if site.decisions else site.evidence
        reader = DecisionReader([copies], row_keys(site), evidence, self._classes)
        # The reader lists the lines of audit.csv first, and then those of the other copies.
        main_cells = copies[0].cells
        main_lines = reader.lines[: len(main_cells)]
        decided_elsewhere = reader.lines[len(main_cells) :].query("decided")

        saved = _index_by_place(main_cells, main_lines)
        cells = as_audited.copy()
        for name in saved.columns.difference(KEY_COLUMNS, sort=False):
            column = saved[name]
            if name in CLASS_COLUMNS:
                column = column.map({cell: reader.class_name(cell) for cell in column.unique()})
            cells[name] = column.reindex(cells.index).fillna(cells.get(name, ""))

        self._version_read = version
        paths = dict(zip(decided_elsewhere["place"], decided_elsewhere["path"], strict=True))
        return AuditContents(cells, reader.decisions, copies=paths)

    def replace(self, cells: pd.DataFrame) -> None:
        """Write audit.csv at once and durably, most suspect row first. Call it inside `locked`.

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
        """Return a value that changes whenever one of the files is saved, added or removed."""
        version = {}
        for copy in saved_copies(self.path):
            status = copy.stat()
            version[copy.name] = (status.st_ino, status.st_mtime_ns, status.st_size)
        return version


def _index_by_place(cells: pd.DataFrame, lines: pd.DataFrame) -> pd.DataFrame:
    """Return a file's cells with one line for each of the site's rows that it lists.

    Args:
        cells: The file's cells.
        lines: For each of its lines, ``place`` (negative if it matches no row) and ``decided``.
            Of several lines for one row, the first with a decision is used.
    """
    cells = cells.assign(decision=cells["decision"].where(lines["decided"], ""))
    matched = lines[lines["place"] >= 0]
    decided_first = matched.sort_values("decided", ascending=False, kind="stable")
    chosen = decided_first.drop_duplicates("place")
    return cells.loc[chosen.index].set_axis(chosen["place"].to_numpy())


def read_audit(path: Path) -> pd.DataFrame:
    """Return a site's audit as `Run.audits` gives it, with the decisions of all saved copies.

    Raises:
        InputError: A copy cannot be read, or decides a row differently.
    """
    main, *copies = read_copies(path)
    table = _plain_cells(main.cells)
    keys = [name for name in ("file", "row") if name in table]
    for copy in copies:
        if not {*keys, "decision"} <= set(copy.cells):
            raise InputError(f"{copy.path} lacks the columns of {main.path.name}.")
        decided = _plain_cells(copy.cells).query("decision != ''").drop_duplicates(keys)
        aligned = table[keys].merge(decided, how="left").fillna("")

        has_decision = table["decision"] != ""
        decided_in_both = has_decision & (aligned["decision"] != "")
        differs = _canonical_decisions(table) != _canonical_decisions(aligned)
        conflicts = table["row"][decided_in_both & differs]
        if len(conflicts):
            row = conflicts.iloc[0]
            raise InputError(f"{main.path} and {copy.path.name} decide row {row} differently.")
        table["decision"] = table["decision"].where(has_decision, aligned["decision"])
    return with_numbers(table)


def _plain_cells(cells: pd.DataFrame) -> pd.DataFrame:
    """Remove the brackets that protect class names, and blank the cells that decide nothing."""
    names = cells.columns.intersection([*CLASS_COLUMNS, "decision"])
    cells = cells.assign(**{name: cells[name].map(unprotected) for name in names})
    if "decision" in cells:
        decided = is_decided(cells, cells["suggested"].unique())
        cells["decision"] = cells["decision"].where(decided, "")
    return cells


def _canonical_decisions(cells: pd.DataFrame) -> pd.Series:
    """Spell equal decisions alike. For example, ``keep`` becomes the name of the given class."""
    decisions = cells["decision"].map(label_key)
    for word, column in DECISION_WORDS.items():
        decisions = decisions.mask(decisions == word, cells[column].map(label_key))
    return decisions.map(lambda cell: as_saved(cell) or cell)
