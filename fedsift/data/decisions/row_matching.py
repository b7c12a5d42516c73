"""Find the row of the data that each line of an audit file is about.

``keys`` is a data frame with a line for each row of the data. It has the columns ``row`` and ``id``
and, where they matter, ``file``, ``site`` and ``image``. A row's *place* is its position there.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fedsift.core.errors import InputError
from fedsift.core.evidence import Labels
from fedsift.data.decisions.audit_cells import SavedAudit
from fedsift.data.decisions.spreadsheets import Spellings
from fedsift.data.identity import id_hashes

NOT_FOUND = -1
AMBIGUOUS = -2  # a spreadsheet may have turned the names of several rows into the line's


def find_places(saved: SavedAudit, keys: pd.DataFrame) -> Labels:
    """Return the place of each line's row, or `NOT_FOUND` or `AMBIGUOUS`.

    A line goes by its ``id_hash``, which no spreadsheet changes. Without one, it goes by its
    ``id``. The oldest audit files have no id, so their lines go by image or by row number.

    Raises:
        InputError: The file's columns cannot tell the data's rows apart.
    """
    cells = saved.cells
    keys = keys.astype(str)
    if "id_hash" in cells and (cells["id_hash"] != "").all():
        keys = keys.assign(id_hash=id_hashes(keys["id"].to_numpy(object)))
    columns = _identifying_columns(saved, keys)

    matches = cells[columns].assign(line=range(len(cells)))
    for name in columns:
        keys[name] = keys[name].str.strip()  # as the cells are
        matches = _with_meanings(matches, name, keys[name])
    matches = matches.merge(keys[columns].astype(object).assign(place=range(len(keys))))

    places = np.full(len(cells), NOT_FOUND)
    places[matches["line"]] = matches["place"]
    has_several_rows = matches["line"].duplicated()
    places[matches["line"][has_several_rows]] = AMBIGUOUS
    return places


def _identifying_columns(saved: SavedAudit, keys: pd.DataFrame) -> list[str]:
    """Return the columns to match by: the best identifier that both have, and file and site."""
    shared = [name for name in keys if name in saved.cells]
    identifier = next(name for name in ("id_hash", "id", "image", "row") if name in shared)
    columns = [identifier, *(name for name in ("file", "site") if name in shared)]
    if keys.duplicated(columns).any():
        if "file" in keys and "file" not in saved.cells:
            raise InputError(f"{saved.path} has no column 'file', but the data has several files.")
        raise InputError(f"{saved.path} lacks a column that tells rows of one {identifier} apart.")
    return columns


def _with_meanings(lines: pd.DataFrame, column: str, names: pd.Series) -> pd.DataFrame:
    """Repeat each line for each value that its cell may have had before a spreadsheet saved it.

    ``names`` are the data's values in this column. If the file still holds one that a spreadsheet
    would have changed, such as 007, the column is intact, and a cell that is a name is that name.
    """
    numeric_names = names[names.str.match(r"[-+.,0-9]")].unique()
    if not len(numeric_names):
        return lines
    spellings = Spellings(numeric_names)
    cells = set(lines[column])
    is_intact = spellings.are_intact(cells)
    meanings = {}
    for cell in cells:
        # If another line has 007, then 7 does not stand for it.
        candidates = [
            name for name in spellings.meanings(cell) if name == cell or name not in cells
        ]
        is_literal = not candidates or (is_intact and cell in candidates)
        meanings[cell] = [cell] if is_literal else candidates
    return lines.assign(**{column: lines[column].map(meanings)}).explode(column)


def files_tell_rows_apart(audits: Sequence[SavedAudit], name: str) -> bool:
    """Say whether to match by ``file`` too, when the data is now one file, called ``name``.

    That is needless if the audited files have been joined or renamed, and no id is in two of them.
    """
    tables = [saved.cells for saved in audits if "file" in saved.cells]
    if not tables:
        return False
    lines = pd.concat(tables)
    if (lines["file"] == name).any():
        return True
    identifiers = [column for column in ("id", "image", "row") if column in lines]
    key = identifiers[:1]
    if "site" in lines:
        key.append("site")
    once_per_file = lines.drop_duplicates([*key, "file"])
    return bool(once_per_file.duplicated(key).any())
