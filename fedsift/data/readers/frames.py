"""Convert the tables, arrays and data sets that come from Python to pandas data frames."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from PIL import Image, ImageOps
from scipy import sparse

from fedsift.core.errors import InputError
from fedsift.data.cells import first_value
from fedsift.data.images.decoding import encode_image, map_in_threads, open_picture
from fedsift.data.images.given_tensors import GIVEN, GivenTensors, dtype_of, to_numpy
from fedsift.data.images.items import (
    ITEMS,
    Items,
    distinct_previews,
    image_digest,
    make_preview,
)
from fedsift.data.layout import matrix_columns
from fedsift.data.paths import check_cells
from fedsift.data.readers.datasets import dataset_frame, is_dataset

# Keys in a frame's ``attrs``.
NOTES = "fedsift notes"  # notes for the user, which are added when the frame is read
GIVEN_DTYPES = "fedsift dtypes"  # by column position, each dtype that `as_frame` has replaced

_MIN_WHITE = 16  # fractions that all stay below this are not pixels from 0 to 255
_MAX_ROUNDING_LOSS = 0.01  # the share of the variance between rows that bytes may cost
_NULLABLE_INTEGERS = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}


def as_frame(rows: Any) -> pd.DataFrame:
    """Convert rows from Python to a data frame.

    Args:
        rows: A table of pandas, Arrow, Polars or Hugging Face; a PyTorch Dataset; or an array or
            tensor of rows × columns or of images.

    Returns:
        The frame. An array's columns are called x1, x2 and so on, and its images are in the column
        ``image``. The original arrays stay reachable through the frame's ``attrs``.
    """
    if is_dataset(rows):
        return _with_class_names(dataset_frame(rows), rows)
    if isinstance(rows, pa.Table):  # with a missing cell, long ids would be rounded as floats
        rows = rows.to_pandas(types_mapper=_NULLABLE_INTEGERS.get)
    if hasattr(rows, "to_pandas"):  # Polars and Hugging Face
        rows = _with_class_names(rows.to_pandas(), rows)
    if isinstance(rows, pd.DataFrame):
        return _with_plain_cells(rows)
    return _array_frame(rows)


def _with_class_names(frame: pd.DataFrame, dataset: Any) -> pd.DataFrame:
    """Replace the class numbers of a Hugging Face data set by names. Its -1 becomes missing."""
    features = getattr(dataset, "features", None)
    if not isinstance(features, dict):
        return frame
    for column, feature in features.items():
        class_names = getattr(feature, "names", None)
        if column in frame and class_names:
            frame[column] = frame[column].map(dict(enumerate(class_names)))
    return frame


def _with_plain_cells(original: pd.DataFrame) -> pd.DataFrame:
    """Return a shallow copy after `_plain_cells`, and record the dtypes that this has changed."""
    frame = original.copy(deep=False)
    for position, dtype in enumerate(original.dtypes):
        if dtype.kind in "mO":  # durations or objects
            frame.isetitem(position, _plain_cells(original.iloc[:, position]).array)

    replaced_dtypes = {}
    for position, (before, after) in enumerate(zip(original.dtypes, frame.dtypes, strict=True)):
        if before != after:
            replaced_dtypes[position] = str(before)
    frame.attrs = original.attrs
    if replaced_dtypes:
        frame.attrs = original.attrs | {GIVEN_DTYPES: replaced_dtypes}
    return frame


def _plain_cells(cells: pd.Series) -> pd.Series:
    """Convert durations to seconds, and Pillow's and Hugging Face's images to their bytes."""
    first = first_value(cells)
    if cells.dtype.kind == "m":
        return cells.dt.total_seconds()
    if isinstance(first, Image.Image):
        return cells.map(
            lambda image: encode_image(ImageOps.exif_transpose(image), "TIFF"), na_action="ignore"
        )
    if isinstance(first, dict) and "bytes" in first:
        return cells.map(lambda cell: cell.get("bytes") or cell.get("path"), na_action="ignore")
    return cells


def _array_frame(rows: Any) -> pd.DataFrame:
    """Convert an array, tensor, sparse matrix or nested list to a frame of columns or of images."""
    if len(getattr(rows, "shape", ())) == 2:
        check_cells(rows.shape[0], rows.shape[1], "The array")
    try:
        array = rows.toarray() if sparse.issparse(rows) else to_numpy(rows)
    except ValueError:
        raise InputError("The rows of an array must all have the same length.") from None

    has_numbers = array.dtype.kind in "biuf"
    if array.ndim == 2:
        frame = pd.DataFrame(array, columns=matrix_columns(array.shape[1]))
    elif array.ndim > 2 and has_numbers and array.size:
        frame = _image_frame(array)
    else:
        raise InputError(
            f"Expected a data frame, rows × columns or images, not the shape {array.shape}. "
            "Labels go in label=."
        )
    if has_numbers:
        frame.attrs[GIVEN] = GivenTensors(array, None, array.shape[1:], dtype_of(rows, array))
    return frame


def _image_frame(images: np.ndarray) -> pd.DataFrame:
    """Return a frame with one PNG cell for each image of an array.

    Pixels from 0 to 1 or to 255 become bytes, which the cells hold in full. Any other values reach
    the network as they are, and their cells hold only previews.
    """
    # Bring the array to rows × channels × height × width.
    if images.ndim != 4:
        images = images.reshape(len(images), -1, *images.shape[-2:])
    elif images.shape[3] in (1, 3):
        images = images.transpose(0, 3, 1, 2)

    low = float(images.min())
    high = float(images.max())
    scale = _pixel_scale(images, low, high)
    as_bytes = scale is not None and _rounding_loss(images, scale) <= _MAX_ROUNDING_LOSS
    if as_bytes:
        rounded = np.asarray(np.rint(images * scale), np.uint8)
        cells = map_in_threads(lambda image: encode_image(open_picture(image)), list(rounded))
    else:
        previews = map_in_threads(lambda row: make_preview(images[row], row), range(len(images)))
        cells = distinct_previews(previews, [image_digest(image) for image in images])

    frame = pd.DataFrame({"image": cells})
    if images.dtype.kind == "f" or not as_bytes:
        images = images.astype(np.float32, copy=False)
        frame.attrs[ITEMS] = Items(images, None, images.shape[1:], (low, high), as_bytes, scale)
    return frame


def _pixel_scale(images: np.ndarray, low: float, high: float) -> int | None:
    """Return the factor that takes these values to bytes, or None if they cannot be pixels."""
    if images.shape[1] not in (1, 3) or not 0 <= low <= high <= 255:
        return None
    if images.dtype.kind in "bf" and high <= 1:
        return 255
    if high >= _MIN_WHITE or (images == images.round()).all():
        return 1
    return None


def _rounding_loss(images: np.ndarray, scale: int) -> float:
    """Return the share of a position's variance over the rows that rounding costs, on average.

    Pixels differ by many levels, and lose next to nothing. Measurements such as 37.0 and 37.2
    lose all that tells them apart.
    """
    if images.dtype.kind != "f":
        return 0.0
    step = 1 + images.size // 2**24  # a sample, to bound the memory
    levels = images[::step].astype(np.float32) * scale
    variances = levels.var(0)
    error_variances = (levels - levels.round()).var(0)
    varying = variances > 0
    if not varying.any():
        return 0.0
    return float((error_variances[varying] / variances[varying]).mean())
