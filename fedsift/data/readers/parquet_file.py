"""Read a Parquet file."""

from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from fedsift.core.errors import InputError, first_line
from fedsift.data.paths import MAX_CELLS, check_cells
from fedsift.data.readers.base import FileTable, ReadOptions

_UNCONVERTIBLE = (pa.ArrowException, ValueError, OverflowError)


def read_parquet_table(path: Path, options: ReadOptions) -> FileTable:
    """Read a Parquet file, whose columns have their names and types."""
    return FileTable(read_parquet(path))


def is_parquet(path: Path) -> bool:
    """Say whether a file is Parquet, by its first bytes or its suffix."""
    with path.open("rb") as file:
        return file.read(4) == b"PAR1" or path.suffix.lower() == ".parquet"


def read_parquet(path: Path) -> pd.DataFrame:
    """Read a file's columns with their types. An unnamed index that pandas stored is left out."""
    try:
        file = pa.parquet.ParquetFile(path)
        _check_size(file.metadata, path)
        table = file.read()
    except pa.ArrowException as error:
        raise InputError(f"{path}: not readable as Parquet ({error}).") from None
    table = _unwrap_images(table)
    stored_index = [name for name in table.column_names if name.startswith("__index_level_")]
    table = table.drop_columns(stored_index)

    columns = {}  # by position, as names may repeat
    for position, name in enumerate(table.column_names):
        try:
            columns[position] = _to_series(table.column(position))
        except _UNCONVERTIBLE as error:
            raise InputError(
                f"{path}: the column {name!r} is not readable ({first_line(error)}). "
                "Store it as text, or leave it out."
            ) from None
    return pd.DataFrame(columns, copy=False).set_axis(table.column_names, axis=1)


def _check_size(metadata: pa.parquet.FileMetaData, path: Path) -> None:
    """Refuse a file with too many cells, or too many values, which include the items of lists."""
    check_cells(metadata.num_rows, metadata.num_columns, path)
    value_count = 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for position in range(metadata.num_columns):
            value_count += group.column(position).num_values
    if value_count > MAX_CELLS:
        raise InputError(f"{path} has {value_count:,} values; the limit is {MAX_CELLS:,}.")


def _unwrap_images(table: pa.Table) -> pa.Table:
    """Replace each struct that has a field ``bytes`` by that field.

    Hugging Face stores images in such structs.
    """
    for position, field in enumerate(table.schema):
        if pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0:
            images = table.select([position]).flatten()[f"{field.name}.bytes"]
            table = table.set_column(position, field.name, images)
    return table


def _to_series(column: pa.ChunkedArray) -> pd.Series:
    """Convert a column without changing a value.

    Dates and times that Python cannot hold, such as the year 10000 or a nanosecond, become text.
    """
    if pa.types.is_integer(column.type):
        # A missing cell must not turn the others into floats, which hold only 53 bits.
        nullable = pd.UInt64Dtype() if column.type == pa.uint64() else pd.Int64Dtype()
        return column.to_pandas(types_mapper=lambda _: nullable)
    if not pa.types.is_temporal(column.type):
        return column.to_pandas()
    try:
        if pa.types.is_timestamp(column.type) and column.type.tz:
            pc.min_max(column).as_py()  # pandas would take any year here, and fail later
        return column.to_pandas()
    except _UNCONVERTIBLE:
        return column.cast(pa.string()).to_pandas()
