"""FedCova's covariance loss (Zhong, Yuan and Zhang, arXiv 2603.04062).

On a batch Z of m rows, with Z_j the m_j rows of class j:

    Σ_j (m_j / 2m) logdet(Z_jᵀZ_j / m_j + tI + P_j) − ½ logdet(ZᵀZ / m + tI + Σ_j P_j)

The first part packs each class into few directions; the second spreads the classes apart.
t is ``tolerance``. P_j is ``anchors[j]``, a small multiple of the class's global covariance.

B = tI + P is fixed for a round. With R = Z/√m, each term is logdet(B + RᵀR), and its gradient
2R(B + RᵀR)⁻¹. With fewer rows than features, the same two come from a smaller matrix:
logdet B + logdet(I + RB⁻¹Rᵀ), and 2(I + RB⁻¹Rᵀ)⁻¹RB⁻¹.
"""

from typing import Any

import torch
from torch import Tensor

_MAX_DENSE_VALUES = 2**24  # in the copies of a batch that `_within_all_classes` makes


def _should_avoid_syncs(tensor: Tensor) -> bool:
    """Say whether to spend more arithmetic, so that the host need not synchronise with a GPU."""
    return tensor.is_cuda


class _WithGradient(torch.autograd.Function):
    """Attach a gradient in closed form to losses, as autograd's backward pass would be slower."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, losses: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return losses.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * grad[..., None, None], None, None


def _logdet_and_inverse(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log-determinants and the inverses of positive definite matrices.

    They are not checked, as that would wait for a GPU. NaN in them passes on to the loss.
    """
    factors = torch.linalg.cholesky_ex(matrices).L
    logdets = 2 * factors.diagonal(dim1=-2, dim2=-1).log().sum(-1)
    if not _should_avoid_syncs(matrices):
        return logdets, torch.cholesky_inverse(factors)
    identity = torch.eye(matrices.shape[-1], device=matrices.device)
    inverted_factors = torch.linalg.solve_triangular(factors, identity, upper=False)
    return logdets, inverted_factors.mT @ inverted_factors


def _by_site(tensor: Tensor) -> Tensor:
    """Return it detached, in float32, and with a first dimension for the sites."""
    return tensor.detach().float().reshape(-1, *tensor.shape[-2:])


class CodingRateLoss:
    """The loss for one round. ``anchors`` is C × d × d."""

    def __init__(self, anchors: Tensor, tolerance: float) -> None:
        identity = torch.eye(anchors.shape[-1], device=anchors.device)
        # The last entry serves the whole batch.
        self._bases = torch.cat([anchors, anchors.sum(0, keepdim=True)]) + tolerance * identity
        self._base_logdets, inverses = _logdet_and_inverse(self._bases)
        self._inverses = inverses.contiguous()

    def __call__(self, features: Tensor, memberships: Tensor) -> Tensor:
        """``features`` is m × d. ``memberships`` is m × C; a row's sum is its weight.

        Both may have a first dimension for k sites, and so give k losses.
        """
        with torch.autocast(features.device.type, enabled=False):
            losses, gradient = self._with_gradient(_by_site(features), _by_site(memberships))
        losses = losses.view(features.shape[:-2])
        gradient = gradient.view(features.shape)
        loss: Tensor = _WithGradient.apply(features, losses, gradient)
        return loss

    def _with_gradient(self, features: Tensor, memberships: Tensor) -> tuple[Tensor, Tensor]:
        """Return k losses and their k × m × d gradients."""
        shares = memberships / memberships.sum((1, 2), keepdim=True)
        roots = shares.sum(2, keepdim=True).sqrt_()
        whole_batch = slice(-1, None)
        overall, half_gradient = self._terms(features * roots, whole_batch)
        gradient = half_gradient.mul_(-roots)

        is_small = shares.numel() * features.shape[2] <= _MAX_DENSE_VALUES
        if is_small and _should_avoid_syncs(features):
            within = self._within_all_classes(features, shares, gradient)
        else:
            within = self._within_held_classes(features, shares, gradient)
        return (within - overall) / 2, gradient

    def _within_all_classes(self, features: Tensor, shares: Tensor, gradient: Tensor) -> Tensor:
        """Compute what `_within_held_classes` does, without picking out each class's rows.

        Every class gets every row of the batch, and those of other classes have weight 0.
        """
        site_count, _, class_count = shares.shape
        sizes = shares.sum(1)[..., None, None]  # k × C × 1 × 1
        roots = (shares.mT[..., None] / sizes.where(sizes > 0, 1)).sqrt_()  # k × C × m × 1
        by_class = features[:, None] * roots
        classes = torch.arange(class_count, device=features.device).repeat(site_count)
        terms, half_gradient = self._terms(by_class.flatten(0, 1), classes)
        gradient += (half_gradient.view_as(by_class) * (roots * sizes)).sum(1)
        return (terms.view_as(sizes) * sizes).sum((1, 2, 3))

    def _within_held_classes(self, features: Tensor, shares: Tensor, gradient: Tensor) -> Tensor:
        """Return each site's Σ_j (m_j / m) logdet(…), and add half its gradient to ``gradient``.

        Args:
            features: k × m × d.
            shares: k × m × C, the rows' weights. Each site's add up to 1.
            gradient: k × m × d.
        """
        site_count, rows, dim = features.shape
        all_sizes = shares.sum(1)  # k × C
        sites, classes = all_sizes.nonzero().unbind(1)  # the p pairs that occur in the batch
        sizes = all_sizes[sites, classes]  # p
        pair_shares = shares[sites, :, classes]  # p × m
        # Each class's rows come first, padded to the largest class with rows of weight zero.
        largest = int(pair_shares.count_nonzero(1).max())
        weights, members = pair_shares.topk(largest, dim=1, sorted=False)  # both p × largest
        places = (members + rows * sites[:, None]).flatten()  # among the k·m rows of all sites
        roots = (weights / sizes[:, None]).sqrt_()[..., None]
        by_class = features.flatten(0, 1).index_select(0, places).view(*members.shape, dim)
        within, half_gradient = self._terms(by_class.mul_(roots), classes)

        half_gradient.mul_(roots * sizes[:, None, None])
        gradient.view(-1, dim).index_add_(0, places, half_gradient.flatten(0, 1))
        return features.new_zeros(site_count).index_add_(0, sites, within * sizes)

    def _terms(self, rows: Tensor, bases: Tensor | slice) -> tuple[Tensor, Tensor]:
        """Return logdet(B + RᵀR) for each R, and half its gradient with respect to R.

        Args:
            rows: The matrices R, as p × m × d.
            bases: For each, the index of its B: a class, or the last for a whole batch.
        """
        if rows.shape[1] >= rows.shape[2]:
            logdets, inverses = _logdet_and_inverse(self._bases[bases].baddbmm(rows.mT, rows))
            return logdets, rows @ inverses
        solved = rows @ self._inverses[bases]
        grams = solved @ rows.mT
        grams.diagonal(dim1=-2, dim2=-1).add_(1)
        logdets, inverses = _logdet_and_inverse(grams)
        return logdets + self._base_logdets[bases], inverses @ solved
