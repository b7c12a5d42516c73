"""Choosing where tensors live, and making arithmetic there repeat bit for bit."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

from fedsift.errors import InputError


def choose_device(wanted: str) -> Literal["cpu", "cuda"]:
    """Resolve the ``device`` key on this machine."""
    available = wanted != "cpu" and torch.cuda.is_available()
    if wanted == "cuda" and not available:
        raise InputError("device=cuda, but PyTorch finds no CUDA device here. Use device=cpu.")
    return "cuda" if available else "cpu"


@contextmanager
def repeatable() -> Iterator[None]:
    """Compute on one thread, because the way threads split a sum changes its last bits."""
    threads, deterministic = torch.get_num_threads(), torch.backends.cudnn.deterministic
    torch.set_num_threads(1)
    torch.backends.cudnn.deterministic = True
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.backends.cudnn.deterministic = deterministic
