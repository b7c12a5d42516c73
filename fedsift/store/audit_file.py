"""A site's tables: audit.csv, with its rows most suspect first, and its corrected copy."""

from pathlib import Path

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
from fedsift.methods.neighbours import Array
from fedsift.store.csv_text import to_csv
from fedsift.store.files import write_durably


def row_keys(site: SiteData) -> pd.DataFrame:
    """Return the columns by which a decision finds its row."""
    keys = pd.DataFrame({"row": site.rows})
    if site.files is not None:
        keys["file"] = site.files
    if site.sheet and site.sheet.paths:
        keys["image"] = site.sheet.take(np.arange(len(keys)))[site.sheet.image].to_pylist()
    keys["id"] = site.rows if site.ids is None else site.ids
    return keys.assign(site=site.name) if site.site_in_id else keys


def decision_words(answers: Labels, classes: list[str]) -> NDArray[np.object_]:
    """Spell each answer. A class's name wins over a word, which then needs brackets."""
    taken = set(map(folded, classes))
    words = {answer: f"({word})" if word in taken else word for word, answer in NO_CLASS.items()}
    return np.array([*classes, words[DROPPED], words[UNSURE], ""], object)[answers]


def audit_table(
    site: SiteData, classes: list[str], verdicts: Verdicts, added: pd.DataFrame | None = None
) -> pd.DataFrame:
    """Return audit.csv's cells, most suspect first. The index is each row's place at the site."""
    decisions, keys = site.decisions or Decisions.none(site.evidence), row_keys(site)
    original = given_names(decisions.undone(site.evidence), classes)
    table = keys[["row"]].assign(
        given=np.where(decisions.dropped, original, given_names(site.evidence, classes)),
        suggested=np.array(classes, dtype=object)[verdicts.suggested],
        confidence=_written(verdicts.confidence),
        suspicion=_written(verdicts.suspicion),
        action=verdicts.action,
    )
    if site.sheet:
        table["decision"] = decision_words(decisions.answers, classes)
    table = table.join(keys.drop(columns=["row", "site"], errors="ignore"))
    table["ask"] = np.where(asked := verdicts.places > 0, verdicts.places.astype(str), "")
    if site.sheet:
        table["chance"] = np.where(asked, _written(verdicts.chances), "")
        table["weight"] = np.where(decisions.weights > 0, _written(decisions.weights), "")
        table["original"] = original
    table = pd.concat([table, keys.filter(["site"]), added], axis=1)
    return table.iloc[np.argsort(-verdicts.suspicion, kind="stable")]


def _written(numbers: Array) -> NDArray[np.str_]:
    return np.char.mod("%.6g", numbers)


def with_numbers(table: pd.DataFrame) -> pd.DataFrame:
    """Return an `audit_table` with the types that `read_audit` gives."""
    numbers = table.drop(columns=list(TEXT_COLUMNS), errors="ignore").replace("", np.nan)
    return table.assign(**numbers.apply(pd.to_numeric).astype({"ask": "Int64"}))


def write_audit(path: Path, table: pd.DataFrame) -> None:
    write_durably(path, to_csv(table))


def read_audit(path: Path) -> pd.DataFrame:
    """Read the file back, with names as the user wrote them."""
    blanks = {name: [""] for name in ("ask", "chance", "weight")}
    types = dict.fromkeys(TEXT_COLUMNS, str) | {"ask": "Int64"}
    table = pd.read_csv(path, dtype=types, keep_default_na=False, na_values=blanks)
    return table.assign(**{n: table[n].str.removeprefix("'") for n in TEXT_COLUMNS if n in table})
