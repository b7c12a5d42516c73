"""Class covariances of features, and the classifiers built from them (arXiv 2603.04062)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from fedsift.methods.triangles import packed, unpacked

Rule = Literal["subspace", "gaussian"]

EMPTY = 1e-3  # a class with less weight than this has no rows, only rounding error
IMPOSSIBLE = -1e9  # the score of such a class: finite, so that arithmetic on it gives no NaN
_VALUES_AT_ONCE = 2**18
_FEW_PRODUCTS = 2**21  # up to which sorting the rows by class takes longer than it saves


@dataclass(frozen=True)
class Moments:
    """Sums over the rows of each class. Sites' moments add up to those of the pooled rows."""

    counts: Tensor  # C
    sums: Tensor  # C × d, Σ z; C × 0 where class means are not used
    scatters: Tensor  # C × d × d, Σ zzᵀ

    @classmethod
    def of(cls, features: Tensor, memberships: Tensor, means: bool = False) -> Self:
        """``features`` is n × d. ``memberships`` is n × C; a row of zeros is left out."""
        classes, dim = memberships.shape[1], features.shape[1]
        if memberships.numel() * dim**2 <= _FEW_PRODUCTS:
            scatters = (memberships.T[:, None] * features.T).flatten(0, 1) @ features
            scatters = scatters.view(classes, dim, dim)
        else:
            scatters = features.new_zeros(classes, dim, dim)
            for j in memberships.any(0).nonzero().flatten().tolist():
                inside = memberships[:, j].nonzero().flatten()
                members = features.index_select(0, inside)
                scatters[j] = (members * memberships[inside, j, None]).T @ members
        sums = memberships.T @ (features if means else features[:, :0])
        return cls(memberships.sum(0), sums, scatters)

    @classmethod
    def coarsely(
        cls, features: Tensor, memberships: Tensor, means: bool, coarse: list[int]
    ) -> Self:
        """Do the same, but give the ``coarse`` classes only their mean and an even spread about it.

        The features must have unit length. Σ zzᵀ over fewer rows than features gives their span.
        """
        moments, dim = cls.of(features, memberships, means), features.shape[1]
        for j in coarse:
            total, count = memberships[:, j] @ features, moments.counts[j]
            along = total.outer(total) / count.clamp(min=EMPTY)
            moments.scatters[j] = along + (count - along.trace()).clamp(min=0) / dim * torch.eye(
                dim
            )
        return moments

    def to_arrays(self) -> dict[str, Tensor]:
        return {"counts": self.counts, "sums": self.sums, "triangles": packed(self.scatters)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Tensor]) -> Self:
        counts, sums, triangles = (arrays[n].float() for n in ("counts", "sums", "triangles"))
        return cls(counts, sums, unpacked(triangles))

    def covariances(self) -> Tensor:
        """Return the uncentred covariance Σ_j of each class; zero for a class with no rows."""
        return self.scatters / self.counts.clamp(min=EMPTY)[:, None, None]

    def centred(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the counts, means and covariances in double precision. No sums, no centring."""
        counts, covariances = self.counts.double().clamp(min=EMPTY), self.covariances().double()
        if not self.sums.numel():
            return counts, covariances.new_zeros(covariances.shape[:2]), covariances
        means = self.sums / counts[:, None]
        return counts, means, covariances - means[:, :, None] * means[:, None, :]

    def without(self, own: Self) -> "Moments":
        """Return everybody else's moments, whose covariance is (Σ_j − pΣ_j^k) / (1 − p).

        Nothing would remain of a class that this site alone holds (p = 1), so it stays in.
        """
        shared = self.counts - own.counts > EMPTY * self.counts.clamp(min=1).sqrt()
        return Moments(
            self.counts - own.counts * shared,
            self.sums - own.sums * shared[:, None],
            self.scatters - own.scatters * shared[:, None, None],
        )

    def filled_from(self, older: Self) -> "Moments":
        """Return these moments, with the older ones for the classes that have no rows here."""
        held = self.counts > EMPTY
        return Moments(
            self.counts.where(held, older.counts),
            self.sums.where(held[:, None], older.sums),
            self.scatters.where(held[:, None, None], older.scatters),
        )


def thinned(memberships: Tensor, most: int, rng: np.random.Generator) -> Tensor:
    """Keep at most so many of each class's whole rows, weighted to stand for them all.

    The counts stay, and so do the other moments on average. Rows with shared weight all stay.
    """
    order = torch.from_numpy(rng.permutation(len(memberships)))
    whole = (memberships == 1)[order]
    weights = (whole.cumsum(0) <= most) * (whole.sum(0) / most).clamp(min=1)
    return memberships.index_copy(0, order, weights.where(whole, memberships[order]))


class CovarianceClassifier(nn.Module):
    """Scores of the form offset_j − ‖(z − centre_j) W_j‖^(2·power), which covers both rules.

    subspace: −(zᵀ(Σ_j + tI)^(−α) z)^(1/α)
    gaussian: log prior_j − ½ logdet(Σ_j + tI) − ½ zᵀ(Σ_j + tI)⁻¹ z
    """

    whiteners: Tensor
    centres: Tensor
    offsets: Tensor
    power: Tensor

    def __init__(self, classes: int, dim: int) -> None:
        super().__init__()
        self.register_buffer("whiteners", torch.zeros(classes, dim, dim))
        self.register_buffer("centres", torch.zeros(classes, dim))
        self.register_buffer("offsets", torch.zeros(classes))
        self.register_buffer("power", torch.ones(()))

    @classmethod
    def fit(
        cls, moments: Moments, tolerance: float, rule: Rule = "subspace", alpha: float = 2.0
    ) -> Self:
        """Build the classifier. Classes are centred on their means if ``moments`` has sums."""
        classifier = cls(*moments.scatters.shape[:2])
        counts, means, covariances = moments.centred()
        classifier.centres.copy_(means)
        variances, directions = torch.linalg.eigh(covariances)
        variances = variances.clamp(min=0) + tolerance
        if rule == "subspace":
            classifier.whiteners.copy_(directions * variances[:, None] ** (-alpha / 2))
            classifier.power.fill_(1 / alpha)
        else:
            classifier.whiteners.copy_(directions * (2 * variances[:, None]).rsqrt())
            classifier.offsets.copy_((counts / counts.sum()).log() - variances.log().sum(1) / 2)
        classifier.offsets[moments.counts <= EMPTY] = IMPOSSIBLE
        return classifier

    def forward(self, features: Tensor) -> Tensor:
        """Return n × C scores for n × d features."""
        distances = [
            ((features - centre) @ whitener).square().sum(1)
            for centre, whitener in zip(self.centres, self.whiteners, strict=True)
        ]
        return self.offsets - torch.stack(distances, dim=1) ** self.power

    def orthogonality(self) -> float | None:
        """Return 1 − the mean |cosine| between the classes' main directions, if there are two."""
        main = nn.functional.normalize(self.whiteners[self.offsets > IMPOSSIBLE, :, -1])
        pairs = (main @ main.T).abs()[~torch.eye(len(main), dtype=torch.bool)]
        return 1 - float(pairs.mean()) if len(pairs) else None


def class_scores(
    features: Tensor, moments: Moments, tolerance: float, rule: Rule, alpha: float
) -> Tensor:
    """Return the scores of a `CovarianceClassifier` that is needed only once.

    The usual rules need no eigenvectors, and Cholesky's factors take a twentieth of their time.
    """
    counts, means, covariances = moments.centred()
    covariances.diagonal(dim1=1, dim2=2).add_(tolerance)
    factors, failed = torch.linalg.cholesky_ex(covariances)  # privacy's noise can make it fail
    if failed.any() or (rule == "subspace" and alpha != 2):
        scores: Tensor = CovarianceClassifier.fit(moments, tolerance, rule, alpha)(features)
        return scores
    inverses, centres, blocks = torch.cholesky_inverse(factors).float(), means.float()[:, None], []
    for block in features.split(max(_VALUES_AT_ONCE // means.numel(), 1)):
        solved = (centred := block - centres) @ inverses
        blocks.append(solved.mul_(solved if rule == "subspace" else centred).sum(2).T)
    if rule == "subspace":
        scores = -torch.cat(blocks).sqrt()
    else:
        offsets = (counts / counts.sum()).log() - factors.diagonal(dim1=1, dim2=2).log().sum(1)
        scores = offsets.float() - torch.cat(blocks) / 2
    return scores + IMPOSSIBLE * (moments.counts <= EMPTY)
