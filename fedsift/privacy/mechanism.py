"""What a form of differential privacy must supply. `differential` applies it to a run."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Protocol, TypeVar

from fedsift.config.schema import Config
from fedsift.core.errors import Refusal
from fedsift.core.federation import Summed
from fedsift.core.result_fields import Clipped, PerRow
from fedsift.core.task import Q, R, Task
from fedsift.core.tensors import Tensors
from fedsift.privacy import gaussian

MAX_SHARE = 1 + 1e-9  # the whole budget, with room for rounding

Mark = TypeVar("Mark", Clipped, PerRow)


class Account(Protocol):
    """How much of its budget a run has spent. The server keeps this in its checkpoints.

    Attributes:
        releases: Where sites are protected, the number of noisy sums so far.
        spent: Where rows are protected, the share of the budget that has been asked for.
    """

    releases: int
    spent: float


class Mechanism(ABC):
    """One form of differential privacy: what a site does to its arrays, and the server to a sum.

    Attributes:
        unit: What is protected, as result.json names it.
        substitute: What a site sends when its task fails, as its log names it.
    """

    unit: ClassVar[str]
    substitute: ClassVar[str]

    def __init__(self, config: Config) -> None:
        self.settings = config.privacy
        self.rounds = config.rounds

    @property
    def total_cost(self) -> float:
        """The budget of the whole run, as a cost in the sense of `gaussian`."""
        assert self.settings.epsilon
        return gaussian.cost_of(self.settings.epsilon, self.settings.delta)

    @abstractmethod
    def check(self, task: Task[Any, Any]) -> None:
        """Raise `Refusal` if the task sends anything that the guarantee would not cover."""

    @abstractmethod
    def site_step(self, task: Task[Any, Any], min_answers: int) -> Callable[[Tensors], Tensors]:
        """Return what a site does to a task's arrays, for a sum of ``min_answers`` sites or more.

        Raises:
            Refusal: If the site cannot protect its arrays in such a sum.
        """

    @abstractmethod
    def reserve(self, task: Task[Any, Any], account: Account) -> bool:
        """At the server, before the sites are asked: say whether the budget pays for this sum."""

    @abstractmethod
    def release(
        self, task: Task[Q, R], summed: Summed[R], min_answers: int, account: Account
    ) -> Summed[R]:
        """At the server: return the sum as a strategy may see it, with the size of its noise."""

    @abstractmethod
    def cost_so_far(self, account: Account) -> float:
        """Return the part of `total_cost` that has been spent."""

    @abstractmethod
    def noise_multiplier(self, account: Account) -> float:
        """Return σ / sensitivity, as result.json reports it."""


def marks_of(task: Task[Any, Any], kind: type[Mark]) -> dict[str, Mark]:
    """Return the mark of this kind on each field of a task's result.

    Raises:
        Refusal: If the task sends values or unmarked arrays, or its marks exceed the budget.
    """
    marks = task.marks(kind)
    sends_values = bool(task.values_type.model_fields)
    sends_unmarked_arrays = marks.keys() != task.arrays.keys()
    exceeds_budget = sum(mark.budget for mark in marks.values()) > MAX_SHARE
    if sends_values or sends_unmarked_arrays or exceeds_budget:
        raise Refusal(f"under privacy.epsilon, it does not answer {task.name!r}.")
    return marks
