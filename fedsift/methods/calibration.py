"""How much of the disagreement between a judge and the labels is the labels' fault.

A row's true class is drawn from softmax(β · scores + biases), and its label is another class with
the site's probability ρ. A blurred judge (small β) and noisy labels (large ρ) can be told apart
only where the judge is sure, and a small site has few such rows. So β is shared, and so is the
distribution that each site's ρ comes from: sites add up their likelihoods for both.

People also err on ambiguous rows, which no data can tell from a blurred judge. So a share of the
labels is taken to be guesses: a tenth, and more as the noise that can be seen rises.

The scores must not have learned from their own row's label.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import logsumexp, softmax

from fedsift.methods.neighbours import Array
from fedsift.methods.noise_model import NoiseModel

Labels = NDArray[np.int64]

SHARPNESSES = 2 ** (np.arange(-2, 13) / 3)  # β
RATES = np.array([0.001, 0.01, 0.03, 0.06, 0.1, 0.15, 0.2, 0.26, 0.33, 0.41, 0.5, 0.6, 0.72, 0.85])

_USUAL_SHARPNESS, _SHARPNESS_SPREAD = 3.0, 0.5  # of the prior on log β
_DOUBT = 5  # in log odds for a unit of mean noise: where data cannot tell, labels are believed
_LEAST_GUESSED, _MOST_GUESSED = 0.1, 0.4
_MIX_ROWS = 8  # how strongly a site's mix of classes is drawn to the federation's
_CONFUSION_ROWS = 100  # and a row of its confusion matrix to even noise
_FLOOR = 0.25  # of an even share: where the logarithm of a fitted value starts to flatten

_distances = np.subtract.outer(np.sqrt(RATES), np.sqrt(RATES))
PRIORS = 0.02 / len(RATES) + 0.98 * np.vstack(
    [softmax(-((_distances / width) ** 2) / 2, axis=1) for width in (0.03, 0.1, 0.25)]
)
"""Distributions of ρ over sites: around each rate, from narrow to wide."""


def as_scores(fitted: Array) -> Array:
    """Return a soft logarithm of regression outputs, which may fall below zero."""
    return np.asarray(np.arcsinh(fitted * fitted.shape[1] / (2 * _FLOOR)))


class Shared(NamedTuple):
    """What the sites' likelihoods have settled."""

    sharpness: float  # β
    prior: list[float]  # over `RATES`
    guessed: float


def likelihoods(scores: Array, labels: Labels) -> tuple[Array, Array]:
    """Return a site's log likelihood and its expected ρ, each for `SHARPNESSES` × `PRIORS`."""
    by_rate = np.array([_by_rate(beta * scores, labels) for beta in SHARPNESSES])
    joint = by_rate[:, None] + np.log(PRIORS)
    return logsumexp(joint, axis=2), softmax(joint, axis=2) @ RATES


def choose(summed: Array, rates: Array) -> Shared:
    """Take the sum of the sites' `likelihoods`, and the mean of their rates over rows."""
    unusual = np.log(SHARPNESSES / _USUAL_SHARPNESS) / _SHARPNESS_SPREAD
    log_odds = summed - _DOUBT * (PRIORS @ RATES) - unusual[:, None] ** 2 / 2
    place = round(softmax(log_odds).sum(1) @ np.arange(len(SHARPNESSES)))
    weights = softmax(log_odds[place])
    guessed = min(_LEAST_GUESSED + float(weights @ rates[place]), _MOST_GUESSED)
    return Shared(float(SHARPNESSES[place]), (weights @ PRIORS).tolist(), guessed)


def calibrate(scores: Array, labels: Labels, shared: Shared) -> NoiseModel:
    """Fit a site's mix of classes and its confusion matrix, by expectation and maximisation."""
    sharpness, prior, guessed = shared
    classes = scores.shape[1]
    rate = softmax(_by_rate(sharpness * scores, labels) + np.log(prior)) @ RATES
    even = confusion = np.where(np.eye(classes), 1 - rate, rate / (classes - 1))
    untilted = softmax(sharpness * scores, axis=1)
    for _ in range(10):
        tilts, joint = _tilted(untilted, confusion.T[labels])
        counts = (joint / joint.sum(1, keepdims=True)).T @ np.eye(classes)[labels]
        counts += _CONFUSION_ROWS * even
        confusion = counts / counts.sum(1, keepdims=True)
    biases = torch.tensor(np.log(tilts[0]))
    return NoiseModel(1 / sharpness, biases, torch.tensor(confusion), guessed=guessed)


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
    classes, rates = logits.shape[1], RATES[:, None, None]
    likelihood = np.where(np.eye(classes)[labels], 1 - rates, rates / (classes - 1))
    return np.asarray(np.log(_tilted(softmax(logits, axis=1), likelihood)[1].sum(2)).sum(1))


def _tilted(untilted: Array, likelihood: Array) -> tuple[Array, Array]:
    """Fit a factor for each class. Return them, and P(true class, label) for each row."""
    tilts = np.ones_like(likelihood, shape=(*likelihood.shape[:-2], 1, likelihood.shape[-1]))
    for step in range(5):
        prior = untilted * tilts
        prior /= prior.sum(-1, keepdims=True)
        joint = prior * likelihood
        if step < 4:
            found = (joint / joint.sum(-1, keepdims=True)).sum(-2, keepdims=True)
            tilts = tilts * (found + _MIX_ROWS) / (prior.sum(-2, keepdims=True) + _MIX_ROWS)
    return tilts, joint
