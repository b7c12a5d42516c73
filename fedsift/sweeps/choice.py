"""Choose where a sweep's cells run."""

from contextlib import AbstractContextManager, nullcontext

import joblib

from fedsift.core.optional import callers_ray, is_installed, require
from fedsift.runtime.workers.worker_process import can_spawn
from fedsift.sweeps.plan import Plan
from fedsift.sweeps.spawned_workers import spawned_workers
from fedsift.sweeps.workers import Workers


def open_workers(plan: Plan, address: str | None, cells: int) -> AbstractContextManager[Workers]:
    """Return workers for this many cells. A Ray that the caller has started is used as it is."""
    address = address or plan.address
    cores = min(plan.workers or cells, cells, joblib.cpu_count())
    engine = "ray" if address else _engine(plan, cores)
    if engine == "local":
        return nullcontext(Workers(plan))
    if engine == "spawn":
        return spawned_workers(plan, cores)
    require("A sweep on Ray", "ray")
    from fedsift.sweeps.ray_workers import ray_workers  # no other sweep imports Ray

    return ray_workers(plan, address, cores)


def _engine(plan: Plan, cores: int) -> str:
    if plan.engine in ("local", "ray"):
        return plan.engine
    if plan.engine == "auto" and callers_ray():
        return "ray"
    if plan.engine == "auto" and cores < 2:
        return "local"
    if can_spawn(on_gpu=_may_use_gpu(plan)):
        return "spawn"
    return "ray" if is_installed("ray") else "local"


def _may_use_gpu(plan: Plan) -> bool:
    if all(cell.settings.get("device") == "cpu" for cell in plan.layout.cells):
        return False
    import torch  # which is slow to import

    return torch.cuda.device_count() > 0
