"""Federated averaging of a network's state (McMahan et al., 2017), written as a sum of changes."""

from collections.abc import Mapping

from torch import Tensor


def weighted_change(
    before: Mapping[str, Tensor], after: Mapping[str, Tensor], rows: int
) -> dict[str, Tensor]:
    """Return one site's term of the average: its change to each tensor, times its rows."""
    return {name: (after[name].float() - old.float()).mul_(rows) for name, old in before.items()}


def apply_mean_change(
    before: Mapping[str, Tensor], summed: Mapping[str, Tensor], rows: float
) -> dict[str, Tensor]:
    """Return the row-weighted mean of the sites' states. Integer buffers stay integers."""
    averaged = {}
    for name, old in before.items():
        mean = old + summed[name] / rows
        averaged[name] = (mean if old.is_floating_point() else mean.round()).to(old.dtype)
    return averaged
