"""What the benchmarks share: their options, their tables, and ways to run and time fedsift."""

import argparse
import contextlib
import json
import math
import os
import platform
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

import fedsift

ROOT = Path(__file__).resolve().parents[1]
RESULTS = Path(os.environ.get("BENCHMARK_RESULTS", ROOT / "benchmarks/results"))
FEDSIFT = [sys.executable, "-m", "fedsift"]


# Options


def argument_parser(
    description: str, data: str | None = None, seeds: int | None = None
) -> argparse.ArgumentParser:
    """Return a parser with the options that all benchmarks spell alike.

    Args:
        description: The benchmark's docstring.
        data: What it reads from the data folder, if anything. This adds ``--data``.
        seeds: The default number of seeds, if it has any. This adds ``--seeds``.
    """
    parser = argparse.ArgumentParser(
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # so that `_command` can find --data
    )
    if data:
        parser.add_argument(
            "--data",
            type=lambda path: Path(path).resolve(),
            required=True,
            metavar="DIR",
            help=f"the data folder, with {data}",
        )
    if seeds:
        parser.add_argument(
            "--seeds", type=int, default=seeds, metavar="N", help=f"how many, from 0 ({seeds})"
        )
    return parser


def add_only(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    """Add ``--only``, which picks some of the names. By default it holds them all."""
    names = list(names)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=names,
        default=names,
        metavar="NAME",
        help=f"measure only some of: {', '.join(names)}",
    )


# Tables


class Table:
    """A table of docs/benchmarks.md. Each row is printed, and recorded in results/NAME.json.

    A row is recorded at once, with the command, the commit and the processor. It replaces the
    earlier row of the same title, so a part of a table can be measured again by itself.

    Args:
        name: The name by which the page marks the table.
        columns: The headings.
        title_columns: How many of the first columns together are a row's title.
    """

    def __init__(self, name: str, columns: Sequence[str], title_columns: int = 1) -> None:
        self._path = RESULTS / f"{name}.json"
        self._columns = list(columns)
        self._title_columns = title_columns
        self._origin = origin()
        print()
        print_row(*columns, header=True)

    def add(self, *cells: str, measured: dict[str, str] | None = None) -> None:
        """Print a row, and record it. ``measured`` is its `origin`, if that is not this process."""
        print_row(*cells)
        if len(cells) != len(self._columns):
            raise ValueError(f"The row has {len(cells)} cells for {len(self._columns)} columns.")
        new_row = {"cells": list(cells), **(measured or self._origin)}
        rows = [*self._recorded_rows(), new_row]
        by_title = {tuple(row["cells"][: self._title_columns]): row for row in rows}
        record = {
            "columns": self._columns,
            "title_columns": self._title_columns,
            "rows": list(by_title.values()),
        }
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.write_text(json.dumps(record, indent=1, ensure_ascii=False) + "\n", "utf-8")

    def _recorded_rows(self) -> list[dict]:
        """Return the rows in the file, unless they were recorded under other columns."""
        if not self._path.exists():
            return []
        record = json.loads(self._path.read_text("utf-8"))
        return record["rows"] if record["columns"] == self._columns else []


def markdown_row(cells: Sequence[str], header: bool = False) -> str:
    """Return a row of a Markdown table. A header comes with the line below it."""
    line = "| " + " | ".join(cells) + " |"
    if header:
        line += "\n|" + "---|" * len(cells)
    return line


def print_row(*cells: str, header: bool = False) -> None:
    """Print a row of a Markdown table, without recording it."""
    print(markdown_row(cells, header), flush=True)


def spread(values: Iterable[float | None], digits: int = 3) -> str:
    """Format values as mean ± sample standard deviation. None and NaN are left out."""
    known = [float(value) for value in values if value is not None and not math.isnan(value)]
    if not known:
        return "–"
    text = f"{statistics.fmean(known):z.{digits}f}".replace("-", "−")
    if len(known) > 1:
        text += f" ± {statistics.stdev(known):.{digits}f}"
    return text


def percent(shares: Iterable[float | None]) -> str:
    """Format shares as `spread` does, in percent."""
    return spread((100 * share for share in shares if share is not None), 1)


def origin() -> dict[str, str]:
    """Return how this process measures: its command, the commit and the processor."""
    return {"command": _command(), "commit": commit(), "processor": _processor()}


def commit() -> str:
    """Return the checkout's commit, with "-dirty" if the code that is measured differs from it."""
    git = ["git", "-C", str(ROOT)]
    code = ["fedsift", "examples", "benchmarks", ":!benchmarks/results"]
    try:
        head = subprocess.check_output([*git, "rev-parse", "--short", "HEAD"], text=True).strip()
        changes = subprocess.check_output([*git, "status", "--porcelain", "--", *code])
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
    return f"{head}-dirty" if changes else head


def work_folder(name: str) -> Path:
    """Return a folder in which a long benchmark keeps finished runs, to go on after a stop.

    Each commit has its own, so that no run is recorded under a later commit than it was made with.
    """
    folder = ROOT / "runs/benchmarks" / commit() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _command() -> str:
    """Return this process's command, with DIR in place of the data folder."""
    program, *words = sys.argv
    for index, word in enumerate(words):
        if word == "--data":
            words[index + 1] = "DIR"
        elif word.startswith("--data="):
            words[index] = "--data=DIR"
    return f"{program} {shlex.join(words)}".strip()


def _processor() -> str:
    """Describe the cores that this process may use. bfloat16 decides the default precision."""
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        description = Path("/proc/cpuinfo").read_text()
        name = description.split("model name")[1].splitlines()[0].strip(": \t")
        name += " with bfloat16" if "bf16" in description else " without bfloat16"
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{cores} {'core' if cores == 1 else 'cores'} of {name}"


# Running fedsift


def run_here(*settings: str | dict) -> dict:
    """Return result.json of a run in this process, on one core."""
    with tempfile.TemporaryDirectory() as out:
        return fedsift.run(*settings, engine="local", out=out)


class Cost(NamedTuple):
    """A command's wall time, and the peak memory of all its processes together."""

    seconds: float
    peak_gb: float


def time_command(command: list, watch_memory: bool = True, environment: dict | None = None) -> Cost:
    """Run a command in the checkout's root. If it fails, exit with its output.

    Args:
        command: Its words.
        watch_memory: False leaves the peak at 0. Watching takes some time from the command.
        environment: Variables to set for it.
    """
    variables = os.environ | (environment or {})
    peak_bytes = 0
    with tempfile.TemporaryFile("w+") as output:
        started = time.monotonic()
        process = subprocess.Popen(command, stdout=output, stderr=output, cwd=ROOT, env=variables)
        while watch_memory and process.poll() is None:
            measured_at = time.process_time()
            with contextlib.suppress(psutil.Error):
                peak_bytes = max(peak_bytes, _memory_with_children(process.pid))
            # Many processes take long to measure, and that may use a tenth of a core at most.
            pause = max(0.25, 10 * (time.process_time() - measured_at))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(pause)
        if process.wait():
            output.seek(0)
            raise SystemExit(f"{output.read()}Failed: {' '.join(map(str, command))}")
        return Cost(time.monotonic() - started, peak_bytes / 1e9)


def _memory_with_children(pid: int) -> int:
    """Return bytes of proportional set size where Linux gives it, so shared pages count once."""
    parent = psutil.Process(pid)
    sizes = [process.memory_full_info() for process in [parent, *parent.children(recursive=True)]]
    return sum(getattr(size, "pss", size.rss) for size in sizes)


def limit_cores(count: int) -> None:
    """Confine this process and its children to so many cores, where the system allows that."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])
