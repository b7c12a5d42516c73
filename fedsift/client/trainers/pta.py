"""PTA: propagation, then training adaptively (Dong et al., WWW 2021), for graphs.

The paper's three steps, whose formulas are in `methods.pta`, are three methods of `Pta`:

1. `Pta.soft_labels` propagates the given labels.
2. `Pta.loss` trains a plain network on them, each weighted by the network's belief in it.
3. `Pta.predict` propagates the network's probabilities.

With ``sites.crossing=honour``, steps 1 and 3 also follow the edges between sites. The server then
leads the propagation, with one exchange for each step of the diffusion (see `relay`). `Pta.step` is
a site's part. It leaves the result in the site's state (`RELAYED`), where `Pta.soft_labels` and
`Pta.predict` find it.

If the data has no graph, each site builds a nearest-neighbour graph of its own rows.
"""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from typing_extensions import override

from fedsift.client.trainers.on_graph import check_size, full_batch_defaults, nearest_graph
from fedsift.client.trainers.relay import RELAYED, GraphTrainer, Step
from fedsift.client.trainers.shallow import all_logits, first_layer_norm
from fedsift.config.pairs import base_strategy
from fedsift.config.schema import Config
from fedsift.config.trainers import PtaSettings
from fedsift.core.site import Site
from fedsift.core.stats import DatasetInfo
from fedsift.core.trainer import Batch, ModelOutputs
from fedsift.methods.label_propagation import normalise_rows
from fedsift.methods.pta import Diffusion, adaptive_loss, weight_exponent
from fedsift.models.networks.backbones import SHALLOW
from fedsift.models.networks.network import Network

# By form, the weight of the published loss. Here it only scales the penalty: see `Pta.loss`.
_PUBLISHED_LOSS_WEIGHTS = {"adaptive": 0.05, "static": 0.05, "dynamic": 10.0}

_START = "relayed.start"  # in a site's state: n × C, the values y₀ of the diffusion across sites


class Pta(GraphTrainer):
    """For graphs: propagate the labels, then train on them as the model comes to believe them."""

    settings: PtaSettings
    # The soft labels of a node with many labelled neighbours sum to more than 1.
    has_heavy_rows = True
    stages = ("labels", "scores")

    @override
    def soft_labels(self, site: Site, model: ModelOutputs) -> NDArray[Any]:
        """Return the propagated labels y (step 1)."""
        soft_labels = self._propagated_labels(site)
        # The covariance loss has no probabilities f of its own, so under FedCova the weights f^γ
        # of step 2 are applied here, once in a round, from the shared model.
        if self.head == "covariance" and site.round > 1:
            epoch = (site.round - 1) * self.settings.epochs
            gamma = weight_exponent(self.settings.form, epoch)
            soft_labels = soft_labels * model.probabilities() ** gamma
        return np.asarray(soft_labels)

    @override
    def loss(self, network: Network, batch: Batch) -> Tensor:
        """Return the adaptive loss, plus the penalty on the first layer (step 2)."""
        if network.architecture.head == "covariance":  # under FedCova, which has its own loss
            return super().loss(network, batch)
        if self._is_full_batch(network):
            logits = all_logits(network, batch.site, self.device)[batch.indices]
        else:
            logits = network(batch.rows)
        gamma = weight_exponent(self.settings.form, batch.epoch)
        loss = adaptive_loss(logits, batch.targets, gamma)

        # The published loss is weight / C times a sum over all nodes, plus the penalty. Dividing
        # both by weight / C × nodes turns the sum into a mean, which sites can average.
        node_count = self.inputs.rows or len(batch.site.evidence)
        class_count = logits.shape[1]
        published_scale = _PUBLISHED_LOSS_WEIGHTS[self.settings.form] / class_count * node_count
        return loss + self.settings.penalty / published_scale * first_layer_norm(network)

    @override
    def predict(self, site: Site, probabilities: Callable[[], NDArray[Any]]) -> NDArray[Any] | None:
        """Propagate the network's probabilities (step 3), unless ``trainer.fast`` is set."""
        if self.settings.fast:
            return None
        relayed = site.state.get(RELAYED["scores"])
        if relayed is not None:
            return normalise_rows(relayed.numpy())
        return normalise_rows(self._diffusion(site).run(probabilities(), self.settings.steps))

    @override
    def step(self, site: Site, step: Step, model: ModelOutputs | None) -> tuple[NDArray[Any], bool]:
        """Make one step of the diffusion across sites. Step 0 only sends the starting values."""
        assert site.graph
        diffusion = Diffusion(site.graph.inner, self.settings.teleport, site.graph.leak())
        values_key = RELAYED[step.stage]
        inflow = step.inflow(site)
        if inflow is None:  # step 0, which has a model only in the stage "scores"
            start = model.probabilities() if model else site.hard_memberships()
            values = start
        else:
            start = site.state[_START].numpy()
            previous = site.state[values_key].numpy()
            values = diffusion.step(previous, start, clamp=step.stage == "labels", inflow=inflow)
        site.store({_START: torch.tensor(start, dtype=torch.float32)})
        site.store({values_key: torch.tensor(values, dtype=torch.float32)})

        is_skipped = step.stage == "scores" and self.settings.fast
        finished = is_skipped or step.number >= self.settings.steps
        return diffusion.scale * values, finished

    @override
    def outputs(self, network: Network, site: Site) -> Tensor | None:
        if not self._is_full_batch(network):
            return None
        with torch.no_grad():
            return all_logits(network.eval(), site, self.device).cpu()

    def _propagated_labels(self, site: Site) -> NDArray[Any]:
        """Return y, n × C: as relayed across sites, or else from the site's own edges."""
        relayed = site.state.get(RELAYED["labels"])
        if relayed is not None:
            return relayed.numpy()

        def diffuse() -> NDArray[Any]:
            start = site.hard_memberships()
            return self._diffusion(site).run(start, self.settings.steps, clamp=True)

        return site.cached("diffused", diffuse, version=site.labels.numpy().tobytes())

    def _diffusion(self, site: Site) -> Diffusion:
        """Return the diffusion within a site, on the user's graph or on nearest neighbours."""

        def build() -> Diffusion:
            if site.graph:
                return Diffusion(site.graph.inner, self.settings.teleport)
            return Diffusion(nearest_graph(site, self.settings.neighbours), self.settings.teleport)

        return site.cached("diffusion", build)

    def _is_full_batch(self, network: Network) -> bool:
        """Say whether each step gives a shallow network all of a site's rows, as they are."""
        takes_all_rows = self.settings.augment == "none" and not self.settings.batch_size
        return takes_all_rows and network.architecture.name in SHALLOW

    @classmethod
    @override
    def defaults(cls, config: Config, info: DatasetInfo) -> dict[str, Any]:
        if base_strategy(config) == "fedcova" or config.model.name not in ("auto", *SHALLOW):
            return {}
        is_static = cast(PtaSettings, config.trainer).form == "static"
        return full_batch_defaults(config, info, published_rate=0.01 if is_static else 0.1)

    @classmethod
    @override
    def check(cls, config: Config, info: DatasetInfo) -> None:
        if not info.graph:
            check_size(info.rows)
