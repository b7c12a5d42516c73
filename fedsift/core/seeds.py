"""Random draws that depend on the run's seed alone.

fedsift's own code draws from `generator`, which gives each purpose, site and round a stream of its
own. So no draw depends on another, or on which worker serves a site. PyTorch's layers and users'
code draw from the process's global generators, which `seeded_globals` seeds for a block.
"""

import hashlib
import os
import random
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

_lock = threading.RLock()  # threads share the global generators, so they take turns


def generator(seed: int, purpose: str, site: str = "", round: int = 0) -> np.random.Generator:
    """Return a new generator for one purpose, at one site, in one round.

    The same arguments always give the same draws. So to reword a ``purpose`` changes results.
    """
    key = hashlib.sha256(f"{seed}\0{purpose}\0{round}\0{site}".encode()).digest()
    return np.random.default_rng(int.from_bytes(key))


@contextmanager
def seeded_globals(seed: int, device: str = "cpu", only_torch: bool = False) -> Iterator[None]:
    """Seed the global generators of PyTorch, NumPy and Python for a block, then restore them.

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
    """Replace the lock in a forked child, which lacks the thread that may have held it."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
