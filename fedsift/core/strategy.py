"""A strategy is server code that calls site tasks: `init`, a `round` at a time, and `finish`."""

import logging
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, TypeVar

import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy as FlowerStrategy

from fedsift.core.federation import Federation
from fedsift.core.stats import DatasetInfo
from fedsift.core.task import Task
from fedsift.core.tensors import Tensors, add_prefix

Metrics = dict[str, Any]
"""Numbers for a round's line in metrics.jsonl. Without any ``sites``, the round does not count."""


@dataclass(frozen=True, kw_only=True)
class State:
    """All that lasts from round to round. Its fields' names are the keys of a checkpoint."""

    weights: Tensors
    done: bool = False  # set to end the run before its last round


@dataclass(frozen=True)
class TrainingOutcome:
    """What training ends with."""

    model: Tensors | None  # the state of the `Model` that predicts; None if each site has its own
    shared: Any  # the `SharedModel` by which sites audit their labels
    notes: list[str] = field(default_factory=list)
    class_shares: list[float] | None = None  # under privacy, in place of the counts of labels
    judge: Any = None  # the kernel `Judge`, if the strategy has fitted it
    calibrated: bool = False  # whether the model's softmax needs no temperature
    metrics: Metrics = field(default_factory=dict)  # under `scored_late`, for the last round's line


S = TypeVar("S", bound=State)


class Strategy(FlowerStrategy, Generic[S]):
    """``config`` is the run's `Config`, and ``spec`` its `ModelSpec`."""

    tasks: ClassVar[tuple[Task[Any, Any], ...]]  # sites run no others for it
    state_type: ClassVar[type[Any]] = State
    model_type: ClassVar[type[Any]]  # the `SharedModel` in its requests
    model_defaults: ClassVar[dict[str, dict[str, Any]]] = {}  # by model: keys whose defaults differ
    per_site: ClassVar[bool] = False  # whether the server holds each site's network, not their sum
    scored_late: ClassVar[bool] = False  # whether it takes the next exchange to complete a model

    def __init__(self, config: Any, spec: Any, federation: Federation) -> None:
        self.config, self.spec, self.federation = config, spec, federation
        self.settings: Any = config.strategy
        self.fixed: Tensors = {}  # the network's frozen and constant tensors, which no state holds
        self.flower_state: S | None = None  # kept here only under Flower's own loop

    @classmethod
    def defaults(cls, config: Any, info: DatasetInfo) -> dict[str, Any]:
        """Return more keys whose defaults differ, on such data."""
        return {}

    @classmethod
    def why_open(cls, config: Any, info: DatasetInfo | None) -> str:
        """Say why masked totals would not do for it. Without ``info``, why they might not."""
        return "compares the sites' networks" if cls.per_site else ""

    @classmethod
    def check(cls, config: Any, info: DatasetInfo) -> None:
        """Raise `InputError` if it cannot run with these settings, on such data."""

    @abstractmethod
    def init(self, weights: Tensors) -> S:
        """Return the state before the first round."""

    def resume(self, state: S) -> None:
        """Rebuild what is too large for a checkpoint. Called in place of `init`."""

    @abstractmethod
    def round(self, state: S, number: int) -> tuple[S, Metrics]:
        """Play round ``number``, from 1. Leave ``state`` as it is, and return the next one."""

    def model(self, state: S) -> Tensors | None:
        """Return the model that is scored after a round, as in `TrainingOutcome`."""
        return add_prefix("network", state.weights)

    def scored(self, state: S, later: S) -> tuple[Tensors | None, Metrics]:
        """Under `scored_late`: return the model of ``state`` and figures on it, a round later."""
        raise NotImplementedError

    def relabelling(self, state: S) -> list[str]:
        """After a round that reports ``relabelled``: the sites that are to adopt new labels."""
        return []

    def finish(self, state: S) -> TrainingOutcome:
        return TrainingOutcome(self.model(state), self.model_type(state.weights))

    # Flower's loop, `start(grid, ...)`, makes two exchanges in a round and a method any number.
    # So the whole round is played in `aggregate_train`, over a federation on the same grid.

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        state, weights = self.flower_state, from_record(arrays)
        self.flower_state = replace(state, weights=weights) if state else self.init(weights)
        return []

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        assert self.flower_state
        if self.flower_state.done:
            return None, None
        self.federation.start_round(server_round)
        self.flower_state, metrics = self.round(self.flower_state, server_round)
        return to_record(self.flower_state.weights), MetricRecord(metrics)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        return None

    def summary(self) -> None:
        logging.getLogger("flwr").info("\t└──> %s", self.settings)


def to_record(tensors: Tensors) -> ArrayRecord:
    return ArrayRecord({name: Array(tensor.numpy()) for name, tensor in tensors.items()})


def from_record(arrays: ArrayRecord) -> Tensors:
    return {name: torch.from_numpy(array.numpy()) for name, array in arrays.items()}
