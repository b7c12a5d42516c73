"""The bases of strategies that compare the sites' networks, and so cannot work from their sum.

An `Aggregator` is only a rule for combining the networks, and `WithAggregator` runs it. A strategy
that also needs tasks or rounds of its own extends `PerSite`.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import Any, ClassVar

from typing_extensions import override

from fedsift.client.shared_model import ModelRequest
from fedsift.client.training import Update
from fedsift.config.registry import STRATEGIES
from fedsift.core.federation import Summed, add_up
from fedsift.core.tensors import Tensors
from fedsift.methods.averaging import apply_mean_change
from fedsift.strategies.fedavg import FedAvg, FedAvgState, S


class Aggregator:
    """A rule that combines the sites' changes to the network. A subclass supplies `combined`.

    Attributes:
        config: The run's `Config`.
        memory: The names of the attributes that checkpoints keep. A name may be a dotted path.
        trained: The names of the trained tensors. The other changes are those of statistics.
    """

    memory: ClassVar[tuple[str, ...]] = ()
    trained: Collection[str]

    def __init__(self, config: Any) -> None:
        self.config = config

    def combined(self, round: int, changes: dict[str, Tensors], rows: dict[str, int]) -> Tensors:
        """Return the change to the shared network.

        Args:
            round: The round, from 1.
            changes: Each site's change w_k − w, in the order of the sites' names.
            rows: The number of rows that each of those sites trained on.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Gathered(Summed[Any]):
    """The sum of the sites' updates, and in ``updates`` each site's own."""

    updates: Mapping[str, Update] = field(default_factory=dict)


class PerSite(FedAvg[S]):
    """FedAvg whose `aggregate` is given a `Gathered`, with each site's update."""

    per_site = True

    @override
    def collect(self, state: S, number: int, sites: list[str]) -> Summed[Any] | None:
        return self.gather(self.request(state), sites)

    def gather(self, request: ModelRequest, sites: list[str]) -> Gathered | None:
        """Have the sites train on a request. Return their updates, or None short of the quorum."""
        training_task = self.tasks[0]
        updates = self.federation.gather(training_task, request, sites)
        summed = add_up(training_task, updates)
        if summed is None:
            return None
        return Gathered(summed.total, summed.sites, updates=updates)


@dataclass(frozen=True, kw_only=True)
class AggregatorState(FedAvgState):
    """FedAvg's state, and the values of the attributes that `Aggregator.memory` names."""

    memory: dict[str, Any] = field(default_factory=dict)


class WithAggregator(PerSite[AggregatorState]):
    """The strategy that runs the `Aggregator` which ``strategy.name`` names."""

    state_type = AggregatorState

    @override
    def aggregate(self, state: AggregatorState, number: int, update: Any) -> AggregatorState:
        changes, rows = site_changes(update.updates)
        change = self._aggregator.combined(number, changes, rows)
        weights = apply_mean_change(state.weights, change, 1)
        return replace(state, weights=weights, memory=self._read_memory())

    @override
    def resume(self, state: AggregatorState) -> None:
        for path, value in state.memory.items():
            parent_path, _, name = path.rpartition(".")
            owner = attrgetter(parent_path)(self._aggregator) if parent_path else self._aggregator
            setattr(owner, name, value)

    def _read_memory(self) -> dict[str, Any]:
        """Return the attributes that the aggregator's class, or any base of it, wants kept."""
        memory = {}
        for base in type(self._aggregator).__mro__:
            for path in vars(base).get("memory", ()):
                memory[path] = attrgetter(path)(self._aggregator)
        return memory

    @cached_property
    def _aggregator(self) -> Aggregator:
        aggregator: Aggregator = STRATEGIES[self.config.strategy.name](self.config)
        aggregator.trained = self.trained_names
        return aggregator


def site_changes(updates: Mapping[str, Any]) -> tuple[dict[str, Tensors], dict[str, int]]:
    """Return the change w_k − w and the rows n_k of each site that trained on any row.

    Args:
        updates: Each site's result, with its ``rows`` and its ``change`` times those rows.
    """
    changes = {}
    rows = {}
    for site, update in updates.items():
        if update.rows:
            changes[site] = {name: tensor / update.rows for name, tensor in update.change.items()}
            rows[site] = update.rows
    return changes, rows


def weighted_mean(changes: Mapping[str, Tensors], weights: Mapping[str, float]) -> Tensors:
    """Return the weighted mean of the sites' changes. A site without a weight is left out."""
    total_weight = sum(weights.values())
    mean: Tensors = {}
    for site, weight in weights.items():
        for name, change in changes[site].items():
            mean[name] = mean.get(name, 0) + change * (weight / total_weight)
    return mean
