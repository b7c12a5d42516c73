"""PTA, for graphs. The maths is in `methods.pta`."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from fedsift.client.trainers import on_graph
from fedsift.client.trainers.relay import GraphTrainer, Step
from fedsift.config.schema import Config
from fedsift.config.trainers import PtaSettings
from fedsift.core.arrays import FloatArray
from fedsift.core.site import Site
from fedsift.core.stats import DatasetInfo
from fedsift.core.trainer import Batch, ModelOutputs
from fedsift.methods.label_propagation import normalise_rows
from fedsift.methods.pta import Diffusion, adaptive_loss, weight_exponent
from fedsift.models.networks.backbones import SHALLOW
from fedsift.models.networks.network import Network

_LOSS_WEIGHT = {"adaptive": 0.05, "static": 0.05, "dynamic": 10.0}


class Pta(GraphTrainer):
    """For graphs: propagate the labels, then train on them as the model comes to believe them."""

    settings: PtaSettings
    overweighs = True  # a node with many labelled neighbours
    stages = ("labels", "scores")

    @classmethod
    def defaults(cls, config: Config, info: DatasetInfo) -> dict[str, Any]:
        if config.strategy.name == "fedcova" or config.model.name not in ("auto", *SHALLOW):
            return {}
        static = cast(PtaSettings, config.trainer).form == "static"
        return on_graph.recipe(config, info, 0.01 if static else 0.1)

    @classmethod
    def check(cls, config: Config, info: DatasetInfo) -> None:
        if not info.graph:
            on_graph.check_size(info.rows)

    def soft_labels(self, site: Site, model: ModelOutputs) -> FloatArray:
        def diffuse() -> FloatArray:
            start = site.hard_memberships()
            return self._diffusion(site).run(start, self.settings.steps, clamp=True)

        if (relayed := site.state.get("relayed.labels")) is not None:
            soft = relayed.numpy()
        else:
            soft = site.cached("diffused", diffuse, version=site.labels.numpy().tobytes())
        # The covariance loss has no probabilities of its own to weight the labels by.
        if self.head == "covariance" and site.round > 1:
            epoch = (site.round - 1) * self.settings.epochs
            soft = soft * model.probabilities() ** weight_exponent(self.settings.form, epoch)
        return np.asarray(soft)

    def loss(self, network: Network, batch: Batch) -> Tensor:
        if network.architecture.head == "covariance":
            return super().loss(network, batch)
        if self._takes_whole(network):
            logits = on_graph.all_logits(network, batch.site, self.device)[batch.indices]
        else:
            logits = network(batch.rows)
        settings = self.settings
        loss = adaptive_loss(logits, batch.targets, weight_exponent(settings.form, batch.epoch))
        # The published loss is weight / C times a sum over all nodes. Dividing all of it by
        # that factor gives a mean, which sites can average.
        nodes = self._inputs.rows or len(batch.site.evidence)
        factor = _LOSS_WEIGHT[settings.form] / logits.shape[1] * nodes
        return loss + settings.penalty / factor * on_graph.first_layer_norm(network)

    def outputs(self, network: Network, site: Site) -> Tensor | None:
        if not self._takes_whole(network):
            return None
        with torch.no_grad():
            return on_graph.all_logits(network.eval(), site, self.device).cpu()

    def predict(self, site: Site, probabilities: Callable[[], FloatArray]) -> FloatArray | None:
        if self.settings.fast:
            return None
        if (relayed := site.state.get("relayed.scores")) is not None:
            return normalise_rows(relayed.numpy())
        return normalise_rows(self._diffusion(site).run(probabilities(), self.settings.steps))

    def step(self, site: Site, step: Step, model: ModelOutputs | None) -> tuple[FloatArray, bool]:
        assert site.graph
        stage, settings = step.stage, self.settings
        diffusion = Diffusion(site.graph.inner, settings.teleport, site.graph.leak())
        if (inflow := step.inflow(site.graph)) is None:
            start = values = model.probabilities() if model else site.hard_memberships()
        else:
            start, values = (site.state[f"relayed.{key}"].numpy() for key in ("start", stage))
            values = diffusion.step(values, start, stage == "labels", inflow)
        kept = {"relayed.start": start, f"relayed.{stage}": values}
        site.store({key: torch.tensor(a, dtype=torch.float32) for key, a in kept.items()})
        steps = 0 if stage == "scores" and settings.fast else settings.steps
        return diffusion.scale * values, step.number >= steps

    def _diffusion(self, site: Site) -> Diffusion:
        def build() -> Diffusion:
            given = site.graph
            weights = (
                given.inner if given else on_graph.nearest_graph(site, self.settings.neighbours)
            )
            return Diffusion(weights, self.settings.teleport)

        return site.cached("diffusion", build)

    def _takes_whole(self, network: Network) -> bool:
        plain = self.settings.augment == "none" and not self.settings.batch_size
        return plain and network.architecture.name in SHALLOW
