"""A cohort of MLPs under plain SGD, without a copy of the wide first layer for each site.

This third forward pass exists for speed. `cohort.VmapCohort` would copy that layer k times, and
step every copy at each batch. A whole FedAvg run (Fashion-MNIST, 100 sites of 50 rows, batches of
10, 10 rounds) takes 2.5 s of one core so, 4.5 s site by site, and 6.1 s with such copies.

A site's gradient for the first layer is GᵀX, where X holds its n rows and G is the gradient of
that layer's outputs. So under SGD, with momentum and weight decay, the layer always has the form

    W = aW₀ + AᵀX, and its outputs are a·XW₀ᵀ + XXᵀA.

The optimiser's steps on W are its steps on A with gradient G, and on a with gradient zero. A has n
rows where W has one for each input, and the two products with X are taken only once.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from typing_extensions import override

from fedsift.core.tensors import Tensors
from fedsift.models.networks.heads import Dense
from fedsift.models.networks.network import Network
from fedsift.models.training.cohort import Cohort, gather_rows


class MlpCohort(Cohort):
    """A cohort of networks that are only a `Dense` head. Its sites may differ in size.

    Attributes:
        start_scale: a, which is what weight decay has left of W₀. All sites share it.
        row_coefficients: k × n × hidden, A.
        norm_weight: k × hidden, BatchNorm's scale.
        norm_bias: k × hidden, BatchNorm's shift.
        last_weight: k × outputs × hidden.
        last_bias: k × outputs.
    """

    def __init__(self, network: Network, rows: Sequence[Tensor]) -> None:
        super().__init__(network, rows)
        assert isinstance(network.head, Dense)
        norm = network.head[1]
        assert isinstance(norm, nn.BatchNorm1d)
        assert norm.momentum
        self._momentum = norm.momentum
        self._eps = norm.eps
        self._steps = 0
        self._finish = network.finish
        self._start = network.head.state_dict()

        first_weight = self._start["0.weight"]
        inputs = network.maps(self._rows.flatten(0, 1))
        self._rows = inputs.view(len(rows), -1, first_weight.shape[1])  # X
        self._start_outputs = self._rows @ first_weight.T  # XW₀ᵀ
        self._gram = self._rows @ self._rows.mT  # XXᵀ

        self.start_scale = nn.Parameter(first_weight.new_ones(1))
        self.row_coefficients = nn.Parameter(torch.zeros_like(self._start_outputs))
        self.norm_weight = nn.Parameter(self._copies(self._start["1.weight"]))
        self.norm_bias = nn.Parameter(self._copies(self._start["1.bias"]))
        self.last_weight = nn.Parameter(self._copies(self._start["3.weight"]))
        self.last_bias = nn.Parameter(self._copies(self._start["3.bias"]))
        self._running_mean = self._copies(self._start["1.running_mean"])
        self._running_var = self._copies(self._start["1.running_var"])

    @override
    def forward(self, indices: Tensor, shares: Tensor) -> tuple[Tensor, float]:
        hidden = self._batch_norm(self._first_layer(indices), shares).relu_()
        outputs = self.last_bias[:, None].baddbmm(hidden, self.last_weight.mT)
        return self._finish(outputs), 0

    def _first_layer(self, indices: Tensor) -> Tensor:
        """Return a·XW₀ᵀ + XXᵀA for a batch, in such a way that A gets the gradient G."""
        with torch.no_grad():
            outputs = gather_rows(self._start_outputs, indices).mul_(self.start_scale)
            outputs.baddbmm_(gather_rows(self._gram, indices), self.row_coefficients)
        # The optimiser decays only what has a gradient.
        self.start_scale.grad = torch.zeros_like(self.start_scale)
        coefficients = gather_rows(self.row_coefficients, indices)
        return outputs + (coefficients - coefficients.detach())  # adds zero, and hands G to A

    def _batch_norm(self, inputs: Tensor, shares: Tensor) -> Tensor:
        """Apply each site's BatchNorm to k × m × hidden inputs, with its padding left out."""
        mean = shares[:, None] @ inputs
        centred = inputs - mean
        variance = shares[:, None] @ centred.square()

        batch_rows = (shares > 0).sum(1, keepdim=True)
        unbiased_variance = variance.detach()[:, 0] * batch_rows / (batch_rows - 1)
        self._running_mean.lerp_(mean.detach()[:, 0], self._momentum)
        self._running_var.lerp_(unbiased_variance, self._momentum)
        self._steps += 1

        scale = self.norm_weight[:, None] * (variance + self._eps).rsqrt()
        return self.norm_bias[:, None].addcmul(centred, scale)

    @override
    @torch.no_grad()
    def summed_change(self) -> Tensors:
        # The first layer's is Σ n_k (W_k − W₀) = Σ n_k A_kᵀX_k + (a − 1) W₀ Σ n_k.
        total_rows = self._row_counts.sum()
        weighted = self.row_coefficients * self._row_counts[:, None, None]
        first_change = weighted.flatten(0, 1).T @ self._rows.flatten(0, 1)
        first_change.addcmul_(self._start["0.weight"], (self.start_scale - 1) * total_rows)
        change = {"0.weight": first_change, "1.num_batches_tracked": self._steps * total_rows}

        copies_by_name = {
            "1.weight": self.norm_weight,
            "1.bias": self.norm_bias,
            "1.running_mean": self._running_mean,
            "1.running_var": self._running_var,
            "3.weight": self.last_weight,
            "3.bias": self.last_bias,
        }
        for name, copies in copies_by_name.items():
            change[name] = self._weighted_change(copies, self._start[name])
        return {f"head.{name}": tensor.cpu() for name, tensor in change.items()}
