"""How much of the disagreement between a judge and the labels is the labels' fault.

A blurred judge (small β) and noisy labels can be told apart only where the judge is sure, and a
small site has few such rows. So one noise model is fitted to all sites' rows together, for each β
of a grid, by expectation and maximisation over sums. It is blind to sites, so it holds however the
rows are shared among them.

The scores must not have learned from their own row's label.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from fedsift.methods.mistakes import Labels, NoiseParameters, normalised, sums_by_label
from fedsift.methods.neighbours import Array

SHARPNESSES = 2 ** (np.arange(15) / 4)  # β
ODDS = np.array([1 / 8, 1 / 3, 1 / 1.6, 1 / 1.2, 1, 1.2, 1.6, 3])  # factors on those of a mistake

_USUAL_SHARPNESS, _SHARPNESS_SPREAD = 3.5, 0.5  # of the prior on log β
_DOUBT = 5  # in log odds, that labels are random: where data cannot tell, they are believed
_CONFUSION_ROWS = 10  # how strongly a row of the confusion matrix is drawn to even noise
_OVERSHOOT = 1.5  # of each step in the biases, which would converge slowly
_QUANTILES = [0.1, 0.5, 0.9]  # of β, over which verdicts are averaged
_SHARP = 10  # the place in the grid up to which human noise raises β
_RIVALRY = [0.6, 1.4]  # wrong rows over unsure ones: where the raise starts, and where it is full
_SLACK, _SLACK_A_ROW = 2, 1e-3  # in log likelihood: what the form of the model alone may cost
_MISSED = 0.7  # the most that a judge may miss of the rows outside the commonest class
_ENOUGH_ROWS = 2000
_MOST_UNSURE = 1 / 3  # of the rows, for a judge to measure less noise than that
_FLOOR = 0.25  # of an even share: where the logarithm of a fitted value starts to flatten


class EStepStats(NamedTuple):
    """Sums over rows, for each β of the grid."""

    likelihoods: Array  # ODDS; in logarithms
    pairs: Array  # C × C, the rows by true class and label
    expected: Array  # C, the rows by true class if no label were seen
    unsure: Array  # the rows that the judge expects to get wrong


class Calibration(NamedTuple):
    models: list[NoiseParameters]  # over which verdicts are averaged
    cautious: NoiseParameters  # the middling one before `raised`, on which labels are changed
    unsure: bool  # whether the judge errs so often that its errors would pass for noise


def as_scores(fitted: Array) -> Array:
    """Take the logarithm of n × C regression outputs, in a form that allows negative ones."""
    return np.asarray(np.arcsinh(fitted.shape[1] / (2 * _FLOOR) * fitted))


def initial_parameters(shares: Array) -> list[NoiseParameters]:
    """Start from the mix of labels. A class that has none is never the true one."""
    biases, shares = np.where(shares > 0, 0, -30.0), normalised(shares + 1e-9)
    confusion = even_confusion(0.2 * _chance(shares), len(shares))
    return [NoiseParameters(float(beta), biases, shares, confusion) for beta in SHARPNESSES]


def e_step(grid: list[NoiseParameters], scores: Array, labels: Labels) -> EStepStats:
    """Return the sums over n rows, from their n × C scores and their labels."""
    stats = [_sums(parameters, scores, labels) for parameters in grid]
    return EStepStats(*map(np.array, zip(*stats, strict=True)))


def _sums(parameters: NoiseParameters, scores: Array, labels: Labels) -> EStepStats:
    """Return those of one model."""
    prior = parameters.prior(scores)
    joint = prior * parameters.confusion.T[labels]  # of each true class and the row's label
    pairs = sums_by_label(normalised(joint), labels)

    # As `_with_odds` would give for each factor, but without its C × C matrix.
    right = parameters.confusion.diagonal()[:, None]
    row_sums = right + ODDS * (1 - right)  # C × ODDS
    given = np.arange(len(labels)), labels
    if_right = joint[given][:, None] / row_sums[labels]
    joint[given] = 0
    if_wrong = joint @ (ODDS / row_sums)
    likelihoods = np.log(if_right + if_wrong).sum(0)
    return EStepStats(likelihoods, pairs, prior.sum(0), (1 - prior.max(1)).sum())


def matched(grid: list[NoiseParameters], summed: EStepStats) -> list[NoiseParameters]:
    """Take the first step: move the biases so that each class is about as common as its label.

    Else a large β would explain a rare class away as noise, whatever the scores are worth.
    """
    steps = np.log((summed.pairs.sum(1) + 1e-4) / (summed.expected + 1e-4))
    return [replace(p, biases=p.biases + step) for p, step in zip(grid, steps, strict=True)]


def improved(grid: list[NoiseParameters], summed: EStepStats) -> list[NoiseParameters]:
    """Take a later step. The noise's size, which moves slowest, comes from a search over `ODDS`."""
    better = []
    for parameters, likelihoods, pairs, expected, _ in zip(grid, *summed, strict=True):
        rates = _rates(parameters)
        rate, rows = softmax(likelihoods - _doubts(parameters)) @ rates, pairs.sum(1)
        mix = normalised(rows + 1)
        confusion = normalised(pairs + _CONFUSION_ROWS * even_confusion(rate, len(mix)))
        found = 1 - confusion.diagonal() @ mix
        confusion = _with_odds(confusion, rate / (1 - rate) * (1 - found) / found)
        biases = parameters.biases + _OVERSHOOT * np.log((rows + 1) / (expected + 1))
        better.append(NoiseParameters(parameters.sharpness, biases, mix, confusion))
    return better


def fit(shares: Array, summed: Callable[[list[NoiseParameters]], EStepStats]) -> Calibration:
    """Take six steps. ``summed`` gives the `e_step` of all rows."""
    grid = initial_parameters(shares)
    grid = matched(grid, summed(grid))
    for _ in range(5):
        grid = improved(tried := grid, stats := summed(grid))
    places = plausible(tried, stats)
    sharper = raised(places, tried, stats)
    most = stats.pairs[0].sum() * max(grid[sharper[1]].noise(), _MOST_UNSURE)
    unsure = bool(stats.unsure[sharper[1]] > most)
    return Calibration([grid[place] for place in sharper], grid[places[1]], unsure)


def plausible(grid: list[NoiseParameters], summed: EStepStats) -> Labels:
    """Return the places of a blurred, a middling and a sharp model. Many rows make them one."""
    unusual = np.log(SHARPNESSES / _USUAL_SHARPNESS) / _SHARPNESS_SPREAD
    doubts = np.array([_doubts(parameters) for parameters in grid])
    chances = softmax(logsumexp(summed.likelihoods - doubts, axis=1) - unusual**2 / 2)
    return np.asarray(chances.cumsum().searchsorted(_QUANTILES))


def raised(places: Labels, grid: list[NoiseParameters], summed: EStepStats) -> list[int]:
    """Raise β where the noise that can be seen rivals the judge's own doubt.

    People also err on ambiguous rows, which no likelihood can tell from a blurred judge. Nor can it
    tell noise on a rare class, which looks like an even chance of that class everywhere. So a
    sharper model counts too, at half, if it fits about as well and still finds the rarer classes.
    """
    rows, fits = summed.pairs[0].sum(), summed.likelihoods.max(1)
    rivalry = rows * np.array([parameters.noise() for parameters in grid]) / (summed.unsure + 1)
    finds = summed.unsure < _MISSED * (rows - summed.expected.max(1))
    sharper = rivalry[finds & (fits > fits.max() - _SLACK - _SLACK_A_ROW * rows)].max(initial=0)
    human = np.interp(np.maximum(rivalry[places], sharper / 2), _RIVALRY, [0, 1])
    human *= min(rows / _ENOUGH_ROWS, 1) ** 2
    # The least sharp of the best fits, which under heavy noise on a rare class is sharper still.
    goal = max(_SHARP, int((finds & (fits > fits.max() - _SLACK)).argmax()))
    return [int(p) for p in places + (human * (goal - places) * (places < _SHARP)).round()]


def reliability(fitted: Array, labels: Labels, shares: Array) -> float:
    """Return a weight for a site's rows, as weighted least squares would: 1 for a usual site.

    It is how strongly the labels follow the regression, over how far they scatter around it.
    Both are drawn to 1, so that a few rows prove little.
    """
    targets, seen = np.eye(len(shares))[labels], fitted.clip(min=1e-9)
    seen /= seen.sum(1, keepdims=True)
    centred = fitted - shares
    slope = ((centred * (targets - shares)).sum() + 1) / (np.square(centred).sum() + 1)
    scatter = (np.square(targets - seen).sum() + 5) / ((seen * (1 - seen)).sum() + 5)
    return float(np.clip(slope / scatter, 0.03, 4))


def with_prior(
    grid: list[NoiseParameters], stats: EStepStats, rate: float, deviation: float
) -> EStepStats:
    """Add a normal prior on the share of wrong labels to the likelihoods."""
    gaps = np.array([_rates(parameters) for parameters in grid]) - rate
    return stats._replace(likelihoods=stats.likelihoods - np.square(gaps / deviation) / 2)


def matching_temperature(scores: Array, probabilities: Array) -> float:
    """Return the temperature at which another model's scores best match these probabilities."""
    gaps = (scores - scores.max(1, keepdims=True)).astype(np.float64)
    margin = max(float(np.median(-np.sort(gaps)[:, -2])), 1e-6)
    temperatures = margin * 2 ** (np.arange(-20, 21) / 4)
    logits = (gaps / temperature for temperature in temperatures)
    losses = [-(probabilities * np.log(softmax(z, axis=1) + 1e-4)).sum() for z in logits]
    return float(temperatures[np.argmin(losses)])


def even_confusion(rate: float, classes: int) -> Array:
    """Return the confusion matrix in which all mistakes are as likely, and add up to this rate."""
    return np.where(np.eye(classes), 1 - rate, rate / max(classes - 1, 1))


def _chance(mix: Array) -> float:
    """Return how often a label that is drawn from the mix is wrong."""
    return max(float(1 - mix @ mix), 1e-6)


def _doubts(parameters: NoiseParameters) -> Array:
    return _DOUBT * _rates(parameters) / _chance(parameters.mix)


def _with_odds(confusion: Array, factor: float) -> Array:
    return normalised(confusion * np.where(np.eye(len(confusion)), 1, factor))


def _rates(parameters: NoiseParameters) -> Array:
    """Return the share of wrong labels for each of `ODDS`."""
    right = parameters.confusion.diagonal()
    return np.asarray(1 - right / (right + ODDS[:, None] * (1 - right)) @ parameters.mix)
