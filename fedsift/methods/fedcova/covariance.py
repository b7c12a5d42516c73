"""FedCova's class covariances, and the classifier built from them (arXiv 2603.04062).

With z a row's d features, and q_j its weight on class j (1 for its label, and otherwise 0):

    count        n_j = Σ q_j
    covariance   Σ_j = Σ q_j zzᵀ / n_j        which is not centred

The server's Σ_j is the count-weighted mean of the sites' Σ_j^k. Sites send the numerators and the
counts (`Moments`), so that mean is a plain sum. The ridge t is ``strategy.tolerance`` divided by d.
A row's score for class j is

    subspace     −(zᵀ(Σ_j + tI)^(−α) z)^(1/α)                            the paper's rule, α = 2
    gaussian     log prior_j − ½ logdet(Σ_j + tI) − ½ zᵀ(Σ_j + tI)⁻¹ z   the rule it generalises

The external corrector judges site k, which has the share p of class j, by everybody else:

    Σ_j^(−k) = (Σ_j − p Σ_j^k) / (1 − p)
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import override

from fedsift.methods.triangles import pack_triangles, unpack_triangles

Rule = Literal["subspace", "gaussian"]

EMPTY_COUNT = 1e-3  # a class with a smaller count has no rows, only rounding error
IMPOSSIBLE_SCORE = -1e9  # of such a class; it is finite, so that arithmetic on it gives no NaN
_MAX_BLOCK_VALUES = 2**18  # bounds the memory of scoring
_MAX_DENSE_PRODUCTS = 2**21  # up to which sorting the rows by class takes longer than it saves


@dataclass(frozen=True)
class Moments:
    """Sums over the rows of each class. The sites' moments add up to those of the pooled rows.

    Attributes:
        counts: C, the n_j.
        sums: C × d, Σ q_j z. It is C × 0 where class means are not used, as in the paper.
        scatters: C × d × d, Σ q_j zzᵀ.
    """

    counts: Tensor
    sums: Tensor
    scatters: Tensor

    @classmethod
    def of(cls, features: Tensor, memberships: Tensor, means: bool = False) -> Self:
        """Sum the moments of some rows.

        Args:
            features: n × d.
            memberships: n × C, the q_j. A row of zeros is left out.
            means: Whether to sum the features too, so that the classes can be centred.
        """
        scatters = _class_scatters(features, memberships)
        summed_columns = features if means else features[:, :0]
        return cls(memberships.sum(0), memberships.T @ summed_columns, scatters)

    @classmethod
    def with_coarse_classes(
        cls, features: Tensor, memberships: Tensor, means: bool, coarse: list[int]
    ) -> Self:
        """Sum the moments as `of` does, but blur the scatter of the classes in ``coarse``.

        Σ zzᵀ over fewer rows than features gives away their span. So a coarse class with n_j rows
        and the mean μ gets n_j μμᵀ, plus the multiple of the identity that restores the trace. The
        features must have unit length, which makes a scatter's trace equal its count.
        """
        moments = cls.of(features, memberships, means)
        dim = features.shape[1]
        for label in coarse:
            count = moments.counts[label]
            total = memberships[:, label] @ features
            scatter_of_mean = total.outer(total) / count.clamp(min=EMPTY_COUNT)
            spread = (count - scatter_of_mean.trace()).clamp(min=0) / dim
            moments.scatters[label] = scatter_of_mean + spread * torch.eye(dim)
        return moments

    def covariances(self) -> Tensor:
        """Return the C × d × d uncentred covariances Σ_j; zeros for a class with no rows."""
        return self.scatters / self.counts.clamp(min=EMPTY_COUNT)[:, None, None]

    def centred(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the counts, the C × d means and the covariances about them, in double precision.

        Moments without ``sums`` have means of zero.
        """
        counts = self.counts.double().clamp(min=EMPTY_COUNT)
        covariances = self.covariances().double()
        if not self.sums.numel():
            return counts, covariances.new_zeros(covariances.shape[:2]), covariances
        means = self.sums / counts[:, None]
        return counts, means, covariances - means[:, :, None] * means[:, None, :]

    def without(self, site: Self) -> "Moments":
        """Take one site's moments out of the total, which gives the corrector's Σ_j^(−k).

        Nothing would remain of a class that this site alone holds (p = 1), so it stays in.
        """
        is_shared = self.counts - site.counts > rounding_error(self.counts)
        return Moments(
            self.counts - site.counts * is_shared,
            self.sums - site.sums * is_shared[:, None],
            self.scatters - site.scatters * is_shared[:, None, None],
        )

    def filled_from(self, older: Self) -> "Moments":
        """Return these moments, with the older ones for the classes that have no rows here."""
        has_rows = self.counts > EMPTY_COUNT
        return Moments(
            self.counts.where(has_rows, older.counts),
            self.sums.where(has_rows[:, None], older.sums),
            self.scatters.where(has_rows[:, None, None], older.scatters),
        )

    def to_arrays(self) -> dict[str, Tensor]:
        """Return the form in which moments are sent, with each scatter as its lower triangle."""
        triangles = pack_triangles(self.scatters)
        return {"counts": self.counts, "sums": self.sums, "triangles": triangles}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Tensor]) -> Self:
        """Rebuild moments, in float32, from the result of `to_arrays` or a sum of such results."""
        scatters = unpack_triangles(arrays["triangles"].float())
        return cls(arrays["counts"].float(), arrays["sums"].float(), scatters)


def _class_scatters(features: Tensor, memberships: Tensor) -> Tensor:
    """Return Σ q_j zzᵀ for each class, as C × d × d."""
    class_count = memberships.shape[1]
    dim = features.shape[1]
    if memberships.numel() * dim**2 <= _MAX_DENSE_PRODUCTS:
        weighted = memberships.T[:, None] * features.T  # C × d × n
        return (weighted.flatten(0, 1) @ features).view(class_count, dim, dim)

    scatters = features.new_zeros(class_count, dim, dim)
    for label in memberships.any(0).nonzero().flatten().tolist():
        indices = memberships[:, label].nonzero().flatten()
        members = features.index_select(0, indices)
        scatters[label] = (members * memberships[indices, label, None]).T @ members
    return scatters


def rounding_error(counts: Tensor) -> Tensor:
    """Return how much rounding may leave of each count, once all its rows are subtracted."""
    return EMPTY_COUNT * counts.clamp(min=1).sqrt()


def subsample_memberships(memberships: Tensor, max_rows: int, rng: np.random.Generator) -> Tensor:
    """Keep a random sample of each class's rows, weighted to stand for them all.

    The counts stay the same, and so do the other moments on average.

    Args:
        memberships: n × C. Only entries of 1 are sampled; rows with fractional weights all stay.
        max_rows: The size of each class's sample.
        rng: Draws the sample.
    """
    order = torch.from_numpy(rng.permutation(len(memberships)))
    is_member = (memberships == 1)[order]
    is_sampled = is_member.cumsum(0) <= max_rows
    weights = is_sampled * (is_member.sum(0) / max_rows).clamp(min=1)
    return memberships.index_copy(0, order, weights.where(is_member, memberships[order]))


class CovarianceClassifier(nn.Module):
    """FedCova's classifier, in a form that covers both of the module's rules.

        score_j(z) = offset_j − ‖(z − centre_j) W_j‖^(2·power)

    Attributes:
        whiteners: C × d × d, the W_j: scaled eigenvectors of Σ_j, as columns, by rising variance.
        centres: C × d, the class means, or zeros.
        offsets: C.
        power: 1/α under the subspace rule, and 1 under the Gaussian one.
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
        cls, moments: Moments, ridge: float, rule: Rule = "subspace", alpha: float = 2.0
    ) -> Self:
        """Build the classifier.

        Args:
            moments: The sums by class. If they include Σ z, each class is centred on its mean.
            ridge: t.
            rule: Which of the module's two scores to use.
            alpha: α, for the subspace rule.
        """
        class_count, dim = moments.scatters.shape[:2]
        classifier = cls(class_count, dim)
        counts, means, covariances = moments.centred()
        classifier.centres.copy_(means)

        variances, directions = torch.linalg.eigh(covariances)
        variances = variances.clamp(min=0) + ridge  # the eigenvalues of Σ_j + tI
        if rule == "subspace":
            classifier.whiteners.copy_(directions * variances[:, None] ** (-alpha / 2))
            classifier.power.fill_(1 / alpha)
        else:
            log_priors = (counts / counts.sum()).log()
            classifier.whiteners.copy_(directions * (2 * variances[:, None]).rsqrt())
            classifier.offsets.copy_(log_priors - variances.log().sum(1) / 2)
        classifier.offsets[moments.counts <= EMPTY_COUNT] = IMPOSSIBLE_SCORE
        return classifier

    @override
    def forward(self, features: Tensor) -> Tensor:
        """Return n × C scores for n × d features."""
        squared_distances = [
            ((features - centre) @ whitener).square().sum(1)
            for centre, whitener in zip(self.centres, self.whiteners, strict=True)
        ]
        return self.offsets - torch.stack(squared_distances, dim=1) ** self.power

    def orthogonality(self) -> float | None:
        """Return 1 − the mean |cosine| between the classes' main directions; None without two."""
        has_rows = self.offsets > IMPOSSIBLE_SCORE
        directions = nn.functional.normalize(self.whiteners[has_rows, :, -1])
        off_diagonal = ~torch.eye(len(directions), dtype=torch.bool)
        cosines = (directions @ directions.T).abs()[off_diagonal]
        if not len(cosines):
            return None
        return 1 - float(cosines.mean())


def class_scores(
    features: Tensor, moments: Moments, ridge: float, rule: Rule, alpha: float
) -> Tensor:
    """Return a `CovarianceClassifier`'s n × C scores, where the classifier is needed only once.

    The Gaussian rule and α = 2 need only (Σ_j + tI)⁻¹, and no eigenvectors. Cholesky's factors give
    that in a twentieth of the time. ``features`` are n × d, and the other arguments are those of
    `CovarianceClassifier.fit`.
    """
    counts, means, covariances = moments.centred()
    covariances.diagonal(dim1=1, dim2=2).add_(ridge)
    factors, failures = torch.linalg.cholesky_ex(covariances)  # privacy's noise can make it fail
    if failures.any() or (rule == "subspace" and alpha != 2):
        classifier = CovarianceClassifier.fit(moments, ridge, rule, alpha)
        scores: Tensor = classifier(features)
        return scores

    inverses = torch.cholesky_inverse(factors).float()
    distances = _squared_distances(features, means.float(), inverses, rule)
    if rule == "subspace":
        scores = -distances.sqrt()
    else:
        log_priors = (counts / counts.sum()).log()
        half_logdets = factors.diagonal(dim1=1, dim2=2).log().sum(1)
        scores = (log_priors - half_logdets).float() - distances / 2
    return scores + IMPOSSIBLE_SCORE * (moments.counts <= EMPTY_COUNT)


def _squared_distances(features: Tensor, means: Tensor, inverses: Tensor, rule: Rule) -> Tensor:
    """Return n × C values of zᵀ(Σ_j + tI)⁻²z, or of zᵀ(Σ_j + tI)⁻¹z under the Gaussian rule."""
    block_rows = max(_MAX_BLOCK_VALUES // means.numel(), 1)
    blocks = []
    for block in features.split(block_rows):
        centred = block - means[:, None]  # C × rows × d
        solved = centred @ inverses
        products = solved.mul_(solved if rule == "subspace" else centred)
        blocks.append(products.sum(2).T)
    return torch.cat(blocks)
