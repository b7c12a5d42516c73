"""Label propagation, for missing labels. The maths is in `methods.label_propagation`."""

import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch

from fedsift.client.trainers.on_graph import check_size, nearest_graph
from fedsift.client.trainers.relay import GraphTrainer, Step
from fedsift.config.schema import Config
from fedsift.config.trainers import LabelPropSettings
from fedsift.core.arrays import FloatArray
from fedsift.core.errors import InputError
from fedsift.core.evidence import NO_LABEL, from_labels, memberships
from fedsift.core.site import Site
from fedsift.core.stats import DatasetInfo
from fedsift.core.trainer import ModelOutputs
from fedsift.methods.label_propagation import (
    balance_classes,
    normalise_rows,
    propagate,
    weight_by_certainty,
)
from fedsift.methods.neighbours import neighbour_graph
from fedsift.models.networks.backbones import backbone_of

MAX_DIRECT_ROWS = 10_000  # the factors of a well-connected graph are nearly dense
_SETTLED = 1e-4


class LabelProp(GraphTrainer):
    """For missing labels: a row takes those that a random walk from it reaches."""

    settings: LabelPropSettings
    stages = ("labels",)

    @classmethod
    def defaults(cls, config: Config, info: DatasetInfo) -> dict[str, Any]:
        if info.graph:
            return {"patience": 0}  # its predictions hardly depend on the network
        if config.strategy.name in ("fedavg", "solo"):  # the warm-up has few rows, so few steps
            changed = {"epochs": 5, "neighbours": 5, "model-share": 0.1, "refreshes": 10}
            return {f"trainer.{key}": value for key, value in changed.items()}
        return {}

    @classmethod
    def check(cls, config: Config, info: DatasetInfo) -> None:
        if not info.graph:
            check_size(info.rows)
        site, rows = max(info.rows.items(), key=lambda item: item[1])
        if cast(LabelPropSettings, config.trainer).solver == "direct" and rows > MAX_DIRECT_ROWS:
            raise InputError(
                f"trainer.solver=direct takes at most {MAX_DIRECT_ROWS:,} rows at a site, and "
                f"{site} has {rows:,}. Use iterative."
            )

    def soft_labels(self, site: Site, model: ModelOutputs) -> FloatArray | None:
        stage = self._stage(site)
        if site.graph:
            shares = self._on_given_graph(site)
            if stage and not (reached := shares.any(1, keepdims=True)).all():
                shares = np.where(reached, shares, model.probabilities())
        elif stage > site.state.get("stage", 0):
            site.store({"stage": torch.tensor(stage)})
            shares = self._on_nearest(site, model)
        else:
            return None
        soft = weight_by_certainty(normalise_rows(shares * site.evidence))
        # Class covariances ignore how common a class is, but a linear head would learn it.
        return soft if site.graph or self.head == "covariance" else balance_classes(soft)

    def predict(self, site: Site, probabilities: Callable[[], FloatArray]) -> FloatArray | None:
        if not site.graph:
            return None
        shares = self._on_given_graph(site)
        # A labelled node is judged by its neighbours, as every other node already is.
        around = normalise_rows(site.graph.inner @ shares)
        return np.where((site.labels.numpy() != NO_LABEL)[:, None], around, shares)

    def step(self, site: Site, step: Step, model: ModelOutputs | None) -> tuple[FloatArray, bool]:
        """Solve for the site's own nodes, with its neighbours' latest scores held fixed."""
        assert site.graph
        before, inflow = site.state.get("relayed.labels"), step.inflow(site.graph)
        scores = propagate(
            site.graph.inner, _clamped(site), self.settings.solver, site.graph.leak(), inflow
        ).astype(np.float32)
        site.store({"relayed.labels": torch.from_numpy(scores)})
        if inflow is None or before is None:
            return scores, False
        last = step.number + 1 >= self.settings.exchanges
        return scores, last or float(np.abs(scores - before.numpy()).max()) < _SETTLED

    def _stage(self, site: Site) -> int:
        """Return 0 in the warm-up, and then how many refreshes have been due.

        A site's few labels may miss whole classes, so walks wait for a model that knows them.
        """
        warm_up = self.settings.warm_up * self.config.rounds
        if site.round <= warm_up:
            return 0
        progress = (site.round - warm_up) / (self.config.rounds - warm_up)
        return math.ceil(self.settings.refreshes * progress)

    def _on_given_graph(self, site: Site) -> FloatArray:
        def walk() -> FloatArray:
            assert site.graph
            scores = propagate(site.graph.inner, _clamped(site), self.settings.solver)
            return normalise_rows(scores).astype(np.float32)

        if (relayed := site.state.get("relayed.labels")) is not None:
            return normalise_rows(relayed.numpy())
        return site.cached("walks", walk, version=site.labels.numpy().tobytes())

    def _on_nearest(self, site: Site, model: ModelOutputs) -> FloatArray:
        """Link each row to the model's opinion of it (Zhu, Ghahramani and Lafferty, 2003)."""
        settings = self.settings
        learned = backbone_of(self.config.model.name).needs_images
        if settings.space == "encoder" or (settings.space is None and learned):
            embeddings = model.embeddings().numpy()
            weights = neighbour_graph(embeddings, settings.neighbours)
        else:
            weights = nearest_graph(site, settings.neighbours)
        believed = model.probabilities()
        leak = weights.sum(1) * settings.model_share / (1 - settings.model_share)
        scores = propagate(weights, _clamped(site), settings.solver, leak, leak[:, None] * believed)
        return np.where(scores.any(1, keepdims=True), scores, believed)


def _clamped(site: Site) -> FloatArray:
    """Return the single labels, one-hot. A candidate set only limits its row's result."""
    return memberships(from_labels(site.labels.numpy(), site.evidence.shape[1]))
