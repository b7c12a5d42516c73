"""FedAvg and FedCova under site-level differential privacy (McMahan et al., ICLR 2018).

A site sends one vector in each round, and no figure ever. The vector's parts each have a bounded
length and a share of the budget. The server, which is trusted, adds noise to their sums. All else
follows from those noisy sums, which nothing outside the server sees before they are in a
checkpoint. So a round that is done again after a crash costs no privacy.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from flwr.app import ArrayRecord, Message, MetricRecord

from fedsift.config.schema import Config
from fedsift.data.evidence import class_counts
from fedsift.data.traits import Traits
from fedsift.errors import StoreError
from fedsift.messages.courier import Courier
from fedsift.messages.records import Answer, Request, shapes_of, to_arrays
from fedsift.methods import privacy
from fedsift.methods.averaging import apply_mean_change
from fedsift.methods.covariance import Moments
from fedsift.models.card import ModelCard
from fedsift.models.network import State, part, under
from fedsift.strategies.base import Strategy
from fedsift.strategies.fedavg import FedAvg, FedAvgRole
from fedsift.strategies.fedcova import FedCova, FedCovaRole

if TYPE_CHECKING:
    from fedsift.client.site import Site

_LEAST_VARIANCE = 0.01  # of BatchNorm, which noise could make negative


class PrivateFedAvgRole(FedAvgRole):
    tasks: ClassVar[tuple[str, ...]] = ("train", "audit")

    def train(self, site: Site) -> Answer:
        try:
            return Answer(self.vector(site))
        except StoreError:
            raise
        except (ArithmeticError, RuntimeError, ValueError):  # a failure would tell of the rows too
            logging.getLogger(__name__).warning("%s sends zeros.", site.name, exc_info=True)
            return Answer(
                {name: torch.zeros(shape) for name, shape in self.request.expects.items()}
            )

    def vector(self, site: Site) -> State:
        site.infer_labels(self)
        trained, _ = site.train(self.weights)
        change = {
            n: (trained[n] - old) * old.is_floating_point() for n, old in self.weights.items()
        }
        counts = site.memberships.sum(0)
        shares = {"shares": counts / counts.sum().clamp(min=1)}
        vector = privacy.clipped(under("network", change), self.config.privacy.clip)
        return vector | privacy.clipped(shares, 1)

    def audit(self, site: Site) -> Answer:
        super().audit(site)
        return Answer()

    def class_counts(self, site: Site) -> list[int]:
        """Estimate them from the noisy shares, as if every site were as large as this one."""
        own = torch.from_numpy(class_counts(site.evidence))
        estimate = torch.tensor(self.request.options["shares"]) * own.sum()
        return list(estimate.round().long().maximum(own).tolist())


class PrivateFedAvg(FedAvg):
    role: ClassVar[type[FedAvgRole]] = PrivateFedAvgRole
    memory: ClassVar[tuple[str, ...]] = ("releases", "shares")
    budget: ClassVar[dict[str, float]] = {"network": 0.98, "shares": 0.02}  # of 1 / σ², by part

    def __init__(self, config: Config, card: ModelCard, courier: Courier) -> None:
        super().__init__(config, card, courier)
        settings = config.privacy
        assert settings.epsilon
        self.multiplier = privacy.noise_multiplier(settings.epsilon, settings.delta, config.rounds)
        self.releases = 0
        self.shares = torch.zeros(len(card.classes))  # summed over sites, and averaged over rounds

    @classmethod
    def suit(cls, config: Config, traits: Traits) -> dict[str, Any]:
        return {"rounds": 20, "trainer.epochs": 5}

    def able(self) -> list[str]:
        return sorted(self.courier.members)

    def deviation(self, name: str) -> float:
        """Return that of the noise on a sum, by its part."""
        kind = name.partition(".")[0]
        bound = self.config.privacy.clip if kind == "network" else 1
        return self.multiplier * bound / math.sqrt(self.budget[kind])

    def train_request(self, round: int, weights: State) -> Request:
        network = under("network", weights)
        return Request("train", round, network, {}, shapes_of(network | {"shares": self.shares}))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        reply = self.courier.collect(replies)
        metrics = MetricRecord({"sites": len(reply.figures)})
        if not reply.figures:
            return None, metrics
        noisy = {n: t + self.deviation(n) * privacy.secret_noise(t) for n, t in reply.sums.items()}
        self.releases += 1
        self.take(noisy)
        asked = len(self.participants(server_round))
        weights = apply_mean_change(self.sent, part("network", noisy), asked)
        for name in weights:
            if name.endswith("running_var"):
                weights[name].clamp_(min=_LEAST_VARIANCE)
        return to_arrays(weights), metrics

    def take(self, noisy: State) -> None:
        """Take in the noisy sums beside the network's."""
        self.shares = self.shares.lerp(noisy["shares"].float(), 1 / self.releases)

    def audit_request(self, weights: State) -> Request:
        options = {"shares": self.shares.tolist()}
        return Request("audit", self.config.rounds, under("network", weights), options)

    def guarantee(self) -> dict[str, Any]:
        delta = self.config.privacy.delta
        spent = privacy.epsilon_spent(self.multiplier, delta, self.releases)
        return {"privacy": {"epsilon": spent, "delta": delta, "noise_multiplier": self.multiplier}}


class PrivateFedCovaRole(PrivateFedAvgRole, FedCovaRole):
    def vector(self, site: Site) -> State:
        vector = super().vector(site)
        scatters = self.told_moments(site, site.outputs(self.weights)).scatters
        return vector | privacy.clipped({"scatters": scatters}, 1, fill=True)


class PrivateFedCova(PrivateFedAvg, FedCova):
    role = PrivateFedCovaRole
    memory = ("scatters", "variance")
    budget: ClassVar[dict[str, float]] = {"network": 0.7, "scatters": 0.28, "shares": 0.02}

    def __init__(self, config: Config, card: ModelCard, courier: Courier) -> None:
        super().__init__(config, card, courier)
        self.scatters = self.moments.scatters  # the moving average of their noisy sums
        self.variance = 0.0  # of the noise in it

    @classmethod
    def suit(cls, config: Config, traits: Traits) -> dict[str, Any]:
        dim = min(max(len(traits.counts), 16), 128)
        own = {"strategy.corrector": False, "model.dim": dim, "privacy.clip": 0.3}
        return super().suit(config, traits) | own

    def train_request(self, round: int, weights: State) -> Request:
        plain = super().train_request(round, weights)
        arrays = plain.arrays | self.moment_arrays() | self.anchor_arrays()
        options = {"tolerance": self.settings.ridge(self.card.architecture.dim)}
        expects = plain.expects | shapes_of({"scatters": self.scatters})
        return replace(plain, arrays=arrays, options=options, expects=expects)

    def take(self, noisy: State) -> None:
        super().take(noisy)
        keep = self.settings.anchor_momentum
        self.scatters = self.scatters.lerp(noisy["scatters"].float(), 1 - keep)
        self.variance = keep**2 * self.variance + ((1 - keep) * self.deviation("scatters")) ** 2
        self.anchors = privacy.denoised_covariances(self.scatters, math.sqrt(self.variance))
        counts = self.shares.clamp(min=0.01)
        self.moments = Moments(counts, self.moments.sums, self.anchors * counts[:, None, None])

    def audit_request(self, weights: State) -> Request:
        plain = super().audit_request(weights)
        return replace(plain, arrays=plain.arrays | self.moment_arrays())


PRIVATE: dict[str, type[Strategy]] = {"fedavg": PrivateFedAvg, "fedcova": PrivateFedCova}
