"""The columns of audit.csv, and its text. `store.audit_file` owns the file."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsift.auditing.stages.sampling import Mask
from fedsift.auditing.stages.verdicts import Verdicts
from fedsift.core.decisions import DROPPED, UNSURE, Decisions
from fedsift.core.evidence import Labels
from fedsift.data.cells import folded
from fedsift.data.decisions.audit_cells import NUMBER_COLUMNS
from fedsift.data.decisions.decision_reader import NO_CLASS
from fedsift.data.decisions.spreadsheets import Spellings
from fedsift.data.identity import id_hashes, is_fingerprint
from fedsift.data.labels.coding import given_names
from fedsift.data.site_data import SiteData
from fedsift.store.csv_text import header_line, lines, texts

CLASS_COLUMNS = ("given", "suggested", "original")

Columns = dict[str, NDArray[Any]]
"""By name, whole numbers or text for each row of a site, in the site's order."""


def row_keys(site: SiteData) -> pd.DataFrame:
    """Return the columns by which a decision finds its row."""
    return pd.DataFrame(_key_columns(site))


def _key_columns(site: SiteData) -> Columns:
    keys: Columns = {"row": site.rows}
    if site.files is not None:
        keys["file"] = site.files
    if site.sheet and site.sheet.paths:
        images = site.sheet.take(np.arange(len(site.rows)))[site.sheet.image]
        keys["image"] = np.array(images.to_pylist(), object)
    keys["id"] = site.rows if site.ids is None else site.ids
    if site.site_in_id:
        keys["site"] = np.full(len(site.rows), site.name, object)
    return keys


def decision_words(
    answers: Labels, classes: list[str], protected: bool = True
) -> NDArray[np.object_]:
    """Spell each answer. A class's name wins over a word, which then needs brackets.

    Args:
        protected: Whether classes are spelled so that no spreadsheet confuses them.
    """
    spellings = _protected_classes(tuple(classes)) if protected else {}
    names = [spellings.get(name, name) for name in classes]
    taken = set(map(folded, classes))
    words = {answer: f"({word})" if word in taken else word for word, answer in NO_CLASS.items()}
    return np.array([*names, words[DROPPED], words[UNSURE], ""], object)[answers]


def audit_table(site: SiteData, classes: list[str], verdicts: Verdicts) -> pd.DataFrame:
    """Return audit.csv's cells, most suspect first. The index is each row's place at the site."""
    return pd.DataFrame(_audit_columns(site, classes, verdicts)).iloc[_order(verdicts)]


def audit_text(site: SiteData, classes: list[str], verdicts: Verdicts) -> str:
    """Return a new audit.csv. It makes no data frame, which takes longer than a small site does."""
    order = _order(verdicts)
    columns = _audit_columns(site, classes, verdicts)
    return _csv({name: _texts(column[order]) for name, column in columns.items()}, classes)


def audit_csv(table: pd.DataFrame, classes: list[str]) -> str:
    """Return the text of an `audit_table`, to which a person may have added columns."""
    return _csv({str(name): texts(column) for name, column in table.items()}, classes)


def _csv(columns: Mapping[str, list[str]], classes: list[str]) -> str:
    protected = _protected_classes(tuple(classes))
    written = dict(columns)
    if protected:
        for name in written.keys() & CLASS_COLUMNS:
            written[name] = [protected.get(cell, cell) for cell in written[name]]
    return header_line(written) + lines(written.values())


@lru_cache(maxsize=1)
def _protected_classes(classes: tuple[str, ...]) -> dict[str, str]:
    """Return how to write the classes that a spreadsheet would confuse. Most runs have none."""
    spellings = Spellings(classes)
    written = {name: spellings.protected(name) for name in classes}
    return {name: cell for name, cell in written.items() if cell != name}


def _audit_columns(site: SiteData, classes: list[str], verdicts: Verdicts) -> Columns:
    decisions, keys = site.decisions or Decisions.none(site.evidence), _key_columns(site)
    given = original = given_names(site.evidence, classes)
    if site.decisions:
        original = given_names(decisions.undone(site.evidence), classes)
    columns: Columns = {
        "row": keys["row"],
        "given": np.where(decisions.dropped, original, given),
        "suggested": np.array(classes, dtype=object)[verdicts.suggested],
        "confidence": _written(verdicts.confidence),
        "suspicion": _written(verdicts.suspicion),
        "action": verdicts.action,
    }
    if site.sheet:
        columns["decision"] = decision_words(decisions.answers, classes)
    columns |= {name: keys[name] for name in ("file", "image", "id") if name in keys}
    columns["ask"] = _written(verdicts.places, asked := verdicts.places > 0, "%d")
    if site.sheet:
        columns["chance"] = _written(verdicts.chances, asked)
        columns["weight"] = _written(decisions.weights, decisions.weights > 0)
        columns["original"] = original
    columns |= keys  # only the site's name is new
    if site.ids is not None and not is_fingerprint(site.ids[0]):
        columns["id_hash"] = id_hashes(site.ids)
    return columns


def _order(verdicts: Verdicts) -> NDArray[np.intp]:
    return np.argsort(-verdicts.suspicion, kind="stable")


def _written(
    numbers: NDArray[Any], where: Mask | slice = slice(None), style: str = "%.6g"
) -> NDArray[np.object_]:
    """Return the chosen numbers as text, and the others as empty cells."""
    cells, chosen = np.full(len(numbers), "", object), tuple(numbers[where].tolist())
    cells[where] = (f"{style} " * len(chosen) % chosen).split()
    return cells


def _texts(cells: NDArray[Any]) -> list[str]:
    return ["" if cell is None else str(cell) for cell in cells.tolist()]


def with_numbers(table: pd.DataFrame) -> pd.DataFrame:
    """Return audit.csv's cells with numbers in the columns that hold them, and NaN for none."""
    names = table.columns.intersection(["row", *NUMBER_COLUMNS])
    numbers = {name: pd.to_numeric(table[name], errors="coerce") for name in names}
    for name in names.intersection(["confidence", "suspicion", "chance", "weight"]):
        numbers[name] = numbers[name].astype(float)
    if "ask" in numbers:
        numbers["ask"] = numbers["ask"].round().astype("Int64")
    return table.astype(str).assign(**numbers)
