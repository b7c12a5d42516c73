"""sift's network: its rounds, and how much of it the validation rows want beside the linear model.

Half of the loss is that of `methods.logistic`. By itself it takes every row that a young network
gets wrong for noise, and so can miss a rare class for good. The other half is cross-entropy against
the judge's probabilities, given the label. A site adds its tilt to the logits, so that the network
need not learn the site's mix of classes (Menon et al., ICLR 2021).
"""

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from fedsift.auditing.stages.calibration import TEMPERATURES, best_temperature, temperature_losses
from fedsift.client.cohorts import train_cohort
from fedsift.client.context import TaskContext
from fedsift.client.shared_model import ModelRequest
from fedsift.core.arrays import Array
from fedsift.core.result_fields import NON_NEGATIVE, Shape
from fedsift.core.site import CLASS_PROBABILITIES, Site
from fedsift.core.task import task
from fedsift.core.tensors import Tensors
from fedsift.core.trainer import Batch
from fedsift.methods.losses import noise_corrected_losses
from fedsift.models.networks.heads import Piecewise
from fedsift.models.networks.network import Network, infer
from fedsift.privacy import hiding
from fedsift.strategies.fedavg import scored_update
from fedsift.strategies.sift.labels import (
    TILT,
    TRAINED_ON,
    validation_rows,
    weighted_likelihoods,
)
from fedsift.strategies.sift.linear import LinearModel
from fedsift.strategies.stopping import ScoredUpdate

NETWORK_SHARES = np.linspace(0, 1, 5)  # those that are tried
_SHARE_SPREAD = 0.5  # the deviation of the prior on the share, around 0


@dataclass(frozen=True, kw_only=True)
class NetworkRequest(ModelRequest):
    validation_share: float = 0  # of the rows, which do not train
    with_jitter: bool = False  # whether the rows are too few for their width


def row_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each row's loss, times its weight.

    Args:
        logits: … × C.
        targets: … × 2C, from `_targets`.
    """
    likelihoods, believed = targets.chunk(2, -1)
    weights = likelihoods.sum(-1)
    shares = likelihoods / weights.clamp(min=1e-30).unsqueeze(-1)
    return weights * noise_corrected_losses(logits, shares, believed, blend=0.5)


def _targets(site: Site, request: NetworkRequest) -> Tensor:
    """Return the weighted likelihoods, and beside them the judge's probabilities."""
    likelihoods = torch.from_numpy(weighted_likelihoods(site, request.validation_share))
    return torch.hstack([likelihoods, site.state[CLASS_PROBABILITIES]])


@task
def train(context: TaskContext, request: NetworkRequest) -> ScoredUpdate:
    site = context.site
    if TRAINED_ON not in site.state:
        return _with_jitter(scored_update(context, request), site, request)
    targets = _targets(site, request)
    tilt = site.state[TILT].to(context.config.device)

    def loss(network: Network, batch: Batch) -> Tensor:
        logits = network(batch.rows) + tilt
        return row_losses(logits, targets[batch.indices].to(tilt.device)).mean()

    return _with_jitter(scored_update(context, request, loss), site, request)


@train.for_cohorts
def _train_together(contexts: list[TaskContext], request: NetworkRequest) -> list[ScoredUpdate]:
    sites = [context.site for context in contexts]
    tilts = torch.stack([site.state[TILT] for site in sites]).to(contexts[0].config.device)

    def losses(logits: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
        return (row_losses(logits + tilts[:, None], targets) * shares).sum(1)

    targets = [_targets(site, request) for site in sites]
    trained = train_cohort(contexts, request.model.weights, losses, targets)
    first, *others = (ScoredUpdate(**update) for update in trained)
    return [_with_jitter(first, sites[0], request), *others]  # the first's arrays are the sum


def _with_jitter(update: ScoredUpdate, site: Site, request: NetworkRequest) -> ScoredUpdate:
    """Blur the change of each layer that takes whole rows, which is a combination of those rows."""
    if not request.with_jitter:
        return update
    input_width = np.prod(site.features.shape[1:])
    change = dict(update.change)
    for name, tensor in update.change.items():
        if tensor.ndim == 2 and tensor.shape[1] >= input_width:
            change[name] = torch.from_numpy(hiding.blurred(tensor.numpy(), f"{site.seed} {name}"))
    return replace(update, change=change)


@dataclass(frozen=True, kw_only=True)
class Candidates(NetworkRequest):
    linear: LinearModel


@dataclass(frozen=True)
class ValidationLosses:
    """The loss on its validation rows, by the network's share and by temperature."""

    losses: Annotated[Tensor, Shape(len(NETWORK_SHARES), len(TEMPERATURES)), NON_NEGATIVE]


@task
def validate(context: TaskContext, request: Candidates) -> ValidationLosses:
    site = context.site
    rows = validation_rows(site, request.validation_share)
    losses = np.zeros((len(NETWORK_SHARES), len(TEMPERATURES)))
    if len(rows):
        inputs = site.features[rows]
        by_linear = request.linear.logits(inputs)
        by_network = infer(context.network(request.model.weights), torch.from_numpy(inputs)).numpy()
        targets = site.state[CLASS_PROBABILITIES].numpy()[rows]
        for place, share in enumerate(NETWORK_SHARES):
            logits = (1 - share) * by_linear + share * by_network
            losses[place] = temperature_losses(logits, targets, request.linear.mean_logits)
    return ValidationLosses(torch.from_numpy(losses))


def best_blend(losses: Array) -> tuple[float, float]:
    """Return the network's best share and the temperature, from the summed `ValidationLosses`.

    A few validation rows can favour a useless network by chance, so its share has a prior.
    """
    with_prior = losses + (NETWORK_SHARES[:, None] / _SHARE_SPREAD) ** 2 / 2
    choices = [best_temperature(by_temperature) for by_temperature in with_prior]
    best = int(np.argmin([loss for _, loss in choices]))
    return float(NETWORK_SHARES[best]), choices[best][0]


def blended(weights: Tensors, linear: LinearModel, share: float, temperature: float) -> Tensors:
    """Return the weights at which `piecewise` gives a blend of itself and the linear model."""
    rest = replace(linear, weight=(1 - share) * linear.weight, bias=(1 - share) * linear.bias)
    skip = rest.at_temperature(temperature).as_layer(Piecewise.SKIP_LAYER)
    names = f"{Piecewise.LAST_LAYER}.weight", f"{Piecewise.LAST_LAYER}.bias"
    return weights | skip | {name: weights[name] * (share / temperature) for name in names}
