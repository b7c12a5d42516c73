"""How a site's labels relate to a classifier's scores, estimated without any true label.

A row's true class y is drawn from softmax(scores / temperature + biases), and its label from
row y of the site's confusion matrix. A classifier errs mostly where it is unsure, while a
labeller also errs where the classifier is sure. So the confusion matrix is counted on the rows
of which the classifier is surest, and the temperature then explains the other disagreements.

Only whether label and prediction agree is used, not the label's own score: a network that was
trained on a wrong label ranks it second, which would pass for honest doubt.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]

SURE_CLASS_SHARE = 1 / 3  # of the rows predicted as a class: those with the widest margins
SURE_SHARE = 1 / 4  # they must also be among this share of all the site's rows,
SURE_ROWS = 150  # or among this many, for a small site has none to spare
PRIOR_ROWS = 30  # how strongly a row of the confusion matrix is drawn to uniform noise
LEAST_NOISE = 0.002
USUAL_MARGIN = 6.0  # in log odds, for the median row: where the search for a temperature starts
MARGIN_SPREAD = 0.5  # and the standard deviation of its logarithm
PROVEN_AGREEMENT = 0.45
MOST_FALL = 0.25

_DEVIATIONS = np.linspace(-4, 4, 17)
_VALUES_AT_ONCE = 2**13


@dataclass(frozen=True)
class NoiseModel:
    temperature: float
    biases: Tensor  # C
    confusion: Tensor  # C × C; true class, then label
    agreement: float = 0.0  # on the sure rows, beyond chance: a low estimate of Cohen's κ
    falling: float = 0.0  # how much less often all rows' labels agree than the sure rows'

    @property
    def is_guessing(self) -> bool:
        """Wrong labels are about as common where a classifier is sure. Its own errors are not."""
        return self.falling > MOST_FALL

    def posterior(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Return n × C class probabilities, given the scores and each label that is not -1."""
        likelihood = self.confusion.T[labels].where(labels[:, None] >= 0, 1)
        logits = scores.double() / self.temperature + self.biases
        return (logits + likelihood.log()).softmax(1)


def fit_noise_model(scores: Tensor, labels: Tensor, priors: Tensor | None = None) -> NoiseModel:
    """Fit to n × C scores and n labels, of which -1 means none.

    The biases tilt the scores to the site's own mix of classes. If the scores already favour
    common classes, ``priors`` holds the class counts that they were trained on.
    """
    classes, usual = scores.shape[1], _usual_temperature(scores)
    known = labels.numpy() >= 0  # NumPy takes a fifth of the time on a small site's arrays
    own, given = scores.numpy()[known].astype(np.float64), labels.numpy()[known]
    if not len(given):
        return NoiseModel(usual, torch.zeros(classes), torch.eye(classes))
    if np.isnan(own).any():
        raise FloatingPointError("the model's scores are not numbers")
    mix = _shares(np.bincount(given, minlength=classes))
    biases = np.log(mix if priors is None else mix / _shares(priors.numpy()))
    tilted = own / usual + biases
    predicted = tilted.argmax(1)
    sure, agree = _surest(_margins(tilted), predicted), predicted == given
    confusion, kappa = _confusion_and_kappa(predicted[sure], given[sure], mix)

    # The posterior mean of log temperature, on a grid of four standard deviations each way.
    temperatures, log_odds = usual * np.exp(MARGIN_SPREAD * _DEVIATIONS), -(_DEVIATIONS**2) / 2
    step = max(_VALUES_AT_ONCE // classes, 1)
    for rows in (slice(start, start + step) for start in range(0, len(own), step)):
        logits = own[rows].T.copy()[:, None] / temperatures[:, None] + biases[:, None, None]
        odds = np.exp(logits - logits.max(0))  # class × temperature × row
        agreement = (odds * confusion[:, None, predicted[rows]]).sum(0) / odds.sum(0)
        log_odds += np.log(np.where(agree[rows], agreement, 1 - agreement)).sum(1)
    chances = np.exp(log_odds - log_odds.max())
    temperature = usual * math.exp(MARGIN_SPREAD * (chances @ _DEVIATIONS) / chances.sum())
    tensors = torch.from_numpy(biases), torch.from_numpy(confusion)
    return NoiseModel(temperature, *tensors, kappa, float(agree[sure].mean() - agree.mean()))


def as_probabilities(scores: Tensor) -> Tensor:
    """Return probabilities for scores of an unknown scale, where there are no labels to fit it."""
    return (scores / _usual_temperature(scores)).softmax(1)


def _usual_temperature(scores: Tensor) -> float:
    margins = np.sort(_margins(scores.numpy()))
    return max(float(margins[(len(margins) - 1) // 2]), 1e-6) / USUAL_MARGIN


def is_proven(agreements: Iterable[float]) -> bool:
    """Say whether some site vouches for the classifier, by agreeing with it where it is sure.

    If none does, bad labels everywhere look just like a classifier that has not learned.
    """
    return max(agreements, default=0) >= PROVEN_AGREEMENT


def _shares(counts: Array) -> Array:
    smoothed = counts + 0.5
    return np.asarray(smoothed / smoothed.sum())


def _margins(scores: Array) -> Array:
    top = np.partition(scores, -2)
    return np.asarray(top[:, -1] - top[:, -2])


def _surest(margins: Array, predicted: Array) -> Array:
    def place(share: float, rows: Any) -> Any:
        """Of the least margin among the widest ``share``, in rising order."""
        return np.ceil((1 - share) * (rows - 1) - 1e-9).astype(int)

    counts, by_class = np.bincount(predicted), margins[np.lexsort((margins, predicted))]
    least = (counts.cumsum() - counts + place(SURE_CLASS_SHARE, counts))[predicted]
    share = min(max(SURE_SHARE, SURE_ROWS / len(margins)), 1 - SURE_SHARE)
    return np.asarray(margins >= by_class[least].clip(np.sort(margins)[place(share, len(margins))]))


def _confusion_and_kappa(predicted: Array, labels: Array, mix: Array) -> tuple[Array, float]:
    """Count labels against sure predictions, smoothed towards redrawing labels from ``mix``."""
    classes, rows, chance = len(mix), len(labels), float(mix[predicted].mean())
    counts = np.bincount(predicted * classes + labels, minlength=classes**2).reshape(classes, -1)
    agreed = int(counts.trace())
    # A low estimate, so that a few disputes at a small site do not make it noisy.
    redrawn = min(max(_low_share(rows - agreed, rows) / (1 - chance), LEAST_NOISE), 0.99)
    smoothed = counts + PRIOR_ROWS * ((1 - redrawn) * np.eye(classes) + redrawn * mix)
    # Four more rows agree by chance, so that a handful proves nothing.
    kappa = (_low_share(agreed + 4 * chance, rows + 4) - chance) / (1 - chance)
    return smoothed / smoothed.sum(1, keepdims=True), kappa


def _low_share(count: float, rows: int) -> float:
    """Return a share of the rows, less one standard error."""
    share = count / rows
    return share - math.sqrt(share * (1 - share) / rows)
