"""A model of how labels come about, given a judge's scores, and its fit to one site.

A row's true class y is drawn from softmax(β · scores + biases), and its label from row y of a
confusion matrix. A site departs from that by a factor on each pair of true class and label.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from fedsift.methods.neighbours import Array

Labels = NDArray[np.int64]

_SWEEPS = 6
_OUTLIERS = 0.005
_MIX_ROWS = 10  # how strongly a site's mix of classes is drawn to the federation's
_OWN_MIX = 3  # the gain in log likelihood that shows a site's mix to be missing from the scores
_SHAPES = {"wrong": 1, "label": 5, "class": 10, "pair": 5}  # of the factors' gamma priors


@dataclass(frozen=True)
class NoiseParameters:
    sharpness: float  # β
    biases: Array  # C
    mix: Array  # C, the shares of the true classes
    confusion: Array  # C × C; true class, then label

    def prior(self, scores: Array) -> Array:
        """Return n × C probabilities of the true class, before any label is seen."""
        return np.asarray(softmax(self.sharpness * scores + self.biases, axis=1))

    def noise(self) -> float:
        return float(1 - self.confusion.diagonal() @ self.mix)


@dataclass(frozen=True)
class SiteNoise:
    shared: NoiseParameters
    pairs: Array  # C × C, the shared confusion matrix times the site's factors

    def posterior(self, scores: Array, labels: Labels, outliers: float = 0) -> Array:
        """Return n × C probabilities of the true class, given each label that is not -1.

        ``outliers`` is the share of rows whose scores say nothing.
        """
        likelihoods = np.vstack([self.pairs.T, self.pairs.sum(1)])
        prior = (1 - outliers) * self.shared.prior(scores) + outliers / len(self.pairs)
        return normalised(prior * likelihoods[labels])

    def assured(self, scores: Array, labels: Labels) -> Array:
        """Return lower probabilities, on which a label may be changed without a person's look.

        They are 0 where the judge expects to err more often than the labels do. Its disputes are
        then mostly with unusual rows, or come from mistakes that it has learned.
        """
        posterior, own = self.posterior(scores, labels, _OUTLIERS), labels >= 0
        wrong = 1 - posterior[own, labels[own]]
        return np.asarray(
            posterior * (wrong.sum() > (1 - self.shared.prior(scores[own]).max(1)).sum())
        )


def fit_site(shared: NoiseParameters, scores: Array, labels: Labels) -> SiteNoise:
    """Fit a site's factors to its labels.

    A site may hold more of a class because it meets that class more often, or because its rows
    were picked by their label. The factors start from each in turn, and the likelier is kept.
    But where the features reveal the site, the scores have its mix already, and neither is used.
    """
    prior = shared.prior(scores)
    met: Array = np.ones(len(shared.mix))
    for _ in range(_SWEEPS):
        met = _against(shared.mix, normalised(prior * met).sum(0))
    label_counts = np.bincount(labels, minlength=len(met)).astype(float)
    picked = _against(shared.mix @ shared.confusion, label_counts)

    def log_likelihood(pairs: Array) -> float:
        """Of the rows as well as of their labels, which alone cannot tell the two apart."""
        return float(np.log((prior * pairs.T[labels]).sum(1) / (shared.mix @ pairs).sum()).sum())

    def explained(pairs: Array) -> float:
        return float(np.log((prior * pairs.T[labels]).sum(1) / (prior @ pairs.sum(1))).sum())

    starts: list[Array] = [shared.confusion * met[:, None], shared.confusion * picked]
    if max(map(explained, starts)) < explained(shared.confusion) + _OWN_MIX:
        starts = [shared.confusion]
    fits = [_scaled_by_group(start, prior, labels) for start in starts]
    return SiteNoise(shared, _scaled_by_pair(max(fits, key=log_likelihood), prior, labels))


def sums_by_label(posterior: Array, labels: Labels) -> Array:
    """Return the C × C rows by true class and label, from n × C probabilities and n labels."""
    classes = posterior.shape[1]
    cells = np.arange(classes) * classes + labels[:, None]
    sums = np.bincount(cells.ravel(), posterior.ravel(), minlength=classes**2)
    return sums.astype(float, copy=False).reshape(classes, classes)


def counted(pairs: Array, prior: Array, labels: Labels) -> tuple[Array, Array]:
    """Return the rows by true class and label: knowing their labels, and not knowing."""
    observed = sums_by_label(normalised(prior * pairs.T[labels]), labels)
    expected = prior.T @ (1 / (prior @ pairs.sum(1, keepdims=True)))
    return observed, expected * pairs


def normalised(weights: Array) -> Array:
    return np.asarray(weights / weights.sum(-1, keepdims=True))


def _against(shares: Array, counts: Array) -> Array:
    return np.asarray(normalised(counts + _MIX_ROWS * shares) / shares)


def _scaled_by_group(pairs: Array, prior: Array, labels: Labels) -> Array:
    """Iterative scaling: each factor moves until the rows that it expects are those observed.

    There is a factor for the right and for the wrong labels, for each label, and for each class.
    Their totals are margins of `counted`, which cost far less than its C × C matrices.
    """
    pairs = pairs.copy()
    given = np.arange(len(labels)), labels
    factors: dict[str, Array] = dict.fromkeys(["wrong", "label", "class"], np.ones(1))
    for name in [*factors] * _SWEEPS:
        row_sums = pairs.sum(1)
        weights = prior.T @ (1 / (prior @ row_sums))  # times a pair, its expected rows
        if name == "label":
            observed = np.bincount(labels, minlength=len(pairs)).astype(float)
            expected = weights @ pairs
        else:
            posterior = normalised(prior * pairs.T[labels])
            observed = posterior.sum(0)
            expected = weights * row_sums
            if name == "wrong":
                observed = _right_and_wrong(posterior[given].sum(), observed.sum())
                expected = _right_and_wrong(weights @ pairs.diagonal(), expected.sum())

        factor = _factor(observed, expected / factors[name], name)
        step = factor / factors[name]
        factors[name] = factor
        if name == "label":
            pairs *= step
        elif name == "class":
            pairs *= step[:, None]
        else:
            right = pairs.diagonal() * step[0]
            pairs *= step[1]
            np.fill_diagonal(pairs, right)
    return pairs


def _scaled_by_pair(start: Array, prior: Array, labels: Labels) -> Array:
    """Do the same with a factor for each pair of true class and label."""
    factors = np.ones_like(start)
    for _ in range(_SWEEPS):
        observed, expected = counted(start * factors, prior, labels)
        factors = _factor(observed, expected / factors, "pair")
    return start * factors


def _right_and_wrong(right: float, total: float) -> Array:
    return np.array([right, total - right])


def _factor(observed: Array, expected: Array, group: str) -> Array:
    """Return the mean of a factor's gamma posterior. ``expected`` is without that factor."""
    return (observed + _SHAPES[group]) / (expected + _SHAPES[group])
