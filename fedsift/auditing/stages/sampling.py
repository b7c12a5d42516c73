"""Stage 4, feedback: the review queue, and the share of wrong labels that decisions on it show.

Checking suspects first mends the most labels, but only a random sample can measure the noise. The
queue does both: it is a random order in which suspects tend to come first. Each row's chance is
known, so its first k rows are a probability sample (Rosén, 1972), however much it favours them.

    wrong labels ≈ Σ suspicion, over waiting rows + Σ weight · (wrong − suspicion), over the sample

A decided row's weight is the number of waiting rows that it stands for. This is the difference
estimator of survey sampling, which is also prediction-powered inference (Angelopoulos et al.,
2023). `draw_queue` gives the order, `sample_weights` the weights, and `Estimate` the interval.
"""

import math
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedsift.auditing.stages.bounds import Mask, NoiseBound
from fedsift.core.arrays import Array

MIN_SAMPLE_SIZE = 10  # the decisions, in the queue's order, that an interval needs
NEXT_DECISIONS = 50  # reports predict how many wrong labels so many more decisions would find

_QUEUE_MIX = (0.5, 0.25, 0.25)  # the weights of three draws: even, by doubt and by likely error
_MIN_ANSWERED_SHARE = 0.9  # of the queue's first rows, for them to count as a sample
_Z = 1.96  # the normal quantile of a two-sided 95% interval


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


def sample_weights(weights: Array, places: Array, chances: Array, answered: Mask) -> Array:
    """Return, for each of n rows, how many waiting rows it stands for in the sample.

    The sample is the longest start of the queue that is nearly all answered. A row that was
    answered out of turn may have been picked for any reason, and so stands for none.

    Args:
        weights: n, the result for earlier queues, or zeros.
        places: n, from `draw_queue`.
        chances: n, from `draw_queue`.
        answered: n, marks the rows that have an answer.
    """
    new_answers = np.flatnonzero(answered & (places > 0) & (chances > 0))
    new_answers = new_answers[places[new_answers].argsort()]
    answers_so_far = np.arange(1, len(new_answers) + 1)
    in_turn = np.flatnonzero(answers_so_far >= _MIN_ANSWERED_SHARE * places[new_answers])
    sample = new_answers[: in_turn.max(initial=-1) + 1]
    # A person who picks rows freely may hit the queue's first few by accident.
    if not len(sample) or len(sample) < min(MIN_SAMPLE_SIZE, len(new_answers) / 2):
        return weights

    # By the time t at which the sample's last row is expected to arrive, a row has arrived with
    # probability π = 1 − exp(−chance · t). It stands for (1 − π) / π rows that have not.
    remaining_chances = 1 - chances[sample].cumsum() + chances[sample]
    last_arrival = (1 / remaining_chances.clip(min=1e-9)).sum()
    odds_of_arrival = np.expm1((chances[sample] * last_arrival).clip(max=30))

    # This sample and the earlier ones are averaged by their sizes.
    new_share = len(sample) / (len(sample) + np.count_nonzero(weights))
    weights = (1 - new_share) * weights
    weights[sample] = new_share / odds_of_arrival
    return weights


@dataclass(frozen=True)
class Estimate:
    """The sums from which a number of wrong labels is estimated. Sites' estimates add up.

    Attributes:
        rows: The number of labels.
        expected: The expected number of wrong ones among the waiting rows, by their probabilities.
        sampled: The number of decided rows in the sample.
        correction: The sample's weighted sum of outcome − probability, which corrects ``expected``.
        variance: The variance of the correction.
        heaviness: The sum of the squares of the sample's weights.
        below: How far the count could be lower among the rows that no decided row stands for. Those
            are all waiting rows if there is no sample, and else the share of unsure answers.
        above: How far it could be higher among those rows.
        mended: The number of labels that decisions have changed or dropped.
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

    @classmethod
    def of(cls, probabilities: Array, outcomes: Array, waiting: Mask, weights: Array) -> Self:
        """Compute the sums for one site's n rows.

        Args:
            probabilities: n, that each label is wrong. None may depend on its own row's decision.
            outcomes: n, 1 for a label that was checked and wrong, 0 if it was right, and else NaN.
            waiting: n, marks the rows whose label can still be wrong.
            weights: n, from `sample_weights`.
        """
        expected = float(probabilities[waiting].sum())
        waiting_count = int(waiting.sum())
        checked = (weights > 0) & ~np.isnan(outcomes)
        if not (checked.any() and waiting_count):
            return cls(len(probabilities), expected, below=expected, above=waiting_count - expected)

        weights = weights * (waiting_count / weights.sum())
        checked_weights = weights[checked]
        unsure_weights = weights * ~checked  # of sampled rows whose answer was no class
        errors = (outcomes - probabilities)[checked]
        checked_probabilities = probabilities[checked]

        # A few errors may all be small by luck, so their variance is at least the predicted one.
        factors = checked_weights**2 + checked_weights
        observed_variance = factors @ errors**2
        predicted_variance = factors @ (checked_probabilities * (1 - checked_probabilities))
        variance = max(observed_variance, predicted_variance)
        worst_errors = np.maximum(probabilities, 1 - probabilities)
        variance += (unsure_weights**2 + unsure_weights) @ worst_errors**2
        return cls(
            rows=len(probabilities),
            expected=expected,
            sampled=float(checked.sum()),
            correction=float(checked_weights @ errors),
            variance=float(variance),
            heaviness=float(checked_weights @ checked_weights),
            below=float(unsure_weights @ probabilities),
            above=float(unsure_weights @ (1 - probabilities)),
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
        all_are_decided = not (self.sampled or self.below + self.above)
        if self.rows and (self.sampled >= MIN_SAMPLE_SIZE or all_are_decided):
            return self._share_from_sample()
        return self._share_from_bound(bound or NoiseBound())

    def _share_from_bound(self, bound: NoiseBound) -> dict[str, Any]:
        rows = max(self.rows, 1)
        still_proven = max(bound.wrong_rows - self.mended, 0)
        low = min(still_proven / rows, 1)
        by_probabilities = min(self.expected / rows, 1)
        estimate = None
        if low > 0:
            estimate = max(by_probabilities, low)
        elif self.rows and bound.ceiling is not None:
            estimate = min(by_probabilities, bound.ceiling)
        return {"estimate": estimate, "low": low, "high": None, "basis": "visible"}

    def _share_from_sample(self) -> dict[str, Any]:
        rows = self.rows
        centre = min(max(self.expected + self.correction, 0), rows)

        def margin(share: float) -> float:
            """As in Wilson's interval, rows that the sample has missed add their variance."""
            skew = self.heaviness / rows * share
            return _Z**2 * skew / 2 + _Z * math.sqrt(self.variance + (_Z * skew / 2) ** 2)

        # James-Stein shrinkage: the estimate ignores a correction that chance could explain.
        shrinkage = max(1 - self.variance / max(self.correction**2, 1e-12), 0)
        counts = [
            self.expected + shrinkage * self.correction,
            centre - margin(centre / rows) - self.below,
            centre + margin(1 - centre / rows) + self.above,
        ]
        estimate, low, high = (np.clip(counts, 0, rows) / rows).tolist()
        return {"estimate": estimate, "low": low, "high": high, "basis": "reviewed"}
