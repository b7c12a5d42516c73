"""One site under review. Its audit.csv is the only record of decisions, as with a spreadsheet."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa

from fedsift.auditing.stages.feedback import Correction, JudgedRows
from fedsift.auditing.stages.sampling import Estimate, sample_weights
from fedsift.auditing.stages.verdicts import decide
from fedsift.core.decisions import Decisions
from fedsift.core.errors import InputError
from fedsift.core.evidence import NO_LABEL
from fedsift.data.cells import Values, folded
from fedsift.data.decisions.audit_cells import NUMBER_COLUMNS, numbers_in
from fedsift.data.images.decoding import Picture
from fedsift.data.site_data import SiteData
from fedsift.reviewing.reasons import Signs
from fedsift.store.audit_file import AuditFile, Conflict
from fedsift.store.audit_table import audit_table, decision_words
from fedsift.store.corrected_file import Changes, find_changes, is_applied
from fedsift.store.files import batched_writes
from fedsift.store.review_file import load_review
from fedsift.store.site_folder import SiteFolder


class SiteReview:
    """One site's rows, verdicts and decisions, each by its place at the site.

    Attributes:
        table: The cells of audit.csv, with each decision as its class, ``unsure`` or ``drop``.
        numbers: Its numeric columns.
    """

    def __init__(self, folder: SiteFolder) -> None:
        self.folder, self.stored = folder, load_review(folder.review_path)
        self.name, self.classes = self.stored.site.name, self.stored.classes
        self.beliefs = self.stored.grounds.beliefs
        self._loaded = folder.review_path.stat().st_mtime_ns
        self._file = AuditFile(folder.audit_path, self.stored.site, self.classes)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other pages from writing, and take up what they or a spreadsheet have written."""
        with self._file.locked():
            self.refresh()
            yield

    def refresh(self) -> None:
        if self.folder.review_path.stat().st_mtime_ns != self._loaded:
            raise InputError(f"{self.folder.path} holds another run now. Start the review again.")
        if self._file.has_changed():
            self._read()

    def _read(self) -> None:
        self._saved = self._file.read(self._as_audited)
        cells = self._saved.cells
        self._answers = self._saved.decisions.answers
        self._before = self._saved.decisions.before
        self.numbers: dict[str, Values] = {name: numbers_in(cells, name) for name in NUMBER_COLUMNS}
        self._name_decisions()

    def _name_decisions(self) -> None:
        words = decision_words(self._answers, self.classes, protected=False)
        self.table = self._saved.cells.assign(decision=words)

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
            for place in answers.keys() & self._saved.copies.keys():
                copy = self._saved.copies[place]
                raise Conflict(f"This row is decided in {copy}. Clear its decision there first.")
            cells, places = self._saved.cells.copy(), list(answers)
            new = np.array(list(answers.values()), np.int64)
            cells.loc[places, "decision"] = decision_words(new, self.classes)
            # Those of an earlier run stand in the file as given, and may now be taken back.
            cells.loc[places, "given"] = cells.loc[places, "original"]
            self._file.replace(cells)
            self._saved = replace(self._saved, cells=cells)
            self._answers[places] = new
            self._name_decisions()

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
        cells = audit_table(site, self.classes, verdicts).sort_index()
        self._file.replace(cells.join(self._saved.added_columns))
        self._read()
        self.folder.write_page(site, self.classes, verdicts, stored.left, stored.alone)
        with batched_writes():  # so that a full disk leaves the table and its changes in step
            self.folder.write_corrected(site, self.classes, verdicts.suggested, verdicts.action)

    def changes(self, only_decisions: bool = False) -> Changes:
        """Return what audit.csv, as last read, changes in the user's own rows."""
        suggested = pd.Index(self.classes).get_indexer(self.table["suggested"])
        accepted = is_applied(self.table["action"].to_numpy())
        if only_decisions:
            accepted[:] = False
        return find_changes(self.site, self.classes, suggested, accepted)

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
