"""A review of one or more sites: deciding, learning, and keeping every file in step.

A decision is appended to the journal, in a time that does not depend on the site's size. It then
makes a new `SiteState`. The other files are written from those states, in `update_files`. A
*lesson* is what one press of Learn produces: a site's new probabilities and its new queue.

Locks are always taken in this order:

1. The *update lock* is held while files are rewritten or a lesson is stored. That may take seconds,
   and no decision waits for it. It has two parts: a thread lock, and then a lock file that keeps
   other processes out.
2. The *state lock* guards the journal and the sites' states against this process's other threads.
   It is held for short steps, to store a lesson, and to read files that somebody else has changed.
3. The *journal lock*, a file, keeps other processes from appending at the same time.

States never change, so the page reads them without any lock. Spreadsheets know of no lock, which is
why `AuditFile` replaces only a version that it has read.
"""

import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from fedsift.core.arrays import Mask
from fedsift.core.errors import InputError, StoreError
from fedsift.core.evidence import NO_LABEL, Labels
from fedsift.reviewing.acts import acts_by_site
from fedsift.reviewing.background import BackgroundUpdates
from fedsift.reviewing.corrected_table import CorrectedTable
from fedsift.reviewing.learning import Learned, OnProgress, learn_beliefs
from fedsift.reviewing.opening import audited_folders, open_for_review, read_sites
from fedsift.reviewing.result_writer import ResultWriter, figures_over
from fedsift.reviewing.rows import Rows
from fedsift.reviewing.site_review import SiteReview
from fedsift.reviewing.site_state import SiteState
from fedsift.reviewing.site_writer import SiteWriter
from fedsift.store.audit_figures import Figures, site_figures
from fedsift.store.audit_file import Conflict
from fedsift.store.files import batched_writes, file_lock
from fedsift.store.lesson_file import Lesson, save_lesson

_UPDATE_LOCK_FILE = ".update.lock"
_WRITE_ATTEMPTS = 3


@dataclass(frozen=True)
class FileStatus:
    """Whether the files show the latest decisions. The decisions are safe in any case.

    Attributes:
        state: "current", "writing", or "failed" until a later attempt succeeds.
        cause: Why writing has failed.
    """

    state: Literal["current", "writing", "failed"]
    cause: str = ""


class Review:
    """The audits in a folder, opened for review. Any thread may call any method.

    Opening writes nothing. Inside ``with``, the files follow each change in the background, and are
    all current when the block ends. Otherwise call `update_files`.

    Args:
        folder: That of a run, a deployment or a site.
        site: The only site to review. A deployment's folder with several sites needs one.

    Attributes:
        folder: The folder, as it was given.
        sites: The sites under review.
        names: Their names.
        classes: The names of the classes.
    """

    def __init__(self, folder: Path, site: str | None = None) -> None:
        self.folder = folder
        self.sites = open_for_review(folder, site)
        self.names = [site.name for site in self.sites]
        self.classes = self.sites[0].classes
        self._journal = self.sites[0].journal
        self._home = self._journal.path.parent
        self._sizes = np.array([len(site.answers) for site in self.sites])

        self._update_lock = threading.Lock()
        self._state_lock = threading.RLock()
        self._cached_rows: tuple[list[Lesson], Rows] | None = None  # with the lessons they show
        self._site_writers = [SiteWriter(site, self._state_lock) for site in self.sites]
        self._result_writer = ResultWriter(self._home, self.sites)
        self._background = BackgroundUpdates(self.update_files)
        self._change_count = 0
        self._changes_written = -1  # at first, a killed review may have left any file outdated
        self._failure = ""
        self.refresh()

    def __enter__(self) -> Self:
        self._background.start()
        return self

    def __exit__(self, *_error: object) -> None:
        self._background.stop()
        self.close()

    def close(self) -> None:
        """Bring all files up to date, and leave the journal's entries with their sites."""
        try:
            self.refresh()
        finally:  # One site's mistyped decision must not keep the others' files outdated.
            self.update_files()
        if self._journal.is_shared:
            with self._update_lock, file_lock(self._home / _UPDATE_LOCK_FILE), self._state_lock:
                self._journal.hand_over_to_sites()

    # What the page shows

    @property
    def rows(self) -> Rows:
        """What the audit says of each row. It is the same object until something is learned."""
        states = [site.state for site in self.sites]
        lessons = [state.lesson for state in states]
        if self._cached_rows is not None:
            cached_lessons, rows = self._cached_rows
            if all(old is new for old, new in zip(cached_lessons, lessons, strict=True)):
                return rows
        rows = Rows.of(states)
        self._cached_rows = (lessons, rows)
        return rows

    @property
    def answers(self) -> Labels:
        """Each row's decision by its key, as in `Decisions.answers`."""
        return np.concatenate([site.answers for site in self.sites])

    @property
    def in_group(self) -> Mask:
        """Whether each row's decision was made on a whole group."""
        return np.concatenate([site.state.in_group for site in self.sites])

    @property
    def unlearned(self) -> int:
        """The number of rows whose decision has changed since the last Learn."""
        states = [site.state for site in self.sites]
        return sum(int((state.answers != state.lesson.answers).sum()) for state in states)

    def figures(self) -> Figures:
        """Return ``noise``, ``decisions`` and ``sites`` as in result.json, for these sites."""
        totals = [site.state.totals for site in self.sites]
        figures = figures_over(totals, self.sites[0].stored.grounds)
        figures["sites"] = [
            {"name": name, **site_figures(site_totals, self.classes)}
            for name, site_totals in zip(self.names, totals, strict=True)
        ]
        return figures

    @property
    def file_status(self) -> FileStatus:
        """Whether the files show the current state."""
        if self._failure:
            return FileStatus("failed", self._failure)
        return FileStatus("current" if self._changes_written == self._change_count else "writing")

    # Changing the state

    def refresh(self) -> None:
        """Take up what another review or a spreadsheet has written.

        Raises:
            InputError: The folder holds another run, or a decision cannot be applied to its row.
        """
        for site in self.sites:
            self._refresh([site])  # one at a time, so that a decision can come between them

    def decide(
        self,
        keys: ArrayLike,
        answers: ArrayLike,
        was: ArrayLike | None = None,
        in_group: ArrayLike = False,
    ) -> None:
        """Store decisions on rows of any sites, all or none. They are on disk when this returns.

        To undo them, call it again with ``answers`` and ``was`` exchanged. Each argument after
        ``keys`` has a value for each row, or one for all.

        Args:
            keys: The rows, as `Rows` numbers them.
            answers: Their new decisions, as in `Decisions.answers`.
            was: The decisions that the reviewer saw on them.
            in_group: Whether they were decided together, and not read one by one.

        Raises:
            Conflict: A row has neither the decision that the reviewer saw nor the new one, or is
                decided in a copy of audit.csv.
            InputError: There is no such row or class, or `refresh` fails.
            StoreError: The decisions could not be stored.
        """
        self.give_way()
        by_site = acts_by_site(self._sizes, len(self.classes), keys, answers, was, in_group)
        acts = {self.sites[index]: act for index, act in by_site.items()}
        with self._state_lock:
            # This comes first, as taking the journal lock would recreate a deleted folder.
            for site in acts:
                site.refuse_another_run()
            with self._journal.locked():
                self._refresh(acts)
                acts = {site: site.checked(act) for site, act in acts.items()}
                acts = {site: act for site, act in acts.items() if len(act.places)}
                if not acts:
                    return
                lines = {site.journal_key: site.journal_lines(act) for site, act in acts.items()}
                entry = self._journal.append(lines)
            for site, act in acts.items():
                site.take_decisions(act, entry)
            self._note_change()

    def learn(self, progress: OnProgress | None = None) -> Learned:
        """Learn new suggestions and a new queue from the decisions, and write all files.

        In a simulated run, every site's decisions teach, also those of sites that are not under
        review. Decisions may go on meanwhile. If only a file cannot be rewritten, `file_status`
        says so.

        Raises:
            InputError: `refresh` fails.
            StoreError: What was learned could not be stored.
        """
        progress = progress or _ignore_progress
        progress(0, "Reading the decisions")
        self.refresh()
        before = self.rows
        states = [site.state for site in self.sites]
        beliefs, decision_count = learn_beliefs(states, self._teachers(states), progress)

        progress(0.6, "Drawing a new queue")
        with self._update_lock, file_lock(self._home / _UPDATE_LOCK_FILE), self._state_lock:
            self._refresh(self.sites)
            lessons = {
                site: site.state.next_lesson(site_beliefs, learned_from=state.answers)
                for site, site_beliefs, state in zip(self.sites, beliefs, states, strict=True)
            }
            self._store_lessons(lessons)

        with suppress(InputError, StoreError, OSError):
            self.update_files(lambda share, text: progress(0.7 + 0.3 * share, text))
        learned = Learned.between(before, self.rows, self.answers == NO_LABEL, decision_count)
        progress(1, "Done")
        return learned

    def _teachers(self, states: list[SiteState]) -> list[SiteState]:
        """Return the states to learn from: the given ones, and those of the run's other sites."""
        by_folder = {site.folder: state for site, state in zip(self.sites, states, strict=True)}
        others = [folder for folder in audited_folders(self._home) if folder not in by_folder]
        for site in read_sites(others):
            if site.classes == self.classes:
                by_folder[site.folder] = site.state
        return [by_folder[folder] for folder in sorted(by_folder, key=lambda folder: folder.path)]

    def _store_lessons(self, lessons: dict[SiteReview, Lesson]) -> None:
        new_lessons = {
            site: lesson
            for site, lesson in lessons.items()
            if lesson.digest != site.state.lesson.digest
        }
        with batched_writes():
            for site, lesson in new_lessons.items():
                save_lesson(site.folder.lesson_path, lesson)
        for site, lesson in new_lessons.items():
            site.take_lesson(lesson)
            self._note_change()

    def _refresh(self, sites: Iterable[SiteReview]) -> None:
        with self._state_lock:
            for site in sites:
                if site.refresh():
                    self._note_change()

    def _note_change(self) -> None:
        self._change_count += 1
        self._background.request()

    # Writing the files

    def give_way(self) -> None:
        """Hold up the background's writing for a moment, as a request of the page begins."""
        self._background.give_way()

    def update_files(self, progress: OnProgress | None = None) -> None:
        """Rewrite the files of each site whose state has changed, and then the run's result.

        Raises:
            StoreError: A file cannot be written. Those of other sites have been.
            InputError: `refresh` fails.
        """
        with self._update_lock:
            change_count = self._change_count
            if change_count == self._changes_written:
                return
            try:
                self._write_outdated(progress or _ignore_progress)
            except Exception as error:
                self._failure = str(error) or repr(error)
                self._background.request()
                raise
            self._failure = ""
            self._changes_written = change_count

    def _write_outdated(self, progress: OnProgress) -> None:
        if all(writer.is_unreviewed() for writer in self._site_writers):
            return  # so the files of an earlier release's run stay as they were written
        sites_are_current = all(writer.is_current() for writer in self._site_writers)
        if sites_are_current and self._result_writer.is_current():
            return  # without even a lock's file, as the folder may be read-only

        self.sites[0].refuse_another_run()
        with file_lock(self._home / _UPDATE_LOCK_FILE):
            outdated = [writer for writer in self._site_writers if not writer.is_current()]
            errors: list[Exception] = []
            for index, writer in enumerate(outdated):
                progress(index / len(outdated), "Writing the files")
                try:
                    self._write_site(writer)
                except (InputError, StoreError) as error:
                    errors.append(error)
            self.sites[0].refuse_another_run()
            self._result_writer.write()
        if errors:
            raise errors[0]

    def _write_site(self, writer: SiteWriter) -> None:
        """Write a site's files. If a spreadsheet saves meanwhile, take that up and start again."""
        for attempts_left in reversed(range(_WRITE_ATTEMPTS)):
            self._refresh([writer.site])
            try:
                if not writer.is_current():
                    writer.write()
                return
            except Conflict:
                if not attempts_left:
                    raise


def read_corrected(folder: Path, only_decisions: bool) -> CorrectedTable:
    """Read the audits of a run's or a site's folder as they stand. Nothing is fitted or written."""
    return CorrectedTable(read_sites(audited_folders(folder)), only_decisions)


def _ignore_progress(_share: float, _text: str) -> None:
    pass
