"""FedCova's covariance loss (Zhong, Yuan and Zhang, arXiv 2603.04062).

Z is a batch of m × d features of unit length, and Z_j its m_j rows of class j. The loss is

    Σ_j (m_j / 2m) logdet(Z_jᵀZ_j / m_j + tI + P_j)  −  ½ logdet(ZᵀZ / m + tI + Σ_j P_j)

The first part packs each class into few directions; the second spreads the classes apart.
The ridge t is ``strategy.tolerance`` divided by d. The anchor P_j is ``strategy.anchor`` times G_j,
the server's moving average of the class's covariance.

Every term has the form logdet(B + RᵀR), where the base B = tI + P is fixed for a round, and R is
some rows of Z divided by the root of their number. Its gradient has a closed form, and with fewer
rows than features, both come from an m × m matrix in place of a d × d one:

                 m ≥ d               m < d
    term         logdet(B + RᵀR)     logdet B + logdet(I + RB⁻¹Rᵀ)
    gradient     2R(B + RᵀR)⁻¹       2(I + RB⁻¹Rᵀ)⁻¹RB⁻¹

A first dimension k is for the sites of a cohort, which train together. A site alone has k = 1.
"""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

_MAX_DENSE_VALUES = 2**24  # in the copies of a batch that `_within_all_classes` makes
_WHOLE_BATCH = slice(-1, None)  # the base of the loss's second part follows those of the classes


class CodingRateLoss:
    """The covariance loss of one round.

    Args:
        anchors: C × d × d, the P_j.
        ridge: t.
    """

    def __init__(self, anchors: Tensor, ridge: float) -> None:
        identity = torch.eye(anchors.shape[-1], device=anchors.device)
        batch_anchor = anchors.sum(0, keepdim=True)
        self._bases = torch.cat([anchors, batch_anchor]) + ridge * identity
        self._base_logdets, inverses = _logdet_and_inverse(self._bases)
        self._base_inverses = inverses.contiguous()

    def __call__(self, features: Tensor, memberships: Tensor) -> Tensor:
        """Return a batch's loss, or k losses if both arguments have a first dimension of k sites.

        Args:
            features: m × d, Z.
            memberships: m × C, each row's weight on each class. A row's sum is its whole weight.
        """
        with torch.autocast(features.device.type, enabled=False):
            losses, gradient = self._losses_and_gradient(_by_site(features), _by_site(memberships))
        losses = losses.view(features.shape[:-2])
        gradient = gradient.view(features.shape)
        loss: Tensor = _WithGradient.apply(features, losses, gradient)
        return loss

    def _losses_and_gradient(self, features: Tensor, memberships: Tensor) -> tuple[Tensor, Tensor]:
        """Return the k losses, and their k × m × d gradients with respect to the features."""
        shares = memberships / memberships.sum((1, 2), keepdim=True)

        # The second part, over the whole batch.
        row_scales = shares.sum(2, keepdim=True).sqrt_()  # 1/√m
        overall, half_gradient = self._terms(features * row_scales, _WHOLE_BATCH)
        gradient = half_gradient.mul_(-row_scales)

        # The first part, within each class.
        is_small = shares.numel() * features.shape[2] <= _MAX_DENSE_VALUES
        if is_small and should_avoid_syncs(features):
            within = self._within_all_classes(features, shares, gradient)
        else:
            within = self._within_present_classes(features, shares, gradient)
        return (within - overall) / 2, gradient

    def _within_present_classes(self, features: Tensor, shares: Tensor, gradient: Tensor) -> Tensor:
        """Return each site's Σ_j (m_j / m) logdet(…), and add half its gradient to ``gradient``.

        Args:
            features: k × m × d.
            shares: k × m × C, the rows' weights. Each site's add up to 1.
            gradient: k × m × d, changed in place.
        """
        site_count, row_count, dim = features.shape

        # There is one term for each of the p pairs of site and class that occur in the batch.
        all_class_shares = shares.sum(1)  # k × C, m_j / m
        sites, classes = all_class_shares.nonzero().unbind(1)
        class_shares = all_class_shares[sites, classes]  # p
        pair_shares = shares[sites, :, classes]  # p × m

        # Gather each Z_j, padded to the largest class with rows of weight zero.
        max_members = int(pair_shares.count_nonzero(1).max())
        weights, members = pair_shares.topk(max_members, dim=1, sorted=False)  # p × max_members
        indices = (members + row_count * sites[:, None]).flatten()  # among the rows of all k sites
        row_scales = (weights / class_shares[:, None]).sqrt_()[..., None]  # 1/√m_j
        by_class = features.flatten(0, 1).index_select(0, indices).view(*members.shape, dim)
        terms, half_gradient = self._terms(by_class.mul_(row_scales), classes)

        half_gradient.mul_(row_scales * class_shares[:, None, None])
        gradient.view(-1, dim).index_add_(0, indices, half_gradient.flatten(0, 1))
        return features.new_zeros(site_count).index_add_(0, sites, terms * class_shares)

    def _within_all_classes(self, features: Tensor, shares: Tensor, gradient: Tensor) -> Tensor:
        """Compute the same as `_within_present_classes`, without ever waiting for a GPU.

        To pick out a class's rows, the host must wait for their count. So here every class gets
        every row of the batch, and those of other classes have weight 0.
        """
        site_count, _, class_count = shares.shape
        class_shares = shares.sum(1)[..., None, None]  # k × C × 1 × 1, m_j / m
        divisors = class_shares.where(class_shares > 0, 1)
        row_scales = (shares.mT[..., None] / divisors).sqrt_()  # k × C × m × 1, 1/√m_j or 0
        by_class = features[:, None] * row_scales
        classes = torch.arange(class_count, device=features.device).repeat(site_count)
        terms, half_gradient = self._terms(by_class.flatten(0, 1), classes)

        gradient += (half_gradient.view_as(by_class) * (row_scales * class_shares)).sum(1)
        return (terms.view_as(class_shares) * class_shares).sum((1, 2, 3))

    def _terms(self, rows: Tensor, bases: Tensor | slice) -> tuple[Tensor, Tensor]:
        """Return logdet(B + RᵀR) for each R, and half its gradient with respect to R.

        Args:
            rows: p × m × d, the matrices R.
            bases: For each R, the index of its B: a class, or `_WHOLE_BATCH`.
        """
        _, row_count, dim = rows.shape
        if row_count >= dim:
            logdets, inverses = _logdet_and_inverse(self._bases[bases].baddbmm(rows.mT, rows))
            return logdets, rows @ inverses

        solved = rows @ self._base_inverses[bases]  # RB⁻¹
        grams = solved @ rows.mT
        grams.diagonal(dim1=-2, dim2=-1).add_(1)  # I + RB⁻¹Rᵀ
        logdets, inverses = _logdet_and_inverse(grams)
        return logdets + self._base_logdets[bases], inverses @ solved


class _WithGradient(torch.autograd.Function):
    """Attach a gradient in closed form to losses, as autograd's backward pass would be slower."""

    @staticmethod
    @override
    def forward(ctx: Any, features: Tensor, losses: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return losses.clone()

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (gradient,) = ctx.saved_tensors
        return gradient * grad[..., None, None], None, None


def _logdet_and_inverse(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log-determinants and the inverses of positive definite matrices.

    The matrices are not checked, as that would wait for a GPU. NaN in them passes on to the loss.
    """
    factors = torch.linalg.cholesky_ex(matrices).L
    logdets = 2 * factors.diagonal(dim1=-2, dim2=-1).log().sum(-1)
    if not should_avoid_syncs(matrices):
        return logdets, torch.cholesky_inverse(factors)
    identity = torch.eye(matrices.shape[-1], device=matrices.device)
    inverted_factors = torch.linalg.solve_triangular(factors, identity, upper=False)
    return logdets, inverted_factors.mT @ inverted_factors


def should_avoid_syncs(tensor: Tensor) -> bool:
    """Say whether to spend more arithmetic, so that the host need not synchronise with a GPU."""
    return tensor.is_cuda


def _by_site(tensor: Tensor) -> Tensor:
    """Return the tensor detached, in float32, and with a first dimension for the sites."""
    return tensor.detach().float().reshape(-1, *tensor.shape[-2:])
