"""The networks that PTA is measured against. They propagate inside the forward pass.

So they use only the edges within a site: any other would cost exchanges in every step.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor

from fedsift.client.trainers.on_graph import all_logits, first_layer_norm, recipe
from fedsift.config.schema import Config
from fedsift.config.trainers import DiffusionSettings
from fedsift.core.errors import InputError
from fedsift.core.site import Site
from fedsift.core.stats import DatasetInfo
from fedsift.core.trainer import Batch, Trainer
from fedsift.methods.losses import cross_entropy
from fedsift.methods.pta import Diffusion
from fedsift.models.networks.backbones import SHALLOW
from fedsift.models.networks.network import Network
from fedsift.models.networks.sparse_matrix import SparseMatrix


class Mlp(Trainer):
    """PTA's baseline that ignores the edges."""

    settings: DiffusionSettings
    models: ClassVar[tuple[str, ...]] = SHALLOW
    rate: ClassVar[float] = 0.01
    changes: ClassVar[dict[str, Any]] = {"model.dropout": 0.5}

    @classmethod
    def defaults(cls, config: Config, info: DatasetInfo) -> dict[str, Any]:
        defaults = recipe(config, info, cls.rate) | {"model.name": cls.models[0]}
        return defaults | cls.changes

    @classmethod
    def check(cls, config: Config, info: DatasetInfo) -> None:
        name = cls.__name__.lower()
        if not info.graph:
            raise InputError(f"The trainer {name} needs a graph: an .npz file, or data.edges.")
        if config.model.name not in cls.models:
            raise InputError(f"The trainer {name} needs model.name={cls.models[0]}.")

    def spread(self, network: Network, logits: Tensor, graph: SparseMatrix) -> Tensor:
        """Return the logits after propagation under Â."""
        return logits

    def loss(self, network: Network, batch: Batch) -> Tensor:
        loss = cross_entropy(self._logits(network, batch.site)[batch.indices], batch.targets)
        return loss + self.settings.penalty * first_layer_norm(network)

    @torch.no_grad()
    def outputs(self, network: Network, site: Site) -> Tensor:
        return self._logits(network.eval(), site).cpu()

    def _logits(self, network: Network, site: Site) -> Tensor:
        def normalised() -> SparseMatrix:
            assert site.graph
            return SparseMatrix.of(Diffusion(site.graph.inner).matrix, self.device)

        graph = site.cached("normalised", normalised)
        return self.spread(network, all_logits(network, site, self.device), graph)


class Sgc(Mlp):
    """SGC (Wu et al., 2019): a linear model on propagated features."""

    models = ("linear",)
    rate = 0.2
    changes: ClassVar[dict[str, Any]] = {"trainer.steps": 2, "trainer.penalty": 5e-6}

    def spread(self, network: Network, logits: Tensor, graph: SparseMatrix) -> Tensor:
        # Â^K(XW) = (Â^K X)W, and the logits are far narrower than the features.
        bias = network.get_parameter("head.first.bias")
        logits = logits - bias
        for _ in range(self.settings.steps):
            logits = graph @ logits
        return logits + bias


class Appnp(Mlp):
    """APPNP (Gasteiger et al., 2019): personalised PageRank over an MLP's logits."""

    def spread(self, network: Network, logits: Tensor, graph: SparseMatrix) -> Tensor:
        spread = logits
        for _ in range(self.settings.steps):
            spread = (graph @ spread).lerp(logits, self.settings.teleport)
        return spread


class Dagnn(Mlp):
    """DAGNN (Liu, Gao and Ji, 2020): each node learns how much to keep from each depth."""

    models = ("gated",)

    def spread(self, network: Network, logits: Tensor, graph: SparseMatrix) -> Tensor:
        assert network.gate
        depths = [logits]
        for _ in range(self.settings.steps):
            depths.append(graph @ depths[-1])
        stacked = torch.stack(depths)
        retained: Tensor = network.gate(stacked).sigmoid() * stacked
        return retained.sum(0)
