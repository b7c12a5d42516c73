"""How wide sums over rows may be, and how much noise they need, so that no row can be rebuilt.

These are rules of thumb, which tests attack. Only differential privacy gives a proof.
"""

import hashlib
import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsift.core.arrays import FloatArray

SKETCH = 256  # the length of `sketch`; its estimate is good to a tenth
_SKETCHED_ROWS = 20_000  # at a site; so many hide each other, whoever else has them
_SHARED = 1.5  # sites to a row, from which the estimate is believed


def hidden_rows(rows: Sequence[float]) -> float:
    """Return the fewest rows, other than none, left when a site takes its own from a total."""
    return sum(rows) - max(rows, default=0) or sum(rows)


def gram_width(rows: float, values: float) -> int:
    """Return the most features for Σ φφᵀ over so many rows, with so many values in each.

    The rows must be twice the features, so that their span is everything. And their values must be
    twice the entries of the matrix, so that very many sets of rows have the same matrix.
    """
    return int(min(rows / 2, math.sqrt(rows * values)))


def moments_width(rows: float, values: float, classes: int) -> int:
    """Return the most features for Σ φyᵀ alone, which then has half as many entries."""
    return int(rows * values / 4 / classes)


def jitter(features: int, inputs: int, rows: float) -> float:
    """Return the deviation of the noise on each row's terms, in units of their usual size.

    A rare category, a small class or the one row whose label has changed can be picked out of a
    sum. But that brings the jitter of all other rows along, which is too much to tell its inputs
    to better than about half a deviation. A regression hardly notices it.
    """
    return math.sqrt(max(features / inputs / 4, 1) / rows) if features > 1 else 0


def span_everything(site_rows: Sequence[float], width: int) -> bool:
    """Say whether the hidden rows are so many that their span is the whole space, twice over.

    If not, exact changes to a model would show that span, and a sparse row can be found in it.
    """
    return hidden_rows(site_rows) >= 2 * width


def gradient_jitter(rows: float) -> float:
    """Return the deviation of the noise on each row's term of a gradient, by its usual size.

    Over all hidden ``rows``, it comes to half of one row's term, in every entry.
    """
    return 0.5 / math.sqrt(max(rows, 1))


def class_sum_jitter(weights: FloatArray) -> FloatArray:
    """Return the deviation of the noise on each of a site's n rows, for sums by n × C ``weights``.

    In each class's sum it comes to half of one row's spread, from this site alone. Other sites'
    noise is no help, as it cancels between two totals that differ only in a row of this one.
    """
    rows_of_its_class = weights @ weights.sum(0)
    return np.asarray(0.5 / np.sqrt(rows_of_its_class.clip(min=1)))


def blurred(change: FloatArray, purpose: str) -> FloatArray:
    """Return a layer's change with noise of half its own size, which only its maker can repeat."""
    noise = private_generator(purpose, change).standard_normal(change.shape, np.float32)
    return np.asarray(change + 0.5 * np.sqrt(np.square(change).mean()) * noise, change.dtype)


def secret(*arrays: NDArray[Any]) -> NDArray[np.int64]:
    """Return a few numbers that stand for these arrays in `private_generator`."""
    return private_generator("secret", *arrays).integers(2**63, size=4)


def private_generator(purpose: str, *arrays: NDArray[Any]) -> np.random.Generator:
    """Return a generator that only their holder can make, and that repeats when they do."""
    digest = hashlib.sha256(purpose.encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return np.random.default_rng(int.from_bytes(digest.digest()))


def sketch(rows: FloatArray) -> FloatArray:
    """Return the number of distinct rows, and then a sum of random signs that each of them decides.

    Annotators label the same items, and a row's copies do not hide it. The squares of the sites'
    total count such copies (Alon, Matias and Szegedy, 1996).
    """
    distinct = {zlib.crc32(row.data) for row in rows[:_SKETCHED_ROWS].round(3) + 0.0}
    digests = b"".join(hashlib.sha256(number.to_bytes(4)).digest() for number in distinct)
    bits = np.unpackbits(np.frombuffer(digests, np.uint8)).reshape(-1, SKETCH)
    return np.append(len(bits), 2.0 * bits.sum(0) - len(bits))


def copies(total: FloatArray) -> float:
    """Return how many sites hold a usual row, from the sum of their sketches."""
    estimate = float(np.square(total[1:]).mean() / max(total[0], 1))
    return estimate if estimate > _SHARED else 1.0
