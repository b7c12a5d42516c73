"""Read a sheet of an Excel or OpenDocument workbook."""

import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from fedsift.core.errors import InputError, nearest
from fedsift.core.notes import add_note
from fedsift.data.cells import folded
from fedsift.data.paths import check_cells
from fedsift.data.readers.base import FileTable, ReadOptions
from fedsift.data.readers.sheet_layout import find_table, uses_decimal_commas

if TYPE_CHECKING:
    from python_calamine import CalamineSheet

MAX_UNPACKED_BYTES = 2**29
_HEADER_SEARCH_ROWS = 20


def read_workbook(path: Path, options: ReadOptions) -> FileTable:
    """Read the table on one sheet, with every cell as text."""
    sheet = _choose_sheet(path, options.data.sheet, options.known_columns)
    check_cells(sheet.height, sheet.width, path)
    grid, has_fractions = _read_grid(sheet)
    del sheet  # free the workbook's own copy of the cells
    frame, has_header = find_table(grid, options.known_columns)
    # A number that is stored as a fraction has been written with a decimal point.
    decimal_comma = not has_fractions and uses_decimal_commas(frame, options.data.decimal)
    return FileTable(frame, has_header, decimal_comma)


def _choose_sheet(path: Path, sheet_name: str | None, known: Collection[str]) -> "CalamineSheet":
    """Return the sheet with this name, or else the largest visible one.

    Sheets that have a ``known`` column name near their top are preferred to larger ones.
    """
    sheets, sheet_count = _load_sheets(path, sheet_name)
    sheets = {name: sheet for name, sheet in sheets.items() if sheet.width}
    if not sheets:
        raise InputError(f"{path} has no rows.")
    known_names = set(map(folded, known))

    def rank(name: str) -> tuple[bool, int]:
        sheet = sheets[name]
        top_cells = [cell for row in sheet.to_python(nrows=_HEADER_SEARCH_ROWS) for cell in row]
        top_texts = {folded(cell) for cell in top_cells if isinstance(cell, str)}
        return bool(known_names & top_texts), sheet.height * sheet.width

    chosen = max(sheets, key=rank)
    if sheet_count > 1 and not sheet_name:
        add_note(f"{sheet_count} sheets, of which only {chosen!r} was read (see data.sheet)")
    return sheets[chosen]


def _load_sheets(path: Path, sheet_name: str | None) -> tuple[dict[str, "CalamineSheet"], int]:
    """Return the named sheet, or else all visible ones, and the workbook's number of sheets.

    A workbook's only sheet is read whatever it is called.
    """
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        _check_unpacked_size(path)
        with CalamineWorkbook.from_path(path) as book:
            all_names = book.sheet_names
            if sheet_name and sheet_name not in all_names and len(all_names) > 1:
                advice = nearest(sheet_name, all_names)
                raise InputError(f"data.sheet: {path} has no {sheet_name!r}. {advice}")
            if sheet_name in all_names:
                names = [sheet_name]
            else:
                visible = SheetVisibleEnum.Visible
                names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == visible]
            return {name: book.get_sheet_by_name(name) for name in names}, len(all_names)
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: not readable as a workbook ({error}).") from None


def _check_unpacked_size(path: Path) -> None:
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        size = sum(file.file_size for file in archive.infolist())
    if size > MAX_UNPACKED_BYTES:
        raise InputError(
            f"{path} unpacks to over {MAX_UNPACKED_BYTES // 2**20} MiB, which is the "
            "limit for a workbook. Save it as CSV."
        )


def _read_grid(sheet: "CalamineSheet") -> tuple[pd.DataFrame, bool]:
    """Return a sheet's cells as text, and whether any of them was stored as a fraction."""
    stored = sheet.to_python()
    has_fractions = any(isinstance(cell, float) and cell % 1 for row in stored for cell in row)
    rows = [[_as_text(cell) for cell in row] for row in stored]
    _fill_merged_cells(rows, sheet)
    grid = pd.DataFrame(rows, dtype="string").rename(columns=lambda position: str(position + 1))
    return grid, has_fractions


def _fill_merged_cells(rows: list[list[str]], sheet: "CalamineSheet") -> None:
    """Copy the value of each merged range down its first column, as it holds for all its rows."""
    # Ranges count from the sheet's corner, but ``rows`` starts at the first cell in use.
    row_offset, column_offset = sheet.start or (0, 0)
    for start, end in sheet.merged_cell_ranges or ():
        first_row = start[0] - row_offset
        last_row = end[0] - row_offset
        column = start[1] - column_offset
        if 0 <= first_row < len(rows) and 0 <= column < sheet.width:
            for row in rows[first_row + 1 : last_row + 1]:
                row[column] = rows[first_row][column]


def _as_text(cell: object) -> str:
    """Write a cell as text. A whole number gets no ".0", though it is stored as a float."""
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)
