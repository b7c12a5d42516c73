"""Sums that come out the same in any order and any grouping.

Floating-point addition is not associative, so a sum over sites would depend on which worker
held which site. Each term is rounded once to a multiple of 2⁻²⁴ and added as a 64-bit integer.
Integer addition is associative: workers can sum their own sites, and the bits stay the same.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedsift.core.tensors import joined, parted

SCALE = 2.0**24


def largest_term(terms: int) -> float:
    """Return the magnitude up to which this many terms cannot overflow their sum."""
    return 2.0**62 / SCALE / terms


class ExactSum:
    """A running sum of named tensors."""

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
    """A node's sum over its sites. Terms that are on a GPU are added there, as one vector."""

    def __init__(self) -> None:
        self._on_cpu = ExactSum()
        self._on_gpu: dict[tuple[tuple[str, torch.Size], ...], ExactSum] = {}  # by their shapes

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        """Add one site's float32 terms."""
        on_gpu = {name: tensor for name, tensor in tensors.items() if tensor.is_cuda}
        self._on_cpu.add({name: t for name, t in tensors.items() if name not in on_gpu})
        if on_gpu:
            shapes = tuple((name, tensor.shape) for name, tensor in on_gpu.items())
            self._on_gpu.setdefault(shapes, ExactSum()).add({"all": joined(on_gpu.values())})

    def partial(self) -> dict[str, Tensor]:
        """Return the `ExactSum.partial` of all terms, on the CPU."""
        while self._on_gpu:
            shapes, summed = self._on_gpu.popitem()
            self._on_cpu.add(parted(summed.partial["all"].cpu(), dict(shapes)))
        return self._on_cpu.partial
