"""CSV in which users' text stays text.

It is plain Python, as pandas and Arrow take longer to start on a small site than this to finish.
"""

import re
from collections.abc import Iterable

import pandas as pd

_QUOTED = '",;\t\r'  # and the line feed; the other separators are for spreadsheets
_NEEDS_QUOTES = re.compile(f"[{_QUOTED}\n]")
_FORMULA = re.compile(r"[ \t\n\f\r]*+[-=+@]|'")
_NUMBER = re.compile(r"[ \t\n\f\r]*+[+-][0-9.,' ]*+(?:[eE][+-]?[0-9]+)?[ \t\n\f\r%€]*+")
_DOUBTFUL_START = re.compile(r"\n(?:[ \f=+@']|-(?![0-9.]*+\n))")  # among cells between line feeds


def to_csv(table: pd.DataFrame) -> str:
    return header_line(table.columns) + lines(texts(cells) for _, cells in table.items())


def texts(cells: pd.Series) -> list[str]:
    """Return the cells as text, and a missing one as empty."""
    return list(cells.astype("string").to_numpy(object, na_value=""))


def header_line(names: Iterable[str]) -> str:
    return ",".join(_escaped_column(list(names))) + "\n"


def lines(columns: Iterable[list[str]], *, are_source_cells: bool = False) -> str:
    """Return a line for each row of these columns.

    Args:
        are_source_cells: Whether the cells are as a user's file had them. A leading apostrophe
            then stays as it is. In a name, it is doubled, as readers take the first one off.
    """
    escaped = [_escaped_column(cells, are_source_cells) for cells in columns]
    return "\n".join([*map(",".join, zip(*escaped, strict=True)), ""])


def _escaped_column(cells: list[str], are_source_cells: bool = False) -> list[str]:
    """Most columns need no change, which one look at all their text shows."""
    text = "\n".join(["", *cells, ""])
    needs_quotes = text.count("\n") > len(cells) + 1 or any(map(text.__contains__, _QUOTED))
    if not (needs_quotes or _DOUBTFUL_START.search(text)):
        return cells
    escaped = {cell: _escaped(cell, are_source_cells) for cell in set(cells)}
    return [escaped[cell] for cell in cells]


def _escaped(cell: str, is_source_cell: bool = False) -> str:
    """Put an apostrophe before what a spreadsheet would run as a formula, but not before -1."""
    is_guarded = is_source_cell and cell.startswith("'")
    if _FORMULA.match(cell) and not (is_guarded or _NUMBER.fullmatch(cell)):
        cell = f"'{cell}"
    return '"' + cell.replace('"', '""') + '"' if _NEEDS_QUOTES.search(cell) else cell
