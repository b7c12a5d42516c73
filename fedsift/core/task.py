"""A task is a function that runs at a site. Its annotations say all that comes and goes.

    @task
    def mean_row(context: TaskContext, request: Width) -> RowSums: ...

The request is a dataclass of arrays and plain values, or None. The result is a dataclass, a
pydantic model or None. A result's fields with a `Shape` or a `Like` are its *arrays*, which are
summed over the sites. The others are its *values*, which the server gets from each site.
"""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, fields, is_dataclass
from functools import cached_property
from operator import attrgetter
from typing import Annotated, Any, Generic, TypeVar, get_type_hints

import pydantic
import torch
from pydantic import BaseModel, Field
from torch import Tensor

from fedsift.core.tensors import Tensors, add_prefix, joined, on_cpu, strip_prefix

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
    """Under differential privacy for sites, only array fields with this mark leave a site."""

    budget: float  # its share of 1 / σ²; the shares of one result add up to 1 at most
    length: float | None = 1  # the most that it may have; None is ``privacy.clip``
    fill: bool = False  # whether a shorter vector is lengthened to that


@dataclass(frozen=True)
class PerRow:
    """The same for rows. The task must see to it that no row moves the field by more than 1."""

    budget: float  # its share of 1 / σ²; the shares of a run's results add up to 1 at most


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


def _holds(rule: Callable[[Any, Any], bool], bound: str) -> pydantic.AfterValidator:
    """``bound`` is "rows", those of the site, or "classes"."""

    def validate(value: Any, info: pydantic.ValidationInfo) -> Any:
        assert info.context
        if not rule(value, info.context[bound]):
            raise ValueError
        return value

    return pydantic.AfterValidator(validate)


NON_NEGATIVE, SEMIDEFINITE = Check(negative), Check(indefinite)
BY_CLASS = _holds(lambda values, classes: len(values) == classes, "classes")

Count = Annotated[int, Field(strict=True, ge=0, le=2**40)]
RowCount = Annotated[Count, _holds(lambda count, rows: count <= rows, "rows")]
ClassIndex = Annotated[Count, _holds(lambda index, classes: index < classes, "classes")]
ClassCounts = Annotated[list[Count], BY_CLASS, _holds(lambda n, rows: sum(n) <= rows, "rows")]
Number = Annotated[float, Field(strict=True, ge=-1e40, le=1e40)]
Share = Annotated[float, Field(strict=True, ge=0, le=1)]


Q = TypeVar("Q")
R = TypeVar("R")
M = TypeVar("M")
Values = dict[str, Any]
_FAULTS = {"missing": "is missing", "extra_forbidden": "was not asked for"}


class Task(Generic[Q, R]):
    def __init__(self, run: Callable[[Any, Q], R]) -> None:
        self.run, self.name = run, run.__name__
        if len(hints := get_type_hints(run)) != 3:
            raise TypeError(f"The task {self.name} must annotate its context, request and result.")
        self.context_type, self.request_type, self.result_type = hints.values()
        for name, hint in self._hints.items():
            if hint in (Tensor, Tensors):
                raise TypeError(f"{self.name}: the result's {name} needs a Shape or a Like.")
        self.run_cohort: Callable[[list[Any], Q], list[R]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A script's task travels to Ray by value, which breaks pydantic 2.11's models."""
        return {name: value for name, value in vars(self).items() if name != "values_type"}

    def for_cohorts(self, run: Callable[[list[Any], Q], list[R]]) -> None:
        """Decorate what serves many sites at once. Each result holds the sum of all arrays."""
        self.run_cohort = run

    @cached_property
    def _hints(self) -> dict[str, Any]:
        result: Any = self.result_type
        return get_type_hints(result, include_extras=True) if is_dataclass(result) else {}

    def marks(self, kind: type[M] | tuple[type[M], ...]) -> dict[str, M]:
        """Return the result's fields that are annotated with such a mark, and the marks."""
        marks = {name: getattr(hint, "__metadata__", ()) for name, hint in self._hints.items()}
        return {name: m for name, found in marks.items() for m in found if isinstance(m, kind)}

    @cached_property
    def arrays(self) -> dict[str, Any]:
        """The array fields, each with its `Shape` or `Like`."""
        return self.marks((Shape, Like))

    @cached_property
    def values_type(self) -> type[BaseModel]:
        """The model of the result's other fields."""
        if issubclass(result := self.result_type, BaseModel):
            return result  # type: ignore[no-any-return]
        own = [f for f in fields(result) if f.name not in self.arrays] if self._hints else []
        defaults = {f.name: ... if f.default is MISSING else f.default for f in own}
        declared: dict[str, Any] = {name: (self._hints[name], d) for name, d in defaults.items()}
        settings = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)
        return pydantic.create_model(self.name, __config__=settings, **declared)

    def shapes(self, request: Q, classes: int) -> Shapes:
        """Return the tensors that each site is to send for a request."""
        found = (mark.shapes(field, request, classes) for field, mark in self.arrays.items())
        return {name: shape for shapes in found for name, shape in shapes.items()}

    def split(self, result: R) -> tuple[Tensors, Values]:
        """Return a result's arrays as named float32 tensors, and its values."""
        return on_cpu(self.terms(result)), self.values(result)

    def terms(self, result: R) -> Tensors:
        """Return a result's arrays as named float32 tensors, on the devices where they are."""
        return {name: tensor.detach().float() for name, tensor in self.tensors(result).items()}

    def values(self, result: R) -> Values:
        if isinstance(result, BaseModel):
            return result.model_dump(mode="json")
        own = {n: v for n, v in vars(result).items() if n not in self.arrays} if result else {}
        return {name: v.tolist() if hasattr(v, "tolist") else v for name, v in own.items()}

    def tensors(self, result: R) -> Tensors:
        """Return its arrays, named ``field``, or ``field.name`` where a field has several."""
        found: dict[str, Any] = {}
        for field in self.arrays:
            array = getattr(result, field)
            found |= add_prefix(field, array) if isinstance(array, Mapping) else {field: array}
        return {name: torch.as_tensor(array) for name, array in found.items()}

    def join(self, tensors: Tensors, values: Values) -> R:
        """Undo `split`."""
        arrays = {field: _field(field, tensors) for field in self.arrays}
        result: R = self.result_type(**arrays, **values)
        return result

    def checked_values(self, values: Values, rows: int, classes: int) -> Values:
        """Return a site's values with their declared types, or raise `InvalidResult`."""
        try:
            bounds = {"rows": rows, "classes": classes}
            return dict(self.values_type.model_validate(values, context=bounds))
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            name, *inside = first["loc"] or ["the result"]
            fault = _FAULTS.get("" if inside else first["type"], "is not a possible value")
            raise InvalidResult(f"{str(name)[:80]} {fault}") from None

    def check_contents(self, tensors: Tensors, rows: float, unit: float = 1) -> None:
        """Apply the fields' `Check`s to a sum over this many rows, in which ``unit`` is 1."""
        for field, check in self.marks(Check).items():
            own = {name: tensor / unit for name, tensor in of_field(field, tensors).items()}
            if own and (fault := check.fault(_field(field, own), rows)):
                raise InvalidResult(f"{field} {fault}")


task = Task  # as a decorator


def of_field(field: str, tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if name.partition(".")[0] == field}


def _field(name: str, tensors: Tensors) -> Tensor | Tensors:
    return tensors[name] if name in tensors else strip_prefix(name, tensors)


def check_tensors(tensors: Tensors, shapes: Shapes, largest: float, partial: bool = False) -> None:
    """Check names, shapes, types and sizes. A ``partial`` sum of several sites is in integers."""
    if different := tensors.keys() ^ shapes.keys():
        raise InvalidResult(f"{min(different)[:80]!r} is missing or was not asked for")
    kind = torch.int64 if partial else torch.float32
    for name, tensor in tensors.items():
        if list(tensor.shape) != shapes[name]:
            raise InvalidResult(f"{name} has shape {list(tensor.shape)}, not {shapes[name]}")
        if tensor.dtype != kind:
            raise InvalidResult(f"{name} has type {tensor.dtype}, not {kind}")
    if partial:
        return
    on_gpu = [tensor for tensor in tensors.values() if tensor.is_cuda]
    unchecked = tensors
    if on_gpu and _is_bounded(joined(on_gpu), largest):  # which waits for the GPU only once
        unchecked = {name: tensor for name, tensor in tensors.items() if not tensor.is_cuda}
    for name, tensor in unchecked.items():
        if not _is_bounded(tensor, largest):
            raise InvalidResult(f"{name} holds NaN, or a value too large to sum")


def _is_bounded(tensor: Tensor, largest: float) -> bool:
    if not tensor.numel():
        return True
    minimum, maximum = tensor.aminmax()
    return -largest <= float(minimum) <= float(maximum) <= largest
