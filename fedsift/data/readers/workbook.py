"""Read a sheet of an Excel or OpenDocument workbook."""

import zipfile
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from fedsift.core.errors import InputError, nearest
from fedsift.core.notes import add_note
from fedsift.data.cells import folded
from fedsift.data.paths import check_cells
from fedsift.data.readers.base import FileTable, ReadOptions
from fedsift.data.readers.sheet_layout import find_table, uses_decimal_commas

MAX_UNPACKED_BYTES = 2**29


def read_workbook(path: Path, options: ReadOptions) -> FileTable:
    """Read the table on one sheet, with every cell as text."""
    grid, has_fractions = _read_sheet(path, options.data.sheet, options.known_columns)
    frame, has_header = find_table(grid, options.known_columns)
    decimal_comma = not has_fractions and uses_decimal_commas(frame, options.data.decimal)
    return FileTable(frame, has_header, decimal_comma)


def _read_sheet(path: Path, named: str | None, known: Collection[str]) -> tuple[pd.DataFrame, bool]:
    """Read the ``named`` sheet, or else the largest visible one, best one with a ``known`` name.

    Returns:
        The cells as text, and whether any was stored as a fraction, which then has a decimal point.
    """
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if sum(file.file_size for file in archive.infolist()) > MAX_UNPACKED_BYTES:
                    raise InputError(
                        f"{path} unpacks to over {MAX_UNPACKED_BYTES // 2**20} MiB, which is the "
                        "limit for a workbook. Save it as CSV."
                    )
        with CalamineWorkbook.from_path(path) as book:
            names, visible = book.sheet_names, SheetVisibleEnum.Visible
            if named and named not in names and len(names) > 1:
                raise InputError(f"data.sheet: {path} has no {named!r}. {nearest(named, names)}")
            shown = [about.name for about in book.sheets_metadata if about.visible == visible]
            sheets = {n: book.get_sheet_by_name(n) for n in ([named] if named in names else shown)}
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: not readable as a workbook ({error}).") from None
    if not (sheets := {name: sheet for name, sheet in sheets.items() if sheet.width}):
        raise InputError(f"{path} has no rows.")
    wanted = set(map(folded, known))

    def rank(name: str) -> tuple[bool, int]:
        top = (cell for row in sheets[name].to_python(nrows=20) for cell in row)
        named = wanted & {folded(cell) for cell in top if isinstance(cell, str)}
        return bool(named), sheets[name].height * sheets[name].width

    chosen = max(sheets, key=rank)
    if len(names) > 1 and not named:
        add_note(f"{len(names)} sheets, of which only {chosen!r} was read (see data.sheet)")
    check_cells((sheet := sheets[chosen]).height, sheet.width, path)
    stored = sheet.to_python()
    has_fractions = any(isinstance(cell, float) and cell % 1 for row in stored for cell in row)
    rows = [[_text(cell) for cell in row] for row in stored]
    top, left = sheet.start or (0, 0)
    for (first, column), (last, _) in sheet.merged_cell_ranges or ():  # a value holds for its rows
        if 0 <= first - top < len(rows) and 0 <= column - left < sheet.width:
            for row in rows[first - top + 1 : last - top + 1]:
                row[column - left] = rows[first - top][column - left]
    grid = pd.DataFrame(rows, dtype="string").rename(columns=lambda place: str(place + 1))
    return grid, has_fractions


def _text(cell: object) -> str:
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)
