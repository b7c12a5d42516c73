"""The classifier of fedcova-plus: linear discriminant analysis, from sums that add up over sites.

With z a row's d features, and q_j its weight on class j:

    n_j = Σ q_j      μ_j = Σ q_j z / n_j      Σ = (Σ (Σ_j q_j) zzᵀ − Σ_j n_j μ_j μ_jᵀ) / Σ_j n_j

    score_j(z) = log π_j + zᵀΣ⁻¹μ_j − ½ μ_jᵀΣ⁻¹μ_j

π_j is the share of class j: by default n_j / Σ n_j.

FedCova has a covariance for each class and no means, which wrong labels would drag. Here the
weights q have been corrected for those, so the means can stay, and all classes share a covariance.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import linear

from fedsift.methods.fedcova.covariance import EMPTY, IMPOSSIBLE
from fedsift.methods.triangles import packed, unpacked

_RELATIVE_ROUNDING = 1e-6


@dataclass(frozen=True)
class PooledMoments:
    """Sums over some rows, in double precision.

    Attributes:
        counts: C, the n_j.
        sums: C × d, the n_j μ_j.
        scatter: d × d, Σ zzᵀ over all classes.
    """

    counts: Tensor
    sums: Tensor
    scatter: Tensor

    @classmethod
    def of(cls, features: Tensor, weights: Tensor) -> Self:
        """``features`` is n × d. ``weights`` is n × C; a row of zeros is left out."""
        features = features.double()
        weights = weights.double()
        weighted = features * weights.sum(1, keepdim=True)
        return cls(weights.sum(0), weights.T @ features, weighted.T @ features)

    def to_arrays(self) -> dict[str, Tensor]:
        return {"counts": self.counts, "sums": self.sums, "triangle": packed(self.scatter)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Tensor]) -> Self:
        scatter = unpacked(arrays["triangle"].double())
        return cls(arrays["counts"].double(), arrays["sums"].double(), scatter)

    def __sub__(self, part: Self) -> "PooledMoments":
        """Return the moments of the other rows, without what rounding leaves of a class."""
        counts = self.counts - part.counts
        remains = counts > EMPTY * self.counts.clamp(min=1).sqrt()
        sums = (self.sums - part.sums) * remains[:, None]
        return PooledMoments(counts * remains, sums, self.scatter - part.scatter)

    def means(self) -> Tensor:
        """Return the C × d class means; zeros for a class without rows."""
        return self.sums / self.counts.clamp(min=EMPTY)[:, None]

    def covariance(self) -> Tensor:
        """Return Σ, as if d more rows had spread evenly in all directions. So it has an inverse."""
        dim = len(self.scatter)
        rows = self.counts.sum().clamp(min=1)
        within = (self.scatter - self.sums.T @ self.means()) / rows
        # The floor is above float32's rounding of the sums, which rows that are all alike leave.
        floor = _RELATIVE_ROUNDING * self.scatter.trace() / rows + torch.finfo(torch.float32).tiny
        spread = within.trace().clamp(min=0) / rows + floor
        return within + spread * torch.eye(dim, dtype=within.dtype)


def discriminant(
    moments: PooledMoments, spare: PooledMoments, shares: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the classifier as a linear layer: C × d weights and C biases, in double precision.

    Args:
        moments: Those of the rows that describe the classes.
        spare: Those that stand in, for a class of which ``moments`` has no row.
        shares: The C shares π, if not those of these rows.

    A class of which neither has a row gets the bias `IMPOSSIBLE`.
    """
    is_known = moments.counts > EMPTY
    counts = moments.counts.where(is_known, spare.counts)
    means = moments.means().where(is_known[:, None], spare.means())
    covariance = (moments if is_known.any() else spare).covariance()
    # Any common origin gives the same probabilities. This one keeps the numbers small.
    origin = counts @ means / counts.sum().clamp(min=EMPTY)
    weight = torch.linalg.solve(covariance, (means - origin).T).T
    if shares is None:
        shares = counts / counts.sum().clamp(min=EMPTY)
    bias = shares.log() - ((means + origin) * weight).sum(1) / 2
    return weight, bias.masked_fill(counts <= EMPTY, IMPOSSIBLE)


def discriminant_scores(
    features: Tensor, moments: PooledMoments, spare: PooledMoments, shares: Tensor | None = None
) -> Tensor:
    """Return the `discriminant`'s n × C scores of n × d features."""
    return linear(features.double(), *discriminant(moments, spare, shares)).float()


def leading_basis(directions: Tensor, width: int, random: Tensor) -> Tensor:
    """Return d × ``width`` orthonormal columns, the first of which span k × d ``directions``.

    The others come from the d × ``width`` matrix ``random``.
    """
    basis: Tensor = torch.linalg.qr(torch.hstack([directions.T, random])[:, :width]).Q
    return basis.contiguous()
