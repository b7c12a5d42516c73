"""Many small sites' copies of the MLP, trained as one computation.

A site's gradient for the first layer is GᵀX, where X holds its n rows and G is the gradient of
that layer's outputs. So under SGD, with momentum and weight decay, the layer always has the form

    W = aW₀ + AᵀX, and its outputs are a·XW₀ᵀ + XXᵀA.

The optimiser's steps on W are its steps on A with gradient G, and on a with none. A has n rows
where W has one for each input, and the two products with X are taken once. Up to rounding, the
result is that of training the sites one by one. Here a is ``kept``, and A is ``mixture``.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from fedsift.core.tensors import Tensors
from fedsift.methods.losses import row_losses
from fedsift.models.heads import Dense
from fedsift.models.network import Network


class Cohort(nn.Module):
    """k sites that take the same number of steps on the cross-entropy, from the same network."""

    def __init__(self, network: Network, rows: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        """For each site, two or more rows, and their n × C targets."""
        super().__init__()
        assert isinstance(network.head, Dense)
        self._start = {name: tensor.detach() for name, tensor in network.head.state_dict().items()}
        first, norm = self._start["0.weight"], network.head[1]
        assert isinstance(norm, nn.BatchNorm1d)
        assert norm.momentum
        self._momentum, self._eps, self._steps = norm.momentum, norm.eps, 0
        self._sizes = first.new_tensor([len(each) for each in rows])
        padded = pad_sequence(list(rows), batch_first=True).to(first.device).flatten(0, 1)
        self._rows = network.maps(padded).view(len(rows), -1, first.shape[1])
        self._targets = pad_sequence(list(targets), batch_first=True).to(first.device)
        self._projected, self._gram = self._rows @ first.T, self._rows @ self._rows.mT

        def copies(name: str) -> Tensor:
            return torch.stack([self._start[name]] * len(rows))

        self.kept = nn.Parameter(first.new_ones(1))
        self.mixture = nn.Parameter(torch.zeros_like(self._projected))
        self.scale, self.shift = nn.Parameter(copies("1.weight")), nn.Parameter(copies("1.bias"))
        self.last, self.bias = nn.Parameter(copies("3.weight")), nn.Parameter(copies("3.bias"))
        self._mean, self._variance = copies("1.running_mean"), copies("1.running_var")

    def losses(self, batches: Sequence[Iterator[tuple[int, Tensor]]]) -> Iterator[Tensor]:
        """Yield the k losses of each step, given each site's `loop.batches`."""
        for step in zip(*batches, strict=True):
            chosen = pad_sequence([rows for _, rows in step], batch_first=True, padding_value=-1)
            yield self(chosen.to(self._rows.device))

    def forward(self, chosen: Tensor) -> Tensor:
        """``chosen`` is k × m row numbers, padded with −1."""
        sites, longest = self._rows.shape[:2]
        counts = (chosen >= 0).sum(1, keepdim=True)
        shares = ((chosen >= 0) / counts)[:, None]  # k × 1 × m, so a product with it is a mean
        places = chosen.clamp(min=0) + longest * torch.arange(sites, device=chosen.device)[:, None]

        def taken(tensor: Tensor) -> Tensor:
            return tensor.flatten(0, 1).index_select(0, places.flatten()).view(*chosen.shape, -1)

        with torch.no_grad():
            outputs = (self.kept * taken(self._projected)).baddbmm_(taken(self._gram), self.mixture)
        own = taken(self.mixture)
        outputs = outputs + (own - own.detach())  # adds zero, and hands A the gradient G
        self.kept.grad = torch.zeros_like(self.kept)

        centred = outputs - (mean := shares @ outputs)
        variance = shares @ centred.square()
        self._steps += 1
        self._mean.lerp_(mean.detach()[:, 0], self._momentum)
        self._variance.lerp_(variance.detach()[:, 0] * counts / (counts - 1), self._momentum)
        scale = self.scale[:, None] * (variance + self._eps).rsqrt()
        hidden = self.shift[:, None].addcmul(centred, scale).relu_()
        logits = self.bias[:, None].baddbmm(hidden, self.last.mT)
        losses = row_losses(logits.flatten(0, 1), taken(self._targets).flatten(0, 1))
        return torch.sum(losses.view(chosen.shape) * shares[:, 0], 1)

    @torch.no_grad()
    def summed_change(self) -> Tensors:
        """Return the sum over the sites of `averaging.weighted_change`, on the CPU."""
        sizes, start = self._sizes, self._start
        first = (self.mixture * sizes[:, None, None]).flatten(0, 1).T @ self._rows.flatten(0, 1)
        change = {
            "0.weight": first.addcmul_(start["0.weight"], (self.kept - 1) * sizes.sum()),
            "1.num_batches_tracked": self._steps * sizes.sum(),
        }
        copies = {"1.weight": self.scale, "1.bias": self.shift, "3.weight": self.last}
        copies |= {"3.bias": self.bias}
        statistics = {"1.running_mean": self._mean, "1.running_var": self._variance}
        for name, each in (copies | statistics).items():
            change[name] = torch.tensordot(sizes, each - start[name], 1)
        return {f"head.{name}": tensor.cpu() for name, tensor in change.items()}
