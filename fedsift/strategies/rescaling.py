"""Calibrate sift's table model: a temperature, and a bias for each class.

On its own training rows a network is too sure, as it has seen their labels. The judge has not,
but is blunter than the network. So the targets lie halfway between the two.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from fedsift.client.context import TaskContext
from fedsift.client.training import ModelRequest
from fedsift.core.task import NON_NEGATIVE, Shape, task
from fedsift.core.tensors import Tensors

TARGETS = "targets"  # in a site's state: n × C, with zeros for a row without a label
TEMPERATURES = 2 ** (torch.arange(-4, 13) / 6)


@dataclass(frozen=True)
class FitSums:
    """For each of 17 temperatures, its loss and that loss's derivatives in each class's bias."""

    losses: Annotated[Tensor, Shape(len(TEMPERATURES)), NON_NEGATIVE]
    gradients: Annotated[Tensor, Shape(len(TEMPERATURES), "classes")]
    curvatures: Annotated[Tensor, Shape(len(TEMPERATURES), "classes"), NON_NEGATIVE]


def fit_sums(scores: Tensor, tilt: Tensor, targets: Tensor) -> FitSums:
    sums, weights = [], targets.sum(1, keepdim=True)
    for temperature in TEMPERATURES:
        chances = (logs := (scores / temperature + tilt).log_softmax(1)).exp()
        gradient, curvature = chances * weights - targets, chances * (1 - chances) * weights
        sums.append((-(targets * logs).sum(), gradient.sum(0), curvature.sum(0)))
    return FitSums(*map(torch.stack, zip(*sums, strict=True)))


@task
def rescale(context: TaskContext, request: ModelRequest) -> FitSums:
    scores, state = request.model.scores(context), context.site.state
    return fit_sums(scores, state.get("tilt", scores[0] * 0), state.get(TARGETS, scores * 0))


def best_fit(total: FitSums) -> tuple[float, Tensor]:
    """Return the temperature and the biases, after one damped Newton step in those.

    The Hessian is at most twice its diagonal, and grows by at most eʳ over a step whose biases
    span r. The step minimises the resulting bound on the loss, so it never makes the loss worse.
    """
    steps = -total.gradients / (2 * total.curvatures + 1)
    spans = (steps.amax(1) - steps.amin(1)).clamp(min=1e-4)
    gains = -(total.gradients * steps).sum(1) * ((1 + spans) * spans.log1p() - spans) / spans**2
    best = (total.losses - gains).argmin()
    return float(TEMPERATURES[best]), (steps[best] * spans[best].log1p() / spans[best]).float()


def rescaled_weights(weights: Tensors, layer: str, total: FitSums) -> Tensors:
    """Fold the best fit into the last ``layer``."""
    (temperature, biases), weight, bias = best_fit(total), f"{layer}.weight", f"{layer}.bias"
    return weights | {
        weight: weights[weight] / temperature,
        bias: weights[bias] / temperature + biases,
    }
