"""The only way from the server to the sites."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NoReturn

from fedsift.core.errors import RunError
from fedsift.core.exact_sum import ExactSum
from fedsift.core.stats import SiteStats
from fedsift.core.task import Q, R, Task, Values
from fedsift.core.tensors import Tensors

Names = Sequence[str]
Cohorts = Sequence[Names]


@dataclass(frozen=True)
class Summed(Generic[R]):
    total: R  # its arrays are in double precision
    sites: dict[str, Values]  # those that answered, in order, each with its own values
    noise: dict[str, float] = field(default_factory=dict)  # by field, that of any privacy noise

    @classmethod
    def of(cls, task: Task[Q, R], tensors: Tensors, sites: dict[str, Values]) -> "Summed[R]":
        """The total of a value that is not a number at every site is None."""
        columns = {
            name: [own[name] for own in sites.values()] for name in next(iter(sites.values()))
        }
        totals = {
            name: sum(column) if all(isinstance(v, int | float) for v in column) else None
            for name, column in columns.items()
        }
        return cls(task.join(tensors, totals), sites)


def add_up(task: Task[Q, R], results: Mapping[str, R]) -> Summed[R] | None:
    """Return what `Federation.sum` would have, from the results of `Federation.gather`."""
    return _add_up(task, results.items())


def _add_up(task: Task[Q, R], results: Iterable[tuple[str, R]]) -> Summed[R] | None:
    total, sites = ExactSum(), {}
    for site, result in results:
        tensors, sites[site] = task.split(result)
        total.add(tensors)
    return Summed.of(task, total.total(), sites) if sites else None


class Federation(ABC):
    """Has ``sites``, or all, run a task. One that fails or sends an invalid result is left out."""

    sites: Mapping[str, SiteStats]

    @abstractmethod
    def gather(self, task: Task[Q, R], request: Q, sites: Names | None = None) -> dict[str, R]:
        """Return each site's result, in the order of their names. Short of the quorum, none."""

    def sum(
        self, task: Task[Q, R], request: Q, sites: Names | None = None, cohorts: Cohorts = ()
    ) -> Summed[R] | None:
        """Return the sum of the results, or None short of the quorum.

        A simulation may serve each of ``cohorts`` in one call of `Task.run_cohort`.
        """
        return add_up(task, self.gather(task, request, sites))

    def start_round(self, number: int) -> None:
        """Key the sites' random draws to this round. Before the first, it is 0."""

    def wait_for(self, sites: Names) -> None:
        """Give these sites time to connect, where a quorum of them would not do."""

    def last_failure(self) -> str:
        """Say why the last exchange did not count."""
        return ""

    def guarantee(self) -> dict[str, Any]:
        """Return what result.json says under ``privacy``, if there is differential privacy."""
        return {}

    def fail(self, purpose: str) -> NoReturn:
        """End the run, for want of an exchange that it cannot do without."""
        raise RunError(f"The sites could not {purpose}. {self.last_failure()}")


class LocalFederation(Federation):
    """A simulation opens its run through one, so bad input ends it before any worker starts."""

    def __init__(self, contexts: Mapping[str, Any]) -> None:
        self._contexts, self.sites = contexts, dict.fromkeys(contexts, SiteStats(trainer=""))

    def sum(
        self, task: Task[Q, R], request: Q, sites: Names | None = None, cohorts: Cohorts = ()
    ) -> Summed[R] | None:
        names = sorted(self.sites if sites is None else sites)  # one result is held at a time
        return _add_up(task, ((site, task.run(self._contexts[site], request)) for site in names))

    def gather(self, task: Task[Q, R], request: Q, sites: Names | None = None) -> dict[str, R]:
        results = {}
        for site in sorted(self.sites if sites is None else sites):
            tensors, values = task.split(task.run(self._contexts[site], request))
            results[site] = task.join(tensors, task.checked_values(values, rows=0, classes=0))
        return results
