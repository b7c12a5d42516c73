"""Keep a network's frozen and constant tensors out of the messages.

A node leaves out of its reply each tensor that its training has not changed, and keeps a copy in
its context. The server then leaves that tensor out of its messages to the node, for as long as it
has the same value. So a frozen tensor reaches each node once, and never comes back.
"""

import torch
from flwr.app import Array, ArrayRecord, Context
from torch import nn

from fedsift.core.strategy import from_record, to_record
from fedsift.models.networks.roles import same_bits

_COPIES_KEY = "fedcova-unchanged"  # in a node's state


def whole_arrays(received: ArrayRecord, context: Context) -> ArrayRecord:
    """At a node: return the server's network, with the tensors that its message left out."""
    copies = context.state.array_records.get(_COPIES_KEY, ArrayRecord())
    return ArrayRecord({**copies, **received})


def changed_arrays(network: nn.Module, start: ArrayRecord, context: Context) -> ArrayRecord:
    """At a node: return the tensors that differ from ``start``, and store copies of the others."""
    before = from_record(start)
    changed = {}
    unchanged = {}
    for name, tensor in network.state_dict().items():
        if same_bits(tensor, before[name].to(tensor.dtype)):
            unchanged[name] = start[name]
        elif tensor.dtype == torch.bfloat16:  # which NumPy lacks
            changed[name] = tensor.float().cpu()
        else:
            changed[name] = tensor.cpu()
    # Older copies stay too. If this reply is lost, the server goes on leaving them out.
    context.state[_COPIES_KEY] = whole_arrays(ArrayRecord(unchanged), context)
    return to_record(changed)


class NodeCopies:
    """At the server: the record of which tensors each node holds a copy of."""

    def __init__(self) -> None:
        self._copies: dict[int, dict[str, Array]] = {}

    def arrays_to_send(self, node: int, arrays: ArrayRecord) -> ArrayRecord:
        """Return those of the network's arrays of which a node has no current copy."""
        # An outdated copy is forgotten, as the node may overwrite it once it has the new value.
        current = {
            name: copy
            for name, copy in self._copies.get(node, {}).items()
            if copy.data == arrays[name].data
        }
        self._copies[node] = current
        return ArrayRecord({name: array for name, array in arrays.items() if name not in current})

    def complete_replies(
        self, sent: ArrayRecord, replies: dict[int, ArrayRecord]
    ) -> dict[int, ArrayRecord]:
        """Record what each node has left out of its reply, and give all replies the same tensors.

        Args:
            sent: The whole network that the nodes have trained from.
            replies: By node, the tensors that it has changed.

        Returns:
            By node, its value of every tensor that any node has changed.
        """
        changed = [name for name in sent if any(name in reply for reply in replies.values())]
        completed = {}
        for node, reply in replies.items():
            self._copies[node] = {name: array for name, array in sent.items() if name not in reply}
            completed[node] = ArrayRecord({name: reply.get(name, sent[name]) for name in changed})
        return completed
