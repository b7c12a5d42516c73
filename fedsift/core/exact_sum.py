"""Sums that come out the same in any order and any grouping.

Floating-point addition is not associative, so a sum over sites would depend on which worker
held which site. Each term is rounded once to a multiple of 2⁻²⁴ and added as a 64-bit integer.
Integer addition is associative: workers can sum their own sites, and the bits stay the same.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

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
