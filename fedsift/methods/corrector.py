"""Which sites and which rows FedCova's external corrector relabels (arXiv 2603.04062)."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor


def noisiest(disagreement: Mapping[str, float], share: float) -> list[str]:
    """Return the given share of sites, rounded up, that disagree most with everybody else."""
    ranked = sorted(disagreement, key=lambda site: (-disagreement[site], site))
    return ranked[: math.ceil(share * len(ranked))]


def corrected(
    labels: Tensor, probabilities: Tensor, eligible: Tensor, threshold: float, share: float
) -> Tensor:
    """Return ``labels`` (n) with the most confident share of the disputed ones replaced.

    An eligible row is disputed when its most probable class in ``probabilities`` (n × C) is
    above the threshold, is held at this site and is not its label.
    """
    confidence, predicted = probabilities.max(1)
    held = torch.isin(predicted, labels)
    disputed = eligible & (predicted != labels) & (confidence > threshold) & held
    ranked = confidence.where(disputed, -1).argsort(descending=True, stable=True)
    chosen = ranked[: math.ceil(share * int(disputed.sum()))]
    return labels.index_put((chosen,), predicted[chosen])
