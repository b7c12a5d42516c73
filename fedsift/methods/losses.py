"""The losses that several methods share.

They take m × C logits, and m × C ``targets`` that are above zero for a row's label, or for each of
its candidates. `row_losses` and `noise_corrected_losses` also take a cohort's k × m × C.
"""

from collections.abc import Callable, Mapping

import torch
from numpy.random import Generator
from torch import Tensor, nn


def row_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each row's −log Σ p(c | x) over its candidates c. For one label, cross-entropy."""
    candidate_logits = logits.masked_fill(targets == 0, -float("inf"))
    return logits.logsumexp(-1) - candidate_logits.logsumexp(-1)


def cross_entropy(logits: Tensor, targets: Tensor, shares: Tensor | None = None) -> Tensor:
    """Return the mean of `row_losses`: one number for a site, or k for a cohort of sites.

    Args:
        logits: m × C, or a cohort's k × m × C.
        targets: Of the same shape.
        shares: For a cohort, k × m: each row's share of its site's mean, and 0 for padding.
    """
    losses = row_losses(logits, targets)
    if shares is None:
        return losses.mean()
    return (losses * shares).sum(1)


def noise_corrected_losses(
    logits: Tensor, likelihoods: Tensor, posterior: Tensor, blend: float
) -> Tensor:
    """Return each row's (1 − b) · −log Σ_c p(c | x) L[c] + b · −Σ_c q[c] log p(c | x).

    The first part is the likelihood of the given label, through a noise matrix (Patrini et al.,
    CVPR 2017). The second is cross-entropy on the estimated probabilities of the true class.

    Args:
        logits: … × C.
        likelihoods: … × C, L: the probability of the row's label, were it of each class.
        posterior: … × C, q: the probabilities of its true class.
        blend: b, from 0 to 1.
    """
    log_probabilities = logits.log_softmax(-1)
    through_matrix = -(log_probabilities + likelihoods.clamp(min=1e-30).log()).logsumexp(-1)
    on_posterior = -(posterior * log_probabilities).sum(-1)
    return (1 - blend) * through_matrix + blend * on_posterior


def small_loss_indices(logits: Tensor, targets: Tensor, forget: float) -> Tensor:
    """Drop the share ``forget`` of rows with the largest losses. Return the others' indices.

    At least one row remains.
    """
    order = row_losses(logits.detach(), targets).argsort(stable=True)
    keep_count = max(1, int((1 - forget) * len(order)))
    return order[:keep_count]


def mixup_loss(
    network: Callable[[Tensor], Tensor], rows: Tensor, targets: Tensor, alpha: float, rng: Generator
) -> Tensor:
    """Return the loss of mixup, which blends each row x with a random partner x′ of its batch.

    With one λ ~ Beta(α, α) for the batch, the network is given λx + (1 − λ)x′, and the loss is
    λ · CE(y) + (1 − λ) · CE(y′).
    """
    share = float(rng.beta(alpha, alpha))
    partners = torch.from_numpy(rng.permutation(len(rows))).to(rows.device)
    if rows.dtype == torch.uint8:
        rows = rows / 255
    logits = network(rows[partners].lerp(rows, share))
    partner_loss = cross_entropy(logits, targets[partners])
    return partner_loss.lerp(cross_entropy(logits, targets), share)


def squared_distance(network: nn.Module, weights: Mapping[str, Tensor]) -> Tensor:
    """Return the proximal term ‖w − w₀‖², from the network's parameters w to the weights w₀."""
    terms = []
    for name, parameter in network.named_parameters():
        start = weights[name].to(parameter.device)
        current = torch.view_as_real(parameter) if parameter.is_complex() else parameter
        terms.append(nn.functional.mse_loss(current.to(start.dtype), start, reduction="sum"))
    return torch.stack(terms).sum()


def linear_ramp(round: int, rounds: float) -> float:
    """Return a loss's weight that rises evenly from 0 in the first round to 1 after ``rounds``."""
    if not rounds:
        return 1
    return min((round - 1) / rounds, 1)
