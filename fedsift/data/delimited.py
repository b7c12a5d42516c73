"""Read a CSV file, whatever its encoding and separator, with every cell as text."""

import codecs
import csv
import io
from collections import Counter
from itertools import islice
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from fedsift.data.cells import numbers
from fedsift.errors import InputError

SEPARATORS = ",;\t|"
_SAMPLE_ROWS = 50


def read_delimited(path: Path, label: str) -> pd.DataFrame:
    """Read the table. ``label`` is the user's name or number for a column; it finds the header."""
    cells = read_cells(path, read_text(path))
    if len(cells) and (not label.isdecimal() or _has_header(cells.head(_SAMPLE_ROWS))):
        cells, header = cells.iloc[1:], [name.strip() for name in cells.iloc[0]]
        cells.columns = header
    return cells.reset_index(drop=True)


def read_cells(path: Path, text: str) -> pd.DataFrame:
    """Split a file's text into cells. Any header stays the first row."""
    try:
        separator, width, start = _layout(text)
    except csv.Error as error:
        raise InputError(f"{path}: not readable as a table ({error}). Is a quote open?") from None
    if width < 2:
        raise InputError(f"{path}: found no table of two or more columns.")
    cells = _split(path, text, separator, width, start)
    return cells[cells.apply(lambda column: column.str.strip() != "").any(axis=1)]


def read_text(path: Path) -> str:
    raw = path.read_bytes()
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    else:
        encodings = ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
    raise InputError(f"{path}: neither text nor Parquet. Save it as CSV in UTF-8.")


def _layout(text: str) -> tuple[str, int, int]:
    """Return the separator, the number of columns and the line at which the table starts."""
    layouts = []
    for separator in SEPARATORS:
        reader = csv.reader(io.StringIO(text[: 2**22]), delimiter=separator)
        rows, line = [], 0
        for row in islice(reader, _SAMPLE_ROWS):
            if filled := sum(bool(cell.strip()) for cell in row):
                rows.append((line, len(row), filled))
            line = reader.line_num
        if widths := Counter(width for _, width, _ in rows if width > 1):
            width, agreeing = max(widths.items(), key=lambda item: item[::-1])
            # A title fills few of its cells, even when it is padded to the table's width.
            most = max(filled for _, _, filled in rows)
            start = next(line for line, _, filled in rows if 2 * filled > most)
            # Decimal commas and the bars in candidate sets can split rows evenly too.
            rank = agreeing, separator in ";\t", width, separator != ","
            layouts.append((rank, (separator, width, start)))
    return max(layouts)[1] if layouts else (",", 0, 0)


def _split(path: Path, text: str, separator: str, width: int, start: int) -> pd.DataFrame:
    ragged = []

    def judge(row: pa.csv.InvalidRow) -> str:
        if not row.text.strip(f' \t"{separator}'):
            return "skip"
        ragged.append(row)
        return "error"

    columns = [str(number + 1) for number in range(width)]
    try:
        table = pa.csv.read_csv(
            pa.BufferReader(text.split("\n", start)[-1].encode() + b"\n"),
            pa.csv.ReadOptions(column_names=columns, use_threads=False, block_size=2**24),
            pa.csv.ParseOptions(
                delimiter=separator, newlines_in_values=True, invalid_row_handler=judge
            ),
            pa.csv.ConvertOptions(column_types=dict.fromkeys(columns, pa.string())),
        )
    except pa.ArrowInvalid as error:
        if not ragged:
            raise InputError(f"{path}: not readable as a table ({error}).") from None
        row = ragged[0]
        line = text.count("\n", 0, f"\n{text}\n".find(f"\n{row.text.rstrip(chr(10))}\n")) + 1
        raise InputError(
            f"{path}, line {line}: {row.actual_columns} cells, where the table has {width}: "
            f"{row.text[:60]!r}"
        ) from None
    return table.to_pandas()


def _has_header(sample: pd.DataFrame) -> bool:
    """A first row is data if it holds numbers in all the columns that hold numbers below it."""
    if sample.iloc[0, :3].tolist() == ["0", "1", "2"]:  # how pandas names unnamed columns
        return True
    text = [numbers(sample[column])[1] for column in sample]
    numeric = [column for column in text if not column[1:].any()]
    return not numeric or any(column[0] for column in numeric)
