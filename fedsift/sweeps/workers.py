"""Where cells run. The base class runs them one after another, in this process."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fedsift.config.schema import SiteSettings
from fedsift.config.user_code import references_in
from fedsift.runtime.workers.carried import Carried
from fedsift.sweeps.cells import Cell
from fedsift.sweeps.plan import Plan
from fedsift.sweeps.tasks import Outcome

Task = Callable[..., Outcome]
Call = tuple[Any, ...]
"""A cell, and then a task's other arguments."""


class Workers:
    """Runs tasks in this process."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def count(self) -> int:
        """Return how many cells can run at once."""
        return 1

    def each(self, task: Task, calls: Iterable[Call]) -> Iterator[tuple[Cell, Outcome]]:
        """Yield the outcomes in the order in which they end."""
        for call in calls:
            yield call[0], task(self._plan.frames, *call)


def users_code(plan: Plan) -> Carried:
    """Return the user's networks and methods that any cell names, ready to be sent to a worker."""
    return Carried.of({name for cell in plan.layout.cells for name in references_in(cell.settings)})


def longest_timeout(plan: Plan) -> float:
    """Return the largest ``sites.timeout`` of the cells."""
    default = SiteSettings().timeout
    return max(float(cell.settings.get("sites.timeout", default)) for cell in plan.layout.cells)
