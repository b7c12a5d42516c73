"""FedNoRo (Wu et al., IJCAI 2023): noisy sites learn from the shared model, and count for less.

After a warm-up, a mixture on the sites' mean losses by class marks the noisy ones. They minimise
λ KL(shared logits / 0.8) + (1 − λ) CE, and their weight is n_k exp(−d_k / max d), d_k being the
distance to the nearest clean network. All logits are adjusted by the site's class priors.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsift.client.context import TaskContext
from fedsift.client.training import ModelRequest, SharedModel
from fedsift.config.strategies import FedNoRoSettings
from fedsift.core.strategy import Metrics
from fedsift.core.task import BY_CLASS, Number, task
from fedsift.core.trainer import Batch, Loss
from fedsift.methods.averaging import apply_mean_change
from fedsift.methods.losses import cross_entropy, linear_ramp
from fedsift.methods.mixture import upper_component
from fedsift.models.networks.network import Network
from fedsift.models.networks.roles import Role
from fedsift.privacy.withholding import without_rare
from fedsift.strategies.aggregator import Gathered, PerSite, changes_in, weighted_mean
from fedsift.strategies.fedavg import FedAvgState, scored_update
from fedsift.strategies.stopping import ScoredUpdate

_TEMPERATURE = 0.8
_FITS = 9


def noisy_sites(losses: NDArray[Any], held: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Mark the noisy rows of a sites × classes table of mean losses."""
    losses, held = losses[:, held.any(0)], held[:, held.any(0)]
    excess = np.where(held, losses - np.where(held, losses, np.inf).min(0), 0)
    return upper_component(excess / excess.max(0).clip(min=1e-12), _FITS)


def distance_weights(networks: Tensor, noisy: Tensor) -> Tensor:
    """Return exp(−d / max d) for flat networks, d being the distance to the nearest clean one."""
    if noisy.all():
        return torch.ones(len(networks))
    distances = torch.cdist(networks, networks[~noisy]).amin(1) * noisy
    return (-distances / distances.max().clamp(min=1e-12)).exp()


def adjusted_loss(counts: Tensor, teacher: Tensor | None, share: float) -> Loss:
    """``counts`` are the site's labels by class; ``teacher`` has the shared model's logits."""
    log_prior, held = (counts / counts.sum()).log(), counts > 0
    targets = None if teacher is None else (teacher / _TEMPERATURE).softmax(1)

    def loss(network: Network, batch: Batch) -> Tensor:
        logits = network(batch.rows) + log_prior
        hard = cross_entropy(logits, batch.targets)
        if targets is None:
            return hard
        # A class that the site lacks has a logit of −∞, and is left out of the divergence.
        soft, logs = targets[batch.indices].to(logits.device), logits[:, held].log_softmax(1)
        return hard.lerp(torch.kl_div(logs, soft[:, held], 0).sum(1).mean(), share)

    return loss


@dataclass(frozen=True)
class AdjustedModel(SharedModel):
    has_priors = False  # logit adjustment takes them out


@dataclass(frozen=True, kw_only=True)
class DistillationRequest(ModelRequest):
    noisy: list[str]
    share: float  # λ


@task
def train(context: TaskContext, request: DistillationRequest) -> ScoredUpdate:
    counts = context.site.memberships.sum(0).to(context.config.device)
    distils = request.share and context.site.name in request.noisy
    teacher = request.model.scores(context) if distils else None
    return scored_update(context, request, adjusted_loss(counts, teacher, request.share))


@dataclass(frozen=True)
class ClassLosses:
    """Once, the shared model's mean loss on each class; 0 for one that is too rare here."""

    losses: Annotated[list[Number], BY_CLASS]


@task
def class_losses(context: TaskContext, request: ModelRequest) -> ClassLosses:
    targets = without_rare(context.site.memberships, context.config.privacy.least_rows)
    summed = -(targets * request.model.scores(context).log_softmax(1)).sum(0)
    return ClassLosses((summed / targets.sum(0).clamp(min=1e-12)).tolist())


@dataclass(frozen=True, kw_only=True)
class FedNoRoState(FedAvgState):
    noisy: list[str] = field(default_factory=list)


class FedNoRo(PerSite[FedNoRoState]):
    """Find noisy sites by their losses on each class, and weigh them by distance from the clean."""

    settings: FedNoRoSettings
    tasks, state_type, model_type = (train, class_losses), FedNoRoState, AdjustedModel

    def round(self, state: FedNoRoState, number: int) -> tuple[FedNoRoState, Metrics]:
        due = number == self._warm_rounds + 1
        if due and (found := self.federation.gather(class_losses, self.request(state), self.able)):
            losses = np.array([site.losses for site in found.values()])
            marks = noisy_sites(losses, held=losses > 0)
            state = replace(state, noisy=[s for s, mark in zip(found, marks, strict=True) if mark])
        return super().round(state, number)

    def collect(self, state: FedNoRoState, number: int, sites: list[str]) -> Gathered | None:
        progress = linear_ramp(
            number - self._warm_rounds, (self.config.rounds - self._warm_rounds) / 2
        )
        share = self.settings.distillation * math.exp(-5 * (1 - progress) ** 2)
        request = DistillationRequest(**vars(self.request(state)), noisy=state.noisy, share=share)
        return self.gather(request, sites)

    def aggregate(self, state: FedNoRoState, number: int, update: Any) -> FedNoRoState:
        changes, rows = changes_in(update.updates)
        trained = self.layout.named(Role.TRAINED)  # statistics would swamp the distances
        flat = [torch.cat([each[name].flatten() for name in trained]) for each in changes.values()]
        noisy = torch.tensor([site in state.noisy for site in changes])
        factors = distance_weights(torch.stack(flat), noisy)
        weights = {s: rows[s] * f for s, f in zip(changes, factors.tolist(), strict=True)}
        mean = weighted_mean(changes, weights)
        return replace(state, weights=apply_mean_change(state.weights, mean, 1))

    @property
    def _warm_rounds(self) -> int:
        return max(1, round(self.settings.warm_up * self.config.rounds))
