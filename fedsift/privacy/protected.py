"""What differential privacy asks of a task, whether it protects sites or rows."""

import copy
import logging
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from fedsift.core.errors import Refusal, StoreError
from fedsift.core.task import Clipped, PerRow, Q, R, Shapes, Task
from fedsift.core.tensors import Tensors

Mark = TypeVar("Mark", Clipped, PerRow)


def marks_of(task: Task[Any, Any], kind: type[Mark]) -> dict[str, Mark]:
    """Return each field's mark. Refuse a task that sends anything else, or is past the budget."""
    marks = task.marks(kind)
    unbounded = task.values_type.model_fields or marks.keys() != task.arrays.keys()
    if unbounded or sum(mark.budget for mark in marks.values()) > 1 + 1e-9:
        raise Refusal(f"under privacy.epsilon, it does not answer {task.name!r}.")
    return marks


def protected(
    task: Task[Q, R], shapes: Shapes, protect: Callable[[Tensors], Tensors], failure: str
) -> Task[Q, R]:
    """Return the task with ``protect`` on its arrays, which are zeros in place of a failure.

    ``failure`` is what the site's log then says that it sends.
    """

    def run(context: Any, request: Q) -> R:
        try:
            tensors = task.tensors(task.run(context, request))
        except StoreError:
            raise
        except Exception:  # a failure would tell of the rows too
            log = logging.getLogger(__name__)
            log.warning("%s sends %s.", context.site.name, failure, exc_info=True)
            tensors = {name: torch.zeros(shape) for name, shape in shapes.items()}
        return task.join(protect(tensors), {})

    wrapped = copy.copy(task)
    wrapped.run, wrapped.run_cohort = run if task.arrays else task.run, None
    return wrapped
