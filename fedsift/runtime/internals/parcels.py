"""A message in the form in which Flower's protocol carries it.

The protocol has a *head*, with the message's metadata and room for its content, and a *tree* that
lists the message's *pieces* (Flower's "objects"). Flower's own clients leave that room empty, and
cut even the smallest message into six pieces, each of which takes a call to push and a call to
pull. Here a small message travels *inline*, in its head, and so takes one call each way.

A large message is cut up just as Flower does it. A broken connection then loses only one piece,
and the SuperLink keeps a model once, however many sites it goes to.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from flwr.app import Message
from flwr.app.message.message import make_message, remove_content_from_message
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.message_pb2 import Message as Head
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.inflatable.inflatable_object import (
    InflatableObject,
    get_all_nested_objects,
    get_object_tree,
    iterate_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents

from fedsift.runtime.internals.flower import set_message_id

MAX_INLINE_BYTES = 2**21
"""The size of arrays up to which a message is inline. The SuperLink keeps a copy for each site."""


@dataclass(frozen=True)
class Parcel:
    """One message, on its way out or in.

    Attributes:
        head: The metadata, and the content too if the message is inline.
        tree: The ids of the pieces. An inline message has only the root, which is its own id.
        pieces: On the way out, the pieces by their ids.
    """

    head: Head
    tree: ObjectTree
    pieces: dict[str, InflatableObject] = field(default_factory=dict)

    @property
    def id(self) -> str:
        """The message's id."""
        return self.head.metadata.message_id

    @property
    def expires_at(self) -> float:
        """The time, by `time.time`, after which nobody awaits the message or its reply."""
        return self.head.metadata.created_at + self.head.metadata.ttl

    @property
    def piece_ids(self) -> list[str]:
        """The pieces that the receiver must pull. There are none if the message is inline."""
        if not self.tree.children:
            return []
        return list(dict.fromkeys(node.object_id for node in iterate_object_tree(self.tree)))

    def unpack(self, contents: dict[str, bytes]) -> Message:
        """Return the message, given the content of each of its `piece_ids`.

        The sender is not trusted, and a malformed parcel may raise any exception.
        """
        if not self.piece_ids:
            return message_from_proto(self.head)
        content = inflate_object_from_contents(self.tree.object_id, contents)
        if not isinstance(content, Message):
            raise TypeError("The pieces are not those of a message.")
        # The SuperLink has checked the sender in the head, and not in the pieces.
        metadata = message_from_proto(self.head).metadata
        return make_message(metadata, content.content)


def pack(messages: Sequence[Message]) -> list[Parcel]:
    """Give each message its id, and return their parcels. Shared arrays are hashed only once."""
    with no_object_id_recompute():
        return [_pack_one(message) for message in messages]


def _pack_one(message: Message) -> Parcel:
    set_message_id(message, message.object_id)
    if _array_bytes(message) <= MAX_INLINE_BYTES:
        root = ObjectTree(object_id=message.metadata.message_id)
        return Parcel(message_to_proto(message), root)
    empty_head = message_to_proto(remove_content_from_message(message))
    return Parcel(empty_head, get_object_tree(message), get_all_nested_objects(message))


def _array_bytes(message: Message) -> int:
    if not message.has_content():
        return 0
    return sum(record.count_bytes() for record in message.content.array_records.values())
