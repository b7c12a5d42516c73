"""No federation: each site trains and audits alone. The line that the others have to beat."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedsift.client.context import TaskContext
from fedsift.client.training import ModelRequest, SharedModel, Trained, infer_labels
from fedsift.config.schema import Config
from fedsift.core.errors import InputError
from fedsift.core.stats import DatasetInfo
from fedsift.core.strategy import Metrics, State, Strategy, TrainingOutcome
from fedsift.core.task import task
from fedsift.core.tensors import Tensors, add_prefix, strip_prefix
from fedsift.strategies.participants import able_sites, sample, training_metrics
from fedsift.strategies.stopping import stopping_scores


@dataclass(frozen=True)
class OwnModel(SharedModel):
    """The site's own network. ``weights`` are only those to start from, if any."""

    def weights_at(self, context: TaskContext) -> Tensors:
        own = strip_prefix("network", context.site.state)
        return own or self.weights or context.initial_weights

    def scores(self, context: TaskContext) -> Tensor:
        """A network that never trained gives every class the same score."""
        return super().scores(context) * bool(strip_prefix("network", context.site.state))


@task
def train(context: TaskContext, request: ModelRequest) -> Trained:
    site = context.site
    infer_labels(context, request.model)
    start = strip_prefix("latest", site.state) or request.model.weights_at(context)
    trained, rows, loss = context.train(start)
    keep = bool(rows)
    if rows and (scores := stopping_scores(context, trained)):  # it trains on, but keeps its best
        site.store(add_prefix("latest", {name: t.clone() for name, t in trained.items()}))
        if keep := bool(scores["stopping_right"] >= site.state.get("best", 0)):
            site.store({"best": torch.tensor(scores["stopping_right"])})
    if keep:
        site.store(add_prefix("network", trained))
    return Trained(rows=rows, loss=loss)


class Solo(Strategy[State]):
    """No exchange: every site trains a model of its own."""

    tasks, model_type = (train,), OwnModel

    @classmethod
    def check(cls, config: Config, info: DatasetInfo) -> None:
        if config.sites.crossing == "honour":
            raise InputError("sites.crossing=honour needs exchanges, and solo makes none.")

    def init(self, weights: Tensors) -> State:
        return State(weights=weights)

    def round(self, state: State, number: int) -> tuple[State, Metrics]:
        # Random weights follow from the seed, but sites may have no way to fetch pretrained ones.
        start = state.weights if self.config.model.pretrained else {}
        sites = sample(self.config, able_sites(self.federation), number)
        update = self.federation.sum(train, ModelRequest(model=OwnModel(start)), sites)
        return state, training_metrics(update)

    def model(self, state: State) -> None:
        return None

    def finish(self, state: State) -> TrainingOutcome:
        return TrainingOutcome(None, OwnModel({}))
