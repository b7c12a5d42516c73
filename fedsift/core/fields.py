"""What the fields of a task's result may hold. They are written as ``Annotated[type, ...]``."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Annotated, Any

import torch
from pydantic import AfterValidator, Field, ValidationInfo
from torch import Tensor

Shapes = dict[str, list[int]]
ROUNDING = 1e-4  # of a sum's size, and well above what float32 loses


class InvalidResult(ValueError):
    """A result is not what its type declares. The message holds none of its values."""


class Shape:
    """A tensor of these sizes. Each is a number, "classes", or an attribute of the request."""

    def __init__(self, *sizes: int | str) -> None:
        self.sizes = sizes

    def shapes(self, field: str, request: Any, classes: int) -> Shapes:
        sizes = [classes if size == "classes" else size for size in self.sizes]
        return {field: [attrgetter(s)(request) if isinstance(s, str) else s for s in sizes]}


@dataclass(frozen=True)
class Like:
    """The names and shapes of an attribute of the request: a tensor, or named tensors or shapes."""

    attribute: str

    def shapes(self, field: str, request: Any, classes: int) -> Shapes:
        like: Any = attrgetter(self.attribute)(request)
        if not isinstance(like, Mapping):
            return {field: list(like.shape)}
        return {f"{field}.{n}": [*(t.shape if torch.is_tensor(t) else t)] for n, t in like.items()}


@dataclass(frozen=True)
class Check:
    """Says what is wrong with an array field, if anything, given its value and its sites' rows."""

    fault: Callable[[Any, float], str | None]


@dataclass(frozen=True)
class Clipped:
    """Under differential privacy, only array fields with this mark leave a site."""

    budget: float  # its share of 1 / σ²; the shares of one result add up to 1 at most
    length: float | None = 1  # the most that it may have; None is ``privacy.clip``
    fill: bool = False  # whether a shorter vector is lengthened to that


def negative(tensor: Tensor, rows: float) -> str | None:
    return "is negative" if (tensor < 0).any() else None


def indefinite(matrices: Tensor, rows: float) -> str | None:
    """Sums of outer products are symmetric and positive semi-definite."""
    matrices = matrices.to(torch.float64, copy=True)
    diagonals = matrices.diagonal(dim1=-2, dim2=-1)
    slack = ROUNDING * (diagonals.sum(-1, keepdim=True).abs() + 10)
    if ((matrices - matrices.mT).abs_().amax(-1) > slack).any():
        return "is not symmetric"
    diagonals.add_(slack)
    definite = not torch.linalg.cholesky_ex(matrices).info.any()
    return None if definite else "is not positive semi-definite"


def _holds(rule: Callable[[Any, Any], bool], bound: str) -> AfterValidator:
    """``bound`` is "rows", those of the site, or "classes"."""

    def validate(value: Any, info: ValidationInfo) -> Any:
        assert info.context
        if not rule(value, info.context[bound]):
            raise ValueError
        return value

    return AfterValidator(validate)


NON_NEGATIVE, SEMIDEFINITE = Check(negative), Check(indefinite)
BY_CLASS = _holds(lambda values, classes: len(values) == classes, "classes")
WITHIN_ROWS = _holds(lambda counts, rows: sum(counts) <= rows, "rows")

Count = Annotated[int, Field(strict=True, ge=0, le=2**40)]
RowCount = Annotated[Count, _holds(lambda count, rows: count <= rows, "rows")]
ClassIndex = Annotated[Count, _holds(lambda index, classes: index < classes, "classes")]
Number = Annotated[float, Field(strict=True, ge=-1e40, le=1e40)]
Share = Annotated[float, Field(strict=True, ge=0, le=1)]
