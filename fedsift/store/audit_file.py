"""A site's tables: audit.csv, with its rows most suspect first, and its corrected copy."""

from collections.abc import Collection
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsift.core.decisions import DROPPED, UNSURE, Decisions
from fedsift.core.evidence import Labels
from fedsift.data.cells import folded
from fedsift.data.decisions import NO_CLASS, TEXT_COLUMNS
from fedsift.data.labels import given_names
from fedsift.data.site_data import SiteData
from fedsift.methods.audit import Verdicts
from fedsift.methods.sampling import Mask
from fedsift.store.csv_text import header_line, lines, texts, to_csv
from fedsift.store.files import write_durably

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


def decision_words(answers: Labels, classes: list[str]) -> NDArray[np.object_]:
    """Spell each answer. A class's name wins over a word, which then needs brackets."""
    taken = set(map(folded, classes))
    words = {answer: f"({word})" if word in taken else word for word, answer in NO_CLASS.items()}
    return np.array([*classes, words[DROPPED], words[UNSURE], ""], object)[answers]


def audit_table(site: SiteData, classes: list[str], verdicts: Verdicts) -> pd.DataFrame:
    """Return audit.csv's cells, most suspect first. The index is each row's place at the site."""
    return pd.DataFrame(_audit_columns(site, classes, verdicts)).iloc[_order(verdicts)]


def audit_text(
    site: SiteData, classes: list[str], verdicts: Verdicts, added: pd.DataFrame | None = None
) -> str:
    """Return audit.csv. ``added`` are further columns, by each row's place at the site."""
    columns, order = _audit_columns(site, classes, verdicts), _order(verdicts)
    names, cells = list(columns), [_texts(column[order]) for column in columns.values()]
    if added is not None:
        names += list(added.columns)
        cells += [texts(column) for _, column in added.reindex(order).items()]
    return header_line(names) + lines(cells)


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
    return columns | keys  # only the site's name is new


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
    """Return an `audit_table` with the types that `read_audit` gives."""
    numbers = table.drop(columns=list(TEXT_COLUMNS), errors="ignore").replace("", np.nan)
    return table.assign(**numbers.apply(pd.to_numeric).astype({"ask": "Int64"}))


def write_audit(path: Path, table: pd.DataFrame) -> None:
    write_durably(path, to_csv(table))


def read_audit(file: Path | IO[bytes], only: Collection[str] | None = None) -> pd.DataFrame:
    """Read the file back, or ``only`` those columns of it, with names as the user wrote them."""
    blanks = {name: [""] for name in ("ask", "chance", "weight")}
    types = dict.fromkeys(TEXT_COLUMNS, str) | {"ask": "Int64"}
    wanted = only.__contains__ if only else None
    table = pd.read_csv(file, usecols=wanted, dtype=types, keep_default_na=False, na_values=blanks)
    return table.assign(**{n: table[n].str.removeprefix("'") for n in TEXT_COLUMNS if n in table})
