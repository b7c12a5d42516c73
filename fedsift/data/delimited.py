"""Split CSV and its kin into cells of text, and account for every line."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedsift.core.errors import InputError
from fedsift.data.paths import check_width

SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}
_SAMPLE_ROWS = 50
_SAMPLE_BYTES, _SNIFFED = 2**22, 2**15
_BATCH_ROWS = 10_000

csv.field_size_limit(2**31 - 1)  # a cell may hold a whole document


@dataclass(frozen=True)
class _Layout:
    separator: str
    width: int
    start: int = 0  # the line at which the table starts, from 0
    trailing: bool = False  # whether its lines end in a separator
    quotes: bool = True  # if not, quotation marks are plain text


def read_cells(path: Path, text: bytes, inferred: list[str], single: bool = False) -> pd.DataFrame:
    """Split UTF-8 text, which may be known to be a ``single`` column. Any header stays a row."""
    lines = io.StringIO(text[:_SAMPLE_BYTES].decode(errors="ignore"), newline="").readlines()
    if not (layout := _Layout(",", 1) if single else _layout(lines)):
        raise InputError(f"{path}: found no table of two or more columns.")
    check_width(layout.width, path)
    if layout.separator != ",":
        inferred.append(f"{SEPARATORS[layout.separator]} between cells")
    if titles := sum(bool(line.strip()) for line in lines[: layout.start]):
        inferred.append(f"{titles} line(s) of title")
    padded = any(f'{layout.separator} "' in line for line in lines[:1000])
    table = None
    if layout.separator != " " and not padded:
        skipped = len("".join(lines[: layout.start]).encode())
        table = _split_even(pa.py_buffer(text)[skipped:], layout)
    if b'"' in text and (table is None or _has_line_breaks(table)):
        layout = _with_checked_quotes(path, text, layout, inferred)
    if table is None or not layout.quotes:
        table = _split_untidy(path, text, layout, inferred)
    return table.to_pandas(types_mapper=lambda _: pd.StringDtype("pyarrow"))


def count_lines(text: bytes) -> int:
    """Return how many lines hold more than spaces and separators."""
    return len(re.findall(rb"([^\s,;|])[^\r\n]*", text))


def _lines(text: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(text), "utf-8", newline="")


def _rows(lines: Iterable[str], layout: _Layout) -> Iterator[tuple[int, int, list[str]]]:
    """Yield each row that is not blank, after the number of its first line and of its lines."""
    if layout.separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    quoting: Any = csv.QUOTE_MINIMAL if layout.quotes else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=layout.separator, skipinitialspace=True, quoting=quoting)
    line = 0
    for row in reader:
        if any(map(str.strip, row)):
            yield line, reader.line_num - line, row
        line = reader.line_num


def _layout(lines: list[str]) -> _Layout | None:
    """The table is as wide as most of its first rows."""
    import clevercsv  # slow to import

    sample = "\n".join(line.strip("\r\n ") for line in lines[:_SAMPLE_ROWS])[:_SNIFFED]
    dialect = clevercsv.Sniffer().sniff(sample, [*SEPARATORS]) if sample.strip() else None
    layout = _Layout((dialect and dialect.delimiter) or ",", 0)
    rows = [(line, row) for line, _, row in islice(_rows(lines, layout), _SAMPLE_ROWS)]
    if not (widths := Counter(len(row) for _, row in rows if len(row) > 1)):
        return None
    width = max(widths, key=lambda width: (widths[width], width))
    trailing = not any(row[-1].strip() for _, row in rows if len(row) == width)
    return _Layout(layout.separator, width, _start(rows, width), trailing)


def _start(rows: list[tuple[int, list[str]]], width: int) -> int:
    """Return the line of the first row of this width, or that of a header just above it.

    A header may lack or add a last separator, or lack a name for the row names, as R's does.
    """
    first = next(place for place, (_, row) in enumerate(rows) if len(row) == width)
    line, above = rows[max(first - 1, 0)]
    named = sum(bool(cell.strip()) for cell in above)
    has_digits = any(cell.strip()[:1].isdecimal() for cell in rows[first][1])
    return line if has_digits and max(2, width - 1) <= named <= width else rows[first][0]


def _has_line_breaks(table: pa.Table) -> bool:
    return any(pc.any(pc.match_substring_regex(c, "[\r\n]")).as_py() for c in table.columns)


def _with_checked_quotes(path: Path, text: bytes, layout: _Layout, inferred: list[str]) -> _Layout:
    """A quotation mark that opens a cell by accident swallows all lines up to the next one."""
    spans = {line: count for line, count, _ in _rows(_lines(text), layout) if count > 1}
    if not spans:
        return layout
    lines, plain = list(_lines(text)), replace(layout, quotes=False)
    broken = [n for n, count in spans.items() if not _closes(lines[n : n + count], layout)]
    longest = max(spans, key=spans.__getitem__)
    even = all(len(row) == layout.width for _, _, row in _rows(lines[layout.start :], plain))
    if even and (broken or spans[longest] > 2):
        inferred.append(
            f"a quotation mark in line {[*broken, longest][0] + 1:,} that is plain text"
        )
        return plain
    if broken:
        raise InputError(
            f"{path}, line {broken[0] + 1:,}: a quotation mark opens a cell that swallows "
            f"{spans[broken[0]] - 1:,} more line(s). Remove it, or put the whole cell in quotes."
        )
    inferred.append(
        f"{len(spans):,} row(s) of several lines, the longest of {spans[longest]:,} from line "
        f"{longest + 1:,}"
    )
    return layout


def _closes(lines: list[str], layout: _Layout) -> bool:
    """Say whether each quoted cell of a row ends where its quotes do."""
    try:
        list(csv.reader(lines, delimiter=layout.separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return False
    return True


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
    width, comments = layout.width, 0
    footer: list[tuple[int, list[str]]] = []
    for line, _, row in _rows(_lines(text), layout):
        while len(row) > width and not row[-1].strip():
            row.pop()
        if line < layout.start or (len(row) != width and row[0].startswith("#")):
            comments += line >= layout.start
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
    skipped = {"of comment": comments, "of notes at the end": len(footer)}
    inferred += [f"{count:,} line(s) {kind}" for kind, count in skipped.items() if count]
