"""Check a sweep's missing cells, run them, and bring its outputs up to date."""

import json
import shutil
import uuid
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from fedsift.core.errors import InputError, some
from fedsift.store.files import write_atomically
from fedsift.store.result_file import read_metrics
from fedsift.sweeps.cells import Cell, SweepLayout
from fedsift.sweeps.folder import SweepFolder
from fedsift.sweeps.output.results import Results, cell_columns
from fedsift.sweeps.output.tables.choice import main_tables
from fedsift.sweeps.output.tensorboard import log_to_board
from fedsift.sweeps.output.write import write_outputs
from fedsift.sweeps.plan import Plan
from fedsift.sweeps.running.display import Display
from fedsift.sweeps.running.engine import open_workers
from fedsift.sweeps.running.schedule import Schedule
from fedsift.sweeps.running.tasks import CellOutcome, check_cell, check_cell_offline, run_cell
from fedsift.sweeps.running.workers import CellTask, Workers
from fedsift.sweeps.shards import Shard, Work, work_of
from fedsift.sweeps.tuning import cells_on_test_rows, pending_cells

OnRound = Callable[[dict[str, Any]], object] | None

# The files of a run folder that hold no row, and so get the user's usual permissions.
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
        The rows of results.csv. A shard returns only those of its own cells.
    """
    folder = SweepFolder(plan.out)
    folder.check()
    work = work_of(plan.shard, plan.layout)
    display = Display(progress)
    with display.progress, ExitStack() as claim:
        schedule = _schedule(plan, work, folder)
        if schedule.queue:
            with open_workers(plan, address, len(schedule.expected())) as workers:
                _check_cells(plan, work, schedule, workers, check_cell)
                claim.enter_context(folder.claimed(plan.layout, plan.shard))
                # Another sweep may have finished some cells while this one was being checked.
                schedule = _schedule(plan, work, folder)
                display.start(schedule.expected(), _finished_cells(work, folder), workers.count())
                _run_cells(plan, schedule, folder, workers, display, on_round)
        else:
            claim.enter_context(folder.claimed(plan.layout, plan.shard))
            display.say(f"All {work.size():,} cells{_of_shard(plan.shard)} are done.")
        _fail_undecided(schedule, folder)
        with folder.writing():
            runs = _conclude(plan, folder, display)

    if plan.shard.total > 1:
        pending = [cell for search in work.searches for cell in pending_cells(search)]
        own_folders = {f"cells/{cell.id}" for cell in work.possible_cells() + pending}
        runs = runs[runs["folder"].isin(own_folders)].reset_index(drop=True)
    failures = runs["error"].count()
    if failures and not progress:
        warnings.warn(f"{failures} cells failed; see the error column.", stacklevel=3)
    runs.attrs["out"] = str(folder.path)
    return runs


def list_cells(plan: Plan, address: str | None, progress: bool) -> pd.DataFrame:
    """Check the missing cells, and return every cell and trial with its status. This is a dry run.

    Nothing is written or fetched, so a cell whose data set or model is absent is checked in part.
    """
    folder = SweepFolder(plan.out)
    folder.check()
    work = work_of(plan.shard, plan.layout)
    display = Display(progress)
    with display.progress:
        downloads: set[str] = set()
        schedule = _schedule(plan, work, folder)
        if schedule.queue:
            with open_workers(replace(plan, engine="local"), address, 1) as workers:
                downloads = _check_cells(plan, work, schedule, workers, check_cell_offline)

        own_names = {cell.name for cell in work.possible_cells()}
        cells = [cell for cell in folder.with_choices(plan.layout).runs() if cell.name in own_names]
        rows = []
        for cell in cells:
            status = "done" if folder.result(cell) else "to run"
            display.say(f"{status:8}{cell.name}")
            row = cell_columns(cell, plan.layout.varied, {}) | {"status": status}
            if plan.layout.tuning:
                row["is_trial"] = bool(cell.trial)
            rows.append(row)
        verdict = "valid so far" if downloads else "all valid"
        counts = f"{len(rows):,} cells{_of_shard(plan.shard)}, {verdict}"
        display.say(f"{counts}; {len(schedule.expected()):,} to run in {plan.out}")
        if downloads:
            display.say(f"The sweep will download {some(sorted(downloads))}, and check the rest.")
    return pd.DataFrame(rows)


def _schedule(plan: Plan, work: Work, folder: SweepFolder) -> Schedule:
    tuning = plan.layout.tuning
    return Schedule(work, folder, tuning.metric if tuning else "")


def _of_shard(shard: Shard) -> str:
    return f" of shard {shard.number}/{shard.total}" if shard.total > 1 else ""


def _check_cells(
    plan: Plan, work: Work, schedule: Schedule, workers: Workers, check: CellTask
) -> set[str]:
    """Check one seed of each missing cell, by `check_cell` or `check_cell_offline`.

    Returns:
        The downloads that were skipped.

    Raises:
        InputError: A cell cannot run.
    """
    cells = list(schedule.queue)
    queued_ids = {cell.id for cell in cells}
    for search in work.searches:  # trials read no test rows, so they would miss a fault in those
        if any(trial.cell.id in queued_ids for trial in search):
            cells += cells_on_test_rows(search[0])

    on_splits = plan.layout.repetition == "split"
    if on_splits:  # the last split stands for all, as a file that has it has the others
        cells.sort(key=lambda cell: cell.seed, reverse=True)
    samples: dict[str, Cell] = {}
    for cell in cells:
        settings = cell.settings | {"data.split": 0} if on_splits else cell.settings
        samples.setdefault(json.dumps(settings), cell)

    downloads = set()
    for cell, outcome in workers.run(check, deque(samples.values()), lambda cell: (cell,)):
        if outcome.error:
            raise InputError(f"{cell.name}: {outcome.error}")
        if outcome.skipped_download:
            downloads.add(outcome.skipped_download)
    return downloads


def _run_cells(
    plan: Plan,
    schedule: Schedule,
    folder: SweepFolder,
    workers: Workers,
    display: Display,
    on_round: OnRound,
) -> None:
    """Run the schedule's cells, and store and announce each one as it ends."""
    marker = _new_marker(folder, plan.shard)
    outcomes = workers.run(run_cell, schedule.queue, lambda cell: (cell, folder.cell(cell), marker))
    try:
        for cell, outcome in outcomes:
            _store_outcome(folder, cell, outcome)
            skipped = schedule.cell_ended(cell)
            for ended in [cell, *skipped]:
                display.cell_ended(ended, *_status(folder, ended), workers.count())
            if cell.trial or outcome.error:
                continue
            if plan.tensorboard:
                log_to_board(folder, _with_cell(plan.layout, cell), cell)
            if on_round:
                for line in read_metrics(folder.cell(cell)):
                    on_round(cell_columns(cell, [], {}) | line)
    except KeyboardInterrupt:
        display.say("Stopped. The finished cells are kept, and the same command goes on from them.")
        raise
    finally:
        marker.unlink(missing_ok=True)


def _status(folder: SweepFolder, cell: Cell) -> tuple[str, float | None]:
    """Return how a cell has ended, and the seconds that it took if it has finished."""
    result = folder.result(cell)
    if not result:
        error = folder.error(cell)
        return f"failed: {error}" if error else "not run", None
    status = "done"
    if result["accuracy"] is not None:
        rows = "validation " if cell.trial else ""
        status = f"{rows}accuracy {result['accuracy']:.1%}"
    return status, result["seconds"]["total"]


def _with_cell(layout: SweepLayout, cell: Cell) -> SweepLayout:
    """Put a cell in the place of the one with its name, which may be pending."""
    cells = [cell if other.name == cell.name else other for other in layout.cells]
    return replace(layout, cells=cells)


def _finished_cells(work: Work, folder: SweepFolder) -> list[tuple[Cell, float]]:
    """Return each finished cell with the seconds that it took."""
    finished = []
    for cell in {cell.id: cell for cell in work.possible_cells()}.values():
        result = folder.result(cell)
        if result:
            finished.append((cell, result["seconds"]["total"]))
    return finished


def _new_marker(folder: SweepFolder, shard: Shard) -> Path:
    """Make the file by which a worker tells whether it can see the sweep's disk."""
    prefix = f".running-{shard.number}-"
    for stale in folder.path.glob(f"{prefix}*"):
        stale.unlink()
    marker = folder.path / f"{prefix}{uuid.uuid4().hex}"
    marker.touch()
    return marker


def _store_outcome(folder: SweepFolder, cell: Cell, outcome: CellOutcome) -> None:
    """Write a failed cell's error.txt, and any files that came back from another machine."""
    path = folder.cell(cell)
    if outcome.files:
        shutil.rmtree(path, ignore_errors=True)
    # result.json marks a cell as finished, so it is written last.
    for name in sorted(outcome.files, key=lambda name: name == "result.json"):
        write_atomically(path / name, outcome.files[name], shared=name in _SHARED_FILES)
    if outcome.error:
        write_atomically(path / "error.txt", outcome.error)


def _fail_undecided(schedule: Schedule, folder: SweepFolder) -> None:
    """Mark the cells of each search without a winner as failed."""
    for search in schedule.undecided:
        errors = filter(None, (folder.error(trial.cell) for trial in search))
        cause = next(errors, "No trial has a value of tune.metric.")
        for cell in pending_cells(search):
            write_atomically(folder.cell(cell) / "error.txt", f"Tuning found no winner. {cause}")


def _conclude(plan: Plan, folder: SweepFolder, display: Display) -> pd.DataFrame:
    """Write the outputs, unless other shards have cells left. Return the rows of results.csv."""
    layout = folder.with_choices(plan.layout)
    folder.write_trials(layout)
    results = Results(folder, layout)
    left = sum(not folder.has_ended(cell) for cell in layout.runs())
    if left and plan.shard.total > 1:
        display.say(f"Other shards have {left:,} cells left. The last to end writes the tables.")
        return results.csv_rows
    write_outputs(results, redraw=False)
    if plan.tensorboard:
        log_to_board(folder, layout)
    _show_results(results, display)
    return results.csv_rows


def _show_results(results: Results, display: Display) -> None:
    for table in main_tables(results):
        display.show(table)
    for cell, error in results.failures:
        display.say(f"Failed  {cell.name}: {error}", "red")
    display.say(f"Runs    {results.folder.path / 'results.csv'}")
    if results.layout.tuning:
        display.say(f"Trials  {results.folder.path / 'trials.csv'}")
    display.say(f"Tables  {results.folder.path / 'tables.md'}")
    display.say(f"Report  {results.folder.report}")
