"""Comparisons of two models on the same test rows, with 95% intervals for their difference."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from fedsift.core.arrays import FloatArray
from fedsift.core.evidence import NO_LABEL, Labels
from fedsift.evaluation.metrics.model_figures import DECIMALS, Z_95, brier_scores, mean_roc_auc


class Paired(NamedTuple):
    """The test rows, counted by which of two models predicts them correctly.

    Attributes:
        both: The rows that both models get right.
        first: The rows that only the first gets right.
        second: The rows that only the second gets right.
        neither: The rows that both get wrong.
    """

    both: int
    first: int
    second: int
    neither: int

    @classmethod
    def of(cls, labels: NDArray[Any], first: NDArray[Any], second: NDArray[Any]) -> Self:
        """Compare two models' n predictions with n labels. Rows without one (-1) are skipped."""
        field_indices = 2 * (first != labels) + (second != labels)
        counts = np.bincount(field_indices[labels >= 0], minlength=4)
        return cls(*counts.tolist())

    @property
    def accuracies(self) -> tuple[float, float]:
        """The accuracies of the first model and of the second."""
        rows = sum(self)
        return (self.both + self.first) / rows, (self.both + self.second) / rows

    @property
    def lead(self) -> dict[str, float]:
        """The first model's lead in accuracy, with the 95% interval of Agresti and Min (2005)."""
        rows = sum(self)
        gap = self.first - self.second
        adjusted_rows = rows + 2  # the interval adds half a row to each of the four counts
        margin = Z_95 * math.sqrt(self.first + self.second + 1 - gap**2 / adjusted_rows)
        low = max((gap - margin) / adjusted_rows, -1)
        high = min((gap + margin) / adjusted_rows, 1)
        return {"estimate": gap / rows, "low": low, "high": high}

    def figures(self) -> dict[str, Any]:
        """Return result.json's figures, for the shared model (first) against a local one."""
        accuracy, accuracy_alone = self.accuracies
        return {
            "accuracy": accuracy,
            "accuracy_alone": accuracy_alone,
            "gain": self.lead,
            "test_rows": sum(self),
        }


class PairedBrier(NamedTuple):
    """Two models' Brier scores and ROC-AUCs, which tell them apart even where a class is rare.

    Attributes:
        rows: The number of labelled test rows.
        first: The first model's mean Brier score.
        second: The second model's.
        margin: Half the width of the 95% interval for their difference.
        first_auc: The first model's `mean_roc_auc`.
        second_auc: The second model's.
    """

    rows: int
    first: float
    second: float
    margin: float
    first_auc: float | None
    second_auc: float | None

    @classmethod
    def of(cls, labels: Labels, first: FloatArray, second: FloatArray, min_class_rows: int) -> Self:
        """Compare two models' probabilities by a paired t interval.

        Args:
            labels: n, of which two or more must not be `NO_LABEL`. Only those count.
            first: n × C probabilities.
            second: n × C probabilities.
            min_class_rows: The rows that a class needs, to count towards the ROC-AUC.
        """
        is_labelled = labels != NO_LABEL
        labels = labels[is_labelled]
        first = first[is_labelled].astype(np.float64)
        second = second[is_labelled].astype(np.float64)
        first_scores = brier_scores(first, labels)
        second_scores = brier_scores(second, labels)
        # Test rows that lack the rare class by luck would show too little variance.
        observed_variance = float(np.var(second_scores - first_scores, ddof=1))
        variance = max(observed_variance, _expected_variance(first, second))
        margin = stdtrit(len(labels) - 1, 0.975) * math.sqrt(variance / len(labels))
        return cls(
            rows=len(labels),
            first=round(float(first_scores.mean()), DECIMALS),
            second=round(float(second_scores.mean()), DECIMALS),
            margin=round(float(margin) + 10**-DECIMALS, DECIMALS),  # which covers the rounding
            first_auc=mean_roc_auc(first, labels, min_class_rows),
            second_auc=mean_roc_auc(second, labels, min_class_rows),
        )

    @property
    def lead(self) -> dict[str, float]:
        """The first model's lead, which is by how much its score is lower, with a 95% interval."""
        gap = self.second - self.first
        return {"estimate": gap, "low": gap - self.margin, "high": gap + self.margin}

    def figures(self) -> dict[str, Any]:
        """Return result.json's figures, for the shared model (first) against a local one."""
        return {
            "brier_alone": self.second,
            "roc_auc_alone": self.second_auc,
            "brier_gain": self.lead,
        }


def _expected_variance(first: FloatArray, second: FloatArray) -> float:
    """Return the variance of a row's difference, were labels drawn from the models' mean.

    The difference depends on the label y only through 2 (first[y] − second[y]), or half of that
    for two classes.
    """
    probabilities = (first + second) / 2
    gaps = (first - second) * (1 if first.shape[1] == 2 else 2)
    variances = (probabilities * gaps**2).sum(1) - (probabilities * gaps).sum(1) ** 2
    return float(variances.mean())


class Alone(NamedTuple):
    """How the shared model compares with a site's local one.

    review.safetensors stores the fields in this order.

    Attributes:
        model: The name of the best model that the site can train alone.
        shared: The shared model, against that local one.
        adapted: The shared model after more training at this site, against the shared one.
        brier: Where a class is rare, ``shared`` by the Brier score. It then decides.
        adapted_brier: Likewise for ``adapted``.
        commonest_rows: How many of the test rows have their commonest label, which is what the
            best constant answer gets right. None in a file from an earlier release.
        learned: Whether the shared model clearly beats predicting the class shares on these rows,
            by `has_learned`. It is None if that is unknown, as in a file from an earlier release.
            It is never True if the audit's judge does no better than chance over all sites.
    """

    model: str
    shared: Paired
    adapted: Paired | None
    brier: PairedBrier | None = None
    adapted_brier: PairedBrier | None = None
    commonest_rows: int | None = None
    learned: bool | None = None

    @property
    def lead(self) -> dict[str, float]:
        """The shared model's lead over the local one: by Brier score if known, else by accuracy."""
        return (self.brier or self.shared).lead

    @property
    def adapted_wins(self) -> bool:
        """Whether more training at this site makes the shared model significantly better."""
        comparison = self.adapted_brier or self.adapted
        return comparison is not None and comparison.lead["low"] > 0
