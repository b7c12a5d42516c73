"""Find the table in a grid of text: its header, and the rows around it that are not data."""

import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsift.core.arrays import Mask
from fedsift.core.errors import some
from fedsift.core.notes import add_note, add_notes
from fedsift.data.cells import as_names, folded, has_decimal_commas, tidy

Grid = NDArray[np.object_]
"""Rows × columns of strings."""

_SAMPLE_ROWS = 50
_MAX_UNIT_ROWS = 3  # between the header and the data
_NUMBER = r"[-+−($€£¥ ]*[.,]?\d[\d.,' ]*(?:[eE][-+]?\d+)?[$€£¥%) ]*"
_TOTAL = re.compile(r"((grand |sub-?)?totals?|summe|gesamt):?", re.I)
_MAYBE_TOTAL = re.compile(r"(sum|mean|average):?", re.I)  # these can be categories too


def find_table(grid: pd.DataFrame, known: Collection[str]) -> tuple[pd.DataFrame, bool]:
    """Separate the data from any titles, header, units and totals. Each skipped row is noted.

    Args:
        grid: All cells of a file or sheet as text, in columns that are numbered from 1.
        known: Names that the header is expected to have.

    Returns:
        The data rows, and whether there is a header. If there is, it names the columns.
    """
    grid = without_blank_rows(grid)
    if grid.empty:
        return grid, False
    top = grid.head(_SAMPLE_ROWS).to_numpy(object)
    top = tidy(pd.Series(top.ravel())).to_numpy(object).reshape(top.shape)
    start, has_header = _find_start(top, known)
    if start:
        add_note(f"{start} row(s) of title")

    skipped = Counter[str]()  # rows, by their kind
    if has_header:
        header = [" ".join(cell.split()) for cell in grid.iloc[start]]
        unit_rows = _count_unit_rows(top[start + 1 :])
        skipped["of units or questions under the header"] = unit_rows
        grid = grid.iloc[start + 1 + unit_rows :]
        repeats_header = _rows_equal_to(grid, header)
        skipped["that repeat the header"] = int(repeats_header.sum())
        grid = _drop_rows(grid, repeats_header)
    else:
        add_note("no header")
        grid = grid.iloc[start:]

    while len(grid) > 3:
        kind = _footer_kind(grid.tail(_SAMPLE_ROWS))
        if kind is None:
            break
        skipped[kind] += 1
        grid = grid.iloc[:-1]
    add_notes([f"{count:,} row(s) {kind}" for kind, count in skipped.items() if count])

    grid = grid.reset_index(drop=True)
    if has_header:
        grid = grid.set_axis(header, axis=1)
    return grid, has_header


def uses_decimal_commas(frame: pd.DataFrame, setting: str | None) -> bool:
    """Say whether a file's numbers have decimal commas.

    The ``setting`` ``data.decimal`` decides only where the cells leave that open.
    """
    step = 1 + frame.size // 20_000  # a sample of about that many cells
    rows = frame.iloc[::step]
    sample = pd.Series(rows.to_numpy(object).ravel(), dtype=str)
    inferred = has_decimal_commas(sample)
    if inferred:
        add_note("decimal commas")
    if inferred is not None:
        return inferred
    if setting:
        return setting == "comma"
    # A cell such as 1,234 could be read either way.
    ambiguous = sample.str.fullmatch(r"\s*[+-]?[1-9]\d{0,2},\d{3}\s*").to_numpy(bool)
    if ambiguous.any():
        columns = rows.columns[ambiguous.reshape(rows.shape).any(axis=0)]
        add_note(
            f"a comma before three digits in {some(map(repr, columns))}, read as thousands "
            "(data.decimal=comma reads a fraction)"
        )
    return False


def without_blank_rows(grid: pd.DataFrame) -> pd.DataFrame:
    """Drop the rows whose cells hold nothing but spaces."""
    return _drop_rows(grid, _rows_equal_to(grid, [""] * grid.shape[1]))


def _find_start(top: Grid, known: Collection[str]) -> tuple[int, bool]:
    """Return the position of the table's first row, and whether that row is a header."""
    filled_counts = (top != "").sum(1)
    # A title fills few of its cells, even when it is padded to the table's width.
    full_rows = np.flatnonzero(2 * filled_counts > filled_counts.max())
    known_names = {folded(name) for name in known if not name.strip().isdecimal()}
    for row in full_rows[:10]:
        names_in_row = known_names & set(map(folded, top[row]))
        if names_in_row:
            if _header_continues_below(top[row:], names_in_row):
                return int(row) + 1, True
            return int(row), True

    first_full_row = int(full_rows[0])
    if _looks_like_header(top[first_full_row:]):
        return first_full_row, True
    # An earlier row with a number in it is data, however few cells it fills.
    rows_with_numbers = np.flatnonzero(_classify_cells(top).is_number.any(1))
    return int(min([first_full_row, *rows_with_numbers[:1]])), False


def _header_continues_below(rows: Grid, header_names: set[str]) -> bool:
    """Say whether a header has a second row, which has all the names.

    A name that is merged over both rows stands in each. A class that is called as its column is
    may stand in the second row too, but it stands beside numbers, or comes again further down.
    """
    if len(rows) < 2 or "" not in rows[0] or not header_names <= set(map(folded, rows[1])):
        return False
    has_numbers = _classify_cells(rows[1:2]).is_number.any()
    comes_again = not header_names.isdisjoint(map(folded, rows[2:].ravel()))
    return not (has_numbers or comes_again)


class _CellKinds(NamedTuple):
    """Two rows × columns masks. A cell that is missing is in neither."""

    is_number: Mask
    is_text: Mask


def _classify_cells(rows: Grid) -> _CellKinds:
    """Mark the cells that look like numbers, and those that hold text."""
    cells = as_names(pd.Series(rows.ravel())).astype("string")
    is_number = cells.str.fullmatch(_NUMBER).to_numpy(bool)
    is_text = ~is_number & ~cells.isin(["", "-"]).to_numpy(bool)
    return _CellKinds(is_number.reshape(rows.shape), is_text.reshape(rows.shape))


class _FirstRow(NamedTuple):
    """How the first row of a grid compares with the rows below it.

    Attributes:
        numeric_columns: How many columns hold over 90% numbers below the first row.
        numbers: How many of those columns have a number in the first row.
        texts: How many of them have text there.
        recurs: Whether any cell of the first row comes again in its column.
    """

    numeric_columns: int
    numbers: int
    texts: int
    recurs: bool


def _compare_first_row(rows: Grid) -> _FirstRow:
    is_number, is_text = _classify_cells(rows)
    is_numeric_column = is_number[1:].sum(0) > 9 * is_text[1:].sum(0)
    equals_first = rows[1:] == rows[0]
    equals_first = equals_first[~equals_first.all(1)]  # a header may come again as a whole
    is_filled = is_text[0] | is_number[0]
    return _FirstRow(
        numeric_columns=int(is_numeric_column.sum()),
        numbers=int(is_number[0, is_numeric_column].sum()),
        texts=int(is_text[0, is_numeric_column].sum()),
        recurs=bool(equals_first[:, is_filled].any()),
    )


def _looks_like_header(rows: Grid) -> bool:
    """Say whether the first row is a header, by how it differs from the rows below."""
    # pandas calls unnamed columns 0, 1, 2 and so on, and a label's column may follow those.
    numbered_count = max(3, rows.shape[1] - 1)
    if rows[0, :numbered_count].tolist() == list(map(str, range(numbered_count))):
        return True
    first = _compare_first_row(rows)
    if not first.numeric_columns:
        return not (first.recurs or _classify_cells(rows[:1]).is_number.any())
    return first.texts > first.numbers or (first.texts > 0 and not first.recurs)


def _count_unit_rows(rows: Grid) -> int:
    """Count the leading rows that have text, and no number, above columns of numbers.

    Such rows hold units, or the questions of a survey. At least three rows are left.
    """
    count = 0
    while count < _MAX_UNIT_ROWS and len(rows) > 3 + count:
        first = _compare_first_row(rows[count:])
        if not first.texts or first.numbers or first.recurs:
            break
        count += 1
    return count


def _footer_kind(tail: pd.DataFrame) -> str | None:
    """Name the kind of the last row, for a note, or return None if that row is data."""
    cells = [cell.strip() for cell in tail.iloc[-1]]
    column = next(column for column, cell in enumerate(cells) if cell)
    first_text = cells[column]
    occurs_above = (tail.iloc[:-1, column].str.strip() == first_text).any()
    if occurs_above:
        return None
    if _TOTAL.fullmatch(first_text) or ("" in cells and _MAYBE_TOTAL.fullmatch(first_text)):
        return "of totals"
    fills_only_first_cell = len(cells) > 2 and not any(cells[1:])
    if fills_only_first_cell and " " in cells[0]:
        return "of notes at the end"
    return None


def _rows_equal_to(grid: pd.DataFrame, cells: list[str]) -> Mask:
    """Mark the rows that hold just these cells, apart from spaces around them."""
    # Each column is compared only in the rows that have matched so far, which are soon few.
    candidates = np.arange(len(grid))
    for column, cell in enumerate(cells):
        if not len(candidates):
            break
        if len(candidates) == len(grid):
            texts = grid.iloc[:, column]  # without a copy
        else:
            texts = grid.iloc[candidates, column]
        candidates = candidates[(texts.str.strip() == cell).to_numpy(bool)]
    is_equal = np.zeros(len(grid), bool)
    is_equal[candidates] = True
    return is_equal


def _drop_rows(grid: pd.DataFrame, unwanted: Mask) -> pd.DataFrame:
    """Drop the marked rows. If there are none, the grid is not copied."""
    return grid[~unwanted] if unwanted.any() else grid
