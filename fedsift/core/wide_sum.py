"""Exact sums of numbers of any size, for columns whose scale is not known yet.

A number is written in fixed point with 1,024 bits, as digits of 16 bits. `ExactSum` adds the
digits without rounding, and they are carried only when the total is read.
"""

from collections.abc import Iterable
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

DIGITS = 64
SMALLEST, LARGEST = Fraction(1, 2**192), 2**832


def to_digits(numbers: Iterable[Fraction | float]) -> NDArray[np.float32]:
    """Return n × DIGITS, each with its number's sign."""
    fixed = [round(Fraction(number) / SMALLEST) for number in numbers]
    content = b"".join(abs(number).to_bytes(2 * DIGITS, "little") for number in fixed)
    signs = np.array([-1 if number < 0 else 1 for number in fixed], np.float32)
    return np.asarray(np.frombuffer(content, "<u2").reshape(-1, DIGITS) * signs[:, None])


def from_digits(sums: NDArray[np.floating]) -> list[Fraction]:
    rows = sums.astype(np.int64).tolist()
    return [sum(digit << 16 * place for place, digit in enumerate(row)) * SMALLEST for row in rows]
