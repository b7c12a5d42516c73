"""Which strategy a run uses, and which tasks its nodes therefore serve."""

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
from fedsift.strategies.participants import able_among, sample
from fedsift.strategies.private import PRIVATE
from fedsift.strategies.private_sift import PrivateSift


def strategy_for(config: Config) -> type[Strategy[Any]]:
    name = config.strategy.name
    if config.privacy.per_row:
        return PrivateSift
    named: type[Strategy[Any]] = PRIVATE[name] if config.privacy.epsilon else STRATEGIES[name]
    return WithAggregator if issubclass(named, Aggregator) else named


def why_open(config: Config, info: DatasetInfo | None = None) -> str:
    """Say why a run cannot be masked. Without ``info``, say it as far as the settings show."""
    if reason := strategy_for(config).why_open(config, info):
        return f"strategy.name={config.strategy.name} {reason}"
    if config.sites.crossing == "honour":
        return "sites.crossing=honour sends values for single nodes"
    return "only one site trains in a round" if sites_in_a_round(config, info) == 1 else ""


def sites_in_a_round(config: Config, info: DatasetInfo | None) -> int:
    """Return 0 if it is not known yet."""
    names = able_among(info.sites) if info else config.sites.names or ()
    return len(sample(config, names, 0))


def served(config: Config) -> tuple[list[Task[Any, Any]], type[Any]]:
    """Return the tasks and the type of model for a `Node`."""
    strategy = strategy_for(config)
    audits: list[Task[Any, Any]] = [audit, *MODEL_JUDGE_TASKS]
    if config.privacy.epsilon:
        audits = [audit_privately]
    elif config.audit.judge == "kernel":
        audits += [*JUDGE_TASKS, *TEACHING_TASKS]
    return [*strategy.tasks, *audits, *FIXED_TASKS], strategy.model_type
