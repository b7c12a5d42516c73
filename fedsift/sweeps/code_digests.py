"""Hash the user's code, so that a sweep runs a cell again once its code has been edited.

The hashes are part of the cells' ids, so a change to how they are made needs a new sweep format.
"""

import hashlib
import re
import sys
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import joblib
import numpy as np

from fedsift.config import user_code

# The special methods that a class's hash includes. Python or a library writes most others.
_AUTHORED_METHODS = ("__init__", "__call__", "__getitem__", "__len__")


def reference_digest(name: str) -> str:
    """Hash the code that a setting names as ``package.module:name``.

    If it can be imported, the whole file of its module is hashed. For an object of a script or a
    notebook, only the object and what it uses are.
    """
    code = user_code.resolve("A sweep", name)
    module = sys.modules.get(name.partition(":")[0])
    is_importable = not re.search("[<#]", name)  # unlike a lambda, a local class or a partial
    if module and module.__name__ != "__main__" and is_importable and module.__file__:
        return hashlib.sha256(Path(module.__file__).read_bytes()).hexdigest()
    return code_digest(code)


def code_digest(code: Any) -> str:
    """Hash a function, class or object by what it does, so that editing it changes the hash."""
    return str(joblib.hash(_hashable(code, {})))


def _hashable(value: Any, seen: dict[int, Any]) -> Any:
    """Reduce a value to plain data, following what it uses as far as installed code.

    ``seen`` has the objects visited so far. It ends cycles, and keeps their ids from being reused.
    """
    if isinstance(value, str | bytes | int | float | None):
        return value
    if id(value) in seen:
        return None
    seen[id(value)] = value
    follow = partial(_hashable, seen=seen)
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, follow(value.co_consts)
    if isinstance(value, partial):
        return follow([value.func, value.args, value.keywords])
    if isinstance(value, type | FunctionType) and user_code.is_installed(value.__module__ or ""):
        return value.__module__, value.__qualname__
    if isinstance(value, FunctionType):
        return follow(_function_parts(value))
    if isinstance(value, type):
        members = {name: member for name, member in vars(value).items() if _is_authored(name)}
        return follow([value.__bases__, members, repr(getattr(value, "model_fields", None))])
    if isinstance(value, Mapping):
        return [(str(name), follow(item)) for name, item in value.items()]
    if isinstance(value, list | tuple):
        return list(map(follow, value))
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if hasattr(value, "__array__"):
        return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    wrapped = getattr(value, "__func__", None) or getattr(value, "fget", None)
    if wrapped:  # a method or a property
        return follow(wrapped)
    return follow([type(value), _public_attributes(value)])


def _function_parts(function: FunctionType) -> list[Any]:
    """Return a function's code and defaults, and the closure and globals that it uses."""
    names = _names_used(function.__code__)
    used = {name: function.__globals__[name] for name in names if name in function.__globals__}
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, closure, used]


def _names_used(code: CodeType) -> list[str]:
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += _names_used(constant)
    return names


def _public_attributes(value: Any) -> dict[str, Any]:
    """Return an object's public attributes, without cached ones. A module counts as having none."""
    if isinstance(value, ModuleType):
        return {}
    attributes = {}
    for name, attribute in getattr(value, "__dict__", {}).items():
        is_cached = isinstance(getattr(type(value), name, None), cached_property)
        if not name.startswith("_") and not is_cached:
            attributes[name] = attribute
    return attributes


def _is_authored(name: str) -> bool:
    """Say whether a class's author, and not Python or pydantic, is likely to have set this."""
    return name in _AUTHORED_METHODS or not name.startswith(("__", "_abc", "model_"))
