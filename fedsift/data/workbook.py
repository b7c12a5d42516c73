"""Read a sheet of an Excel or OpenDocument workbook as a grid of text."""

import zipfile
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from fedsift.core.errors import InputError
from fedsift.data.cells import folded

SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
MAX_UNPACKED_BYTES = 2**29


def read_workbook(path: Path, known: Collection[str], inferred: list[str]) -> pd.DataFrame:
    """Read the largest sheet that has one of the ``known`` column names, or else the largest."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if sum(file.file_size for file in archive.infolist()) > MAX_UNPACKED_BYTES:
                    raise InputError(
                        f"{path} unpacks to over {MAX_UNPACKED_BYTES // 2**20} MiB, which is the "
                        "limit for a workbook. Save it as CSV."
                    )
        with CalamineWorkbook.from_path(path) as book:
            sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names}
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
    if len(sheets) > 1:
        inferred.append(f"the table on its sheet {chosen!r}, the only sheet that was read")
    rows = [[_text(cell) for cell in row] for row in sheets[chosen].to_python()]
    return pd.DataFrame(rows, dtype="string").rename(columns=lambda place: str(place + 1))


def _text(cell: object) -> str:
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)
