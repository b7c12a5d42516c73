"""The live progress display and the closing summary."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich import box
from rich.progress import Progress, TimeRemainingColumn
from rich.table import Table

from fedsift.console.bar import bar
from fedsift.server.job import Job, Watcher
from fedsift.store.summary import headline, noisiest_sites, round_line, site_table

SITES_SHOWN = 5


class _Reading(Watcher):
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._console = progress.console
        self._task = progress.add_task("Reading the data", total=None)
        self._tenths = 0

    def features_made(self, done: int, total: int) -> None:
        line = f"Encoding {done:,}/{total:,}"
        self._progress.update(self._task, completed=done, total=total, description=line)
        if not self._console.is_terminal and (tenths := 10 * done // total) > self._tenths:
            self._tenths = tenths
            self._console.print(line)


class _Display(_Reading):
    def __init__(self, progress: Progress, rounds: int, folder: Path) -> None:
        super().__init__(progress)
        self._rounds = rounds
        self._folder = folder
        self._shown: list[str] = []

    def run_started(self, job: Job) -> None:
        self._show_notes(job.notes)
        self._rounds = job.config.rounds  # whose default depends on the data
        self._progress.reset(
            self._task,
            total=self._rounds,
            completed=job.rounds_done,
            description="Starting the sites",
        )
        if job.rounds_done and not job.finished:
            self._console.print(f"Resuming after round {job.rounds_done}.")

    def round_ended(self, metrics: dict[str, Any]) -> None:
        round, line = metrics["round"], round_line(metrics, self._rounds)
        # A log file gets about ten plain lines in place of the bar.
        if not self._console.is_terminal and round % max(1, self._rounds // 10) == 0:
            self._console.print(line)
        description = "Auditing the labels" if round == self._rounds else line
        self._progress.update(self._task, completed=round, description=description)

    def run_ended(self, result: dict[str, Any]) -> None:
        self._progress.stop()
        self._show_notes(result["notes"])
        figures = Table.grid(padding=(0, 2))
        for name, value in headline(result):
            figures.add_row(name, value)
        header, rows = site_table(noisiest_sites(result)[:SITES_SHOWN])
        sites = Table(title="Noisiest sites", title_justify="left", box=box.SIMPLE_HEAD)
        for place, name in enumerate(header):
            sites.add_column(name, justify="right" if place else "left")
        for row in rows:
            sites.add_row(*row)
        self._console.print(figures, "", sites)
        for name, path in [
            ("Audits", "sites/*/audit.csv"),
            ("Pages", "sites/*/audit.html"),
            ("Model", "model.safetensors"),
            ("Report", "report.html"),
        ]:
            self._console.print(f"{name:8}{self._folder / path}", soft_wrap=True)

    def _show_notes(self, notes: list[str]) -> None:
        for note in notes[len(self._shown) :]:
            brief = note if len(note) < 400 else f"{note[:300]}… (the rest is in result.json)"
            self._console.print(f"Note: {brief}", style="yellow", soft_wrap=True)
        self._shown = notes


@contextmanager
def show_progress(rounds: int, folder: Path) -> Iterator[Watcher]:
    with bar(TimeRemainingColumn()) as progress:
        yield _Display(progress, rounds, folder)


@contextmanager
def show_features(wanted: bool) -> Iterator[Watcher]:
    with bar(TimeRemainingColumn(), wanted) as progress:
        yield _Reading(progress)
