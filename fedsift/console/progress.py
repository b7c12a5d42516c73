"""The live progress display and the closing summary."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich import box
from rich.progress import Progress, TimeRemainingColumn
from rich.table import Table

from fedsift.console.bar import bar
from fedsift.reports.next_steps import next_steps
from fedsift.reports.summary import headline, order_words, ordered_sites, round_line, site_table
from fedsift.server.job import Job, Watcher

SITES_SHOWN = 5


class _Display(Watcher):
    def __init__(self, progress: Progress, folder: Path) -> None:
        self._folder = folder
        self._progress = progress
        self._console = progress.console
        self._task = progress.add_task("Reading the data", total=None)
        self._tenths = self._rounds = 0
        self._shown: list[str] = []

    def features_made(self, done: int, total: int) -> None:
        line = f"Encoding {done:,}/{total:,}"
        self._progress.update(self._task, completed=done, total=total, description=line)
        if not self._console.is_terminal and (tenths := 10 * done // total) > self._tenths:
            self._tenths = tenths
            self._console.print(line)

    def run_started(self, job: Job) -> None:
        self._show_notes(job.start.notes)
        self._rounds = job.config.rounds  # whose default depends on the data
        done, line = job.rounds_done, "Starting the sites"
        self._progress.reset(self._task, total=self._rounds, completed=done, description=line)
        if done and not job.finished:
            self._console.print(f"Resuming after round {done}.")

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
        self._console.print("", "What to do next", sep="\n", style="bold")
        for number, step in enumerate(next_steps(result, str(self._folder)), 1):
            self._console.print(f"{number}. {step}", soft_wrap=True)
        summary = Table.grid(padding=(0, 2))
        for name, value in headline(result):
            summary.add_row(name, value)
        header, rows = site_table(ordered_sites(result)[:SITES_SHOWN])
        title = "Sites"
        if len(result["sites"]) > len(rows):
            title += f" ({len(rows)} of {len(result['sites']):,})"
        sites = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD)
        for place, name in enumerate(header):
            sites.add_column(name, justify="right" if place else "left")
        for row in rows:
            sites.add_row(*row)
        self._console.print("", summary, "", sites if header[1:] else "")
        if "noise" in header and len(rows) > 1:
            self._console.print(order_words(result), "", sep="\n", soft_wrap=True)
        outputs = {"Audits": "sites/*/audit.csv", "Pages": "sites/*/audit.html"}
        outputs |= {"Model": "model.safetensors", "Report": "report.html"}
        for name, path in outputs.items():
            self._console.print(f"{name:8}{self._folder / path}", soft_wrap=True)

    def _show_notes(self, notes: list[str]) -> None:
        for note in notes[len(self._shown) :]:
            brief = note if len(note) < 400 else f"{note[:300]}… (the rest is in result.json)"
            self._console.print(f"Note: {brief}", style="yellow", soft_wrap=True)
        self._shown = notes


@contextmanager
def show_progress(folder: Path, wanted: bool) -> Iterator[Watcher]:
    with bar(TimeRemainingColumn(), wanted) as progress:
        yield _Display(progress, folder) if wanted else Watcher()
