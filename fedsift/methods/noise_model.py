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

import torch
from torch import Tensor

SURE_CLASS_SHARE = 1 / 3  # of the rows predicted as a class: those with the widest margins
SURE_SHARE = 1 / 4  # they must also be among this share of all the site's rows,
SURE_ROWS = 150  # or among this many, for a small site has none to spare
PRIOR_ROWS = 30  # how strongly a row of the confusion matrix is drawn to uniform noise
LEAST_NOISE = 0.002
USUAL_MARGIN = 6.0  # in log odds, for the median row: where the search for a temperature starts
MARGIN_SPREAD = 0.5  # and the standard deviation of its logarithm
PROVEN_AGREEMENT = 0.45
MOST_FALL = 0.25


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
    classes, known = scores.shape[1], labels >= 0
    usual = _usual_temperature(scores)
    scores, labels = scores[known].double(), labels[known]
    mix = _shares(labels.bincount(minlength=classes))
    if not len(labels):
        return NoiseModel(usual, torch.zeros(classes), torch.eye(classes))
    biases = mix.log() if priors is None else mix.log() - _shares(priors).log()
    tilted = scores / usual + biases
    predicted = tilted.argmax(1)
    sure = _surest(_margins(tilted), predicted)
    confusion, kappa = _confusion_and_kappa(predicted[sure], labels[sure], mix)

    # The posterior mean of log temperature, on a grid of four standard deviations each way.
    deviations = torch.linspace(-4, 4, 17, dtype=torch.float64)
    log_odds = -(deviations**2) / 2
    labelled_as_predicted = confusion.T[predicted]
    for place, deviation in enumerate(deviations.tolist()):
        prior = (scores / (usual * math.exp(MARGIN_SPREAD * deviation)) + biases).softmax(1)
        agreement = (prior * labelled_as_predicted).sum(1)
        log_odds[place] += agreement.where(predicted == labels, 1 - agreement).log().sum()
    temperature = usual * math.exp(MARGIN_SPREAD * float(log_odds.softmax(0) @ deviations))
    agree = (predicted == labels).double()
    return NoiseModel(
        temperature, biases, confusion, kappa, float(agree[sure].mean() - agree.mean())
    )


def as_probabilities(scores: Tensor) -> Tensor:
    """Return probabilities for scores of an unknown scale, where there are no labels to fit it."""
    return (scores / _usual_temperature(scores)).softmax(1)


def _usual_temperature(scores: Tensor) -> float:
    return max(float(_margins(scores).median()), 1e-6) / USUAL_MARGIN


def is_proven(agreements: Iterable[float]) -> bool:
    """Say whether some site vouches for the classifier, by agreeing with it where it is sure.

    If none does, bad labels everywhere look just like a classifier that has not learned.
    """
    return max(agreements, default=0) >= PROVEN_AGREEMENT


def _shares(counts: Tensor) -> Tensor:
    smoothed = counts.double() + 0.5
    return smoothed / smoothed.sum()


def _margins(scores: Tensor) -> Tensor:
    top = scores.topk(2).values
    return top[:, 0] - top[:, 1]


def _surest(margins: Tensor, predicted: Tensor) -> Tensor:
    sure = torch.zeros_like(predicted, dtype=torch.bool)
    for label in predicted.unique():
        inside = predicted == label
        sure[inside] = margins[inside] >= margins[inside].quantile(1 - SURE_CLASS_SHARE)
    share = min(max(SURE_SHARE, SURE_ROWS / len(margins)), 1 - SURE_SHARE)
    return sure & (margins >= margins.quantile(1 - share))


def _confusion_and_kappa(predicted: Tensor, labels: Tensor, mix: Tensor) -> tuple[Tensor, float]:
    """Count labels against sure predictions, smoothed towards redrawing labels from ``mix``."""
    classes, rows, chance = len(mix), len(labels), float(mix[predicted].mean())
    counts = (predicted * classes + labels).bincount(minlength=classes**2).view(classes, classes)
    agreed = int(counts.trace())
    # A low estimate, so that a few disputes at a small site do not make it noisy.
    redrawn = min(max(_low_share(rows - agreed, rows) / (1 - chance), LEAST_NOISE), 0.99)
    smoothed = counts + PRIOR_ROWS * ((1 - redrawn) * torch.eye(classes) + redrawn * mix)
    # Four more rows agree by chance, so that a handful proves nothing.
    kappa = (_low_share(agreed + 4 * chance, rows + 4) - chance) / (1 - chance)
    return smoothed / smoothed.sum(1, keepdim=True), kappa


def _low_share(count: float, rows: int) -> float:
    """Return a share of the rows, less one standard error."""
    share = count / rows
    return share - math.sqrt(share * (1 - share) / rows)
