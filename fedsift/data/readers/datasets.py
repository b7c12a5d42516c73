"""Read a PyTorch Dataset, or a Hugging Face one that acts like it, into a data frame."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from fedsift.core.errors import InputError, some
from fedsift.core.seeds import generator
from fedsift.data.images.given_tensors import GIVEN, GivenTensors, dtype_of, to_numpy
from fedsift.data.images.items import (
    ITEMS,
    Items,
    distinct_previews,
    image_digest,
    make_preview,
    row_as_array,
)
from fedsift.data.images.transforms import seeded_transforms
from fedsift.data.layout import matrix_columns

_INPUT_KEYS = ("pixel_values", "image", "img", "x", "features")  # in the order of preference

_Shape = tuple[int, ...]
_TensorType = tuple[_Shape, str]  # a shape and a dtype


def is_dataset(rows: Any) -> bool:
    """Say whether rows must be read item by item.

    That holds for PyTorch's Datasets, and for Hugging Face's with a transform or arrays of images.
    """
    if hasattr(rows, "with_transform") and hasattr(rows, "features"):
        shapes = [getattr(feature, "shape", ()) for feature in rows.features.values()]
        has_image_arrays = any(len(shape) == 3 for shape in shapes)
        return bool(has_image_arrays or rows.format["type"] == "custom")
    return any(base.__module__.startswith("torch.utils.data") for base in type(rows).__mro__)


def dataset_frame(dataset: Any) -> pd.DataFrame:
    """Read each item once, and return a frame with a row for each.

    An image gives a preview in the column ``image``, and a vector gives the columns x1, x2 and so
    on. A tuple's second value is the column ``label``, unless it is a mask over the first; then its
    last value is. A dict's other values keep their names.
    """
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)):
        raise InputError(
            f"A {type(dataset).__name__} has no numbered rows. Give a Dataset with a length, such "
            "as a DataLoader's own."
        )
    scan = _Scan()
    with seeded_transforms(generator(0, "first reading")):
        for number in range(len(dataset)):
            scan.add(dataset[number], number)

    shape = next(iter(scan.first_rows))
    holds_images = len(shape) == 3
    can_be_resized = holds_images and scan.float_range is None
    if len(scan.first_rows) > 1 and not can_be_resized:
        examples = some((f"{shape} in row {row}" for shape, row in scan.first_rows.items()), 2)
        raise InputError(f"The Dataset's rows differ in shape: {examples}. Resize them.")

    other_columns = pd.DataFrame(scan.other_cells)
    tensor_type = scan.common_tensor_type
    tensors = None
    if holds_images:
        previews = distinct_previews(scan.inputs, scan.digests)
        frame = pd.DataFrame({"image": previews}).join(other_columns)
        channels, height, width = shape
        frame.attrs[ITEMS] = Items(dataset, scan.key, (channels, height, width), scan.float_range)
        if tensor_type:
            tensors = GivenTensors(dataset, scan.key, *tensor_type)
    else:
        matrix = np.vstack(scan.inputs)
        frame = pd.DataFrame(matrix, columns=matrix_columns(matrix.shape[1])).join(other_columns)
        if tensor_type:
            _, dtype = tensor_type
            tensors = GivenTensors(matrix, None, matrix.shape[1:], dtype)
    frame.attrs[GIVEN] = tensors
    return frame


@dataclass
class _Scan:
    """What one pass over a Dataset collects.

    Attributes:
        key: Where an item holds its input, which is the image or vector.
        inputs: Each item's vector, or the preview of its image.
        digests: The digest of each image.
        other_cells: Each item's other values, by column.
        first_rows: For each shape of the converted inputs, the first row that has it.
        tensor_types: The shapes and dtypes of the inputs as they came; None for Pillow's images.
        low: The lowest value in the images of floats.
        high: The highest value in them.
    """

    key: str | int | None = None
    inputs: list[Any] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)
    other_cells: list[dict[str, Any]] = field(default_factory=list)
    first_rows: dict[_Shape, int] = field(default_factory=dict)
    tensor_types: set[_TensorType | None] = field(default_factory=set)
    low: float = np.inf
    high: float = -np.inf

    def add(self, item: Any, number: int) -> None:
        """Take in the item with this number."""
        self.key, original, cells = _split_item(item)
        self.other_cells.append(cells)
        self.tensor_types.add(_tensor_type(original))
        array = row_as_array(original)
        self.first_rows.setdefault(array.shape, number)
        if array.ndim < 3:
            self.inputs.append(array)
            return
        if array.dtype != np.uint8:
            self.low = np.minimum(self.low, array.min())
            self.high = np.maximum(self.high, array.max())
        self.inputs.append(make_preview(array, number))
        self.digests.append(image_digest(array))

    @property
    def float_range(self) -> tuple[float, float] | None:
        """The range of the images of floats, or None if there are none."""
        return (float(self.low), float(self.high)) if self.low <= self.high else None

    @property
    def common_tensor_type(self) -> _TensorType | None:
        """The shape and dtype that all inputs came in, or None if they have none in common."""
        return next(iter(self.tensor_types)) if len(self.tensor_types) == 1 else None


def _tensor_type(original: Any) -> _TensorType | None:
    if isinstance(original, Image.Image):
        return None
    array = to_numpy(original)
    return array.shape, dtype_of(original, array)


def _split_item(item: Any) -> tuple[str | int | None, Any, dict[str, Any]]:
    """Return the index or key of an item's input, that input, and its other values by column."""
    if isinstance(item, tuple | list):
        return 0, item[0], _tuple_cells(item)
    if not isinstance(item, Mapping):
        return None, item, {}

    array_keys = [
        name for name, value in item.items() if isinstance(value, Image.Image) or np.ndim(value)
    ]
    candidates = [name for name in _INPUT_KEYS if name in array_keys] or array_keys
    key = candidates[0] if candidates else None
    if not key:
        raise InputError(f"The Dataset's rows hold no image or vector, only {some(item)}.")
    cells = {}
    for name, value in item.items():
        if name != key and (name not in array_keys or np.ndim(value) == 1):
            cells[name] = _as_cell(value)
    return key, item[key], cells


def _tuple_cells(item: tuple[Any, ...] | list[Any]) -> dict[str, Any]:
    """Return the label of ``(input, label)`` or of ``(token ids, attention mask, label)``."""
    if len(item) < 2:
        return {}
    has_mask = len(item) > 2 and np.ndim(item[0]) == 1 and np.shape(item[1]) == np.shape(item[0])
    label = item[-1] if has_mask else item[1]
    return {"label": _as_cell(label)}


def _as_cell(value: Any) -> Any:
    """Convert a tensor, such as a label, to a plain number or to a list of several."""
    plain = value.tolist() if hasattr(value, "tolist") else value
    return plain[0] if isinstance(plain, list) and len(plain) == 1 else plain
