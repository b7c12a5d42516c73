"""CSV in which users' text stays text."""

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

_TEXT = pa.large_string()


def to_csv(table: pd.DataFrame) -> str:
    columns = [pa.array(cells.astype("string")) for _, cells in table.items()]
    return header_line(list(table.columns)) + lines(columns)


def header_line(names: list[str]) -> str:
    return lines([pa.array([name]) for name in names])


def lines(columns: list[pa.Array]) -> str:
    """Return a line for each row of these columns."""
    if not (rows := len(columns[0])):
        return ""
    parts = [column.cast(_TEXT) for column in columns]
    chunks = [chunk for part in parts for chunk in getattr(part, "chunks", [part])]
    cells = _quoted(_guarded(pa.concat_arrays(chunks).fill_null("")))
    by_column = [cells.slice(start, rows) for start in range(0, len(cells), rows)]
    return "\n".join(_joined(*by_column, between=",").to_pylist()) + "\n"


def _guarded(cells: pa.Array) -> pa.Array:
    """Put an apostrophe before what a spreadsheet would run as a formula, but not before -1."""
    risky = pc.match_substring_regex(cells, r"^(?:\s*[-=+@]|')")
    chosen = cells.filter(risky)
    number = pc.match_substring_regex(chosen, r"^\s*[+-][\d.,' ]*(?:[eE][+-]?\d+)?[\s%€]*$")
    return pc.replace_with_mask(cells, risky, pc.if_else(number, chosen, _joined("'", chosen)))


def _quoted(cells: pa.Array) -> pa.Array:
    needy = pc.match_substring_regex(cells, '[",;\t\r\n]')  # other separators, for spreadsheets
    doubled = pc.replace_substring(cells.filter(needy), '"', '""')
    return pc.replace_with_mask(cells, needy, _joined('"', doubled, '"'))


def _joined(*parts: pa.Array | str, between: str = "") -> pa.Array:
    texts = (pa.scalar(p, _TEXT) if isinstance(p, str) else p for p in (*parts, between))
    return pc.binary_join_element_wise(*texts)
