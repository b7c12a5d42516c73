"""Exact sums of numbers of any magnitude, for columns whose scale is not known yet.

`ExactSum` has only 64 bits. So a site writes each number in fixed point with 1,024 bits, and sends
it as 64 digits of 16 bits. `ExactSum` adds the digits without rounding, and the server does the
carrying when it reads the total. Unlike `core.exact_sum`, this module loads without PyTorch.
"""

from collections.abc import Iterable
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

DIGITS = 64
SMALLEST = Fraction(1, 2**192)  # the unit of the lowest digit

_DIGIT_BITS = 16


def to_digits(numbers: Iterable[Fraction | float]) -> NDArray[np.float32]:
    """Return n numbers as n × ``DIGITS`` digits, lowest first, each with its number's sign.

    Magnitudes must stay below 2**832.
    """
    integers = [round(Fraction(number) / SMALLEST) for number in numbers]
    content = b"".join(abs(integer).to_bytes(2 * DIGITS, "little") for integer in integers)
    digits = np.frombuffer(content, "<u2").reshape(-1, DIGITS)
    signs = np.array([-1 if integer < 0 else 1 for integer in integers], np.float32)
    return np.asarray(digits * signs[:, None])


def from_digits(sums: NDArray[np.floating]) -> list[Fraction]:
    """Return the n numbers that a sum of results of `to_digits` stands for."""
    numbers = []
    for digits in sums.astype(np.int64).tolist():
        integer = sum(digit << (_DIGIT_BITS * place) for place, digit in enumerate(digits))
        numbers.append(integer * SMALLEST)
    return numbers
