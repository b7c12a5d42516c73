"""FedCorr (Xu et al., CVPR 2022): find the noisy sites, relabel them, then train as usual.

In the first stage, a round is one pass in which the sites train one after another.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from torch import Tensor

from fedsift.config.schema import Config
from fedsift.config.strategies import FedCorrSettings
from fedsift.data.evidence import NO_LABEL
from fedsift.messages.courier import Courier
from fedsift.messages.records import Answer, Figures, Reply, Request, to_arrays, to_state
from fedsift.methods.averaging import apply_mean_change, weighted_change
from fedsift.methods.losses import mixup_loss, row_losses, squared_distance
from fedsift.methods.mixture import upper_component
from fedsift.models.card import ModelCard
from fedsift.models.network import Network, State, part, under
from fedsift.seeds import generator
from fedsift.strategies.base import training_metrics
from fedsift.strategies.fedavg import FedAvg, FedAvgRole

if TYPE_CHECKING:
    from fedsift.client.site import Site
    from fedsift.client.trainers.base import Batch

_NEIGHBOURS = 20
_MEASURED_ROWS = 4000  # distances are taken between all pairs of these


def intrinsic_dimension(points: Tensor) -> float:
    """Return the mean over the points of −1 / mean log(r_i / r_k), r_i being the i-th distance."""
    points = points[:: 1 + (len(points) - 1) // _MEASURED_ROWS].double()
    if (count := min(_NEIGHBOURS, len(points) - 1)) < 2:
        return 0.0
    radii = torch.cdist(points, points).topk(count + 1, largest=False).values[:, 1:]
    logs = (radii / (radii[:, -1:] + 1e-6) + 1e-6).log().mean(1)  # equal points have no log
    return float((-1 / logs.clamp(max=-1e-3)).mean())


class FedCorrRole(FedAvgRole):
    tasks = (*FedAvgRole.tasks, "visit", "estimate", "correct")

    @property
    def settings(self) -> FedCorrSettings:
        return cast(FedCorrSettings, self.config.strategy)

    def visit(self, site: Site) -> Answer:
        """Train with mixup and the proximal term. Keep each row's loss, and report the LID."""
        pull = self.settings.proximal * self.request.options["noise"]

        def loss(network: Network, batch: Batch) -> Tensor:
            mixed = mixup_loss(network, batch.rows, batch.targets, self.settings.mixup, batch.rng)
            return mixed + pull * squared_distance(network, self.weights) if pull else mixed

        trained, figures = site.train(self.weights, loss)
        logits, targets = site.outputs(trained), site.memberships
        site.remember({"losses": row_losses(logits, targets).where(targets.any(1), 0)})
        change = under("network", weighted_change(self.weights, trained, 1))
        return Answer(change, figures | {"dimension": intrinsic_dimension(logits.softmax(1))})

    def estimate(self, site: Site) -> Answer:
        """Estimate the noise from those losses, and relabel the rows with the largest."""
        single = (site.labels != NO_LABEL).nonzero().flatten()
        losses = site.state["losses"][single]
        noisy = int(upper_component(losses.numpy()).sum())
        worst = losses.argsort(descending=True, stable=True)
        self._relabel(site, single[worst[: int(self.settings.correct_rows * noisy)]])
        return Answer(figures={"noise": noisy / max(len(single), 1)})

    def correct(self, site: Site) -> Answer:
        self._relabel(site, (site.labels != NO_LABEL).nonzero().flatten())
        return Answer()

    def _relabel(self, site: Site, rows: Tensor) -> None:
        confidence, predicted = self.scores(site).softmax(1).max(1)
        chosen = torch.zeros(len(predicted), dtype=torch.bool).index_fill(0, rows, True)
        chosen &= confidence > self.settings.threshold
        if site.fixed is not None:
            chosen &= ~torch.tensor(site.fixed)
        site.relabel(predicted.where(chosen, site.labels))


class FedCorr(FedAvg):
    """Find noisy sites by the dimension of their predictions, and relabel them from clean ones."""

    role = FedCorrRole
    memory = ("dimensions", "noise")

    def __init__(self, config: Config, card: ModelCard, courier: Courier) -> None:
        super().__init__(config, card, courier)
        self.settings = cast(FedCorrSettings, config.strategy)
        self.passes = min(self.settings.passes, max(config.rounds // 3, 1))
        self.last_clean_round = (config.rounds + self.passes + 1) // 2
        self.dimensions: dict[str, float] = {}  # summed over the passes
        self.noise: dict[str, float] = {}  # of the sites that are taken for noisy
        self.round = 0

    def able(self) -> list[str]:
        able = super().able()
        clean = [site for site in able if self.noise.get(site, 0) <= self.settings.clean_below]
        return (clean or able) if self.passes < self.round <= self.last_clean_round else able

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.round, self.sent = server_round, to_state(arrays)
        if server_round <= self.passes:
            return []  # each site waits for the one before it, so `_pass` makes the exchanges
        if server_round == self.last_clean_round + 1 and self.noise:
            request = Request("correct", server_round, under("network", self.sent))
            self.courier.exchange(request, list(self.noise))
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if server_round > self.passes:
            return super().aggregate_train(server_round, replies)
        weights, visited = self._pass(server_round, self.sent)
        for site, figures in visited.items():
            self.dimensions[site] = self.dimensions.get(site, 0) + figures["dimension"]
        upper = upper_component(list(self.dimensions.values()))
        self.noise = {}
        if noisy := [site for site, up in zip(self.dimensions, upper, strict=True) if up]:
            request = Request("estimate", server_round, under("network", weights), tells=["noise"])
            estimates = self.courier.exchange(request, noisy).figures
            self.noise = {site: figures["noise"] for site, figures in estimates.items()}
        metrics = training_metrics(Reply({}, visited, {}))
        metrics["noisy_sites"] = len(self.noise)
        return to_arrays(weights), metrics

    def _pass(self, round: int, weights: State) -> tuple[State, dict[str, Figures]]:
        able, visited = self.able(), dict[str, Figures]()
        for place in generator(self.config.seed, "pass", round=round).permutation(len(able)):
            options = {"noise": self.noise.get(site := able[place], 0)}
            request = replace(self.train_request(round, weights), task="visit", options=options)
            request = replace(request, tells=[*request.tells, "dimension"])
            if (reply := self.courier.exchange(request, [site])).figures:
                weights = apply_mean_change(weights, part("network", reply.sums), 1)
                visited |= reply.figures
        return weights, visited
