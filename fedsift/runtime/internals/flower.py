"""The undocumented parts of Flower that a run uses: messages, and the server's optimisers."""

from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, Error, Message
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg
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


def error_reply(message: Message, reason: str) -> Message:
    """Return the reply that Flower would send if the ClientApp had raised an exception."""
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


def says_node_has_gone(response: Message) -> bool:
    """Say whether a response is the SuperLink's error for a node that went offline."""
    return response.has_error() and response.error.code == ErrorCode.NODE_UNAVAILABLE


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
