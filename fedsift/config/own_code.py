"""The user's own classes and functions, which settings name as ``package.module:name``.

All such code is reached through `resolve`, so `only` is all that a deployed site needs to keep a
server from naming any.
"""

import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from importlib import invalidate_caches
from pathlib import Path
from pkgutil import resolve_name
from types import FrameType
from typing import Any

from fedsift.core.errors import InputError, Refusal

KEYS = ("model.name", "strategy.name", "trainer.name", "sites.trainers", "sites.partition")

_INSTALLED = tuple(sysconfig.get_paths()[kind] for kind in ("stdlib", "purelib", "platlib"))

GIVEN: dict[str, Any] = {}  # what came from Python, and may have no module to import it from
_packages: set[str] = set()  # of all that has been resolved
_allowed: ContextVar[frozenset[str] | None] = ContextVar("allowed", default=None)


def is_reference(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"(?!memory:|sites:)[\w.]+:[\w.<>#]+", name))


def references_in(settings: Mapping[str, Any]) -> list[str]:
    values = [settings.get(key) for key in KEYS]
    names = (n for v in values for n in (v.values() if isinstance(v, Mapping) else [v]))
    return sorted({str(name) for name in names if is_reference(name)})


def register(code: Any, taken: dict[str, Any]) -> str:
    """Return the name for a class or function. ``taken`` has those of the same call so far."""
    inner = code.func if isinstance(code, partial) else code
    name = plain = f"{inner.__module__}:{inner.__qualname__}"
    if inner is not code:  # the name alone would stand for other arguments
        name = f"{plain}#1"
    while taken.setdefault(name, code) is not code:
        name = f"{plain}#{len(taken) + 1}"
    GIVEN[name] = code
    return name


@contextmanager
def only(allowed: Iterable[str]) -> Iterator[None]:
    token = _allowed.set(frozenset(allowed))
    try:
        yield
    finally:
        _allowed.reset(token)


def resolve(key: str, name: str) -> Any:
    """Return what a name stands for. Its module is installed, or in the working directory."""
    if (allowed := _allowed.get()) is not None and name not in allowed:
        raise Refusal(f"it runs only the code that its manifest allows, and not {name}.")
    return load(key, name)


def value_of(key: str, name: str) -> Any:
    """Return the object of that name, or what it returns if it is a function."""
    return found() if callable(found := resolve(key, name)) else found


def load(key: str, name: str) -> Any:
    """Do the same for an entry point, which the machine's owner allowed by installing it."""
    module = name.partition(":")[0]
    _packages.add(module.partition(".")[0])
    if name in GIVEN:
        return GIVEN[name]
    if re.search("[<#]", name) or (module == "__main__" and not _is_in_main(name)):
        raise InputError(f"{key}: {name} came from Python, and cannot be imported. Give it again.")
    if module not in sys.modules:
        sys.path += {str(Path.cwd())} - {*sys.path}
        invalidate_caches()
    try:
        return resolve_name(name)
    except Exception as error:
        where = traceback_of(error) or f"{error}. Its module must be installed, or in {Path.cwd()}."
        raise InputError(f"{key}: cannot load {name}: {where}") from error


def is_loaded() -> bool:
    """Say whether this process has loaded any code that a setting or an entry point names."""
    return bool(_packages - {"fedsift"})


def _is_in_main(name: str) -> bool:
    return hasattr(sys.modules["__main__"], name.partition(":")[2].partition(".")[0])


def is_installed(module: str) -> bool:
    """Say whether a module is Python's, fedsift's or an installed library's."""
    file = getattr(sys.modules.get(module), "__file__", None)
    return module.partition(".")[0] == "fedsift" or (
        module != "__main__" and (file or _INSTALLED[0]).startswith(_INSTALLED)
    )


def _is_own(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "")
    return module.partition(".")[0] in _packages or not is_installed(module)


def traceback_of(error: BaseException) -> str:
    """Return the error with its traceback from the user's code on, if it passed through any."""
    step = error.__traceback__
    while step and not _is_own(step.tb_frame):
        step = step.tb_next
    if not (step or isinstance(error, SyntaxError)):
        return ""
    return "".join(traceback.format_exception(type(error), error, step)).strip()
