"""Stage 3, noise: how labels come about, given the judge's scores.

A row's true class y is drawn from softmax(β z + b), and its label from row y of a noise matrix T.
Bayes' rule then gives the probability of each class, given the label.

No likelihood can tell a blurred judge (a small β) from wrong labels. So the one model is fitted in
two ways, which `assessment` weighs against each other:

- `fit_site` believes the labels as far as it can. β is the likeliest, and b and T are the site's.
- `shared_model` takes the judge at its word. β is the usual one, and all sites share b and T.

These probabilities rank the labels and train the model. What is *claimed* comes from `bounds`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from fedsift.auditing.stages import thresholds
from fedsift.auditing.stages.scores import Scores
from fedsift.core.evidence import NO_LABEL, Evidence, Labels, single_labels
from fedsift.core.tensors import Array

SHARPNESSES = np.array([0, 0.25, 0.5, *2 ** (np.arange(8) / 2)])
"""The β that are tried. At 0, the scores are ignored."""

RATES = np.array([0.002, 0.02, 0.05, 0.09, 0.14, 0.2, 0.28, 0.38, 0.5, 0.63, 0.78, 0.92])
"""The r that are tried: the share of a site's labels that are drawn with no regard to the class."""

_EM_STEPS = 5
_FIRST_RATE = 0.2  # from which the fit of the shared matrix starts


@dataclass(frozen=True)
class NoiseModel:
    """P(y | z) = softmax(β z + b), and P(label | y) = T[y, label].

    Attributes:
        sharpness: β.
        biases: C, b.
        matrix: C × C, T; by true class, then label.
    """

    sharpness: float
    biases: Array
    matrix: Array

    def prior(self, scores: Scores) -> Array:
        """Return n × C probabilities of the true class, before any label is seen."""
        return np.asarray(softmax(self.sharpness * scores.values + self.biases, axis=1))

    def likelihoods(self, evidence: Evidence) -> Array:
        """Return n × C probabilities of each row's evidence, were the row of each class.

        A candidate set is taken at its word, and an empty one allows every class.
        """
        labels = single_labels(evidence)
        allowed = evidence | ~evidence.any(1, keepdims=True)
        return np.where((labels != NO_LABEL)[:, None], self.matrix.T[labels], allowed)

    def pair_counts(self, scores: Scores, labels: Labels) -> Array:
        """Return the C × C expected numbers of rows, by true class and label: an E-step."""
        return _pair_counts(self.prior(scores), self.matrix, labels)


def posterior(prior: Array, likelihoods: Array) -> Array:
    """Apply Bayes' rule to n × C arrays."""
    return normalised((prior + np.finfo(np.float32).tiny) * likelihoods)


def normalised(weights: Array, axis: int = -1) -> Array:
    return np.asarray(weights / weights.sum(axis, keepdims=True))


def sums_by_label(probabilities: Array, labels: Labels) -> Array:
    """Return the C × C rows by true class and label, from n × C probabilities and n labels."""
    classes = probabilities.shape[1]
    cells = np.arange(classes) * classes + labels[:, None]
    sums = np.bincount(cells.ravel(), probabilities.ravel(), minlength=classes**2)
    return sums.astype(float, copy=False).reshape(classes, classes)


def shared_model(scores: Scores, label_shares: Array, pair_counts: Array | None) -> NoiseModel:
    """Return the model that all sites share, after an M-step on their summed ``pair_counts``."""
    classes = len(label_shares)
    even = np.full(classes, 1 / classes)
    matrix = _redrawn(_FIRST_RATE, even)
    if pair_counts is not None:
        rate = max(wrong_share(pair_counts), RATES[0])
        matrix = normalised(pair_counts + thresholds.MATRIX_PRIOR_ROWS * _redrawn(rate, even))
    sharpness = thresholds.USUAL_SHARPNESS
    return NoiseModel(sharpness, _biases(np.array(sharpness), scores, label_shares), matrix)


def wrong_share(pair_counts: Array) -> float:
    """Return the share of C × C counts that lies off the diagonal."""
    total = pair_counts.sum()
    return float((total - pair_counts.trace()) / max(total, 1e-9))


class Profile(NamedTuple):
    """What one site's labels say of β. The sites' profiles add up.

    Attributes:
        log_likelihoods: For each of `SHARPNESSES`, with the site's own parameters fitted.
        wrong_rows: For each, the expected number of wrong labels.
    """

    log_likelihoods: Array
    wrong_rows: Array


def profile(
    scores: Scores, labels: Labels, label_shares: Array, usual_redraws: Array | None = None
) -> Profile:
    """Fit a site's n single labels at every β. For ``usual_redraws``, see `_fit_grid`."""
    grid = _fit_grid(scores, labels, label_shares, SHARPNESSES, usual_redraws)
    rate_chances = softmax(grid.log_joint, axis=1)
    return Profile(logsumexp(grid.log_joint, axis=1), (rate_chances * grid.wrong_rows).sum(1))


def sharpness_chances(log_likelihoods: Array) -> Array:
    """Return the posterior over `SHARPNESSES`, under a log-normal prior that rules out 0."""
    deviations = np.log(SHARPNESSES[1:] / thresholds.USUAL_SHARPNESS) / thresholds.SHARPNESS_SPREAD
    return np.append(0, softmax(log_likelihoods[1:] - deviations**2 / 2))


def beats_chance(log_likelihoods: Array) -> bool:
    """Say whether the scores explain the labels better than the sites' class shares alone."""
    return bool(log_likelihoods[1:].max() > log_likelihoods[0] + thresholds.LEARNED_ABOVE)


def fit_site(
    scores: Scores,
    labels: Labels,
    label_shares: Array,
    sharpness: float,
    usual_redraws: Array | None = None,
) -> NoiseModel:
    """Fit one site's b and T to its n single labels, at a given β.

    First comes a matrix with few parameters, averaged over the posterior of its rate. It is then
    the prior for a full matrix, which can learn that one class is mistaken for another.
    """
    grid = _fit_grid(scores, labels, label_shares, np.array([sharpness]), usual_redraws)
    rate_chances = softmax(grid.log_joint[0])
    offsets = np.log(grid.class_weights[0]) @ rate_chances
    biases = _biases(np.array(sharpness), scores, label_shares) + offsets
    redraws = normalised(grid.redraws[0] @ (rate_chances * RATES))
    simple = _redrawn(float(rate_chances @ RATES), redraws)

    prior = NoiseModel(sharpness, biases, simple).prior(scores)
    matrix = simple
    for _ in range(_EM_STEPS):
        counts = _pair_counts(prior, matrix, labels)
        matrix = normalised(counts + thresholds.MATRIX_PRIOR_ROWS * simple)
    return NoiseModel(sharpness, biases, matrix)


class _Grid(NamedTuple):
    """A fit for each of G values of β and each of the R `RATES`."""

    log_joint: Array  # G × R: the log likelihood, and the log priors of all but β
    wrong_rows: Array  # G × R
    class_weights: Array  # G × C × R, factors on the federation's odds of each class
    redraws: Array  # G × C × R, q


def _fit_grid(
    scores: Scores,
    labels: Labels,
    label_shares: Array,
    sharpnesses: Array,
    usual_redraws: Array | None = None,
) -> _Grid:
    """Fit T = (1 − r) I + r 1qᵀ by EM: with probability r, a label is drawn from q, not copied.

    The site's mix of classes enters as a factor on each class. So the softmax is taken only once,
    and a step is a few matrix products over the whole grid. The prior draws q towards
    the C shares ``usual_redraws``, which by default are even.
    """
    classes = len(label_shares)
    one_hot = (labels[:, None] == np.arange(classes)).astype(float)  # n × C
    label_counts = one_hot.sum(0)[:, None]
    biases = _biases(sharpnesses, scores, label_shares)
    logits = sharpnesses[:, None, None] * scores.values + biases[:, None]
    shared_prior = softmax(logits, axis=2)  # G × n × C
    of_label = shared_prior[:, np.arange(len(labels)), labels, None]

    mix_prior = thresholds.MIX_PRIOR_ROWS * label_shares[:, None]
    usual = np.full((classes, 1), 1 / classes) if usual_redraws is None else usual_redraws[:, None]
    redraw_prior = thresholds.MATRIX_PRIOR_ROWS * usual
    class_weights = np.ones((len(sharpnesses), classes, len(RATES)))
    redraws = class_weights * usual

    for step in range(_EM_STEPS + 1):
        normalisers = shared_prior @ class_weights  # G × n × R
        label_is_class = of_label * class_weights[:, labels] / normalisers
        if_copied = (1 - RATES) * label_is_class
        likelihoods = if_copied + RATES * redraws[:, labels]
        copied = if_copied / likelihoods
        if step == _EM_STEPS:
            break
        copied_counts = one_hot.T @ copied  # G × C × R
        exposure = shared_prior.mT @ (copied / normalisers)
        class_weights = (copied_counts + mix_prior) / (exposure + mix_prior)
        redraws = normalised(label_counts - copied_counts + redraw_prior, axis=1)

    log_joint = np.log(likelihoods).sum(1) + _rate_log_prior()
    log_joint += (mix_prior * (np.log(class_weights) - class_weights + 1)).sum(1)
    log_joint += (redraw_prior * np.log(redraws / usual)).sum(1)
    wrong_rows = ((1 - copied) * (1 - label_is_class)).sum(1)
    return _Grid(log_joint, wrong_rows, class_weights, redraws)


def _rate_log_prior() -> Array:
    densities = np.exp(-thresholds.RATE_DECAY * RATES)
    return np.asarray(np.log(normalised(densities * np.gradient(RATES))))


def _biases(sharpness: Array, scores: Scores, label_shares: Array) -> Array:
    """Return the b at which a row with baseline scores gets the labels' shares, for each β."""
    return np.asarray(np.log(label_shares) - sharpness[..., None] * scores.baseline)


def _redrawn(rate: float, redraws: Array) -> Array:
    """Return (1 − r) I + r 1qᵀ."""
    return np.asarray((1 - rate) * np.eye(len(redraws)) + rate * redraws)


def _pair_counts(prior: Array, matrix: Array, labels: Labels) -> Array:
    return sums_by_label(posterior(prior, matrix.T[labels]), labels)
