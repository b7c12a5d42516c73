"""Turn a column of labels into class numbers, keeping the user's names."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsift.core.errors import InputError
from fedsift.core.evidence import NO_LABEL, Evidence, Labels, is_ambiguous
from fedsift.data.cells import BAR, folded, joined, names, numbers
from fedsift.data.tables import Table

MAX_CLASSES = 1000


def label_names(table: Table, column: str) -> pd.Series:
    """Return a column of labels or sites as tidy text."""
    cells = joined(table.cells(column))
    if cells.dtype == object and any(isinstance(cell, bytes | dict) for cell in cells):
        raise InputError(f"{table.source}: column {column!r} holds neither names nor numbers.")
    broken = cells.astype("string").str.strip().str.contains("\n", na=False).to_numpy(bool)
    if broken.any():
        place = table.place(int(broken.argmax()))
        raise InputError(f"{place}: {column!r} runs over several lines. Is a quote open?")
    return names(cells)


def candidate_names(labels: pd.Series) -> pd.Series:
    """Return a name for each candidate of each cell, indexed by the cell's position."""
    labels = labels.reset_index(drop=True)
    if not any(BAR in name for name in labels.unique()):
        return labels
    return names(labels.str.split(BAR).explode())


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
    _check_class_count(len(set(map(_key, counts)) - {"-1"}), counts.total(), column)
    return counts


def find_classes(counts: Counter[str], column: str, notes: list[str]) -> list[str]:
    """Return the classes among the sites' summed counts, each in its most common spelling."""
    spellings: dict[str, str] = {}
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        if spellings.setdefault(_key(name), name) != name:
            notes.append(f"The label {name!r} is read as {spellings[_key(name)]!r}.")
    classes = in_order(spellings.values())
    if "-1" in classes:
        values, _ = numbers(pd.Series([name for name in classes if name != "-1"], dtype=object))
        # -1 is a class on a scale around zero, such as -1 and 1, or -2 to 2.
        if np.isnan(values).any() or (len(values) > 1 and values.min() >= 0 and values.max() > 1):
            classes.remove("-1")
            notes.append(f"In {column!r}, -1 is read as no label.")
        elif len(classes) > 2:
            notes.append(f"In {column!r}, -1 is read as a class. Leave a cell empty for no label.")
    if len(classes) < 2:
        raise InputError(f"data.label: {column!r} needs two or more classes; it has {classes}.")
    _check_class_count(len(classes), counts.total(), column)
    return classes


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
    places = {_key(name): place for place, name in enumerate(known)}
    places[""] = NO_LABEL
    places.setdefault("-1", NO_LABEL)
    codes, distinct = pd.factorize(labels)
    for name in distinct:
        if _key(name) not in places:
            places[_key(name)] = len(known)
            known.append(name)
    return np.asarray(np.array([places[_key(name)] for name in distinct], np.int64)[codes])


def _key(name: str) -> str:
    """Remove what does not tell classes apart: case, letter width, and a closing full stop."""
    return folded(name).rstrip(".") or name


def given_names(evidence: Evidence, classes: list[str]) -> NDArray[np.object_]:
    """Return each row's label; for a candidate set, its names joined; for no label, nothing."""
    names = np.array(classes, dtype=object)
    given = np.where(evidence.sum(1) == 1, names[evidence.argmax(1)], "")
    ambiguous = is_ambiguous(evidence)
    sets, which = np.unique(evidence[ambiguous], axis=0, return_inverse=True)
    given[ambiguous] = np.array([BAR.join(names[held]) for held in sets], object)[which.ravel()]
    return given
