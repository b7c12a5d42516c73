"""No federation: each site trains and audits alone. It is the baseline for all other strategies.

A site keeps its model in its state, under ``network``. With early stopping, that is its most
accurate model so far, ``best`` counts that model's right answers, and training goes on from
``latest``.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from typing_extensions import override

from fedsift.client.context import TaskContext
from fedsift.client.shared_model import ModelRequest, SharedModel
from fedsift.client.training import Trained, infer_labels
from fedsift.config.schema import Config
from fedsift.core.errors import InputError
from fedsift.core.stats import DatasetInfo
from fedsift.core.strategy import Metrics, State, Strategy, TrainingOutcome
from fedsift.core.task import task
from fedsift.core.tensors import Tensors, add_prefix, strip_prefix
from fedsift.strategies.participants import able_sites, sample_sites, training_metrics
from fedsift.strategies.stopping import stopping_scores


@dataclass(frozen=True)
class LocalModel(SharedModel):
    """The network in each site's state. ``weights`` are only those to start from, if any."""

    @override
    def weights_at(self, context: TaskContext) -> Tensors:
        stored = strip_prefix("network", context.site.state)
        return stored or self.weights or context.initial_weights

    @override
    def scores(self, context: TaskContext) -> Tensor:
        """Return the n × C scores. A network that never trained scores every class zero."""
        scores = super().scores(context)
        has_trained = bool(strip_prefix("network", context.site.state))
        return scores * has_trained


@task
def train(context: TaskContext, request: ModelRequest) -> Trained:
    """Train the site's own network for one more round, and store it."""
    infer_labels(context, request.model)
    start = strip_prefix("latest", context.site.state) or request.model.weights_at(context)
    weights, rows, loss = context.train(start)
    if rows:
        _store(context, weights)
    return Trained(rows=rows, loss=loss)


def _store(context: TaskContext, weights: Tensors) -> None:
    """Make these weights the site's model, unless earlier ones did better on its stopping rows."""
    site = context.site
    scores = stopping_scores(context, weights)
    if scores:
        copies = {name: tensor.clone() for name, tensor in weights.items()}
        site.store(add_prefix("latest", copies))
        if scores["stopping_right"] < site.state.get("best", 0):
            return
        site.store({"best": torch.tensor(scores["stopping_right"])})
    site.store(add_prefix("network", weights))


class Solo(Strategy[State]):
    """No exchange: every site trains a model of its own."""

    tasks = (train,)
    model_type = LocalModel

    @override
    def init(self, weights: Tensors) -> State:
        return State(weights=weights)

    @override
    def round(self, state: State, number: int) -> tuple[State, Metrics]:
        # Random weights follow from the seed, but sites may have no way to fetch pretrained ones.
        start = state.weights if self.config.model.pretrained else {}
        sites = sample_sites(self.config, able_sites(self.federation), number)
        update = self.federation.sum(train, ModelRequest(model=LocalModel(start)), sites)
        return state, training_metrics(update)

    @override
    def model(self, state: State) -> None:
        return None

    @override
    def finish(self, state: State) -> TrainingOutcome:
        return TrainingOutcome(model=None, shared=LocalModel({}))

    @classmethod
    @override
    def check(cls, config: Config, info: DatasetInfo) -> None:
        if config.sites.crossing == "honour":
            raise InputError("sites.crossing=honour needs exchanges, and solo makes none.")
