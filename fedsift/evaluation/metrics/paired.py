"""Two models on the same test rows."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from fedsift.core.evidence import NO_LABEL, Labels
from fedsift.evaluation.metrics.model_figures import DECIMALS, brier_scores, mean_roc_auc
from fedsift.methods.neighbours import Array


class Paired(NamedTuple):
    """The rows, by which of the models gets them right."""

    both: int
    first: int  # and not the second
    second: int
    neither: int

    @classmethod
    def of(cls, labels: NDArray[Any], first: NDArray[Any], second: NDArray[Any]) -> Self:
        """Take the models' predictions. A row without a label, which is -1, does not count."""
        kinds = 2 * (first != labels) + (second != labels)
        return cls(*np.bincount(kinds[labels >= 0], minlength=4).tolist())

    @property
    def accuracies(self) -> tuple[float, float]:
        return (self.both + self.first) / sum(self), (self.both + self.second) / sum(self)

    @property
    def lead(self) -> dict[str, float]:
        """The first's lead, with the 95% interval of Agresti and Min (2005)."""
        gap, rows = self.first - self.second, sum(self) + 2
        margin = 1.96 * math.sqrt(self.first + self.second + 1 - gap**2 / rows)
        low, high = max((gap - margin) / rows, -1), min((gap + margin) / rows, 1)
        return {"estimate": gap / sum(self), "low": low, "high": high}

    def figures(self) -> dict[str, Any]:
        """Return result.json's, where the first is the shared model and the second a site's own."""
        accuracy, alone = self.accuracies
        return {
            "accuracy": accuracy,
            "accuracy_alone": alone,
            "gain": self.lead,
            "test_rows": sum(self),
        }


class PairedBrier(NamedTuple):
    """The models' Brier scores and ROC-AUCs, which tell them apart where a class is rare."""

    rows: int
    first: float
    second: float
    margin: float  # half the width of the 95% interval for their difference
    first_auc: float | None
    second_auc: float | None

    @classmethod
    def of(cls, labels: Labels, first: Array, second: Array, min_class_rows: int) -> Self:
        """Compare two models' probabilities by a paired t interval.

        Args:
            labels: n, of which two or more must not be `NO_LABEL`. Only those count.
            first: n × C probabilities.
            second: Likewise.
            min_class_rows: What a class needs, to count towards the ROC-AUC.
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
        """By how much the first's score is lower, with a 95% interval."""
        gap = self.second - self.first
        return {"estimate": gap, "low": gap - self.margin, "high": gap + self.margin}

    def figures(self) -> dict[str, Any]:
        """Return result.json's, where the first is the shared model and the second a site's own."""
        return {
            "brier_alone": self.second,
            "roc_auc_alone": self.second_auc,
            "brier_gain": self.lead,
        }


def _expected_variance(first: Array, second: Array) -> float:
    """Return the variance of a row's difference, were labels drawn from the models' mean.

    The difference depends on the label y only through 2 (first[y] − second[y]), or half of that
    for two classes.
    """
    chances = (first + second) / 2
    gaps = (first - second) * (1 if first.shape[1] == 2 else 2)
    variances = (chances * gaps**2).sum(1) - (chances * gaps).sum(1) ** 2
    return float(variances.mean())


class Alone(NamedTuple):
    """How the shared model compares at a site. review.safetensors stores the fields in order."""

    model: str  # what the site's best model alone is
    shared: Paired  # the shared model, against that
    adapted: Paired | None  # the shared model after more training here, against the shared one
    # Where a class is rare, the same two comparisons by the Brier score. Then these decide.
    brier: PairedBrier | None = None
    adapted_brier: PairedBrier | None = None

    @property
    def lead(self) -> dict[str, float]:
        """The shared model's lead over the site's own, by the figure that decides."""
        return (self.brier or self.shared).lead

    @property
    def adapted_wins(self) -> bool:
        comparison = self.adapted_brier or self.adapted
        return comparison is not None and comparison.lead["low"] > 0
