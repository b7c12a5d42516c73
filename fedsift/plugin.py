"""What a method of your own builds on. docs/extending.md names the members that are stable."""

from fedsift.client.context import TaskContext
from fedsift.client.training import ModelRequest
from fedsift.config.schema import StrategySettings, TrainerSettings
from fedsift.core.site import Site
from fedsift.core.task import Like, Shape, task
from fedsift.core.tensors import Tensors
from fedsift.core.trainer import Batch, Trainer
from fedsift.strategies.aggregator import Aggregator
from fedsift.strategies.fedavg import FedAvg, FedAvgState
from fedsift.strategies.fedavg import scored_update as local_update
from fedsift.strategies.stopping import ScoredUpdate as Update

__all__ = [
    "Aggregator",
    "Batch",
    "FedAvg",
    "FedAvgState",
    "Like",
    "ModelRequest",
    "Shape",
    "Site",
    "StrategySettings",
    "TaskContext",
    "Tensors",
    "Trainer",
    "TrainerSettings",
    "Update",
    "local_update",
    "task",
]
