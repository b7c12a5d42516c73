"""The federation: the only way from the server to the sites.

All that leaves a site passes through `Federation.sum` or `Federation.gather`. Validation, masks,
privacy noise and the byte count wrap those two, so a method need not know of them::

    summed = federation.sum(mean_row, Width(8))
    if summed:
        mean = summed.total.sums / summed.total.rows

`fedsift.runtime` implements it over Flower and Ray.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NoReturn

from typing_extensions import override

from fedsift.core.errors import RunError
from fedsift.core.exact_sum import ExactSum
from fedsift.core.stats import SiteStats
from fedsift.core.task import FieldValues, Q, R, Task
from fedsift.core.tensors import Tensors

SiteNames = Sequence[str]
"""The names of some sites."""
Cohorts = Sequence[SiteNames]
"""Groups of small simulated sites. A node computes each group in one go, which is faster."""


@dataclass(frozen=True)
class Summed(Generic[R]):
    """The sum of the sites' results for one task.

    Attributes:
        total: A result whose fields are the sums, with its arrays as float64 tensors. A value
            that is not a number at every site has the total None.
        sites: For each site that answered, in order, the fields of its result that are not arrays.
            So `Federation.sum` still shows the server each site's single numbers.
        noise: By field, the scale of any noise that differential privacy has added.
    """

    total: R
    sites: dict[str, FieldValues]
    noise: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, task: Task[Q, R], tensors: Tensors, sites: dict[str, FieldValues]) -> "Summed[R]":
        """Build it from arrays that are summed already, and the values of at least one site."""
        totals: FieldValues = {}
        field_names = next(iter(sites.values()))
        for name in field_names:
            by_site = [values[name] for values in sites.values()]
            are_numbers = all(isinstance(value, int | float) for value in by_site)
            totals[name] = sum(by_site) if are_numbers else None
        return cls(task.join(tensors, totals), sites)


class Federation(ABC):
    """The server's handle on the sites, through which it runs tasks there.

    One request to some sites, with their results, is an *exchange*. A site that fails or sends an
    invalid result is left out of it. The exchange counts only if a *quorum* of sites has answered.

    Attributes:
        sites: By name, the totals that each site reported before the first round.
    """

    sites: Mapping[str, SiteStats]

    @abstractmethod
    def gather(self, task: Task[Q, R], request: Q, sites: SiteNames | None = None) -> dict[str, R]:
        """Run a task at some sites, and return each one's result.

        Args:
            task: What the sites run.
            request: Its argument, the same for all sites.
            sites: The sites to ask, by default all.

        Returns:
            The results, in the order of the sites' names. It is empty if the quorum was missed.
        """

    def sum(
        self, task: Task[Q, R], request: Q, sites: SiteNames | None = None, cohorts: Cohorts = ()
    ) -> Summed[R] | None:
        """Run a task at some sites, and return the sum of their results.

        Args:
            task: What the sites run.
            request: Its argument, the same for all sites.
            sites: The sites to ask, by default all.
            cohorts: Groups of those sites. A simulation may serve each group in one call of
                `Task.run_cohort`.

        Returns:
            The sum, or None if the quorum was missed.
        """
        return add_up(task, self.gather(task, request, sites))

    def start_round(self, number: int) -> None:
        """Set the round that keys the sites' random draws. Before the first round, it is 0."""

    def wait_for(self, sites: SiteNames) -> None:
        """Give these sites time to connect, for an exchange in which a quorum is not enough."""

    def last_failure(self) -> str:
        """Return the reason why the last exchange did not count."""
        return ""

    def guarantee(self) -> dict[str, Any]:
        """Return what result.json says under ``privacy``, if there is differential privacy."""
        return {}

    def fail(self, purpose: str) -> NoReturn:
        """Raise `RunError`, because an exchange that the run needs has failed.

        Args:
            purpose: Completes the sentence "The sites could not ...".
        """
        raise RunError(f"The sites could not {purpose}. {self.last_failure()}")


class LocalFederation(Federation):
    """A federation that calls tasks directly, in this process, and lets their errors through.

    A simulation opens its run through one, so that bad input ends it before any worker starts.

    Args:
        contexts: By site, the first argument of its tasks.
    """

    def __init__(self, contexts: Mapping[str, Any]) -> None:
        self._contexts = contexts
        self.sites = dict.fromkeys(contexts, SiteStats(trainer=""))

    @override
    def sum(
        self, task: Task[Q, R], request: Q, sites: SiteNames | None = None, cohorts: Cohorts = ()
    ) -> Summed[R] | None:
        names = sorted(self.sites if sites is None else sites)
        # A generator, so that only one result is in memory at a time.
        results = ((site, task.run(self._contexts[site], request)) for site in names)
        return _add_up(task, results)

    @override
    def gather(self, task: Task[Q, R], request: Q, sites: SiteNames | None = None) -> dict[str, R]:
        results = {}
        for site in sorted(self.sites if sites is None else sites):
            tensors, values = task.split(task.run(self._contexts[site], request))
            values = task.checked_values(values, rows=0, classes=0)
            results[site] = task.join(tensors, values)
        return results


def add_up(task: Task[Q, R], results: Mapping[str, R]) -> Summed[R] | None:
    """Sum the results of `Federation.gather` as `Federation.sum` would. None if there are none."""
    return _add_up(task, results.items())


def _add_up(task: Task[Q, R], results: Iterable[tuple[str, R]]) -> Summed[R] | None:
    array_sum = ExactSum()
    values_by_site = {}
    for site, result in results:
        tensors, values = task.split(result)
        array_sum.add(tensors)
        values_by_site[site] = values
    if not values_by_site:
        return None
    return Summed.of(task, array_sum.total(), values_by_site)
