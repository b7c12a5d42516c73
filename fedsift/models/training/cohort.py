"""Many small sites' copies of a network, trained as one computation.

Each weight gets a first dimension for the sites, and `torch.vmap` does the rest. Up to rounding and
dropout's draws, the result is that of training the sites one by one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from fedsift.core.tensors import Tensors
from fedsift.methods.averaging import difference
from fedsift.models.networks.network import Network
from fedsift.models.networks.roles import same_bits
from fedsift.models.networks.whole import copied

Losses = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Gives k sites' mean losses, from their k × m outputs and targets, and the rows' k × m shares.

A shorter batch is padded with one of the site's rows, at a share of zero.
"""


class Cohort(nn.Module, ABC):
    """k sites that take the same number of steps, from the same network."""

    def __init__(self, network: Network, rows: Sequence[Tensor]) -> None:
        """For each site, two or more rows."""
        super().__init__()
        device = next(network.parameters()).device
        self._sizes = torch.tensor([float(len(each)) for each in rows], device=device)
        self._rows = pad_sequence(list(rows), batch_first=True).to(device)

    def losses(
        self, batches: Sequence[Iterator[tuple[int, Tensor]]], targets: Sequence[Tensor], of: Losses
    ) -> Iterator[Tensor]:
        """Yield the k losses of each step, given each site's `loop.batches` and n × C targets."""
        sites, longest, device = *self._rows.shape[:2], self._rows.device
        padded = pad_sequence(list(targets), batch_first=True).to(device)
        firsts = longest * torch.arange(sites, device=device)[:, None]
        for step in zip(*batches, strict=True):
            own = [rows for _, rows in step]
            chosen = pad_sequence(own, batch_first=True, padding_value=-1).to(device)
            shares = (chosen >= 0) / (chosen >= 0).sum(1, keepdim=True)
            outputs, penalties = self(places := chosen.clamp(min=0) + firsts, shares)
            yield of(outputs, taken(padded, places), shares) + penalties

    @abstractmethod
    def forward(self, places: Tensor, shares: Tensor) -> tuple[Tensor, Tensor | float]:
        """Return the outputs for these k × m rows, and what `Network.penalised` would add."""

    @abstractmethod
    def summed_change(self) -> Tensors:
        """Return the sum over the sites of `averaging.weighted_change`, on the CPU."""

    def _stacked(self, tensor: Tensor) -> Tensor:
        return torch.stack([tensor.detach()] * len(self._sizes))

    def _change(self, stacked: Tensor, start: Tensor) -> Tensor:
        change = difference(stacked.detach(), start.detach())
        return (self._sizes @ change.reshape(len(change), -1)).view(start.shape)


def taken(tensor: Tensor, places: Tensor) -> Tensor:
    """Return k × m of the k × n rows, by their places among all."""
    return (
        tensor.flatten(0, 1)
        .index_select(0, places.flatten())
        .view(*places.shape, *tensor.shape[2:])
    )


class _Penalised(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.network(rows)
        return outputs, self.network.penalised(outputs.new_zeros(()))


class AnyCohort(Cohort):
    """For any network. One that mixes its rows, as BatchNorm does, needs sites of one size."""

    def __init__(self, network: Network, rows: Sequence[Tensor]) -> None:
        super().__init__(network, rows)
        memory = [weight.untyped_storage().data_ptr() for weight in network.parameters()]
        if len(set(memory)) < len(memory):  # the node then trains the sites one by one
            raise NotImplementedError("Copies of parameters that share their memory would not.")
        # `functional_call` does not restore a layer that is used twice.
        one = _Penalised(copied(network).train())
        self._layout, self._start = network.layout, network.state_dict()
        named = dict(one.named_parameters()) | dict(one.named_buffers())  # a tied tensor once
        self._named = {name: self._copies(tensor) for name, tensor in named.items()}
        self.weights = nn.ParameterList(t for t in self._named.values() if t.requires_grad)

        def run(tensors: Tensors, rows: Tensor) -> tuple[Tensor, Tensor, Tensors]:
            """Also return any buffer that the network has replaced, and not written in place."""
            given = dict(tensors)
            outputs, penalty = torch.func.functional_call(one, tensors, rows)
            replaced = {name: t for name, t in tensors.items() if t is not given[name]}
            return outputs, penalty, replaced

        self._run = torch.vmap(run, randomness="different")

    def _copies(self, tensor: Tensor) -> Tensor:
        stacked = self._stacked(tensor)
        return nn.Parameter(stacked) if tensor.requires_grad else stacked

    def forward(self, places: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        outputs, penalties, replaced = self._run(self._named, taken(self._rows, places))
        self._named |= replaced
        return outputs, penalties

    def summed_change(self) -> Tensors:
        layout = self._layout
        stacked = {name: self._named[f"network.{name}"].detach() for name in layout.roles}
        after = layout.to_weights(stacked, layout.roles)
        before = layout.to_weights(self._start, layout.roles)
        for name in layout.fixed:
            if not same_bits(after[name], before[name].expand_as(after[name])):
                raise RuntimeError(f"{name} is no constant.")  # each site by itself explains it
        return {name: self._change(after[name], before[name]).cpu() for name in layout.roles}
