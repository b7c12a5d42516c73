"""Split CSV and its kin into cells of text, whatever the separator."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from fedsift.core.errors import InputError

SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}
_SAMPLE_ROWS = 50
_SAMPLE_BYTES = 2**22
_BATCH_ROWS = 10_000


@dataclass(frozen=True)
class _Layout:
    separator: str
    width: int
    start: int  # the line at which the table starts, from 0
    agreeing: int  # how many lines of the sample have that width
    trailing: bool  # whether they all end in a separator


def read_cells(path: Path, text: bytes, inferred: list[str], single: bool = False) -> pd.DataFrame:
    """Split UTF-8 text, which may be known to be a ``single`` column. Any header stays a row."""
    lines = io.StringIO(text[:_SAMPLE_BYTES].decode(errors="ignore"), newline="").readlines()
    try:
        layout = _Layout(",", 1, 0, 0, False) if single else _layout(lines)
        if layout is None:
            raise InputError(f"{path}: found no table of two or more columns.")
        if layout.separator != "," and layout.width > 1:
            inferred.append(f"{SEPARATORS[layout.separator]} between cells")
        if titles := sum(bool(line.strip()) for line in lines[: layout.start]):
            inferred.append(f"{titles} line(s) of title")
        padded = any(f'{layout.separator} "' in line for line in lines[:1000])
        table = None
        if layout.separator != " " and not padded:
            skipped = len("".join(lines[: layout.start]).encode())
            table = _split_even(pa.py_buffer(text)[skipped:], layout)
        if table is None:
            table = _split_untidy(path, text, layout, inferred)
    except csv.Error as error:
        raise InputError(f"{path}: not readable as a table ({error}). Is a quote open?") from None
    return table.to_pandas(types_mapper=lambda _: pd.StringDtype("pyarrow"))


def _rows(lines: Iterator[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not blank, after the number of its first line."""
    if separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 0
    for row in reader:
        if any(map(str.strip, row)):
            yield line, row
        line = reader.line_num


def _layout(lines: list[str]) -> _Layout | None:
    layouts = {}
    for separator in SEPARATORS:
        try:
            rows = list(islice(_rows(iter(lines), separator), _SAMPLE_ROWS))
        except csv.Error:  # quotes pair up differently under a wrong separator
            if separator == ",":
                raise
            continue
        if widths := Counter(len(row) for _, row in rows if len(row) > 1):
            width, agreeing = max(widths.items(), key=lambda item: item[::-1])
            trailing = not any(row[-1].strip() for _, row in rows if len(row) == width)
            stray = sum(cell.endswith((",", ";", "|")) for _, row in rows for cell in row)
            if separator not in " \t" or 2 * stray < len(rows):
                layouts[separator] = _Layout(
                    separator, width, _start(rows, width), agreeing, trailing
                )
    spaces = layouts.pop(" ", None)
    # Decimal commas and the bars in candidate sets can split rows evenly too.
    best = max(
        layouts.values(),
        key=lambda it: (it.agreeing, it.separator in ";\t", it.width, it.separator != ","),
        default=None,
    )
    if not (spaces and best):
        return spaces or best
    return spaces if spaces.agreeing > best.agreeing and spaces.width >= best.width else best


def _start(rows: list[tuple[int, list[str]]], width: int) -> int:
    """Return the line of the first row of this width, or that of a header just above it.

    A header may lack or add a last separator, or lack a name for the row names, as R's does.
    """
    first = next(place for place, (_, row) in enumerate(rows) if len(row) == width)
    line, above = rows[max(first - 1, 0)]
    named = sum(bool(cell.strip()) for cell in above)
    has_digits = any(cell.strip()[:1].isdecimal() for cell in rows[first][1])
    return line if has_digits and max(2, width - 1) <= named <= width else rows[first][0]


def _columns(layout: _Layout) -> list[str]:
    return [str(number + 1) for number in range(layout.width)]


def _split_even(text: pa.Buffer, layout: _Layout) -> pa.Table | None:
    """Split quickly, unless some row has another width."""
    columns = _columns(layout)
    try:
        return pa.csv.read_csv(
            pa.BufferReader(text),
            pa.csv.ReadOptions(column_names=columns, use_threads=False, block_size=2**24),
            pa.csv.ParseOptions(delimiter=layout.separator, newlines_in_values=True),
            pa.csv.ConvertOptions(column_types=dict.fromkeys(columns, pa.large_string())),
        )
    except pa.ArrowInvalid:
        return None


def _split_untidy(path: Path, text: bytes, layout: _Layout, inferred: list[str]) -> pa.Table:
    rows = _evened(path, text, layout, inferred)
    batches = []
    while batch := list(islice(rows, _BATCH_ROWS)):
        arrays = [pa.array(cells, pa.large_string()) for cells in zip(*batch, strict=True)]
        batches.append(pa.record_batch(arrays, _columns(layout)))
    schema = pa.schema(dict.fromkeys(_columns(layout), pa.large_string()))
    return pa.Table.from_batches(batches, schema)


def _evened(path: Path, text: bytes, layout: _Layout, inferred: list[str]) -> Iterator[list[str]]:
    """Yield rows of the table's width. Refuse a row whose cells could belong to other columns."""
    width = layout.width
    footer: list[tuple[int, list[str]]] = []
    lines = io.TextIOWrapper(io.BytesIO(text), "utf-8", newline="")
    for line, row in _rows(lines, layout.separator):
        while len(row) > width and not row[-1].strip():
            row.pop()
        if line < layout.start or (len(row) != width and row[0].startswith("#")):
            continue
        if line == layout.start and len(row) == width - 1:
            row = [*row, ""] if layout.trailing else ["", *row]
        if len(row) == 1 < width and "\n" not in row[0]:
            footer.append((line, row))
        elif len(row) != width or footer:
            line, row = footer[0] if footer else (line, row)
            raise InputError(
                f"{path}, line {line + 1}: {len(row)} cells, where the table has {width}: "
                f"{layout.separator.join(row)[:60]!r}"
            )
        else:
            yield row
    if footer:
        inferred.append(f"{len(footer)} line(s) of notes at the end")
