"""Choosing where tensors live, and making arithmetic there repeat bit for bit."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal

import numpy as np
import torch

from fedsift.core.errors import InputError


def choose_device(wanted: str) -> Literal["cpu", "cuda"]:
    """Resolve the ``device`` key on this machine."""
    available = wanted != "cpu" and torch.cuda.is_available()
    if wanted == "cuda" and not available:
        raise InputError("device=cuda, but PyTorch finds no CUDA device here. Use device=cpu.")
    return "cuda" if available else "cpu"


def has_bfloat16(device: str) -> bool:
    """Say whether the hardware multiplies in bfloat16. Where that is emulated, it is slower."""
    if device == "cuda":
        return torch.cuda.get_device_capability() >= (8, 0)
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


@contextmanager
def seeded(rng: np.random.Generator, device: str = "cpu") -> Iterator[None]:
    """Let torch's layers, which draw from its global generator, follow a keyed one for a while."""
    seed = int(rng.integers(2**63))
    with torch.random.fork_rng(devices=[0] if device == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device == "cuda":
            torch.cuda.manual_seed(seed)
        yield


@contextmanager
def one_thread() -> Iterator[None]:
    """Have PyTorch use one thread, because the way threads split a sum changes its last bits."""
    threads, deterministic = torch.get_num_threads(), torch.backends.cudnn.deterministic
    torch.set_num_threads(1)
    torch.backends.cudnn.deterministic = True
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.backends.cudnn.deterministic = deterministic


@cache
def _thread_pools() -> Any:
    import scipy.linalg  # noqa: F401  (its BLAS is found only once it is loaded)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@contextmanager
def repeatable() -> Iterator[None]:
    """Have NumPy and SciPy use one thread too."""
    with one_thread(), _thread_pools().limit(limits=1, user_api="blas"):
        yield
