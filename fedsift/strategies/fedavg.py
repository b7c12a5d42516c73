"""FedAvg (McMahan et al., AISTATS 2017, Algorithm 1): w ← w + Σ_k n_k (w_k − w) / Σ_k n_k.

Its variants replace `collect`, which has the sites train, or `aggregate`, the server's step.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, TypeVar

from torch import Tensor

from fedsift.client.cohorts import form_cohorts, train_cohort
from fedsift.client.context import TaskContext
from fedsift.client.trainers.exchanges import init_trainers, propagate
from fedsift.client.training import ModelRequest, SharedModel, infer_labels, local_update
from fedsift.config.schema import Config
from fedsift.core.federation import Summed
from fedsift.core.strategy import Metrics, State, Strategy, TrainingOutcome
from fedsift.core.task import Task, task
from fedsift.core.tensors import Tensors, on_cpu
from fedsift.core.trainer import Loss, TrainerInputs
from fedsift.methods.averaging import apply_mean_change
from fedsift.methods.losses import row_losses
from fedsift.models.networks.network import Network
from fedsift.models.networks.roles import Layout
from fedsift.models.spec import ModelSpec
from fedsift.strategies.participants import able_sites, sample, training_metrics
from fedsift.strategies.stopping import EarlyStopping, ScoredUpdate, stopping_scores


@dataclass(frozen=True, kw_only=True)
class FedAvgState(State):
    trainer: TrainerInputs
    stopping: EarlyStopping = field(default_factory=EarlyStopping)
    labels_changed: bool = True  # since trainers last spread them across sites


S = TypeVar("S", bound=FedAvgState)


def scored_update(
    context: TaskContext, request: ModelRequest, loss: Loss | None = None
) -> ScoredUpdate:
    """Score the shared network on any stopping rows, and train it. The change is on the CPU."""
    infer_labels(context, request.model)
    update = update_on_device(context, request, loss)
    return replace(update, change=on_cpu(update.change))


def update_on_device(
    context: TaskContext, request: ModelRequest, loss: Loss | None = None
) -> ScoredUpdate:
    """Do the same with the labels as they are, and leave the change where it was computed."""
    scores = stopping_scores(context, request.model.weights)
    return ScoredUpdate(**vars(local_update(context, request, loss)), **scores)


@task
def train(context: TaskContext, request: ModelRequest) -> ScoredUpdate:
    infer_labels(context, request.model)
    return update_on_device(context, request)


@train.for_cohorts
def _train_together(contexts: list[TaskContext], request: ModelRequest) -> list[ScoredUpdate]:
    def losses(logits: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
        return (row_losses(logits, targets) * shares).sum(1)

    return [ScoredUpdate(**own) for own in train_cohort(contexts, request.model.weights, losses)]


class FedAvg(Strategy[S]):
    """Average the sites' networks, weighted by their rows."""

    config: Config
    spec: ModelSpec
    tasks: ClassVar[tuple[Task[Any, Any], ...]] = (train,)  # the first is that of each round
    state_type: ClassVar[type[Any]] = FedAvgState
    model_type: ClassVar[type[SharedModel]] = SharedModel
    model_defaults: ClassVar[dict[str, dict[str, Any]]] = {
        "mlp": {"trainer.learning-rate": 0.3, "trainer.batch-size": 256},
        "cnn": {"trainer.epochs": 2},
    }

    def init(self, weights: Tensors) -> S:
        trainer = init_trainers(self.federation, self.config)
        state: S = self.state_type(weights=weights, trainer=trainer)
        return state

    def round(self, state: S, number: int) -> tuple[S, Metrics]:
        if state.labels_changed:
            propagate(self.federation)
            state = replace(state, labels_changed=False)
        update = self.collect(state, number, self.participants(state, number))
        metrics = training_metrics(update)
        if not (update and update.total.rows):
            return state, metrics
        total = update.total
        state = replace(state, trainer=state.trainer.after(total.statistics))
        if number > 1 and total.stopping_rows:  # round 1 scores the untrained network
            # With only some sites in each round, their scores could not be compared.
            patience = self.config.patience if self.config.sites.fraction == 1 else 0
            stopping = state.stopping.after(state.weights, total, patience)
            state = replace(state, stopping=stopping, done=0 < patience <= stopping.waited)
            metrics["stopping_accuracy"] = total.stopping_right / total.stopping_rows
        return self.aggregate(state, number, update), metrics

    def participants(self, state: S, number: int) -> list[str]:
        return sample(self.config, self.able, number)

    def request(self, state: S) -> ModelRequest:
        trainer = replace(state.trainer, rows=self._rows)
        return ModelRequest(model=self.model_type(state.weights), trainer=trainer)

    def collect(self, state: S, number: int, sites: list[str]) -> Summed[Any] | None:
        """Return the sum of the sites' `ScoredUpdate`s."""
        own, cohorts = self.tasks[0], []
        if own.run_cohort and not state.trainer.totals:
            stats = {name: self.federation.sites[name] for name in sites}
            cohorts = form_cohorts(self.config, self.spec.architecture, state.weights, stats)
        return self.federation.sum(own, self.request(state), sites, cohorts)

    def aggregate(self, state: S, number: int, update: Summed[Any]) -> S:
        mean = apply_mean_change(state.weights, update.total.change, update.total.rows)
        return replace(state, weights=mean)

    def finish(self, state: S) -> TrainingOutcome:
        weights = state.stopping.weights if state.stopping.outdone else state.weights
        return super().finish(replace(state, weights=weights))

    @cached_property
    def layout(self) -> Layout:
        """The roles of the network's tensors."""
        return Network(self.spec.architecture).layout

    @cached_property
    def able(self) -> list[str]:
        return able_sites(self.federation)

    @cached_property
    def _rows(self) -> int:
        return sum(site.rows for site in self.federation.sites.values())
