"""The SuperLink's fleet API, by which a node pulls its messages and pushes its replies.

Flower's own client of it is the SuperNode. That starts a process for each message, runs the code
that the server sends, and sleeps between its steps. A site makes the calls itself instead.
"""

import base64
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from flwr.app import Message
from flwr.common.constant import SYSTEM_TIME_TOLERANCE, TIMESTAMP_HEADER, TIMESTAMP_TOLERANCE
from flwr.proto import fleet_pb2, heartbeat_pb2, message_pb2
from flwr.proto.node_pb2 import Node
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER
from flwr.supercore.primitives import asymmetric
from flwr.supercore.protobuf.constants import PROTOBUF_MEDIA_TYPE

from fedsift.runtime.internals.parcels import Parcel

FLEET_PATH = "/v1/fleet/"

# The calls that a site makes, by the last part of their paths.
ACTIVATE = "activate-node"
DEACTIVATE = "deactivate-node"
HEARTBEAT = "send-node-heartbeat"
PULL = "pull-messages"
PULL_PIECE = "pull-object"
CONFIRM = "confirm-message-received"
PUSH = "push-messages"
PUSH_PIECE = "push-object"
FLEET_CALLS = {ACTIVATE, DEACTIVATE, HEARTBEAT, PULL, PULL_PIECE, CONFIRM, PUSH, PUSH_PIECE}

CALL_HEADERS = (
    "content-type",
    FLEET_HTTP_PUBLIC_KEY_HEADER,
    FLEET_HTTP_SIGNATURE_HEADER,
    TIMESTAMP_HEADER,
)
"""All that the SuperLink needs of a call's headers."""

_HEARTBEAT_INTERVAL = 60  # The SuperLink gives a node up after twice as many seconds without one.
_PARALLEL_PIECES = 6

Post = Callable[[str, bytes], bytes]
"""Makes the call of that name with that body, and returns the body of its response."""


class PieceLost(Exception):
    """The SuperLink no longer has a piece of a message, as when the message's run has ended."""


def public_bytes(key: EllipticCurvePrivateKey) -> bytes:
    """Return the public half of a key, in the encoding by which the SuperLink knows a node."""
    return asymmetric.public_key_to_bytes(key.public_key())


def signed_headers(key: EllipticCurvePrivateKey) -> dict[str, str]:
    """Return the `CALL_HEADERS` of a call that is made now. They hold a signature of the time."""
    timestamp = datetime.now(UTC).isoformat()
    signature = asymmetric.sign_message(key, timestamp.encode())
    return {
        "content-type": PROTOBUF_MEDIA_TYPE,
        FLEET_HTTP_PUBLIC_KEY_HEADER: base64.b64encode(public_bytes(key)).decode(),
        FLEET_HTTP_SIGNATURE_HEADER: base64.b64encode(signature).decode(),
        TIMESTAMP_HEADER: timestamp,
    }


def signer_of(headers: Mapping[str, str]) -> bytes:
    """Check a call's signature as the SuperLink does, and return the caller's public key.

    Raises:
        PermissionError: With the reason, if the signature is missing, wrong or out of date.
    """
    try:
        public_key = base64.b64decode(headers[FLEET_HTTP_PUBLIC_KEY_HEADER])
        signature = base64.b64decode(headers[FLEET_HTTP_SIGNATURE_HEADER])
        timestamp = headers[TIMESTAMP_HEADER]
        verifier = asymmetric.bytes_to_public_key(public_key)
        is_signed = asymmetric.verify_signature(verifier, timestamp.encode(), signature)
        age = (datetime.now(UTC) - datetime.fromisoformat(timestamp)).total_seconds()
    except Exception:  # The parsers of keys raise many kinds.
        is_signed = False
    if not is_signed:
        raise PermissionError("the call is not signed")
    if not -SYSTEM_TIME_TOLERANCE < age < TIMESTAMP_TOLERANCE:
        direction = "behind" if age > 0 else "ahead of"
        raise PermissionError(f"this machine's clock is {direction} the server's. Set it right")
    return public_key


def is_received(response: bytes, next_pull: bytes) -> bool:
    """Say whether a node's next pull names every message in the response to its earlier pull."""
    received_ids = fleet_pb2.PullMessagesRequest.FromString(next_pull).message_ids
    heads = fleet_pb2.PullMessagesResponse.FromString(response).messages_list
    return all(head.metadata.message_id in received_ids for head in heads)


def deactivation(node_id: int) -> bytes:
    """Return the body of the call which tells the SuperLink that a node has gone."""
    return bytes(fleet_pb2.DeactivateNodeRequest(node_id=node_id).SerializeToString())


def activate(post: Post, key: EllipticCurvePrivateKey) -> int:
    """Tell the SuperLink that the node with this key has come, and return the node's id."""
    request = fleet_pb2.ActivateNodeRequest(
        public_key=public_bytes(key), heartbeat_interval=_HEARTBEAT_INTERVAL
    )
    response = post(ACTIVATE, request.SerializeToString())
    return int(fleet_pb2.ActivateNodeResponse.FromString(response).node_id)


class FleetNode:
    """The calls of a node that is active.

    Args:
        post: Makes each call. What it raises is passed on.
        node_id: What `activate` has returned.
    """

    def __init__(self, post: Post, node_id: int) -> None:
        self._post = post
        self._node = Node(node_id=node_id)

    def send_heartbeat(self) -> None:
        """Tell the SuperLink that the node is still there. A pull does not count as that."""
        request = heartbeat_pb2.SendNodeHeartbeatRequest(
            node=self._node, heartbeat_interval=_HEARTBEAT_INTERVAL
        )
        self._post(HEARTBEAT, request.SerializeToString())

    def pull(self, last_id: str) -> Parcel | None:
        """Return the next message without its pieces, or None if there is none yet.

        Args:
            last_id: The id of the last message that came, so that the gate need not repeat it.
        """
        request = fleet_pb2.PullMessagesRequest(node=self._node, message_ids=[last_id])
        body = self._post(PULL, request.SerializeToString())
        response = fleet_pb2.PullMessagesResponse.FromString(body)
        if not response.messages_list:
            return None
        return Parcel(response.messages_list[0], response.message_object_trees[0])

    def complete(self, parcel: Parcel) -> Message:
        """Pull any pieces of a message, and return it whole. This may raise `PieceLost`."""
        run_id = parcel.head.metadata.run_id
        piece_ids = parcel.piece_ids
        if not piece_ids:
            return parcel.unpack({})
        with ThreadPoolExecutor(_PARALLEL_PIECES) as pool:
            contents = pool.map(lambda piece_id: self._pull_piece(run_id, piece_id), piece_ids)
            contents_by_id = dict(zip(piece_ids, contents, strict=True))
        confirmation = message_pb2.ConfirmMessageReceivedRequest(
            node=self._node, run_id=run_id, message_object_id=parcel.id
        )
        self._post(CONFIRM, confirmation.SerializeToString())  # which frees the pieces
        return parcel.unpack(contents_by_id)

    def push(self, parcel: Parcel) -> None:
        """Push a reply, and any pieces of it. Each call is one that may safely be repeated."""
        request = fleet_pb2.PushMessagesRequest(
            node=self._node, messages_list=[parcel.head], message_object_trees=[parcel.tree]
        )
        body = self._post(PUSH, request.SerializeToString())
        response = fleet_pb2.PushMessagesResponse.FromString(body)

        def push_piece(piece_id: str) -> None:
            piece = message_pb2.PushObjectRequest(
                node=self._node,
                run_id=parcel.head.metadata.run_id,
                session_id=response.session_id,
                object_id=piece_id,
                object_content=parcel.pieces[piece_id].deflate(),
            )
            self._post(PUSH_PIECE, piece.SerializeToString())

        wanted_ids = [name for name in parcel.pieces if name in response.objects_to_push]
        with ThreadPoolExecutor(_PARALLEL_PIECES) as pool:
            list(pool.map(push_piece, wanted_ids))

    def _pull_piece(self, run_id: int, piece_id: str) -> bytes:
        request = message_pb2.PullObjectRequest(node=self._node, run_id=run_id, object_id=piece_id)
        while True:
            body = self._post(PULL_PIECE, request.SerializeToString())
            response = message_pb2.PullObjectResponse.FromString(body)
            if not response.object_found:
                raise PieceLost("The server no longer has all of it.")
            if response.object_available:
                return bytes(response.object_content)
