"""The sweep folder: sweep.json, which lists the cells, and a run folder for each under cells/."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from fedsift.core.errors import InputError
from fedsift.store.claim import choose_run_folder
from fedsift.store.csv_text import to_csv
from fedsift.store.files import write_atomically
from fedsift.store.migrations import migrate_sweep
from fedsift.store.result_file import read_metrics, read_result
from fedsift.sweeps.cells import Cell, SweepLayout
from fedsift.sweeps.metrics import curves, final_metrics
from fedsift.sweeps.shards import Shard
from fedsift.sweeps.tuning import trial_rows, with_choices

FORMAT = 1  # of sweep.json, which also stands for the cells' ids

_OUTPUTS = (
    "cells",
    "figures",
    "tables",
    "tensorboard",
    "outputs.json",
    "results.csv",
    "tables.md",
    "tables.tex",
    "trials.csv",
)
_WHOLE_SWEEP = Shard()


class SweepFolder:
    """The paths in a sweep's folder, and the reading of its manifest and its cells' results."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = path / "sweep.json"
        # The report is removed when sweep.json or results.csv changes, and is written after the
        # figures. So if it exists, they are up to date.
        self.report = path / "report.html"

    def cell(self, cell: Cell) -> Path:
        """Return a cell's run folder."""
        return self.path / "cells" / cell.id

    def check(self) -> None:
        """Refuse a folder in which a sweep would overwrite something else."""
        try:
            choose_run_folder(self.path)
            for name in _OUTPUTS:
                if os.path.lexists(self.path / name):
                    raise InputError(f"{self.path} already holds {name}. Choose another folder.")
        except InputError:
            # A folder with a sweep.json is a sweep's, and may be used again. That file is looked
            # for last, as another shard may write it at any moment.
            if not os.path.lexists(self.manifest):
                raise
            self.planned_layout()  # which refuses a damaged one

    @contextmanager
    def claimed(self, layout: SweepLayout, shard: Shard = _WHOLE_SWEEP) -> Iterator[None]:
        """Write a layout to sweep.json, and lock the folder against all but its other shards."""
        with ExitStack() as claim:
            try:
                with self.writing():
                    self._refuse_clashing_sweep(layout, shard)
                    claim.enter_context(FileLock(self._lock_path(shard)))
                    self._store(layout)
            except OSError as error:
                reason = error.strerror or error
                raise InputError(f"Cannot start a sweep in {self.path}: {reason}.") from None
            yield

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Lock the files that all shards write, such as sweep.json and the tables."""
        with FileLock(self.path / ".writing.lock"):
            yield

    def layout(self) -> SweepLayout:
        """Return the stored layout, with the trials' scores and the winners as far as known."""
        return self.with_choices(self.planned_layout())

    def planned_layout(self) -> SweepLayout:
        """Read sweep.json, which holds no result.

        Raises:
            InputError: It is damaged, or has another format.
        """
        try:
            stored = json.loads(self.manifest.read_bytes())
            version = stored["format"]
            if version == FORMAT:
                return TypeAdapter(SweepLayout).validate_python(migrate_sweep(stored))
        except ValidationError as error:
            place = ".".join(map(str, error.errors()[0]["loc"]))
            raise InputError(f"{self.manifest} is damaged at {place}.") from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.manifest} is damaged ({error!r}).") from None
        raise InputError(f"{self.path} has format {version!r}; this fedsift reads format {FORMAT}.")

    def with_choices(self, layout: SweepLayout) -> SweepLayout:
        """Add the trials' scores to a planned layout, and the winners of the finished searches."""
        if not layout.tuning:
            return layout
        metric = layout.tuning.metric
        return with_choices(layout, lambda cell: self.score(cell, metric), self.has_ended)

    def write_trials(self, layout: SweepLayout) -> None:
        """Write trials.csv for a layout with choices, or remove it if the sweep tunes nothing."""
        path = self.path / "trials.csv"
        if layout.tuning:
            write_atomically(path, to_csv(trial_rows(layout.tuning, self.error)), shared=True)
        else:
            path.unlink(missing_ok=True)

    def result(self, cell: Cell) -> dict[str, Any] | None:
        """Return a cell's result.json, or None if the cell has not finished."""
        path = self.cell(cell)
        return read_result(path, path) if (path / "result.json").exists() else None

    def error(self, cell: Cell) -> str | None:
        """Return the message of a cell that failed: the first line of its error.txt."""
        try:
            return (self.cell(cell) / "error.txt").read_text("utf-8").partition("\n")[0]
        except FileNotFoundError:
            return None

    def has_ended(self, cell: Cell) -> bool:
        """Say whether a cell has finished or failed."""
        return any((self.cell(cell) / name).exists() for name in ("result.json", "error.txt"))

    def score(self, cell: Cell, metric: str) -> float | None:
        """Return one of a cell's metrics, or None if it has not finished or has no such metric."""
        result = self.result(cell)
        if not result:
            return None
        return final_metrics(result, curves(read_metrics(self.cell(cell)))).get(metric)

    def _lock_path(self, shard: Shard) -> Path:
        """Return the file that is locked for as long as a shard runs."""
        suffix = f"-{shard.number}-of-{shard.total}" if shard.total > 1 else ""
        return self.path / f".lock{suffix}"

    def _refuse_clashing_sweep(self, layout: SweepLayout, shard: Shard) -> None:
        """Refuse to start beside a command that could write to the same cells."""
        running = [path for path in self.path.glob(".lock*") if _is_locked(path)]
        if not running:
            return
        clash = f"Another sweep is running in {self.path}"
        is_same_total = all(path.name.endswith(f"-of-{shard.total}") for path in running)
        if not is_same_total:
            raise InputError(f"{clash}. Only shards with the same N can run at once.")
        if self._lock_path(shard) in running:
            raise InputError(f"{clash}, as shard {shard.number}/{shard.total} too.")
        if _runs_of(self.planned_layout()) != _runs_of(layout):
            raise InputError(f"{clash}, with other cells. Give all shards the same settings.")

    def _store(self, layout: SweepLayout) -> None:
        text = json.dumps({"format": FORMAT} | asdict(layout), indent=1) + "\n"
        if not self.manifest.exists() or self.manifest.read_bytes() != text.encode():
            self.report.unlink(missing_ok=True)
            write_atomically(self.manifest, text, shared=True)


def _is_locked(path: Path) -> bool:
    try:
        with FileLock(path).acquire(blocking=False):
            return False
    except Timeout:
        return True


def _runs_of(layout: SweepLayout) -> list[tuple[str, str]]:
    """Return all that decides which shard gets which run."""
    return [(cell.id, cell.name) for cell in layout.runs()]
