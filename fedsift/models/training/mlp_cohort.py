"""A cohort of MLPs under plain SGD, without a copy of the wide first layer for each site.

A site's gradient for the first layer is GᵀX, where X holds its n rows and G is the gradient of
that layer's outputs. So under SGD, with momentum and weight decay, the layer always has the form

    W = aW₀ + AᵀX, and its outputs are a·XW₀ᵀ + XXᵀA.

The optimiser's steps on W are its steps on A with gradient G, and on a with none. A has n rows
where W has one for each input, and the two products with X are taken once. Here a is ``kept``, and
A is ``mixture``. BatchNorm leaves padding out, so the sites may differ in size.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fedsift.core.tensors import Tensors
from fedsift.models.networks.heads import Dense
from fedsift.models.networks.network import Network
from fedsift.models.training.cohort import Cohort, taken


class MlpCohort(Cohort):
    def __init__(self, network: Network, rows: Sequence[Tensor]) -> None:
        super().__init__(network, rows)
        assert isinstance(network.head, Dense)
        self._start = start = network.head.state_dict()
        first, norm = start["0.weight"], network.head[1]
        assert isinstance(norm, nn.BatchNorm1d)
        assert norm.momentum
        self._momentum, self._eps, self._steps = norm.momentum, norm.eps, 0
        self._finished = network.finished
        self._rows = network.maps(self._rows.flatten(0, 1)).view(len(rows), -1, first.shape[1])
        self._projected, self._gram = self._rows @ first.T, self._rows @ self._rows.mT

        self.kept = nn.Parameter(first.new_ones(1))
        self.mixture = nn.Parameter(torch.zeros_like(self._projected))
        self.scale, self.shift, self.last, self.bias = (
            nn.Parameter(self._stacked(start[name]))
            for name in ("1.weight", "1.bias", "3.weight", "3.bias")
        )
        self._mean = self._stacked(start["1.running_mean"])
        self._variance = self._stacked(start["1.running_var"])

    def forward(self, places: Tensor, shares: Tensor) -> tuple[Tensor, float]:
        with torch.no_grad():
            outputs = taken(self._projected, places).mul_(self.kept)
            outputs.baddbmm_(taken(self._gram, places), self.mixture)
        own = taken(self.mixture, places)
        outputs = outputs + (own - own.detach())  # adds zero, and hands A the gradient G
        self.kept.grad = torch.zeros_like(self.kept)

        centred = outputs - (mean := shares[:, None] @ outputs)
        variance, counts = shares[:, None] @ centred.square(), (shares > 0).sum(1, keepdim=True)
        self._steps += 1
        self._mean.lerp_(mean.detach()[:, 0], self._momentum)
        self._variance.lerp_(variance.detach()[:, 0] * counts / (counts - 1), self._momentum)
        scale = self.scale[:, None] * (variance + self._eps).rsqrt()
        hidden = self.shift[:, None].addcmul(centred, scale).relu_()
        return self._finished(self.bias[:, None].baddbmm(hidden, self.last.mT)), 0

    @torch.no_grad()
    def summed_change(self) -> Tensors:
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
            change[name] = self._change(each, start[name])
        return {f"head.{name}": tensor.cpu() for name, tensor in change.items()}
