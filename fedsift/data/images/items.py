"""Images that stay in the Python object which they came in: a Dataset, or an array of floats."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image

from fedsift.core.errors import InputError, some
from fedsift.core.seeds import generator
from fedsift.data.images.decoding import encoded, open_picture, pixels
from fedsift.data.images.given_tensors import GIVEN, GivenTensors, as_images, dtype_of, to_numpy
from fedsift.data.images.transforms import seeded_reading, seeded_transforms
from fedsift.data.layout import matrix_columns

ITEMS = "fedsift items"  # in a frame's ``attrs``

_PREVIEW = 64  # pixels a side
_NAMES = ("pixel_values", "image", "img", "x", "features")


@dataclass(eq=False)
class Items:
    rows: Any  # rows[n] is an image, or a tuple or a dict that holds one
    key: str | int | None  # where it does
    shape: tuple[int, int, int]  # of the first
    floats: tuple[float, float] | None  # their range, unless they are bytes
    as_bytes: bool = False  # whether training takes the frame's own cells instead
    scale: int | None = None  # if its floats may be pixels: the factor that makes them bytes

    def __deepcopy__(self, memo: object) -> Self:  # as pandas copies ``attrs`` at every step
        return self

    def image(self, number: int) -> NDArray[Any]:
        item = self.rows[int(number)]
        return _as_array(item if self.key is None else item[self.key])


def is_dataset(rows: Any) -> bool:
    """Say whether it is PyTorch's, or Hugging Face's with a transform or arrays of images."""
    if hasattr(rows, "with_transform") and hasattr(rows, "features"):
        arrays = any(len(getattr(each, "shape", ())) == 3 for each in rows.features.values())
        return bool(arrays or rows.format["type"] == "custom")
    return any(kind.__module__.startswith("torch.utils.data") for kind in type(rows).__mro__)


def dataset_frame(dataset: Any) -> pd.DataFrame:
    """Read each item once. An image's cell gets a preview, and a vector becomes columns.

    A tuple's second value is the column ``label``, unless it is a mask over the first; then its
    last value is. A dict's other values keep their names.
    """
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)):
        raise InputError(
            f"A {type(dataset).__name__} has no numbered rows. Give a Dataset with a length, such "
            "as a DataLoader's own."
        )
    key, others, digests = None, [], []
    cells: list[Any] = []  # vectors, or the previews of images
    shapes, low, high = dict[tuple[int, ...], int](), np.inf, -np.inf
    kinds: set[tuple[tuple[int, ...], str] | None] = set()  # shapes and types, as they came
    with seeded_transforms(generator(0, "first reading")):
        for number in range(len(dataset)):
            key, given, rest = _parts(dataset[number])
            others.append(rest)
            kinds.add(_kind(given))
            row = _as_array(given)
            shapes.setdefault(row.shape, number)
            if row.ndim < 3:
                cells.append(row)
                continue
            if row.dtype != np.uint8:
                low, high = np.minimum(low, row.min()), np.maximum(high, row.max())
            cells.append(preview(row, number))
            digests.append(digest(row))
    (shape, *unlike), floats = shapes, (float(low), float(high)) if low <= high else None
    if unlike and (floats or len(shape) != 3):
        found = some((f"{shape} in row {number}" for shape, number in shapes.items()), 2)
        raise InputError(f"The Dataset's rows differ in shape: {found}. Resize them.")

    kind = kinds.pop() if len(kinds) == 1 else None
    if len(shape) == 3:
        frame = pd.DataFrame({"image": told_apart(cells, digests)}).join(pd.DataFrame(others))
        frame.attrs[ITEMS] = Items(dataset, key, (shape[0], shape[1], shape[2]), floats)
        frame.attrs[GIVEN] = kind and GivenTensors(dataset, key, *kind)
    else:
        matrix = np.vstack(cells)
        frame = pd.DataFrame(matrix, columns=matrix_columns(matrix.shape[1]))
        frame = frame.join(pd.DataFrame(others))
        frame.attrs[GIVEN] = kind and GivenTensors(matrix, None, matrix.shape[1:], kind[1])
    return frame


def _kind(row: Any) -> tuple[tuple[int, ...], str] | None:
    """Return a row's shape and type, unless it is Pillow's image."""
    if isinstance(row, Image.Image):
        return None
    array = to_numpy(row)
    return array.shape, dtype_of(row, array)


def preview(image: NDArray[Any], number: int) -> bytes:
    if not np.isfinite(image).all():
        raise InputError(f"Image {number} holds NaN or an infinite value.")
    (shown := open_picture(image)).thumbnail((_PREVIEW, _PREVIEW))
    return encoded(shown)


def digest(image: NDArray[Any]) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(image).data).digest()


def told_apart(previews: list[bytes], digests: list[bytes]) -> list[bytes]:
    """Append a row's digest to its preview, if a row with other values has the same one.

    Equal cells would make the rows count as copies. A PNG file may have bytes after its end.
    """
    pairs = list(zip(previews, digests, strict=True))
    variants = Counter(cell for cell, _ in set(pairs))
    return [cell + values if variants[cell] > 1 else cell for cell, values in pairs]


def _parts(item: Any) -> tuple[str | int | None, Any, dict[str, Any]]:
    if isinstance(item, tuple | list):
        if len(item) > 2 and np.ndim(item[0]) == 1 and np.shape(item[1]) == np.shape(item[0]):
            return 0, item[0], {"label": _cell(item[-1])}  # as in (ids, attention mask, label)
        return 0, item[0], {"label": _cell(item[1])} if len(item) > 1 else {}
    if not isinstance(item, Mapping):
        return None, item, {}
    arrays = [
        name for name, value in item.items() if isinstance(value, Image.Image) or np.ndim(value)
    ]
    if not (
        key := next((name for name in _NAMES if name in arrays), arrays[0] if arrays else None)
    ):
        raise InputError(f"The Dataset's rows hold no image or vector, only {some(item)}.")
    rest = {n: v for n, v in item.items() if n != key and (n not in arrays or np.ndim(v) == 1)}
    return key, item[key], {name: _cell(value) for name, value in rest.items()}


def _cell(value: Any) -> Any:
    """A label may be a tensor, of one number or of a mark for each class."""
    plain = value.tolist() if hasattr(value, "tolist") else value
    return plain[0] if isinstance(plain, list) and len(plain) == 1 else plain


def _as_array(row: Any) -> NDArray[Any]:
    """Return a vector, or channels × height × width of bytes or float32."""
    array = to_numpy(open_picture(row) if isinstance(row, Image.Image) else row)
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"Expected an image or a vector, not {array.dtype} of shape {array.shape}."
        )
    if array.ndim < 2:
        return array
    image: NDArray[Any] = as_images(array[None])[0]
    return image


def range_of(parts: Sequence[Items]) -> tuple[float, float] | None:
    ranges = np.array([part.floats for part in parts if part.floats])
    return (float(ranges.min()), float(ranges.max())) if len(ranges) else None


@dataclass(frozen=True, eq=False)
class _Reader:
    parts: Sequence[Items]
    shape: tuple[int, int, int]
    floats: bool

    def __call__(self, numbers: NDArray[np.int64], rng: np.random.Generator | None) -> NDArray[Any]:
        images = np.empty((len(numbers), *self.shape), np.float32 if self.floats else np.uint8)
        starts = np.cumsum([0, *(len(part.rows) for part in self.parts)])
        owners = np.searchsorted(starts, numbers, side="right") - 1
        with seeded_reading(numbers, rng):
            for place, (owner, number) in enumerate(zip(owners, numbers, strict=True)):
                part = self.parts[owner]
                image = part.image(number - starts[owner])
                if part.scale and not self.floats:
                    image = np.rint(image * part.scale).astype(np.uint8)
                images[place] = self._fitted(image)
        return images

    def _fitted(self, image: NDArray[Any]) -> NDArray[Any]:
        if self.floats and image.dtype != np.uint8:
            return image
        image = (
            image
            if image.dtype == np.uint8 and image.shape == self.shape
            else pixels(image, self.shape)
        )
        return image / np.float32(255) if self.floats else image


def read_items(
    parts: Sequence[Items], numbers: NDArray[np.int64], shape: Any, floats: bool, normalised: bool
) -> Any:
    """Return `LazyRows` for a model that takes this shape, in ``floats`` or as bytes."""
    from fedsift.core.lazy_rows import LazyRows  # which loads torch

    for part in parts:
        if part.floats and floats and part.shape != shape:
            raise InputError(
                f"Images of floats are not resized: expected {shape}, not {part.shape}."
            )
        low, high = part.floats or (0, 1)
        may_be_pixels = part.scale or 0 <= low <= high <= 1
        if (normalised and not part.floats) or (not floats and not may_be_pixels):
            kinds = "floats on a scale of their own" if normalised else "bytes, or from 0 to 1"
            raise InputError(f"The images must be like those of training: {kinds}.")
    varies = not all(isinstance(part.rows, np.ndarray) for part in parts)
    dtype = np.dtype(np.float32 if floats else np.uint8)
    return LazyRows(_Reader(parts, shape, floats), numbers, shape, dtype, varies)
