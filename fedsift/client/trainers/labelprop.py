"""Label propagation, for missing labels. The maths is in `methods.propagation`."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch

from fedsift.client.trainers.cova import CovarianceTrainer
from fedsift.client.trainers.nearest import check_size, nearest_graph
from fedsift.config.schema import Config
from fedsift.config.trainers import LabelPropSettings
from fedsift.data.evidence import NO_LABEL, from_labels, memberships
from fedsift.data.traits import Traits
from fedsift.errors import InputError
from fedsift.methods.neighbours import Array, neighbour_graph
from fedsift.methods.propagation import as_shares, balanced, by_certainty, propagate
from fedsift.models.backbones import BACKBONES

if TYPE_CHECKING:
    from fedsift.client.site import Site
    from fedsift.strategies.base import Role

MAX_DIRECT_ROWS = 10_000  # the factors of a well-connected graph are nearly dense
_SETTLED = 1e-4


class LabelProp(CovarianceTrainer):
    """For missing labels: a row takes those that a random walk from it reaches."""

    infers_labels = True
    needs_labels = False
    relays = ("labels",)

    @classmethod
    def defaults(cls, config: Config, traits: Traits) -> dict[str, Any]:
        if traits.graph:
            return {"patience": 0}  # its predictions hardly depend on the network
        if config.strategy.name in ("fedavg", "solo"):  # the warm-up has few rows, so few steps
            changed = {"epochs": 5, "neighbours": 5, "model-share": 0.1, "refreshes": 10}
            return {f"trainer.{key}": value for key, value in changed.items()}
        return {}

    @classmethod
    def check(cls, config: Config, traits: Traits) -> None:
        if not traits.graph:
            check_size(traits.rows)
        site, rows = max(traits.rows.items(), key=lambda item: item[1])
        if cast(LabelPropSettings, config.trainer).solver == "direct" and rows > MAX_DIRECT_ROWS:
            raise InputError(
                f"trainer.solver=direct takes at most {MAX_DIRECT_ROWS:,} rows at a site, and "
                f"{site} has {rows:,}. Use iterative."
            )

    @cached_property
    def settings(self) -> LabelPropSettings:
        return cast(LabelPropSettings, self.config.trainer)

    def soft_labels(self, site: Site, role: Role) -> Array | None:
        stage = self._stage()
        if site.graph:
            shares = self._on_given_graph(site)
            if stage and not (reached := shares.any(1, keepdims=True)).all():
                shares = np.where(reached, shares, role.opinion(site))
        elif stage > site.state.get("stage", 0):
            site.remember({"stage": torch.tensor(stage)})
            shares = self._on_nearest(site, role)
        else:
            return None
        soft = by_certainty(as_shares(shares * site.evidence))
        # Class covariances ignore how common a class is, but a linear head would learn it.
        return soft if site.graph or self.head == "covariance" else balanced(soft)

    def predict(self, site: Site, opinion: Callable[[], Array]) -> Array | None:
        if not site.graph:
            return None
        shares = self._on_given_graph(site)
        # A labelled node is judged by its neighbours, as every other node already is.
        around = as_shares(site.graph.inner @ shares)
        return np.where((site.labels.numpy() != NO_LABEL)[:, None], around, shares)

    def relay(self, site: Site, role: Role, inflow: Array | None) -> tuple[Array, bool]:
        """Solve for the site's own nodes, with its neighbours' latest scores held fixed."""
        assert site.graph
        before = site.state.get("relayed.labels")
        scores = propagate(
            site.graph.inner, _clamped(site), self.settings.solver, site.graph.leak(), inflow
        ).astype(np.float32)
        site.remember({"relayed.labels": torch.from_numpy(scores)})
        if inflow is None or before is None:
            return scores, False
        last = self.request.options["step"] + 1 >= self.settings.exchanges
        return scores, last or float(np.abs(scores - before.numpy()).max()) < _SETTLED

    def _stage(self) -> int:
        """Return 0 in the warm-up, and then how many refreshes have been due.

        A site's few labels may miss whole classes, so walks wait for a model that knows them.
        """
        warm_up = self.settings.warm_up * self.config.rounds
        if self.request.round <= warm_up:
            return 0
        progress = (self.request.round - warm_up) / (self.config.rounds - warm_up)
        return math.ceil(self.settings.refreshes * progress)

    def _on_given_graph(self, site: Site) -> Array:
        def walk() -> Array:
            assert site.graph
            scores = propagate(site.graph.inner, _clamped(site), self.settings.solver)
            return as_shares(scores).astype(np.float32)

        if (relayed := site.state.get("relayed.labels")) is not None:
            return as_shares(relayed.numpy())
        return site.resident("walks", walk, version=site.labels.numpy().tobytes())

    def _on_nearest(self, site: Site, role: Role) -> Array:
        """Link each row to the model's opinion of it (Zhu, Ghahramani and Lafferty, 2003)."""
        settings = self.settings
        learned = BACKBONES[self.config.model.name].needs_images
        if settings.space == "encoder" or (settings.space is None and learned):
            embeddings = site.embeddings(role.weights_for(site)).numpy()
            weights = neighbour_graph(embeddings, settings.neighbours)
        else:
            weights = nearest_graph(site, settings.neighbours)
        opinion = role.opinion(site)
        leak = weights.sum(1) * settings.model_share / (1 - settings.model_share)
        scores = propagate(weights, _clamped(site), settings.solver, leak, leak[:, None] * opinion)
        return np.where(scores.any(1, keepdims=True), scores, opinion)


def _clamped(site: Site) -> Array:
    """Return the single labels, one-hot. A candidate set only limits its row's result."""
    return memberships(from_labels(site.labels.numpy(), site.evidence.shape[1]))
