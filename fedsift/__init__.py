"""Train one model across sites with imperfect labels, and tell each site which labels to fix.

The names in ``__all__``, here and in `fedsift.deploy`, `fedsift.plugin`, `fedsift.flower` and
`fedsift.estimators`, are the whole Python interface. Other submodules are internal.

To read the code, start with `fedsift.api`. docs/architecture.md has a map of the packages.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from fedsift.core.errors import InputError, RunError

__all__ = ["InputError", "Run", "RunError", "audit", "load", "review", "run", "sweep"]

if TYPE_CHECKING:
    from fedsift.api import Run, audit, load, review, run, sweep
else:
    # `fedsift.api` is loaded on first use, so that the models can be imported where only PyTorch
    # is installed.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'fedsift' has no attribute {name!r}")
        return getattr(import_module("fedsift.api"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
