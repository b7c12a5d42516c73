"""Marks: the labels, such as ``?`` or ``-1``, which mean that a row has no label.

Tables, files of arrays and the estimators all ask here. ``data.missing`` replaces the defaults.
"""

import re
import string
from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd

from fedsift.config.schema import DataSettings
from fedsift.core.errors import counted, some
from fedsift.data.array_types import Values
from fedsift.data.cells import ERRORS, MISSING, as_numbers, folded
from fedsift.data.labels.coding import is_negative_code, label_key

_STATA_MISSING = [f".{letter}" for letter in ("", *string.ascii_lowercase)]  # ., and .a to .z
_DEFAULT_MARKS = {*MISSING, *ERRORS, *_STATA_MISSING} - {"-"}  # "-" can be a class, beside "+"
_DOUBTFUL_WORDS = {"none", "unknown", "unlabeled", "unlabelled", "missing"}
_DOUBTFUL_NUMBER = re.compile(r"99+|255")  # as in surveys, and in segmentation masks
_MARK_REMEDY = "list the others in data.missing, or set data.missing=[]"


def is_mark(name: str, data: DataSettings) -> bool:
    """Say whether a label means no label, whatever the others are. See also `negative_marks`."""
    if data.missing is None:
        return folded(name) in _DEFAULT_MARKS
    return label_key(name) in map(label_key, data.missing)


def might_be_a_class(mark: str, data: DataSettings) -> bool:
    """Say whether a mark is only assumed to be one. ``NA`` may be Namibia, but ``?`` is no name."""
    return data.missing is None and (mark[:1].isalpha() or is_negative_code(mark))


def negative_marks(names: Collection[str], data: DataSettings, from_arrays: bool) -> list[str]:
    """Return the negative whole numbers that mean no label, such as -1, -100 and -999.

    They are classes only on a scale around zero, such as -1 and 1, or -2 to 2.

    Args:
        names: The distinct labels, of all sites.
        data: With ``data.missing``, the user has named the marks, and there are no others.
        from_arrays: For an estimator's ``y``, and an .npz or .mat file's vector. Their convention
            is scikit-learn's, by which -1 is no label even beside only 0 and 1.
    """
    negatives = sorted(filter(is_negative_code, names), key=_value, reverse=True)
    others = [name for name in names if name not in negatives]
    if data.missing is not None or not negatives:
        return []
    values, _ = as_numbers(pd.Series(others, dtype=object))
    if np.isnan(values).any():
        return negatives

    on_scale = _negatives_on_scale(negatives, values, from_arrays)
    if len(others) + len(on_scale) < 2:  # there would be too few classes without the negatives
        return []
    return [name for name in negatives if name not in on_scale]


def _negatives_on_scale(negatives: list[str], others: Values, from_arrays: bool) -> list[str]:
    """Return the negative labels that continue the scale of the other labels.

    Args:
        negatives: The negative whole numbers, in descending order.
        others: The values of all other labels.
        from_arrays: As for `negative_marks`.
    """
    # Walk down from zero, in steps no longer than those between the other classes.
    longest_step = np.diff(np.sort(np.append(others, 0))).max(initial=1)
    on_scale = []
    lowest = 0
    for name in negatives:
        if lowest - _value(name) <= longest_step:
            on_scale.append(name)
            lowest = _value(name)

    if len(on_scale) == 1 and len(others) > 1:
        is_lopsided = others.min() >= 0 and others.max() > -lowest  # such as -1 beside 0, 1 and 2
        if is_lopsided or (from_arrays and lowest == -1):
            return []
    return on_scale


def _value(name: str) -> int:
    return int(label_key(name))


def marks_note(marks: Mapping[str, int], column: str, remedy: str = _MARK_REMEDY) -> list[str]:
    """Return a note that counts the rows with each mark, if there are any.

    Args:
        marks: The number of rows with each mark.
        column: Where the labels are.
        remedy: What the user can do if a mark is a class.
    """
    if not marks:
        return []
    entries = [f"{name!r} ({counted(count, 'row')})" for name, count in sorted(marks.items())]
    listed = some(entries, 30)
    return [f"In {column!r}, these are read as no label: {listed}. If one is a class, {remedy}."]


def kept_marks_note(marks: Collection[str], data: DataSettings) -> list[str]:
    """Return a note on the marks that corrected.csv does not overwrite, if there are any."""
    kept = [repr(mark) for mark in sorted(marks) if might_be_a_class(mark, data)]
    if not kept:
        return []
    return [
        f"corrected.csv keeps {some(kept, 30)}, which might be a class. To have such cells "
        "filled, list every mark for no label in data.missing."
    ]


def doubtful_classes_note(classes: list[str], column: str, data: DataSettings) -> list[str]:
    """Return a note on the classes that are often a mark for no label, if there are any."""
    if data.missing is not None or len(classes) <= 2:
        return []
    keys = set(map(label_key, classes))
    doubtful = []
    for name in classes:
        key = label_key(name)
        stands_apart = _DOUBTFUL_NUMBER.fullmatch(key) and str(int(key) - 1) not in keys
        if key in _DOUBTFUL_WORDS or stands_apart or is_negative_code(name):
            doubtful.append(repr(name))
    if not doubtful:
        return []
    return [
        f"In {column!r}, these are read as classes: {some(doubtful)}. If one means no label, "
        "list it in data.missing."
    ]
