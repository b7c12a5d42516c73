"""The review queue, and the share of wrong labels that decisions on it show.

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

from fedsift.methods.neighbours import Array

Mask = NDArray[np.bool_]

LEAST_SAMPLE = 10
NEXT_DECISIONS = 50  # for which the finds are foretold

_MIX = 0.5, 0.25, 0.25  # of the chances: even, by the doubt about a row, and for likely errors
_ANSWERED = 0.9  # of the queue's first rows, for them to count as a sample
_Z = 1.96


def draw_queue(
    posterior: Array, unmended: Array, waiting: Mask, rng: np.random.Generator
) -> tuple[NDArray[np.int64], Array]:
    """Return each row's place from 1, and its chance to be first; both 0 unless it is waiting.

    ``unmended`` is the probability that the row is wrong or unlabelled after the audit's actions.
    """
    doubt = 1 - np.square(posterior).sum(1)
    parts = np.stack([np.ones(len(doubt)), doubt**3, unmended**2])[:, waiting] + 1e-3
    chances, places = np.zeros(len(doubt)), np.zeros(len(doubt), np.int64)
    chances[waiting] = _MIX @ (parts / parts.sum(1, keepdims=True))
    places[waiting] = (
        1 + (rng.exponential(size=len(parts.T)) / chances[waiting]).argsort().argsort()
    )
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
class Estimate:
    """How many of some rows have a property, such as a wrong label. Sites' estimates add up."""

    rows: float = 0
    expected: float = 0  # by their probabilities
    sampled: float = 0  # the decided rows that check those
    correction: float = 0  # what these add
    variance: float = 0  # of that
    heaviness: float = 0  # the sum of the squares of their weights
    below: float = 0  # how far the rows for which no decided row stands could lower it,
    above: float = 0  # and raise it

    @classmethod
    def of(cls, expected: Array, found: Array, waiting: Mask, weights: Array) -> Self:
        """``found`` is 0 or 1 for a row that was checked, and else NaN.

        ``expected`` is each row's probability, which owes nothing to that row's check. Only the
        ``waiting`` rows can still have the property.
        """
        total, count = float(expected[waiting].sum()), int(waiting.sum())
        checked = (weights > 0) & ~np.isnan(found)
        if not (checked.any() and count):
            return cls(len(expected), total, below=total, above=count - total)
        weights = weights * (count / weights.sum())
        unknown, own = weights * ~checked, weights[checked]
        errors, chances = (found - expected)[checked], expected[checked]
        # A few errors may all be small by luck, so their variance is at least that foretold.
        squares = max((own**2 + own) @ errors**2, (own**2 + own) @ (chances * (1 - chances)))
        squares += (unknown**2 + unknown) @ np.maximum(expected, 1 - expected) ** 2  # unsure rows
        sums = len(own), own @ errors, squares, own @ own, unknown @ expected
        return cls(len(expected), total, *map(float, (*sums, unknown @ (1 - expected))))

    @classmethod
    def total(cls, parts: Iterable["Estimate"]) -> Self:
        return cls(*map(math.fsum, zip(*map(astuple, parts), strict=True)))

    def share(self, learned: bool = True) -> dict[str, Any]:
        """Return ``estimate``, ``low``, ``high`` and ``basis``, as result.json has them.

        Without a sample, all rests on the probabilities, which mean nothing unless ``learned``.
        """
        rows, settled = self.rows, self.rows and not (self.sampled or self.below + self.above)
        if not (rows and self.sampled >= LEAST_SAMPLE) and not settled:
            visible = min(self.expected / rows, 1) if learned and rows else None
            return {"estimate": visible, "low": visible, "high": None, "basis": "visible"}
        centre = min(max(self.expected + self.correction, 0), rows)
        # As in Wilson's interval: rows that the sample has missed would add variance of their own.
        step = self.heaviness / rows
        down, up = (
            _Z**2 * skew / 2 + _Z * math.sqrt(self.variance + (_Z * skew / 2) ** 2)
            for skew in (step * centre / rows, step * (1 - centre / rows))
        )
        # A correction that chance could explain is shrunk, as James and Stein would.
        believed = max(1 - self.variance / max(self.correction**2, 1e-12), 0)
        counts = self.expected + believed * self.correction, centre - down - self.below
        estimate, low, high = (
            np.clip([*counts, centre + up + self.above], 0, rows) / rows
        ).tolist()
        return {"estimate": estimate, "low": low, "high": high, "basis": "reviewed"}
