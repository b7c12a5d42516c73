"""Find the classes among the labels of all sites, or refuse labels that are no classes."""

import re
from collections import Counter
from collections.abc import Mapping

import numpy as np
import pandas as pd

from fedsift.config.schema import DataSettings
from fedsift.core.errors import InputError, counted, nearest, some
from fedsift.core.notes import add_note, add_notes, notes_so_far
from fedsift.data.array_types import Values
from fedsift.data.cells import YES_NO, as_numbers
from fedsift.data.labels.coding import (
    MAX_CLASSES,
    candidate_names,
    class_numbers,
    in_order,
    is_negative_code,
    label_key,
)
from fedsift.data.labels.label_marks import (
    doubtful_classes_note,
    kept_marks_note,
    marks_note,
    negative_marks,
)
from fedsift.data.labels.quantities import MAX_GRADES, is_level, is_numbering, is_quantity

_LIST_SEPARATORS = ";,# "
_OTHER_JOINERS = "/+&"  # which real classes have too, such as the grade 3+4 and the genotype A/G
_MOSTLY_LISTS = 0.25  # if this share of the distinct labels are lists, they are not typing errors
_FEW_CLASSES = 20  # so many are allowed, however few the rows


def count_labels(labels: pd.Series, column: str) -> Counter[str]:
    """Return how often each name occurs among a site's labels, for the server.

    Raises:
        InputError: If the names are too many to be classes. Their counts would give the cells away.
    """
    labels = candidate_names(labels)
    counts = Counter(labels[labels != ""].value_counts().to_dict())
    keys = set(map(label_key, counts)) - {"-1"}  # which usually means no label
    _check_class_count(len(keys), counts.total(), column)
    return counts


def find_classes(
    counts: Counter[str], marks: Counter[str], column: str, data: DataSettings
) -> list[str]:
    """Return the classes in order, each in its most common spelling.

    Notes say what was merged or taken for no label, and what is in doubt.

    Args:
        counts: The sum of the sites' `count_labels`.
        marks: The sum of their `LabelColumn.marks`.
        column: The name of the labels' column or array.
        data: The keys ``missing``, ``label-kind`` and ``path``.

    Raises:
        InputError: If the labels are a quantity or lists, or make too few or too many classes.
    """
    row_counts, merged = _merge_spellings(counts)
    negatives = negative_marks(row_counts, data, from_arrays=not data.is_table())
    marks = marks + Counter({name: row_counts.pop(name) for name in negatives})
    classes = in_order(row_counts)
    add_notes(marks_note(marks, column))
    if merged:
        add_note(f"These labels are read as others: {some(merged, 30)}.")
    if len(classes) < 2:
        problem = f"data.label: {column!r} needs two or more classes; it has {classes}."
        raise InputError(" ".join([problem, *notes_so_far()]))
    if data.is_table():  # a graph may have as few labels as classes
        _check_class_count(len(classes), counts.total(), column)
        add_notes(kept_marks_note(marks, data))
    add_notes(doubtful_classes_note(classes, column, data))
    if data.label_kind == "auto":
        if looks_like_a_quantity(row_counts):
            subject = f"data.label: {column!r}"
            raise quantity_error(subject, len(classes), "set data.label-kind=classes")
        add_notes(_unordered_note(row_counts, column))
        add_notes(_check_joined(classes, column))
    return classes


def without_open_set(classes: list[str], open_set: float | tuple[str, ...] | None) -> list[str]:
    """Return the label set: the classes, less those that ``noise.open-set`` takes out.

    Args:
        classes: The data's classes, in order.
        open_set: The names of some classes, or a share that stands for the last ones.

    Raises:
        InputError: A name is no class, or fewer than two classes would remain.
    """
    if not open_set:
        return classes
    if isinstance(open_set, tuple):
        numbers = class_numbers(pd.Series(open_set), classes).tolist()
        for name, number in zip(open_set, numbers, strict=True):
            if not 0 <= number < len(classes):
                hint = nearest(name, classes)
                raise InputError(f"noise.open-set: no class is called {name!r}. {hint}")
        outside = [classes[number] for number in sorted(set(numbers))]
    else:
        outside_count = max(1, round(open_set * len(classes)))
        outside = classes[-outside_count:]
    inside = [name for name in classes if name not in outside]
    if len(inside) < 2:
        raise InputError(
            f"noise.open-set takes {len(outside)} of {len(classes)} classes, but two must remain."
        )
    add_note(f"Classes outside the label set, and never tested: {some(map(repr, outside))}.")
    return inside


def looks_like_a_quantity(row_counts: Mapping[str, int]) -> bool:
    """Say whether labels, with the number of rows that have each, are a count or a measurement."""
    values = _as_numbers(list(row_counts))
    if values is None:
        return False
    order = values.argsort()
    return is_quantity(values[order], np.array(list(row_counts.values()))[order])


def quantity_error(subject: str, values: int, remedy: str) -> InputError:
    """Return the refusal of a quantity. ``remedy`` is how to say that it holds classes."""
    return InputError(
        f"{subject} looks like a count or a measurement, with {values:,} values. fedsift predicts "
        "classes, and knows no order among them: group the values into a few ranges. If each "
        f"number is a class, {remedy}."
    )


def _as_numbers(names: list[str]) -> Values | None:
    """Return the names as numbers, or None if some are words or codes.

    Only codes are written as 007, or as 2.1 beside 2.10.
    """
    values, _ = as_numbers(pd.Series(names, dtype=object))
    is_padded = any(re.match(r"0\d", name) for name in names)
    if np.isnan(values).any() or is_padded or len(set(values)) < len(values):
        return None
    return values


def _unordered_note(row_counts: Mapping[str, int], column: str) -> list[str]:
    """Return a note if the classes are many numbers that might yet be a quantity.

    Not every quantity can be told from codes, or from numbered classes of unequal sizes.
    """
    values = _as_numbers(list(row_counts))
    if values is None or len(values) <= MAX_GRADES:
        return []
    if is_numbering(np.sort(values)) and is_level(np.array(list(row_counts.values()))):
        return []
    return [
        f"The {len(values):,} numbers in {column!r} are read as classes, without any order. If "
        "they are a count or a measurement, group them into a few ranges first."
    ]


def _merge_spellings(counts: Counter[str]) -> tuple[Counter[str], list[str]]:
    """Return each label's count under its commonest spelling, and a phrase for each merger."""
    commonest_first = sorted(counts, key=lambda name: (-counts[name], name))
    keys = {name: label_key(name) for name in commonest_first}
    words = {key for key in keys.values() if not is_negative_code(key)}
    if words <= YES_NO.keys():
        keys = {name: YES_NO.get(key, key) for name, key in keys.items()}
    # Whole numbers get a .0 from programs that store them beside missing values.
    all_whole = all(re.fullmatch(r"[+-]?\d+(\.0)?", name) for name in keys)

    spellings: dict[str, str] = {}
    row_counts = Counter[str]()
    merged = []
    for name, key in keys.items():
        shortest = name.removesuffix(".0") if all_whole else name
        spelling = spellings.setdefault(key, shortest)
        row_counts[spelling] += counts[name]
        if spelling != name:
            merged.append(f"{name!r} as {spelling!r} ({counted(counts[name], 'row')})")
    return row_counts, merged


def _check_joined(classes: list[str], column: str) -> list[str]:
    """Refuse labels of which many are lists, such as ``cat;dog``. Return notes on a few."""
    notes = []
    for separator in _LIST_SEPARATORS + _OTHER_JOINERS:
        joined = _joined_names(classes, separator)
        many = len(joined) >= max(2, _MOSTLY_LISTS * len(classes))
        if many and separator in _LIST_SEPARATORS:
            raise InputError(
                f"data.label: {len(joined):,} of the {len(classes):,} values in {column!r} are "
                f"lists with {separator!r} between their items, such as tags or several people's "
                f"answers. If exactly one item of each is true, set data.candidates='{separator}'. "
                "If each list is a class of its own, set data.label-kind=classes."
            )
        if joined and separator != " ":
            notes.append(
                f"These are read as classes of their own: {some(map(repr, joined))}. If each lists "
                f"the classes that a row may have, set data.candidates='{separator}'."
            )
    return notes


def _joined_names(classes: list[str], separator: str) -> list[str]:
    """Return the names whose every piece also stands alone, or both first and later in a name."""
    pieces_of = {name: [label_key(piece) for piece in name.split(separator)] for name in classes}
    alone = {pieces[0] for pieces in pieces_of.values() if len(pieces) == 1}
    first = {pieces[0] for pieces in pieces_of.values()}
    later = {piece for pieces in pieces_of.values() for piece in pieces[1:]}
    items = alone | (first & later)
    return [
        name for name, pieces in pieces_of.items() if len(pieces) > 1 and items.issuperset(pieces)
    ]


def _check_class_count(values: int, rows: int, column: str) -> None:
    """Refuse a number of distinct values that is too large for classes in this many rows."""
    if values > min(MAX_CLASSES, max(_FEW_CLASSES, rows // 2)):
        raise InputError(
            f"data.label: {column!r} has {values:,} values in {rows:,} rows, so it does not look "
            "like classes, but like a measurement, a count or an identifier. The limit is "
            f"{MAX_CLASSES:,} classes, and half of the rows."
        )
