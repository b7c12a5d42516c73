"""How wide sums over rows may be, and how much noise they need, so that no row can be rebuilt.

*Jitter* is noise that a site adds to each row's term of a sum. It comes from `private_generator`,
so a run repeats exactly, but nobody else can subtract it.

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

SKETCH_LENGTH = 256  # the signs in a `sketch`; its estimate is good to a tenth
_MAX_SKETCHED_ROWS = 20_000  # at a site; so many hide each other, whoever else has them
_MIN_COPIES = 1.5  # an estimate up to this is taken for chance


def anonymity_set_size(site_rows: Sequence[float]) -> float:
    """Return the total number of rows, less those of the largest site.

    That many rows hide each other in a total, even from a site that subtracts its own part. If one
    site has all the rows, the result is their number.
    """
    total = sum(site_rows)
    at_other_sites = total - max(site_rows, default=0)
    return at_other_sites or total


def gram_width(rows: float, values_per_row: float) -> int:
    """Return the maximum number of features φ for which Σ φφᵀ over so many rows may be sent.

    There must be twice as many rows as features, so that the rows span the whole space. And the
    rows must hold twice as many values as the matrix has distinct entries, so that very many sets
    of rows have the same matrix.
    """
    return int(min(rows / 2, math.sqrt(rows * values_per_row)))


def moments_width(rows: float, values_per_row: float, classes: int) -> int:
    """Return the maximum number of features φ for which Σ φyᵀ alone may be sent.

    At this width it has half as many entries as `gram_width` allows Σ φφᵀ.
    """
    return int(rows * values_per_row / 4 / classes)


def span_everything(site_rows: Sequence[float], width: int) -> bool:
    """Say whether the rows that hide each other span ``width`` dimensions, twice over.

    If not, exact changes to a model would show their span, and a sparse row can be found in it.
    """
    return anonymity_set_size(site_rows) >= 2 * width


def jitter(features: int, inputs: int, rows: float) -> float:
    """Return the standard deviation of the jitter for a regression, relative to a usual term.

    A rare category, a small class or the one row whose label has changed can be picked out of a
    sum. But that brings the jitter of all other rows along, which is too much to tell the row's
    inputs to better than about half a standard deviation. A regression hardly notices it.

    Args:
        features: The number of features in the sums.
        inputs: The number of values in a row, from which its features are computed.
        rows: The `anonymity_set_size`.
    """
    if features <= 1:
        return 0
    total_variance = max(features / inputs / 4, 1)
    return math.sqrt(total_variance / rows)


def gradient_jitter(rows: float) -> float:
    """Return the standard deviation of the jitter for a gradient, relative to a usual term.

    Over the ``rows`` that hide each other, it comes to half of one row's term, in every entry.
    """
    return 0.5 / math.sqrt(max(rows, 1))


def class_sum_jitter(weights: FloatArray) -> FloatArray:
    """Return the standard deviation of each of n rows' jitter, for sums by n × C ``weights``.

    In each class's sum it comes to half of one row's spread, from this site alone. Other sites'
    jitter is no help, as it cancels between two totals that differ only in a row of this site.
    """
    rows_of_its_class = weights @ weights.sum(0)
    return np.asarray(0.5 / np.sqrt(rows_of_its_class.clip(min=1)))


def blurred(change: FloatArray, purpose: str) -> FloatArray:
    """Return the change to a layer, with jitter of half its root mean square."""
    noise = private_generator(purpose, change).standard_normal(change.shape, np.float32)
    deviation = 0.5 * np.sqrt(np.square(change).mean())
    return np.asarray(change + deviation * noise, change.dtype)


def private_generator(purpose: str, *arrays: NDArray[Any]) -> np.random.Generator:
    """Return a generator that is seeded by these arrays, so only their holder can repeat it."""
    digest = hashlib.sha256(purpose.encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return np.random.default_rng(int.from_bytes(digest.digest()))


def secret(*arrays: NDArray[Any]) -> NDArray[np.int64]:
    """Return four numbers that can stand for these large arrays in `private_generator`."""
    return private_generator("secret", *arrays).integers(2**63, size=4)


def sketch(rows: FloatArray) -> FloatArray:
    """Summarise a site's rows, so that the server can tell whether sites hold the same ones.

    Annotators label the same items, and a row's copies do not hide it. Each distinct row decides
    `SKETCH_LENGTH` random signs. Summed over the sites, the signs of copies reinforce each other,
    so the squares of the total count the copies (Alon, Matias and Szegedy, 1996).

    Returns:
        The number of distinct rows, followed by the sum of their signs.
    """
    rounded = rows[:_MAX_SKETCHED_ROWS].round(3) + 0.0  # the addition turns -0.0 into 0.0
    checksums = {zlib.crc32(row.data) for row in rounded}
    digests = b"".join(hashlib.sha256(checksum.to_bytes(4)).digest() for checksum in checksums)
    bits = np.unpackbits(np.frombuffer(digests, np.uint8)).reshape(-1, SKETCH_LENGTH)
    summed_signs = 2.0 * bits.sum(0) - len(bits)
    return np.append(len(bits), summed_signs)


def copies_per_row(summed_sketches: FloatArray) -> float:
    """Estimate how many sites hold a usual row, from the sum of each site's `sketch`."""
    rows = max(summed_sketches[0], 1)
    estimate = float(np.square(summed_sketches[1:]).mean() / rows)
    return estimate if estimate > _MIN_COPIES else 1.0
