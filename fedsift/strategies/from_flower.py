"""Reuse Flower's own strategies, which expect a message from each node, on the sites' updates."""

import logging
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar

from flwr.app import Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg as FlowerFedAvg
from typing_extensions import override

from fedsift.core.federation import Summed
from fedsift.core.strategy import from_record, to_record
from fedsift.core.tensors import Tensors
from fedsift.runtime.internals.flower import optimizer_state, restore_optimizer
from fedsift.strategies.fedavg import FedAvg, FedAvgState


def aggregate_with_flower(strategy: FlowerFedAvg, round: int, states: Iterable[Tensors]) -> Tensors:
    """Return what a Flower strategy's ``aggregate_train`` makes of these sets of tensors.

    Each set arrives as one node's reply, with a weight of 1 and its index as the metric ``place``.
    """
    replies = [_as_reply(state, index) for index, state in enumerate(states)]
    logger = logging.getLogger("flwr")  # its lines count nodes, and would mislead about sites
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        arrays, _ = strategy.aggregate_train(round, replies)
    finally:
        logger.disabled = was_disabled
    assert arrays is not None
    return from_record(arrays)


def _as_reply(state: Tensors, index: int) -> Message:
    metrics = MetricRecord({"num-examples": 1, "place": index})
    content = RecordDict({"arrays": to_record(state), "metrics": metrics})
    return Message(content, reply_to=Message(RecordDict(), index, "train"))


@dataclass(frozen=True, kw_only=True)
class OptimizerState(FedAvgState):
    """FedAvg's state, and that of the server's optimiser under Flower's names."""

    optimizer: dict[str, Any] = field(default_factory=dict)


S = TypeVar("S", bound=OptimizerState)


class ServerOptimizer(FedAvg[S]):
    """FedAvg in which one of Flower's optimisers steps towards the sites' mean.

    The optimiser is given the mean as if from a single node, so the sites' updates can be masked.
    """

    state_type: ClassVar[type[Any]] = OptimizerState

    @abstractmethod
    def optimizer(self) -> FlowerFedAvg:
        """Return a new Flower strategy. Its state is restored before each step."""

    @override
    def aggregate(self, state: S, number: int, update: Summed[Any]) -> S:
        mean = super().aggregate(state, number, update).weights

        # BatchNorm's statistics keep the plain mean: a step could make a variance negative.
        names = self.layout.parameters_in(mean)
        current_parameters = {name: state.weights[name] for name in names}
        mean_parameters = {name: mean[name] for name in names}

        optimizer = self.optimizer()
        restore_optimizer(optimizer, number, to_record(current_parameters), state.optimizer)
        stepped = aggregate_with_flower(optimizer, number, [mean_parameters])
        stepped = {name: tensor.to(mean[name].dtype) for name, tensor in stepped.items()}
        return replace(state, weights=mean | stepped, optimizer=optimizer_state(optimizer))
