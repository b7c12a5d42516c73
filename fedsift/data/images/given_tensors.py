"""Arrays and tensors from Python, kept as they came for a network of the user's own.

Their table has a column for each number, or a preview of each row. That serves to name, split
and show the rows. The network is given these instead.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedsift.core.errors import InputError
from fedsift.data.images.transforms import seeded_reading

GIVEN = "fedsift tensors"  # in a frame's ``attrs``

Array = NDArray[Any]


@dataclass(frozen=True, eq=False)
class GivenTensors:
    """The rows of one array or data set."""

    rows: Any  # rows[n] is a tensor, or a tuple or a dict that holds one
    key: str | int | None  # where it does
    shape: tuple[int, ...]  # of a row
    dtype: str  # by PyTorch's name

    def __deepcopy__(self, memo: object) -> Self:  # as pandas copies ``attrs`` at every step
        return self

    def take(self, numbers: NDArray[np.int64]) -> Array:
        """Return these rows, of which there must be one or more."""
        if isinstance(self.rows, np.ndarray):
            return self.rows[numbers]
        items = [self.rows[int(number)] for number in numbers]
        return np.stack([to_numpy(i if self.key is None else i[self.key]) for i in items])


def to_numpy(values: Any) -> Array:
    """Also take a tensor that is on a GPU, needs a gradient, or is in bfloat16 (as float32)."""
    if hasattr(values, "detach"):
        tensor = values.detach().cpu().to_dense()
        return np.asarray(tensor.float() if _is_bfloat16(tensor) else tensor)
    array = np.asarray(values)
    if array.dtype == np.longdouble:  # which PyTorch lacks, as it does a foreign byte order
        return array.astype(np.float64)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def dtype_of(values: Any, array: Array) -> str:
    """Name the type of ``values``, of which ``array`` is the `to_numpy`."""
    return "bfloat16" if _is_bfloat16(values) else array.dtype.name


def storage_type(dtype: str) -> np.dtype[Any]:
    """Return the NumPy type that holds every value of this one."""
    return np.dtype("float32" if dtype == "bfloat16" else dtype)


def _is_bfloat16(values: Any) -> bool:
    return str(getattr(values, "dtype", "")) == "torch.bfloat16"


def converted(rows: Array, dtype: np.dtype[Any]) -> Array:
    """Return rows in the type that a model was trained on, if that leaves whole numbers intact."""
    with np.errstate(invalid="ignore", over="ignore"):
        result = rows.astype(dtype, copy=False)
    if dtype.kind != "f" and result is not rows and not np.array_equal(result, rows):
        raise InputError(f"The network takes rows of {dtype}, which cannot hold these values.")
    return result


@dataclass(frozen=True, eq=False)
class _Reader:
    parts: Sequence[GivenTensors]
    dtype: np.dtype[Any]

    def __call__(self, numbers: NDArray[np.int64], rng: np.random.Generator | None) -> Array:
        rows = np.empty((len(numbers), *self.parts[0].shape), self.dtype)
        start = 0
        with seeded_reading(numbers, rng):
            for part in self.parts:
                inside = (start <= numbers) & (numbers < start + len(part.rows))
                if inside.any():
                    rows[inside] = converted(part.take(numbers[inside] - start), self.dtype)
                start += len(part.rows)
        return rows


def read_given(
    parts: Sequence[GivenTensors], numbers: NDArray[np.int64], shape: tuple[int, ...], dtype: str
) -> Any:
    """Return rows for a network that takes this shape and type.

    ``numbers`` count through all the parts. The result is an array, or `LazyRows` for a data set,
    whose transform may draw anew each time, and for a large array of images.
    """
    from fedsift.core.lazy_rows import LazyRows  # which loads torch

    for part in parts:
        if part.shape != shape:
            raise InputError(f"The network takes rows of shape {shape}, not {part.shape}.")
        if len(shape) > 1 and part.dtype == "uint8" and storage_type(dtype).kind == "f":
            raise InputError(f"The network takes {dtype}, not bytes. Scale them as for training.")
    reader = _Reader(parts, storage_type(dtype))
    if len(shape) == 1:
        return reader(numbers, None)
    varies = not all(isinstance(part.rows, np.ndarray) for part in parts)
    return LazyRows(reader, numbers, shape, reader.dtype, varies).held_if_small()


def as_images(rows: Any) -> Any:
    """Return rows of two or more dimensions as n × channels × height × width bytes or float32."""
    if not isinstance(rows, np.ndarray):  # `LazyRows`
        empty = as_images(np.zeros((0, *rows.row_shape), rows.dtype))
        return replace(
            rows, read=_AsImages(rows.read), row_shape=empty.shape[1:], dtype=empty.dtype
        )
    if rows.ndim == 4 and rows.shape[3] in (1, 3) and rows.shape[1] not in (1, 3):
        rows = rows.transpose(0, 3, 1, 2)
    channels = int(np.prod(rows.shape[1:-2]))
    rows = rows.reshape(len(rows), channels, *rows.shape[-2:])
    return rows if rows.dtype == np.uint8 else rows.astype(np.float32, copy=False)


@dataclass(frozen=True)
class _AsImages:
    read: Callable[[NDArray[np.int64], Any], Array]

    def __call__(self, numbers: NDArray[np.int64], rng: Any) -> Any:
        return as_images(self.read(numbers, rng))
