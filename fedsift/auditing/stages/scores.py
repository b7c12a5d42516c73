"""Stage 2, scores: the judge's opinion of each row, in one form whatever made it.

The *judge* is whatever scores the rows: leave-one-out regression, or the trained model.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.special import log_softmax, logsumexp

from fedsift.auditing.stages.thresholds import USUAL_SHARPNESS
from fedsift.core.evidence import Labels
from fedsift.core.tensors import Array

_USUAL_MARGIN = 6.0  # in log odds, between the best two classes of the median row


@dataclass(frozen=True)
class Scores:
    """Class scores z, scaled so that softmax(`USUAL_SHARPNESS` · z) is about right.

    Attributes:
        values: n × C.
        baseline: C, the scores of a row about which the judge knows nothing.
        unit: What the values have been divided by at this site.
        cross_validated: Whether no row's score has learned from that row's label.
    """

    values: Array
    baseline: Array
    unit: float
    cross_validated: bool

    @classmethod
    def from_regression(cls, fitted: Array, label_shares: Array) -> Self:
        """Take n × C leave-one-out outputs, which are roughly probabilities."""
        return cls(soft_log(fitted), soft_log(label_shares), 1, cross_validated=True)

    @classmethod
    def from_model(cls, logits: Array, trained_on: Array | None) -> Self:
        """Take n × C logits of any scale, from a model that has trained on these rows.

        Args:
            trained_on: C, the class shares that the logits favour, or None if they favour none.
        """
        if np.isnan(logits).any():
            raise FloatingPointError("the model's scores are not numbers")
        best_two = np.partition(logits, -2)[:, -2:]
        median_margin = max(float(np.median(best_two[:, 1] - best_two[:, 0])), 1e-6)
        unit = median_margin * USUAL_SHARPNESS / _USUAL_MARGIN
        values = (logits - logits.max(1, keepdims=True)) / unit

        baseline = np.zeros(logits.shape[1])
        if trained_on is not None:
            baseline = np.log(trained_on) / unit
        return cls(values, baseline, unit, cross_validated=False)

    @classmethod
    def from_calibrated(cls, logits: Array, trained_on: Array) -> Self:
        """Take a calibrated model's n × C logits for new rows. Their scale is right as it is."""
        values = (logits - logits.max(1, keepdims=True)) / USUAL_SHARPNESS
        baseline = np.log(trained_on) / USUAL_SHARPNESS
        return cls(values, baseline, USUAL_SHARPNESS, cross_validated=True)

    @classmethod
    def from_discriminant(cls, logits: Array, trained_on: Array) -> Self:
        """Take n × C log-probabilities of about the right scale, from features of these rows.

        The network that made the features has seen the rows' labels.
        """
        return replace(cls.from_calibrated(logits, trained_on), cross_validated=False)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Any) -> Self:
        return replace(self, values=self.values[rows])

    @property
    def usual_temperature(self) -> float:
        """That at which the logits, as they came, give `log_probabilities`."""
        return self.unit / USUAL_SHARPNESS

    def log_probabilities(self) -> Array:
        """Return n × C of them at the usual sharpness, with no regard for any label."""
        return np.asarray(log_softmax(USUAL_SHARPNESS * self.values, axis=1))

    def predicted(self) -> Labels:
        return np.asarray(self.values.argmax(1))

    def ranks(self, labels: Labels) -> Labels:
        """Return how many classes score higher than each row's label."""
        of_label = self.values[np.arange(len(labels)), labels]
        return np.asarray((self.values > of_label[:, None]).sum(1))

    def sureness(self) -> Array:
        """Return −log(1 − p) for each row's likeliest class, in units that all sites share."""
        others = self.log_probabilities()
        others[np.arange(len(others)), self.predicted()] = -np.inf
        return np.asarray(-logsumexp(others, axis=1) * self.unit)


def soft_log(fitted: Array) -> Array:
    """Take the logarithm of regression outputs, which may be negative, along their last axis.

    Below a quarter of an even share it becomes a straight line.
    """
    classes = fitted.shape[-1]
    return np.asarray(np.arcsinh(2 * classes * fitted))
