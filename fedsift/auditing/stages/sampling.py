"""Stage 4, feedback: the review queue, and the share of wrong labels that decisions on it show.

The queue is a random order in which suspects tend to come first. Each row's chance is known, so
its first k rows are a probability sample (Rosén, 1972), however much it favours them. The estimate
is the sum of the suspicions, corrected by that sample's mean error: the difference estimator of
survey sampling, which is also prediction-powered inference (Angelopoulos et al., 2023).
"""

import math
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedsift.core.tensors import Array

Mask = NDArray[np.bool_]

LEAST_SAMPLE = 10  # decisions in the queue's order, from which there is an interval
NEXT_DECISIONS = 50  # for which the finds are foretold

_MIX = 0.5, 0.25, 0.25  # of the chances: even, by the doubt about a row, and for likely errors
_ANSWERED = 0.9  # of the queue's first rows, for them to count as a sample
_Z = 1.96


def draw_queue(
    posterior: Array, unmended: Array, waiting: Mask, rng: np.random.Generator
) -> tuple[NDArray[np.int64], Array]:
    """Return each row's place from 1, and its chance to be first; both 0 unless it is waiting.

    Args:
        posterior: n × C probabilities of the true class.
        unmended: n, the probability that a row is wrong or unlabelled after the audit's actions.
        waiting: n, the rows without a decision.
    """
    doubt = 1 - np.square(posterior).sum(1)
    parts = np.stack([np.ones(len(doubt)), doubt**3, unmended**2])[:, waiting] + 1e-3
    chances = np.zeros(len(doubt))
    chances[waiting] = _MIX @ (parts / parts.sum(1, keepdims=True))

    times = rng.exponential(size=parts.shape[1]) / chances[waiting]
    places = np.zeros(len(doubt), np.int64)
    places[waiting] = 1 + times.argsort().argsort()
    return places, chances


def sample_weights(weights: Array, places: Array, chances: Array, answered: Mask) -> Array:
    """Return for how many waiting rows each answered row of one queue stands.

    ``weights`` are those from earlier queues. A row that was answered out of turn may have been
    picked for any reason, and so stands for none.
    """
    new = np.flatnonzero(answered & (places > 0) & (chances > 0))
    new = new[places[new].argsort()]
    in_turn = np.flatnonzero(np.arange(1, len(new) + 1) >= _ANSWERED * places[new])
    sample = new[: in_turn.max(initial=-1) + 1]
    if not len(sample) or len(sample) < min(LEAST_SAMPLE, len(new) / 2):  # first by accident
        return weights
    # The queue is a race of exponential clocks, and this is about when the sample's last one rang.
    time = (1 / (1 - chances[sample].cumsum() + chances[sample]).clip(min=1e-9)).sum()
    share = len(sample) / (len(sample) + np.count_nonzero(weights))
    weights = (1 - share) * weights
    weights[sample] = share / np.expm1((chances[sample] * time).clip(max=30))
    return weights


@dataclass(frozen=True)
class NoiseBound:
    """What the labels alone show of their noise, as they were before any decision.

    Attributes:
        wrong_rows: A lower bound on the number of wrong labels.
        ceiling: An upper bound on the share that is disputed, if that leaves little room for noise.
    """

    wrong_rows: float = 0
    ceiling: float | None = None

    @property
    def can_tell(self) -> bool:
        return self.wrong_rows > 0 or self.ceiling is not None

    def with_sites(self, sites: Iterable["NoiseBound"]) -> "NoiseBound":
        """Strengthen a bound over all sites by the sum of their own, which hold together."""
        summed = math.fsum(site.wrong_rows for site in sites)
        return NoiseBound(max(self.wrong_rows, summed), self.ceiling)


@dataclass(frozen=True)
class Estimate:
    """How many of some rows have a property, such as a wrong label. Sites' estimates add up.

    Attributes:
        rows: How many there are.
        expected: How many have it, by their probabilities.
        sampled: The decided rows that check those.
        correction: What these add.
        variance: That of the correction.
        heaviness: The sum of the squares of the sample's weights.
        below: How far the rows for which no decided row stands could lower the count.
        above: How far they could raise it.
        mended: The rows that decisions have rid of the property, or dropped.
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
    def of(cls, expected: Array, found: Array, waiting: Mask, weights: Array) -> Self:
        """Estimate for n rows.

        Args:
            expected: Each row's probability, which owes nothing to that row's check.
            found: 0 or 1 for a row that was checked, and else NaN.
            waiting: The rows that can still have the property.
            weights: From `sample_weights`.
        """
        total = float(expected[waiting].sum())
        waiting_count = int(waiting.sum())
        checked = (weights > 0) & ~np.isnan(found)
        if not (checked.any() and waiting_count):
            return cls(len(expected), total, below=total, above=waiting_count - total)

        weights = weights * (waiting_count / weights.sum())
        checked_weights = weights[checked]
        unsure_weights = weights * ~checked
        errors = (found - expected)[checked]
        chances = expected[checked]
        # A few errors may all be small by luck, so their variance is at least that foretold.
        factors = checked_weights**2 + checked_weights
        variance = max(factors @ errors**2, factors @ (chances * (1 - chances)))
        variance += (unsure_weights**2 + unsure_weights) @ np.maximum(expected, 1 - expected) ** 2
        return cls(
            rows=len(expected),
            expected=total,
            sampled=float(checked.sum()),
            correction=float(checked_weights @ errors),
            variance=float(variance),
            heaviness=float(checked_weights @ checked_weights),
            below=float(unsure_weights @ expected),
            above=float(unsure_weights @ (1 - expected)),
        )

    @classmethod
    def total(cls, parts: Iterable["Estimate"]) -> Self:
        return cls(*map(math.fsum, zip(*map(astuple, parts), strict=True)))

    def share(self, bound: NoiseBound | None = None) -> dict[str, Any]:
        """Return ``estimate``, ``low``, ``high`` and ``basis``, as result.json has them.

        Without a sample, only ``bound`` can support an estimate.
        """
        all_are_decided = not (self.sampled or self.below + self.above)
        if self.rows and (self.sampled >= LEAST_SAMPLE or all_are_decided):
            return self._reviewed()
        return self._visible(bound or NoiseBound())

    def _visible(self, bound: NoiseBound) -> dict[str, Any]:
        rows = max(self.rows, 1)
        low = min(max(bound.wrong_rows - self.mended, 0) / rows, 1)
        by_probabilities = min(self.expected / rows, 1)
        estimate = None
        if low > 0:
            estimate = max(by_probabilities, low)
        elif self.rows and bound.ceiling is not None:
            estimate = min(by_probabilities, bound.ceiling)
        return {"estimate": estimate, "low": low, "high": None, "basis": "visible"}

    def _reviewed(self) -> dict[str, Any]:
        rows = self.rows
        centre = min(max(self.expected + self.correction, 0), rows)

        def margin(share: float) -> float:
            """As in Wilson's interval, rows that the sample has missed add their variance."""
            skew = self.heaviness / rows * share
            return _Z**2 * skew / 2 + _Z * math.sqrt(self.variance + (_Z * skew / 2) ** 2)

        # A correction that chance could explain is shrunk, as James and Stein would.
        kept_share = max(1 - self.variance / max(self.correction**2, 1e-12), 0)
        counts = [
            self.expected + kept_share * self.correction,
            centre - margin(centre / rows) - self.below,
            centre + margin(1 - centre / rows) + self.above,
        ]
        estimate, low, high = (np.clip(counts, 0, rows) / rows).tolist()
        return {"estimate": estimate, "low": low, "high": high, "basis": "reviewed"}
