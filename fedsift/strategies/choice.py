"""Which strategy a run uses, and which tasks its nodes therefore serve."""

from typing import Any

from fedsift.auditing.judge import JUDGE_TASKS
from fedsift.auditing.verdicts import audit, audit_privately
from fedsift.config.registry import STRATEGIES
from fedsift.config.schema import Config
from fedsift.core.strategy import Strategy
from fedsift.core.task import Task
from fedsift.strategies.aggregator import Aggregator, WithAggregator
from fedsift.strategies.private import PRIVATE


def strategy_for(config: Config) -> type[Strategy[Any]]:
    name = config.strategy.name
    named: type[Strategy[Any]] = PRIVATE[name] if config.privacy.epsilon else STRATEGIES[name]
    return WithAggregator if issubclass(named, Aggregator) else named


def served(config: Config) -> tuple[list[Task[Any, Any]], type[Any]]:
    """Return the tasks and the type of model for a `Node`."""
    strategy, judged = strategy_for(config), config.audit.judge == "kernel"
    audits = [audit_privately] if config.privacy.epsilon else [audit, *JUDGE_TASKS * judged]
    return [*strategy.tasks, *audits], strategy.model_type
