"""Unpack label cells that hold lists or records, as objects or as the text that programs write."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pandas as pd

from fedsift.core.errors import InputError
from fedsift.data.cells import BAR

_LISTS = (list, tuple, set, frozenset)
# [a, b], {a, b}, R's c(a, b), or (a, b).
_BRACKETED = re.compile(r"\[.*\]|\{.*\}|c\(.*\)|\(.*,.*\)")
# The start of a list of lists or records, [[ or [{, or of a record, {"key":.
_NESTED = re.compile(r"""[\[(]\s*[\[{(]|\{\s*['"][^'"]*['"]\s*:""")
# [0, 10) or (0, 10].
_HALF_OPEN_INTERVAL = re.compile(r"\[.*,.*\)|\(.*,.*\]")
# np.int64(3) or np.str_('a'). The value is captured.
_NUMPY_SCALAR = re.compile(r"""np\.\w+\(('[^']*'|"[^"]*"|[^()]*)\)""")
# Numbers or booleans as NumPy prints them, without commas.
_NUMBERS = re.compile(r"[\d\s.e+-]*|(?:\s*(?:True|False))+")


def unpacked_cells(cells: pd.Series, column: str) -> pd.Series:
    """Return the cells with each list or record among them `unpacked`."""
    if cells.dtype != object:
        return cells
    texts = [cell if isinstance(cell, str) else unpacked(cell, column) for cell in cells]
    return pd.Series(texts, cells.index, object)


def unpacked(cell: Any, column: str) -> Any:
    """Return a list of names as one text with bars between them, and any other cell as it is.

    A record whose only field is such a list, as Label Studio's ``choices``, stands for that list.

    Raises:
        InputError: For any other record, for a list of lists or records, and for bytes.
    """
    cell = _as_python(cell)
    if isinstance(cell, bytes):
        raise InputError(f"data.label: {column!r} holds neither names nor numbers.")
    if isinstance(cell, Mapping):
        fields = [_as_python(field) for field in cell.values()]
        if len(fields) != 1 or not isinstance(fields[0], _LISTS):
            raise _nested_error(column)
        cell = fields[0]
    if not isinstance(cell, _LISTS):
        return cell
    items = [_as_python(item) for item in cell]
    if any(isinstance(item, (*_LISTS, Mapping, bytes)) for item in items):
        raise _nested_error(column)
    return BAR.join("" if item is None else str(item) for item in items)


def unpacked_texts(cells: list[str], column: str) -> list[str | None]:
    """Return what `unpacked` would for each cell that spells a list, and None for the others.

    Intervals such as ``(0, 10]``, and words such as ``[deleted]``, are the names of classes.

    Args:
        cells: A column's distinct cells.
        column: Its name, for messages.
    """
    bracketed = [cell for cell in cells if _BRACKETED.fullmatch(cell)]
    has_intervals = any(map(_HALF_OPEN_INTERVAL.fullmatch, cells))
    if has_intervals or not any(map(_is_surely_a_list, bracketed)):
        return [None] * len(cells)
    lists = {cell: unpacked(_parsed(cell, column), column) for cell in bracketed}
    return [lists.get(cell) for cell in cells]


def _nested_error(column: str) -> InputError:
    """Return the refusal of cells with more structure than a list of names."""
    return InputError(
        f"data.label: {column!r} holds records or nested lists, such as several people's answers "
        "or spans of text. Give each row one class or a list of classes, or give each answer a "
        "row of its own."
    )


def _as_python(value: Any) -> Any:
    """Return a list or a number for an array or a tensor."""
    return value.tolist() if hasattr(value, "tolist") else value


def _without_brackets(cell: str) -> str:
    return cell.removeprefix("c")[1:-1]


def _is_surely_a_list(cell: str) -> bool:
    """Say whether brackets hold quoted or several items, or numbers, but no range like 1-5."""
    inside = _without_brackets(cell)
    if re.search("""^['"]|[,{]""", inside):
        return True
    is_range = re.fullmatch(r"[\d. ]+- ?[\d.]+", inside)
    return bool(_NUMBERS.fullmatch(inside)) and not is_range


def _parsed(cell: str, column: str) -> Any:
    """Read a list or a record in the notation of JSON, Python, NumPy, R or PostgreSQL."""
    cell = _NUMPY_SCALAR.sub(r"\1", cell)
    inside = _without_brackets(cell).strip()
    is_nested = _NESTED.match(cell)
    is_quoted = inside.startswith(("'", '"'))
    if not (is_nested or is_quoted):  # the items stay text, so that 250.10 keeps its last digit
        items = inside.split() if _NUMBERS.fullmatch(inside) else inside.split(",")
        return [item.strip(" '\"") for item in items if item.strip() != "None"]

    if not is_nested:
        cell = f"[{inside}]"
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with_commas = re.sub(r"""(['"])\s+(['"])""", r"\1, \2", cell)  # NumPy prints none
    with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return ast.literal_eval(with_commas)
    if is_nested:
        raise _nested_error(column)
    return [item.strip(" '\"") for item in inside.split(",")]
