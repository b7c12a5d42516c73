"""Flower's undocumented parts that a run uses."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg
from flwr.supercore.inflatable import inflatable_utils
from flwr.supercore.run import Run as Run  # which every `Grid` must hold
from flwr.supercore.task_identity import TaskIdentity

SERVER_NODE = 1  # the id that Flower gives the server
OPTIMIZER_STATE = ("momentum_vector", "m_t", "v_t")  # of FedAvgM and FedAdam; it has no accessor


def act_as_server(run: Run) -> None:
    """`Message` reads its sender from here, and only Flower's own runtime would set it."""
    TaskIdentity.run_id, TaskIdentity.task_id = run.run_id, run.run_id
    TaskIdentity.node_id = SERVER_NODE


def set_message_id(message: Message, id: str) -> None:
    """A grid must give each message its id, but the property has no setter."""
    vars(message.metadata)["_message_id"] = id


def shorten_waits() -> None:
    """Flower sleeps for a second when a piece of a message is still on its way, as most are.

    Its callers offer no way to pass the argument. This holds for the rest of the process.
    """
    for pull in (inflatable_utils.pull_objects, inflatable_utils.pull_and_inflate_object_from_tree):
        pull.__kwdefaults__ = (pull.__kwdefaults__ or {}) | {"initial_backoff": 0.05}


@contextmanager
def pulling_until(deadline: float) -> Iterator[None]:
    """Have `Grid.pull_messages` give up on unfinished uploads then, by `time.monotonic`.

    It would wait for minutes, and takes no timeout. It returns an error that `is_unfinished`.
    """
    if not (grid := sys.modules.get("flwr.superlink.grid.http_grid")):
        yield
        return

    def pull(*given: Any, **named: Any) -> dict[str, bytes]:
        left = max(deadline - time.monotonic(), 0)
        limits: Any = {"max_time": left, "max_tries_per_object": None, "backoff_cap": 0.25}
        return inflatable_utils.pull_objects(*given, **named | limits)

    vars(grid)["pull_objects"] = pull
    try:
        yield
    finally:
        vars(grid)["pull_objects"] = inflatable_utils.pull_objects


def is_unfinished(reply: Message) -> bool:
    return reply.has_error() and reply.error.code == ErrorCode.MESSAGE_UNAVAILABLE


def restore(strategy: FedAvg, round: int, weights: ArrayRecord, state: dict[str, Any]) -> None:
    """Give a server optimiser its state and the weights that went out, without sampling nodes."""
    vars(strategy).update(state, fraction_train=0.0)
    strategy.configure_train(round, weights, ConfigRecord(), cast(Grid, None))


def optimizer_state(strategy: FedAvg) -> dict[str, Any]:
    return {name: value for name, value in vars(strategy).items() if name in OPTIMIZER_STATE}
