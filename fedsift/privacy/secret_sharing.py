"""Shamir's secret sharing (1979): any t shares give the secret, and fewer say nothing of it."""

import math
import secrets
from collections.abc import Sequence

PRIME = 2**255 - 19  # all arithmetic is modulo this


def split(secret: int, count: int, threshold: int) -> list[int]:
    """Split a secret into ``count`` shares, of which any ``threshold`` give it back.

    The shares are the values at 1, …, ``count`` of a random polynomial that is ``secret`` at 0.
    """
    coefficients = [secrets.randbelow(PRIME) for _ in range(threshold - 1)]
    coefficients.append(secret)
    shares = [0] * count
    for coefficient in coefficients:  # Horner's rule, at all points at once
        shares = [(share * point + coefficient) % PRIME for point, share in enumerate(shares, 1)]
    return shares


def combine(points: Sequence[int], shares_by_secret: Sequence[Sequence[int]]) -> list[int]:
    """Recover several secrets, by Lagrange interpolation at 0.

    Args:
        points: Which of the shares from `split` are known, counted from 1.
        shares_by_secret: For each secret, its shares at those points.
    """
    weights = [_lagrange_weight(point, points) for point in points]
    return [
        sum(weight * share for weight, share in zip(weights, shares, strict=True)) % PRIME
        for shares in shares_by_secret
    ]


def _lagrange_weight(point: int, points: Sequence[int]) -> int:
    others = [other for other in points if other != point]
    denominator = math.prod(other - point for other in others)
    return math.prod(others) * pow(denominator, -1, PRIME)
