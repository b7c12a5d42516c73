"""Build the columns and the text of audit.csv. `store.audit_file` reads and replaces the file."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsift.auditing.stages.verdicts import Verdicts
from fedsift.core.arrays import Indices, Mask
from fedsift.core.decisions import DROPPED, UNSURE, Decisions
from fedsift.core.evidence import Labels
from fedsift.data.cells import folded
from fedsift.data.decisions.answers import NO_CLASS
from fedsift.data.decisions.audit_cells import NUMBER_COLUMNS
from fedsift.data.decisions.decision_cells import GROUP_COLUMN, IN_GROUP
from fedsift.data.decisions.spreadsheets import Spellings
from fedsift.data.identity import id_hashes, is_fingerprint
from fedsift.data.labels.coding import given_names
from fedsift.data.site_data import SiteData
from fedsift.store.csv_text import body_lines, cell_texts, header_line

CLASS_COLUMNS = ("given", "suggested", "original")
_PIECE_ROWS = 1000

Columns = dict[str, NDArray[Any]]
"""Columns by name. Each has a whole number or a text for every row, in the site's order."""


def audit_table(site: SiteData, classes: list[str], verdicts: Verdicts) -> pd.DataFrame:
    """Return audit.csv's cells, most suspect first. The index is each row's place at the site."""
    table = pd.DataFrame(_audit_columns(site, classes, verdicts))
    return table.iloc[_most_suspect_first(verdicts)]


def audit_text(
    site: SiteData, classes: list[str], verdicts: Verdicts, more_columns: Columns | None = None
) -> Iterator[str]:
    """Yield the text of audit.csv in pieces, each so short that other threads hardly wait for it.

    It bypasses `audit_table`, as making a data frame takes longer than all else at a small site.

    Args:
        site: The site's rows, with any decisions.
        classes: The names of the classes.
        verdicts: The verdict on each row.
        more_columns: Columns to add at the end, or to put in place of those of the same name.
    """
    order = _most_suspect_first(verdicts)
    columns = _audit_columns(site, classes, verdicts) | (more_columns or {})
    yield header_line(columns)
    for start in range(0, len(order), _PIECE_ROWS):
        rows = order[start : start + _PIECE_ROWS]
        yield _lines({name: _as_texts(column[rows]) for name, column in columns.items()}, classes)


def audit_csv(table: pd.DataFrame, classes: list[str]) -> str:
    """Return the text of an `audit_table`, to which a person may have added columns."""
    columns = {str(name): cell_texts(column) for name, column in table.items()}
    return header_line(columns) + _lines(columns, classes)


def _audit_columns(site: SiteData, classes: list[str], verdicts: Verdicts) -> Columns:
    """Return the columns in the file's order. Only the user's own data has those for decisions."""
    decisions = site.decisions or Decisions.none(site.evidence)
    keys = _key_columns(site)
    given = given_names(site.evidence, classes)
    original = given
    if site.decisions:
        original = given_names(decisions.undone(site.evidence), classes)
    is_queued = verdicts.places > 0

    columns: Columns = {
        "row": keys["row"],
        "given": np.where(decisions.dropped, original, given),
        "suggested": np.array(classes, dtype=object)[verdicts.suggested],
        "confidence": _format_numbers(verdicts.confidence),
        "suspicion": _format_numbers(verdicts.suspicion),
        "action": verdicts.action,
    }
    if site.sheet:
        columns["decision"] = decision_column(decisions.answers, classes)
    for name in ("file", "image", "id"):
        if name in keys:
            columns[name] = keys[name]
    columns["ask"] = _format_numbers(verdicts.places, is_queued, "%d")
    if site.sheet:
        columns["chance"] = _format_numbers(verdicts.chances, is_queued)
        columns["weight"] = _format_numbers(decisions.weights, decisions.weights > 0)
        columns["original"] = original
    for name in ("site", "id_hash"):
        if name in keys:
            columns[name] = keys[name]
    if decisions.unread.any() or decisions.weights.any():
        columns[GROUP_COLUMN] = np.where(decisions.unread, IN_GROUP, "")
    return columns


def row_keys(site: SiteData) -> pd.DataFrame:
    """Return the columns by which a saved decision is matched to its row."""
    return pd.DataFrame(_key_columns(site)).drop(columns="id_hash", errors="ignore")


def key_cells(site: SiteData, places: Indices | slice) -> Columns:
    """Return the cells of audit.csv that suffice to find the rows at these places."""
    rows = site.rows[places]
    keys: Columns = {"row": rows}
    if site.files is not None:
        keys["file"] = site.files[places]
    keys["id"] = rows if site.ids is None else site.ids[places]
    if site.site_in_id:
        keys["site"] = np.full(len(rows), site.name, object)
    if site.ids is not None and not is_fingerprint(site.ids[0]):
        keys["id_hash"] = id_hashes(site.ids[places])
    return keys


def _key_columns(site: SiteData) -> Columns:
    keys = key_cells(site, slice(None))
    if site.sheet and site.sheet.paths:
        images = site.sheet.take(np.arange(len(site.rows)))[site.sheet.image]
        keys["image"] = np.array(images.to_pylist(), object)
    return keys


def decision_column(answers: Labels, classes: list[str]) -> NDArray[np.object_]:
    """Return the cell of the ``decision`` column for each answer.

    Classes are spelled so that no spreadsheet confuses them. If a class has the same name as a word
    such as ``drop``, the word is put in parentheses.

    Args:
        answers: For each row, a class number, `DROPPED`, `UNSURE`, or `NO_LABEL` for no answer.
        classes: The names of the classes.
    """
    spellings = _protected_classes(tuple(classes))
    names = [spellings.get(name, name) for name in classes]
    folded_classes = set(map(folded, classes))
    words = {}
    for word, answer in NO_CLASS.items():
        words[answer] = f"({word})" if word in folded_classes else word
    # The three answers that are no class are negative, so they index from the end.
    cells = np.array([*names, words[DROPPED], words[UNSURE], ""], object)
    return cells[answers]


def _lines(columns: Mapping[str, list[str]], classes: list[str]) -> str:
    """Return the CSV lines of these columns, with a safe spelling for each class."""
    spellings = _protected_classes(tuple(classes))
    columns = dict(columns)
    if spellings:
        for name in columns.keys() & CLASS_COLUMNS:
            columns[name] = [spellings.get(cell, cell) for cell in columns[name]]
    return body_lines(columns.values())


@lru_cache(maxsize=1)
def _protected_classes(classes: tuple[str, ...]) -> dict[str, str]:
    """Return a safe spelling for each class that a spreadsheet would confuse, usually none."""
    spellings = Spellings(classes)
    cells = {name: spellings.protected(name) for name in classes}
    return {name: cell for name, cell in cells.items() if cell != name}


def _most_suspect_first(verdicts: Verdicts) -> NDArray[np.intp]:
    return np.argsort(-verdicts.suspicion, kind="stable")


def _format_numbers(
    numbers: NDArray[Any], where: Mask | slice = slice(None), style: str = "%.6g"
) -> NDArray[np.object_]:
    """Return the numbers that ``where`` selects as text, and the others as empty cells."""
    selected = tuple(numbers[where].tolist())
    texts: list[str] = []
    for start in range(0, len(selected), _PIECE_ROWS):
        piece = selected[start : start + _PIECE_ROWS]
        texts += (f"{style} " * len(piece) % piece).split()  # faster than a call for each number
    cells = np.full(len(numbers), "", object)
    cells[where] = texts
    return cells


def _as_texts(cells: NDArray[Any]) -> list[str]:
    return ["" if cell is None else str(cell) for cell in cells.tolist()]


def with_numbers(table: pd.DataFrame) -> pd.DataFrame:
    """Convert the numeric columns of audit.csv's cells to numbers. Empty cells become missing."""
    names = table.columns.intersection(["row", *NUMBER_COLUMNS])
    numbers = {name: pd.to_numeric(table[name], errors="coerce") for name in names}
    for name in names.intersection(["confidence", "suspicion", "chance", "weight"]):
        numbers[name] = numbers[name].astype(float)
    if "ask" in numbers:
        numbers["ask"] = numbers["ask"].round().astype("Int64")
    return table.astype(str).assign(**numbers)
