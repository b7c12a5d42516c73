"""A table's column names and dtypes as they came, stored without pickling.

A `Sheet` holds numbers, lists and bytes as they are, and all else as text. `column_types` records
what that loses, and `restored_column` puts it back.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fedsift.data.cells import first_value
from fedsift.data.labels.coding import MAX_CLASSES
from fedsift.data.tables import Table

Description = dict[str, Any]
"""Of one column. It may have:

- ``dtype``: the name of its dtype.
- ``name``: what it was called, if the sheet calls it otherwise.
- ``form``: ``json`` if each value is stored as JSON, ``arrays`` if the cells are NumPy's, and
  ``arrow`` for a `pandas.ArrowDtype`.
- ``missing``: in a column of objects, which of `_MISSING` stands for no value.
- ``categories``, ``ordered`` and ``unused``: for a categorical, the description of its categories,
  whether they have an order, and the code and value of those that no row has.
"""

_CODES = "\ncodes"  # ends the name of a categorical's codes. No column's name has a line break.
_MISSING = {"None": None, "nan": np.nan, "<NA>": pd.NA, "NaT": pd.NaT}
_UNCONVERTIBLE = (pa.ArrowException, TypeError, ValueError, OverflowError, NotImplementedError)


@dataclass(frozen=True)
class ColumnTypes:
    descriptions: str  # JSON: by column, its `Description`
    values: pa.Table  # for all rows that were read, the columns that a sheet's text would spoil


def column_types(table: Table, label: str) -> ColumnTypes:
    """Describe a table's columns, once for all sites. A sheet's ``label`` is always text."""
    key = "column_types", label
    if key not in table.parsed:
        table.parsed[key] = _column_types(table, label)
    types: ColumnTypes = table.parsed[key]
    return types


def _column_types(table: Table, label: str) -> ColumnTypes:
    descriptions: dict[str, Description] = {}
    values: dict[str, pa.Array] = {}
    from_files = table.parts[0].is_file
    for column in table.columns:
        cells = table.frame[column]
        if isinstance(cells.dtype, pd.CategoricalDtype):
            description, exact = _describe_categorical(cells)
            values[column + _CODES] = pa.array(cells.cat.codes.to_numpy())
        elif from_files and isinstance(cells.dtype, pd.StringDtype):
            description, exact = {}, None  # which gives the dtype that pandas reads text as
        else:
            description, exact = _describe(cells, only_as_text=column == label)
        if exact is not None:
            values[column] = exact
        if column in table.given_dtypes:
            description["dtype"] = table.given_dtypes[column]
        name = table.given_names.get(column, column)
        if isinstance(name, str | int | float | tuple) and name != column:
            description["name"] = name
        descriptions[column] = description
    return ColumnTypes(json.dumps(descriptions, default=str), pa.table(values))


def _describe(cells: pd.Series, only_as_text: bool) -> tuple[Description, pa.Array | None]:
    """Return a column's description, and its values if the sheet lacks them and Arrow has a type.

    Args:
        only_as_text: Whether the sheet has even its numbers and lists as text.
    """
    dtype = cells.dtype
    description: Description = {"dtype": str(dtype)}
    is_in_sheet = dtype.kind in "iuf" and not only_as_text

    if isinstance(dtype, pd.StringDtype):
        if dtype.na_value is pd.NA:
            description["dtype"] = f"string[{dtype.storage}]"
        return description, None
    if isinstance(dtype, pd.ArrowDtype):
        description["form"] = "arrow"
    elif isinstance(dtype, pd.SparseDtype):
        cells = cells.sparse.to_dense()
        is_in_sheet = False
    elif pd.api.types.is_object_dtype(dtype):
        missing = cells[cells.isna()]
        if len(missing):
            description["missing"] = str(missing.iloc[0])
        content = pd.api.types.infer_dtype(cells, skipna=True)
        if content in ("string", "empty"):
            return description, None
        first = first_value(cells)
        is_in_sheet = isinstance(first, list | np.ndarray | bytes) and not only_as_text
        if isinstance(first, np.ndarray):
            description["form"] = "arrays"
        elif content.startswith(("mixed", "integer")) and not is_in_sheet:
            # Arrow would give all cells one type, and holds no integer beyond 64 bits.
            with suppress(TypeError, ValueError):
                return description | {"form": "json"}, _as_json(cells)

    if not is_in_sheet:
        with suppress(*_UNCONVERTIBLE):
            return description, pa.array(cells, from_pandas=True)
    return description, None


def _describe_categorical(cells: pd.Series) -> tuple[Description, pa.Array | None]:
    """Store each row's own category, so that no site's sheet lists the cells of another."""
    categories = cells.cat.categories.to_series(index=range(len(cells.cat.categories)))
    codes = cells.cat.codes.to_numpy()
    of_categories, values = _describe(categories, only_as_text=True)
    description = {"dtype": "category", "categories": of_categories, "ordered": cells.cat.ordered}

    unused = categories.drop(np.unique(codes[codes >= 0]))
    if len(unused) <= MAX_CLASSES:  # as every site stores them
        pairs = zip(unused.index.tolist(), unused.tolist(), strict=True)
        description["unused"] = [pair for pair in pairs if isinstance(pair[1], str | int | float)]
    if values is None:
        return description, None
    return description, values.take(pa.array(codes, mask=codes < 0))


def _as_json(cells: pd.Series) -> pa.Array:
    """Raise a TypeError if a cell is no plain number, text, list or record."""
    encoder = json.JSONEncoder(default=_python_number)
    present = cells.notna().tolist()
    texts = [
        encoder.encode(cell) if has else None for cell, has in zip(cells, present, strict=True)
    ]
    return pa.array(texts, pa.large_string())


def _python_number(value: object) -> object:
    if not isinstance(value, np.number | np.bool_):
        raise TypeError
    return value.item()


def restored_column(
    column: str, cells: pa.ChunkedArray, values: pa.Table, description: Description
) -> pd.Series:
    """Return n rows of a column as they came. What has no type in Arrow stays text.

    Args:
        column: Its name in the sheet.
        cells: n, as the sheet has them.
        values: Those n rows of `ColumnTypes.values`.
        description: Empty for a sheet of an earlier release.
    """
    if column in values.schema.names:
        cells = values[column]
    if "categories" in description:
        return _restored_categorical(cells, values[column + _CODES].to_numpy(), description)
    return _restored(cells, description)


def _restored(cells: pa.ChunkedArray, description: Description) -> pd.Series:
    form, dtype = description.get("form"), description.get("dtype", "")
    if form == "arrow" and not dtype.startswith("duration"):
        return pd.Series(pd.arrays.ArrowExtensionArray(cells))
    if dtype == "object":
        return _objects(cells, form, _MISSING.get(description.get("missing", "None")))

    has_gaps_in_integers = pa.types.is_integer(cells.type) and cells.null_count
    if has_gaps_in_integers:  # as floats, long ones would be rounded
        series = cells.to_pandas(types_mapper=pd.ArrowDtype).convert_dtypes()
    else:
        series = cells.to_pandas()
    if dtype.startswith(("timedelta", "duration")) and pa.types.is_floating(cells.type):
        series = _durations(series, unit=dtype.split("[")[1].rstrip("]"))
    if dtype:
        with suppress(*_UNCONVERTIBLE):  # not every dtype can be told from its name
            series = series.astype(dtype)
    return series


def _objects(cells: pa.ChunkedArray, form: str | None, missing: object) -> pd.Series:
    if form == "arrays":
        objects = list(cells.to_numpy())
    elif form == "json":
        objects = [text and json.loads(text) for text in cells.to_pylist()]
    else:
        objects = cells.to_pylist()
    return pd.Series([missing if cell is None else cell for cell in objects], dtype=object)


def _durations(seconds: pd.Series, unit: str) -> pd.Series:
    """Undo `frames.as_frame`, which gives durations as seconds."""
    per_second = pd.Timedelta(1, "s") / pd.Timedelta(1, unit)
    ticks = (seconds * per_second).round().to_numpy()
    return pd.Series(ticks.astype(f"timedelta64[{unit}]"))


def _restored_categorical(
    cells: pa.ChunkedArray, codes: np.ndarray, description: Description
) -> pd.Series:
    """Put the categories of these rows, and the unused ones, in the order of their codes."""
    met, first_rows = np.unique(codes, return_index=True)
    categories = _restored(cells.take(first_rows[met >= 0]), description["categories"])
    categories.index = met[met >= 0]
    unused = dict(description.get("unused", ()))
    if unused:
        categories = pd.concat([categories, pd.Series(unused, dtype=categories.dtype)]).sort_index()
    dtype = pd.CategoricalDtype(
        pd.Index(categories.array, categories.dtype), description["ordered"]
    )
    return pd.Series(pd.Categorical.from_codes(categories.index.get_indexer(codes), dtype=dtype))
