"""The file formats that hold tables, and the reader of each.

To add a format, such as Feather:

1. Write a function that reads one file, in ``fedsift/data/readers/feather_file.py``::

       def read_feather_table(path: Path, options: ReadOptions) -> FileTable:
           try:
               frame = pd.read_feather(path)
           except pa.ArrowException as error:
               raise InputError(f"{path}: not readable as Feather ({error}).") from None
           return FileTable(frame)

   `readers.base` defines both types and lists a reader's duties. `readers.stats_file` is a short
   reader that shows them all.
2. Add a line to `FORMATS`: ``".feather": Format("feather_file:read_feather_table")``.

Training, prediction, folders and globs then all take such files. Only a file's last suffix counts,
so a compressed file such as rows.csv.gz always goes to the `TEXT` reader, which unpacks it.
"""

from enum import Enum, auto
from typing import NamedTuple


class InFolder(Enum):
    """Whether a file is read when the user names its folder, and not the file itself."""

    ALWAYS = auto()
    UNLESS_COPY = auto()  # skipped beside an ALWAYS file of the same stem, as a copy of that file
    IF_NO_OTHER = auto()  # only if the folder has no ALWAYS file
    NEVER = auto()


class Format(NamedTuple):
    """How the files with one suffix are read.

    Attributes:
        reader: ``"module:function"`` under `fedsift.data.readers`. It is imported on first use,
            as some readers load PyTorch, and listing a folder should load none.
        in_folder: Whether such a file is read when the user names only its folder.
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
"""The suffixes of Excel and OpenDocument workbooks."""
