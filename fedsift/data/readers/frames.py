"""Take tables and images that come from Python."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from PIL import Image, ImageOps
from scipy import sparse

from fedsift.core.errors import InputError
from fedsift.data.cells import first_value
from fedsift.data.images.decoding import encoded, on_all_cores, open_picture
from fedsift.data.images.given_tensors import GIVEN, GivenTensors, dtype_of, to_numpy
from fedsift.data.images.items import (
    ITEMS,
    Items,
    dataset_frame,
    digest,
    is_dataset,
    preview,
    told_apart,
)
from fedsift.data.layout import matrix_columns
from fedsift.data.paths import check_cells

NOTES = "fedsift notes"  # in a frame's ``attrs``
GIVEN_DTYPES = "fedsift dtypes"  # there too: by place, each dtype that `as_frame` has replaced
_LEAST_WHITE = 16  # fractions that stay below it are no pixels from 0 to 255
_MAX_ROUNDING_LOSS = 0.01  # the share of the variance between rows that bytes may cost
_EXACT_INTEGERS = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}


def as_frame(rows: Any) -> pd.DataFrame:
    """Return a data frame for one, or for an array of rows or of images.

    An array's columns are called x1, x2 and so on, and its images are in the column ``image``.
    """
    if is_dataset(rows):
        return _with_class_names(dataset_frame(rows), rows)
    if isinstance(rows, pa.Table):  # with a missing cell, long ids would be rounded as floats
        rows = rows.to_pandas(types_mapper=_EXACT_INTEGERS.get)
    if hasattr(rows, "to_pandas"):  # Polars and Hugging Face
        rows = _with_class_names(rows.to_pandas(), rows)
    if isinstance(rows, pd.DataFrame):
        plain = rows.copy(deep=False)
        for place, kind in enumerate(rows.dtypes):
            if kind.kind in "mO":
                plain.isetitem(place, _plain(rows.iloc[:, place]).array)
        pairs = enumerate(zip(rows.dtypes, plain.dtypes, strict=True))
        replaced = {place: str(given) for place, (given, now) in pairs if given != now}
        plain.attrs = rows.attrs | {GIVEN_DTYPES: replaced} if replaced else rows.attrs
        return plain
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


def _with_class_names(frame: pd.DataFrame, rows: Any) -> pd.DataFrame:
    """A Hugging Face data set stores its classes by number, and -1 for none."""
    features = getattr(rows, "features", None)
    for column, feature in features.items() if isinstance(features, dict) else ():
        if column in frame and (names := getattr(feature, "names", None)):
            frame[column] = frame[column].map(dict(enumerate(names)))
    return frame


def _plain(cells: pd.Series) -> pd.Series:
    """Give durations as seconds, and Pillow's and Hugging Face's images as their bytes."""
    first = first_value(cells)
    if cells.dtype.kind == "m":
        return cells.dt.total_seconds()
    if isinstance(first, Image.Image):
        return cells.map(
            lambda image: encoded(ImageOps.exif_transpose(image), "TIFF"), na_action="ignore"
        )
    if isinstance(first, dict) and "bytes" in first:
        return cells.map(lambda cell: cell.get("bytes") or cell.get("path"), na_action="ignore")
    return cells


def _image_frame(array: np.ndarray) -> pd.DataFrame:
    """Pixels from 0 to 1 or to 255 become bytes. Any other values reach the network as they are."""
    if array.ndim != 4:
        array = array.reshape(len(array), -1, *array.shape[-2:])
    elif array.shape[3] in (1, 3):
        array = array.transpose(0, 3, 1, 2)
    low, high = float(array.min()), float(array.max())
    scale = _pixel_scale(array, low, high)
    as_bytes = scale is not None and _rounding_loss(array, scale) <= _MAX_ROUNDING_LOSS
    if as_bytes:
        whole = np.asarray(np.rint(array * scale), np.uint8)
        cells = on_all_cores(lambda image: encoded(open_picture(image)), list(whole))
        frame = pd.DataFrame({"image": cells})
    else:
        previews = on_all_cores(lambda number: preview(array[number], number), range(len(array)))
        frame = pd.DataFrame({"image": told_apart(previews, [*map(digest, array)])})
    if array.dtype.kind == "f" or not as_bytes:
        array = array.astype(np.float32, copy=False)
        frame.attrs[ITEMS] = Items(array, None, array.shape[1:], (low, high), as_bytes, scale)
    return frame


def _pixel_scale(images: np.ndarray, low: float, high: float) -> int | None:
    """Return the factor that takes these values to bytes, or None if they cannot be pixels."""
    if images.shape[1] not in (1, 3) or not 0 <= low <= high <= 255:
        return None
    if images.dtype.kind in "bf" and high <= 1:
        return 255
    return 1 if high >= _LEAST_WHITE or (images == images.round()).all() else None


def _rounding_loss(images: np.ndarray, scale: int) -> float:
    """Return the share of a position's variance over the rows that rounding costs, on average.

    Pixels differ by many levels, and lose next to nothing. Measurements such as 37.0 and 37.2
    lose all that tells them apart.
    """
    if images.dtype.kind != "f":
        return 0.0
    levels = images[:: 1 + images.size // 2**24].astype(np.float32) * scale  # to bound the memory
    variances = levels.var(0)
    errors = (levels - levels.round()).var(0)
    varying = variances > 0
    return float((errors[varying] / variances[varying]).mean()) if varying.any() else 0.0
