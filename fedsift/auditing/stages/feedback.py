"""Stage 4, feedback: learn from a few decided rows how the judge errs, and correct it on the rest.

The correction is a logistic regression on a few *terms*, each n × C, added to the logarithm of the
judge's probabilities. Three are plain: they flatten those probabilities, favour the given label,
and favour the judge's scores. The others are linear in the given label, in the scores and in the
row itself, with the decided rows' Σ ψrᵀ as their weights. r is what the plain terms get wrong.

A decided row's own part of that sum is taken out of its terms. So the regression weighs each term
by what it says of rows that it has not seen, and a term that says nothing gets no weight. For the
same reason, the decided rows show how often a corrected suggestion is right.

People often check only suspects, which say nothing of the other rows. So the undecided rows take
part too, with the judge's own probabilities as their targets, and weigh as a few decisions in all.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax, softmax

from fedsift.auditing.stages.scores import soft_log
from fedsift.auditing.stages.thresholds import RELABEL_PRECISION
from fedsift.core.decisions import Decisions
from fedsift.core.evidence import NO_LABEL, Labels
from fedsift.core.tensors import Array

LEAST_DECISIONS = 10
STEPS = np.array([1, 0.5, 0.2, 0.05])  # of a Newton step, all tried in one exchange
CONFIDENCES = 1 - (1 - RELABEL_PRECISION) / 2 ** np.arange(4)  # from which a row may be relabelled

_PLAIN_SPREADS = np.array([0.5, 1.5, 0.7])  # the deviations of the plain terms' priors
_LEARNED_TERMS = 4
_LEARNED_SPREAD = 0.5  # that of a learned term's size, in log odds
_FLOOR = 1e-3  # of a probability, so that no decision is out of the correction's reach
_RARE = 0.02  # the share below which a label's term is shrunk
_WEAK = 0.004  # the share of a row's variance below which a direction is not whitened
_ANCHOR_WEIGHT = 4  # of the undecided rows at all sites together, in decisions
_PER_PICKED = 0.15  # what each decision adds to that, if it is no part of the sample

# Limits of time.
_NEWTON_STEPS = 3
_DIRECTIONS = 128
_WHITENED_ROWS = 2000
_ANCHOR_ROWS = 200  # of a site's undecided rows, which stand for all
_BLOCK_ROWS = 4096


@dataclass(frozen=True)
class Correction:
    """What decisions have taught the judge.

    Attributes:
        weights: Of the terms.
        plain: The weights of the plain terms that gave r.
        moments: (2C + d) × C, Σ ψrᵀ.
        rows: How many decisions taught it.
        relabel_above: The corrected confidence from which the decided rows show relabels to be
            precise, or None if they show that for none.
    """

    weights: Array = field(default_factory=lambda: np.zeros(len(_PLAIN_SPREADS)))
    plain: Array = field(default_factory=lambda: np.zeros(len(_PLAIN_SPREADS)))
    moments: Array = field(default_factory=lambda: np.zeros(0))
    rows: int = 0
    relabel_above: float | None = None


class NewtonSums(NamedTuple):
    """Over the decided rows, for each of several sets of weights that are tried."""

    losses: Array
    gradients: Array
    hessians: Array
    squares: Array  # of each term, whatever the weights
    rows: Array


class Teachers(Protocol):
    """The sums that a correction needs, over all sites. `JudgedRows` has those of one."""

    def newton_sums(self, correction: Correction, tried: Array) -> NewtonSums: ...

    def moments(self, correction: Correction) -> Array: ...

    def suggestion_counts(self, correction: Correction) -> Array: ...


@dataclass(frozen=True)
class JudgedRows:
    """One site's rows, with what the judge said of each before any decision on it.

    Attributes:
        inputs: n × d.
        centre: d, the mean row of all sites.
        length: That of a centred row.
        shares: C, of all sites' labels.
        part: This site's share of all rows.
        fitted: n × C, roughly probabilities, without the row's label.
        believed: n × C probabilities, given that label.
        labels: n, as they came.
        decided: n, with ``NO_LABEL`` for a row that teaches nothing.
        picked: How many of the decided rows were picked out of turn.
    """

    inputs: Array
    centre: Array
    length: float
    shares: Array
    part: float
    fitted: Array
    believed: Array
    labels: Labels
    decided: Labels
    picked: int = 0

    def with_decisions(self, decisions: Decisions, teaching: NDArray[np.bool_]) -> Self:
        """Return the rows with the decided classes of those marked ``teaching``."""
        decided = np.where(teaching & decisions.fixed, decisions.answers, NO_LABEL)
        picked = int(((decided != NO_LABEL) & (decisions.weights == 0)).sum())
        return replace(self, decided=decided, picked=picked)

    def newton_sums(self, correction: Correction, tried: Array) -> NewtonSums:
        """``tried`` has a set of the terms' weights in each row."""
        taught = self._taught
        undecided = np.flatnonzero(self.decided == NO_LABEL)
        anchors = undecided[:: 1 + len(undecided) // _ANCHOR_ROWS]
        rows = np.append(taught, anchors)
        terms = np.stack(list(self._terms(correction, rows)), 2)  # rows × C × terms

        anchor_weight = _ANCHOR_WEIGHT * self.part + _PER_PICKED * self.picked
        anchor_targets = self.believed[anchors] * anchor_weight / max(len(anchors), 1)
        targets = np.vstack([np.eye(len(self.shares))[self.decided[taught]], anchor_targets])

        losses, gradients, hessians = [], [], []
        for weights in tried:
            logs = log_softmax(self._logs(rows) + terms @ weights, axis=1)
            chances = np.exp(logs)
            centred = terms - np.einsum("nc,nck->nk", chances, terms)[:, None]
            weighted = centred * (chances * targets.sum(1, keepdims=True))[:, :, None]
            losses.append(-(targets * logs).sum())
            gradients.append(-np.einsum("nc,nck->k", targets, centred))
            hessians.append(np.tensordot(weighted, centred, ((0, 1), (0, 1))))
        squares = np.square(terms[: len(taught)]).mean(1).sum(0)
        sums = losses, gradients, hessians, squares, [len(taught)]
        return NewtonSums(*map(np.array, sums))

    def moments(self, correction: Correction) -> Array:
        """Return the decided rows' Σ ψrᵀ, where ψ is the label, the scores and the row."""
        rows = self._taught
        features = np.hstack([self._given(rows), self._scores(rows), self._centred(rows)])
        return np.asarray(features.T @ self._residuals(correction, rows))

    def suggestion_counts(self, correction: Correction) -> Array:
        """Count the decided rows that would be relabelled from each of `CONFIDENCES`.

        Returns:
            Their number in a first row, and in a second how many of those would be wrong.
        """
        rows = self._taught[self.labels[self._taught] != NO_LABEL]
        probabilities = self._corrected(correction, rows)
        suggested = probabilities.argmax(1)
        is_disputed = suggested != self.labels[rows]
        is_changed = is_disputed & (probabilities.max(1) >= CONFIDENCES[:, None])
        is_wrong = is_changed & (suggested != self.decided[rows])
        return np.array([is_changed.sum(1), is_wrong.sum(1)], float)

    def corrected(self, correction: Correction) -> Array:
        """Return n × C probabilities. A decided row's owe next to nothing to its own decision."""
        if not correction.rows:
            return self.believed
        count = len(self.labels)
        blocks = np.array_split(np.arange(count), 1 + count // _BLOCK_ROWS)
        return np.vstack([self._corrected(correction, rows) for rows in blocks])

    def _corrected(self, correction: Correction, rows: Labels) -> Array:
        logits = self._logs(rows)
        for weight, term in zip(correction.weights, self._terms(correction, rows), strict=True):
            logits = logits + weight * term
        return np.asarray(softmax(logits, axis=1))

    def _terms(self, correction: Correction, rows: Labels) -> Iterator[Array]:
        given = self._given(rows)
        log_scores = soft_log(self.fitted[rows])
        yield -self._logs(rows)
        yield given
        yield log_scores - log_scores.mean(1, keepdims=True)
        if not correction.moments.size:
            return

        classes = len(self.shares)
        of_labels, of_scores, of_rows = np.split(correction.moments, [classes, 2 * classes])
        residuals = self._residuals(correction, rows)
        scores = self._scores(rows)
        centred = self._centred(rows)
        whitened = centred - centred @ self._directions @ self._directions.T
        for query, features, moments in [
            (given / (self.shares + _RARE), given, of_labels),
            (scores, scores, of_scores),
            (centred, centred, of_rows),
            (whitened, centred, of_rows),
        ]:
            own_part = (query * features).sum(1, keepdims=True) * residuals
            yield query @ moments - own_part

    def _residuals(self, correction: Correction, rows: Labels) -> Array:
        """Return r, which is 0 for an undecided row."""
        expected = self._corrected(Correction(weights=correction.plain), rows)
        decided = self.decided[rows, None]
        return np.where(decided == NO_LABEL, 0, (decided == np.arange(len(self.shares))) - expected)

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

    def _logs(self, rows: Labels) -> Array:
        return np.log(self.believed[rows].astype(np.float64) + _FLOOR)

    def _given(self, rows: Labels) -> Array:
        return np.asarray(self.labels[rows, None] == np.arange(len(self.shares)), np.float64)

    def _scores(self, rows: Labels) -> Array:
        return np.asarray(self.fitted[rows] - self.shares)

    def _centred(self, rows: Labels | slice) -> Array:
        return np.asarray((self.inputs[rows] - self.centre) / self.length, np.float32)


@dataclass(frozen=True)
class LocalTeachers:
    """Sites whose rows are all at hand."""

    sites: list[JudgedRows]

    def newton_sums(self, correction: Correction, tried: Array) -> NewtonSums:
        by_site = [site.newton_sums(correction, tried) for site in self.sites]
        return NewtonSums(*(np.sum(parts, axis=0) for parts in zip(*by_site, strict=True)))

    def moments(self, correction: Correction) -> Array:
        return np.asarray(sum(site.moments(correction) for site in self.sites))

    def suggestion_counts(self, correction: Correction) -> Array:
        return np.asarray(sum(site.suggestion_counts(correction) for site in self.sites))


def fit_correction(teachers: Teachers) -> Correction:
    """Fit the plain terms, then all, and last see from which confidence relabels are precise."""
    flattened = np.outer([0, 0.25, 0.5, 0.75], [1, 0, 0])
    plain = _newton(Correction(), flattened, teachers, _NEWTON_STEPS)
    if not plain.rows:
        return plain

    plain = replace(plain, plain=plain.weights)
    start = replace(plain, moments=teachers.moments(plain))
    tried = np.tile(np.pad(plain.weights, (0, _LEARNED_TERMS)), (len(STEPS), 1))
    correction = _newton(start, tried, teachers, _NEWTON_STEPS + 1)

    changed, wrong = teachers.suggestion_counts(correction)
    is_precise = wrong + 1 <= (1 - RELABEL_PRECISION) * changed  # none seen is not none
    if not is_precise.any():
        return correction
    return replace(correction, relabel_above=float(CONFIDENCES[is_precise.argmax()]))


def _newton(correction: Correction, tried: Array, teachers: Teachers, steps: int) -> Correction:
    """Take steps of Newton's method from the best of the ``tried`` weights, under a normal prior.

    A learned term's weight is never negative: having lost its own row's part, it would then be
    made to say that row's decision.
    """
    from scipy.optimize import lsq_linear  # slow to import

    least_loss = np.inf
    is_learned = np.arange(tried.shape[1]) >= len(_PLAIN_SPREADS)
    for _ in range(steps):
        sums = teachers.newton_sums(correction, tried)
        rows = round(sums.rows[0])
        if rows < LEAST_DECISIONS:
            return Correction()
        spreads = _LEARNED_SPREAD / np.sqrt(sums.squares / rows + 1e-12)
        spreads[~is_learned] = _PLAIN_SPREADS
        losses = sums.losses + np.square(tried / spreads).sum(1) / 2
        best = losses.argmin()
        if losses[best] >= least_loss:
            break
        least_loss = losses[best]
        weights = tried[best]
        correction = replace(correction, weights=weights, rows=rows)

        # In units of the prior's deviations, the step is a bounded least-squares problem.
        gradient = sums.gradients[best] * spreads + weights / spreads
        hessian = sums.hessians[best] * np.outer(spreads, spreads) + np.eye(len(weights))
        root = np.linalg.cholesky(hessian)
        lower_bounds = np.where(is_learned, -weights / spreads, -np.inf)
        step = lsq_linear(root.T, -np.linalg.solve(root, gradient), (lower_bounds, np.inf), "bvls")
        tried = weights + STEPS[:, None] * step.x * spreads
    return correction
