"""A federation of sites in this process, whose errors are raised as they are."""

from collections.abc import Mapping
from typing import Any

from fedsift.core.federation import Federation, Names
from fedsift.core.stats import SiteStats
from fedsift.core.task import Q, R, Task


class LocalFederation(Federation):
    """A simulation opens its run through one, so bad input ends it before any worker starts."""

    def __init__(self, contexts: Mapping[str, Any]) -> None:
        self._contexts, self.sites = contexts, dict.fromkeys(contexts, SiteStats(trainer=""))

    def gather(self, task: Task[Q, R], request: Q, sites: Names | None = None) -> dict[str, R]:
        results = {}
        for site in sorted(self.sites if sites is None else sites):
            tensors, values = task.split(task.run(self._contexts[site], request))
            results[site] = task.join(tensors, task.checked_values(values, rows=0, classes=0))
        return results
