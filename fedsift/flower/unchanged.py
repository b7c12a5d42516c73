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

_KEPT = "fedcova-unchanged"  # in a node's state


def whole_arrays(received: ArrayRecord, context: Context) -> ArrayRecord:
    """At a node: return the server's network, with the tensors that its message left out."""
    kept = context.state.array_records.get(_KEPT, ArrayRecord())
    return ArrayRecord({**kept, **received})


def changed_arrays(network: nn.Module, start: ArrayRecord, context: Context) -> ArrayRecord:
    """At a node: return the tensors that differ from ``start``, and keep the others."""
    before, changed, kept = from_record(start), {}, {}
    for name, tensor in network.state_dict().items():
        if same_bits(tensor, before[name].to(tensor.dtype)):
            kept[name] = start[name]
        else:  # NumPy has no bfloat16
            changed[name] = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu()
    # If this reply is lost, the server goes on leaving out what the node kept before.
    context.state[_KEPT] = whole_arrays(ArrayRecord(kept), context)
    return to_record(changed)


class KeptByNodes:
    """At the server: which tensors each node holds a copy of."""

    def __init__(self) -> None:
        self._kept: dict[int, dict[str, Array]] = {}

    def lacking(self, node: int, arrays: ArrayRecord) -> ArrayRecord:
        """Return those of the network's arrays that must be sent to a node."""
        kept = self._kept.get(node, {})
        # Once it is sent another value, the node may overwrite its copy.
        kept = {name: array for name, array in kept.items() if array.data == arrays[name].data}
        self._kept[node] = kept
        return ArrayRecord({name: array for name, array in arrays.items() if name not in kept})

    def completed(
        self, sent: ArrayRecord, replies: dict[int, ArrayRecord]
    ) -> dict[int, ArrayRecord]:
        """Return, for each node, its value of every tensor that any node has changed."""
        changed = [name for name in sent if any(name in reply for reply in replies.values())]
        complete = {}
        for node, reply in replies.items():
            self._kept[node] = {name: array for name, array in sent.items() if name not in reply}
            complete[node] = ArrayRecord({name: reply.get(name, sent[name]) for name in changed})
        return complete
