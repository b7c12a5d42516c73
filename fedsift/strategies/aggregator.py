"""Strategies that compare the sites' networks, and so cannot work from their sum."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import Any, ClassVar

from fedsift.client.training import ModelRequest, Update
from fedsift.config.registry import STRATEGIES
from fedsift.core.federation import Summed, add_up
from fedsift.core.tensors import Tensors
from fedsift.methods.averaging import apply_mean_change
from fedsift.models.networks.roles import Role
from fedsift.strategies.fedavg import FedAvg, FedAvgState, S

Changes = dict[str, Tensors]  # by site


class Aggregator:
    """A rule that combines the sites' changes to the network. A subclass supplies `combined`."""

    memory: ClassVar[tuple[str, ...]] = ()  # its attributes that last from round to round
    trained: Collection[str]  # the names of the trained tensors; the other changes are statistics

    def __init__(self, config: Any) -> None:
        self.config = config  # a `Config`

    def combined(self, round: int, changes: Changes, rows: dict[str, int]) -> Tensors:
        """Return the change to the shared network, from each site's change and rows."""
        raise NotImplementedError


@dataclass(frozen=True)
class Gathered(Summed[Any]):
    """The sum of the sites' updates, and each site's own."""

    updates: Mapping[str, Update] = field(default_factory=dict)


class PerSite(FedAvg[S]):
    """FedAvg whose `aggregate` is given a `Gathered`."""

    per_site = True

    def collect(self, state: S, number: int, sites: list[str]) -> Gathered | None:
        return self.gather(self.request(state), sites)

    def gather(self, request: ModelRequest, sites: list[str]) -> Gathered | None:
        updates = self.federation.gather(self.tasks[0], request, sites)
        summed = add_up(self.tasks[0], updates)
        return Gathered(summed.total, summed.sites, updates=updates) if summed else None


@dataclass(frozen=True, kw_only=True)
class AggregatorState(FedAvgState):
    memory: dict[str, Any] = field(default_factory=dict)


class WithAggregator(PerSite[AggregatorState]):
    """Runs the `Aggregator` that ``strategy.name`` names."""

    state_type = AggregatorState

    def resume(self, state: AggregatorState) -> None:
        for path, value in state.memory.items():
            parent, _, name = path.rpartition(".")
            setattr(attrgetter(parent)(self._rule) if parent else self._rule, name, value)

    def aggregate(self, state: AggregatorState, number: int, update: Any) -> AggregatorState:
        rule = self._rule
        change = rule.combined(number, *changes_in(update.updates))
        paths = [path for base in type(rule).__mro__ for path in vars(base).get("memory", ())]
        memory = {path: attrgetter(path)(rule) for path in paths}
        return replace(state, weights=apply_mean_change(state.weights, change, 1), memory=memory)

    @cached_property
    def _rule(self) -> Aggregator:
        rule: Aggregator = STRATEGIES[self.config.strategy.name](self.config)
        rule.trained = self.layout.named(Role.TRAINED)
        return rule


def changes_in(updates: Mapping[str, Update]) -> tuple[Changes, dict[str, int]]:
    """Return the change to the network and the rows of each site that trained."""
    rows = {site: update.rows for site, update in updates.items() if update.rows}
    return {s: {n: t / rows[s] for n, t in updates[s].change.items()} for s in rows}, rows


def weighted_mean(changes: Changes, weights: Mapping[str, float]) -> Tensors:
    total, mean = sum(weights.values()), Tensors()
    for site, weight in weights.items():
        for name, change in changes[site].items():
            mean[name] = mean.get(name, 0) + change * (weight / total)
    return mean
