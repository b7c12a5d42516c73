"""Check a sweep's missing cells, run them, and bring its outputs up to date."""

import json
import shutil
import uuid
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import joblib
import pandas as pd

from fedsift.core.errors import InputError, some
from fedsift.core.optional import require
from fedsift.core.process import is_ray_running
from fedsift.runtime.workers.worker_process import can_spawn, parallel_engine
from fedsift.store.files import write_atomically
from fedsift.store.result_file import read_metrics
from fedsift.sweeps.cells import Cell
from fedsift.sweeps.display import Display
from fedsift.sweeps.folder import SweepFolder
from fedsift.sweeps.outputs import log_to_board, write_outputs
from fedsift.sweeps.plan import Plan
from fedsift.sweeps.results import Results, cell_columns
from fedsift.sweeps.tables import main_tables
from fedsift.sweeps.tasks import CellOutcome, check_cell, check_cell_offline, run_cell
from fedsift.sweeps.workers import CellTask, Workers, spawned_workers

OnRound = Callable[[dict[str, Any]], object] | None

_SHARED_FILES = ("config.toml", "metrics.jsonl", "report.html", "result.json", "start.json")


def run_sweep(
    plan: Plan, address: str | None, progress: bool, on_round: OnRound = None
) -> pd.DataFrame:
    """Run the cells that have no result yet, and write the sweep's outputs.

    Every missing cell is checked first, so that bad input ends the sweep before it writes anything.

    Args:
        plan: The cells, and where to run them.
        address: A Ray cluster, which takes precedence over the plan's.
        progress: Whether to print progress and the main tables.
        on_round: Is called with each line of a cell's metrics, once that cell has finished.

    Returns:
        The rows of results.csv.
    """
    folder = SweepFolder(plan.out)
    display = Display(progress)
    with display.progress, ExitStack() as claim:
        missing = _missing_cells(plan, folder)
        if missing:
            with _open_workers(plan, address, len(missing)) as workers:
                _check_cells(missing, workers, check_cell)
                claim.enter_context(folder.claimed(plan.layout))
                _run_cells(plan, folder, workers, display, on_round)
        else:
            claim.enter_context(folder.claimed(plan.layout))
            display.say(f"All {len(plan.layout.cells):,} cells are done.")
        results = Results(folder, plan.layout)
        write_outputs(results, redraw=False)
        if plan.tensorboard:
            log_to_board(folder, plan.layout)
        _show_results(results, display)
    if results.failures and not progress:
        warnings.warn(f"{len(results.failures)} cells failed; see the error column.", stacklevel=3)
    results.runs.attrs["out"] = str(folder.path)
    return results.runs


def list_cells(plan: Plan, address: str | None, progress: bool) -> pd.DataFrame:
    """Check the missing cells, and return every cell with its status. This is a dry run.

    Nothing is written or fetched, so a cell whose data set or model is absent is checked in part.
    """
    folder = SweepFolder(plan.out)
    display = Display(progress)
    with display.progress:
        downloads: set[str] = set()
        missing = _missing_cells(plan, folder)
        if missing:
            with _open_workers(replace(plan, engine="local"), address, len(missing)) as workers:
                downloads = _check_cells(missing, workers, check_cell_offline)
        missing_ids = {cell.id for cell in missing}
        rows = []
        for cell in plan.layout.cells:
            status = "to run" if cell.id in missing_ids else "done"
            display.say(f"{status:8}{cell.name}")
            rows.append(cell_columns(cell, plan.layout.varied, {}) | {"status": status})
        verdict = "valid so far" if downloads else "all valid"
        display.say(f"{len(rows):,} cells, {verdict}; {len(missing):,} to run in {plan.out}")
        if downloads:
            display.say(f"The sweep will download {some(sorted(downloads))}, and check the rest.")
    return pd.DataFrame(rows)


def _missing_cells(plan: Plan, folder: SweepFolder) -> list[Cell]:
    """Return the cells to run, seed by seed, so that an unfinished sweep fills a whole table."""
    folder.check()
    cells = {cell.id: cell for cell in plan.layout.cells}.values()
    seeds = dict.fromkeys(cell.seed for cell in cells)
    seed_order = {seed: position for position, seed in enumerate(seeds)}
    missing = [cell for cell in cells if not folder.result(cell)]
    return sorted(missing, key=lambda cell: seed_order[cell.seed])


def _open_workers(
    plan: Plan, address: str | None, cell_count: int
) -> AbstractContextManager[Workers]:
    address = address or plan.address
    cores = min(plan.workers or cell_count, cell_count, joblib.cpu_count())
    engine = "ray" if address else _choose_engine(plan, cores)
    if engine == "local":
        return nullcontext(Workers(plan))
    if engine == "spawn":
        return spawned_workers(plan, cores)
    require("A sweep on Ray", "ray")
    from fedsift.sweeps.ray_workers import ray_workers  # no other sweep imports Ray

    return ray_workers(plan, address, cores)


def _choose_engine(plan: Plan, cores: int) -> str:
    """Choose where the cells run. A Ray that the caller has started is used as it is."""
    if plan.engine in ("local", "ray"):
        return plan.engine
    if plan.engine == "auto" and is_ray_running():
        return "ray"
    if plan.engine == "auto" and cores < 2:
        return "local"
    return parallel_engine(can_spawn(on_gpu=_may_use_gpu(plan)))


def _may_use_gpu(plan: Plan) -> bool:
    if all(cell.settings.get("device") == "cpu" for cell in plan.layout.cells):
        return False
    import torch  # which is slow to import

    return torch.cuda.device_count() > 0


def _check_cells(cells: list[Cell], workers: Workers, check: CellTask) -> set[str]:
    """Check the first seed of each combination of settings. Return the downloads skipped."""
    first_seeds = {json.dumps(cell.settings): cell for cell in reversed(cells)}
    calls = [(cell,) for cell in reversed(first_seeds.values())]
    downloads = set()
    for cell, outcome in workers.run(check, calls):
        if outcome.error:
            raise InputError(f"{cell.name}: {outcome.error}")
        if outcome.skipped_download:
            downloads.add(outcome.skipped_download)
    return downloads


def _run_cells(
    plan: Plan, folder: SweepFolder, workers: Workers, display: Display, on_round: OnRound
) -> None:
    # Another sweep may have finished some cells while this one was being checked.
    missing = _missing_cells(plan, folder)
    display.start(missing, _finished_cells(plan, folder), workers.count())
    marker = _new_marker(folder)
    calls = ((cell, folder.cell(cell), marker) for cell in missing)
    try:
        for cell, outcome in workers.run(run_cell, calls):
            _store_outcome(folder, cell, outcome)
            result = folder.result(cell)
            if not result:
                display.cell_ended(cell, f"failed: {folder.error(cell)}", None, workers.count())
                continue
            accuracy = result["accuracy"]
            status = "done" if accuracy is None else f"accuracy {accuracy:.1%}"
            display.cell_ended(cell, status, result["seconds"]["total"], workers.count())
            if plan.tensorboard:
                log_to_board(folder, plan.layout, cell)
            if on_round:
                for line in read_metrics(folder.cell(cell)):
                    on_round(cell_columns(cell, [], {}) | line)
    except KeyboardInterrupt:
        display.say("Stopped. The finished cells are kept, and the same command goes on from them.")
        raise
    finally:
        marker.unlink(missing_ok=True)


def _finished_cells(plan: Plan, folder: SweepFolder) -> list[tuple[Cell, float]]:
    """Return each finished cell with the seconds that it took."""
    finished = []
    for cell in plan.layout.cells:
        result = folder.result(cell)
        if result:
            finished.append((cell, result["seconds"]["total"]))
    return finished


def _new_marker(folder: SweepFolder) -> Path:
    """Make the file by which a worker tells whether it can see the sweep's disk."""
    for stale in folder.path.glob(".running-*"):
        stale.unlink()
    marker = folder.path / f".running-{uuid.uuid4().hex}"
    marker.touch()
    return marker


def _store_outcome(folder: SweepFolder, cell: Cell, outcome: CellOutcome) -> None:
    path = folder.cell(cell)
    if outcome.files:
        shutil.rmtree(path, ignore_errors=True)
    # result.json marks a cell as finished, so it is written last.
    for name in sorted(outcome.files, key=lambda name: name == "result.json"):
        write_atomically(path / name, outcome.files[name], shared=name in _SHARED_FILES)
    if outcome.error:
        write_atomically(path / "error.txt", outcome.error)


def _show_results(results: Results, display: Display) -> None:
    for table in main_tables(results):
        display.show(table)
    for cell, error in results.failures:
        display.say(f"Failed  {cell.name}: {error}", "red")
    display.say(f"Runs    {results.folder.path / 'results.csv'}")
    display.say(f"Tables  {results.folder.path / 'tables.md'}")
    display.say(f"Report  {results.folder.report}")
