"""Figures of a model on test rows that still mean something where a class is rare."""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from fedsift.core.arrays import FloatArray
from fedsift.core.evidence import Labels
from fedsift.evaluation.metrics.curves import Counts, ranking_metrics

MIN_TEST_ROWS = 20  # for any figure on probabilities; totals over fewer would show single rows
DECIMALS = 4  # of a figure that leaves a site; further digits would tell only of single rows
COARSE_BINS = 32  # of probability, as deployed sites count; finer ones would show single rows

Z_95 = 1.96  # standard deviations, to each side of a 95% interval
_MIN_MINORITY_ROWS = 30  # outside the commonest class, to conclude that nothing was learned


def brier_scores(probabilities: FloatArray, labels: Labels) -> FloatArray:
    """Return each row's Σ (pⱼ − yⱼ)², halved for two classes, as scikit-learn does.

    Args:
        probabilities: n × C.
        labels: n. One of C or more is a class that the model lacks, and gives no probability.
    """
    class_count = probabilities.shape[1]
    is_label = labels[:, None] == np.arange(class_count)
    squares = np.square(probabilities - is_label).sum(1) + (labels >= class_count)
    return np.asarray(squares / 2 if class_count == 2 else squares)


def mean_roc_auc(probabilities: FloatArray, labels: Labels, min_rows: int) -> float | None:
    """Return the mean ROC-AUC of each class against the rest, or None if no class has one.

    A class counts if it and the rest each have ``min_rows``. With one row, the figure would be
    that row's rank.
    """
    aucs = []
    for label in range(probabilities.shape[1]):
        is_class = labels == label
        if min(is_class.sum(), (~is_class).sum()) >= min_rows:
            aucs.append(ranking_metrics(is_class, probabilities[:, label])["auroc"])
    return round(float(np.mean(aucs)), DECIMALS) if aucs else None


def share_interval(hits: float, rows: float) -> tuple[float, float]:
    """Return the 95% interval of Agresti and Coull for the share hits / rows."""
    centre = (hits + 2) / (rows + 4)
    margin = Z_95 * math.sqrt(centre * (1 - centre) / (rows + 4))
    return max(centre - margin, 0.0), min(centre + margin, 1.0)


class SiteScores(NamedTuple):
    """A model's scores on one site's test rows, as the few rounded totals that may leave the site.

    Attributes:
        rows: The number of test rows.
        brier: The mean of `brier_scores`.
        roc_auc: From `mean_roc_auc`.
        predicted: Of two classes, the mean probability of the second; else the mean confidence.
        observed_rows: Of two classes, the rows of the second; else the rows predicted correctly.
    """

    rows: int
    brier: float
    roc_auc: float | None
    predicted: float
    observed_rows: int

    @classmethod
    def of(cls, probabilities: FloatArray, labels: Labels, min_class_rows: int) -> Self | None:
        """Score n × C probabilities against n labels. Return None for very few rows."""
        if len(labels) < MIN_TEST_ROWS:
            return None
        if probabilities.shape[1] == 2:
            predicted = probabilities[:, 1]
            observed = labels == 1
        else:
            predicted = probabilities.max(1)
            observed = labels == probabilities.argmax(1)
        return cls(
            rows=len(labels),
            brier=round(float(brier_scores(probabilities, labels).mean()), DECIMALS),
            roc_auc=mean_roc_auc(probabilities, labels, min_class_rows),
            predicted=round(float(predicted.mean()), DECIMALS),
            observed_rows=int(observed.sum()),
        )

    def figures(self, classes: list[str], confusion: list[list[int]]) -> dict[str, Any]:
        """Return a site's figures in result.json.

        Args:
            classes: The C names.
            confusion: All sites' test rows, C × C by label and prediction. Of two classes, the
                calibration is that of the one which is rarer there.
        """
        name = None
        predicted = self.predicted
        observed_rows = self.observed_rows
        if len(classes) == 2:
            name = classes[1]
            if sum(confusion[0]) <= sum(confusion[1]):
                name = classes[0]
                predicted = round(1 - predicted, DECIMALS)
                observed_rows = self.rows - observed_rows
        low, high = share_interval(observed_rows, self.rows)
        calibration = {
            "class": name,
            "predicted": predicted,
            "observed": observed_rows / self.rows,
            "low": low,
            "high": high,
            "rows": self.rows,
        }
        return {"roc_auc": self.roc_auc, "brier": self.brier, "calibration": calibration}


def has_learned(confusion: Counts, curves: Counts | None) -> bool | None:
    """Say whether a model clearly beats one that predicts the class shares for every test row.

    The shares are the same for every row, so they tell no class from another. A model has learned
    if its predictions or its probabilities do. The Brier score would not serve: wrong test labels
    can make a good model's worse than that of the shares.

    Args:
        confusion: (C + 1) × (C + 1) rows by label and prediction; the last is any other class.
        curves: C × 2 × bins from `curves.count_by_probability`, with a multiple of `COARSE_BINS`.

    Returns:
        None if the rows are too few to tell, or if it would take the ``curves`` and there are none.
    """
    rows_by_class = confusion.sum(1)
    if rows_by_class.sum() < MIN_TEST_ROWS:
        return None
    if _separates_classes(_counts_by_prediction(confusion)):
        return True
    if curves is None:
        return None
    coarse = curves.reshape(len(curves), 2, COARSE_BINS, -1).sum(3)
    if _separates_classes(coarse):
        return True
    is_constant = (np.count_nonzero(curves.sum(1), axis=1) == 1).all()
    minority_rows = rows_by_class.sum() - rows_by_class.max()
    if is_constant or minority_rows >= _MIN_MINORITY_ROWS:
        return False
    return None


def _counts_by_prediction(confusion: Counts) -> Counts:
    """Return C × 2 × 2 `Counts`, whose two bins say whether the class was predicted."""
    hits = confusion.diagonal()[:-1]
    false_negatives = confusion.sum(1)[:-1] - hits
    false_positives = confusion.sum(0)[:-1] - hits
    true_negatives = confusion.sum() - hits - false_negatives - false_positives
    return np.array([[true_negatives, false_positives], [false_negatives, hits]]).transpose(2, 0, 1)


def _separates_classes(counts: Counts) -> bool:
    """Test whether each class's rows rank above the rest, by the sum of Mann and Whitney's U.

    ``counts`` is C × 2 × bins. The variance is that under shuffled labels, with ties. It is
    doubled, since the two statistics of two classes are the same. For more, that is cautious.
    """
    counts = counts.astype(np.float64)
    by_bin = counts.sum(1)
    rows = by_bin.sum(1)
    centred_ranks = by_bin.cumsum(1) - by_bin / 2 - rows[:, None] / 2
    statistic = (counts[:, 1] * centred_ranks).sum()
    pairs = counts[:, 0].sum(1) * counts[:, 1].sum(1)
    variances = pairs * (by_bin * centred_ranks**2).sum(1) / (rows * (rows - 1)).clip(min=1)
    return bool(statistic > Z_95 * math.sqrt(2 * variances.sum()))
