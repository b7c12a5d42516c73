"""NumPy's own handling of floating-point errors, which a calling program may have changed."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def default_numpy_errors() -> Iterator[None]:
    """Give `numpy.seterr` its defaults for a while, so that an underflow does not raise."""
    numpy = sys.modules.get("numpy")
    if numpy is None:  # then nobody has changed them, and a refusal should not wait for it
        yield
        return
    with numpy.errstate(divide="warn", over="warn", under="ignore", invalid="warn"):
        yield
