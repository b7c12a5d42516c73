"""Ranking metrics, from rows and from counts."""

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from fedsift.evaluation.metrics.curves import ranking_metrics


@pytest.mark.parametrize("levels", [1, 2, 7, 10**6])  # few make ties
def test_the_metrics_are_scikit_learns(levels):
    rng = np.random.default_rng(levels)
    scores = rng.integers(levels, size=300) / levels
    positive = rng.random(300) < 0.2 + scores / 2
    expected = [metric(positive, scores) for metric in (roc_auc_score, average_precision_score)]
    assert [*ranking_metrics(positive, scores).values()] == pytest.approx(expected)
