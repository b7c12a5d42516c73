"""Find the user's files and read them as one table."""

from __future__ import annotations

import glob
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
from numpy.typing import NDArray

from fedsift.data.delimited import read_delimited
from fedsift.errors import InputError, nearest, some

SUFFIXES = (".csv", ".tsv", ".parquet")  # what is read from a folder
MAX_BYTES = 2 * 2**30


@dataclass(frozen=True)
class Table:
    """Rows from one or more files, each of which knows where it came from."""

    source: str  # the path or glob, for messages
    cells: pd.DataFrame
    files: NDArray[np.str_]
    rows: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: NDArray[np.int64]) -> Table:
        return Table(self.source, self.cells.iloc[indices], self.files[indices], self.rows[indices])

    def place(self, index: int) -> str:
        """Name a row for a message."""
        return f"{self.files[index]}, row {self.rows[index]}"

    def column(self, wanted: str, key: str) -> str:
        """Return the name of the column that a key means, by its name or its number from 1."""
        columns = [str(name) for name in self.cells.columns]
        if wanted in columns:
            return wanted
        if wanted.isdecimal() and 1 <= int(wanted) <= len(columns):
            return columns[int(wanted) - 1]
        alike = [name for name in columns if name.casefold() == wanted.strip().casefold()]
        if len(alike) == 1:
            return alike[0]
        raise InputError(
            f"{key}: {self.source} has no column {wanted!r} among its {len(columns)}. "
            + nearest(wanted, columns)
        )


def read_table(pattern: str, key: str, label: str) -> Table:
    """Read a file, a folder or a glob. Columns are matched by name across the files."""
    paths = _expand(pattern, key)
    frames = [_read_file(path, label) for path in paths]
    for path, frame in zip(paths, frames, strict=True):
        if different := sorted(set(frame.columns) ^ set(frames[0].columns)):
            raise InputError(f"{path} and {paths[0]} differ in their columns: {some(different)}.")
    root = os.path.commonpath([path.parent for path in paths])
    sizes = [len(frame) for frame in frames]
    return Table(
        pattern,
        pd.concat(frames, ignore_index=True),
        np.repeat([path.relative_to(root).as_posix() for path in paths], sizes),
        np.concatenate([np.arange(size) for size in sizes]),
    )


def check_size(paths: list[Path], source: str) -> None:
    if (size := sum(file.stat().st_size for file in paths)) > MAX_BYTES:
        raise InputError(
            f"{source} is {size / 2**30:.1f} GiB; the limit is {MAX_BYTES // 2**30} GiB."
        )


def one_file(name: str, key: str) -> Path:
    """Return the path of a file that exists and is not too large."""
    if not (path := Path(name)).is_file():
        raise InputError(f"{key}: found no file at {name}.")
    check_size([path], f"{key}: {name}")
    return path


def _expand(pattern: str, key: str) -> list[Path]:
    path = Path(pattern)
    if path.is_dir():
        found = [
            file
            for file in path.iterdir()
            if file.suffix.lower() in SUFFIXES and not file.name.startswith(".")
        ]
    elif path.exists():
        found = [path]
    else:
        found = [Path(match) for match in glob.glob(pattern, recursive=True)]  # noqa: PTH207
    paths = sorted(file for file in found if file.is_file())
    if not paths:
        raise InputError(f"{key}: found no CSV or Parquet file at {pattern}.")
    check_size(paths, f"{key}: {pattern}")
    return paths


def _read_file(path: Path, label: str) -> pd.DataFrame:
    try:
        frame = read_parquet(path) if is_parquet(path) else read_delimited(path, label)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}.") from None
    # A column without a name is a saved index, or what a trailing separator leaves.
    frame.columns = [name or f"(unnamed {n})" for n, name in enumerate(frame.columns, 1)]
    if repeated := [name for name, count in Counter(frame.columns).items() if count > 1]:
        raise InputError(f"{path}: more than one column is called {repeated[0]!r}.")
    if frame.empty:
        raise InputError(f"{path} has no rows.")
    return frame


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1" or path.suffix.lower() == ".parquet"


def read_parquet(path: Path) -> pd.DataFrame:
    try:
        table = pa.parquet.ParquetFile(path).read()
    except pa.ArrowException as error:
        raise InputError(f"{path}: not readable as Parquet ({error}).") from None
    for index, field in enumerate(table.schema):
        if pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0:
            encoded = table.select([index]).flatten()[f"{field.name}.bytes"]
            table = table.set_column(index, field.name, encoded)
    stored_index = [name for name in table.column_names if name.startswith("__index_level_")]
    return table.drop_columns(stored_index).to_pandas(ignore_metadata=True)
