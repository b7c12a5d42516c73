"""Split CSV and its kin into cells of text, and account for every line."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedsift.core.errors import InputError
from fedsift.core.notes import add_note, add_notes
from fedsift.data.cells import folded
from fedsift.data.paths import check_width

SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}
_PLAIN_SEPARATORS = ",;\t|"  # in the order in which they are tried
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
    short_width: int | None = None  # of the rows, if they stop before the header's last columns


def read_cells(
    path: Path, text: bytes, known: Collection[str] = (), single: bool = False
) -> pd.DataFrame:
    """Split a file into a grid of text. Any header stays a row.

    A note is added for each way in which the file differs from plain CSV.

    Args:
        path: The file, for messages.
        text: Its content, in UTF-8.
        known: Names that a header is expected to have.
        single: Whether the file is known to have just one column.

    Returns:
        The cells, in columns that are named by their numbers, from 1.
    """
    lines = io.StringIO(text[:_SAMPLE_BYTES].decode(errors="ignore"), newline="").readlines()
    layout = _Layout(",", 1) if single else _layout(lines, known)
    if layout is None:
        raise InputError(f"{path}: found no table of two or more columns.")
    check_width(layout.width, path)
    if layout.separator != ",":
        add_note(f"{SEPARATORS[layout.separator]} between cells")
    if titles := sum(bool(line.strip()) for line in lines[: layout.start]):
        add_note(f"{titles} line(s) of title")
    table = None
    if layout.separator != " " and not _has_padded_quotes(lines[:1000], layout.separator):
        skipped = len("".join(lines[: layout.start]).encode())
        table = _split_even(pa.py_buffer(text)[skipped:], layout)
    if b'"' in text and (table is None or _has_line_breaks(table)):
        layout = _with_checked_quotes(path, text, layout)
    if table is None or not layout.quotes:
        table = _split_untidy(path, text, layout)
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


def _first_rows(lines: list[str], separator: str) -> list[tuple[int, list[str]]]:
    """Return the first rows that are not blank, each after the number of its first line."""
    rows = islice(_rows(lines, _Layout(separator, 0)), _SAMPLE_ROWS)
    return [(line, row) for line, _, row in rows]


def _is_header(row: list[str], known: Collection[str]) -> bool:
    """Say whether a row has several cells, of which one is a ``known`` name."""
    names = {folded(name) for name in known if not name.strip().isdecimal()}
    return len(row) > 1 and not names.isdisjoint(map(folded, row))


def _separator(lines: list[str], known: Collection[str]) -> str:
    """Return what stands between the cells. It is guessed only if no plain reading fits.

    A plain reading fits if its first row has a ``known`` name, or else if it alone gives rows of
    one width.
    """
    even = []
    for separator in _PLAIN_SEPARATORS:
        rows = [row for _, row in _first_rows(lines, separator)]
        if rows and _is_header(rows[0], known):
            return separator
        widths = {len(row) for row in rows}
        if len(widths) == 1 and widths != {1}:
            even.append(separator)
    if len(even) == 1:
        return even[0]

    import clevercsv  # slow to import

    sample = "\n".join(line.strip("\r\n ") for line in lines[:_SAMPLE_ROWS])[:_SNIFFED]
    dialect = clevercsv.Sniffer().sniff(sample, even or [*SEPARATORS]) if sample.strip() else None
    return (dialect and dialect.delimiter) or ","


def _layout(lines: list[str], known: Collection[str]) -> _Layout | None:
    """The table is as wide as most of its first rows, or as a header that names more columns."""
    separator = _separator(lines, known)
    rows = _first_rows(lines, separator)
    widths = Counter(len(row) for _, row in rows if len(row) > 1)
    if not widths:
        return None
    width = max(widths, key=lambda width: (widths[width], width))
    for line, row in rows:
        if len(row) == width:
            break
        if any(map(str.strip, row[width:])) and _is_header(row, known):
            return _Layout(separator, len(row), line, short_width=width)
    trailing = not any(row[-1].strip() for _, row in rows if len(row) == width)
    return _Layout(separator, width, _start(rows, width), trailing)


def _start(rows: list[tuple[int, list[str]]], width: int) -> int:
    """Return the line of the first row of this width, or that of a header just above it.

    A header may lack or add a last separator, or lack a name for the row names, as R's does.
    """
    first = next(place for place, (_, row) in enumerate(rows) if len(row) == width)
    line, above = rows[max(first - 1, 0)]
    named = sum(bool(cell.strip()) for cell in above)
    has_digits = any(cell.strip()[:1].isdecimal() for cell in rows[first][1])
    return line if has_digits and max(2, width - 1) <= named <= width else rows[first][0]


def _has_padded_quotes(lines: list[str], separator: str) -> bool:
    """Say whether spaces stand before a quoted cell, as in ``1, "a"``."""
    if not any(' "' in line for line in lines):
        return False

    def cells(skip_spaces: bool) -> list[str]:
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=skip_spaces)
        return [cell.strip() for row in rows for cell in row]

    return cells(skip_spaces=True) != cells(skip_spaces=False)


def _has_line_breaks(table: pa.Table) -> bool:
    return any(pc.any(pc.match_substring_regex(c, "[\r\n]")).as_py() for c in table.columns)


def _with_checked_quotes(path: Path, text: bytes, layout: _Layout) -> _Layout:
    """A quotation mark that opens a cell by accident swallows all lines up to the next one."""
    spans = {line: count for line, count, _ in _rows(_lines(text), layout) if count > 1}
    if not spans:
        return layout
    lines, plain = list(_lines(text)), replace(layout, quotes=False)
    broken = [n for n, count in spans.items() if not _closes(lines[n : n + count], layout)]
    longest = max(spans, key=spans.__getitem__)
    even = all(len(row) == layout.width for _, _, row in _rows(lines[layout.start :], plain))
    # Tab-separated files often have no quoting, so two stray marks may pair up by chance.
    paired_by_chance = layout.separator == "\t" and spans[longest] > 2
    if even and (broken or paired_by_chance):
        add_note(f"a quotation mark in line {[*broken, longest][0] + 1:,} that is plain text")
        return plain
    if broken:
        raise InputError(
            f"{path}, line {broken[0] + 1:,}: a quotation mark opens a cell that swallows "
            f"{spans[broken[0]] - 1:,} more line(s). Remove it, or put the whole cell in quotes."
        )
    add_note(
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


def _split_untidy(path: Path, text: bytes, layout: _Layout) -> pa.Table:
    rows = _evened(path, text, layout)
    batches = []
    while batch := list(islice(rows, _BATCH_ROWS)):
        arrays = [pa.array(cells, pa.large_string()) for cells in zip(*batch, strict=True)]
        batches.append(pa.record_batch(arrays, _columns(layout)))
    schema = pa.schema(dict.fromkeys(_columns(layout), pa.large_string()))
    return pa.Table.from_batches(batches, schema)


def _evened(path: Path, text: bytes, layout: _Layout) -> Iterator[list[str]]:
    """Yield rows of the table's width. Refuse a row whose cells could belong to other columns."""
    width = layout.width
    comments = short_rows = 0
    footer: list[tuple[int, list[str]]] = []
    for line, _, row in _rows(_lines(text), layout):
        while len(row) > width and not row[-1].strip():
            row.pop()
        if len(row) == layout.short_width:
            row += [""] * (width - len(row))
            short_rows += line > layout.start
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
    counts = {
        "line(s) of comment": comments,
        "line(s) of notes at the end": len(footer),
        "row(s) that stop before the header's last columns, which are read as empty": short_rows,
    }
    add_notes([f"{count:,} {kind}" for kind, count in counts.items() if count])
