"""Pin the settings of PyTorch, NumPy and scikit-learn that a calling program may have changed.

Some settings belong to a thread, such as ``no_grad``, and others to the whole process, such as the
default dtype. The latter stay pinned until the last thread has left `pinned_settings`.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from typing import Any

import torch

from fedsift.core.process import default_numpy_errors

CUBLAS_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"


class _ProcessSettings:
    """The settings that all threads share. The last thread to leave restores them."""

    def __init__(self) -> None:
        self.reset()
        if hasattr(os, "register_at_fork"):  # a forked child has none of the other threads
            os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        """Start with no thread inside `pinned`, and nothing to restore."""
        self.callers_thread_count: int | None = None
        self._lock = threading.Lock()
        self._undo = ExitStack()
        self._holders = 0

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """Keep the process's settings pinned while this thread is inside."""
        try:
            with self._lock:
                self._holders += 1
                if self._holders == 1:
                    self._save_callers_settings()
                _pin_process(self._undo)
            yield
        finally:
            with self._lock:
                self._holders = max(self._holders - 1, 0)  # a fork may have reset the count
                if self._holders == 0:
                    self.callers_thread_count = None
                    self._undo.close()

    def _save_callers_settings(self) -> None:
        """Save the settings that fedsift itself changes later: the threads, and those for CUDA."""
        undo = self._undo
        self.callers_thread_count = torch.get_num_threads()
        undo.callback(torch.set_num_threads, self.callers_thread_count)
        _pin(undo, torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode, 0)
        if CUBLAS_WORKSPACE not in os.environ:
            undo.callback(os.environ.pop, CUBLAS_WORKSPACE, None)


_process_settings = _ProcessSettings()


@contextmanager
def pinned_settings() -> Iterator[None]:
    """Compute on one thread, with the libraries' defaults. Restore the caller's settings after.

    One thread makes sums repeat bit for bit. It also keeps clear of OpenMP's thread pools, which
    hang in a forked process, such as a worker of `multiprocessing.Pool`.
    """
    with _process_settings.pinned(), default_numpy_errors(), ExitStack() as undo:
        _pin_thread(undo)
        yield


def allowed_threads() -> int:
    """Return how many threads the calling program lets PyTorch use, even while that is pinned."""
    return _process_settings.callers_thread_count or torch.get_num_threads()


def _pin_thread(undo: ExitStack) -> None:
    """Pin the settings that belong to the current thread."""
    _pin(undo, torch.get_num_threads, torch.set_num_threads, 1)
    _limit_pools(undo, "openmp")
    _pin(undo, _flushes_denormals, torch.set_flush_denormal, False)
    undo.enter_context(torch.inference_mode(False))
    undo.enter_context(torch.enable_grad())
    for device in ("cpu", "cuda"):
        is_enabled = partial(torch.is_autocast_enabled, device)
        _pin(undo, is_enabled, partial(torch.set_autocast_enabled, device), False)
    if torch.get_default_device().type != "cpu":  # this context slows every operation
        undo.enter_context(torch.device("cpu"))
    sklearn = sys.modules.get("sklearn")  # slow to import, and unchanged if nobody has done so
    if sklearn:
        undo.enter_context(sklearn.config_context(transform_output="default", assume_finite=False))


def _pin_process(undo: ExitStack) -> None:
    """Pin the settings that all threads share."""
    _limit_pools(undo, "blas")
    _pin(undo, torch.get_default_dtype, torch.set_default_dtype, torch.float32)
    _pin(undo, torch.is_anomaly_enabled, torch.set_anomaly_enabled, False)
    _pin_attribute(undo, torch.backends.mkldnn, "enabled", True)
    _pin_precision(undo)


def _pin_precision(undo: ExitStack) -> None:
    """Keep all of float32's bits in products. PyTorch has an older and a newer switch for that."""
    mkldnn = torch.backends.mkldnn
    with suppress(RuntimeError):  # the older cannot be read once the newer has been set
        older = torch.get_float32_matmul_precision()
        if older != "highest":
            matmul = getattr(mkldnn, "matmul", None)
            if matmul is not None:  # restoring the older switch overwrites this one
                undo.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            undo.callback(torch.set_float32_matmul_precision, older)
            torch.set_float32_matmul_precision("highest")
    operations = [getattr(mkldnn, name, None) for name in ("matmul", "conv", "rnn")]
    for backend in (torch.backends, mkldnn, *operations, torch.backends.cuda.matmul):
        if getattr(backend, "fp32_precision", None) in ("tf32", "bf16"):
            _pin_attribute(undo, backend, "fp32_precision", "none")


def _pin(undo: ExitStack, read: Callable[[], Any], write: Callable[[Any], Any], value: Any) -> None:
    """Give a setting a value, unless it has it already, and have ``undo`` restore the old one."""
    before = read()
    if before != value:
        undo.callback(write, before)
        write(value)


def _pin_attribute(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    _pin(undo, partial(getattr, owner, name), partial(setattr, owner, name), value)


def _flushes_denormals() -> bool:
    """Say whether denormals are flushed to zero, by making one: PyTorch has no getter for it."""
    return sys.float_info.min / 2 == 0


def _limit_pools(undo: ExitStack, kind: str) -> None:
    """Limit the thread pools of one kind, ``blas`` or ``openmp``, to one thread."""
    for pool in _thread_pools(len(sys.modules)):
        if pool.user_api == kind:
            _pin(undo, pool.get_num_threads, pool.set_num_threads, 1)


@lru_cache(maxsize=1)
def _thread_pools(module_count: int) -> list[Any]:
    """Find the loaded BLAS and OpenMP libraries.

    That is slow. ``module_count`` is only the cache's key, so that an import repeats the search.
    """
    import scipy.linalg  # noqa: F401  (its BLAS is found only once it is loaded)
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().lib_controllers)
