"""FedAvg (McMahan et al., AISTATS 2017, Algorithm 1), and the base class of most strategies.

In a round, each chosen site k trains the shared weights w to w_k on its n_k rows. Then

    w ← w + Σ_k n_k (w_k − w) / Σ_k n_k

A variant overrides one of the round's steps: `FedAvg.participants` chooses the sites,
`FedAvg.request` says what they are sent, `FedAvg.collect` has them train, and `FedAvg.aggregate` is
the server's step.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, TypeVar

from typing_extensions import override

from fedsift.client.cohorts import form_cohorts, train_cohort
from fedsift.client.context import TaskContext
from fedsift.client.shared_model import ModelRequest, SharedModel
from fedsift.client.trainers.exchanges import init_trainers, propagate
from fedsift.client.training import infer_labels, local_update
from fedsift.config.schema import Config
from fedsift.core.federation import Summed
from fedsift.core.strategy import Metrics, State, Strategy, TrainingOutcome
from fedsift.core.task import Task, task
from fedsift.core.tensors import Tensors, on_cpu
from fedsift.core.trainer import Loss, TrainerInputs
from fedsift.methods.averaging import apply_mean_change
from fedsift.methods.losses import cross_entropy
from fedsift.models.networks.network import Network
from fedsift.models.networks.roles import Layout, Role
from fedsift.models.spec import ModelSpec
from fedsift.strategies.participants import able_sites, sample_sites, training_metrics
from fedsift.strategies.stopping import EarlyStopping, ScoredUpdate, stopping_scores

# At a site.


@task
def train(context: TaskContext, request: ModelRequest) -> ScoredUpdate:
    """Bring the site's soft labels up to date, and train the shared network on them."""
    infer_labels(context, request.model)
    return update_on_device(context, request)


@train.for_cohorts
def _train_together(contexts: list[TaskContext], request: ModelRequest) -> list[ScoredUpdate]:
    """Do `train` for a cohort of small sites at once."""
    results = train_cohort(contexts, request.model.weights, cross_entropy)
    return [ScoredUpdate(**fields) for fields in results]


def scored_update(
    context: TaskContext, request: ModelRequest, loss: Loss | None = None
) -> ScoredUpdate:
    """Do a site's part of a FedAvg round, for another task. Plug-ins know it as ``local_update``.

    Args:
        context: The task's context.
        request: Has the weights to start from.
        loss: Takes the network and a `Batch`. The default is the site's trainer's loss.

    Returns:
        The site's update, with its change on the CPU.
    """
    infer_labels(context, request.model)
    update = update_on_device(context, request, loss)
    return replace(update, change=on_cpu(update.change))


def update_on_device(
    context: TaskContext, request: ModelRequest, loss: Loss | None = None
) -> ScoredUpdate:
    """Score the shared network on any stopping rows, and train it on the labels as they are.

    The change stays on the device, where a node can sum it over its sites.
    """
    scores = stopping_scores(context, request.model.weights)
    update = local_update(context, request, loss)
    return ScoredUpdate(**vars(update), **scores)


# At the server.


@dataclass(frozen=True, kw_only=True)
class FedAvgState(State):
    """What FedAvg keeps between rounds, beside the weights.

    Attributes:
        trainer: What the sites' trainers are sent with each request.
        stopping: The best weights so far, if the sites set labels aside for early stopping.
        labels_changed: Whether labels have changed since trainers last spread them across sites.
    """

    trainer: TrainerInputs
    stopping: EarlyStopping = field(default_factory=EarlyStopping)
    labels_changed: bool = True


S = TypeVar("S", bound=FedAvgState)


class FedAvg(Strategy[S]):
    """Average the sites' networks, weighted by their rows."""

    config: Config
    spec: ModelSpec
    tasks: ClassVar[tuple[Task[Any, Any], ...]] = (train,)  # `collect` calls the first
    state_type: ClassVar[type[Any]] = FedAvgState
    model_type: ClassVar[type[SharedModel]] = SharedModel
    model_defaults: ClassVar[dict[str, dict[str, Any]]] = {
        "mlp": {"trainer.learning-rate": 0.3, "trainer.batch-size": 256},
        "cnn": {"trainer.epochs": 2},
    }

    @override
    def init(self, weights: Tensors) -> S:
        trainer_inputs = init_trainers(self.federation, self.config)
        state: S = self.state_type(weights=weights, trainer=trainer_inputs)
        return state

    @override
    def round(self, state: S, number: int) -> tuple[S, Metrics]:
        if state.labels_changed:
            propagate(self.federation)
            state = replace(state, labels_changed=False)

        sites = self.participants(state, number)
        update = self.collect(state, number, sites)
        metrics = training_metrics(update)
        if not update or not update.total.rows:
            return state, metrics

        total = update.total
        state = replace(state, trainer=state.trainer.after(total.statistics))
        if number > 1 and total.stopping_rows:  # round 1 scores the untrained network
            state = self._track_stopping(state, total)
            metrics["stopping_accuracy"] = total.stopping_right / total.stopping_rows
        return self.aggregate(state, number, update), metrics

    def participants(self, state: S, number: int) -> list[str]:
        """Return the names of the sites that train in round ``number``."""
        return sample_sites(self.config, self.able, number)

    def request(self, state: S) -> ModelRequest:
        """Return what the sites are sent."""
        trainer_inputs = replace(state.trainer, rows=self._rows)
        return ModelRequest(model=self.model_type(state.weights), trainer=trainer_inputs)

    def collect(self, state: S, number: int, sites: list[str]) -> Summed[Any] | None:
        """Have the sites train. Return the sum of their updates, or None short of the quorum."""
        training_task = self.tasks[0]
        cohorts = []
        if training_task.run_cohort and not state.trainer.totals:  # cohorts send no statistics
            stats = {name: self.federation.sites[name] for name in sites}
            cohorts = form_cohorts(self.config, self.spec.architecture, state.weights, stats)
        return self.federation.sum(training_task, self.request(state), sites, cohorts)

    def aggregate(self, state: S, number: int, update: Summed[Any]) -> S:
        """Return the next state, given the sum of the sites' updates."""
        mean = apply_mean_change(state.weights, update.total.change, update.total.rows)
        return replace(state, weights=mean)

    @override
    def finish(self, state: S) -> TrainingOutcome:
        """End with the latest weights, unless early stopping has better ones."""
        weights = state.stopping.weights if state.stopping.outdone else state.weights
        return super().finish(replace(state, weights=weights))

    def _track_stopping(self, state: S, total: ScoredUpdate) -> S:
        """Take in the scores of the state's weights, and end the run if patience has run out."""
        # With only some sites in each round, the rounds' scores could not be compared.
        patience = self.config.patience if self.config.sites.fraction == 1 else 0
        stopping = state.stopping.after(state.weights, total, patience)
        return replace(state, stopping=stopping, done=0 < patience <= stopping.waited)

    @cached_property
    def layout(self) -> Layout:
        """The roles of the network's tensors."""
        return Network(self.spec.architecture).layout

    @cached_property
    def trained_names(self) -> list[str]:
        """The names of the trained tensors. The other weights are statistics."""
        return self.layout.named(Role.TRAINED)

    @cached_property
    def able(self) -> list[str]:
        """The sorted names of the sites that have something to learn from."""
        return able_sites(self.federation)

    @cached_property
    def _rows(self) -> int:
        """The number of training rows at all sites together."""
        return sum(site.rows for site in self.federation.sites.values())
