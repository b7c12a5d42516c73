"""Whether this process is fedsift's own, which alone is safe to fork.

A forked child inherits locks and thread pools without their threads. In a caller's program, or
once a user's code has run, nobody knows which of those exist.
"""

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
