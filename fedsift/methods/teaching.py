"""Learn from a few decided rows how the judge errs, and correct it on all the others.

The correction is a logistic regression on a few *terms*, each n × C, added to the logarithm of the
judge's probabilities. Three are plain: they flatten those probabilities, favour the given label,
and favour the judge's scores. The others are linear in the given label, in the scores and in the
row itself, with the decided rows' Σ ψrᵀ as their weights. r is what the plain terms get wrong.

A decided row's own part of that sum is taken out of its terms. So the regression weighs each term
by what it says of rows that it has not seen, and a term that says nothing gets no weight.

People often check only suspects, which say nothing of the other rows. So the undecided rows take
part too, with the judge's own probabilities as their targets, and weigh as a few decisions in all.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax, softmax

from fedsift.core.decisions import Decisions
from fedsift.core.evidence import NO_LABEL, Labels
from fedsift.methods.calibration import as_scores
from fedsift.methods.neighbours import Array

LEAST_DECISIONS = 10
STEPS = np.array([1, 0.5, 0.2, 0.05])  # of a Newton step, all tried in one exchange

_PLAIN = np.array([0.5, 1.5, 0.7])  # the deviations of the plain terms' priors
_LEARNED_TERMS = 4
_LEARNED = 0.5  # that of a learned term's size, in log odds
_FLOOR = 1e-3  # of a probability, so that no decision is out of the correction's reach
_RARE = 0.02  # the share below which a label's term is shrunk
_DIRECTIONS, _WHITENED_ROWS = 128, 2000
_WEAK = 0.004  # the share of a row's variance below which a direction is not whitened
_NEWTON_STEPS = 3
_ANCHOR_ROWS = 200  # of a site's undecided rows, which stand for all
_ANCHOR = 4  # their weight at all sites together, in decisions,
_PER_PICKED = 0.15  # and what each decision adds to it that is no part of the sample


@dataclass(frozen=True)
class Correction:
    weights: Array = field(default_factory=lambda: np.zeros(len(_PLAIN)))  # of the terms
    plain: Array = field(default_factory=lambda: np.zeros(len(_PLAIN)))  # those that gave r
    moments: Array = field(default_factory=lambda: np.zeros(0))  # (2C + d) × C
    rows: int = 0  # that taught it


class NewtonSums(NamedTuple):
    """Over the decided rows, for each of several weights that are tried."""

    losses: Array
    gradients: Array
    hessians: Array
    squares: Array  # of each term, whatever the weights
    rows: Array


@dataclass(frozen=True)
class JudgedRows:
    """One site's rows, with what the judge said of each before any decision on it."""

    inputs: Array  # n × d
    centre: Array  # d, the mean row of all sites
    length: float  # of a centred row
    shares: Array  # C, of all sites' labels
    part: float  # this site's share of all rows
    fitted: Array  # n × C, without the row's label
    believed: Array  # n × C probabilities, given that label
    labels: Labels  # as they came
    decided: Labels  # ``NO_LABEL`` for a row that teaches nothing
    picked: int = 0  # how many of the others were picked out of turn

    def with_decisions(self, decisions: Decisions, teaching: NDArray[np.bool_]) -> Self:
        """Return the rows with the decided classes of those marked ``teaching``."""
        decided = np.where(teaching & decisions.fixed, decisions.answers, NO_LABEL)
        picked = int(((decided != NO_LABEL) & (decisions.weights == 0)).sum())
        return replace(self, decided=decided, picked=picked)

    @cached_property
    def _taught(self) -> Labels:
        return np.flatnonzero(self.decided != NO_LABEL)

    @cached_property
    def _directions(self) -> Array:
        """V, such that I − VVᵀ evens out the directions in which this site's rows vary most."""
        rows = self._centred(slice(None, None, 1 + len(self.inputs) // _WHITENED_ROWS))
        sketch = rows.T @ np.random.default_rng(0).standard_normal((len(rows), _DIRECTIONS), "f")
        basis = np.linalg.qr(rows.T @ (rows @ sketch))[0]
        _, values, vectors = np.linalg.svd(rows @ basis, full_matrices=False)
        return np.asarray(basis @ vectors.T * values / np.sqrt(values**2 + _WEAK * len(rows)))

    def newton_sums(self, correction: Correction, tried: Array) -> NewtonSums:
        """``tried`` has a set of the terms' weights in each row."""
        taught, others, sums = self._taught, np.flatnonzero(self.decided == NO_LABEL), []
        others = others[:: 1 + len(others) // _ANCHOR_ROWS]
        terms = np.stack([*self._terms(correction, rows := np.append(taught, others))], 2)
        weight = _ANCHOR * self.part + _PER_PICKED * self.picked
        anchors = self.believed[others] * weight / max(len(others), 1)
        truth = np.vstack([np.eye(len(self.shares))[self.decided[taught]], anchors])
        for weights in tried:
            logs = log_softmax(self._logs(rows) + terms @ weights, axis=1)
            centred = terms - np.einsum("nc,nck->nk", chances := np.exp(logs), terms)[:, None]
            chances *= truth.sum(1, keepdims=True)
            hessian = np.tensordot(centred * chances[:, :, None], centred, ((0, 1), (0, 1)))
            sums.append((-(truth * logs).sum(), -np.einsum("nc,nck->k", truth, centred), hessian))
        losses, gradients, hessians = map(np.array, zip(*sums, strict=True))
        squares = np.square(terms[: len(taught)]).mean(1).sum(0)
        return NewtonSums(losses, gradients, hessians, squares, np.array([len(taught)]))

    def moments(self, correction: Correction) -> Array:
        """Return the decided rows' Σ ψrᵀ, where ψ is the label, the scores and the row."""
        rows = self._taught
        features = np.hstack([self._given(rows), self._scores(rows), self._centred(rows)])
        return np.asarray(features.T @ self._residuals(correction, rows))

    def corrected(self, correction: Correction) -> Array:
        """Return n × C probabilities. A decided row's owe next to nothing to its own decision."""
        if not correction.rows:
            return self.believed
        blocks = []
        for rows in np.array_split(np.arange(count := len(self.labels)), 1 + count // 4096):
            terms = zip(correction.weights, self._terms(correction, rows), strict=True)
            blocks.append(softmax(self._logs(rows) + sum(w * term for w, term in terms), axis=1))
        return np.vstack(blocks)

    def _terms(self, correction: Correction, rows: Labels) -> Iterator[Array]:
        scores, given = as_scores(self.fitted[rows]), self._given(rows)
        yield from (-self._logs(rows), given, scores - scores.mean(1, keepdims=True))
        if not correction.moments.size:
            return
        classes, own = len(self.shares), self._residuals(correction, rows)
        of_labels, of_scores, of_rows = np.split(correction.moments, [classes, 2 * classes])
        scores, centred, directions = self._scores(rows), self._centred(rows), self._directions
        for query, features, moments in [
            (given / (self.shares + _RARE), given, of_labels),
            (scores, scores, of_scores),
            (centred, centred, of_rows),
            (centred - centred @ directions @ directions.T, centred, of_rows),
        ]:
            yield query @ moments - (query * features).sum(1, keepdims=True) * own

    def _residuals(self, correction: Correction, rows: Labels) -> Array:
        terms = np.stack([*self._terms(Correction(), rows)], 2)
        expected = softmax(self._logs(rows) + terms @ correction.plain, axis=1)
        decided = self.decided[rows, None]
        return np.where(decided == NO_LABEL, 0, (decided == np.arange(len(self.shares))) - expected)

    def _logs(self, rows: Labels) -> Array:
        return np.log(self.believed[rows].astype(np.float64) + _FLOOR)

    def _given(self, rows: Labels) -> Array:
        return np.asarray(self.labels[rows, None] == np.arange(len(self.shares)), np.float64)

    def _scores(self, rows: Labels) -> Array:
        return np.asarray(self.fitted[rows] - self.shares)

    def _centred(self, rows: Labels | slice) -> Array:
        return np.asarray((self.inputs[rows] - self.centre) / self.length, np.float32)


def fit(
    newton_sums: Callable[[Correction, Array], NewtonSums], moments: Callable[[Correction], Array]
) -> Correction:
    """Fit the plain terms, and then all. Both arguments add up `JudgedRows`' over the sites."""
    flattened = np.outer([0, 0.25, 0.5, 0.75], [1, 0, 0])
    plain = _descended(Correction(), flattened, newton_sums, _NEWTON_STEPS)
    if not plain.rows:
        return plain
    summed = moments(plain := replace(plain, plain=plain.weights))
    tried = np.tile(np.pad(plain.weights, (0, _LEARNED_TERMS)), (len(STEPS), 1))
    return _descended(replace(plain, moments=summed), tried, newton_sums, _NEWTON_STEPS + 1)


def _descended(
    correction: Correction,
    tried: Array,
    newton_sums: Callable[[Correction, Array], NewtonSums],
    steps: int,
) -> Correction:
    """Newton's method, under a normal prior.

    A learned term's weight is never negative: having lost its own row's part, it would then be
    made to say that row's decision.
    """
    from scipy.optimize import lsq_linear  # slow to import

    least, learned = np.inf, np.arange(tried.shape[1]) >= len(_PLAIN)
    for _ in range(steps):
        sums = newton_sums(correction, tried)
        if (rows := round(sums.rows[0])) < LEAST_DECISIONS:
            return Correction()
        deviations = _LEARNED / np.sqrt(sums.squares / rows + 1e-12)
        deviations[~learned] = _PLAIN
        losses = sums.losses + np.square(tried / deviations).sum(1) / 2
        if losses[best := losses.argmin()] >= least:
            break
        least, weights = losses[best], tried[best]
        correction = replace(correction, weights=weights, rows=rows)
        gradient = sums.gradients[best] * deviations + weights / deviations
        hessian = sums.hessians[best] * np.outer(deviations, deviations) + np.eye(len(weights))
        root, bounds = (
            np.linalg.cholesky(hessian),
            np.where(learned, -weights / deviations, -np.inf),
        )
        step = lsq_linear(root.T, -np.linalg.solve(root, gradient), (bounds, np.inf), "bvls").x
        tried = weights + STEPS[:, None] * step * deviations
    return correction


def fit_together(sites: list[JudgedRows]) -> Correction:
    """Fit to sites whose rows are all at hand."""

    def newton_sums(correction: Correction, tried: Array) -> NewtonSums:
        parts = zip(*(site.newton_sums(correction, tried) for site in sites), strict=True)
        return NewtonSums(*(np.sum(part, axis=0) for part in parts))

    return fit(newton_sums, lambda plain: np.sum([site.moments(plain) for site in sites], axis=0))
