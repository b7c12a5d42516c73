"""Losses on m × C logits. A row's ``targets`` are above zero for its label, or its candidates."""

from collections.abc import Callable, Mapping

import torch
from numpy.random import Generator
from torch import Tensor, nn


def row_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """Return −log of the probability that each row's candidates have together."""
    candidates = logits.masked_fill(targets == 0, -float("inf"))
    return logits.logsumexp(-1) - candidates.logsumexp(-1)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return row_losses(logits, targets).mean()


def noise_corrected_losses(
    logits: Tensor, likelihoods: Tensor, posterior: Tensor, blend: float
) -> Tensor:
    """Return each row's (1 − b) · −log Σ_c p(c | x) L[c] + b · −Σ_c q[c] log p(c | x).

    The first part is the likelihood of the given label, through a noise matrix (Patrini et al.,
    CVPR 2017). The second is cross-entropy on what a judge makes of the row.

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


def small_losses(logits: Tensor, targets: Tensor, forget: float) -> Tensor:
    """Return the places of the rows that remain, one at least, when the worst share is dropped."""
    order = row_losses(logits.detach(), targets).argsort(stable=True)
    return order[: max(1, int((1 - forget) * len(order)))]


def mixup_loss(
    network: Callable[[Tensor], Tensor], rows: Tensor, targets: Tensor, alpha: float, rng: Generator
) -> Tensor:
    """Blend each row with another of the batch, by λ ~ Beta(α, α), and their losses alike."""
    share = float(rng.beta(alpha, alpha))
    partners = torch.from_numpy(rng.permutation(len(rows))).to(rows.device)
    rows = rows / 255 if rows.dtype == torch.uint8 else rows
    logits = network(rows[partners].lerp(rows, share))
    return cross_entropy(logits, targets[partners]).lerp(cross_entropy(logits, targets), share)


def squared_distance(network: nn.Module, weights: Mapping[str, Tensor]) -> Tensor:
    """Return ‖w − w₀‖² over the parameters: how far training has moved from these weights."""
    terms = []
    for name, parameter in network.named_parameters():
        start = weights[name].to(parameter.device)
        now = torch.view_as_real(parameter) if parameter.is_complex() else parameter
        terms.append(nn.functional.mse_loss(now.to(start.dtype), start, reduction="sum"))
    return torch.stack(terms).sum()


def ramp(round: int, rounds: float) -> float:
    """Rise evenly from 0 in the first round to 1 after this many."""
    return min((round - 1) / rounds, 1) if rounds else 1
