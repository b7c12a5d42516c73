"""Hash a function, class or object by what it does, so that editing it makes a cell a new one."""

import sys
from collections.abc import Mapping
from functools import cached_property, partial
from types import CodeType, FunctionType
from typing import Any

import joblib
import numpy as np

from fedsift.config.user_code import is_installed


def code_digest(code: Any) -> str:
    return str(joblib.hash(_parts(code, {})))


def _parts(value: Any, seen: dict[int, Any]) -> Any:
    """Follow its attributes, and the globals and closures that it uses, up to installed code."""
    if isinstance(value, str | bytes | int | float | None):
        return value
    if id(value) in seen:
        return None
    seen[id(value)], parts = value, partial(_parts, seen=seen)
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, parts(value.co_consts)
    if isinstance(value, partial):
        return parts([value.func, value.args, value.keywords])
    if isinstance(value, type | FunctionType) and is_installed(value.__module__ or ""):
        return value.__module__, value.__qualname__
    if isinstance(value, FunctionType):
        used = {n: value.__globals__[n] for n in _names(value.__code__) if n in value.__globals__}
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        return parts([value.__code__, value.__defaults__, value.__kwdefaults__, closure, used])
    if isinstance(value, type):
        own = {name: each for name, each in vars(value).items() if not _is_made(name)}
        return parts([value.__bases__, own, repr(getattr(value, "model_fields", None))])
    if isinstance(value, Mapping):
        return [(str(name), parts(each)) for name, each in value.items()]
    if isinstance(value, list | tuple):
        return list(map(parts, value))
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if hasattr(value, "__array__"):
        return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    if wrapped := getattr(value, "__func__", None) or getattr(value, "fget", None):
        return parts(wrapped)
    attributes = {} if isinstance(value, type(sys)) else getattr(value, "__dict__", {})
    cached = {n for n in attributes if isinstance(getattr(type(value), n, None), cached_property)}
    own = {n: each for n, each in attributes.items() if not n.startswith("_") and n not in cached}
    return parts([type(value), own])


def _names(code: CodeType) -> list[str]:
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each))
    return [*code.co_names, *inner]


def _is_made(name: str) -> bool:
    """Whether Python or pydantic, and not the author, is likely to have set this attribute."""
    return name.startswith(("__", "_abc", "model_")) and name not in (
        *("__init__", "__call__", "__getitem__", "__len__"),
    )
