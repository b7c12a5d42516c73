"""Turn labels into evidence and class numbers, and back, keeping the user's names.

A column becomes labels in `label_cells`, and all sites' labels become classes in `classes`.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsift.core.errors import InputError
from fedsift.core.evidence import NO_LABEL, Evidence, Labels, is_ambiguous
from fedsift.data.cells import BAR, YES_NO, as_numbers, as_written, folded, joined
from fedsift.data.tables import Table

MAX_CLASSES = 1000


def name_cells(table: Table, column: str) -> pd.Series:
    """Return a column of names, such as those of sites, as text."""
    cells = joined(table.cells(column))
    if cells.dtype == object and any(isinstance(cell, bytes | dict) for cell in cells):
        raise InputError(f"{table.source}: column {column!r} holds neither names nor numbers.")
    refuse_line_breaks(table, column)
    return as_written(cells)


def refuse_line_breaks(table: Table, column: str) -> None:
    """A name of several lines is the sign of a quotation mark that has swallowed rows."""
    text = table.cells(column)
    if text.dtype == object:
        text = text.where([isinstance(cell, str) for cell in text])
    broken = text.astype("string").str.strip().str.contains("\n", na=False).to_numpy(bool)
    if broken.any():
        place = table.place(int(broken.argmax()))
        raise InputError(f"{place}: {column!r} runs over several lines. Is a quote open?")


def label_type(cells: pd.Series) -> Any:
    """Say whether labels from Python are ``integer``, ``floating``, ``boolean`` or ``text``."""
    kind = pd.api.types.infer_dtype(np.asarray(cells.dropna(), object))
    return kind if kind in ("integer", "floating", "boolean") else "text"


def candidate_names(labels: pd.Series) -> pd.Series:
    """Return a name for each candidate of each cell, indexed by the cell's position."""
    labels = labels.reset_index(drop=True)
    if not any(BAR in name for name in labels.unique()):
        return labels
    return labels.str.split(BAR).explode().str.strip()


def in_order(distinct: Iterable[str]) -> list[str]:
    """Sort names: as numbers if they all are numbers, else as text."""
    ordered = sorted(distinct, key=lambda name: (name.casefold(), name))
    values, _ = as_numbers(pd.Series(ordered, dtype=object))
    if np.isnan(values).any():
        return ordered
    return [ordered[index] for index in values.argsort(kind="stable")]


def read_evidence(labels: pd.Series, classes: list[str]) -> Evidence:
    """Return the evidence for a column of label names. One that is no class is no label."""
    candidates = candidate_names(labels)
    numbered = _numbered(candidates, list(classes))
    evidence = np.zeros((len(labels), len(classes)), bool)
    known = (numbered != NO_LABEL) & (numbered < len(classes))
    evidence[candidates.index[known], numbered[known]] = True
    return np.asarray(evidence | ~evidence.any(1, keepdims=True))


def class_numbers(labels: pd.Series, known: list[str]) -> Labels:
    """Number the labels by their place in ``known``, to which any new name is appended.

    A candidate set is not one label, so it gets ``NO_LABEL``.
    """
    candidates = candidate_names(labels)
    numbered = pd.Series(_numbered(candidates, known), candidates.index)
    by_cell = numbered[numbered != NO_LABEL].groupby(level=0)
    single = by_cell.min()[by_cell.min() == by_cell.max()]
    return np.asarray(single.reindex(range(len(labels)), fill_value=NO_LABEL), np.int64)


def _numbered(labels: pd.Series, known: list[str]) -> Labels:
    places = {label_key(name): place for place, name in enumerate(known)}
    if len(known) == 2 and {*(meanings := [*map(YES_NO.get, places)])} == {"yes", "no"}:
        places = {word: meanings.index(meaning) for word, meaning in YES_NO.items()}
    places[""] = NO_LABEL
    codes, distinct = pd.factorize(labels)
    for name in distinct:
        if is_negative_code(name):  # a mark for no label, unless it is one of the classes
            places.setdefault(label_key(name), NO_LABEL)
        elif label_key(name) not in places:
            places[label_key(name)] = len(known)
            known.append(name)
    return np.asarray(np.array([places[label_key(name)] for name in distinct], np.int64)[codes])


@lru_cache(maxsize=4 * MAX_CLASSES)
def label_key(name: str) -> str:
    """Remove what does not tell classes apart: case, width, a closing full stop or ``.00``."""
    return re.sub(r"(?<![^|])([+-]?\d+)[.,]0+(?![^|])", r"\1", folded(name)).rstrip(".") or name


def is_negative_code(name: str) -> bool:
    """Say whether a label is a negative whole number, as marks for no label often are."""
    return re.fullmatch(r"-[1-9][0-9]*", label_key(name)) is not None


def given_names(evidence: Evidence, classes: list[str]) -> NDArray[np.object_]:
    """Return each row's label; for a candidate set, its names joined; for no label, nothing."""
    names = np.array(classes, dtype=object)
    given = np.where(evidence.sum(1) == 1, names[evidence.argmax(1)], "")
    if not (ambiguous := is_ambiguous(evidence)).any():
        return given
    sets, which = np.unique(evidence[ambiguous], axis=0, return_inverse=True)
    given[ambiguous] = np.array([BAR.join(names[held]) for held in sets], object)[which.ravel()]
    return given
