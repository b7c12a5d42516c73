"""Federated averaging of a network's state (McMahan et al., 2017), written as a sum of changes.

Site k trains the weights w to w_k on its n_k rows. The mean is w + Σ n_k (w_k − w) / Σ n_k.
"""

from collections.abc import Mapping

import torch
from torch import Tensor


def weighted_change(
    before: Mapping[str, Tensor], after: Mapping[str, Tensor], rows: int
) -> dict[str, Tensor]:
    """Return one site's term of the sum, n_k (w_k − w), for each tensor."""
    return {name: difference(after[name], old).mul_(rows) for name, old in before.items()}


def difference(after: Tensor, before: Tensor) -> Tensor:
    """Return ``after − before`` in float32, even of values that float32 cannot hold exactly."""
    if before.dtype == torch.float32:
        return after - before
    return (after.double() - before.double()).float()


def apply_mean_change(
    weights: Mapping[str, Tensor], change: Mapping[str, Tensor], rows: float
) -> dict[str, Tensor]:
    """Return the row-weighted mean of the sites' states. Integer buffers stay integers.

    Args:
        weights: w, the state from which the sites started.
        change: The sum of their `weighted_change`.
        rows: Σ n_k.
    """
    averaged = {}
    for name, old in weights.items():
        mean_change = change[name] / rows
        if old.is_floating_point():
            averaged[name] = (old + mean_change).to(old.dtype)
        else:
            averaged[name] = (old + mean_change.double()).round().to(old.dtype)
    return averaged


def nesterov_step(
    before: Mapping[str, Tensor],
    mean: Mapping[str, Tensor],
    velocity: Mapping[str, Tensor],
    rate: float,
    momentum: float,
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Take the server's step with Nesterov's momentum: v ← βv + Δ, and w ← w + η(Δ + βv).

    Δ is ``mean − before``, η is ``rate``, and β is ``momentum``.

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
