"""One site under review: its current `SiteState`, kept in step with its folder.

Nothing here takes a lock. `Review` says which lock each method needs.
"""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from fedsift.auditing.stages.beliefs import Beliefs
from fedsift.core.decisions import Decisions
from fedsift.core.errors import InputError
from fedsift.core.evidence import Labels
from fedsift.data.decisions.decision_cells import GROUP_COLUMN, IN_GROUP
from fedsift.data.decisions.journal import Lines, file_version
from fedsift.data.labels.coding import given_names
from fedsift.reviewing.acts import Act
from fedsift.reviewing.lesson_in_audit import lesson_in_audit
from fedsift.reviewing.site_state import SiteState
from fedsift.reviewing.snapshot import Snapshot
from fedsift.store.audit_file import AuditFile, Conflict
from fedsift.store.audit_table import audit_table, decision_column, key_cells
from fedsift.store.corrected_file import Changes
from fedsift.store.journal_file import JournalFile
from fedsift.store.lesson_file import Lesson, load_lesson
from fedsift.store.review_file import load_review
from fedsift.store.site_folder import SiteFolder


class SiteReview:
    """One site's rows, verdicts and decisions, each by its place at the site.

    Args:
        folder: The site's files.
        journal: Its review's journal. Call `refresh` before anything else.

    Attributes:
        stored: What the audit left in review.safetensors.
        name: The site's name.
        classes: The names of the classes.
        run_state: The state in which the run left the site.
        snapshot: The current state. It is replaced whole, so reading it needs no lock.
        audit_file: The site's audit.csv.
        journal_key: The site's name in the journal.
    """

    def __init__(self, folder: SiteFolder, journal: JournalFile) -> None:
        self.folder = folder
        self._run_version = _version(folder.review_path)
        self.stored = load_review(folder.review_path)
        self.name = self.stored.site.name
        self.classes = self.stored.classes
        self.run_state = SiteState.of_run(self.stored)
        self.snapshot = Snapshot(self.run_state)
        self.audit_file = AuditFile(folder.audit_path, self.stored.site, self.classes)
        self.journal_key = journal.site_key(folder.path)
        self.journal = journal
        self._lesson: Lesson | None = None
        self._lesson_version: object = None
        self._is_read = False

    # The current state

    @property
    def state(self) -> SiteState:
        """The current state. Take it once, for several things that must agree."""
        return self.snapshot.state

    @property
    def answers(self) -> Labels:
        """Each row's decision, as in `Decisions.answers`."""
        return self.state.answers

    @property
    def beliefs(self) -> Beliefs:
        """The probabilities of each row's true class, as they were last learned."""
        return self.state.lesson.beliefs

    @property
    def decisions(self) -> Decisions:
        """The decisions, with the weights of the sample that they form."""
        return self.state.decisions

    def changes(self, only_decisions: bool = False) -> Changes:
        """Return `SiteState.changes`."""
        return self.state.changes(only_decisions)

    # Taking up what others have written

    def refuse_another_run(self) -> None:
        """Raise `InputError` if the folder no longer holds the run that was opened."""
        version = _version(self.folder.review_path)
        if version is None:
            raise InputError(f"{self.folder.path} has been moved or deleted. Put it back to go on.")
        if version != self._run_version:
            raise InputError(f"{self.folder.path} holds another run now. Start the review again.")

    def refresh(self) -> bool:
        """Read the site's files again if anybody else has changed them, and say whether so.

        Raises:
            InputError: The folder holds another run, or a decision cannot be applied to its row.
        """
        self.refuse_another_run()
        self.journal.refresh()
        entries = self.journal.entries(self.journal_key)
        has_new_entries = bool(entries) and entries[-1].id != self.snapshot.journal_entry
        has_new_lesson = _version(self.folder.lesson_path) != self._lesson_version
        has_changed = has_new_entries or has_new_lesson or self.audit_file.has_changed()
        if self._is_read and not has_changed:
            return False
        self._is_read = False  # so that a failure is met again by the next call
        self._read()
        self._is_read = True
        return True

    def _read(self) -> None:
        # Matching a file's lines to the rows is slow, and needless if nobody has decided anything.
        if not self.journal.entries(self.journal_key) and not self.snapshot.journal_entry:
            lesson = self._stored_lesson()
            state = replace(self.run_state, lesson=lesson) if lesson else self.run_state
            undecided = Snapshot(state)
            if self.audit_file.holds_only(undecided.audit_text()):
                self.snapshot = undecided
                return

        # Writers store the lesson before audit.csv, so reading in reverse never misses one.
        audit = self.audit_file.read(self._run_audit, self.journal)
        answers = audit.decisions.answers
        lesson = self._stored_lesson() or lesson_in_audit(self.run_state, audit.cells, answers)
        in_group = audit.decisions.unread
        self.snapshot = Snapshot(
            state=replace(self.run_state, lesson=lesson, answers=answers, in_group=in_group),
            journal_entry=audit.journal_entry,
            added_columns={
                str(name): cells.to_numpy() for name, cells in audit.added_columns.items()
            },
            copies=audit.copies,
            only_in_copies=audit.only_in_copies,
        )

    def _stored_lesson(self) -> Lesson | None:
        """Return the lesson in the site's folder, if there is one. It is read only if it is new."""
        version = _version(self.folder.lesson_path)
        if version != self._lesson_version:
            beliefs = self.stored.grounds.beliefs
            self._lesson = load_lesson(self.folder.lesson_path, beliefs) if version else None
            self._lesson_version = version
        return self._lesson

    @cached_property
    def _run_audit(self) -> pd.DataFrame:
        """The table that the run wrote to audit.csv, by place."""
        verdicts = replace(self.run_state.verdicts, places=self.run_state.lesson.places)
        return audit_table(self.stored.site, self.classes, verdicts).sort_index()

    # Changing the state

    def checked(self, act: Act) -> Act:
        """Return the part of an act that changes anything. So repeating an act is harmless.

        Raises:
            Conflict: A row's decision is not the one that the reviewer saw, or is in a copy.
        """
        state = self.state
        current = state.answers[act.places]
        has_new_answer = current != act.answers
        if act.was is not None and (has_new_answer & (current != act.was)).any():
            rows = "this row" if len(act.places) == 1 else "one of these rows"
            raise Conflict(f"Somebody else has just changed the decision on {rows}.")

        copies = self.snapshot.copies
        is_in_copy = np.isin(act.places, list(copies))
        blocked_places = act.places[has_new_answer & is_in_copy]
        if len(blocked_places):
            place = int(blocked_places[0])
            row = self.stored.site.rows[place]
            raise Conflict(f"Row {row} is decided in {copies[place]}. Clear it there first.")
        has_new_group_mark = (state.in_group[act.places] != act.in_group) & ~is_in_copy
        return act[has_new_answer | has_new_group_mark]

    def journal_lines(self, act: Act) -> Lines:
        """Return an act's lines for the journal. They identify the rows without audit.csv."""
        columns = key_cells(self.stored.site, act.places)
        columns["original"] = given_names(self.state.original[act.places], self.classes)
        columns["was"] = decision_column(self.answers[act.places], self.classes)
        columns["decision"] = decision_column(act.answers, self.classes)
        columns[GROUP_COLUMN] = np.where(act.in_group, IN_GROUP, "")
        return {name: cells.tolist() for name, cells in columns.items()}

    def take_decisions(self, act: Act, entry: str) -> None:
        """Make an act's decisions current, once the journal has them under the id ``entry``."""
        state = self.state.decided(act.places, act.answers, act.in_group)
        self.snapshot = replace(self.snapshot, state=state, journal_entry=entry)

    def take_lesson(self, lesson: Lesson) -> None:
        """Make a lesson current, once it is in the site's folder."""
        self._lesson = lesson
        self._lesson_version = _version(self.folder.lesson_path)
        self.snapshot = replace(self.snapshot, state=replace(self.state, lesson=lesson))


def _version(path: Path) -> object:
    """Return a file's `file_version`, or None if there is no such file."""
    try:
        return file_version(path)
    except FileNotFoundError:
        return None
