"""The file formats that hold tables, and the reader of each.

To add a format, write a reader in `fedsift.data.readers` and give it a line in `FORMATS`. A reader
is a function ``(path: Path, options: ReadOptions) -> FileTable``; `readers.base` has both types,
and `readers.parquet_file.read_parquet_table` is a short example.
"""

from enum import Enum, auto
from typing import NamedTuple


class InFolder(Enum):
    """When a file is read, if the user names only the folder that it is in."""

    ALWAYS = auto()
    UNLESS_COPY = auto()  # not beside an ALWAYS file of the same name, which it is taken to repeat
    IF_NO_OTHER = auto()  # only if the folder has no ALWAYS file
    NEVER = auto()


class Format(NamedTuple):
    """How the files with one suffix are read.

    Attributes:
        reader: ``"module:function"`` under `fedsift.data.readers`. It is imported on first use,
            as some readers load PyTorch, and listing a folder should load none.
        in_folder: Whether a folder stands for such a file.
    """

    reader: str
    in_folder: InFolder = InFolder.ALWAYS


TEXT = Format("text_file:read_text_table")
PARQUET = Format("parquet_file:read_parquet_table")
_WORKBOOK = Format("workbook:read_workbook")
_STATS = Format("stats_file:read_stats", InFolder.UNLESS_COPY)

FORMATS = {
    ".csv": TEXT,
    ".tsv": TEXT,
    ".tab": TEXT,
    ".data": TEXT,
    ".jsonl": TEXT,
    ".ndjson": TEXT,
    ".parquet": PARQUET,
    ".xlsx": _WORKBOOK,
    ".xlsm": _WORKBOOK,
    ".xls": _WORKBOOK,
    ".ods": _WORKBOOK,
    ".dta": _STATS,
    ".sav": _STATS,
    ".zsav": _STATS,
    ".por": _STATS,
    ".sas7bdat": _STATS,
    ".xpt": _STATS,
    ".npy": Format("array_table:read_npy_table", InFolder.NEVER),
    ".npz": Format("array_table:read_npz_table", InFolder.IF_NO_OTHER),
}
"""The formats by their suffix, in lower case. A file with any other suffix is read as `TEXT`."""

WORKBOOKS = tuple(suffix for suffix, format in FORMATS.items() if format is _WORKBOOK)
