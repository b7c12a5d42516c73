"""Row-level differential privacy, around the federation. The server is not trusted.

A site sends only array fields that are marked `PerRow`, and no values. It adds its share of the
Gaussian noise before the masks. A total over t sites or more then has all the noise even without
one site's share, which that site knows.
"""

import math
from typing import Any

from fedsift.config.schema import PrivacySettings
from fedsift.core.errors import Refusal, RunError
from fedsift.core.federation import Cohorts, Federation, Names, Summed
from fedsift.core.task import PerRow, Q, R, Shapes, Task
from fedsift.core.tensors import Tensors
from fedsift.privacy import gaussian as privacy
from fedsift.privacy.protected import marks_of, protected
from fedsift.runtime.federation import GridFederation


def budgets_of(task: Task[Any, Any]) -> dict[str, float]:
    """Return each field's share of the run's budget. Refuse a task with a field that has none."""
    return {field: mark.budget for field, mark in marks_of(task, PerRow).items()}


def _deviations(task: Task[Any, Any], settings: PrivacySettings, least: int) -> dict[str, float]:
    """Return that of one site's noise, by field."""
    assert settings.epsilon
    cost = privacy.cost_of(settings.epsilon, settings.delta)
    return {field: (cost * own * (least - 1)) ** -0.5 for field, own in budgets_of(task).items()}


def with_noise(
    task: Task[Q, R], settings: PrivacySettings, shapes: Shapes, least: int
) -> Task[Q, R]:
    """At a site: return the task with noise on its result, which is zeros in place of a failure."""
    if not budgets_of(task):
        return task
    if least < settings.least_sites:
        raise Refusal(f"it adds noise only for sums of {settings.least_sites} sites or more.")
    deviations = _deviations(task, settings, least)

    def add_noise(sums: Tensors) -> Tensors:
        return {
            n: t.double().nan_to_num(0, 0, 0) + deviations[n] * privacy.secret_noise(t)
            for n, t in sums.items()
        }

    return protected(task, shapes, add_noise, "noise")


class RowPrivateFederation(Federation):
    """Keeps the account of what has been asked for. Deployed sites keep their own."""

    def __init__(self, inner: GridFederation, settings: PrivacySettings) -> None:
        self._inner, self._settings, self.sites = inner, settings, inner.sites

    def sum(
        self, task: Task[Q, R], request: Q, sites: Names | None = None, cohorts: Cohorts = ()
    ) -> Summed[R] | None:
        inner, share = self._inner, sum(budgets_of(task).values())
        if inner.ledger.spent + share > 1 + 1e-9:
            raise RunError("The strategy asks for more sums than privacy.epsilon pays for.")
        inner.ledger.spent += share
        if not (summed := inner.sum(task, request, sites)):
            return None
        least = inner.least_answers(task, len(self.sites if sites is None else sites))
        each, count = _deviations(task, self._settings, least), len(summed.sites)
        return Summed(
            summed.total, summed.sites, {f: d * math.sqrt(count) for f, d in each.items()}
        )

    def gather(self, task: Task[Q, R], request: Q, sites: Names | None = None) -> dict[str, R]:
        budgets_of(task)
        return self._inner.gather(task, request, sites)

    def wait_for(self, sites: Names) -> None:
        self._inner.wait_for(sites)

    def last_failure(self) -> str:
        return self._inner.last_failure()

    def guarantee(self) -> dict[str, Any]:
        epsilon, delta = self._settings.epsilon, self._settings.delta
        assert epsilon
        cost = privacy.cost_of(epsilon, delta) * self._inner.ledger.spent
        spent = {"epsilon": privacy.epsilon_of(cost, delta), "delta": delta}
        return spent | {"noise_multiplier": cost**-0.5, "unit": "row"}
