"""Stage 4, feedback: the review queue, and the share of wrong labels that decisions on it show.

Checking suspects first mends the most labels, but only a random sample can measure the noise. The
queue does both: it is a random order in which suspects tend to come first. Each row's chance is
known, so its first k rows are a probability sample (Rosén, 1972), however much it favours them.

    wrong labels ≈ Σ suspicion, over all rows + Σ weight · (wrong − suspicion), over the sample

A row's weight is the number of rows that it stands for, itself included. This is the difference
estimator of survey sampling, which is also prediction-powered inference (Angelopoulos et al.,
2023). The wrong labels that decisions have mended are then subtracted, in the sample or not. So it
does no harm if a reviewer also picks rows, even by what the sample has shown.

`draw_queue` gives the order, `sample_weights` the weights, and `Estimate` the interval.
"""

import math
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedsift.auditing.stages.bounds import NoiseBound
from fedsift.core.arrays import Array, Mask

MIN_SAMPLE_SIZE = 10  # the decisions, in the queue's order, that an interval needs
NEXT_DECISIONS = 50  # reports predict how many wrong labels so many more decisions would find

_QUEUE_MIX = (0.5, 0.25, 0.25)  # the weights of three draws: even, by doubt and by likely error
_Z = 1.96  # the normal quantile of a two-sided 95% interval
_USUAL_READ_SHARE = 0.9  # of the rows that a person passes while working through the queue
_MAX_ACCIDENT_CHANCE = 0.05  # that rows which were picked freely pass for a sample


def draw_queue(
    posterior: Array, wrong_after_action: Array, waiting: Mask, rng: np.random.Generator
) -> tuple[NDArray[np.int64], Array]:
    """Draw the order in which a person should check the rows.

    Args:
        posterior: n × C probabilities of the true class.
        wrong_after_action: n, the probability that a row is wrong or unlabelled after the audit's
            own actions.
        waiting: n, marks the rows without a decision.
        rng: Draws the order.

    Returns:
        Each row's place from 1, and its chance of being first. Both are 0 unless it is waiting.
    """
    doubt = 1 - np.square(posterior).sum(1)  # the Gini impurity
    priorities = np.stack([np.ones(len(doubt)), doubt**3, wrong_after_action**2])
    priorities = priorities[:, waiting] + 1e-3
    chances = np.zeros(len(doubt))
    chances[waiting] = _QUEUE_MIX @ (priorities / priorities.sum(1, keepdims=True))

    # Each row arrives after an exponential time, at the rate of its chance. The order of arrival
    # is a weighted draw without replacement.
    arrival_times = rng.exponential(size=priorities.shape[1]) / chances[waiting]
    places = np.zeros(len(doubt), np.int64)
    places[waiting] = 1 + arrival_times.argsort().argsort()
    return places, chances


def sample_weights(weights: Array, places: Array, chances: Array, read: Mask) -> Array:
    """Return, for each of n rows, how many rows it stands for in the sample, itself included.

    The sample is the start of the queue that the reviewer has worked through. A row in it that was
    skipped has a weight too, as it may have been skipped for being wrong. A row that was answered
    out of turn may have been picked for any reason, and has none. A row that had left the queue
    before it was drawn stands for itself alone.

    The weights have six digits, as in audit.csv, so that storing them changes no figure.

    Args:
        weights: n, the result for earlier queues, or zeros.
        places: n, from `draw_queue`.
        chances: n, from `draw_queue`.
        read: n, `Decisions.read`.
    """
    is_queued = (places > 0) & (chances > 0)
    queue = np.flatnonzero(is_queued)
    queue = queue[places[queue].argsort(kind="stable")]
    sample = queue[: _sample_length(read[queue], places[queue], chances[queue])]
    if not len(sample):
        return weights

    # By the time t at which the sample's last row is expected to arrive, a row has arrived with
    # probability π = 1 − exp(−chance · t). It stands for 1 / π rows.
    remaining_chances = 1 - chances[sample].cumsum() + chances[sample]
    last_arrival = (1 / remaining_chances.clip(min=1e-9)).sum()
    new_weights = np.where(is_queued, 0.0, 1.0)
    new_weights[sample] = -1 / np.expm1(-chances[sample] * last_arrival)

    # This sample and the earlier ones are averaged by their precisions. With even chances, that
    # gives all their rows the same weight, as if they had come from one queue.
    earlier_size = np.count_nonzero(weights > 1)
    earlier_precision = earlier_size / (len(queue) + earlier_size)
    precision = len(sample) / max(len(queue) - len(sample), 1e-9)
    new_share = precision / (precision + earlier_precision)
    averaged = (1 - new_share) * weights + new_share * new_weights

    values, indices = np.unique(averaged, return_inverse=True)
    return np.array([float(f"{value:.6g}") for value in values])[indices]


def _sample_length(read: Mask, places: Array, chances: Array) -> int:
    """Return how many of the queue's first rows form the sample. The arguments are in its order.

    Each row that was read narrows the interval, and each that was skipped widens it. The sample
    ends where the interval would be narrowest if half of all labels were wrong.

    A person who picks rows freely hits some of the queue's first by accident, at the rate at which
    they hit the later ones. So a start of the queue counts only if working through it explains its
    hits far better. By Ville's inequality, accidents pass that test at any length only rarely.
    """
    if not read.any():
        return 0
    hits = read.cumsum()
    misses = places - hits  # with any line that was deleted from the file

    def later_sums(values: Array) -> Array:
        """Return, for each place in the queue, the sum of the values after it."""
        return np.append(values[:0:-1].cumsum()[::-1], 0)

    later_rates = later_sums(chances * read) / later_sums(chances).clip(min=1e-300)
    later_rates = later_rates.clip(1e-9, 1 - 1e-9)
    log_ratios = hits * np.log(_USUAL_READ_SHARE / later_rates)
    log_ratios += misses * np.log((1 - _USUAL_READ_SHARE) / (1 - later_rates))
    is_worked_through = (hits > misses) & (log_ratios > -math.log(_MAX_ACCIDENT_CHANCE))
    if not is_worked_through.any():
        return 0
    widths = _Z / np.sqrt(hits.clip(min=1)) + misses / places
    return 1 + int(np.where(is_worked_through, widths, np.inf).argmin())


@dataclass(frozen=True)
class Estimate:
    """The sums from which a number of wrong labels is estimated. Sites' estimates add up.

    Attributes:
        rows: The number of labels.
        expected: The expected number of wrong ones among the waiting rows, by their probabilities.
        sampled: The number of checked rows in the sample.
        correction: The weighted sum of outcome − probability, which corrects ``expected``.
        variance: The variance of the correction.
        heaviness: Σ k² over the sampled rows, where k is how many other rows each stands for. The
            larger it is, the more wrong labels the sample may have missed altogether.
        below: How far the count could be lower for rows whose outcome is unknown. Those are all
            waiting rows if there is no sample, and else those that were skipped, unsure or unread.
        above: How far it could be higher for those rows.
        mended: The number of labels that decisions have changed or dropped.
        checked: The number of labels that a person has read and decided, so that none is wrong.
    """

    rows: float = 0
    expected: float = 0
    sampled: float = 0
    correction: float = 0
    variance: float = 0
    heaviness: float = 0
    below: float = 0
    above: float = 0
    mended: float = 0
    checked: float = 0

    @classmethod
    def of(
        cls,
        probabilities: Array,
        outcomes: Array,
        waiting: Mask,
        weights: Array,
        presumed: Mask | None = None,
    ) -> Self:
        """Compute the sums for one site's n rows.

        Args:
            probabilities: n, that each label was wrong. None may depend on its own row's decision.
            outcomes: n, 1 for a label that was checked and wrong, 0 if it was right, and else NaN.
            waiting: n, marks the rows whose label can still be wrong.
            weights: n, from `sample_weights`.
            presumed: n, marks the labels that were changed unread. Their outcome is a guess, which
                may be off by as much as the probability that they were right.
        """
        if presumed is None:
            presumed = np.zeros(len(waiting), bool)
        expected = float(probabilities[waiting].sum())
        waiting_count = int(waiting.sum())
        unknown = np.isnan(outcomes)
        sampled = (weights > 1) & ~unknown & ~presumed
        if not (sampled.any() and waiting_count):
            return cls(len(probabilities), expected, below=expected, above=waiting_count - expected)

        # Scale the weights so that together they stand for exactly n rows.
        for_itself = np.minimum(weights, 1)
        for_others = weights - for_itself
        for_others = for_others * (len(weights) - for_itself.sum()) / for_others.sum()
        # A row that is no longer waiting takes its own error out of the total.
        factors = for_itself + for_others - ~waiting

        # How far each row's error may be below and above what is assumed of it.
        errors = np.where(unknown, 0, outcomes - probabilities)
        room_above = (unknown | presumed) * (1 - probabilities)
        room_below = np.where(unknown, probabilities, room_above)
        positive_factors = factors.clip(min=0)
        negative_factors = positive_factors - factors

        # A few errors may all be small by luck, so their variance is at least the predicted one.
        variance_factors = for_others**2 + for_others
        observed_variance = variance_factors @ errors**2
        predicted_variance = variance_factors @ (~unknown * probabilities * (1 - probabilities))
        worst_errors = unknown * np.maximum(probabilities, 1 - probabilities)
        variance = max(observed_variance, predicted_variance) + variance_factors @ worst_errors**2
        return cls(
            rows=len(probabilities),
            expected=expected,
            sampled=float(sampled.sum()),
            correction=float(factors @ errors),
            variance=float(variance),
            heaviness=float(for_others[sampled] @ for_others[sampled]),
            below=float(positive_factors @ room_below + negative_factors @ room_above),
            above=float(positive_factors @ room_above + negative_factors @ room_below),
        )

    @classmethod
    def total(cls, parts: Iterable["Estimate"]) -> Self:
        """Add up several sites' estimates, field by field."""
        by_field = zip(*(astuple(part) for part in parts), strict=True)
        return cls(*(math.fsum(values) for values in by_field))

    def share(self, bound: NoiseBound | None = None) -> dict[str, Any]:
        """Return the share of wrong labels, as result.json has it.

        Returns:
            ``estimate``, ``low``, ``high`` and ``basis``. The basis is "reviewed" if there is a
            sample or all rows are decided. Otherwise it is "visible": ``high`` is None, and so is
            ``estimate`` unless ``bound`` supports one.
        """
        bound = bound or NoiseBound()
        all_are_decided = not (self.sampled or self.below + self.above)
        if self.rows and all_are_decided:
            return self._share_from_sample(NoiseBound())
        if self.rows and self.sampled >= MIN_SAMPLE_SIZE:
            return self._share_from_sample(bound)
        return self._share_from_bound(bound)

    def _still_proven(self, bound: NoiseBound) -> float:
        """Return how many labels the bound proves to be wrong, after what decisions have mended."""
        return max(min(bound.wrong_rows - self.mended, self.rows - self.checked), 0)

    def _share_from_bound(self, bound: NoiseBound) -> dict[str, Any]:
        """Return `share` where there is no sample, so that only the bound gives a limit."""
        rows = max(self.rows, 1)
        low = min(self._still_proven(bound) / rows, 1)
        by_probabilities = min(self.expected / rows, 1)
        estimate = None
        if low > 0:
            estimate = max(by_probabilities, low)
        elif self.rows and bound.ceiling is not None:
            estimate = min(by_probabilities, bound.ceiling)
        return {"estimate": estimate, "low": low, "high": None, "basis": "visible"}

    def _share_from_sample(self, bound: NoiseBound) -> dict[str, Any]:
        """Return `share` with the sample's 95% interval. It counts labels until its last step."""
        rows = self.rows
        centre = min(max(self.expected + self.correction, 0), rows)

        def margin(share: float) -> float:
            """As in Wilson's interval, rows that the sample has missed add their variance."""
            skew = self.heaviness / rows * share
            return _Z**2 * skew / 2 + _Z * math.sqrt(self.variance + (_Z * skew / 2) ** 2)

        estimate = centre
        low = centre - margin(centre / rows) - self.below
        high = centre + margin(1 - centre / rows) + self.above
        if bound.can_tell:
            # The audit had figures of its own until the sample was large enough. They keep the
            # weight of the decisions until then, so that no single decision makes them jump.
            proven = self._still_proven(bound)
            audit_estimate = max(self.expected, proven)
            sample_weight = 1 - (MIN_SAMPLE_SIZE - 1) / self.sampled
            shift = (centre - audit_estimate) * sample_weight
            low = min(max(low, proven + min(shift, 0)), high)
            estimate = min(max(audit_estimate + shift, low), high)
        counts = np.clip([estimate, low, high], 0, rows - self.checked)
        estimate, low, high = (counts / rows).tolist()
        return {"estimate": estimate, "low": low, "high": high, "basis": "reviewed"}
