"""The round loop."""

import time
from typing import Any

from flwr.app import ConfigRecord
from flwr.serverapp import Grid

from fedsift.errors import RunError
from fedsift.messages.records import to_arrays, to_state
from fedsift.models.network import State
from fedsift.server.job import Job
from fedsift.server.progress import Progress
from fedsift.store.board import Board
from fedsift.strategies.base import Strategy

PATIENCE = 3  # rounds in a row that do not count, before the run gives up


def train(
    job: Job, strategy: Strategy, grid: Grid, board: Board
) -> tuple[State, list[dict[str, Any]]]:
    """Run the rounds that remain. Return the network's weights, and the lines of metrics.jsonl."""
    courier, progress, idle = strategy.courier, Progress(job, strategy), 0
    for round in range(len(progress.history) + 1, job.config.rounds + 1):
        if strategy.finished:
            break
        courier.absent = job.absentees(round)
        line = _round(job, strategy, grid, progress, round)
        idle = 0 if line.get("sites") else idle + 1
        progress.add(line, checkpoint=not idle)  # so a resumed run tries those rounds again
        board(line)
        job.watcher.round_ended(line)
        if idle == min(PATIENCE, job.config.rounds):
            raise RunError(
                f"Too few sites could train, for {idle} round(s) in a row. {courier.last_trouble()}"
            )
    courier.absent = {}
    return strategy.kept(progress.weights), progress.history


def _round(
    job: Job, strategy: Strategy, grid: Grid, progress: Progress, round: int
) -> dict[str, Any]:
    courier, arrays = strategy.courier, to_arrays(progress.weights)
    started, earlier_failures = time.monotonic(), len(courier.failures)
    messages = strategy.configure_train(round, arrays, ConfigRecord(), grid)
    updated, trained = strategy.aggregate_train(round, courier.link.deliver(messages))
    if updated is not None:
        arrays, progress.weights = updated, to_state(updated)
    line: dict[str, Any] = {"round": round, **(trained or {})}
    if not line.get("sites") or line.get("rows") == 0:
        line["note"] = f"{courier.shortfall or 'No site trained.'} The model is unchanged."
    elif messages := list(strategy.configure_evaluate(round, arrays, ConfigRecord(), grid)):
        line |= strategy.aggregate_evaluate(round, courier.link.deliver(messages)) or {}
    if (model := strategy.model(progress.weights)) is not None:
        line |= job.scorer.accuracy(model)
    if failed := {failure.site: failure.reason for failure in courier.failures[earlier_failures:]}:
        line["failed"] = failed
    return line | {"seconds": time.monotonic() - started}
