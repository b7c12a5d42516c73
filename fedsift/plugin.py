"""What another package builds a method on. docs/extending.md names the members that are stable."""

from fedsift.config.schema import StrategySettings, TrainerSettings
from fedsift.core.trainer import Batch, Trainer
from fedsift.strategies.aggregator import Aggregator

__all__ = ["Aggregator", "Batch", "StrategySettings", "Trainer", "TrainerSettings"]
