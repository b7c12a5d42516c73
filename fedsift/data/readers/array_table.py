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


def read_npy(path: Path) -> Any:
    try:
        return np.lib.format.open_memmap(path, "r")  # which unpickles nothing
    except (OSError, ValueError, TokenError) as error:
        raise InputError(
            f"{path}: not readable as an array of numbers or text ({error})."
        ) from None


def read_npy_table(path: Path, options: ReadOptions) -> FileTable:
    """Read an array whose first axis is the rows."""
    return FileTable(as_frame(read_npy(path)))


def read_npz_table(path: Path, options: ReadOptions) -> FileTable:
    """Each array with as many rows as the largest one is a column: of values, vectors or images."""
    with open_npz(path) as file:
        arrays = {name: file.read(name) for name in file.names}
    if not (shapes := [array.shape for array in arrays.values() if array.ndim]):
        raise InputError(f"{path} has no rows.")
    rows = max(shapes, key=np.prod)[0]
    others = [name for name, array in arrays.items() if array.shape[:1] != (rows,)]
    if others:
        add_note(f"arrays without its {rows:,} rows, which were left out ({some(others)})")
    columns = {name: _column(array, path) for name, array in arrays.items() if name not in others}
    return FileTable(pd.DataFrame(columns))


def _column(array: Any, path: Path) -> Any:
    if array.ndim > 2:
        return as_frame(array)["image"]
    if array.shape[1:] in ((), (1,)) and not sparse.issparse(array):
        text = array.dtype.kind == "S"
        return (np.char.decode(array, errors="replace") if text else array).ravel()
    check_cells(array.shape[0], array.shape[1], path)
    return list(array.toarray() if sparse.issparse(array) else array)
