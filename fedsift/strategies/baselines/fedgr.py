"""FedGR (Tian et al., arXiv 2412.00452): the shared model memorises slowly, so let it revise.

A site keeps each row's mean loss under the shared models that it has received. One mixture, fitted
to those losses at all the round's sites, gives the probability q that a label is clean. With ŷ the
label if q ≥ ½, and else the last class of which the shared model was sure, a site minimises

    q CE(y) + (1 − q) CE(ŷ)  +  λ_B KL(average's logits)  +  λ_R KL(shared network's features)

where the average is a moving average of its own network, revised by the shared one each round.
"""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, kl_div

from fedsift.client.context import TaskContext
from fedsift.client.training import ModelRequest
from fedsift.config.strategies import FedGRSettings
from fedsift.core.evidence import NO_LABEL
from fedsift.core.federation import Summed
from fedsift.core.site import BELIEVED
from fedsift.core.task import NON_NEGATIVE, Shape, task
from fedsift.core.tensors import Tensors, add_prefix, strip_prefix
from fedsift.core.trainer import Batch
from fedsift.methods.losses import row_losses
from fedsift.methods.mixture import lower_component_probabilities
from fedsift.models.networks.network import Network, infer
from fedsift.strategies.fedavg import FedAvg, FedAvgState, scored_update
from fedsift.strategies.stopping import ScoredUpdate

_BINS, _BIN_WIDTH = 320, 0.05  # of the losses
_TEMPERATURE = 0.5
_KEPT_BY_STEP, _KEPT_BY_REVISION = 0.99, 0.9  # of the moving average
_FEW_TARGETS = 0.5  # with a ŷ for less than this share of its rows, a noisy site's average is reset


def _bins(losses: Tensor) -> Tensor:
    return (losses / _BIN_WIDTH).long().clamp(0, _BINS - 1)


@dataclass(frozen=True)
class LossCounts:
    """Its labelled rows, counted by their mean loss in steps of 0.05."""

    counts: Annotated[Tensor, Shape(_BINS), NON_NEGATIVE]


@task
def count_losses(context: TaskContext, request: ModelRequest) -> LossCounts:
    site, logits = context.site, request.model.scores(context)
    labelled, visits = site.memberships.any(1), site.state.get("visits", torch.zeros(())) + 1
    latest = row_losses(logits, site.memberships).where(labelled, 0)
    losses = site.state.get("losses", latest).lerp(latest, 1 / visits)
    site.store({"losses": losses, "visits": visits, "logits": logits})
    return LossCounts(_bins(losses[labelled]).bincount(minlength=_BINS))


def divergence(student: Tensor, teacher: Tensor) -> Tensor:
    targets = (teacher.to(student.device) / _TEMPERATURE).softmax(1)
    return kl_div((student / _TEMPERATURE).log_softmax(1), targets, reduction="batchmean")


@dataclass
class RevisedLoss:
    """One site's loss in one round. Each call also moves the ``average`` towards the network."""

    settings: FedGRSettings
    trust: Tensor  # n, the weight of each row's label
    targets: Tensor  # n, ŷ or ``NO_LABEL``
    features: Tensor  # n × d, the shared network's
    average: Tensors
    steps: int  # that the average has seen
    logits: Tensor | None = None  # n × C, the average's

    def __call__(self, network: Network, batch: Batch) -> Tensor:
        self.steps += 1
        share = max(1 - _KEPT_BY_STEP, 1 / self.steps)
        for name, weight in network.layout.to_weights(network.state_dict(), self.average).items():
            if weight.is_floating_point():
                self.average[name].lerp_(weight.float(), share)
        features, rows = network.features(batch.rows), batch.indices
        logits, trust = network.last_layer(features), self.trust[rows].to(features.device)
        targets = self.targets[rows].to(features.device)
        revised = cross_entropy(logits, targets, ignore_index=NO_LABEL, reduction="none")
        loss = revised.lerp(row_losses(logits, batch.targets), trust).mean()
        loss = loss + self.settings.representation * divergence(features, self.features[rows])
        if self.logits is None:
            return loss
        return loss + self.settings.distillation * divergence(logits, self.logits[rows])


@dataclass(frozen=True, kw_only=True)
class RevisionRequest(ModelRequest):
    clean: Tensor  # q, for each range of losses


@task
def train(context: TaskContext, request: RevisionRequest) -> ScoredUpdate:
    site, settings, weights = context.site, context.settings, request.model.weights
    device, labels = context.config.device, site.labels
    features = infer(context.network(weights), site.rows_on(device), "features")
    steps = int(site.state.get("steps", 0))
    loss = RevisedLoss(settings, torch.ones(len(labels)), labels, features, {}, steps)
    if site.round > settings.warm_up * context.config.rounds:
        clean = request.clean[_bins(site.state["losses"])].where(labels != NO_LABEL, 1)
        clean = clean if site.fixed is None else clean.where(~torch.tensor(site.fixed), 1)
        confidence, predicted = site.state["logits"].softmax(1).max(1)
        earlier = site.state.get("targets", torch.full_like(labels, NO_LABEL))
        targets = labels.where(
            clean >= 0.5, predicted.where(confidence > settings.threshold, earlier)
        )
        noisy = float((clean < 0.5).float().mean()) >= settings.noisy_above
        own = strip_prefix("average", site.state)
        if not own or (noisy and (targets != NO_LABEL).float().mean() < _FEW_TARGETS):
            own = weights
        average = {n: w.float().lerp(own[n].float(), _KEPT_BY_REVISION) for n, w in weights.items()}
        loss.logits, loss.targets = context.outputs(average), targets
        loss.trust = clean.where((labels == NO_LABEL) | (not noisy), 0)
        loss.average = {name: weight.to(device) for name, weight in average.items()}
        revised = (targets[:, None] == torch.arange(site.evidence.shape[1])).float()
        believed = revised.lerp(site.memberships, loss.trust[:, None])
        site.store({"targets": targets, BELIEVED: believed})
    update = scored_update(context, request, loss)
    site.forget("logits")
    site.store(add_prefix("average", loss.average) | {"steps": torch.tensor(loss.steps)})
    return update


class FedGR(FedAvg[FedAvgState]):
    """Let the shared model, which memorises slowly, sieve the labels and steady each site."""

    tasks = (train, count_losses)
    model_defaults: ClassVar[dict[str, dict[str, Any]]] = FedAvg.model_defaults | {
        "resnet6": {"trainer.augment": "shift-rand-flip"},
        "cnn": FedAvg.model_defaults["cnn"] | {"trainer.augment": "crop-rand-flip"},
        "resnet18": {"trainer.augment": "crop-rand-flip"},
    }

    def collect(self, state: FedAvgState, number: int, sites: list[str]) -> Summed[Any] | None:
        if not (summed := self.federation.sum(count_losses, self.request(state), sites)):
            return None
        centres = (np.arange(_BINS) + 0.5) * _BIN_WIDTH
        clean = torch.from_numpy(
            lower_component_probabilities(centres, summed.total.counts.round().numpy())
        ).float()
        request = RevisionRequest(**vars(self.request(state)), clean=clean)
        return self.federation.sum(train, request, list(summed.sites))
