"""Choose where a sweep's cells run: in this process, on spawned workers, or on Ray."""

import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import joblib

from fedsift.core.optional import require
from fedsift.core.process import is_ray_running
from fedsift.runtime.workers.worker_process import can_spawn, parallel_engine
from fedsift.sweeps.plan import Plan
from fedsift.sweeps.running.workers import Workers, spawned_workers

_GPU_DEVICES = ("/dev/nvidiactl", "/dev/nvmap", "/dev/kfd", "/dev/dxg")  # CUDA, Jetson, ROCm, WSL


def open_workers(
    plan: Plan, address: str | None, cell_count: int
) -> AbstractContextManager[Workers]:
    """Return a context that starts the workers, and ends them afterwards.

    Args:
        plan: The sweep, with its ``engine`` and ``workers``.
        address: A Ray cluster, which takes precedence over the plan's.
        cell_count: How many cells there are to run. No more workers than that are started.
    """
    address = address or plan.address
    cores = min(plan.workers or cell_count, cell_count, joblib.cpu_count())
    engine = "ray" if address else _choose_engine(plan, cores)
    if engine == "local":
        return nullcontext(Workers(plan))
    if engine == "spawn":
        return spawned_workers(plan, cores)
    require("A sweep on Ray", "ray")
    from fedsift.sweeps.running.ray_workers import ray_workers  # no other sweep imports Ray

    return ray_workers(plan, address, cores)


def _choose_engine(plan: Plan, cores: int) -> str:
    """Choose where the cells run. A Ray that the caller has started is used as it is."""
    if plan.engine in ("local", "ray"):
        return plan.engine
    if plan.engine == "auto" and is_ray_running():
        return "ray"
    if plan.engine == "auto" and cores < 2:
        return "local"
    return parallel_engine(can_spawn(on_gpu=_may_use_gpu(plan)))


def _may_use_gpu(plan: Plan) -> bool:
    if plan.devices() == {"cpu"}:
        return False
    # Importing PyTorch takes seconds, in which the other cores would idle.
    may_have_gpu = sys.platform != "linux" or any(Path(path).exists() for path in _GPU_DEVICES)
    if not may_have_gpu and "torch" not in sys.modules:
        return False
    import torch

    return torch.cuda.device_count() > 0
