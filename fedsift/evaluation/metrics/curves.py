"""ROC-AUC, average precision, calibration and thresholds, from rows counted by their scores.

Counts add up over sites, so no single row's probability need leave its site. The bins are evenly
spaced in the arcsinh of the log odds, which tells probabilities apart near 0 and 1 as well.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from fedsift.core.arrays import FloatArray

Counts = NDArray[Any]
"""Numbers of rows. Those by probability are C × 2 × bins: for each class, its negative rows (those
of other classes) and then its positive rows, in bins of the probability given to that class."""

_MAX_ARCSINH = 4  # of the most extreme log odds that are told apart
_MIN_CALIBRATION_ROWS = 10  # for one point of the calibration curve
_THRESHOLDS = (0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9)


def count_by_probability(probabilities: FloatArray, labels: NDArray[np.int64], bins: int) -> Counts:
    """Count rows into C × 2 × bins `Counts`, given their n × C probabilities and n labels."""
    class_count = probabilities.shape[1]
    classes = np.arange(class_count)
    inner_edges = _probabilities_at(np.arange(1, bins), bins)
    bin_indices = inner_edges.searchsorted(probabilities, "right")
    is_positive = labels[:, None] == classes
    counts = np.zeros((class_count, 2, bins), np.int64)
    np.add.at(counts, (classes, is_positive.astype(int), bin_indices), 1)
    return counts


def class_figures(confusion: Counts, counts: Counts | None, classes: list[str]) -> dict[str, Any]:
    """Return result.json's ``roc_auc``, ``by_class``, ``calibration`` and ``thresholds``.

    Args:
        confusion: (C + 1) × (C + 1) rows by label and prediction; the last is any other class.
        counts: From `count_by_probability`. Without them, there are only precisions and recalls.
        classes: The C names. Of two, calibration and thresholds are those of the rarer class. With
            more, calibration is pooled over the classes, and there are no thresholds.
    """
    hits = confusion.diagonal()
    rows = confusion.sum(1)
    predictions = confusion.sum(0)
    by_class: list[dict[str, Any]] = [
        {
            "class": name,
            "rows": int(rows[label]),
            "precision": _ratio(hits[label], predictions[label]),
            "recall": _ratio(hits[label], rows[label]),
            "roc_auc": None if counts is None else roc_auc(*counts[label]),
        }
        for label, name in enumerate(classes)
    ]
    aucs = [entry["roc_auc"] for entry in by_class if entry["roc_auc"] is not None]
    figures: dict[str, Any] = {"roc_auc": _ratio(sum(aucs), len(aucs)), "by_class": by_class}
    if counts is None or not aucs:
        return figures

    if len(classes) > 2:
        figures["calibration"] = {"class": None, "points": _calibration(counts.sum(0))}
    else:
        rarer = int(rows[:2].argmin())
        figures["calibration"] = {"class": classes[rarer], "points": _calibration(counts[rarer])}
        figures["thresholds"] = _thresholds(counts[rarer])
    return figures


def ranking_metrics(positive: NDArray[np.bool_], scores: FloatArray) -> dict[str, float]:
    """Return the AUROC and the average precision of n scores. Both kinds of row must occur.

    Rows with equal scores pass a threshold together. The figures equal scikit-learn's, whose
    import would take longer than scoring a million rows.
    """
    _, ranks = np.unique(scores, return_inverse=True)
    rows = np.bincount(ranks)
    positives = np.bincount(ranks[positive], minlength=len(rows))
    auroc = roc_auc(rows - positives, positives)
    assert auroc is not None
    precisions = positives[::-1].cumsum() / rows[::-1].cumsum()  # from the highest threshold down
    average_precision = float(positives[::-1] @ precisions / positives.sum())
    return {"auroc": auroc, "average_precision": average_precision}


def roc_auc(negatives: Counts, positives: Counts) -> float | None:
    """Return the probability that a positive row outranks a negative one; a tie counts half.

    Both arguments count rows by rising score. The result is None if either has no rows.
    """
    negatives_below = negatives.cumsum() - negatives / 2
    return _ratio(positives @ negatives_below, positives.sum() * negatives.sum())


def _calibration(counts: Counts) -> list[dict[str, Any]]:
    """Return, for each tenth of the probabilities, their mean and how often they came true.

    ``counts`` is 2 × bins. A tenth with few rows joins the next.
    """
    bins = counts.shape[1]
    centres = _probabilities_at(np.arange(bins) + 0.5, bins)
    rows = counts.sum(0)
    tenths = (10 * centres).astype(int).clip(max=9)
    for tenth in range(9):
        in_tenth = tenths == tenth
        if rows[in_tenth].sum() < _MIN_CALIBRATION_ROWS:
            tenths[in_tenth] += 1

    row_counts = np.bincount(tenths, rows)
    probability_sums = np.bincount(tenths, rows * centres)
    positive_counts = np.bincount(tenths, counts[1])
    return [
        {"predicted": predicted / count, "observed": observed / count, "rows": int(count)}
        for count, predicted, observed in zip(
            row_counts, probability_sums, positive_counts, strict=True
        )
        if count
    ]


def _thresholds(counts: Counts) -> list[dict[str, Any]]:
    """Return the precision, the recall and their counts at each of `_THRESHOLDS`.

    ``counts`` is 2 × bins. Each threshold moves to the nearest edge of a bin.

    ``expected_recall`` uses no label. It counts a row of probability p as p of a positive row, so
    it is Σ p over the rows that reach the threshold, divided by Σ p over all. That is the recall
    of the true class if the probabilities are calibrated to it, however wrong the labels are.
    """
    bins = counts.shape[1]
    edges = _probabilities_at(np.arange(bins), bins)
    centres = _probabilities_at(np.arange(bins) + 0.5, bins)
    by_bin = np.vstack([counts, counts.sum(0) * centres])
    false_alarms, hits, expected = by_bin[:, ::-1].cumsum(1)[:, ::-1]  # from each edge up
    nearest_edges = np.unique(np.abs(edges[:, None] - _THRESHOLDS).argmin(0))
    return [
        {
            "threshold": float(edges[edge]),
            "precision": _ratio(hits[edge], hits[edge] + false_alarms[edge]),
            "recall": _ratio(hits[edge], hits[0]),
            "found": int(hits[edge]),
            "missed": int(hits[0] - hits[edge]),
            "false_alarms": int(false_alarms[edge]),
            "expected_recall": _ratio(expected[edge], expected[0]),
        }
        for edge in nearest_edges
    ]


def _probabilities_at(positions: NDArray[Any], bins: int) -> FloatArray:
    """Return the probabilities at positions from 0 to ``bins``. Bin i spans i to i + 1."""
    log_odds = np.sinh((2 * positions / bins - 1) * _MAX_ARCSINH)
    return np.asarray(expit(log_odds))


def _ratio(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None
