"""ROC-AUC, calibration and thresholds, from test rows counted by probability. Counts add up."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from fedsift.methods.neighbours import Array

Counts = NDArray[Any]
"""C × 2 × bins: for each class, the rows of other classes and then its own, by its probability."""

_REACH = 4  # the arcsinh of the most extreme log odds that are told apart
_FEW_ROWS = 10
_THRESHOLDS = (0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9)


def _probabilities(places: NDArray[Any], bins: int) -> Array:
    return np.asarray(expit(np.sinh((2 * places / bins - 1) * _REACH)))


def count_by_probability(probabilities: Array, labels: NDArray[np.int64], bins: int) -> Counts:
    counts = np.zeros((probabilities.shape[1], 2, bins), np.int64)
    places = _probabilities(np.arange(1, bins), bins).searchsorted(probabilities, "right")
    classes = np.arange(len(counts))
    np.add.at(counts, (classes, (labels[:, None] == classes).astype(int), places), 1)
    return counts


def class_figures(confusion: Counts, counts: Counts | None, classes: list[str]) -> dict[str, Any]:
    """Return result.json's figures. ``confusion`` has a last row and column for any other class."""
    right, rows, predicted = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
    aucs = [None] * len(classes) if counts is None else [roc_auc(*own) for own in counts]
    by_class = [
        {"class": name, "rows": int(rows[j]), "precision": _share(right[j], predicted[j])}
        | {"recall": _share(right[j], rows[j]), "roc_auc": aucs[j]}
        for j, name in enumerate(classes)
    ]
    known = [auc for auc in aucs if auc is not None]
    figures: dict[str, Any] = {"roc_auc": _share(sum(known), len(known)), "by_class": by_class}
    if counts is None or not known:
        return figures
    if len(classes) > 2:
        return figures | {"calibration": {"class": None, "points": _calibration(counts.sum(0))}}
    rare = int(rows[:2].argmin())
    figures["calibration"] = {"class": classes[rare], "points": _calibration(counts[rare])}
    return figures | {"thresholds": _thresholds(counts[rare])}


def _share(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def roc_auc(others: Counts, own: Counts) -> float | None:
    """Both are counts of rows, by rising score."""
    return _share(own @ (others.cumsum() - others / 2), own.sum() * others.sum())


def _calibration(counts: Counts) -> list[dict[str, Any]]:
    """Return, for each tenth of the probabilities, their mean and how often they came true.

    A tenth with few rows joins the next.
    """
    middles = _probabilities(np.arange(counts.shape[1]) + 0.5, counts.shape[1])
    tenths, rows = (10 * middles).astype(int).clip(max=9), counts.sum(0)
    for tenth in range(9):
        tenths[tenths == tenth] += rows[tenths == tenth].sum() < _FEW_ROWS
    sums = zip(
        *(np.bincount(tenths, part) for part in (rows, rows * middles, counts[1])), strict=True
    )
    return [{"predicted": p / n, "observed": true / n, "rows": int(n)} for n, p, true in sums if n]


def _thresholds(counts: Counts) -> list[dict[str, Any]]:
    edges = _probabilities(np.arange(counts.shape[1]), counts.shape[1])
    others, own = counts[:, ::-1].cumsum(1)[:, ::-1]
    return [
        {"threshold": float(edges[n]), "precision": _share(own[n], own[n] + others[n])}
        | {"recall": _share(own[n], own[0])}
        for n in np.unique(np.abs(edges[:, None] - _THRESHOLDS).argmin(0))
    ]
