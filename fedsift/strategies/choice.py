"""Find a run's strategy, whether it can be masked, and the tasks that its nodes must serve."""

from typing import Any

from fedsift.auditing.tasks.audit import audit, audit_privately
from fedsift.auditing.tasks.judge import JUDGE_TASKS, MODEL_JUDGE_TASKS
from fedsift.auditing.tasks.teaching import TEACHING_TASKS
from fedsift.client.fixed_tasks import FIXED_TASKS
from fedsift.config.registry import STRATEGIES
from fedsift.config.schema import Config
from fedsift.core.stats import DatasetInfo
from fedsift.core.strategy import Strategy
from fedsift.core.task import Task
from fedsift.strategies.aggregator import Aggregator, WithAggregator
from fedsift.strategies.participants import able_among, sample_sites
from fedsift.strategies.private import PRIVATE
from fedsift.strategies.private_sift import PrivateSift


def strategy_for(config: Config) -> type[Strategy[Any]]:
    """Return the class that runs ``strategy.name``, in its private form if the run needs that."""
    if config.privacy.per_row:
        return PrivateSift
    if config.privacy.epsilon:
        return PRIVATE[config.strategy.name]
    method: type[Strategy[Any]] = STRATEGIES[config.strategy.name]
    return WithAggregator if issubclass(method, Aggregator) else method


def why_open(config: Config, info: DatasetInfo | None = None) -> str:
    """Say why a run cannot be masked, or return "" if it can.

    Without ``info``, the answer goes only as far as the settings show.
    """
    reason = strategy_for(config).why_open(config, info)
    if reason:
        return f"strategy.name={config.strategy.name} {reason}"
    if config.sites.crossing == "honour":
        return "sites.crossing=honour sends values for single nodes"
    if sites_in_a_round(config, info) == 1:
        return "only one site trains in a round"
    return ""


def sites_in_a_round(config: Config, info: DatasetInfo | None) -> int:
    """Return the number of sites that train in each round, or 0 if it is not known yet."""
    names = able_among(info.sites) if info else config.sites.names
    return len(sample_sites(config, names or (), 0))


def served(config: Config) -> tuple[list[Task[Any, Any]], type[Any]]:
    """Return the tasks that a `Node` serves in this run, and the type of model in its requests."""
    strategy = strategy_for(config)
    return [*strategy.tasks, *_audit_tasks(config), *FIXED_TASKS], strategy.model_type


def _audit_tasks(config: Config) -> list[Task[Any, Any]]:
    if config.privacy.epsilon:
        return [audit_privately]
    tasks: list[Task[Any, Any]] = [audit, *MODEL_JUDGE_TASKS]
    if config.audit.judge == "kernel":
        tasks += [*JUDGE_TASKS, *TEACHING_TASKS]
    return tasks
