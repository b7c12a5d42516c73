"""Read an audit file's cells as text, however a spreadsheet has saved it.

All code that reads audit files does so through this module.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from fedsift.config.schema import DataSettings
from fedsift.core.notes import discard_notes
from fedsift.data.array_types import Values
from fedsift.data.cells import folded
from fedsift.data.formats import WORKBOOKS
from fedsift.data.readers.any_table import read_table

AUDIT_FILE = "audit.csv"
KEY_COLUMNS = ("row", "file", "image", "id", "site", "id_hash")  # by which a line finds its row
LABEL_COLUMNS = ("given", "suggested", "decision", "original")
NUMBER_COLUMNS = ("confidence", "suspicion", "ask", "chance", "weight")
COLUMNS = (*KEY_COLUMNS, *LABEL_COLUMNS, *NUMBER_COLUMNS, "action")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *WORKBOOKS)  # as spreadsheets save
# The decisions that stand for the class in another column.
DECISION_WORDS = {"keep": "given"} | dict.fromkeys(["accept", "relabel", "fill"], "suggested")

_REQUIRED_COLUMNS = ("row", "given", "suggested")
_SETTING = "data.decisions"  # which messages name
_EMPTY_MARKS = ("na", "#n/a", "nan", "null", "<na>")
_FORMULA_GUARD = re.compile(r"^'(?=\s*[-=+@]|')")  # see `store.csv_text`


@dataclass(frozen=True)
class SavedAudit:
    """One audit file, with its cells as `read_cells` gives them."""

    path: Path
    cells: pd.DataFrame


def saved_copies(path: Path) -> list[Path]:
    """Return the files that hold one audit, with audit.csv first if it exists.

    A spreadsheet may save a site's audit.csv beside itself in another format, such as audit.xlsx.
    A file of any other name stands alone.
    """
    if path.stem.casefold() != "audit" or path.suffix.lower() not in TABLE_SUFFIXES:
        return [path] if path.is_file() else []
    if not path.parent.is_dir():
        return []
    copies = [
        file
        for file in path.parent.iterdir()
        if file.stem.casefold() in ("audit", AUDIT_FILE) and file.suffix.lower() in TABLE_SUFFIXES
    ]
    return sorted(copies, key=lambda file: (file.name != AUDIT_FILE, file.name))


def read_copies(path: Path, encoding: str | None = None) -> list[SavedAudit]:
    """Read each of the `saved_copies` of an audit file."""
    return [SavedAudit(copy, read_cells(copy, encoding)) for copy in saved_copies(path)]


def read_cells(path: Path, encoding: str | None = None) -> pd.DataFrame:
    """Return one file's cells as text, with a column for each of the file's.

    Those of `COLUMNS` get their usual names, whatever their case, and numbers get a decimal point.

    Raises:
        InputError: The file is no table, or lacks a column that every audit file has.
    """
    settings = DataSettings(encoding=encoding)
    with discard_notes():
        table = read_table([str(path)], _SETTING, ["decision", "suggested"], data=settings)
    headers = set(map(folded, table.columns))
    present = [name for name in COLUMNS if name in headers]
    usual_names = {table.named(name, _SETTING): name for name in (*_REQUIRED_COLUMNS, *present)}

    cells = {}
    for column in table.columns:
        name = usual_names.get(column, column)
        cells[name] = _texts(table.frame[column])
        if name in NUMBER_COLUMNS:
            cells[name] = [cell.replace(",", ".") for cell in cells[name]]
    return pd.DataFrame(cells, dtype=object)


def is_decided(cells: pd.DataFrame, classes: Iterable[str]) -> pd.Series:
    """Mark the lines that have a decision.

    R and databases write a mark such as ``NA`` into every empty cell. So such a mark is no
    decision, unless it is one of the ``classes``, or stands beside cells that are empty.
    """
    decisions = cells["decision"]
    if (decisions == "").any():
        return decisions != ""
    marks = set(_EMPTY_MARKS) - {name.casefold() for name in classes}
    return ~decisions.str.casefold().isin(marks)


def numbers_in(cells: pd.DataFrame, name: str) -> Values:
    """Return one of `NUMBER_COLUMNS`, with 0 where a cell or the whole column is missing."""
    if name not in cells:
        return np.zeros(len(cells))
    numbers = pd.to_numeric(cells[name], errors="coerce").to_numpy(np.float64)
    return np.asarray(np.nan_to_num(numbers, posinf=0).clip(min=0))


def _texts(column: pd.Series) -> list[str]:
    """Return a column's cells without outer spaces, or the quote that guards against formulas."""
    cells = column.astype("string").to_numpy(object, na_value="")
    texts = [cell.strip() for cell in cells]
    return [_FORMULA_GUARD.sub("", text) if text.startswith("'") else text for text in texts]
