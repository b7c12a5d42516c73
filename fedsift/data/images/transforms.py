"""Make the random transforms of a user's data set follow the seed."""

from contextlib import AbstractContextManager

import numpy as np
from numpy.typing import NDArray

from fedsift.core.seeds import generator, seeded_globals


def seeded_transforms(rng: np.random.Generator) -> AbstractContextManager[None]:
    """Seed the global generators of PyTorch, NumPy and Python, which transforms draw from."""
    return seeded_globals(int(rng.integers(2**32)))


def seeded_reading(
    numbers: NDArray[np.int64], rng: np.random.Generator | None
) -> AbstractContextManager[None]:
    """Seed the transforms for the batch of rows with these numbers.

    Without a generator, the first row's number is the seed, so the batch is the same every time.
    """
    return seeded_transforms(rng or generator(int(numbers[:1].sum()), "reading"))
