"""Sums that come out the same in any order and any grouping.

Floating-point addition is not associative, so a sum over sites would depend on which worker
held which site. Each term is rounded once to a multiple of 2⁻²⁴ and added as a 64-bit integer.
Integer addition is associative: workers can sum their own sites, and the bits stay the same.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedsift.core.tensors import flatten_tensors, unflatten_tensors

SCALE = 2.0**24

_Layout = tuple[tuple[str, torch.Size], ...]  # the names and shapes of some tensors, in order


def largest_term(terms: int) -> float:
    """Return the magnitude up to which this many terms cannot overflow their sum."""
    return 2.0**62 / SCALE / terms


class ExactSum:
    """A running sum of named tensors, which does not depend on the order of its terms.

    Attributes:
        partial: The sums so far, as int64 multiples of 1 / ``SCALE``.
    """

    def __init__(self) -> None:
        self.partial: dict[str, Tensor] = {}

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        """Add floating-point terms, or the integer ``partial`` of another sum."""
        for name, tensor in tensors.items():
            if tensor.is_floating_point():
                tensor = (tensor * SCALE).round_().long()
            if name in self.partial:
                self.partial[name] += tensor
            else:
                self.partial[name] = tensor.clone()

    def total(self) -> dict[str, Tensor]:
        """Return the sums, in double precision."""
        return {name: fixed.to(torch.float64) / SCALE for name, fixed in self.partial.items()}


class NodeSum:
    """An exact sum over a node's sites. Terms on a GPU are added there, as one vector."""

    def __init__(self) -> None:
        self._on_cpu = ExactSum()
        self._on_gpu: dict[_Layout, ExactSum] = {}

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        """Add one site's float32 terms."""
        on_gpu = {name: tensor for name, tensor in tensors.items() if tensor.is_cuda}
        on_cpu = {name: tensor for name, tensor in tensors.items() if name not in on_gpu}
        self._on_cpu.add(on_cpu)
        if on_gpu:
            layout = tuple((name, tensor.shape) for name, tensor in on_gpu.items())
            gpu_sum = self._on_gpu.setdefault(layout, ExactSum())
            gpu_sum.add({"all": flatten_tensors(on_gpu.values())})

    def partial(self) -> dict[str, Tensor]:
        """Return the `ExactSum.partial` of all terms, on the CPU."""
        while self._on_gpu:
            layout, gpu_sum = self._on_gpu.popitem()
            vector = gpu_sum.partial["all"].cpu()
            self._on_cpu.add(unflatten_tensors(vector, dict(layout)))
        return self._on_cpu.partial
