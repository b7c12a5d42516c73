"""Read NumPy's .npy and .npz files as tables."""

from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fedsift.core.errors import InputError, some
from fedsift.core.notes import add_note
from fedsift.data.paths import check_cells
from fedsift.data.readers.base import FileTable, ReadOptions
from fedsift.data.readers.frames import as_frame
from fedsift.data.readers.npz_file import open_npz


def read_npy_table(path: Path, options: ReadOptions) -> FileTable:
    """Read an array whose first axis is the rows."""
    return FileTable(as_frame(read_npy(path)))


def read_npz_table(path: Path, options: ReadOptions) -> FileTable:
    """Read an archive whose arrays are columns of values, vectors or images.

    The largest array sets the number of rows. Arrays of another length are left out, with a note.
    """
    with open_npz(path) as file:
        arrays = {name: file.read(name) for name in file.names}
    shapes = [array.shape for array in arrays.values() if array.ndim]
    if not shapes:
        raise InputError(f"{path} has no rows.")
    rows = max(shapes, key=np.prod)[0]
    skipped = [name for name, array in arrays.items() if array.shape[:1] != (rows,)]
    if skipped:
        add_note(f"arrays without its {rows:,} rows, which were left out ({some(skipped)})")
    columns = {name: _as_column(arrays[name], path) for name in arrays if name not in skipped}
    return FileTable(pd.DataFrame(columns))


def read_npy(path: Path) -> Any:
    """Map an .npy file into memory, read-only. Nothing in it is unpickled."""
    try:
        return np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError, TokenError) as error:
        raise InputError(
            f"{path}: not readable as an array of numbers or text ({error})."
        ) from None


def _as_column(array: Any, path: Path) -> Any:
    """Return one cell for each row of an array: an image, a single value or a vector."""
    if array.ndim > 2:
        return as_frame(array)["image"]
    has_single_values = array.shape[1:] in ((), (1,)) and not sparse.issparse(array)
    if has_single_values:
        if array.dtype.kind == "S":
            array = np.char.decode(array, errors="replace")
        return array.ravel()
    check_cells(array.shape[0], array.shape[1], path)
    return list(array.toarray() if sparse.issparse(array) else array)
