"""NumPy's own handling of floating-point errors, which a calling program may have changed."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


@contextmanager
def default_numpy_errors() -> Iterator[None]:
    """Give `numpy.seterr` its defaults for a while, so that an underflow does not raise."""
    with np.errstate(divide="warn", over="warn", under="ignore", invalid="warn"):
        yield
