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
    courier, progress, idle = strategy.courier, Progress(job, strategy, board), 0
    for round in range(len(progress.history) + 1, job.config.rounds + 1):
        if strategy.finished:
            break
        if courier.link.deployed:  # where the next exchange may have to wait for a quorum
            progress.show()
        courier.absent = job.absentees(round)
        try:
            line = _round(strategy, grid, progress, round)
        finally:
            progress.show()
        idle = 0 if line.get("sites") else idle + 1
        progress.add(line, checkpoint=not idle)  # so a resumed run tries those rounds again
        if idle == min(PATIENCE, job.config.rounds):
            progress.show()
            raise RunError(
                f"Too few sites could train, for {idle} round(s) in a row. {courier.last_trouble()}"
            )
    progress.show()
    courier.absent = {}
    return strategy.kept(progress.weights), progress.history


def _round(strategy: Strategy, grid: Grid, progress: Progress, round: int) -> dict[str, Any]:
    """The round before is scored while the sites train."""
    courier, arrays = strategy.courier, to_arrays(progress.weights)
    started, earlier_failures = time.monotonic(), len(courier.failures)
    messages = strategy.configure_train(round, arrays, ConfigRecord(), grid)
    replies = courier.link.deliver(messages, meanwhile=progress.show)
    updated, trained = strategy.aggregate_train(round, replies)
    if updated is not None:
        arrays, progress.weights = updated, to_state(updated)
    line: dict[str, Any] = {"round": round, **(trained or {})}
    if not line.get("sites") or line.get("rows") == 0:
        line["note"] = f"{courier.shortfall or 'No site trained.'} The model is unchanged."
    elif messages := list(strategy.configure_evaluate(round, arrays, ConfigRecord(), grid)):
        line |= strategy.aggregate_evaluate(round, courier.link.deliver(messages)) or {}
    if failed := {failure.site: failure.reason for failure in courier.failures[earlier_failures:]}:
        line["failed"] = failed
    return line | {"seconds": time.monotonic() - started}
