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

# Ends the name under which a categorical's codes are stored. No column's name has a line break.
_CODES = "\ncodes"
_MISSING = {"None": None, "nan": np.nan, "<NA>": pd.NA, "NaT": pd.NaT}
_UNCONVERTIBLE = (pa.ArrowException, TypeError, ValueError, OverflowError, NotImplementedError)


@dataclass(frozen=True)
class ColumnTypes:
    """What a sheet would lose of a table's columns.

    Attributes:
        descriptions: A JSON object that has each column's `Description`.
        values: For all rows that were read, the columns that a sheet's text would spoil.
    """

    descriptions: str
    values: pa.Table


# From a table to what is stored


def column_types(table: Table, label: str) -> ColumnTypes:
    """Describe a table's columns, once for all sites.

    Args:
        table: Any view of the rows that were read.
        label: The column of labels, which a sheet always holds as text.
    """
    return table.cached("column_types", label, lambda: _describe_table(table, label))


def _describe_table(table: Table, label: str) -> ColumnTypes:
    descriptions: dict[str, Description] = {}
    values: dict[str, pa.Array] = {}
    from_files = table.parts[0].is_file
    for column in table.columns:
        cells = table.frame[column]
        if isinstance(cells.dtype, pd.CategoricalDtype):
            description, exact_values = _describe_categorical(cells)
            values[column + _CODES] = pa.array(cells.cat.codes.to_numpy())
        elif from_files and isinstance(cells.dtype, pd.StringDtype):
            description = {}  # it is restored with the dtype that pandas reads text as
            exact_values = None
        else:
            description, exact_values = _describe(cells, only_as_text=column == label)
        if exact_values is not None:
            values[column] = exact_values
        if column in table.original_dtypes:
            description["dtype"] = table.original_dtypes[column]
        name = table.original_names.get(column, column)
        if isinstance(name, str | int | float | tuple) and name != column:
            description["name"] = name
        descriptions[column] = description
    return ColumnTypes(json.dumps(descriptions, default=str), pa.table(values))


def _describe(cells: pd.Series, only_as_text: bool) -> tuple[Description, pa.Array | None]:
    """Return a column's description, and its values if the sheet lacks them and Arrow has a type.

    Args:
        cells: The whole column.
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
        return _describe_objects(cells, only_as_text)

    if is_in_sheet:
        return description, None
    return description, _as_arrow(cells)


def _describe_objects(cells: pd.Series, only_as_text: bool) -> tuple[Description, pa.Array | None]:
    """Do what `_describe` does, for a column of Python objects."""
    description: Description = {"dtype": str(cells.dtype)}
    missing = cells[cells.isna()]
    if len(missing):
        description["missing"] = str(missing.iloc[0])
    content = pd.api.types.infer_dtype(cells, skipna=True)
    if content in ("string", "empty"):
        return description, None

    first = first_value(cells)
    if isinstance(first, np.ndarray):
        description["form"] = "arrays"
    is_in_sheet = isinstance(first, list | np.ndarray | bytes) and not only_as_text
    if is_in_sheet:
        return description, None
    if content.startswith(("mixed", "integer")) and not isinstance(first, np.ndarray):
        # Arrow would give all cells one type, and holds no integer beyond 64 bits.
        with suppress(TypeError, ValueError):
            return description | {"form": "json"}, _as_json(cells)
    return description, _as_arrow(cells)


def _describe_categorical(cells: pd.Series) -> tuple[Description, pa.Array | None]:
    """Do what `_describe` does, for a categorical column.

    The values are each row's category, so that no site's sheet lists the cells of another.
    """
    categories = cells.cat.categories.to_series(index=range(len(cells.cat.categories)))
    codes = cells.cat.codes.to_numpy()
    category_description, category_values = _describe(categories, only_as_text=True)
    description = {
        "dtype": "category",
        "categories": category_description,
        "ordered": cells.cat.ordered,
    }

    unused = categories.drop(np.unique(codes[codes >= 0]))
    if len(unused) <= MAX_CLASSES:  # a limit, as every site stores them
        pairs = zip(unused.index.tolist(), unused.tolist(), strict=True)
        description["unused"] = [
            (code, value) for code, value in pairs if isinstance(value, str | int | float)
        ]
    if category_values is None:
        return description, None
    return description, category_values.take(pa.array(codes, mask=codes < 0))


def _as_arrow(cells: pd.Series) -> pa.Array | None:
    """Return the cells as Arrow's array, or None if Arrow has no type for them."""
    try:
        return pa.array(cells, from_pandas=True)
    except _UNCONVERTIBLE:
        return None


def _as_json(cells: pd.Series) -> pa.Array:
    """Return each cell as JSON. Raise a TypeError if one is no number, text, list or record."""
    encoder = json.JSONEncoder(default=_python_number)
    pairs = zip(cells, cells.notna().tolist(), strict=True)
    texts = [encoder.encode(cell) if is_filled else None for cell, is_filled in pairs]
    return pa.array(texts, pa.large_string())


def _python_number(value: object) -> object:
    if not isinstance(value, np.number | np.bool_):
        raise TypeError
    return value.item()


# From what is stored to a column


def restored_column(
    column: str, cells: pa.ChunkedArray, values: pa.Table, description: Description
) -> pd.Series:
    """Return n rows of a column as they came. What has no type in Arrow stays text.

    Args:
        column: Its name in the sheet.
        cells: The n cells, as the sheet has them.
        values: Those n rows of `ColumnTypes.values`.
        description: The column's. It is empty for a sheet of an earlier release.
    """
    if column in values.schema.names:
        cells = values[column]
    if "categories" in description:
        return _restored_categorical(cells, values[column + _CODES].to_numpy(), description)
    return _restored(cells, description)


def _restored(cells: pa.ChunkedArray, description: Description) -> pd.Series:
    form = description.get("form")
    dtype = description.get("dtype", "")
    if form == "arrow" and not dtype.startswith("duration"):
        return pd.Series(pd.arrays.ArrowExtensionArray(cells))
    if dtype == "object":
        missing = _MISSING.get(description.get("missing", "None"))
        return _restored_objects(cells, form, missing)

    has_gaps_in_integers = pa.types.is_integer(cells.type) and cells.null_count
    if has_gaps_in_integers:  # as floats, long ones would be rounded
        series = cells.to_pandas(types_mapper=pd.ArrowDtype).convert_dtypes()
    else:
        series = cells.to_pandas()
    if dtype.startswith(("timedelta", "duration")) and pa.types.is_floating(cells.type):
        series = _restored_durations(series, unit=dtype.split("[")[1].rstrip("]"))
    if dtype:
        with suppress(*_UNCONVERTIBLE):  # not every dtype can be told from its name
            series = series.astype(dtype)
    return series


def _restored_objects(cells: pa.ChunkedArray, form: str | None, missing: object) -> pd.Series:
    if form == "arrays":
        objects = list(cells.to_numpy())
    elif form == "json":
        objects = [text and json.loads(text) for text in cells.to_pylist()]
    else:
        objects = cells.to_pylist()
    return pd.Series([missing if cell is None else cell for cell in objects], dtype=object)


def _restored_durations(seconds: pd.Series, unit: str) -> pd.Series:
    """Undo `frames.as_frame`, which gives durations as seconds."""
    per_second = pd.Timedelta(1, "s") / pd.Timedelta(1, unit)
    ticks = (seconds * per_second).round().to_numpy()
    return pd.Series(ticks.astype(f"timedelta64[{unit}]"))


def _restored_categorical(
    cells: pa.ChunkedArray, codes: np.ndarray, description: Description
) -> pd.Series:
    """Put the categories of these rows, and the unused ones, in the order of their codes."""
    used_codes, first_rows = np.unique(codes, return_index=True)
    is_category = used_codes >= 0  # a missing value has the code -1
    categories = _restored(cells.take(first_rows[is_category]), description["categories"])
    categories.index = used_codes[is_category]
    unused = dict(description.get("unused", ()))
    if unused:
        categories = pd.concat([categories, pd.Series(unused, dtype=categories.dtype)]).sort_index()

    category_index = pd.Index(categories.array, categories.dtype)
    dtype = pd.CategoricalDtype(category_index, description["ordered"])
    new_codes = categories.index.get_indexer(codes)
    return pd.Series(pd.Categorical.from_codes(new_codes, dtype=dtype))
