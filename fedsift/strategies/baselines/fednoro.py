"""FedNoRo (Wu et al., IJCAI 2023): noisy sites learn from the shared model, and count for less."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsift.config.schema import Config
from fedsift.config.strategies import FedNoRoSettings
from fedsift.messages.courier import Courier
from fedsift.messages.records import Answer, Request
from fedsift.methods.losses import cross_entropy, ramp
from fedsift.methods.mixture import upper_component
from fedsift.methods.withholding import without_rare
from fedsift.models.card import ModelCard
from fedsift.models.network import Network, State, under
from fedsift.strategies.aggregator import Aggregator, weighted_mean
from fedsift.strategies.fedavg import FedAvgRole

if TYPE_CHECKING:
    from fedsift.client.site import Site
    from fedsift.client.trainers.base import Batch, Loss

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


class FedNoRoRole(FedAvgRole):
    tasks = (*FedAvgRole.tasks, "measure")
    has_priors = False  # logit adjustment takes them out

    def measure(self, site: Site) -> Answer:
        """Report the shared model's mean loss on each class; 0 for one that is too rare here."""
        targets = without_rare(site.memberships, self.config.privacy.least_rows)
        summed = -(targets * self.scores(site).log_softmax(1)).sum(0)
        return Answer(figures={"losses": (summed / targets.sum(0).clamp(min=1e-12)).tolist()})

    def loss_for(self, site: Site) -> Loss:
        counts = site.memberships.sum(0).to(self.config.device)
        log_prior = (counts / counts.sum()).log()
        share = self.request.options["share"] * (site.name in self.request.options["noisy"])
        teacher = (self.scores(site) / _TEMPERATURE).softmax(1) if share else None

        def loss(network: Network, batch: Batch) -> Tensor:
            logits = network(batch.rows) + log_prior
            hard = cross_entropy(logits, batch.targets)
            if teacher is None:
                return hard
            # A class that the site lacks has a logit of −∞, and is left out of the divergence.
            soft, held = teacher[batch.indices].to(logits.device), counts > 0
            logs = logits[:, held].log_softmax(1)
            return hard.lerp(torch.kl_div(logs, soft[:, held], 0).sum(1).mean(), share)

        return loss


class FedNoRo(Aggregator):
    """Find noisy sites by their losses on each class, and weigh them by distance from the clean."""

    role = FedNoRoRole
    memory = ("noisy",)

    def __init__(self, config: Config, card: ModelCard, courier: Courier) -> None:
        super().__init__(config, card, courier)
        self.settings = cast(FedNoRoSettings, config.strategy)
        self.warm_rounds = max(1, round(self.settings.warm_up * config.rounds))
        self.noisy: list[str] = []

    def train_request(self, round: int, weights: State) -> Request:
        if round == self.warm_rounds + 1:
            self._identify(round, weights)
        progress = ramp(round - self.warm_rounds, (self.config.rounds - self.warm_rounds) / 2)
        share = self.settings.distillation * math.exp(-5 * (1 - progress) ** 2)
        plain = super().train_request(round, weights)
        return replace(plain, options={"noisy": self.noisy, "share": share})

    def combined(self, round: int, changes: dict[str, State], rows: dict[str, int]) -> State:
        flat = [map(torch.flatten, self.parameters_in(each).values()) for each in changes.values()]
        noisy = torch.tensor([site in self.noisy for site in changes])
        factors = distance_weights(torch.stack([torch.cat(list(f)) for f in flat]), noisy)
        weights = {s: rows[s] * f for s, f in zip(changes, factors.tolist(), strict=True)}
        return weighted_mean(changes, weights)

    def _identify(self, round: int, weights: State) -> None:
        request = Request("measure", round, under("network", weights), tells=["losses"])
        if measured := self.courier.exchange(request, self.able()).figures:
            losses = np.array([figures["losses"] for figures in measured.values()])
            marks = noisy_sites(losses, held=losses > 0)
            self.noisy = [site for site, mark in zip(measured, marks, strict=True) if mark]
