"""Columns that hold a vector in each cell, such as embeddings. Each number becomes a column."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedsift.core.errors import InputError
from fedsift.data.array_types import Values
from fedsift.data.cells import first_value
from fedsift.data.paths import check_cells
from fedsift.data.tables import Table

_LIST = r"[\[(]?\s*[-+.\d][-+.\deE]*(?:(?:\s*[|,]\s*|\s+)[-+.\d][-+.\deE]*)+\s*[\])]?"
_SURE_LENGTH = 8  # numbers; a shorter list may be a code, or one number with its digits grouped
_MIN_SAME_LENGTH = 0.9  # the share of the cells that must have the most common length


def part_names(name: str, length: int) -> list[str]:
    """Return the names of the columns that a vector's numbers become: name[0], name[1], ..."""
    return [f"{name}[{place}]" for place in range(length)]


def find_vectors(table: Table, columns: list[str]) -> dict[str, int]:
    """Return those of the columns that hold vectors, with their lengths."""
    sample = table.sample()
    lengths = {}
    for name in columns:
        if table.frame[name].dtype.kind != "O":
            continue
        length = _vector_length(sample.cells(name).dropna())
        if length:
            lengths[name] = length
    return lengths


def _vector_length(cells: pd.Series) -> int | None:
    """Return the length of the vectors in these cells, or None if they hold something else."""
    if not isinstance(first_value(cells), list | tuple | np.ndarray):
        has_text = cells.map(lambda cell: isinstance(cell, str) and bool(cell)).astype(bool)
        cells = cells[has_text]
        if not len(cells) or not cells.astype("string").str.strip().str.fullmatch(_LIST).all():
            return None
    try:
        lists = _as_lists(cells)
    except pa.ArrowException:
        return None

    lengths = pd.Series(pc.list_value_length(lists))
    length = int(lengths.mode()[0])
    if (lengths == length).mean() < _MIN_SAME_LENGTH:
        return None
    if length >= _SURE_LENGTH:
        return length
    first = cells.iloc[0]
    is_written_as_list = not isinstance(first, str) or first.lstrip()[0] in "[(" or "|" in first
    if length > 1 and is_written_as_list and (np.asarray(lists.flatten()) % 1 > 0).any():
        return length
    return None


def with_parts(table: Table, vectors: Mapping[str, int]) -> Table:
    """Return the table with a column for each place in these vectors. An empty cell is missing."""
    for name, length in vectors.items():
        parts = part_names(name, length)
        if parts[0] in table.parts_of_vectors:
            continue
        check_cells(len(table.frame), len(table.frame.columns) + length, table.source)
        columns = pd.DataFrame(_as_matrix(table, name, length), columns=parts, copy=False)
        frame = pd.concat([table.frame, columns], axis=1)
        table = replace(table, frame=frame, parts_of_vectors=table.parts_of_vectors | set(parts))
    return table


def _as_matrix(table: Table, name: str, length: int) -> Values:
    """Return a column's vectors for all rows that were read, with NaN for an empty cell."""
    try:
        lists = _as_lists(table.frame[table.named(name, "A feature is missing")])
    except pa.ArrowException as error:
        raise InputError(f"{table.source}: {name!r} must hold vectors ({error}).") from None
    lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
    is_misfit = (lengths > 0) & (lengths != length)
    if is_misfit.any():
        place = replace(table, positions=np.flatnonzero(is_misfit)).place(0)
        raise InputError(f"{place}: {name!r} has {lengths[is_misfit][0]} numbers, not {length}.")
    matrix = np.full((len(lengths), length), np.nan, order="F")
    matrix[lengths > 0] = np.asarray(lists.flatten()).reshape(-1, length)
    return matrix


def _as_lists(cells: pd.Series) -> pa.Array:
    """Convert lists of numbers, or such lists as text, to Arrow's lists of floats."""
    array = pa.array(cells, from_pandas=True)
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if pa.types.is_string(array.type) or pa.types.is_large_string(array.type):
        bare = pc.utf8_trim(array, "[]() \t\r\n")
        null_if_empty = pc.if_else(pc.equal(bare, ""), None, bare)
        array = pc.split_pattern_regex(null_if_empty, r"[|,\s]+")
    return array.cast(pa.large_list(pa.float64()))
