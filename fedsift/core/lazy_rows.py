"""Images that are read on demand, for data sets that may not fit into memory.

Code that handles rows takes `Rows`, which is a tensor or `LazyRows`, and picks a batch with `take`.
"""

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

from fedsift.core.arrays import MAX_FEATURE_BYTES
from fedsift.core.errors import InputError

HELD_BYTES = 2**29  # images up to this total size are read once, and held in memory

Read = Callable[[NDArray[np.int64], np.random.Generator | None], NDArray[Any]]
"""Returns the images with these numbers. Any random transform draws from the generator."""

_readers: WeakValueDictionary[int, Read] = WeakValueDictionary()  # by id; see `LazyRows.sealed`


@dataclass(frozen=True)
class LazyRows:
    """A stand-in for an array of n images, which reads them only when their values are needed.

    Indexing selects rows without reading them. `numpy.asarray` reads them all.

    Attributes:
        read: Reads images from the source.
        numbers: n, each row's number in the source.
        row_shape: The shape of one image.
        dtype: The type of its values.
        random: Whether a transform may give another image each time.
    """

    read: Read
    numbers: NDArray[np.int64]
    row_shape: tuple[int, ...]
    dtype: np.dtype[Any]
    random: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array of all rows."""
        return len(self), *self.row_shape

    @property
    def ndim(self) -> int:
        """The number of that array's dimensions."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of values in all rows."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The memory that the rows would take, if all were read."""
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: Any) -> Self:
        index = rows if type(rows) is slice else np.asarray(rows)
        return replace(self, numbers=self.numbers[index])

    def __iter__(self) -> Iterator[NDArray[Any]]:
        for block in self.split(64):
            yield from block.numpy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if self.nbytes > MAX_FEATURE_BYTES:
            raise InputError(
                f"This method needs {len(self):,} images in memory at once, which take "
                f"{self.nbytes / 2**30:.1f} GiB; the limit is {MAX_FEATURE_BYTES // 2**30} GiB."
            )
        return np.asarray(self.read(self.numbers, None), dtype)

    def split(self, size: int) -> Iterator[Tensor]:
        """Read and yield the rows in blocks of this size, like `torch.Tensor.split`."""
        for start in range(0, len(self), size):
            numbers = self.numbers[start : start + size]
            yield torch.from_numpy(self.read(numbers, None))

    def held_if_small(self) -> Any:
        """Return the rows as an array if they are small and not random, and otherwise as is."""
        if self.nbytes <= HELD_BYTES and not self.random:
            return np.asarray(self)
        return self

    def sealed(self) -> Self:
        """Return the same rows, with no reference that leads to their source.

        The source's paths or labels may hold the true labels, which no method may reach. The
        result refers to the reader only by its id, so the unsealed rows must stay alive.
        """
        reader_id = id(self.read)
        _readers[reader_id] = self.read
        return replace(self, read=partial(_read_by_id, reader_id))


def _read_by_id(reader_id: int, numbers: NDArray[np.int64], rng: Any) -> NDArray[Any]:
    return _readers[reader_id](numbers, rng)


Rows = Tensor | LazyRows


def as_rows(features: NDArray[Any] | LazyRows) -> Rows:
    """Copy an array into a tensor. Lazy rows are returned as they are."""
    return features if isinstance(features, LazyRows) else torch.tensor(features)


def take(rows: Rows, indices: Tensor, rng: np.random.Generator | None = None) -> Tensor:
    """Return the rows at these indices, reading them if they are lazy.

    Args:
        rows: On any device.
        indices: On the CPU.
        rng: Seeds any random transform of lazy rows.
    """
    if isinstance(rows, LazyRows):
        # A child generator leaves the caller's draws the same as for rows in memory.
        transform_rng = rng.spawn(1)[0] if rng else None
        return torch.from_numpy(rows.read(rows.numbers[indices.numpy()], transform_rng))
    return rows.index_select(0, indices.to(rows.device, non_blocking=True))
