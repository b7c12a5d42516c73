"""A cohort: many small sites' copies of a network, trained as one computation.

Each weight gets a first dimension for the k sites. The batches, the losses, the optimiser and the
loop are those of a single site, so only the forward pass is particular to a cohort. Up to rounding
and dropout's draws, the result is that of training the sites one by one.

This second forward pass exists for speed: one small site's step is mostly Python's overhead, which
a cohort pays once for all its sites. A whole FedAvg run of the ``shallow`` model (Fashion-MNIST,
100 sites of 50 rows, batches of 10, 10 rounds) takes 2.3 s of one core so, and 2.7 s site by site.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from typing_extensions import override

from fedsift.core.tensors import Tensors
from fedsift.methods.averaging import difference
from fedsift.models.networks.external import copy_network
from fedsift.models.networks.network import Network
from fedsift.models.networks.roles import same_bits

CohortLoss = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes k × m × outputs outputs, k × m × C targets and k × m shares, and gives k mean losses.

A row's share is its weight in its site's mean. A shorter batch is padded with one of the site's
rows, at a share of zero. `methods.losses.cross_entropy` is such a function.
"""


class Cohort(nn.Module, ABC):
    """k sites that start from the same network, and take the same number of steps.

    Args:
        network: The network to start from, which is left as it is.
        rows: Each site's training rows, two or more. All are padded to the same number, n.
    """

    def __init__(self, network: Network, rows: Sequence[Tensor]) -> None:
        super().__init__()
        device = next(network.parameters()).device
        self._row_counts = torch.tensor([float(len(site)) for site in rows], device=device)
        self._rows = pad_sequence(list(rows), batch_first=True).to(device)

    def losses(
        self,
        batches: Sequence[Iterator[tuple[int, Tensor]]],
        targets: Sequence[Tensor],
        loss: CohortLoss,
    ) -> Iterator[Tensor]:
        """Yield the k losses of each step, for `loop.take_steps`.

        Args:
            batches: Each site's `loop.shuffled_batches`.
            targets: Each site's targets, with C columns and one row for each of its rows.
            loss: Gives the sites' mean losses on one batch each.
        """
        site_count, padded_rows = self._rows.shape[:2]
        device = self._rows.device
        padded_targets = pad_sequence(list(targets), batch_first=True).to(device)
        site_offsets = padded_rows * torch.arange(site_count, device=device)[:, None]
        for step in zip(*batches, strict=True):
            by_site = [site_indices for _, site_indices in step]
            padded = pad_sequence(by_site, batch_first=True, padding_value=-1).to(device)
            is_real = padded >= 0
            shares = is_real / is_real.sum(1, keepdim=True)
            indices = padded.clamp(min=0) + site_offsets

            outputs, penalties = self(indices, shares)
            yield loss(outputs, gather_rows(padded_targets, indices), shares) + penalties

    @abstractmethod
    @override
    def forward(self, indices: Tensor, shares: Tensor) -> tuple[Tensor, Tensor | float]:
        """Return one batch's k × m × outputs outputs, and what `Network.penalised` would add.

        Args:
            indices: k × m, the batch's rows, as `gather_rows` takes them.
            shares: k × m, each row's weight in its site's mean; 0 for padding.
        """

    @abstractmethod
    def summed_change(self) -> Tensors:
        """Return the sum over the sites of `averaging.weighted_change`, on the CPU."""

    def _copies(self, tensor: Tensor) -> Tensor:
        """Return k copies of a tensor, along a new first dimension."""
        return torch.stack([tensor.detach()] * len(self._row_counts))

    def _weighted_change(self, copies: Tensor, start: Tensor) -> Tensor:
        """Return Σ n_k (w_k − w), from a tensor's k trained copies w_k and its start w."""
        changes = difference(copies.detach(), start.detach())
        return (self._row_counts @ changes.reshape(len(changes), -1)).view(start.shape)


def gather_rows(tensor: Tensor, indices: Tensor) -> Tensor:
    """Return k × m rows of a k × n × … tensor. ``indices`` count through all k·n rows."""
    selected = tensor.flatten(0, 1).index_select(0, indices.flatten())
    return selected.view(*indices.shape, *tensor.shape[2:])


class VmapCohort(Cohort):
    """A cohort of any network that `torch.vmap` can run.

    A network that mixes its rows, as BatchNorm does, would see the padding. So it needs sites of
    one size. If this class raises an error, the node trains the sites one by one instead.
    """

    def __init__(self, network: Network, rows: Sequence[Tensor]) -> None:
        super().__init__(network, rows)
        addresses = [weight.untyped_storage().data_ptr() for weight in network.parameters()]
        if len(set(addresses)) < len(addresses):
            raise NotImplementedError("Copies of parameters that share their memory would not.")
        self._layout = network.layout
        self._start = network.state_dict()

        # The network is copied because `functional_call` does not restore a layer used twice.
        template = _WithPenalty(copy_network(network).train())
        self._tensors: Tensors = {}  # a tied tensor is listed once
        for name, tensor in (*template.named_parameters(), *template.named_buffers()):
            copies = self._copies(tensor)
            self._tensors[name] = nn.Parameter(copies) if tensor.requires_grad else copies
        self.weights = nn.ParameterList(
            tensor for tensor in self._tensors.values() if tensor.requires_grad
        )

        def run_one_site(tensors: Tensors, rows: Tensor) -> tuple[Tensor, Tensor, Tensors]:
            """Return the outputs, the penalty, and any buffers that the network has replaced."""
            before = dict(tensors)
            outputs, penalty = torch.func.functional_call(template, tensors, rows)
            replaced = {name: new for name, new in tensors.items() if new is not before[name]}
            return outputs, penalty, replaced

        self._run_all_sites = torch.vmap(run_one_site, randomness="different")

    @override
    def forward(self, indices: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        rows = gather_rows(self._rows, indices)
        outputs, penalties, replaced = self._run_all_sites(self._tensors, rows)
        self._tensors.update(replaced)
        return outputs, penalties

    @override
    def summed_change(self) -> Tensors:
        layout = self._layout
        trained = {name: self._tensors[f"network.{name}"].detach() for name in layout.roles}
        after = layout.to_weights(trained, layout.roles)
        before = layout.to_weights(self._start, layout.roles)
        for name in layout.fixed:
            if not same_bits(after[name], before[name].expand_as(after[name])):
                # The sites then train one by one, and `Network.check_fixed` tells the user why.
                raise RuntimeError(f"{name} is no constant.")
        return {
            name: self._weighted_change(after[name], before[name]).cpu() for name in layout.roles
        }


class _WithPenalty(nn.Module):
    """Gives a network's outputs and its penalty in one call, as `functional_call` needs."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    @override
    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.network(rows)
        return outputs, self.network.penalised(outputs.new_zeros(()))
