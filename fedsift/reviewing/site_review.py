"""One site under review. Its audit.csv is the only record of decisions, as with a spreadsheet."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
from filelock import FileLock, Timeout

from fedsift.core.decisions import Decisions
from fedsift.core.errors import InputError, StoreError
from fedsift.core.evidence import NO_LABEL
from fedsift.data.cells import Values, folded
from fedsift.data.decisions import COLUMNS, DecisionReader, numbers_in, read_listed
from fedsift.data.images import Picture
from fedsift.data.site_data import SiteData
from fedsift.methods.audit import decide
from fedsift.methods.sampling import Estimate, sample_weights
from fedsift.methods.teaching import Correction, JudgedRows
from fedsift.reviewing.reasons import Signs
from fedsift.store.audit_file import audit_table, decision_words, row_keys, write_audit
from fedsift.store.review_file import load_review
from fedsift.store.site_folder import SiteFolder

_NUMBERS = ("confidence", "suspicion", "ask", "chance", "weight")
_LOCK_SECONDS = 30


class Conflict(Exception):
    """A row's decision is no longer the one that the reviewer saw."""


class SiteReview:
    """``table`` has audit.csv's cells by place at the site, and ``numbers`` the numeric ones."""

    def __init__(self, folder: SiteFolder) -> None:
        self.folder, self.stored = folder, load_review(folder.review_path)
        self.name, self.classes = self.stored.site.name, self.stored.classes
        self.beliefs = self.stored.grounds.beliefs
        self._loaded = folder.review_path.stat().st_mtime_ns
        self._version: object = None
        site = self.stored.site
        self._before = site.decisions.undone(site.evidence) if site.decisions else site.evidence

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other pages from writing, and take up what they or a spreadsheet have written."""
        try:
            with FileLock(self.folder.path / ".review.lock", _LOCK_SECONDS):
                self.refresh()
                yield
        except Timeout:
            raise StoreError(f"Another review is writing to {self.folder.path}.") from None

    def refresh(self) -> None:
        if self.folder.review_path.stat().st_mtime_ns != self._loaded:
            raise InputError(f"{self.folder.path} holds another run now. Start the review again.")
        if (version := self._version_on_disk()) == self._version:
            return
        rows = read_listed(path := self.folder.audit_path, self.classes)
        (reader := DecisionReader(row_keys(self.stored.site), self._before, self.classes)).add(
            rows, path
        )
        places = reader.places(rows, path)
        rows = rows.set_axis(places)[(places >= 0) & ~pd.Index(places).duplicated()]
        table = self._as_audited.copy()  # for any rows and columns that a spreadsheet has lost
        for name in [name for name in rows if name not in ("row", "id", "file", "image", "site")]:
            table[name] = rows[name].reindex(table.index).fillna(table.get(name, ""))
        self._answers, self._before = reader.decisions.answers, reader.decisions.before
        self.table = table.assign(decision=decision_words(self._answers, self.classes))
        self.numbers: dict[str, Values] = {name: numbers_in(table, name) for name in _NUMBERS}
        self._version = version

    @property
    def decisions(self) -> Decisions:
        answered, numbers = self._answers != NO_LABEL, self.numbers
        earlier = numbers["weight"] * answered
        weights = sample_weights(earlier, numbers["ask"], numbers["chance"], answered)
        return Decisions(self._answers, self._before, weights.astype(np.float64))

    @property
    def site(self) -> SiteData:
        """The site's rows, with the decisions as they stand."""
        decisions = self.decisions
        return replace(
            self.stored.site, evidence=decisions.applied(self._before), decisions=decisions
        )

    def decide(self, answers: dict[int, int], was: dict[int, int] | None = None) -> None:
        """Store answers by place, which are on disk on return. ``was`` is what the person saw."""
        with self.held():
            if any(self._answers[place] != answer for place, answer in (was or {}).items()):
                raise Conflict("Somebody else has just changed the decision on this row.")
            table, places, new = self.table.copy(), list(answers), np.array([*answers.values()])
            table.loc[places, "decision"] = decision_words(new, self.classes)
            # Those of an earlier run stand in the file as given, and may now be taken back.
            table.loc[places, "given"] = table.loc[places, "original"]
            order = np.argsort(-self.numbers["suspicion"], kind="stable")
            write_audit(self.folder.audit_path, table.iloc[order])
            self.table, self._answers[places], self._version = table, new, self._version_on_disk()

    def opinions(self) -> pd.DataFrame:
        """Return each row's verdict. Where that only repeats a decision, the belief without it."""
        table, posterior = self.table, self.beliefs.posterior
        asked, single = self.numbers["ask"] > 0, self._before.sum(1) == 1
        own = {
            "suggested": np.array(self.classes, object)[posterior.argmax(1)],
            "confidence": posterior.max(1),
            "suspicion": (posterior * ~self._before).sum(1) * single,
        }
        listed = {"suggested": table["suggested"], **self.numbers}
        columns = {name: np.where(asked, listed[name], each) for name, each in own.items()}
        shown = table[["row", "original", "action", "decision"]]
        return shown.assign(**columns, answer=self._answers)

    def lesson(self, part: float) -> JudgedRows:
        """Return the rows with their decisions. ``part`` is their share of all under review."""
        grounds = self.stored.grounds
        return replace(grounds.rows, part=part).with_decisions(self.decisions, ~grounds.seen)

    def believe(self, rows: JudgedRows, correction: Correction) -> None:
        self.beliefs = self.stored.grounds.beliefs.taught(rows, correction)

    def write_verdicts(self) -> None:
        """Write the site's files anew, with a new queue. Call it inside `held`."""
        site, stored = self.site, self.stored
        verdicts = decide(self.beliefs, site.evidence, site.decisions, stored.seed, self.name)
        added = self.table.drop(columns=list(COLUMNS), errors="ignore")
        self.folder.write_verdicts(site, self.classes, verdicts, stored.left, stored.alone, added)
        self.refresh()

    def noise(self) -> Estimate:
        return self.beliefs.noise(self.site.evidence, self.decisions)

    @cached_property
    def cells(self) -> pa.Table:
        """The user's own rows, by place."""
        assert self.stored.site.sheet
        return self.stored.site.sheet.take(np.arange(len(self._before)))

    @cached_property
    def signs(self) -> Signs:
        return Signs(self.cells, self.stored.columns)

    @property
    def has_images(self) -> bool:
        return bool(self.stored.site.sheet and self.stored.site.sheet.image)

    def shown(self, place: int, most: int | None = None) -> dict[str, object]:
        """Return a row's cells but for its label and picture; with ``most``, so many features."""
        sheet, features = self.stored.site.sheet, set(map(folded, self.stored.columns))
        assert sheet
        hidden = sheet.label, None if sheet.paths else sheet.image
        names = [name for name in self.cells.column_names if name not in hidden]
        names = [name for name in names if folded(name) in features][:most] if most else names
        return {name: self.cells[name][place].as_py() for name in names}

    def picture(self, place: int) -> Picture | None:
        sheet = self.stored.site.sheet
        if not (sheet and sheet.image):
            return None
        return sheet.paths[place] if sheet.paths else self.cells[sheet.image][place].as_py()

    @cached_property
    def _as_audited(self) -> pd.DataFrame:
        site, stored = self.stored.site, self.stored
        verdicts = decide(
            stored.grounds.beliefs, site.evidence, site.decisions, stored.seed, self.name
        )
        return audit_table(site, self.classes, verdicts).sort_index()

    def _version_on_disk(self) -> object:
        found = self.folder.audit_path.stat()
        return found.st_ino, found.st_mtime_ns, found.st_size
