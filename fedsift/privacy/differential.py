"""Differential privacy around the federation, with one entry point for each side.

The server calls `protect_federation` once, and a node calls `protect_task` for each request.
Without ``privacy.epsilon``, both return what they were given. All that differs between protecting
sites and protecting rows is in the two mechanisms, `SiteLevel` and `RowLevel`.
"""

import copy
import logging
from abc import abstractmethod
from typing import Any

import torch
from typing_extensions import override

from fedsift.config.schema import Config
from fedsift.core.errors import RunError, StoreError
from fedsift.core.federation import Cohorts, Federation, SiteNames, Summed
from fedsift.core.result_fields import Shapes
from fedsift.core.task import Q, R, Task
from fedsift.privacy import gaussian
from fedsift.privacy.mechanism import Account, Mechanism
from fedsift.privacy.row_level import RowLevel
from fedsift.privacy.site_level import SiteLevel

log = logging.getLogger(__name__)


class AccountedFederation(Federation):
    """A federation that can be protected: it keeps an account, and knows its quorum."""

    ledger: Account

    @abstractmethod
    def min_answers(self, task: Task[Any, Any], asked: int) -> int:
        """Return how many of the ``asked`` sites must answer a task for their results to count."""


def protect_federation(federation: AccountedFederation, config: Config) -> Federation:
    """At the server: return the federation that the strategy and the audit are to use."""
    mechanism = _mechanism_for(config)
    if mechanism is None:
        return federation
    return PrivateFederation(federation, mechanism)


def protect_task(task: Task[Q, R], config: Config, shapes: Shapes, min_answers: int) -> Task[Q, R]:
    """At a site: return the task that is to be run, with its arrays clipped or noised.

    Whether a task fails may depend on the rows too. So a protected task that fails goes on as if
    its arrays were zeros, and only the site's own log tells of it.

    Args:
        task: The task that the server asks for.
        config: The run's settings.
        shapes: The shapes of the task's arrays, for this request.
        min_answers: The number of sites without which the server cannot read the sum.

    Raises:
        Refusal: If the guarantee would not cover the answer.
    """
    mechanism = _mechanism_for(config)
    if mechanism is None:
        return task
    mechanism.check(task)
    if not task.arrays:
        return task
    protect = mechanism.site_step(task, min_answers)
    substitute = mechanism.substitute

    def run(context: Any, request: Q) -> R:
        try:
            tensors = task.tensors(task.run(context, request))
        except StoreError:
            raise
        except Exception:
            log.warning("%s sends %s.", context.site.name, substitute, exc_info=True)
            tensors = {name: torch.zeros(shape) for name, shape in shapes.items()}
        return task.join(protect(tensors), {})

    protected = copy.copy(task)
    protected.run = run
    protected.run_cohort = None  # each site's arrays are protected on their own
    return protected


def _mechanism_for(config: Config) -> Mechanism | None:
    if config.privacy.per_site:
        return SiteLevel(config)
    if config.privacy.per_row:
        return RowLevel(config)
    return None


class PrivateFederation(Federation):
    """A federation that gives out only noisy sums, and only as many as the budget pays for."""

    def __init__(self, inner: AccountedFederation, mechanism: Mechanism) -> None:
        self.sites = inner.sites
        self._inner = inner
        self._mechanism = mechanism

    @property
    def _account(self) -> Account:
        return self._inner.ledger  # looked up each time, as resuming a run replaces it

    @override
    def sum(
        self, task: Task[Q, R], request: Q, sites: SiteNames | None = None, cohorts: Cohorts = ()
    ) -> Summed[R] | None:
        self._mechanism.check(task)
        if not self._mechanism.reserve(task, self._account):
            raise RunError("The strategy asks for more sums than privacy.epsilon pays for.")
        summed = self._inner.sum(task, request, sites)
        if summed is None:
            return None
        asked = self.sites if sites is None else sites
        min_answers = self._inner.min_answers(task, len(asked))
        return self._mechanism.release(task, summed, min_answers, self._account)

    @override
    def gather(self, task: Task[Q, R], request: Q, sites: SiteNames | None = None) -> dict[str, R]:
        """Run a task that returns nothing, which is the only kind that can be gathered."""
        self._mechanism.check(task)
        if task.arrays:
            raise RunError(f"Under privacy.epsilon, {task.name!r} can only be summed.")
        return self._inner.gather(task, request, sites)

    @override
    def start_round(self, number: int) -> None:
        self._inner.start_round(number)

    @override
    def wait_for(self, sites: SiteNames) -> None:
        self._inner.wait_for(sites)

    @override
    def last_failure(self) -> str:
        return self._inner.last_failure()

    @override
    def guarantee(self) -> dict[str, Any]:
        mechanism = self._mechanism
        delta = mechanism.settings.delta
        return {
            "epsilon": gaussian.epsilon_of(mechanism.cost_so_far(self._account), delta),
            "delta": delta,
            "noise_multiplier": mechanism.noise_multiplier(self._account),
            "unit": mechanism.unit,
        }
