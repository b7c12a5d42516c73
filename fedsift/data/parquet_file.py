"""Read a Parquet file."""

from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from fedsift.core.errors import InputError
from fedsift.data.paths import MAX_CELLS, check_cells


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1" or path.suffix.lower() == ".parquet"


def read_parquet(path: Path) -> pd.DataFrame:
    """A struct with a field ``bytes``, which is how Hugging Face stores an image, becomes that."""
    try:
        file = pa.parquet.ParquetFile(path)
        check_cells((about := file.metadata).num_rows, about.num_columns, path)
        groups = map(about.row_group, range(about.num_row_groups))
        values = sum(g.column(n).num_values for g in groups for n in range(about.num_columns))
        if values > MAX_CELLS:  # which counts those in lists too
            raise InputError(f"{path} has {values:,} values; the limit is {MAX_CELLS:,}.")
        table = file.read()
    except pa.ArrowException as error:
        raise InputError(f"{path}: not readable as Parquet ({error}).") from None
    for index, field in enumerate(table.schema):
        if pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0:
            encoded = table.select([index]).flatten()[f"{field.name}.bytes"]
            table = table.set_column(index, field.name, encoded)
    stored_index = [name for name in table.column_names if name.startswith("__index_level_")]
    # Whole numbers must not pass through floats for the sake of a missing one.
    whole = {pa.int64(): pd.Int64Dtype()}
    return table.drop_columns(stored_index).to_pandas(ignore_metadata=True, types_mapper=whole.get)
