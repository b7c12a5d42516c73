"""One site under review.

The site's audit.csv is the only record of decisions, just as when it is edited in a spreadsheet.
So every decision is written there at once, and the file is read again whenever it has changed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa

from fedsift.auditing.stages.feedback import Correction, JudgedRows
from fedsift.auditing.stages.sampling import Estimate, sample_weights
from fedsift.auditing.stages.verdicts import make_verdicts
from fedsift.core.decisions import Decisions
from fedsift.core.errors import InputError
from fedsift.core.evidence import NO_LABEL
from fedsift.data.array_types import Values
from fedsift.data.cells import folded
from fedsift.data.decisions.audit_cells import NUMBER_COLUMNS, numbers_in
from fedsift.data.images.decoding import Picture
from fedsift.data.site_data import SiteData
from fedsift.reviewing.reasons import SignIndex
from fedsift.store.audit_file import AuditFile, Conflict
from fedsift.store.audit_table import audit_table, decision_words
from fedsift.store.corrected_file import Changes, find_changes, is_applied
from fedsift.store.files import batched_writes
from fedsift.store.review_file import load_review
from fedsift.store.site_folder import SiteFolder


class SiteReview:
    """One site's rows, verdicts and decisions, each by its place at the site.

    Call `refresh` before anything else, as that reads audit.csv.

    Attributes:
        folder: The site's files.
        stored: What the audit left in review.safetensors.
        name: The site's name.
        classes: The names of the classes.
        beliefs: The probabilities of each row's true class, with the latest correction.
        table: The cells of audit.csv, with each decision as its class, ``unsure`` or ``drop``.
        numbers: The numeric columns of audit.csv, by name.
    """

    def __init__(self, folder: SiteFolder) -> None:
        self.folder = folder
        self.stored = load_review(folder.review_path)
        self.name = self.stored.site.name
        self.classes = self.stored.classes
        self.beliefs = self.stored.grounds.beliefs
        self._stored_mtime = folder.review_path.stat().st_mtime_ns
        self._audit_file = AuditFile(folder.audit_path, self.stored.site, self.classes)

    # Reading audit.csv

    def refresh(self) -> None:
        """Read audit.csv if it has changed. Raise `InputError` if a new run has replaced it."""
        if self.folder.review_path.stat().st_mtime_ns != self._stored_mtime:
            raise InputError(f"{self.folder.path} holds another run now. Start the review again.")
        if self._audit_file.has_changed():
            self._read_audit()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other pages from writing, and take up what they or a spreadsheet have written."""
        with self._audit_file.locked():
            self.refresh()
            yield

    def _read_audit(self) -> None:
        self._saved = self._audit_file.read(self._original_audit)
        self._answers = self._saved.decisions.answers
        self._original_evidence = self._saved.decisions.before
        self.numbers: dict[str, Values] = {
            name: numbers_in(self._saved.cells, name) for name in NUMBER_COLUMNS
        }
        self._update_table()

    def _update_table(self) -> None:
        words = decision_words(self._answers, self.classes, protected=False)
        self.table = self._saved.cells.assign(decision=words)

    @cached_property
    def _original_audit(self) -> pd.DataFrame:
        """The table that the run wrote to audit.csv, by place."""
        site = self.stored.site
        beliefs = self.stored.grounds.beliefs
        verdicts = make_verdicts(
            beliefs, site.evidence, site.decisions, self.stored.seed, self.name
        )
        return audit_table(site, self.classes, verdicts).sort_index()

    # Decisions

    @property
    def decisions(self) -> Decisions:
        """The decisions so far, each weighted by how many waiting rows it stands for."""
        answered = self._answers != NO_LABEL
        earlier_weights = self.numbers["weight"] * answered
        weights = sample_weights(
            earlier_weights, self.numbers["ask"], self.numbers["chance"], answered
        )
        return Decisions(self._answers, self._original_evidence, weights.astype(np.float64))

    @property
    def site(self) -> SiteData:
        """The site's rows, with the decisions so far applied to their labels."""
        decisions = self.decisions
        evidence = decisions.applied(self._original_evidence)
        return replace(self.stored.site, evidence=evidence, decisions=decisions)

    def decide(self, answers: dict[int, int], was: dict[int, int] | None = None) -> None:
        """Store decisions. They are on disk when this returns.

        Args:
            answers: The new decisions by place, as in `Decisions.answers`.
            was: The decisions that the reviewer saw on those rows.

        Raises:
            Conflict: If the file's decisions are not the ones that the reviewer saw, or a row is
                decided in a copy of audit.csv.
        """
        with self.locked():
            self._check_conflicts(answers, was or {})
            places = list(answers)
            new_answers = np.array(list(answers.values()), np.int64)
            cells = self._saved.cells.copy()
            cells.loc[places, "decision"] = decision_words(new_answers, self.classes)
            # An earlier run's decision stands in the file as the given label. That is undone, so
            # that the decision can be taken back.
            cells.loc[places, "given"] = cells.loc[places, "original"]
            self._audit_file.replace(cells)

            self._saved = replace(self._saved, cells=cells)
            self._answers[places] = new_answers
            self._update_table()

    def _check_conflicts(self, answers: dict[int, int], expected: dict[int, int]) -> None:
        if any(self._answers[place] != answer for place, answer in expected.items()):
            raise Conflict("Somebody else has just changed the decision on this row.")
        for place in answers.keys() & self._saved.copies.keys():
            copy = self._saved.copies[place]
            raise Conflict(f"This row is decided in {copy}. Clear its decision there first.")

    def changes(self, only_decisions: bool = False) -> Changes:
        """Return what audit.csv, as last read, changes in the user's own rows.

        Args:
            only_decisions: Whether to leave out the audit's own ``relabel`` and ``fill``.
        """
        suggested = pd.Index(self.classes).get_indexer(self.table["suggested"])
        accepted = is_applied(self.table["action"].to_numpy())
        if only_decisions:
            accepted[:] = False
        return find_changes(self.site, self.classes, suggested, accepted)

    # Verdicts, and learning from the decisions

    def verdicts(self) -> pd.DataFrame:
        """Return each row's label, verdict and decision, by place.

        For a row that has left the queue, audit.csv only repeats the decision. Its ``suggested``,
        ``confidence`` and ``suspicion`` are then what the audit would say without that decision.
        """
        posterior = self.beliefs.posterior
        has_single_label = self._original_evidence.sum(1) == 1
        from_posterior = {
            "suggested": np.array(self.classes, object)[posterior.argmax(1)],
            "confidence": posterior.max(1),
            "suspicion": (posterior * ~self._original_evidence).sum(1) * has_single_label,
        }
        from_file = {"suggested": self.table["suggested"], **self.numbers}
        in_queue = self.numbers["ask"] > 0
        columns = {
            name: np.where(in_queue, from_file[name], from_posterior[name])
            for name in from_posterior
        }
        table = self.table[["row", "original", "action", "decision"]]
        return table.assign(**columns, answer=self._answers)

    def noise(self) -> Estimate:
        """Estimate how many of the site's labels are still wrong."""
        return self.beliefs.noise(self.site.evidence, self.decisions)

    def judged_rows(self, share: float) -> JudgedRows:
        """Return the rows and decisions to learn from, given their share of all under review."""
        grounds = self.stored.grounds
        rows = replace(grounds.rows, part=share)
        # A decision that the judge was fitted to cannot also correct it.
        return rows.with_decisions(self.decisions, ~grounds.seen)

    def apply_correction(self, rows: JudgedRows, correction: Correction) -> None:
        """Set ``beliefs`` to the audit's own, corrected by what was learned. No file changes."""
        self.beliefs = self.stored.grounds.beliefs.taught(rows, correction)

    def write_verdicts(self) -> None:
        """Write the site's files from ``beliefs``, with a new queue. Call it inside `locked`."""
        site = self.site
        verdicts = make_verdicts(
            self.beliefs, site.evidence, site.decisions, self.stored.seed, self.name
        )
        cells = audit_table(site, self.classes, verdicts).sort_index()
        self._audit_file.replace(cells.join(self._saved.added_columns))
        self._read_audit()
        self.folder.write_page(site, self.classes, verdicts, self.stored.left, self.stored.alone)
        with batched_writes():  # so that a full disk leaves the table and its changes in step
            self.folder.write_corrected(site, self.classes, verdicts.suggested, verdicts.action)

    # The user's own rows

    @cached_property
    def cells(self) -> pa.Table:
        """The user's own rows, by place."""
        sheet = self.stored.site.sheet
        assert sheet
        return sheet.take(np.arange(len(self._original_evidence)))

    @cached_property
    def signs(self) -> SignIndex:
        """The words, categories and ranges of numbers that each row has."""
        return SignIndex(self.cells, self.stored.columns)

    @property
    def has_images(self) -> bool:
        """Whether the rows have a column of images."""
        sheet = self.stored.site.sheet
        return bool(sheet and sheet.image)

    def row_cells(self, place: int, max_features: int | None = None) -> dict[str, object]:
        """Return a row's cells by column, without its label and without an image's content.

        Args:
            place: The row.
            max_features: If given, return only columns that the model uses, and only so many.
        """
        sheet = self.stored.site.sheet
        assert sheet
        hidden: list[str | None] = [sheet.label]
        if not sheet.paths:  # The image column then holds the images themselves.
            hidden.append(sheet.image)
        names = [name for name in self.cells.column_names if name not in hidden]
        if max_features:
            features = set(map(folded, self.stored.columns))
            names = [name for name in names if folded(name) in features][:max_features]
        return {name: self.cells[name][place].as_py() for name in names}

    def picture(self, place: int) -> Picture | None:
        """Return the path or the content of a row's image, or None if it has none."""
        sheet = self.stored.site.sheet
        if not (sheet and sheet.image):
            return None
        return sheet.paths[place] if sheet.paths else self.cells[sheet.image][place].as_py()
