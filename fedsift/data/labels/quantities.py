"""Tell a count or a measurement from classes that are named by numbers.

Only the distinct values and their frequencies are used, as no more is known of all sites' labels.
A quantity is about as often 41 as 42, and is rarely extreme. Codes lie far apart, and how often
one occurs says nothing about the next. Numbered classes run from 0 or 1 to a last one.
"""

import numpy as np
from numpy.typing import NDArray

from fedsift.data.array_types import Values

Counts = NDArray[np.int64]
"""For each distinct value, the number of rows that have it."""

MAX_GRADES = 11  # a scale from 0 to 10
_MIN_VALUES = 8  # fewer show no shape
_SMOOTH = 0.5  # the correlation between neighbours' frequencies, from which they follow a curve
_UNEVEN = 5  # the commonest value has this many times the rows of the rarest
_DENSE = 0.75  # the share of the rows whose value is one step below another
_THIN_TAIL = 0.025  # the share of the rows in the top fifth of the range
_LOW_CENTRE = 0.45  # a count's mean is below this share of its maximum, and a grade's is not
_ROWS_PER_CLASS = 5  # a mean below which values hardly repeat


def is_quantity(values: Values, counts: Counts) -> bool:
    """Say whether numbers look like a count or a measurement.

    Args:
        values: The distinct numbers, in ascending order.
        counts: How many rows have each.
    """
    if len(values) < _MIN_VALUES:
        return False
    if is_numbering(values):
        return _is_count(values, counts)
    if len(values) <= MAX_GRADES:
        return False
    hardly_repeat = np.median(counts) == 1 and counts.mean() < _ROWS_PER_CLASS
    if hardly_repeat:
        return True
    if not _is_dense(values, counts):
        return False
    if _is_smooth(counts) or _has_thin_tail(values, counts):
        return True
    is_wide = values[-1] > 2 * values[0]  # unlike the codes 101 to 120, or 250.0 to 250.9
    may_be_grades = values[0] < MAX_GRADES and (values == values.round()).all()
    return bool(is_wide and not may_be_grades)


def is_numbering(values: Values) -> bool:
    """Say whether ascending numbers are whole, start at 0 or 1, and mostly follow each other."""
    whole = (values == values.round()).all()
    return bool(whole and values[0] in (0, 1) and np.median(np.diff(values)) == 1)


def is_level(counts: Counts) -> bool:
    """Say whether all values are about equally common."""
    return bool(counts.max() < _UNEVEN * counts.min())


def _is_count(values: Values, counts: Counts) -> bool:
    """Tell a count from grades, and from classes that are numbered in order of their size."""
    if not (_is_smooth(counts) and _has_thin_tail(values, counts)):
        return False
    centre = np.average(values, weights=counts) / values[-1]
    if len(values) <= MAX_GRADES and centre > _LOW_CENTRE:
        return False
    rises_to_its_peak = counts[0] < counts.max() / 2
    ends_in_single_rows = _tail(values, counts).sum() < 2 * (values[-1] / 5)  # under two a value
    return bool(rises_to_its_peak or ends_in_single_rows)


def _is_smooth(counts: Counts) -> bool:
    """Say whether the frequencies differ widely, but little from one value to the next.

    The correlation between neighbours is estimated as 1 − r / 2. Von Neumann's ratio r is the mean
    square of the successive differences, over the variance, here of the frequencies' logarithms.
    """
    if is_level(counts):
        return False
    logs = np.log(counts)
    von_neumann_ratio = np.square(np.diff(logs)).mean() / logs.var()
    return bool(1 - von_neumann_ratio / 2 > _SMOOTH)


def _is_dense(values: Values, counts: Counts) -> bool:
    """Say whether most rows' values lie on a grid whose next point is also taken."""
    common = np.sort(values[np.argsort(-counts, kind="stable")[:MAX_GRADES]])
    for step in np.unique(np.diff(common)):
        tolerance = step / 100
        successors = values.searchsorted(values + step - tolerance).clip(max=len(values) - 1)
        has_next = np.abs(values[successors] - values - step) < tolerance
        if counts[has_next].sum() >= _DENSE * counts.sum():
            return True
    return False


def _has_thin_tail(values: Values, counts: Counts) -> bool:
    """Say whether few rows are in the top fifth of the range."""
    return bool(_tail(values, counts).sum() < _THIN_TAIL * counts.sum())


def _tail(values: Values, counts: Counts) -> Counts:
    """Return the frequencies in the top fifth of the range."""
    tail_start = values[-1] - (values[-1] - values[0]) / 5
    return np.asarray(counts[values > tail_start])
