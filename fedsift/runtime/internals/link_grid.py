"""The ServerApp's grid in a deployment, which sends and reads `parcels`.

Flower's own grid cuts every message into pieces, and waits for up to two hours for a reply whose
upload has stalled. This one makes the same calls through that grid's client.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from flwr.app import Error, Message
from flwr.app.message.message import make_message
from flwr.common.constant import ErrorCode
from flwr.common.serde_utils import metadata_from_proto
from flwr.proto import message_pb2, runtime_pb2
from flwr.proto.node_pb2 import NodeInfo
from flwr.serverapp import Grid
from flwr.superlink.grid.http_grid import HttpGrid
from typing_extensions import override

from fedsift.runtime.internals.parcels import Parcel, pack

_PARCELS_PER_PUSH = 16  # which limits the size of one call


def with_parcels(grid: Grid) -> Grid:
    """Return a `LinkGrid` in place of a SuperLink's grid, and any other grid as it is."""
    return LinkGrid(grid) if isinstance(grid, HttpGrid) else grid


@dataclass
class _Incoming:
    """A reply whose head has come, with the contents of those pieces that have."""

    parcel: Parcel
    contents: dict[str, bytes] = field(default_factory=dict)


class LinkGrid(HttpGrid):
    """A grid that shares the connection and the run of the one that Flower gave the ServerApp."""

    def __init__(self, grid: HttpGrid) -> None:
        self._link = grid._runtime_client  # Reading this connects the grid, so it comes first.
        vars(self).update(vars(grid))  # its connection, its token and its run
        self._incoming: dict[str, _Incoming] = {}  # by the id of the message that each answers

    @override
    def get_nodes(self) -> Iterable[NodeInfo]:
        """Return the connected nodes, with the one that came last at the end."""
        return sorted(super().get_nodes(), key=lambda node: node.last_activated_at)

    @override
    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        parcels = pack(list(messages))
        message_ids: list[str] = []
        for start in range(0, len(parcels), _PARCELS_PER_PUSH):
            message_ids += self._push(parcels[start : start + _PARCELS_PER_PUSH])
        return message_ids

    @override
    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        """Return the replies that are whole. One that lacks pieces is kept for the next pull."""
        awaited = set(message_ids)
        for abandoned in self._incoming.keys() - awaited:
            self._free_pieces(self._incoming.pop(abandoned).parcel)

        unanswered = awaited - self._incoming.keys()
        if unanswered:
            request = runtime_pb2.PullAppMessagesRequest(message_ids=unanswered)
            response = self._link.PullMessages(request)
            pairs = zip(response.messages_list, response.message_object_trees, strict=True)
            for head, tree in pairs:
                self._incoming[head.metadata.reply_to_message_id] = _Incoming(Parcel(head, tree))

        replies = []
        for message_id, incoming in list(self._incoming.items()):
            if self._pull_pieces(incoming):
                del self._incoming[message_id]
                self._free_pieces(incoming.parcel)
                replies.append(_unpack(incoming))
        return replies

    def _push(self, parcels: list[Parcel]) -> Iterable[str]:
        """Push some messages, and return their ids. That of a refused message is empty."""
        request = runtime_pb2.PushAppMessagesRequest(
            messages_list=[parcel.head for parcel in parcels],
            message_object_trees=[parcel.tree for parcel in parcels],
        )
        response = self._link.PushMessages(request)
        pieces = {name: piece for parcel in parcels for name, piece in parcel.pieces.items()}
        for piece_id in response.objects_to_push:
            if piece_id in pieces:  # An inline message's root is asked for too.
                piece = message_pb2.PushObjectRequest(
                    node=self.node,
                    run_id=self.run.run_id,
                    session_id=response.session_id,
                    object_id=piece_id,
                    object_content=pieces[piece_id].deflate(),
                )
                self._link.PushObject(piece)
        return list(response.message_ids)

    def _pull_pieces(self, incoming: _Incoming) -> bool:
        """Pull the pieces that a reply lacks. Return False at one that is still on its way."""
        for piece_id in incoming.parcel.piece_ids:
            if piece_id in incoming.contents:
                continue
            request = message_pb2.PullObjectRequest(
                node=self.node, run_id=self.run.run_id, object_id=piece_id
            )
            response = self._link.PullObject(request)
            if response.object_found and not response.object_available:
                return False
            incoming.contents[piece_id] = response.object_content  # A lost one is empty.
        return True

    def _free_pieces(self, parcel: Parcel) -> None:
        if parcel.piece_ids:
            confirmation = message_pb2.ConfirmMessageReceivedRequest(
                node=self.node, run_id=self.run.run_id, message_object_id=parcel.id
            )
            self._link.ConfirmMessageReceived(confirmation)


def _unpack(incoming: _Incoming) -> Message:
    """Return a reply, or an error in its place if it is malformed."""
    try:
        return incoming.parcel.unpack(incoming.contents)
    except Exception as problem:
        reason = f"its reply cannot be read ({type(problem).__name__})"
        metadata = metadata_from_proto(incoming.parcel.head.metadata)
        return make_message(metadata, error=Error(ErrorCode.MESSAGE_UNAVAILABLE, reason))
