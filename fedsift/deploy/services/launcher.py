"""How ``fedsift deploy up`` starts a service: as a fork of itself where it can.

A new process spends seconds and half a gigabyte on importing PyTorch, pandas and Flower. So the
command imports them once, and forks each service, which shares that memory. A service inherits
nothing of another's, because the command reads no data and no key, and runs no code of a user's.
"""

import gc
import os
import runpy
import sys
from collections.abc import Iterable
from functools import partial
from importlib import import_module
from typing import IO

import psutil

from fedsift.core.process import is_command
from fedsift.deploy.services import processes

# What to import before forking each ``fedsift deploy`` service. It imports any other module itself.
SHARED_MODULES = {
    "superlink": ["fedsift.apps", "fedsift.deploy.services.executor", "httpcore"],
    "gate": ["fedsift.deploy.network.gate"],
    "submit": ["fedsift.deploy.services.submit"],
    "site": [
        "fedsift.deploy.services.site",
        "fedsift.deploy.inspection.data_check",
        # A site would import these later, in nearly every audit.
        "fedsift.strategies.sift.strategy",
        "httpcore",
        "scipy.optimize",
        "sklearn.ensemble",
        "sklearn.linear_model",
    ],
}


class Launcher:
    """Starts services.

    Args:
        environment: Variables to add to those of this process.
    """

    def __init__(self, environment: dict[str, str]) -> None:
        self._environment = environment
        self._forks = _can_fork()
        if self._forks:
            os.environ.update(environment)

    def start(self, command: list[str], log: IO[bytes] | None) -> psutil.Process:
        """Start a service's command. Its output goes to ``log``, or else to the terminal."""
        match command:
            case ["fedsift", "deploy", service, *_] if self._forks:
                preload(SHARED_MODULES[service])
                if service == "site":
                    _load_text_models()
                return processes.fork(partial(_run_fedsift, command), log)
            case _:
                return processes.start(command, self._environment, log)


def preload(modules: Iterable[str]) -> None:
    """Import modules for the processes that this one will fork."""
    gc.disable()  # It would take a third of the time, and find nothing.
    try:
        for module in modules:
            import_module(module)
    finally:
        gc.freeze()  # A child's collections would write to the shared pages, and so copy them.
        gc.enable()


def _load_text_models() -> None:
    """Have chardet load its 22 MB of models, which each site would load to read a text file."""
    import chardet  # after `preload`, which imports it more quickly

    chardet.detect(b"any,text")


def _can_fork() -> bool:
    """Say whether a fork of this process would behave as a new one does.

    Only the command's own process is safe to fork: see `core.process`. Flower reads its variables
    as it is imported, and among them is the one that turns its telemetry off.
    """
    return sys.platform == "linux" and is_command() and "flwr" not in sys.modules


def _run_fedsift(command: list[str]) -> None:
    """Do what ``python -m fedsift`` does."""
    sys.argv = command
    runpy.run_module("fedsift", run_name="__main__")
