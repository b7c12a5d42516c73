"""A task is a function that runs at a site. Its annotations declare all that comes and goes.

For example::

    @dataclass(frozen=True)
    class Width:
        width: int

    @dataclass(frozen=True)
    class RowSums:
        sums: Annotated[Tensor, Shape("width")]
        rows: RowCount

    @task
    def mean_row(context: TaskContext, request: Width) -> RowSums:
        rows = context.site.rows
        return RowSums(rows.sum(0), len(rows))

The server runs it with `Federation.sum` or `Federation.gather`.

The request is a dataclass of arrays and plain values, or None. The result is a dataclass, a
pydantic model or None. A result's fields with a `Shape` or a `Like` are its *arrays*, which are
summed over the sites. The others are its *values*, which the server gets from each site.
`core.result_fields` has the annotations for both.
"""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar, get_type_hints

import pydantic
import torch
from pydantic import BaseModel
from torch import Tensor

from fedsift.core.result_fields import Check, Like, Shape, Shapes
from fedsift.core.tensors import Tensors, add_prefix, flatten_tensors, on_cpu, strip_prefix

Q = TypeVar("Q")  # a request
R = TypeVar("R")  # a result
M = TypeVar("M")  # a mark: an annotation on a result's field

FieldValues = dict[str, Any]
"""The fields of a result that are not arrays, by name."""

_FIELD_FAULTS = {"missing": "is missing", "extra_forbidden": "was not asked for"}
_MAX_NAME_LENGTH = 80  # in a message, as a faulty site may have chosen the name


class InvalidResult(ValueError):
    """A result is not what its type declares. The message holds none of its values."""


class Task(Generic[Q, R]):
    """A function that runs at a site, with the means to send and check its result.

    Make one with the decorator `task`.

    Attributes:
        run: The function. It takes a context and a request, and returns a result.
        name: The function's name, by which the server asks for it.
        context_type: The type of its first argument, which tells the node what to pass.
        request_type: The type of its second argument.
        result_type: The type that it returns.
        run_cohort: A form that serves many sites at once, if `for_cohorts` has registered one.
    """

    def __init__(self, run: Callable[[Any, Q], R]) -> None:
        self.run = run
        self.name = run.__name__
        self.run_cohort: Callable[[list[Any], Q], list[R]] | None = None

        hints = get_type_hints(run)
        if len(hints) != 3:
            raise TypeError(f"The task {self.name} must annotate its context, request and result.")
        self.context_type, self.request_type, self.result_type = hints.values()
        for name, hint in self._field_hints.items():
            if hint in (Tensor, Tensors):
                raise TypeError(f"{self.name}: the result's {name} needs a Shape or a Like.")

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cached `values_type`.

        A task that a script defines travels to Ray by value, which breaks pydantic 2.11's models.
        """
        return {name: value for name, value in vars(self).items() if name != "values_type"}

    def for_cohorts(self, run: Callable[[list[Any], Q], list[R]]) -> None:
        """Register, as a decorator, a form of the task that serves many sites at once.

        It takes a list of contexts, and returns a result for each. The first result's arrays must
        be the sum over all those sites. The node ignores the arrays of the others.
        """
        self.run_cohort = run

    # What the result's type declares

    def marks(self, kind: type[M] | tuple[type[M], ...]) -> dict[str, M]:
        """Return the annotations of this kind on the result's fields, by the field's name."""
        marks = {}
        for name, hint in self._field_hints.items():
            for mark in getattr(hint, "__metadata__", ()):
                if isinstance(mark, kind):
                    marks[name] = mark
        return marks

    @cached_property
    def arrays(self) -> dict[str, Any]:
        """The result's array fields, each with its `Shape` or `Like`."""
        return self.marks((Shape, Like))

    @cached_property
    def values_type(self) -> type[BaseModel]:
        """A pydantic model of the result's other fields."""
        result_type = self.result_type
        if issubclass(result_type, BaseModel):
            return result_type  # type: ignore[no-any-return]
        definitions: dict[str, Any] = {}
        if self._field_hints:
            for field in fields(result_type):
                if field.name not in self.arrays:
                    default = ... if field.default is MISSING else field.default
                    definitions[field.name] = (self._field_hints[field.name], default)
        settings = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)
        return pydantic.create_model(self.name, __config__=settings, **definitions)

    def shapes(self, request: Q, classes: int) -> Shapes:
        """Return the names and shapes of the tensors that a site must send for this request."""
        shapes: Shapes = {}
        for field, mark in self.arrays.items():
            shapes.update(mark.shapes(field, request, classes))
        return shapes

    @cached_property
    def _field_hints(self) -> dict[str, Any]:
        """The annotated types of the result's fields. It is empty unless that is a dataclass."""
        result_type: Any = self.result_type
        if not is_dataclass(result_type):
            return {}
        return get_type_hints(result_type, include_extras=True)

    # From a result to what is sent, and back

    def split(self, result: R) -> tuple[Tensors, FieldValues]:
        """Return a result's arrays as named float32 tensors on the CPU, and its values."""
        return on_cpu(self.terms(result)), self.values(result)

    def join(self, tensors: Tensors, values: FieldValues) -> R:
        """Build a result from its tensors and values, undoing `split`."""
        arrays = {field: _field_value(field, tensors) for field in self.arrays}
        result: R = self.result_type(**arrays, **values)
        return result

    def tensors(self, result: R) -> Tensors:
        """Return a result's arrays as tensors named ``field``, or ``field.key`` for a dict."""
        arrays: dict[str, Any] = {}
        for field in self.arrays:
            value = getattr(result, field)
            if isinstance(value, Mapping):
                arrays.update(add_prefix(field, value))
            else:
                arrays[field] = value
        return {name: torch.as_tensor(array) for name, array in arrays.items()}

    def terms(self, result: R) -> Tensors:
        """Return `tensors` as terms for a sum: in float32, on the devices where they are."""
        return {name: tensor.detach().float() for name, tensor in self.tensors(result).items()}

    def values(self, result: R) -> FieldValues:
        """Return the fields of a result that are not arrays, as plain Python values."""
        if isinstance(result, BaseModel):
            return result.model_dump(mode="json")
        if not result:
            return {}
        values = {}
        for name, value in vars(result).items():
            if name not in self.arrays:
                values[name] = value.tolist() if hasattr(value, "tolist") else value
        return values

    # Checks

    def checked_values(self, values: FieldValues, rows: int, classes: int) -> FieldValues:
        """Validate a site's values, and return them with their declared types.

        Args:
            values: What the site has sent.
            rows: The site's number of rows, which bounds its counts.
            classes: The number of classes.

        Raises:
            InvalidResult: A value is missing, unexpected or impossible.
        """
        bounds = {"rows": rows, "classes": classes}
        try:
            return dict(self.values_type.model_validate(values, context=bounds))
        except pydantic.ValidationError as error:
            raise InvalidResult(_describe_first_fault(error)) from None

    def check_contents(self, tensors: Tensors, rows: float, unit: float = 1) -> None:
        """Apply each field's `Check` to a result's tensors, or to a sum of several.

        Args:
            tensors: Named as by `tensors`. A field that is absent is skipped.
            rows: The number of rows behind them.
            unit: The value that stands for 1, if they are in fixed point.

        Raises:
            InvalidResult: A check has found a fault.
        """
        for field, check in self.marks(Check).items():
            unscaled = tensors_of_field(field, tensors)
            if not unscaled:
                continue
            scaled = {name: tensor / unit for name, tensor in unscaled.items()}
            fault = check.fault(_field_value(field, scaled), rows)
            if fault:
                raise InvalidResult(f"{field} {fault}")


task = Task
"""The decorator that makes a function a `Task`."""


def tensors_of_field(field: str, tensors: Tensors) -> Tensors:
    """Return those of a result's tensors that belong to one field, under their full names."""
    return {name: tensor for name, tensor in tensors.items() if name.partition(".")[0] == field}


def check_tensors(tensors: Tensors, shapes: Shapes, largest: float, partial: bool = False) -> None:
    """Check the names, shapes, types and magnitudes of the tensors that a site sends.

    Args:
        tensors: The tensors, on any devices.
        shapes: Those expected, from `Task.shapes`.
        largest: The maximum magnitude of a value.
        partial: Whether they are several sites' `ExactSum.partial`. That is in integers, and its
            magnitudes are not checked.

    Raises:
        InvalidResult: A tensor is missing, unexpected or malformed.
    """
    mismatched = tensors.keys() ^ shapes.keys()
    if mismatched:
        name = min(mismatched)[:_MAX_NAME_LENGTH]
        raise InvalidResult(f"{name!r} is missing or was not asked for")
    dtype = torch.int64 if partial else torch.float32
    for name, tensor in tensors.items():
        if list(tensor.shape) != shapes[name]:
            raise InvalidResult(f"{name} has shape {list(tensor.shape)}, not {shapes[name]}")
        if tensor.dtype != dtype:
            raise InvalidResult(f"{name} has type {tensor.dtype}, not {dtype}")
    if not partial:
        _check_magnitudes(tensors, largest)


def _check_magnitudes(tensors: Tensors, largest: float) -> None:
    # Those on a GPU are first checked as one vector, so as to wait for it only once.
    on_gpu = [tensor for tensor in tensors.values() if tensor.is_cuda]
    if on_gpu and _is_bounded(flatten_tensors(on_gpu), largest):
        tensors = {name: tensor for name, tensor in tensors.items() if not tensor.is_cuda}
    for name, tensor in tensors.items():
        if not _is_bounded(tensor, largest):
            raise InvalidResult(f"{name} holds NaN, or a value too large to sum")


def _is_bounded(tensor: Tensor, largest: float) -> bool:
    """Say whether all values lie within ±``largest``. NaN does not."""
    if not tensor.numel():
        return True
    minimum, maximum = tensor.aminmax()
    return -largest <= float(minimum) <= float(maximum) <= largest


def _field_value(field: str, tensors: Tensors) -> Tensor | Tensors:
    """Return one field as a result holds it: a tensor, or a dict of them."""
    if field in tensors:
        return tensors[field]
    return strip_prefix(field, tensors)


def _describe_first_fault(error: pydantic.ValidationError) -> str:
    """Name the first invalid field and its fault. Pydantic's own message would quote the value."""
    details = error.errors()[0]
    name, *inner_path = details["loc"] or ["the result"]
    fault = "is not a possible value"
    if not inner_path:
        fault = _FIELD_FAULTS.get(details["type"], fault)
    return f"{str(name)[:_MAX_NAME_LENGTH]} {fault}"
