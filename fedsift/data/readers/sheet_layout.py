"""Find the table in a grid of text: its header, and the rows around it that are not data."""

import re
from collections import Counter
from collections.abc import Collection

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsift.core.errors import some
from fedsift.core.notes import add_note, add_notes
from fedsift.data.cells import Mask, as_names, folded, has_decimal_commas, tidy

Grid = NDArray[np.object_]

_SAMPLE_ROWS = 50
_MOST_UNITS = 3  # rows between the header and the data
_NUMBER = r"[-+−($€£¥ ]*[.,]?\d[\d.,' ]*(?:[eE][-+]?\d+)?[$€£¥%) ]*"
_TOTAL = re.compile(r"((grand |sub-?)?totals?|summe|gesamt):?", re.I)
_MAYBE_TOTAL = re.compile(r"(sum|mean|average):?", re.I)  # these can be categories too


def find_table(grid: pd.DataFrame, known: Collection[str]) -> tuple[pd.DataFrame, bool]:
    """Return the data rows under their column names, and whether a header gave those.

    ``known`` are names that the header is expected to have. Without a header, the columns are
    named by their numbers, from 1.
    """
    if (grid := without_blank_rows(grid)).empty:
        return grid, False
    top = grid.head(_SAMPLE_ROWS).to_numpy(object)
    top = tidy(pd.Series(top.ravel())).to_numpy(object).reshape(top.shape)
    start, has_header = _first_row(top, known)
    if start:
        add_note(f"{start} row(s) of title")
    header = [" ".join(cell.split()) for cell in grid.iloc[start]]
    grid, top = grid.iloc[start + has_header :], top[start + has_header :]
    if not has_header:
        add_note("no header")
    units = 0
    while has_header and units < _MOST_UNITS and len(top) > 3 + units and _is_units(top[units:]):
        units += 1
    grid, skipped = grid.iloc[units:], Counter({"of units or questions under the header": units})
    if has_header and (repeated := _equal_rows(grid, header)).any():
        skipped["that repeat the header"] = int(repeated.sum())
        grid = _without(grid, repeated)
    while len(grid) > 3 and (kind := _footer(grid.tail(_SAMPLE_ROWS))):
        skipped[kind] += 1
        grid = grid.iloc[:-1]
    add_notes([f"{count:,} row(s) {kind}" for kind, count in skipped.items() if count])
    grid = grid.reset_index(drop=True)
    return (grid.set_axis(header, axis=1) if has_header else grid), has_header


def uses_decimal_commas(frame: pd.DataFrame, setting: str | None) -> bool:
    """Say whether a file's numbers have decimal commas.

    The ``setting`` ``data.decimal`` decides only where the cells leave that open.
    """
    rows = frame.iloc[:: 1 + frame.size // 20_000]
    sample = pd.Series(rows.to_numpy(object).ravel(), dtype=str)
    by_cells = has_decimal_commas(sample)
    if by_cells:
        add_note("decimal commas")
    if by_cells is not None:
        return by_cells
    if setting:
        return setting == "comma"
    ambiguous = sample.str.fullmatch(r"\s*[+-]?[1-9]\d{0,2},\d{3}\s*").to_numpy(bool)
    if ambiguous.any():
        columns = rows.columns[ambiguous.reshape(rows.shape).any(axis=0)]
        add_note(
            f"a comma before three digits in {some(map(repr, columns))}, read as thousands "
            "(data.decimal=comma reads a fraction)"
        )
    return False


def without_blank_rows(grid: pd.DataFrame) -> pd.DataFrame:
    return _without(grid, _equal_rows(grid, [""] * grid.shape[1]))


def _first_row(top: Grid, known: Collection[str]) -> tuple[int, bool]:
    """Return the place of the table's first row, and whether it is a header."""
    filled = (top != "").sum(1)
    # A title fills few of its cells, even when it is padded to the table's width.
    full = np.flatnonzero(2 * filled > filled.max())
    wanted = {folded(name) for name in known if not name.strip().isdecimal()}
    for place in full[:10]:
        if found := wanted & set(map(folded, top[place])):
            return int(place) + _continues_below(top[place:], found), True
    if _is_header(top[full[0] :]):
        return int(full[0]), True
    sparse_rows = np.flatnonzero(_kinds(top)[0].any(1))  # with a number, they are data
    return int(min([full[0], *sparse_rows[:1]])), False


def _continues_below(rows: Grid, found: set[str]) -> bool:
    """Say whether a header has a second row, which has all the names.

    A name that is merged over both rows stands in each. So may a class that is called as its
    column is, but that stands beside numbers, or comes again further down.
    """
    if len(rows) < 2 or "" not in rows[0] or not found <= set(map(folded, rows[1])):
        return False
    has_numbers = _kinds(rows[1:2])[0].any()
    comes_again = not found.isdisjoint(map(folded, rows[2:].ravel()))
    return not (has_numbers or comes_again)


def _kinds(rows: Grid) -> tuple[Mask, Mask]:
    """Mark the cells that look like numbers, and those that hold text."""
    cells = as_names(pd.Series(rows.ravel())).astype("string")
    is_number = cells.str.fullmatch(_NUMBER).to_numpy(bool)
    is_text = ~is_number & ~cells.isin(["", "-"]).to_numpy(bool)
    return is_number.reshape(rows.shape), is_text.reshape(rows.shape)


def _first_against_rest(rows: Grid) -> tuple[Mask, Mask, bool]:
    """Mark the first row's numbers and text above numbers, and say if a cell recurs below."""
    is_number, is_text = _kinds(rows)
    numeric = is_number[1:].sum(0) > 9 * is_text[1:].sum(0)
    recurring = rows[1:] == rows[0]
    recurring = recurring[~recurring.all(1)]  # a header may come again as a whole
    recurs = bool(recurring[:, is_text[0] | is_number[0]].any())
    return is_number[0, numeric], is_text[0, numeric], recurs


def _is_header(rows: Grid) -> bool:
    counted = max(3, rows.shape[1] - 1)  # pandas numbers columns so, and a label may follow
    if rows[0, :counted].tolist() == list(map(str, range(counted))):
        return True
    is_number, is_text, recurs = _first_against_rest(rows)
    if not len(is_number):
        return not (recurs or _kinds(rows[:1])[0].any())
    return bool(is_text.sum() > is_number.sum() or (is_text.any() and not recurs))


def _is_units(rows: Grid) -> bool:
    is_number, is_text, recurs = _first_against_rest(rows)
    return bool(is_text.any() and not is_number.any() and not recurs)


def _footer(tail: pd.DataFrame) -> str | None:
    """Name the kind of the last row, if it is not data."""
    last = [cell.strip() for cell in tail.iloc[-1]]
    place = next(place for place, cell in enumerate(last) if cell)
    if (tail.iloc[:-1, place].str.strip() == last[place]).any():
        return None
    if _TOTAL.fullmatch(last[place]) or ("" in last and _MAYBE_TOTAL.fullmatch(last[place])):
        return "of totals"
    alone = len(last) > 2 and not any(last[1:])
    return "of notes at the end" if alone and " " in last[0] else None


def _equal_rows(grid: pd.DataFrame, cells: list[str]) -> Mask:
    """Mark the rows that hold just these cells."""
    places = np.arange(len(grid))
    for column, cell in enumerate(cells):
        if len(places):
            found = grid.iloc[:, column] if len(places) == len(grid) else grid.iloc[places, column]
            places = places[(found.str.strip() == cell).to_numpy(bool)]
    equal = np.zeros(len(grid), bool)
    equal[places] = True
    return equal


def _without(grid: pd.DataFrame, unwanted: Mask) -> pd.DataFrame:
    return grid[~unwanted] if unwanted.any() else grid
