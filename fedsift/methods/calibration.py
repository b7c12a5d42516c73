"""How much of the disagreement between a judge and the labels is the labels' fault.

A row's true class is drawn from softmax(β · scores + biases), and its label is another class with
the site's probability ρ. A blurred judge (small β) and noisy labels (large ρ) can be told apart
only where the judge is sure, and a small site has few such rows. So β is shared, and so is the
distribution that each site's ρ comes from: sites add up their likelihoods for both.

People also err on ambiguous rows, which no data can tell from a blurred judge. So a share of the
labels is taken to be guesses: as large as the noise that can be seen, within bounds.

The scores must not have learned from their own row's label.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import log_softmax, logsumexp, softmax

from fedsift.methods.neighbours import Array
from fedsift.methods.noise_model import NoiseModel

Labels = NDArray[np.int64]

SHARPNESSES = 2 ** (np.arange(-2, 13) / 3)  # β
RATES = np.array([0.001, 0.01, 0.03, 0.06, 0.1, 0.15, 0.2, 0.26, 0.33, 0.41, 0.5, 0.6, 0.72, 0.85])

_CLEAN = 0.025  # a mean ρ below this
_USUAL_SHARPNESS, _SHARPNESS_SPREAD = 3.5, 0.4  # of the prior on log β
_DOUBT = 5  # in log odds for a unit of mean noise: where data cannot tell, labels are believed
_LEAST_GUESSED, _MOST_GUESSED = 0.1, 0.3
_FULL_SKILL = 0.1
_SEEN_MIX = 0.4  # how far a site's mix of classes is taken from the judge, not from its labels
_MIX_ROWS = 10  # how strongly a site's mix of classes is drawn to the federation's
_CONFUSION_ROWS = 30  # and a row of its confusion matrix to even noise
_FLOOR = 0.25  # of an even share: where the logarithm of a fitted value starts to flatten

_distances = np.subtract.outer(np.sqrt(RATES), np.sqrt(RATES))
PRIORS = 0.02 / len(RATES) + 0.98 * np.vstack(
    [softmax(-((_distances / width) ** 2) / 2, axis=1) for width in (0.03, 0.1, 0.25)]
)
"""Distributions of ρ over sites: around each rate, from narrow to wide."""


def as_scores(fitted: Array, labels: Labels, shares: Array, skill: float) -> tuple[Array, Array]:
    """Turn a site's n × C regression outputs into scores, and the biases for its mix of classes.

    ``shares`` is the federation's mix, and ``skill`` the share of the labels' variance that the
    regression explains. Without skill, sharpening the outputs would only blame the rare classes,
    so their mix is first moved from the scores into the biases.
    """
    shares, moved = shares + 1e-9, min(max(1 - skill / _FULL_SKILL, 0), 1)
    seen = fitted.clip(min=1e-9)
    # The labels alone would let a site's habitual mistake pass for a common class.
    counts = _SEEN_MIX * (seen / seen.sum(1, keepdims=True))[labels >= 0].sum(0)
    counts += (1 - _SEEN_MIX) * np.bincount(labels[labels >= 0], minlength=len(shares))
    mix = (counts + _MIX_ROWS * shares) / (counts.sum() + _MIX_ROWS)
    scale = len(shares) / (2 * _FLOOR)  # arcsinh is a logarithm that can take negative outputs
    scores = np.arcsinh(scale * fitted) - moved * np.arcsinh(scale * shares)
    return scores, np.log(mix) - (1 - moved) * np.log(shares)


class Reading(NamedTuple):
    """One account of the sites' likelihoods."""

    chance: float
    sharpness: float  # β
    prior: list[float]  # over `RATES`
    guessed: float


def likelihoods(scores: Array, biases: Array, labels: Labels) -> tuple[Array, Array]:
    """Return a site's log likelihood and its expected ρ, each for `SHARPNESSES` × `PRIORS`."""
    by_rate = np.array([_by_rate(beta * scores + biases, labels) for beta in SHARPNESSES])
    joint = by_rate[:, None] + np.log(PRIORS)
    return logsumexp(joint, axis=2), softmax(joint, axis=2) @ RATES


def readings(summed: Array, rates: Array) -> list[Reading]:
    """Take the sum of the sites' `likelihoods`, and the mean of their rates over rows.

    Return two readings, which start with even odds: that most sites are clean, and that they are
    not. Few rows cannot settle which, and then no label is very suspect.
    """
    means, evidences, found = PRIORS @ RATES, [], []
    unusual = np.log(SHARPNESSES / _USUAL_SHARPNESS)[:, None] / _SHARPNESS_SPREAD
    for among in (means < _CLEAN, means >= _CLEAN):
        log_odds = summed[:, among] + log_softmax(-_DOUBT * means[among]) - unusual**2 / 2
        place = round(softmax(log_odds).sum(1) @ np.arange(len(SHARPNESSES)))
        weights = softmax(log_odds[place])
        guessed = np.clip(weights @ rates[place, among], _LEAST_GUESSED, _MOST_GUESSED)
        evidences.append(logsumexp(log_odds))
        found.append(
            (float(SHARPNESSES[place]), (weights @ PRIORS[among]).tolist(), float(guessed))
        )
    return [Reading(c, *rest) for c, rest in zip(softmax(evidences).tolist(), found, strict=True)]


def calibrate(scores: Array, biases: Array, labels: Labels, reading: Reading) -> NoiseModel:
    """Fit a site's confusion matrix, by expectation and maximisation."""
    classes, logits = scores.shape[1], reading.sharpness * scores + biases
    rate = softmax(_by_rate(logits, labels) + np.log(reading.prior)) @ RATES
    confusion = even = np.where(np.eye(classes), 1 - rate, rate / (classes - 1))
    prior, given = softmax(logits, axis=1), np.eye(classes)[labels]
    for _ in range(10):
        joint = prior * confusion.T[labels]
        counts = (joint / joint.sum(1, keepdims=True)).T @ given + _CONFUSION_ROWS * even
        confusion = counts / counts.sum(1, keepdims=True)
    return NoiseModel(
        1 / reading.sharpness,
        torch.tensor(biases),
        torch.tensor(confusion),
        guessed=reading.guessed,
    )


def reliability(fitted: Array, labels: Labels, shares: Array) -> float:
    """Return a weight for a site's rows, as weighted least squares would: 1 for a usual site.

    It is how strongly the labels follow the regression, over how far they scatter around it.
    Both are drawn to 1, so that a few rows prove little.
    """
    targets, seen = np.eye(len(shares))[labels], fitted.clip(min=1e-9)
    seen /= seen.sum(1, keepdims=True)
    slope = (((fitted - shares) * (targets - shares)).sum() + 1) / (
        np.square(fitted - shares).sum() + 1
    )
    scatter = (np.square(targets - seen).sum() + 5) / ((seen * (1 - seen)).sum() + 5)
    return float(np.clip(slope / scatter, 0.03, 4))


def matching_temperature(scores: Array, probabilities: Array) -> float:
    """Return the temperature at which another model's scores best match these probabilities."""
    gaps = (scores - scores.max(1, keepdims=True)).astype(np.float64)
    temperatures = max(float(np.median(-np.sort(gaps)[:, -2])), 1e-6) * 2 ** (
        np.arange(-20, 21) / 4
    )
    logits = (gaps / temperature for temperature in temperatures)
    losses = [-(probabilities * np.log(softmax(z, axis=1) + 1e-4)).sum() for z in logits]
    return float(temperatures[np.argmin(losses)])


def _by_rate(logits: Array, labels: Labels) -> Array:
    """Return the log likelihood of the labels for each of `RATES`, with even noise."""
    right, rates = softmax(logits, axis=1)[np.arange(len(labels)), labels], RATES[:, None]
    likelihood = right * (1 - rates) + (1 - right) * rates / (logits.shape[1] - 1)
    return np.asarray(np.log(likelihood).sum(1))
