"""Label propagation (Zhu and Ghahramani, 2002), for missing labels.

A row without a label takes the classes at which a random walk from it ends. Those soft labels train
the shared model. `methods.label_propagation` solves for them, on one of two graphs:

- The user's graph. The walks need no model, so they are solved once for a set of labels. They may
  cross sites, through `relay`.
- Without one, the site's nearest-neighbour graph. A site's few labels may miss whole classes, so a
  walk may also end at the shared model's prediction. These walks start after a warm-up, and are
  refreshed as the model improves. As in Iscen et al. (CVPR 2019), a convolutional network's
  features give the neighbours, a row trains on its likeliest class, and labelled rows are repeated.
"""

import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor
from typing_extensions import override

from fedsift.client.trainers.on_graph import check_size, largest_site, nearest_graph
from fedsift.client.trainers.relay import RELAYED, GraphTrainer, Step
from fedsift.config.schema import Config
from fedsift.config.trainers import LabelPropSettings
from fedsift.core.errors import InputError
from fedsift.core.evidence import NO_LABEL, is_informative
from fedsift.core.site import Site
from fedsift.core.stats import DatasetInfo
from fedsift.core.trainer import Batch, ModelOutputs
from fedsift.methods.label_propagation import (
    estimate_class_mix,
    match_class_mix,
    normalise_rows,
    propagate,
    pseudo_labels,
    weight_by_certainty,
)
from fedsift.methods.neighbours import neighbour_graph
from fedsift.models.networks.network import Network

MAX_DIRECT_ROWS = 10_000  # the factors of a well-connected graph are nearly dense
_TOLERANCE = 1e-4  # walks across sites have converged when no score changes by this much
_MIN_PROBABILITY = 1e-12  # so that a site's labels can restore a class that the model rules out

# The labelled rows are repeated until they number this share of a site's rows.
_REPEATED_SHARE = 0.25
_REPEATED_SHARE_IN_WARM_UP = 0.5

_REFRESHES_DONE = "stage"  # in a site's state: `_refreshes_due` at its latest refresh


class LabelProp(GraphTrainer):
    """For missing labels: infer them from the labelled rows that random walks reach."""

    settings: LabelPropSettings
    stages = ("labels",)

    @override
    def soft_labels(self, site: Site, model: ModelOutputs) -> NDArray[Any] | None:
        """Return n × C propagated labels, with each row weighted by its certainty.

        Between refreshes the result is None, and the site keeps its previous soft labels.
        """
        refreshes_due = self._refreshes_due(site)
        if site.graph:
            scores = self._walk_on_users_graph(site)
            is_reached = scores.any(1, keepdims=True)
            if refreshes_due and not is_reached.all():  # a component without any label
                scores = np.where(is_reached, scores, model.probabilities())
            return weight_by_certainty(normalise_rows(scores * site.evidence))

        if refreshes_due <= site.state.get(_REFRESHES_DONE, 0):
            return None
        site.store({_REFRESHES_DONE: torch.tensor(refreshes_due)})
        return self._pseudo_labels(site, model)

    @override
    def epoch_rows(self, site: Site, with_target: NDArray[np.int64]) -> NDArray[np.int64]:
        """Repeat the labelled rows, so that the pseudo-labels do not swamp them.

        In the warm-up, they are the only rows, and the repeats give the network enough steps.
        """
        is_labelled = _is_labelled(site)[with_target]
        labelled = with_target[is_labelled]
        if site.graph or not len(labelled):
            return with_target
        inferred = with_target[~is_labelled]
        share = _REPEATED_SHARE if len(inferred) else _REPEATED_SHARE_IN_WARM_UP
        repeats = math.ceil(share * len(site.evidence) / len(labelled))
        return np.concatenate([np.tile(labelled, repeats), inferred])

    @override
    def loss(self, network: Network, batch: Batch) -> Tensor:
        """Return the strategy's loss, with the pseudo-labelled rows strongly augmented.

        The network would otherwise memorise them, and the next walks would repeat their mistakes.
        """
        rows = batch.rows
        is_inferred = ~_is_labelled(batch.site)[batch.indices.numpy()]
        if not batch.site.graph and is_inferred.any():
            mask = torch.from_numpy(is_inferred).to(rows.device, non_blocking=True)
            mask = mask.view(-1, *[1] * (rows.ndim - 1))
            rows = batch.view(strong=True).where(mask, rows)
        return self.strategy_loss(network(rows), batch.targets)

    @override
    def predict(self, site: Site, probabilities: Callable[[], NDArray[Any]]) -> NDArray[Any] | None:
        """On the user's graph, predict by the walks alone."""
        if not site.graph:
            return None
        scores = self._walk_on_users_graph(site)
        # A labelled node is predicted from its neighbours, and not given its own label back.
        neighbours_scores = normalise_rows(site.graph.inner @ scores)
        is_labelled = site.labels.numpy() != NO_LABEL
        return np.where(is_labelled[:, None], neighbours_scores, scores)

    def _refreshes_due(self, site: Site) -> int:
        """Return how many refreshes have been due by this round, which is 0 in the warm-up."""
        warm_up = self.settings.warm_up * self.config.rounds
        if site.round <= warm_up:
            return 0
        progress = (site.round - warm_up) / (self.config.rounds - warm_up)
        return math.ceil(self.settings.refreshes * progress)

    def _walk_on_users_graph(self, site: Site) -> NDArray[Any]:
        """Return n × C probabilities, with zeros for a node from which no label can be reached."""
        relayed = site.state.get(RELAYED["labels"])
        if relayed is not None:
            return normalise_rows(relayed.numpy())

        def walk() -> NDArray[Any]:
            assert site.graph
            scores = propagate(site.graph.inner, _one_hot_labels(site), self.settings.solver)
            return normalise_rows(scores).astype(np.float32)

        return site.cached("walks", walk, version=site.labels.numpy().tobytes())

    def _pseudo_labels(self, site: Site, model: ModelOutputs) -> NDArray[Any]:
        """Return n × C weighted pseudo-labels, from walks between nearest neighbours."""
        predicted = model.probabilities().astype(np.float64) + _MIN_PROBABILITY
        predicted_mix = predicted.mean(0)
        class_mix = estimate_class_mix(_one_hot_labels(site).sum(0), predicted_mix)
        # The shared model does not know which classes this site holds, and the site's labels do.
        probabilities = normalise_rows(predicted * class_mix / predicted_mix)

        weights = self._neighbour_graph(site, model)
        scores = self._walk_to_labels_or_model(site, weights, probabilities)
        labels = pseudo_labels(normalise_rows(scores * site.evidence))
        return match_class_mix(labels, class_mix)

    def _walk_to_labels_or_model(
        self, site: Site, weights: sparse.csr_array, probabilities: NDArray[Any]
    ) -> NDArray[Any]:
        """Return n × C scores of walks that may also end at the model's prediction for a row.

        Each row is linked to that prediction, as in Zhu, Ghahramani and Lafferty (2003). The link's
        weight gives it the probability ``model_share`` at each step. `propagate` calls that weight
        the *leak*, and the prediction times that weight the *inflow*.
        """
        model_share = self.settings.model_share
        leak = weights.sum(1) * model_share / (1 - model_share)
        inflow = leak[:, None] * probabilities
        scores = propagate(weights, _one_hot_labels(site), self.settings.solver, leak, inflow)
        return np.where(scores.any(1, keepdims=True), scores, probabilities)

    def _neighbour_graph(self, site: Site, model: ModelOutputs) -> sparse.csr_array:
        """Join each row to its nearest neighbours, among the inputs or the network's embeddings."""
        space = self.settings.space
        if space == "encoder" or (space is None and self.is_convolutional(self.config)):
            return neighbour_graph(model.embeddings().numpy(), self.settings.neighbours)
        return nearest_graph(site, self.settings.neighbours)

    @override
    def step(self, site: Site, step: Step, model: ModelOutputs | None) -> tuple[NDArray[Any], bool]:
        """Solve for the site's nodes, with the latest scores at other sites held fixed."""
        assert site.graph
        previous = site.state.get(RELAYED["labels"])
        inflow = step.inflow(site)
        labels = _one_hot_labels(site)
        scores = propagate(
            site.graph.inner, labels, self.settings.solver, site.graph.leak(), inflow
        )
        scores = scores.astype(np.float32)
        site.store({RELAYED["labels"]: torch.from_numpy(scores)})

        if inflow is None or previous is None:
            return scores, False
        if step.number + 1 >= self.settings.exchanges:
            return scores, True
        largest_change = float(np.abs(scores - previous.numpy()).max())
        return scores, largest_change < _TOLERANCE

    @classmethod
    @override
    def defaults(cls, config: Config, info: DatasetInfo) -> dict[str, Any]:
        """Prefer FedAvg on a graph, and for a convolutional network, which it trains faster."""
        if info.graph:  # the walks predict, and the network only serves the nodes that none reaches
            return {"strategy.name": "fedavg", "rounds": 1, "patience": 0}
        defaults: dict[str, Any] = {"trainer.neighbours": 5, "trainer.refreshes": 10}
        if info.images and cls.is_convolutional(config):
            defaults["strategy.name"] = "fedavg"
        return defaults

    @classmethod
    @override
    def check(cls, config: Config, info: DatasetInfo) -> None:
        if not info.graph:
            check_size(info.rows)
        site, rows = largest_site(info.rows)
        if cast(LabelPropSettings, config.trainer).solver == "direct" and rows > MAX_DIRECT_ROWS:
            raise InputError(
                f"trainer.solver=direct takes at most {MAX_DIRECT_ROWS:,} rows at a site, and "
                f"{site} has {rows:,}. Use iterative."
            )


def _one_hot_labels(site: Site) -> NDArray[np.float32]:
    """Return Y, n × C, with zeros for a row that does not have exactly one label.

    So walks do not stop at a row with a candidate set. The set only limits the classes that its own
    row may get.
    """
    classes = np.arange(site.evidence.shape[1])
    return np.asarray(site.labels.numpy()[:, None] == classes, np.float32)


def _is_labelled(site: Site) -> NDArray[np.bool_]:
    """Mark the rows that came with a label or a candidate set."""
    return site.cached("is labelled", lambda: is_informative(site.evidence))
