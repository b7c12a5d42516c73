"""RoFL (Yang et al., IEEE Intelligent Systems 2022): class centroids, shared through the server.

A row with a small loss is confident if the centroid nearest to its features is its label's.
Confident rows are drawn to that centroid. The others take the shared model's prediction as label.
The server's centroid is c_j ← Σ_k s_k c_j^k / Σ_k s_k, where s_k = cos(c_j, c_j^k).
"""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize, one_hot

from fedsift.client.context import TaskContext
from fedsift.client.training import ModelRequest
from fedsift.config.strategies import RoFLSettings
from fedsift.core.federation import Summed
from fedsift.core.task import NON_NEGATIVE, Like, Shape, task
from fedsift.core.tensors import Tensors
from fedsift.core.trainer import Batch
from fedsift.methods.losses import cross_entropy, linear_ramp, small_loss_indices
from fedsift.models.networks.network import Network
from fedsift.privacy.withholding import is_common
from fedsift.strategies.fedavg import FedAvg, FedAvgState, scored_update
from fedsift.strategies.stopping import ScoredUpdate


def class_means(features: Tensor, targets: Tensor) -> Tensor:
    """Return C × d, with zeros for a class without rows."""
    return targets.T @ features / targets.sum(0).clamp(min=1e-12)[:, None]


@dataclass
class CentroidLoss:
    """One site's loss in one round. Each batch moves its centroids."""

    settings: RoFLSettings
    centroids: Tensor  # C × d
    pseudo_labels: Tensor | None  # n × C; None during the warm-up
    forget: float
    progress: float  # through the warm-up

    def __call__(self, network: Network, batch: Batch) -> Tensor:
        hidden = network.features(batch.rows)
        logits = network.last_layer(hidden)
        kept = small_loss_indices(logits, batch.targets, self.forget)
        features, logits, targets = normalize(hidden[kept]), logits[kept], batch.targets[kept]
        nearest = (features.detach() @ normalize(self.centroids).T).argmax(1)
        confident = targets.gather(1, nearest[:, None]) > 0
        labels = targets
        if self.pseudo_labels is not None:
            labels = targets.where(confident, self.pseudo_labels[batch.indices][kept])
        distance = (confident * (features - self.centroids[nearest])).square().sum(1).mean()
        entropy = -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()

        means = class_means(features.detach(), targets)
        likeness = cosine_similarity(self.centroids, means)[:, None]
        self.centroids = self.centroids.lerp(means, likeness.square())
        loss: Tensor = cross_entropy(logits, labels) + self.settings.entropy * entropy
        return loss.add(distance, alpha=self.progress * self.settings.centroid)


@dataclass(frozen=True, kw_only=True)
class CentroidRequest(ModelRequest):
    centroids: Tensor  # C × d; zeros for a class that has none yet


@dataclass(frozen=True, kw_only=True)
class CentroidUpdate(ScoredUpdate):
    """As under fedavg, and each class's centroid, weighted by its likeness to the shared one."""

    centroids: Annotated[Tensor, Like("centroids")]
    likeness: Annotated[Tensor, Shape("classes"), NON_NEGATIVE]


@task
def train(context: TaskContext, request: CentroidRequest) -> CentroidUpdate:
    site, config, model, shared = context.site, context.config, request.model, request.centroids
    progress = linear_ramp(site.round, context.settings.warm_up * config.rounds)
    start, pseudo = shared, None
    if (unknown := ~shared.any(1, keepdim=True)).any():
        start = class_means(model.embeddings(context), site.memberships).where(unknown, shared)
    if progress == 1:
        pseudo = one_hot(model.scores(context).argmax(1), len(shared)).float().to(config.device)
    forget = progress * config.noise.assumed_share(context.settings.forget_rate)
    loss = CentroidLoss(context.settings, start.to(config.device), pseudo, forget, progress)
    update = scored_update(context, request, loss)
    own = loss.centroids.cpu()
    likeness = cosine_similarity(shared, own).clamp(min=0).where(shared.any(1), own.any(1))
    likeness = likeness * is_common(site.memberships, config.privacy.least_rows)
    return CentroidUpdate(**vars(update), centroids=likeness[:, None] * own, likeness=likeness)


@dataclass(frozen=True, kw_only=True)
class RoFLState(FedAvgState):
    centroids: Tensor = field(default_factory=lambda: torch.zeros(0))


class RoFL(FedAvg[RoFLState]):
    """Learn from small-loss rows, and trust a label only where the shared centroids agree."""

    tasks, state_type = (train,), RoFLState

    def init(self, weights: Tensors) -> RoFLState:
        classes = self.spec.architecture.classes
        width = getattr(Network(self.spec.architecture).last_layer, "in_features", classes)
        return replace(super().init(weights), centroids=torch.zeros(classes, width))

    def request(self, state: RoFLState) -> CentroidRequest:
        return CentroidRequest(**vars(super().request(state)), centroids=state.centroids)

    def aggregate(self, state: RoFLState, number: int, update: Summed[Any]) -> RoFLState:
        likeness = update.total.likeness[:, None]
        centroids = (update.total.centroids / likeness).float().where(likeness > 0, state.centroids)
        return replace(super().aggregate(state, number, update), centroids=centroids)
