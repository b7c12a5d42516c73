"""The Gaussian mechanism: clipping, noise that nobody can repeat, and accounting.

The *cost* of a release is (sensitivity / σ)². The costs of several releases add up exactly (Dong,
Roth and Su, 2022), so budgets are kept as costs, and turned into ε only for display.
"""

import math
import os
from collections.abc import Mapping
from functools import cache

import numpy as np
import torch
from torch import Tensor

from fedsift.core.exact_sum import SCALE


def clipped(tensors: Mapping[str, Tensor], bound: float, fill: bool = False) -> dict[str, Tensor]:
    """Scale tensors down, as one vector, so that its Euclidean length is at most ``bound``.

    The length stays within the bound when the result is rounded for `ExactSum`. A vector that is
    not finite becomes zeros. With ``fill``, a shorter vector is scaled up to the bound.
    """
    norms = [float(tensor.double().norm()) for tensor in tensors.values()]
    length = math.hypot(*norms)
    if not 0 < length < math.inf:
        return {name: torch.zeros(tensor.shape) for name, tensor in tensors.items()}

    entries = sum(tensor.numel() for tensor in tensors.values())
    rounding = math.sqrt(entries) / SCALE + 1e-6 * bound
    factor = max(bound - rounding, 0) / length
    if not fill:
        factor = min(factor, 1)
    return {name: (tensor.double() * factor).float() for name, tensor in tensors.items()}


def secret_noise(like: Tensor) -> Tensor:
    """Return standard normal noise of a tensor's shape, from the system's secure random source."""
    bits = np.frombuffer(os.urandom(8 * like.numel()), np.uint64) >> 12  # 52 bits each
    uniform = torch.from_numpy((bits + 0.5) / 2**52)
    noise: Tensor = torch.special.ndtri(uniform)
    return noise.reshape(like.shape)


@cache
def cost_of(epsilon: float, delta: float) -> float:
    """Return the total cost that the guarantee (ε, δ) allows."""
    from dp_accounting import get_sigma_gaussian  # slow to import

    return float(get_sigma_gaussian(epsilon, delta)) ** -2


def epsilon_of(cost: float, delta: float) -> float:
    """Return the ε that releases with this total cost have spent. It inverts `cost_of`."""
    from dp_accounting import get_epsilon_gaussian  # slow to import

    if not cost:
        return 0.0
    return float(get_epsilon_gaussian(cost**-0.5, delta))


def denoised_covariances(noisy: Tensor, deviation: float) -> Tensor:
    """Turn noisy C × d × d matrices into positive semi-definite ones with a trace of 1.

    Noise with a standard deviation of σ in each entry gives eigenvalues of up to σ√(2d) by itself,
    so that much is subtracted from each eigenvalue.
    """
    eigenvalues, directions = torch.linalg.eigh((noisy + noisy.mT) / 2)
    noise_floor = deviation * math.sqrt(2 * noisy.shape[-1])
    eigenvalues = (eigenvalues - noise_floor).clamp(min=0) + 1e-9
    eigenvalues /= eigenvalues.sum(-1, keepdim=True)
    covariances: Tensor = (directions * eigenvalues[:, None]) @ directions.mT
    return covariances
