"""Check a sweep's missing cells, run them, and bring its outputs up to date."""

import json
import shutil
import uuid
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import pandas as pd

from fedsift.core.errors import InputError, some
from fedsift.store.files import write_atomically
from fedsift.store.result_file import read_metrics
from fedsift.sweeps.board import log_to_board
from fedsift.sweeps.cells import Cell
from fedsift.sweeps.choice import open_workers
from fedsift.sweeps.display import Display
from fedsift.sweeps.folder import SweepFolder
from fedsift.sweeps.outputs import write_outputs
from fedsift.sweeps.plan import Plan
from fedsift.sweeps.results import Results, place_of
from fedsift.sweeps.tables import main_tables
from fedsift.sweeps.tasks import Outcome, check_cell, check_cell_offline, run_cell
from fedsift.sweeps.workers import Task, Workers

OnRound = Callable[[dict[str, Any]], object] | None

_SHARED_FILES = ("config.toml", "metrics.jsonl", "report.html", "result.json", "start.json")


def list_cells(plan: Plan, address: str | None, progress: bool) -> pd.DataFrame:
    """Check the missing cells, and return every cell with its status. Nothing is written.

    Nor is anything fetched, so a cell whose data set or model is not here is checked only in part.
    """
    folder, display = SweepFolder(plan.out), Display(progress)
    with display.progress:
        downloads: set[str] = set()
        if missing := _missing(plan, folder):
            with open_workers(replace(plan, engine="local"), address, len(missing)) as workers:
                downloads = _check(missing, workers, check_cell_offline)
        waiting, rows = {cell.id for cell in missing}, []
        for cell in plan.layout.cells:
            status = "to run" if cell.id in waiting else "done"
            display.say(f"{status:8}{cell.name}")
            rows.append(place_of(cell, plan.layout.varied, {}) | {"status": status})
        verdict = "valid so far" if downloads else "all valid"
        display.say(f"{len(rows):,} cells, {verdict}; {len(missing):,} to run in {plan.out}")
        if downloads:
            display.say(f"The sweep will download {some(sorted(downloads))}, and check the rest.")
    return pd.DataFrame(rows)


def run_sweep(
    plan: Plan, address: str | None, progress: bool, on_round: OnRound = None
) -> pd.DataFrame:
    folder, display = SweepFolder(plan.out), Display(progress)
    with display.progress, ExitStack() as claim:
        if missing := _missing(plan, folder):
            with open_workers(plan, address, len(missing)) as workers:
                _check(missing, workers, check_cell)
                claim.enter_context(folder.claimed(plan.layout))
                _run(plan, folder, workers, display, on_round)
        else:
            claim.enter_context(folder.claimed(plan.layout))
            display.say(f"All {len(plan.layout.cells):,} cells are done.")
        results = Results(folder, plan.layout)
        write_outputs(results, redraw=False)
        if plan.tensorboard:
            log_to_board(folder, plan.layout)
        for table in main_tables(results):
            display.show(table)
        for cell, error in results.failures:
            display.say(f"Failed  {cell.name}: {error}", "red")
        for name, file in (("Runs", "results.csv"), ("Tables", "tables.md")):
            display.say(f"{name:8}{folder.path / file}")
        display.say(f"Report  {folder.report}")
    if results.failures and not progress:
        warnings.warn(f"{len(results.failures)} cells failed; see the error column.", stacklevel=3)
    results.runs.attrs["out"] = str(folder.path)
    return results.runs


def _missing(plan: Plan, folder: SweepFolder) -> list[Cell]:
    """Return the cells to run. The first seed leads, so that an unfinished sweep fills a table."""
    folder.check()
    cells = {cell.id: cell for cell in plan.layout.cells}.values()
    seeds = {seed: place for place, seed in enumerate(dict.fromkeys(cell.seed for cell in cells))}
    return sorted((c for c in cells if not folder.result(c)), key=lambda cell: seeds[cell.seed])


def _check(cells: list[Cell], workers: Workers, check: Task) -> set[str]:
    """Return the downloads that ``check`` has skipped. Of each set of seeds, one is checked."""
    distinct = {json.dumps(cell.settings): (cell,) for cell in reversed(cells)}
    downloads = set()
    for cell, outcome in workers.each(check, reversed(distinct.values())):
        if outcome.error:
            raise InputError(f"{cell.name}: {outcome.error}")
        if outcome.skipped_download:
            downloads.add(outcome.skipped_download)
    return downloads


def _run(
    plan: Plan, folder: SweepFolder, workers: Workers, display: Display, on_round: OnRound
) -> None:
    missing = _missing(plan, folder)  # another sweep may have ended while this one was checked
    results = ((cell, folder.result(cell)) for cell in plan.layout.cells)
    earlier = [(cell, result["seconds"]["total"]) for cell, result in results if result]
    display.start(missing, earlier, workers.count())
    for stale in folder.path.glob(".running-*"):
        stale.unlink()
    (mark := folder.path / f".running-{uuid.uuid4().hex}").touch()
    try:
        for cell, outcome in workers.each(run_cell, ((c, folder.cell(c), mark) for c in missing)):
            _store(folder, cell, outcome)
            if result := folder.result(cell):
                accuracy = result["accuracy"]
                words = "done" if accuracy is None else f"accuracy {accuracy:.1%}"
                display.cell_ended(cell, words, result["seconds"]["total"], workers.count())
                if plan.tensorboard:
                    log_to_board(folder, plan.layout, cell)
                for line in read_metrics(folder.cell(cell)) if on_round else ():
                    assert on_round
                    on_round(place_of(cell, [], {}) | line)
            else:
                display.cell_ended(cell, f"failed: {folder.error(cell)}", None, workers.count())
    except KeyboardInterrupt:
        display.say("Stopped. The finished cells are kept, and the same command goes on from them.")
        raise
    finally:
        mark.unlink(missing_ok=True)


def _store(folder: SweepFolder, cell: Cell, outcome: Outcome) -> None:
    path = folder.cell(cell)
    if outcome.files:
        shutil.rmtree(path, ignore_errors=True)
    for name in sorted(outcome.files, key=lambda name: name == "result.json"):  # it marks the end
        write_atomically(path / name, outcome.files[name], shared=name in _SHARED_FILES)
    if outcome.error:
        write_atomically(path / "error.txt", outcome.error)
