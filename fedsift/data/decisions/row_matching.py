"""Find the row of the data that each line of an audit file is about.

``keys`` is a data frame with a line for each row of the data. It has the columns ``row`` and ``id``
and, where they matter, ``file``, ``site`` and ``image``. A row's *place* is its position there.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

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
    ``id``. The first release's files have no id, so their lines go by image or by row number.
    """
    cells = saved.cells
    keys = keys.astype(str)
    if "id_hash" in cells and (cells["id_hash"] != "").all():
        keys = keys.assign(id_hash=id_hashes(keys["id"].to_numpy(object)))
    shared = [name for name in keys if name in cells]
    identifier = next(name for name in ("id_hash", "id", "image", "row") if name in shared)
    columns = [identifier, *(name for name in ("file", "site") if name in shared)]

    if keys.duplicated(columns).any():
        if "file" in keys and "file" not in cells:
            raise InputError(f"{saved.path} has no column 'file', but the data has several files.")
        raise InputError(f"{saved.path} lacks a column that tells rows of one {identifier} apart.")

    matches = cells[columns].assign(line=range(len(cells)))
    for name in columns:
        keys[name] = keys[name].str.strip()  # as the cells are
        matches = _with_meanings(matches, name, keys[name])
    matches = matches.merge(keys[columns].astype(object).assign(place=range(len(keys))))

    places = np.full(len(cells), NOT_FOUND)
    places[matches["line"]] = matches["place"]
    places[matches["line"][matches["line"].duplicated()]] = AMBIGUOUS
    return places


def _with_meanings(lines: pd.DataFrame, column: str, names: pd.Series) -> pd.DataFrame:
    """Repeat each line for each value that its cell may have had before a spreadsheet saved it.

    ``names`` are the data's values in this column. If the file still holds one that a spreadsheet
    would have changed, such as 007, the column is intact, and a cell that is a name is that name.
    """
    like_numbers = names[names.str.match(r"[-+.,0-9]")].unique()
    if not len(like_numbers):
        return lines
    spellings = Spellings(like_numbers)
    cells = set(lines[column])
    is_intact = spellings.are_intact(cells)
    meanings = {}
    for cell in cells:
        # If another line has 007, then 7 does not stand for it.
        names_meant = [n for n in spellings.meanings(cell) if n == cell or n not in cells]
        is_literal = not names_meant or (is_intact and cell in names_meant)
        meanings[cell] = [cell] if is_literal else names_meant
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
    key = identifiers[:1] + (["site"] if "site" in lines else [])
    once_per_file = lines.drop_duplicates([*key, "file"])
    return bool(once_per_file.duplicated(key).any())


@dataclass(frozen=True)
class Twin:
    """One of several rows whose cells are equal but for the label, as an audit file lists it."""

    place: int  # of the row that its id names now, which may be another of the equal rows
    label: str  # when it was audited
    decided_label: str | None  # None if it is undecided; its own label if it is dropped or unsure


def follow_twins(listed: Sequence[Twin], labels: dict[int, str]) -> dict[int, int]:
    """Find the decided ones among equal rows, which sorting may have put in another order.

    A decided row has its old label or, if the source has been corrected, its new one. Rows with
    one label are interchangeable, and keep their order where they can.

    Args:
        listed: The equal rows that audit files list.
        labels: The label that each of the equal rows has now, by its place.

    Returns:
        For the place that each decided row had, the one that it has now, or `NOT_FOUND`.
    """
    return _places_with(_labels_now(listed, Counter(labels.values())), labels)


def _labels_now(listed: Sequence[Twin], rows_by_label: Counter[str]) -> dict[int, str | None]:
    """Say, by its old place, which label each decided row has now. None if no row has either."""
    undecided = Counter(twin.label for twin in listed if twin.decided_label is None)
    unclaimed = rows_by_label.copy()
    labels_now: dict[int, str | None] = {}
    for twin in listed:
        if twin.decided_label is None:
            continue
        possible = [label for label in (twin.label, twin.decided_label) if unclaimed[label] > 0]
        if not possible:
            labels_now[twin.place] = None
            continue
        # Prefer a label with more rows than the undecided ones account for.
        plentiful = [label for label in possible if unclaimed[label] > undecided[label]]
        chosen = (plentiful or possible)[0]
        labels_now[twin.place] = chosen
        unclaimed[chosen] -= 1
    return labels_now


def _places_with(wanted: dict[int, str | None], labels: dict[int, str]) -> dict[int, int]:
    """Give each row a place with its ``wanted`` label: its old place, or the first vacant one."""
    places = {place: place for place, label in wanted.items() if labels[place] == label}
    vacant: defaultdict[str | None, deque[int]] = defaultdict(deque)
    for place in sorted(labels.keys() - places.keys()):
        vacant[labels[place]].append(place)
    for old_place in sorted(wanted.keys() - places.keys()):
        candidates = vacant[wanted[old_place]]
        places[old_place] = candidates.popleft() if candidates else NOT_FOUND
    return places
