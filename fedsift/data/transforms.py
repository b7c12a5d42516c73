"""Make the random transforms of a user's data set follow the seed."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
from numpy.typing import NDArray

from fedsift.core.seeds import generator


@contextmanager
def seeded_transforms(rng: np.random.Generator) -> Iterator[None]:
    """Transforms draw from the global generators of PyTorch, NumPy and Python."""
    import torch  # which is slow to import

    seed = int(rng.integers(2**32))
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    with torch.random.fork_rng(devices=[]):
        for reseed in (torch.default_generator.manual_seed, random.seed, np.random.seed):
            reseed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)  # noqa: NPY002


def seeded_reading(
    numbers: NDArray[np.int64], rng: np.random.Generator | None
) -> AbstractContextManager[None]:
    """Do so for a batch of rows. Without a generator, the batch gets the same draw every time."""
    return seeded_transforms(rng or generator(int(numbers[:1].sum()), "reading"))
