"""Arrays and tensors from Python, kept as they came for a network of the user's own.

Such rows also become a table, with a column for each number or a preview of each image. The table
serves to name, split and show the rows, but the network receives the original values.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedsift.core.arrays import Array
from fedsift.core.errors import InputError
from fedsift.data.images.transforms import seeded_reading

GIVEN = "fedsift tensors"  # the key of a frame's `GivenTensors` in its ``attrs``


@dataclass(frozen=True, eq=False)
class GivenTensors:
    """The rows of one array or Dataset, as the user gave them.

    Attributes:
        rows: ``rows[n]`` is a tensor, or a tuple or a dict that holds one.
        key: The tensor's index or key in that tuple or dict, or None.
        shape: The shape of one row.
        dtype: PyTorch's name for the rows' type.
    """

    rows: Any
    key: str | int | None
    shape: tuple[int, ...]
    dtype: str

    def __deepcopy__(self, memo: object) -> Self:
        """Share the rows, as pandas deep-copies a frame's ``attrs`` at every operation."""
        return self

    def take(self, numbers: NDArray[np.int64]) -> Array:
        """Return these rows, of which there must be one or more."""
        if isinstance(self.rows, np.ndarray):
            return self.rows[numbers]
        items = [self.rows[int(number)] for number in numbers]
        tensors = items if self.key is None else [item[self.key] for item in items]
        return np.stack([to_numpy(tensor) for tensor in tensors])


def read_given(
    parts: Sequence[GivenTensors], numbers: NDArray[np.int64], shape: tuple[int, ...], dtype: str
) -> Any:
    """Return some of the rows, for a network of the user's own.

    Args:
        parts: The arrays or Datasets.
        numbers: The rows to return, counted through all the parts.
        shape: The shape of a row that the network takes.
        dtype: PyTorch's name for the type that it takes.

    Returns:
        An array, or `LazyRows`. Those are for a Dataset of images, whose transform may draw anew
        each time, and for a large array of images.
    """
    from fedsift.core.lazy_rows import LazyRows  # which loads torch

    for part in parts:
        if part.shape != shape:
            raise InputError(f"The network takes rows of shape {shape}, not {part.shape}.")
        if len(shape) > 1 and part.dtype == "uint8" and storage_type(dtype).kind == "f":
            raise InputError(f"The network takes {dtype}, not bytes. Scale them as for training.")
    reader = _TensorReader(parts, storage_type(dtype))
    if len(shape) == 1:
        return reader(numbers, None)
    has_dataset = not all(isinstance(part.rows, np.ndarray) for part in parts)
    return LazyRows(reader, numbers, shape, reader.dtype, random=has_dataset).held_if_small()


def to_numpy(values: Any) -> Array:
    """Convert an array, list or tensor to a NumPy array of a type that PyTorch can take.

    A tensor may be sparse, be on a GPU, need a gradient, or be in bfloat16, which becomes float32.
    """
    if hasattr(values, "detach"):
        tensor = values.detach().cpu().to_dense()
        return np.asarray(tensor.float() if _is_bfloat16(tensor) else tensor)
    array = np.asarray(values)
    if array.dtype == np.longdouble:
        return array.astype(np.float64)
    if not array.dtype.isnative:
        return array.astype(array.dtype.newbyteorder("="))
    return array


def dtype_of(values: Any, array: Array) -> str:
    """Return PyTorch's name for the type of ``values``, where ``array = to_numpy(values)``."""
    return "bfloat16" if _is_bfloat16(values) else array.dtype.name


def storage_type(dtype: str) -> np.dtype[Any]:
    """Return the NumPy type that holds every value of this PyTorch type."""
    return np.dtype("float32" if dtype == "bfloat16" else dtype)


def cast_rows(rows: Array, dtype: np.dtype[Any]) -> Array:
    """Cast rows to the type that a model was trained on.

    Raises:
        InputError: That is not a type of floats, and the cast would change a value.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        result = rows.astype(dtype, copy=False)
    if dtype.kind != "f" and result is not rows and not np.array_equal(result, rows):
        raise InputError(f"The network takes rows of {dtype}, which cannot hold these values.")
    return result


def as_images(rows: Any) -> Any:
    """Return rows of two or more dimensions as n × channels × height × width bytes or float32.

    An array gives an array, and `LazyRows` give `LazyRows`.
    """
    if not isinstance(rows, np.ndarray):
        empty = as_images(np.zeros((0, *rows.row_shape), rows.dtype))  # for its shape and type
        return replace(
            rows, read=_AsImages(rows.read), row_shape=empty.shape[1:], dtype=empty.dtype
        )
    has_channels_last = rows.ndim == 4 and rows.shape[3] in (1, 3) and rows.shape[1] not in (1, 3)
    if has_channels_last:
        rows = rows.transpose(0, 3, 1, 2)
    channels = int(np.prod(rows.shape[1:-2]))
    rows = rows.reshape(len(rows), channels, *rows.shape[-2:])
    return rows if rows.dtype == np.uint8 else rows.astype(np.float32, copy=False)


@dataclass(frozen=True, eq=False)
class _TensorReader:
    """Reads a batch for `LazyRows`. The rows' numbers count through all the parts."""

    parts: Sequence[GivenTensors]
    dtype: np.dtype[Any]

    def __call__(self, numbers: NDArray[np.int64], rng: np.random.Generator | None) -> Array:
        rows = np.empty((len(numbers), *self.parts[0].shape), self.dtype)
        start = 0
        with seeded_reading(numbers, rng):
            for part in self.parts:
                end = start + len(part.rows)
                in_part = (start <= numbers) & (numbers < end)
                if in_part.any():
                    rows[in_part] = cast_rows(part.take(numbers[in_part] - start), self.dtype)
                start = end
        return rows


@dataclass(frozen=True)
class _AsImages:
    """Wraps the reader of `LazyRows`, and applies `as_images` to each batch."""

    read: Callable[[NDArray[np.int64], Any], Array]

    def __call__(self, numbers: NDArray[np.int64], rng: Any) -> Any:
        return as_images(self.read(numbers, rng))


def _is_bfloat16(values: Any) -> bool:
    return str(getattr(values, "dtype", "")) == "torch.bfloat16"
