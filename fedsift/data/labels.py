"""Turn a column of labels into class numbers, keeping the user's names."""

import re
import string
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsift.config.schema import DataSettings
from fedsift.core.errors import InputError, some
from fedsift.core.evidence import NO_LABEL, Evidence, Labels, is_ambiguous
from fedsift.data.cells import BAR, ERRORS, MISSING, YES_NO, folded, joined, numbers, spelled
from fedsift.data.tables import Table

MAX_CLASSES = 1000

_STATA = [f".{letter}" for letter in ("", *string.ascii_lowercase)]
_NO_LABEL = {*MISSING, *ERRORS, *_STATA} - {"-"}  # "-" can be a class, beside "+"
_JOINERS = "#;,/+&"


def name_cells(table: Table, column: str) -> pd.Series:
    """Return a column of labels or sites as text."""
    cells = joined(table.cells(column))
    if cells.dtype == object and any(isinstance(cell, bytes | dict) for cell in cells):
        raise InputError(f"{table.source}: column {column!r} holds neither names nor numbers.")
    refuse_line_breaks(table, column)
    return spelled(cells)


def refuse_line_breaks(table: Table, column: str) -> None:
    """A name of several lines is the sign of a quotation mark that has swallowed rows."""
    text = table.cells(column)
    if text.dtype == object:
        text = text.where([isinstance(cell, str) for cell in text])
    broken = text.astype("string").str.strip().str.contains("\n", na=False).to_numpy(bool)
    if broken.any():
        place = table.place(int(broken.argmax()))
        raise InputError(f"{place}: {column!r} runs over several lines. Is a quote open?")


def read_labels(cells: pd.Series, data: DataSettings) -> tuple[pd.Series, Counter[str]]:
    """Return `spelled` cells as labels, and count each spelling that was taken for no label.

    Candidates are joined by bars. If all cells are lists of 0 and 1, the ones name classes.
    """
    codes, distinct = pd.factorize(cells)
    missing = _NO_LABEL if data.missing is None else set(map(folded, data.missing))
    sets = [cell.replace(data.candidates or BAR, BAR).split(BAR) for cell in distinct]
    marks, rows = Counter[str](), np.bincount(codes)
    for place, names in enumerate(sets):
        names = [name.strip() for name in names if name.strip()]
        marks.update({name: int(rows[place]) for name in names if folded(name) in missing})
        sets[place] = [name for name in names if name not in marks]
    widths = {len(names) for names in sets if names}
    if len(widths) == 1 < min(widths) and {label_key(n) for s in sets for n in s} == {"0", "1"}:
        sets = [[str(j) for j, name in enumerate(s) if label_key(name) == "1"] for s in sets]
    return pd.Series(np.array([*map(BAR.join, sets)], object)[codes], dtype=object), marks


def label_type(cells: pd.Series) -> Any:
    """Say whether labels from Python are ``integer``, ``floating``, ``boolean`` or ``text``."""
    kind = pd.api.types.infer_dtype(np.asarray(cells.dropna(), object))
    return kind if kind in ("integer", "floating", "boolean") else "text"


def marks_note(marks: Mapping[str, int], column: str) -> list[str]:
    if not marks:
        return []
    counted = some((f"{name!r} ({count:,} rows)" for name, count in sorted(marks.items())), 30)
    return [
        f"In {column!r}, these are read as no label: {counted}. If one is a class, list the "
        "others in data.missing, or set data.missing=[]."
    ]


def candidate_names(labels: pd.Series) -> pd.Series:
    """Return a name for each candidate of each cell, indexed by the cell's position."""
    labels = labels.reset_index(drop=True)
    if not any(BAR in name for name in labels.unique()):
        return labels
    return labels.str.split(BAR).explode().str.strip()


def in_order(distinct: Iterable[str]) -> list[str]:
    """Sort names: as numbers if they all are numbers, else as text."""
    ordered = sorted(distinct, key=lambda name: (name.casefold(), name))
    values, _ = numbers(pd.Series(ordered, dtype=object))
    if np.isnan(values).any():
        return ordered
    return [ordered[index] for index in values.argsort(kind="stable")]


def count_labels(labels: pd.Series, column: str) -> Counter[str]:
    """Return how often each name occurs. If they are no classes, that would give the cells away."""
    labels = candidate_names(labels)
    counts = Counter(labels[labels != ""].value_counts().to_dict())
    _check_class_count(len(set(map(label_key, counts)) - {"-1"}), counts.total(), column)
    return counts


def find_classes(
    counts: Counter[str], column: str, notes: list[str], data: DataSettings
) -> list[str]:
    """Return the classes among the sites' summed counts, each in its most common spelling."""
    keys = {name: label_key(name) for name in sorted(counts, key=lambda n: (-counts[n], n))}
    if set(keys.values()) <= YES_NO.keys():
        keys = {name: YES_NO[key] for name, key in keys.items()}
    # Whole numbers get a .0 from programs that store them beside missing values.
    whole = all(re.fullmatch(r"[+-]?\d+(\.0)?", name) for name in keys)
    spellings: dict[str, str] = {}
    for name, key in keys.items():
        spellings.setdefault(key, name.removesuffix(".0") if whole else name)
    if merged := [
        f"{name!r} as {spellings[key]!r} ({counts[name]:,} rows)"
        for name, key in keys.items()
        if spellings[key] != name
    ]:
        notes.append(f"These labels are read as others: {some(merged, 30)}.")
    classes = in_order(spellings.values())
    if "-1" in spellings and data.missing is None:
        name = spellings["-1"]
        values, _ = numbers(pd.Series([other for other in classes if other != name], dtype=object))
        # -1 is a class on a scale around zero, such as -1 and 1, or -2 to 2.
        if np.isnan(values).any() or (len(values) > 1 and values.min() >= 0 and values.max() > 1):
            classes.remove(name)
            notes += marks_note({name: sum(counts[n] for n in keys if keys[n] == "-1")}, column)
        elif len(classes) > 2:
            notes.append(f"In {column!r}, -1 is read as a class. data.missing=-1 makes it none.")
    if len(classes) < 2:
        raise InputError(
            " ".join(
                [f"data.label: {column!r} needs two or more classes; it has {classes}.", *notes]
            )
        )
    _check_class_count(len(classes), counts.total(), column)
    notes += _joined_notes(classes)
    return classes


def _joined_notes(classes: list[str]) -> Iterable[str]:
    known = set(map(label_key, classes))
    for mark in _JOINERS:
        pieces = {name: set(map(label_key, name.split(mark))) for name in classes if mark in name}
        if names := [repr(name) for name, found in pieces.items() if found <= known]:
            yield (
                f"These are read as classes of their own: {some(names)}. If each lists the "
                f"classes that a row may have, set data.candidates='{mark}'."
            )


def _check_class_count(values: int, rows: int, column: str) -> None:
    if values > min(MAX_CLASSES, max(20, rows // 2)):
        raise InputError(
            f"data.label: {column!r} has {values:,} values in {rows:,} rows, so it "
            f"does not look like classes. The limit is {MAX_CLASSES:,}, and half of the rows."
        )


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
