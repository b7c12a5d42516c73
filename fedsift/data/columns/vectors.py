"""Columns that hold a vector in each cell, such as embeddings. Each number becomes a column."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedsift.core.errors import InputError
from fedsift.data.cells import first_value
from fedsift.data.paths import check_cells
from fedsift.data.tables import Table

_LIST = r"[\[(]?\s*[-+.\d][-+.\deE]*(?:(?:\s*[|,]\s*|\s+)[-+.\d][-+.\deE]*)+\s*[\])]?"
_LONG = 8  # numbers; a shorter list may be a code, or one number with its digits grouped
_SAME_LENGTH = 0.9  # of the cells


def parts(name: str, length: int) -> list[str]:
    return [f"{name}[{place}]" for place in range(length)]


def find_vectors(table: Table, columns: list[str]) -> dict[str, int]:
    """Return those of the columns that hold vectors, with their lengths."""
    found, sample = {}, table.sample()
    for name in [name for name in columns if table.frame[name].dtype.kind == "O"]:
        cells = sample.cells(name).dropna()
        if not isinstance(first_value(cells), list | tuple | np.ndarray):
            cells = cells[cells.map(lambda cell: isinstance(cell, str) and bool(cell)).astype(bool)]
            if not (len(cells) and cells.astype("string").str.strip().str.fullmatch(_LIST).all()):
                continue
        try:
            lists = _lists(cells)
        except pa.ArrowException:
            continue
        lengths, values = pd.Series(pc.list_value_length(lists)), np.asarray(lists.flatten())
        length, first = int(lengths.mode()[0]), cells.iloc[0]
        marked = not isinstance(first, str) or first.lstrip()[0] in "[(" or "|" in first
        usual = (lengths == length).mean() >= _SAME_LENGTH
        if usual and (length >= _LONG or (length > 1 and marked and (values % 1 > 0).any())):
            found[name] = length
    return found


def with_parts(table: Table, vectors: Mapping[str, int]) -> Table:
    """Return the table with a column for each place in these vectors. An empty cell is missing."""
    for name, length in vectors.items():
        if (names := parts(name, length))[0] in table.parts_of_vectors:
            continue
        check_cells(len(table.frame), len(table.frame.columns) + length, table.source)
        try:
            lists = _lists(table.frame[table.named(name, "A feature is missing")])
        except pa.ArrowException as error:
            raise InputError(f"{table.source}: {name!r} must hold vectors ({error}).") from None
        lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
        if (odd := (lengths > 0) & (lengths != length)).any():
            place = replace(table, picked=np.flatnonzero(odd)).place(0)
            raise InputError(f"{place}: {name!r} has {lengths[odd][0]} numbers, not {length}.")
        values = np.full((len(lengths), length), np.nan, order="F")
        values[lengths > 0] = np.asarray(lists.flatten()).reshape(-1, length)
        frame = pd.concat([table.frame, pd.DataFrame(values, columns=names, copy=False)], axis=1)
        table = replace(table, frame=frame, parts_of_vectors=table.parts_of_vectors | {*names})
    return table


def _lists(cells: pd.Series) -> pa.Array:
    """Take lists of numbers, or such lists as text."""
    array = pa.array(cells, from_pandas=True)
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    if pa.types.is_string(array.type) or pa.types.is_large_string(array.type):
        bare = pc.utf8_trim(array, "[]() \t\r\n")
        array = pc.split_pattern_regex(pc.if_else(pc.equal(bare, ""), None, bare), r"[|,\s]+")
    return array.cast(pa.large_list(pa.float64()))
