"""Choosing where tensors live, and making arithmetic there repeat bit for bit."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Literal

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from fedsift.errors import InputError


def choose_device(wanted: str) -> Literal["cpu", "cuda"]:
    """Resolve the ``device`` key on this machine."""
    available = wanted != "cpu" and torch.cuda.is_available()
    if wanted == "cuda" and not available:
        raise InputError("device=cuda, but PyTorch finds no CUDA device here. Use device=cpu.")
    return "cuda" if available else "cpu"


@contextmanager
def seeded(rng: np.random.Generator, device: str = "cpu") -> Iterator[None]:
    """Let torch's layers, which draw from its global generator, follow a keyed one for a while."""
    seed = int(rng.integers(2**63))
    with torch.random.fork_rng(devices=[0] if device == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device == "cuda":
            torch.cuda.manual_seed(seed)
        yield


@cache
def _thread_pools() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  (its BLAS is found only once it is loaded)

    return ThreadpoolController()


@contextmanager
def repeatable() -> Iterator[None]:
    """Compute on one thread, because the way threads split a sum changes its last bits."""
    threads, deterministic = torch.get_num_threads(), torch.backends.cudnn.deterministic
    torch.set_num_threads(1)
    torch.backends.cudnn.deterministic = True
    try:
        with _thread_pools().limit(limits=1, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(threads)
        torch.backends.cudnn.deterministic = deterministic
