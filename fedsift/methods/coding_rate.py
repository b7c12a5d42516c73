"""FedCova's covariance loss (Zhong, Yuan and Zhang, arXiv 2603.04062).

On a batch Z of m rows, with Z_j the m_j rows of class j:

    Σ_j (m_j / 2m) logdet(Z_jᵀZ_j / m_j + tI + P_j) − ½ logdet(ZᵀZ / m + tI + Σ_j P_j)

The first part packs each class into few directions; the second spreads the classes apart.
t is ``tolerance``. P_j is ``anchors[j]``, a small multiple of the class's global covariance.

B = tI + P is fixed for a round, so it is factored once as LLᵀ. With W = ZL⁻ᵀ/√m, each term is
logdet B + logdet(I + WᵀW), and WWᵀ serves as well as WᵀW when it is the smaller matrix.
"""

from typing import Any

import torch
from torch import Tensor


class _GramLogdet(torch.autograd.Function):
    """logdet(I + WWᵀ) over a batch, with its gradient 2(I + WWᵀ)⁻¹W in closed form."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        gram = rows @ rows.mT
        gram.diagonal(dim1=-2, dim2=-1).add_(1)
        factor = torch.linalg.cholesky(gram)
        ctx.save_for_backward(rows, factor)
        return _logdet(factor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        rows, factor = ctx.saved_tensors  # no eigenvalue is below 1, so inverting is safe
        return torch.bmm(torch.cholesky_inverse(factor) * (2 * grad[:, None, None]), rows)


def _logdet(factor: Tensor) -> Tensor:
    return 2 * factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)


class CodingRateLoss:
    """The loss for one round. ``anchors`` is C × d × d."""

    def __init__(self, anchors: Tensor, tolerance: float) -> None:
        identity = torch.eye(anchors.shape[-1], device=anchors.device)
        # The last entry serves the whole batch.
        bases = torch.cat([anchors, anchors.sum(0, keepdim=True)]) + tolerance * identity
        factors = torch.linalg.cholesky(bases, upper=True)  # Lᵀ
        whiteners = torch.linalg.solve_triangular(factors, identity, upper=True, left=False)
        self._whiteners = whiteners.contiguous()
        self._base_logdets = _logdet(factors)
        self._whole = torch.tensor([len(anchors)], device=anchors.device)

    def __call__(self, features: Tensor, memberships: Tensor) -> Tensor:
        """``features`` is m × d. ``memberships`` is m × C; a row's sum is its weight."""
        present = memberships.any(0).nonzero().squeeze(1)
        shares = memberships[:, present].T
        sizes = shares.sum(1)
        # Each class's rows come first, padded to the largest class with rows of weight zero.
        weights, members = shares.topk(int((shares > 0).sum(1).max()), dim=1)
        by_class = features.index_select(0, members.flatten()).unflatten(0, members.shape)
        within = self._logdets(by_class * (weights / sizes[:, None]).sqrt()[..., None], present)
        weighted, total = features * memberships.sum(1, keepdim=True).sqrt(), float(sizes.sum())
        overall = self._logdets(weighted[None] / total**0.5, self._whole)
        return (within @ sizes / total - overall[0]) / 2

    def _logdets(self, rows: Tensor, bases: Tensor) -> Tensor:
        white = rows @ self._whiteners.index_select(0, bases)
        wide = white if white.shape[1] <= white.shape[2] else white.mT
        logdets: Tensor = _GramLogdet.apply(wide)
        return logdets + self._base_logdets[bases]
