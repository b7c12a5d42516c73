"""Seed the process's global random generators for a block, and then restore them.

PyTorch's layers and users' code draw from these. Threads share them, and so take turns here.
"""

import os
import random
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

_lock = threading.RLock()


@contextmanager
def seeded_globals(seed: int, device: str = "cpu", only_torch: bool = False) -> Iterator[None]:
    """Seed the generators of PyTorch, NumPy and Python.

    Args:
        seed: From 0 to 2**63 - 1.
        device: With ``cuda``, the GPU's generator is seeded too.
        only_torch: Whether to leave those of NumPy and Python alone, which is quicker.
    """
    import torch  # which is slow to import

    with _lock, ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices=[0] if device == "cuda" else []))
        torch.default_generator.manual_seed(seed)
        if device == "cuda":
            torch.cuda.manual_seed(seed)
        if not only_torch:
            undo.callback(random.setstate, random.getstate())
            undo.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
            random.seed(seed)
            np.random.seed(seed % 2**32)  # noqa: NPY002
        yield


def _renew_lock() -> None:
    """A forked child lacks the thread that may have held the lock."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
