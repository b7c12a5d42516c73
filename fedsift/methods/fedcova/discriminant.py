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

from fedsift.methods.fedcova.covariance import EMPTY_COUNT, IMPOSSIBLE_SCORE, rounding_error
from fedsift.methods.triangles import pack_triangles, unpack_triangles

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
        """Sum the moments of n × d features with n × C weights q. A row of zeros is left out."""
        features = features.double()
        weights = weights.double()
        weighted = features * weights.sum(1, keepdim=True)
        return cls(weights.sum(0), weights.T @ features, weighted.T @ features)

    def to_arrays(self) -> dict[str, Tensor]:
        """Return the form in which moments are sent, with the scatter as its lower triangle."""
        return {"counts": self.counts, "sums": self.sums, "triangle": pack_triangles(self.scatter)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Tensor]) -> Self:
        """Rebuild moments from the result of `to_arrays`, or from a sum of such results."""
        scatter = unpack_triangles(arrays["triangle"].double())
        return cls(arrays["counts"].double(), arrays["sums"].double(), scatter)

    def __sub__(self, part: Self) -> "PooledMoments":
        """Take some rows' moments out. A class of which only rounding error remains is emptied."""
        counts = self.counts - part.counts
        remains = counts > rounding_error(self.counts)
        sums = (self.sums - part.sums) * remains[:, None]
        return PooledMoments(counts * remains, sums, self.scatter - part.scatter)

    def means(self) -> Tensor:
        """Return the C × d class means; zeros for a class without rows."""
        return self.sums / self.counts.clamp(min=EMPTY_COUNT)[:, None]

    def covariance(self) -> Tensor:
        """Return the d × d Σ, plus a ridge of trace(Σ) / Σ_j n_j that makes it invertible."""
        dim = len(self.scatter)
        rows = self.counts.sum().clamp(min=1)
        within = (self.scatter - self.sums.T @ self.means()) / rows
        # The floor is above float32's rounding of the sums, which rows that are all alike leave.
        floor = _RELATIVE_ROUNDING * self.scatter.trace() / rows + torch.finfo(torch.float32).tiny
        ridge = within.trace().clamp(min=0) / rows + floor
        return within + ridge * torch.eye(dim, dtype=within.dtype)


def discriminant(
    moments: PooledMoments, fallback: PooledMoments, shares: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the classifier as a linear layer: C × d weights and C biases, in double precision.

    Args:
        moments: The sums over the rows that describe the classes.
        fallback: The sums to use for a class of which ``moments`` has no row.
        shares: The C class priors π. By default, the classes' shares of the counts.

    A class of which neither has a row gets the bias `IMPOSSIBLE_SCORE`.
    """
    is_known = moments.counts > EMPTY_COUNT
    counts = moments.counts.where(is_known, fallback.counts)
    means = moments.means().where(is_known[:, None], fallback.means())
    covariance = moments.covariance() if is_known.any() else fallback.covariance()
    total_count = counts.sum().clamp(min=EMPTY_COUNT)

    # Any common origin gives the same probabilities. This one keeps the numbers small.
    origin = counts @ means / total_count
    weight = torch.linalg.solve(covariance, (means - origin).T).T
    if shares is None:
        shares = counts / total_count
    bias = shares.log() - ((means + origin) * weight).sum(1) / 2
    return weight, bias.masked_fill(counts <= EMPTY_COUNT, IMPOSSIBLE_SCORE)


def discriminant_scores(
    features: Tensor, moments: PooledMoments, fallback: PooledMoments, shares: Tensor | None = None
) -> Tensor:
    """Return the `discriminant`'s n × C scores of n × d features."""
    weight, bias = discriminant(moments, fallback, shares)
    return linear(features.double(), weight, bias).float()


def leading_basis(directions: Tensor, width: int, random: Tensor) -> Tensor:
    """Return d × ``width`` orthonormal columns, the first of which span k × d ``directions``.

    The others come from the d × ``width`` matrix ``random``.
    """
    columns = torch.hstack([directions.T, random])[:, :width]
    basis: Tensor = torch.linalg.qr(columns).Q
    return basis.contiguous()
