"""The undocumented parts of Flower that a run uses: messages, waits and the server's optimisers."""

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
from flwr.supercore.run import Run as Run  # Every `Grid` must hold one.
from flwr.supercore.task_identity import TaskIdentity

SERVER_NODE = 1  # the id that Flower gives the server

_OPTIMIZER_ATTRIBUTES = ("momentum_vector", "m_t", "v_t")  # FedAvgM's one, and FedAdam's two


def act_as_server(run: Run) -> None:
    """Make this process the server of a run, so that it can create messages.

    `Message` reads its sender from a global, which only Flower's own runtime would set.
    """
    TaskIdentity.run_id = run.run_id
    TaskIdentity.task_id = run.run_id
    TaskIdentity.node_id = SERVER_NODE


def set_message_id(message: Message, id: str) -> None:
    """Give a message its id. A grid must do so, but the property has no setter."""
    vars(message.metadata)["_message_id"] = id


def shorten_waits() -> None:
    """Have Flower retry sooner for the pieces of a message, for the rest of the process.

    It would sleep for a second when a piece is still on its way, as most are. Its callers offer
    no way to pass the argument, so this changes the default.
    """
    for pull in (inflatable_utils.pull_objects, inflatable_utils.pull_and_inflate_object_from_tree):
        pull.__kwdefaults__ = (pull.__kwdefaults__ or {}) | {"initial_backoff": 0.05}


@contextmanager
def pulling_until(deadline: float) -> Iterator[None]:
    """Have `Grid.pull_messages` give up on unfinished uploads at a deadline, by `time.monotonic`.

    It takes no timeout, and would wait for minutes. In place of a reply that it gives up on, it
    returns an error for which `is_unfinished` holds.
    """
    grid_module = sys.modules.get("flwr.superlink.grid.http_grid")
    if grid_module is None:  # No SuperLink's grid is in use, and only that has uploads.
        yield
        return

    def pull_objects(*args: Any, **kwargs: Any) -> dict[str, bytes]:
        kwargs["max_time"] = max(deadline - time.monotonic(), 0)
        kwargs["max_tries_per_object"] = None
        kwargs["backoff_cap"] = 0.25
        return inflatable_utils.pull_objects(*args, **kwargs)

    vars(grid_module)["pull_objects"] = pull_objects
    try:
        yield
    finally:
        vars(grid_module)["pull_objects"] = inflatable_utils.pull_objects


def is_unfinished(reply: Message) -> bool:
    """Say whether a reply is the error that stands for an upload which did not end in time."""
    return reply.has_error() and reply.error.code == ErrorCode.MESSAGE_UNAVAILABLE


def optimizer_state(strategy: FedAvg) -> dict[str, Any]:
    """Return the moments of one of Flower's server optimisers, which has no accessor for them."""
    return {name: value for name, value in vars(strategy).items() if name in _OPTIMIZER_ATTRIBUTES}


def restore_optimizer(
    strategy: FedAvg, round: int, weights: ArrayRecord, state: dict[str, Any]
) -> None:
    """Prepare one of Flower's server optimisers to aggregate a round.

    Args:
        strategy: The optimiser, which is changed in place.
        round: The round's number.
        weights: The weights that went out to the sites.
        state: What `optimizer_state` returned after the round before.
    """
    # Only `configure_train` takes the weights. At a fraction of 0, it asks the grid for no nodes.
    vars(strategy).update(state, fraction_train=0.0)
    strategy.configure_train(round, weights, ConfigRecord(), cast(Grid, None))
