"""Take tables and images that come from Python."""

from typing import Any

import numpy as np
import pandas as pd
from PIL import Image, ImageOps
from scipy import sparse

from fedsift.core.errors import InputError
from fedsift.data.cells import first_value
from fedsift.data.images import encoded, open_picture
from fedsift.data.items import ITEMS, Items, dataset_frame, is_dataset, preview
from fedsift.data.layout import matrix_columns
from fedsift.data.paths import check_cells

NOTES = "fedsift notes"  # in a frame's ``attrs``
_LEAST_WHITE = 16  # fractions that stay below it are no pixels from 0 to 255


def as_frame(rows: Any) -> pd.DataFrame:
    """Return a data frame for one, or for an array of rows or of images.

    An array's columns are called x1, x2 and so on, and its images are in the column ``image``.
    """
    if is_dataset(rows):
        return _with_class_names(dataset_frame(rows), rows)
    if hasattr(rows, "to_pandas"):  # Arrow, Polars and Hugging Face
        rows = _with_class_names(rows.to_pandas(), rows)
    if isinstance(rows, pd.DataFrame):
        plain = rows.copy(deep=False)
        for place, kind in enumerate(rows.dtypes):
            if kind.kind in "mO":
                plain.isetitem(place, _plain(rows.iloc[:, place]).array)
        return plain
    if len(getattr(rows, "shape", ())) == 2:
        check_cells(rows.shape[0], rows.shape[1], "The array")
    try:
        array = rows.toarray() if sparse.issparse(rows) else np.asarray(rows)
    except ValueError:
        raise InputError("The rows of an array must all have the same length.") from None
    if array.ndim == 2:
        return pd.DataFrame(array, columns=matrix_columns(array.shape[1]))
    if array.ndim not in (3, 4) or array.dtype.kind not in "biuf" or not array.size:
        raise InputError(
            f"Expected a data frame, rows × columns or images, not the shape {array.shape}. "
            "Labels go in label=."
        )
    return _image_frame(array)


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
    if array.ndim == 3:
        array = array[:, None]
    elif array.shape[3] in (1, 3):
        array = array.transpose(0, 3, 1, 2)
    low, high = float(array.min()), float(array.max())
    scale = 255 if array.dtype.kind in "bf" and high <= 1 else 1
    as_bytes = array.shape[1] in (1, 3) and 0 <= low <= high <= 255
    if as_bytes and scale == 1 and high < _LEAST_WHITE:
        as_bytes = bool((array == array.round()).all())
    if as_bytes:
        whole = np.asarray(np.rint(array * scale), np.uint8)
        frame = pd.DataFrame({"image": [encoded(open_picture(image)) for image in whole]})
    else:
        frame = pd.DataFrame({"image": [preview(image, n) for n, image in enumerate(array)]})
    if array.dtype.kind == "f" or not as_bytes:
        array = array.astype(np.float32, copy=False)
        frame.attrs[ITEMS] = Items(array, None, array.shape[1:], (low, high), as_bytes)
    return frame
