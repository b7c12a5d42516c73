"""The Gaussian mechanism: clipping, noise that nobody can repeat, and what it adds up to."""

import math
import os
from collections.abc import Mapping
from functools import cache

import numpy as np
import torch
from torch import Tensor

from fedsift.core.exact_sum import SCALE


def clipped(tensors: Mapping[str, Tensor], bound: float, fill: bool = False) -> dict[str, Tensor]:
    """Shorten the tensors, as one vector, to the bound; with ``fill``, also lengthen them to it.

    They keep within it when rounded for `ExactSum`. A vector that is not finite becomes zeros.
    """
    length = math.hypot(*(float(tensor.double().norm()) for tensor in tensors.values()))
    if not 0 < length < math.inf:
        return {name: torch.zeros(tensor.shape) for name, tensor in tensors.items()}
    rounding = math.sqrt(sum(map(torch.numel, tensors.values()))) / SCALE + 1e-6 * bound
    factor = max(bound - rounding, 0) / length
    factor = factor if fill else min(factor, 1)
    return {name: (tensor.double() * factor).float() for name, tensor in tensors.items()}


def secret_noise(like: Tensor) -> Tensor:
    """Return standard normal values from the operating system's secure source, and from no seed."""
    bits = np.frombuffer(os.urandom(8 * like.numel()), np.uint64) >> 12
    noise: Tensor = torch.special.ndtri(torch.from_numpy((bits + 0.5) / 2**52))
    return noise.reshape(like.shape)


@cache
def cost_of(epsilon: float, delta: float) -> float:
    """Return the (sensitivity / σ)² of one Gaussian release with this guarantee.

    The costs of several releases add up, exactly (Dong, Roth and Su, 2022).
    """
    from dp_accounting import get_sigma_gaussian  # slow to import

    return float(get_sigma_gaussian(epsilon, delta)) ** -2


def epsilon_of(cost: float, delta: float) -> float:
    from dp_accounting import get_epsilon_gaussian

    return float(get_epsilon_gaussian(cost**-0.5, delta)) if cost else 0.0


def denoised_covariances(noisy: Tensor, deviation: float) -> Tensor:
    """Return C × d × d matrices that are positive semi-definite and have trace 1.

    Noise of this deviation in each entry alone gives eigenvalues up to σ√(2d), so those are cut.
    """
    values, directions = torch.linalg.eigh((noisy + noisy.mT) / 2)
    values = (values - deviation * math.sqrt(2 * noisy.shape[-1])).clamp(min=0) + 1e-9
    values /= values.sum(-1, keepdim=True)
    covariances: Tensor = (directions * values[:, None]) @ directions.mT
    return covariances
