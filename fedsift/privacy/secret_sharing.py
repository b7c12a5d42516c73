"""Shamir's secret sharing (1979): any t shares give the secret, and fewer say nothing of it."""

import math
import secrets
from collections.abc import Sequence

PRIME = 2**255 - 19


def split(secret: int, count: int, threshold: int) -> list[int]:
    """Return the values at 1 to ``count`` of a random polynomial that is ``secret`` at 0."""
    coefficients = [*(secrets.randbelow(PRIME) for _ in range(threshold - 1)), secret]
    shares = [0] * count
    for coefficient in coefficients:
        shares = [(share * place + coefficient) % PRIME for place, share in enumerate(shares, 1)]
    return shares


def combine(places: Sequence[int], shares: Sequence[Sequence[int]]) -> list[int]:
    """Return several secrets, each from its shares at these places, which count from 1."""
    weights = [
        math.prod(x for x in places if x != place)
        * pow(math.prod(x - place for x in places if x != place), -1, PRIME)
        for place in places
    ]
    return [sum(w * s for w, s in zip(weights, own, strict=True)) % PRIME for own in shares]
