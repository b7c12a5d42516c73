"""Read a Parquet file."""

from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from fedsift.core.errors import InputError
from fedsift.data.site_data import MAX_FEATURE_BYTES

MAX_CELLS = MAX_FEATURE_BYTES // 8


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1" or path.suffix.lower() == ".parquet"


def read_parquet(path: Path) -> pd.DataFrame:
    """A struct with a field ``bytes``, which is how Hugging Face stores an image, becomes that."""
    try:
        file = pa.parquet.ParquetFile(path)
        if (cells := file.metadata.num_rows * file.metadata.num_columns) > MAX_CELLS:
            raise InputError(f"{path} has {cells:,} cells; the limit is {MAX_CELLS:,}.")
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
