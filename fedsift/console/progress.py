"""A run's live progress display, and its closing summary."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich import box
from rich.progress import Progress, TimeRemainingColumn
from rich.table import Table
from typing_extensions import override

from fedsift.console.bar import progress_bar
from fedsift.reports.next_steps import next_steps
from fedsift.reports.summary import headline, order_words, ordered_sites, round_line, site_table
from fedsift.server.job import Job, Watcher

SITES_SHOWN = 5

_LONG_NOTE_LENGTH = 400  # from which a note is shortened
_SHORTENED_NOTE_LENGTH = 300
_OUTPUT_PATHS = {
    "Audits": "sites/*/audit.csv",
    "Pages": "sites/*/audit.html",
    "Model": "model.safetensors",
    "Report": "report.html",
}


@contextmanager
def show_progress(folder: Path, wanted: bool) -> Iterator[Watcher]:
    """Yield a watcher that prints the progress of the run in a folder, or a silent one."""
    with progress_bar(TimeRemainingColumn(), wanted) as progress:
        yield _ConsoleWatcher(progress, folder) if wanted else Watcher()


class _ConsoleWatcher(Watcher):
    """Shows a bar on a terminal. A log file gets about ten plain lines in its place."""

    def __init__(self, progress: Progress, folder: Path) -> None:
        self._folder = folder
        self._progress = progress
        self._console = progress.console
        self._task = progress.add_task("Reading the data", total=None)
        self._tenths_encoded = 0
        self._total_rounds = 0
        self._printed_notes: list[str] = []

    @override
    def features_made(self, done: int, total: int) -> None:
        line = f"Encoding {done:,}/{total:,}"
        self._progress.update(self._task, completed=done, total=total, description=line)
        if self._console.is_terminal:
            return
        tenths = 10 * done // total
        if tenths > self._tenths_encoded:
            self._tenths_encoded = tenths
            self._console.print(line)

    @override
    def run_started(self, job: Job) -> None:
        self._print_new_notes(job.start.notes)
        self._total_rounds = job.config.rounds  # Its default depends on the data.
        rounds_done = job.rounds_done
        self._progress.reset(
            self._task,
            total=self._total_rounds,
            completed=rounds_done,
            description="Starting the sites",
        )
        if rounds_done and not job.finished:
            self._console.print(f"Resuming after round {rounds_done}.")

    @override
    def round_ended(self, metrics: dict[str, Any]) -> None:
        round = metrics["round"]
        line = round_line(metrics, self._total_rounds)
        rounds_per_line = max(1, self._total_rounds // 10)
        if not self._console.is_terminal and round % rounds_per_line == 0:
            self._console.print(line)
        description = "Auditing the labels" if round == self._total_rounds else line
        self._progress.update(self._task, completed=round, description=description)

    @override
    def run_ended(self, result: dict[str, Any]) -> None:
        self._progress.stop()
        self._print_new_notes(result["notes"])
        self._print_next_steps(result)
        self._print_figures(result)
        for name, path in _OUTPUT_PATHS.items():
            self._console.print(f"{name:8}{self._folder / path}", soft_wrap=True)

    def _print_new_notes(self, notes: list[str]) -> None:
        for note in notes[len(self._printed_notes) :]:
            if len(note) >= _LONG_NOTE_LENGTH:
                note = f"{note[:_SHORTENED_NOTE_LENGTH]}… (the rest is in result.json)"
            self._console.print(f"Note: {note}", style="yellow", soft_wrap=True)
        self._printed_notes = notes

    def _print_next_steps(self, result: dict[str, Any]) -> None:
        self._console.print("", "What to do next", sep="\n", style="bold")
        for number, step in enumerate(next_steps(result, str(self._folder)), 1):
            self._console.print(f"{number}. {step}", soft_wrap=True)

    def _print_figures(self, result: dict[str, Any]) -> None:
        """Print the headline figures, and a table of the first few sites."""
        summary = Table.grid(padding=(0, 2))
        for name, value in headline(result):
            summary.add_row(name, value)

        header, rows = site_table(ordered_sites(result)[:SITES_SHOWN])
        site_count = len(result["sites"])
        title = "Sites"
        if site_count > len(rows):
            title += f" ({len(rows)} of {site_count:,})"
        sites = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD)
        for index, name in enumerate(header):
            sites.add_column(name, justify="left" if index == 0 else "right")
        for row in rows:
            sites.add_row(*row)

        has_site_figures = len(header) > 1  # The first column has only the names.
        self._console.print("", summary, "", sites if has_site_figures else "")
        if "noise" in header and len(rows) > 1:
            self._console.print(order_words(result), "", sep="\n", soft_wrap=True)
