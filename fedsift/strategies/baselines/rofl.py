"""RoFL (Yang et al., IEEE Intelligent Systems 2022): class centroids, shared through the server.

A row with a small loss is confident if the centroid nearest to its features is its label's.
Confident rows are drawn to that centroid. The others take the shared model's prediction as label.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize, one_hot

from fedsift.config.schema import Config
from fedsift.config.strategies import RoFLSettings
from fedsift.messages.courier import Courier
from fedsift.messages.records import Answer, Figures, Reply, Request
from fedsift.methods.losses import cross_entropy, ramp, small_losses
from fedsift.methods.withholding import is_common
from fedsift.models.card import ModelCard
from fedsift.models.network import Network, State, infer
from fedsift.strategies.fedavg import FedAvg, FedAvgRole

if TYPE_CHECKING:
    from fedsift.client.site import Site
    from fedsift.client.trainers.base import Batch, Loss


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
        kept = small_losses(logits, batch.targets, self.forget)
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


class RoFLRole(FedAvgRole):
    def loss_for(self, site: Site) -> Loss:
        settings, device = cast(RoFLSettings, self.config.strategy), self.config.device
        progress = ramp(self.request.round, settings.warm_up * self.config.rounds)
        centroids, pseudo_labels = self.request.arrays["centroids"], None
        if (unknown := ~centroids.any(1, keepdim=True)).any():
            own = class_means(site.embeddings(self.weights), site.memberships)
            centroids = own.where(unknown, centroids)
        if progress == 1:
            pseudo_labels = one_hot(self.scores(site).argmax(1), len(centroids)).float().to(device)
        forget = progress * self.config.noise.assumed_share(settings.forget_rate)
        self.loss = CentroidLoss(settings, centroids.to(device), pseudo_labels, forget, progress)
        return self.loss

    def trained(self, site: Site, more_figures: Figures) -> Answer:
        """Add the site's centroids, each weighted by its likeness to the shared one."""
        answer = super().trained(site, more_figures)
        shared, own = self.request.arrays["centroids"], self.loss.centroids.cpu()
        likeness = cosine_similarity(shared, own).clamp(min=0).where(shared.any(1), own.any(1))
        likeness = likeness * is_common(site.memberships, self.config.privacy.least_rows)
        sums = {"centroids": likeness[:, None] * own, "likeness": likeness}
        return Answer(answer.sums | sums, answer.figures)


class RoFL(FedAvg):
    """Learn from small-loss rows, and trust a label only where the shared centroids agree."""

    role = RoFLRole
    memory = ("centroids",)

    def __init__(self, config: Config, card: ModelCard, courier: Courier) -> None:
        super().__init__(config, card, courier)
        a = card.architecture
        width = infer(Network(a), torch.zeros(1, *a.shape), "features").shape[1]
        self.centroids = torch.zeros(a.classes, width)

    def train_request(self, round: int, weights: State) -> Request:
        plain, shape = super().train_request(round, weights), list(self.centroids.shape)
        expects = plain.expects | {"centroids": shape, "likeness": shape[:1]}
        return replace(plain, arrays=plain.arrays | {"centroids": self.centroids}, expects=expects)

    def absorb(self, reply: Reply) -> None:
        likeness = reply.sums["likeness"][:, None]
        mean = (reply.sums["centroids"] / likeness).float()
        self.centroids = mean.where(likeness > 0, self.centroids)
