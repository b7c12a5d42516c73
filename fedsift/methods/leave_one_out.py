"""Ridge regression from sums over rows, and what it would say of each row had it never seen it.

With fixed features, leaving row i out has a closed form: (fᵢ − hᵢyᵢ) / (1 − hᵢ), where fᵢ is the
fitted value and hᵢ the row's leverage. Nothing is refitted, and no yᵢ enters its own result.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.linalg import eigh

from fedsift.methods.neighbours import Array

_ROUNDING = 1e-6  # of the trace: a smaller penalty would not outweigh float32's error


@dataclass(frozen=True)
class Sums:
    """Weighted sums over rows. Sites' sums add up to those of the pooled rows."""

    gram: Array  # D × D, Σ φφᵀ
    moments: Array  # D × C, Σ φyᵀ
    counts: Array  # C, Σ y

    @classmethod
    def of(cls, features: Array, targets: Array) -> Self:
        """Each row of ``targets`` must be one-hot."""
        return cls(features.T @ features, features.T @ targets, targets.sum(0))


@dataclass(frozen=True)
class Spectrum:
    """The regression in the eigenbasis of its Gram matrix, where any penalty costs a division."""

    used: Array  # D; 1 for the features that take part
    basis: Array  # used × k
    centre: Array  # k, the mean row
    eigenvalues: Array  # k
    moments: Array  # k × C
    counts: Array  # C

    @classmethod
    def fit(cls, sums: Sums, scales: Array) -> Self:
        """Each feature is first multiplied by its scale. The intercept is not penalised."""
        used, total = scales > 0, sums.counts.sum()
        scales = scales[used]
        moments = sums.moments[used] * scales[:, None]
        mean = moments.sum(1) / total
        gram = sums.gram[np.ix_(used, used)] * np.outer(scales, scales)
        gram = gram - total * np.outer(mean, mean)
        eigenvalues, vectors = eigh(gram, driver="evd", check_finite=False)
        basis, centre = vectors * scales[:, None], mean @ vectors
        rotated = vectors.T @ (moments - np.outer(mean, sums.counts))
        fields = used, basis, centre, eigenvalues.clip(min=0), rotated, sums.counts
        return cls(*(np.ascontiguousarray(field, np.float32) for field in fields))

    def moved(self, moments: Array, totals: Array) -> Self:
        """Return the regression for targets that have moved by δ, from Σ φδᵀ and Σ δ.

        The intercept stays as it is.
        """
        step = self.basis.T @ moments[self.used > 0] - np.outer(self.centre, totals)
        return replace(self, moments=(self.moments + step).astype(np.float32))

    def left_out(
        self, features: Array, targets: Array, weight: float, penalties: list[float]
    ) -> Array:
        """Return penalties × n × C fitted values, each without its own row.

        The rows entered the sums with ``weight``. One whose target is all zeros did not enter.
        """
        total = self.counts.sum()
        used = features if self.used.all() else features.compress(self.used > 0, axis=1)
        rotated = used @ self.basis - self.centre
        least = _ROUNDING * self.eigenvalues.sum()
        inverses = 1 / (self.eigenvalues + np.array(penalties, np.float32).clip(min=least)[:, None])
        fitted = rotated @ (inverses[:, :, None] * self.moments) + self.counts / total
        leverages = weight * (inverses @ np.square(rotated).T + 1 / total) * targets.any(1)
        leverages = leverages.clip(max=0.9999)[:, :, None]
        return np.asarray((fitted - leverages * targets) / (1 - leverages))
