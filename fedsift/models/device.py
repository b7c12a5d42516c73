"""Choosing where tensors live, and making arithmetic there repeat bit for bit."""

import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch

from fedsift.config import user_code
from fedsift.core.errors import InputError, first_line
from fedsift.core.seeds import seeded_globals
from fedsift.models.pinning import CUBLAS_WORKSPACE, pinned_settings

if TYPE_CHECKING:
    from fedsift.config.schema import Config

_NO_CUDA = "PyTorch finds no CUDA device here"

log = logging.getLogger(__name__)


def choose_device(wanted: str) -> Literal["cpu", "cuda"]:
    """Resolve the ``device`` key on this machine."""
    if wanted not in ("auto", "cpu", "cuda"):
        raise InputError(f"device: expected auto, cpu or cuda, not {wanted!r}.")
    if wanted == "cpu":
        return "cpu"
    fault = _cuda_fault()
    if not fault:
        return "cuda"
    if wanted == "cuda":
        raise InputError(f"device=cuda, but {fault}. Use device=cpu.")
    if fault != _NO_CUDA:
        log.warning("The CPU is used, as %s.", fault)
    return "cpu"


def with_local_device(config: "Config") -> "Config":
    """Fit settings that another machine has chosen to this one, which may lack its GPU."""
    fault = _cuda_fault() if config.device == "cuda" else ""
    if not fault:
        return config.model_copy(update={"device": choose_device(config.device)})
    log.warning("The run has device=cuda, but this node uses its CPU, as %s.", fault)
    precision = config.precision if has_bfloat16("cpu") else "full"
    return config.model_copy(update={"device": "cpu", "precision": precision})


def _cuda_fault() -> str:
    """Return why CUDA cannot be used, or an empty string if it can.

    PyTorch also lists cards that it has no code for, so this tries one operation.
    """
    if not torch.cuda.is_available():
        return _NO_CUDA
    try:
        torch.ones(1, device="cuda").neg().item()
    except RuntimeError as error:
        return f"PyTorch cannot compute on this GPU ({first_line(error)})"
    return ""


def has_bfloat16(device: str) -> bool:
    """Say whether the hardware multiplies in bfloat16. Where that is emulated, it is slower."""
    if device == "cuda":
        return torch.cuda.get_device_capability() >= (8, 0)
    is_supported = getattr(torch.cpu, "_is_avx512_bf16_supported", None)  # private to PyTorch
    return is_supported is not None and bool(is_supported())


def seeded(rng: np.random.Generator, device: str = "cpu") -> AbstractContextManager[None]:
    """Seed the global generators from ``rng`` inside a ``with`` block, and restore them after it.

    PyTorch's layers take no generator, so this is how dropout and initial weights follow the seed.
    """
    only_torch = not user_code.is_loaded()  # fedsift's own code draws from no other global one
    return seeded_globals(int(rng.integers(2**63)), device, only_torch)


@contextmanager
def one_thread() -> Iterator[None]:
    """Have PyTorch use one thread, because the way threads split a sum changes its last bits."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def exact_on(device: str) -> Iterator[None]:
    """Have CUDA add in a fixed order, and keep float32's bits where it would round to TF32.

    A layer of the user's that cannot repeat gives PyTorch's warning.
    """
    with ExitStack() as undo:
        if device == "cuda":
            _make_cuda_deterministic(undo)
        yield


def _make_cuda_deterministic(undo: ExitStack) -> None:
    """Change PyTorch's settings for CUDA, and have ``undo`` restore them."""
    os.environ.setdefault(CUBLAS_WORKSPACE, ":4096:8")  # cuBLAS repeats only with this
    if not torch.get_deterministic_debug_mode():
        torch.set_deterministic_debug_mode("warn")
        undo.callback(torch.set_deterministic_debug_mode, "default")
    switched_off = (
        (torch.backends.cudnn, "benchmark"),
        (torch.backends.cudnn, "allow_tf32"),
        (torch.backends.cuda.matmul, "allow_tf32"),
        # Deterministic mode would fill each new tensor with NaN, which slows a step by a fifth.
        (torch.utils.deterministic, "fill_uninitialized_memory"),
    )
    for owner, name in switched_off:
        with suppress(RuntimeError):  # if the caller has set ``fp32_precision``, it stays
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, False)


@contextmanager
def repeatable(device: str = "cpu") -> Iterator[None]:
    """Compute the same bits whatever the calling program has set, and leave its settings intact.

    It also serves as a decorator, and may be nested.
    """
    with pinned_settings(), exact_on(device):
        yield
