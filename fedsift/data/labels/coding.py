"""Turn labels into evidence and class numbers, and back, keeping the user's names.

A column becomes labels in `label_cells`, and all sites' labels become classes in `classes`.
"""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
import pandas as pd

from fedsift.core.evidence import NO_LABEL, Evidence, Labels, is_ambiguous
from fedsift.data.array_types import Names
from fedsift.data.cells import BAR, YES_NO, as_numbers, folded

MAX_CLASSES = 1000

# A whole number that is written with decimals, such as 3.00, alone or between bars.
_WHOLE_WITH_ZEROS = re.compile(r"(?<![^|])([+-]?\d+)[.,]0+(?![^|])")


@lru_cache(maxsize=4 * MAX_CLASSES)
def label_key(name: str) -> str:
    """Remove what does not tell classes apart: case, width, a closing full stop or ``.00``."""
    key = _WHOLE_WITH_ZEROS.sub(r"\1", folded(name)).rstrip(".")
    return key or name


def is_negative_code(name: str) -> bool:
    """Say whether a label is a negative whole number, as marks for no label often are."""
    return re.fullmatch(r"-[1-9][0-9]*", label_key(name)) is not None


def in_order(distinct: Iterable[str]) -> list[str]:
    """Sort names: as numbers if they all are numbers, else as text."""
    ordered = sorted(distinct, key=lambda name: (name.casefold(), name))
    values, _ = as_numbers(pd.Series(ordered, dtype=object))
    if np.isnan(values).any():
        return ordered
    return [ordered[index] for index in values.argsort(kind="stable")]


def candidate_names(labels: pd.Series) -> pd.Series:
    """Return a name for each candidate of each label, indexed by the label's position."""
    labels = labels.reset_index(drop=True)
    if not any(BAR in name for name in labels.unique()):
        return labels
    return labels.str.split(BAR).explode().str.strip()


def read_evidence(labels: pd.Series, classes: Sequence[str]) -> Evidence:
    """Return the n × C evidence for n labels. A name that is no class counts for nothing."""
    candidates = candidate_names(labels)
    numbers, _ = _number_names(candidates, classes)
    is_class = (numbers != NO_LABEL) & (numbers < len(classes))
    evidence = np.zeros((len(labels), len(classes)), bool)
    evidence[candidates.index[is_class], numbers[is_class]] = True
    is_unlabelled = ~evidence.any(1, keepdims=True)
    return np.asarray(evidence | is_unlabelled)


def number_labels(labels: pd.Series, classes: Sequence[str]) -> tuple[Labels, list[str]]:
    """Number n labels by the classes, and go on counting for names that are no class.

    Returns:
        The n numbers, and the names that they index: the classes, and then the new names. An
        empty label gets ``NO_LABEL``, as does a candidate set, which is not one label.
    """
    candidates = candidate_names(labels)
    numbers, names = _number_names(candidates, classes)
    numbered = pd.Series(numbers, candidates.index)
    by_row = numbered[numbered != NO_LABEL].groupby(level=0)
    lowest = by_row.min()
    single = lowest[lowest == by_row.max()]
    return np.asarray(single.reindex(range(len(labels)), fill_value=NO_LABEL), np.int64), names


def class_numbers(labels: pd.Series, classes: Sequence[str]) -> Labels:
    """Return only the numbers of `number_labels`. One of C or more is that of no class."""
    numbers, _ = number_labels(labels, classes)
    return numbers


def given_names(evidence: Evidence, classes: list[str]) -> Names:
    """Return each row's given label as text: a class, candidates with bars between, or ``""``."""
    class_names = np.array(classes, dtype=object)
    given = np.where(evidence.sum(1) == 1, class_names[evidence.argmax(1)], "")
    has_set = is_ambiguous(evidence)
    if has_set.any():
        sets, set_of_row = np.unique(evidence[has_set], axis=0, return_inverse=True)
        set_names = np.array([BAR.join(class_names[members]) for members in sets], object)
        given[has_set] = set_names[set_of_row.ravel()]
    return given


def _number_names(names: pd.Series, classes: Sequence[str]) -> tuple[Labels, list[str]]:
    """Do what `number_labels` does, for single names."""
    all_names = list(classes)
    number_by_key = _class_number_by_key(classes)
    number_by_key[""] = NO_LABEL
    codes, distinct = pd.factorize(names)
    for name in distinct:
        key = label_key(name)
        if key in number_by_key:
            continue
        if is_negative_code(name):  # as it is none of the classes, it is a mark for no label
            number_by_key[key] = NO_LABEL
        else:
            number_by_key[key] = len(all_names)
            all_names.append(name)
    numbers = np.array([number_by_key[label_key(name)] for name in distinct], np.int64)
    return np.asarray(numbers[codes]), all_names


def _class_number_by_key(classes: Sequence[str]) -> dict[str, int]:
    """Map each class's `label_key` to its number. Yes and no go by all their spellings."""
    keys = [label_key(name) for name in classes]
    meanings = [YES_NO.get(key) for key in keys]
    if len(classes) == 2 and set(meanings) == {"yes", "no"}:
        return {word: meanings.index(meaning) for word, meaning in YES_NO.items()}
    return {key: number for number, key in enumerate(keys)}
