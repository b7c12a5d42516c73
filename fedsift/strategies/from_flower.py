"""Drive Flower's own strategies, which expect a message from each node, with sites' updates."""

import logging
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar

from flwr.app import Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg as FlowerFedAvg

from fedsift.core.federation import Summed
from fedsift.core.strategy import from_record, to_record
from fedsift.core.tensors import Tensors
from fedsift.runtime.internals.flower import optimizer_state, restore_optimizer
from fedsift.strategies.fedavg import FedAvg, FedAvgState


def aggregate(strategy: FlowerFedAvg, round: int, states: Iterable[Tensors]) -> Tensors:
    """Return what a strategy makes of these states. Each has its ``place`` among its metrics."""
    replies = []
    for place, state in enumerate(states):
        metrics = MetricRecord({"num-examples": 1, "place": place})
        content = RecordDict({"arrays": to_record(state), "metrics": metrics})
        replies.append(Message(content, reply_to=Message(RecordDict(), place, "train")))
    log = logging.getLogger("flwr")  # whose lines count nodes, and would mislead about sites
    before, log.disabled = log.disabled, True
    try:
        arrays, _ = strategy.aggregate_train(round, replies)
    finally:
        log.disabled = before
    assert arrays is not None
    return from_record(arrays)


@dataclass(frozen=True, kw_only=True)
class OptimizerState(FedAvgState):
    optimizer: dict[str, Any] = field(default_factory=dict)  # under Flower's names


S = TypeVar("S", bound=OptimizerState)


class ServerOptimizer(FedAvg[S]):
    """Flower steps towards the sites' mean, which is all that the server needs to see."""

    state_type: ClassVar[type[Any]] = OptimizerState

    @abstractmethod
    def optimizer(self) -> FlowerFedAvg: ...

    def aggregate(self, state: S, number: int, update: Summed[Any]) -> S:
        # BatchNorm's statistics keep the plain mean: a step could make a variance negative.
        mean = super().aggregate(state, number, update).weights
        names = self.layout.parameters_in(mean)
        flower = self.optimizer()
        restore_optimizer(
            flower, number, to_record({n: state.weights[n] for n in names}), state.optimizer
        )
        stepped = aggregate(flower, number, [{name: mean[name] for name in names}])
        stepped = {name: tensor.to(mean[name].dtype) for name, tensor in stepped.items()}
        return replace(state, weights=mean | stepped, optimizer=optimizer_state(flower))
