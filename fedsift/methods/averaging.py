"""Federated averaging of a network's state (McMahan et al., 2017), written as a sum of changes."""

from collections.abc import Mapping

import torch
from torch import Tensor


def weighted_change(
    before: Mapping[str, Tensor], after: Mapping[str, Tensor], rows: int
) -> dict[str, Tensor]:
    """Return one site's term of the average: its change to each tensor, times its rows."""
    return {name: difference(after[name], old).mul_(rows) for name, old in before.items()}


def difference(after: Tensor, before: Tensor) -> Tensor:
    """Return it in float32, which need not be able to hold the two themselves."""
    if before.dtype == torch.float32:
        return after - before
    return (after.double() - before.double()).float()


def apply_mean_change(
    before: Mapping[str, Tensor], summed: Mapping[str, Tensor], rows: float
) -> dict[str, Tensor]:
    """Return the row-weighted mean of the sites' states. Integer buffers stay integers."""
    averaged = {}
    for name, old in before.items():
        change = summed[name] / rows
        mean = old + change if old.is_floating_point() else (old + change.double()).round()
        averaged[name] = mean.to(old.dtype)
    return averaged


def nesterov_step(
    before: Mapping[str, Tensor],
    mean: Mapping[str, Tensor],
    velocity: Mapping[str, Tensor],
    rate: float,
    momentum: float,
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Step from ``before`` towards the sites' ``mean``: v ← βv + Δ, and w ← w + η(Δ + βv).

    Returns:
        The new weights, and the new velocity. A velocity that is missing counts as zero.
    """
    weights = {}
    new_velocity = {}
    for name, old in before.items():
        change = mean[name] - old
        new_velocity[name] = change + momentum * velocity.get(name, 0)
        weights[name] = old + rate * (change + momentum * new_velocity[name])
    return weights, new_velocity
