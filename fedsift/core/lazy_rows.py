"""Images that are read when they are needed, and that otherwise behave as an array of them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsift.core.errors import InputError

MAX_FEATURE_BYTES = 4 * 2**30
HELD_BYTES = 2**29  # images that take no more are read once

Read = Callable[[NDArray[np.int64], np.random.Generator | None], NDArray[Any]]
"""Returns the images with these numbers. Any random transform draws from the generator."""

_readers: WeakValueDictionary[int, Read] = WeakValueDictionary()


@dataclass(frozen=True)
class LazyRows:
    read: Read
    numbers: NDArray[np.int64]
    row_shape: tuple[int, ...]
    dtype: np.dtype[Any]
    random: bool = False  # whether a transform may give another image each time

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.row_shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """What they would take, if all were read."""
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: Any) -> Self:
        """Choose some rows, without reading them."""
        return replace(
            self, numbers=self.numbers[rows if type(rows) is slice else np.asarray(rows)]
        )

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return (row for block in self.split(64) for row in block.numpy())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if self.nbytes > MAX_FEATURE_BYTES:
            raise InputError(
                f"This method needs {len(self):,} images in memory at once, which take "
                f"{self.nbytes / 2**30:.1f} GiB; the limit is {MAX_FEATURE_BYTES // 2**30} GiB."
            )
        return np.asarray(self.read(self.numbers, None), dtype)

    def split(self, size: int) -> Iterator[Tensor]:
        for start in range(0, len(self), size):
            yield torch.from_numpy(self.read(self.numbers[start : start + size], None))

    def held_if_small(self) -> Any:
        return np.asarray(self) if self.nbytes <= HELD_BYTES and not self.random else self

    def sealed(self) -> Self:
        """Return them without a way to their source, whose paths or labels may hold the truth."""
        _readers[id(self.read)] = self.read
        return replace(self, read=partial(_read, id(self.read)))


def _read(reader: int, numbers: NDArray[np.int64], rng: Any) -> NDArray[Any]:
    return _readers[reader](numbers, rng)


Rows = Tensor | LazyRows


def as_rows(features: NDArray[Any] | LazyRows) -> Rows:
    """Return a copy as a tensor, unless they are lazy."""
    return features if isinstance(features, LazyRows) else torch.tensor(features)


def take(rows: Rows, indices: Tensor, rng: np.random.Generator | None = None) -> Tensor:
    if isinstance(rows, LazyRows):
        own = rng and rng.spawn(1)[0]  # so that the caller's draws are those of rows in memory
        return torch.from_numpy(rows.read(rows.numbers[indices.numpy()], own))
    return rows.index_select(0, indices.to(rows.device, non_blocking=True))
