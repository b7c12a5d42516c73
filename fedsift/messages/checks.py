"""What makes an answer sound. A name means the same in every message, so checks go by name."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from fedsift.messages.records import Figures, Shapes
from fedsift.methods.triangles import unpacked
from fedsift.models.network import State

_ROUNDING = 1e-4  # of a sum's size, and well above what float32 loses


class Unsound(ValueError):
    """An answer is not what was asked for. The message holds none of its values."""


def check_sums(sums: State, expects: Shapes, largest: float, partial: bool = False) -> None:
    """Check names, shapes, types and sizes. A ``partial`` sum of several sites is in integers."""
    if different := sums.keys() ^ expects.keys():
        raise Unsound(f"{min(different)[:80]!r} is missing or was not asked for")
    kind = torch.int64 if partial else torch.float32
    for name, tensor in sums.items():
        if list(tensor.shape) != expects[name]:
            raise Unsound(f"{name} has shape {list(tensor.shape)}, not {expects[name]}")
        if tensor.dtype != kind:
            raise Unsound(f"{name} has type {tensor.dtype}, not {kind}")
        if not partial and tensor.numel() and not _is_within(tensor, largest):
            raise Unsound(f"{name} holds NaN, or a value too large to sum")


def _is_within(tensor: Tensor, largest: float) -> bool:
    least, most = tensor.aminmax()
    return -largest <= float(least) and float(most) <= largest


def check_moments(sums: State, rows: float, unit: float = 1.0) -> None:
    """Check that counts and sums of outer products are ones that so many rows could give."""
    for name, tensor in sums.items():
        kind = name.rpartition(".")[2]
        if (
            kind in ("counts", "squares", "likeness", "pairs", "expected", "unsure")
            and (tensor < 0).any()
        ):
            raise Unsound(f"{name} is negative")
        if kind in ("scatters", "gram", "triangles"):
            matrices = unpacked(tensor) if kind == "triangles" else tensor
            _check_semidefinite(name, matrices.double() / unit)
    if "moments.counts" in sums:  # of features with unit length, so a trace is at most its count
        counts = sums["moments.counts"] / unit
        slack = _ROUNDING * (counts.sum() + 100)
        if counts.sum() > rows + slack:
            raise Unsound("moments.counts has more rows than the site")
        if (_traces(unpacked(sums["moments.triangles"] / unit)) > counts + slack).any():
            raise Unsound("moments.triangles is too large for its counts")


def _traces(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=-2, dim2=-1).sum(-1)


def _check_semidefinite(name: str, matrices: Tensor) -> None:
    slack = _ROUNDING * (_traces(matrices).abs() + 10)[..., None]
    if ((matrices - matrices.mT).abs_().amax(-1) > slack).any():
        raise Unsound(f"{name} is not symmetric")
    matrices.diagonal(dim1=-2, dim2=-1).add_(slack)
    if torch.linalg.cholesky_ex(matrices).info.any():
        raise Unsound(f"{name} is not positive semi-definite")


def _is_number(value: Any, least: float = -1e30, most: float = 1e30) -> bool:
    return isinstance(value, int | float) and least <= value <= most


def _is_count(value: Any, most: float) -> bool:
    return type(value) is int and 0 <= value <= most


def _are_counts(values: Any, most: float) -> bool:
    return isinstance(values, list) and all(_is_count(value, most) for value in values)


def _are_confusions(values: Any, rows: int, classes: int) -> bool:
    triples = _are_counts(values, math.inf) and len(values) % 3 == 0
    return triples and _are_counts(values[::3] + values[1::3], classes - 1) and len(values) < 100


Rule = Callable[[Any, int, int], bool]
"""Takes a figure, and the numbers of the site's rows and of the classes."""

_ROW_COUNTS = "rows labelled relabel review fill no_evidence stopping_rows stopping_right"

FIGURES: dict[str, Rule] = {
    **dict.fromkeys(_ROW_COUNTS.split(), lambda v, rows, _: _is_count(v, rows)),
    **dict.fromkeys(
        ("loss", "stopping_loss", "agreement", "dimension"), lambda v, *_: _is_number(v)
    ),
    **dict.fromkeys(
        ("disagreement", "estimated_noise", "noise"), lambda v, *_: _is_number(v, 0, 1)
    ),
    "squares": lambda v, *_: _is_number(v, 0),
    "temperature": lambda v, *_: _is_number(v, 1e-30),
    "weight": lambda v, *_: _is_number(v, 0.01, 100),
    "ended": lambda v, *_: isinstance(v, bool),
    "counts": lambda v, rows, c: _are_counts(v, rows) and len(v) == c and sum(v) <= rows,
    "losses": lambda v, _, c: isinstance(v, list) and len(v) == c and all(map(_is_number, v)),
    "confusions": _are_confusions,
    "set_classes": lambda v, _, c: _are_counts(v, c - 1),
    "set_sizes": lambda v, _, c: _are_counts(v, c) and all(v),
    "set_rows": lambda v, rows, _: _are_counts(v, rows) and sum(v) <= rows,
}


def check_figures(figures: Figures, tells: Iterable[str], rows: int, classes: int) -> None:
    if missing := set(tells) - figures.keys():
        raise Unsound(f"{min(missing)} is missing")
    for name, figure in figures.items():
        if name not in FIGURES:
            raise Unsound(f"{name[:80]!r} was not asked for")
        if not FIGURES[name](figure, rows, classes):
            raise Unsound(f"{name} is not a possible value, for a site of {rows:,} rows")
    sizes = figures.get("set_sizes", [])
    listed = len(figures.get("set_rows", [])), len(figures.get("set_classes", []))
    if listed != (len(sizes), sum(sizes)):
        raise Unsound("its candidate sets do not add up")
