"""Annotations that declare what the fields of a task's result may hold.

Sites and the server both check results against them, so a faulty site cannot spoil a sum.

- An array needs a `Shape` or a `Like`, and may have a `Check` on its contents.
- Under differential privacy, an array also needs `Clipped` or `PerRow` to leave its site.
- Any other field has a type that pydantic validates, such as `RowCount` or `Number`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Annotated, Any

import pydantic
import torch
from pydantic import Field
from torch import Tensor

Shapes = dict[str, list[int]]
"""Tensors' shapes, by name."""

ROUNDING = 1e-4  # the tolerance of checks, relative to a sum's size; well above float32's error


class Shape:
    """Declares a field as one array of these sizes, as in ``Shape("classes", "width", 2)``.

    Args:
        *sizes: Each is a number, "classes" for the number of classes, or the name of an attribute
            of the request, which may be dotted.
    """

    def __init__(self, *sizes: int | str) -> None:
        self.sizes = sizes

    def shapes(self, field: str, request: Any, classes: int) -> Shapes:
        """Return the field's shape for this request, under the field's name."""
        shape = []
        for size in self.sizes:
            if size == "classes":
                shape.append(classes)
            elif isinstance(size, str):
                shape.append(attrgetter(size)(request))
            else:
                shape.append(size)
        return {field: shape}


@dataclass(frozen=True)
class Like:
    """Declares a field as shaped like a part of the request, as in ``Like("model.weights")``.

    Attributes:
        attribute: The name of an attribute of the request, which may be dotted. If that is a
            tensor, so is the field. If it is a dict of tensors or of shapes, the field is a dict
            of tensors with the same keys.
    """

    attribute: str

    def shapes(self, field: str, request: Any, classes: int) -> Shapes:
        """Return the field's shapes for this request, named ``field`` or ``field.key``."""
        template: Any = attrgetter(self.attribute)(request)
        if not isinstance(template, Mapping):
            return {field: list(template.shape)}
        shapes = {}
        for key, item in template.items():
            shape = item.shape if torch.is_tensor(item) else item
            shapes[f"{field}.{key}"] = list(shape)
        return shapes


@dataclass(frozen=True)
class Check:
    """Declares a test of an array field's contents.

    Attributes:
        fault: Takes the field's value and the number of rows behind it. Returns None if the value
            is possible, and otherwise words that follow the field's name, like "is negative".
    """

    fault: Callable[[Any, float], str | None]


@dataclass(frozen=True)
class Clipped:
    """Lets an array field leave its site under site-level differential privacy, once clipped.

    Attributes:
        budget: The field's share of 1 / σ². The shares of one result add up to 1 at most.
        length: Its maximum norm. None stands for ``privacy.clip``.
        fill: Whether a shorter vector is scaled up to that norm.
    """

    budget: float
    length: float | None = 1
    fill: bool = False


@dataclass(frozen=True)
class PerRow:
    """Lets an array field leave its site under row-level differential privacy.

    The task itself must ensure that no row moves the field by more than 1.

    Attributes:
        budget: The field's share of 1 / σ². The shares of a run's results add up to 1 at most.
    """

    budget: float


def sign_fault(tensor: Tensor, rows: float) -> str | None:
    """Report a tensor with a negative entry. See `Check.fault`."""
    return "is negative" if (tensor < 0).any() else None


def class_counts_fault(counts: Tensor, rows: float) -> str | None:
    """Report C weighted counts by class that a site's rows cannot give. See `Check.fault`."""
    if (counts < 0).any() or counts.sum() > rows + rounding_slack(counts):
        return "has a negative count, or more rows than the site"
    return None


def rounding_slack(counts: Tensor) -> Tensor:
    """Return by how much rounding may raise a sum over the rows that these C counts cover."""
    return ROUNDING * (counts.sum() + 100)


def semidefinite_fault(matrices: Tensor, rows: float) -> str | None:
    """Report … × d × d matrices that cannot be sums of outer products. See `Check.fault`.

    Such sums are symmetric and positive semi-definite, up to rounding.
    """
    matrices = matrices.to(torch.float64, copy=True)
    diagonals = matrices.diagonal(dim1=-2, dim2=-1)
    tolerance = ROUNDING * (diagonals.sum(-1, keepdim=True).abs() + 10)
    asymmetry = (matrices - matrices.mT).abs_().amax(-1)
    if (asymmetry > tolerance).any():
        return "is not symmetric"
    diagonals.add_(tolerance)  # a view, so a semi-definite matrix becomes definite
    if torch.linalg.cholesky_ex(matrices).info.any():
        return "is not positive semi-definite"
    return None


NON_NEGATIVE = Check(sign_fault)
SEMIDEFINITE = Check(semidefinite_fault)


def _validator(is_valid: Callable[[Any, Any], bool], bound: str) -> pydantic.AfterValidator:
    """Return a validator that compares a value with a number from `Task.checked_values`.

    Args:
        is_valid: Takes the value and that number.
        bound: Which number: "rows" for the site's rows, or "classes".
    """

    def validate(value: Any, info: pydantic.ValidationInfo) -> Any:
        assert info.context
        if not is_valid(value, info.context[bound]):
            raise ValueError
        return value

    return pydantic.AfterValidator(validate)


BY_CLASS = _validator(lambda values, classes: len(values) == classes, "classes")
"""Declares a list as having one entry for each class."""

Count = Annotated[int, Field(strict=True, ge=0, le=2**40)]
RowCount = Annotated[Count, _validator(lambda count, rows: count <= rows, "rows")]
ClassIndex = Annotated[Count, _validator(lambda index, classes: index < classes, "classes")]
ClassCounts = Annotated[
    list[Count], BY_CLASS, _validator(lambda counts, rows: sum(counts) <= rows, "rows")
]
Number = Annotated[float, Field(strict=True, ge=-1e40, le=1e40)]
Share = Annotated[float, Field(strict=True, ge=0, le=1)]
