"""Site-level differential privacy, around the federation (McMahan et al., ICLR 2018).

A site sends only array fields that are marked `Clipped`, and no values. The server, which is
trusted, adds noise to their sums before a strategy sees them. Nothing outside the server sees a
noisy sum before it is in a checkpoint, so a round that is done again after a crash costs nothing.
"""

import math
from typing import Any

from fedsift.config.schema import Config
from fedsift.core.errors import RunError
from fedsift.core.federation import Cohorts, Federation, Names, Summed
from fedsift.core.task import Clipped, Q, R, Shapes, Task, of_field
from fedsift.core.tensors import Tensors
from fedsift.privacy import gaussian as privacy
from fedsift.privacy.protected import marks_of, protected
from fedsift.runtime.federation import GridFederation


def bounds_of(task: Task[Any, Any]) -> dict[str, Clipped]:
    """Return the bound on each field of a task's result. Refuse a task that lacks one."""
    return marks_of(task, Clipped)


def _length(bound: Clipped, config: Config) -> float:
    """Sites clip to this length, and the server scales its noise by the same."""
    return bound.length or config.privacy.clip


def clipping(task: Task[Q, R], config: Config, shapes: Shapes) -> Task[Q, R]:
    """At a site: return the task with its result clipped, and with zeros in place of a failure."""
    bounds = bounds_of(task)

    def clip(arrays: Tensors) -> Tensors:
        tensors = {name: tensor.float() for name, tensor in arrays.items()}  # as they are sent
        for field, bound in bounds.items():
            tensors |= privacy.clipped(of_field(field, tensors), _length(bound, config), bound.fill)
        return tensors

    return protected(task, shapes, clip, "zeros")


class PrivateFederation(Federation):
    """Each sum of arrays is one release, and the run's ε pays for one in each round."""

    def __init__(self, inner: GridFederation, config: Config) -> None:
        self._inner, self._config, self.sites = inner, config, inner.sites
        settings = config.privacy
        assert settings.epsilon
        self._multiplier = math.sqrt(
            config.rounds / privacy.cost_of(settings.epsilon, settings.delta)
        )

    def sum(
        self, task: Task[Q, R], request: Q, sites: Names | None = None, cohorts: Cohorts = ()
    ) -> Summed[R] | None:
        bounds, ledger = bounds_of(task), self._inner.ledger
        if ledger.releases >= self._config.rounds:
            raise RunError("The strategy asks for more sums than privacy.epsilon pays for.")
        if not (exact := self._inner.sum(task, request, sites)):
            return None
        ledger.releases += 1
        sums, noisy, noise = task.tensors(exact.total), Tensors(), {}
        for field, bound in bounds.items():
            length = _length(bound, self._config)
            noise[field] = deviation = self._multiplier * length / math.sqrt(bound.budget)
            for name, tensor in of_field(field, sums).items():
                noisy[name] = tensor + deviation * privacy.secret_noise(tensor)
        return Summed(task.join(noisy, {}), exact.sites, noise)

    def gather(self, task: Task[Q, R], request: Q, sites: Names | None = None) -> dict[str, R]:
        if bounds_of(task):
            raise RunError(f"Under privacy.epsilon, {task.name!r} can only be summed.")
        return self._inner.gather(task, request, sites)

    def start_round(self, number: int) -> None:
        self._inner.start_round(number)

    def last_failure(self) -> str:
        return self._inner.last_failure()

    def guarantee(self) -> dict[str, Any]:
        delta = self._config.privacy.delta
        spent = privacy.epsilon_of(self._inner.ledger.releases / self._multiplier**2, delta)
        return {
            "epsilon": spent,
            "delta": delta,
            "noise_multiplier": self._multiplier,
            "unit": "site",
        }
