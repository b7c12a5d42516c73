"""SIGTERM as Ctrl-C, so that a job scheduler's request to stop ends a run in good order."""

import multiprocessing
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def sigterm_interrupts() -> Iterator[None]:
    """Have SIGTERM raise `KeyboardInterrupt` inside the block.

    A handler of the calling program's own stays in place. Nothing changes in a child of
    `multiprocessing` either, as its parent relies on SIGTERM to end it.
    """
    is_default = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    with sigterm_restored():
        if is_default and _in_main_thread() and multiprocessing.parent_process() is None:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
        yield


@contextmanager
def sigterm_restored() -> Iterator[None]:
    """After the block, handle SIGTERM as before it."""
    handler = signal.getsignal(signal.SIGTERM)  # None, if it was not installed from Python
    try:
        yield
    finally:
        if handler is not None and _in_main_thread():
            signal.signal(signal.SIGTERM, handler)


def _in_main_thread() -> bool:
    """Only that thread may install a handler."""
    return threading.current_thread() is threading.main_thread()
