"""Sharing a process with a calling program: who started it, and its process-wide settings.

fedsift runs either as the ``fedsift`` command or as a library inside someone else's program. Only
the command's process is safe to fork. A forked child inherits locks and thread pools without their
threads, and in a caller's program, or once a user's code has run, nobody knows which exist.

This module imports neither NumPy nor PyTorch, so that a wrong setting is refused quickly.
"""

import multiprocessing
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_started_by_command = ContextVar("started_by_command", default=False)


@contextmanager
def as_command() -> Iterator[None]:
    """Mark the block as the ``fedsift`` command, unless another program has been running here."""
    is_fresh = threading.active_count() == 1 and "torch" not in sys.modules
    token = _started_by_command.set(is_fresh)
    try:
        yield
    finally:
        _started_by_command.reset(token)


def is_command() -> bool:
    """Say whether this process was started as the ``fedsift`` command."""
    return _started_by_command.get()


def is_ray_running() -> bool:
    """Say whether this program has started Ray already, without importing it."""
    ray = sys.modules.get("ray")
    return ray is not None and bool(ray.is_initialized())


@contextmanager
def default_numpy_errors() -> Iterator[None]:
    """Use NumPy's default handling of floating-point errors inside the block.

    A calling program may have changed `numpy.seterr`, so that a harmless underflow would raise.
    """
    numpy = sys.modules.get("numpy")
    if numpy is None:  # nobody has changed the defaults, so spare the time of importing it
        yield
        return
    with numpy.errstate(divide="warn", over="warn", under="ignore", invalid="warn"):
        yield


@contextmanager
def sigterm_interrupts() -> Iterator[None]:
    """Have SIGTERM raise `KeyboardInterrupt` inside the block.

    A job scheduler's request to stop then ends a run in good order, as Ctrl-C does. A handler that
    the calling program has installed stays in place. Nothing changes in a child of
    `multiprocessing` either, as its parent relies on SIGTERM to end it.
    """
    is_default = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    with sigterm_restored():
        if is_default and _in_main_thread() and multiprocessing.parent_process() is None:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
        yield


@contextmanager
def sigterm_restored() -> Iterator[None]:
    """Restore the handler of SIGTERM after the block."""
    handler = signal.getsignal(signal.SIGTERM)  # None, if it was not installed from Python
    try:
        yield
    finally:
        if handler is not None and _in_main_thread():
            signal.signal(signal.SIGTERM, handler)


def _in_main_thread() -> bool:
    """Say whether this is the main thread, which alone may install a signal handler."""
    return threading.current_thread() is threading.main_thread()
