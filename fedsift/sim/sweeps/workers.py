"""Where cells run: one after another in this process, or as Ray tasks of one core each."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice
from typing import Any

import joblib

from fedsift.config.own_code import references_in
from fedsift.core.errors import InputError, RunError
from fedsift.core.optional import callers_ray, is_installed, require
from fedsift.sim.sweeps.cells import Cell
from fedsift.sim.sweeps.plan import Plan
from fedsift.sim.sweeps.tasks import Outcome

Task = Callable[..., Outcome]
Call = tuple[Any, ...]
"""A cell, and then a task's other arguments."""

_STORE_BYTES = 2**28  # Ray spills past it


class Workers:
    """Runs tasks in this process."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def count(self) -> int:
        """Return how many cells can run at once."""
        return 1

    def each(self, task: Task, calls: Iterable[Call]) -> Iterator[tuple[Cell, Outcome]]:
        """Yield the outcomes in the order in which they end."""
        for call in calls:
            yield call[0], task(self._plan.frames, *call)


def _on_worker(task: Task, code: Any, frames: list[Any], *call: Any) -> Outcome:
    """``frames`` has one reference, as they can be unpickled only once the code is found."""
    import ray

    code.receive()
    return task(ray.get(frames[0]), *call)


class _RayWorkers(Workers):
    def __init__(self, plan: Plan) -> None:
        import ray

        from fedsift.runtime.carried import Carried

        super().__init__(plan)
        self._ray: Any = ray
        names = {name for cell in plan.layout.cells for name in references_in(cell.settings)}
        self._given = ray.put(Carried.of(names)), [ray.put(plan.frames)]
        self._running: dict[Any, Cell] = {}

    def count(self) -> int:
        cores = int(self._ray.cluster_resources().get("CPU", 0)) or 1
        return min(self._plan.workers or int(self.gpus()) or cores, cores)

    def each(self, task: Task, calls: Iterable[Call]) -> Iterator[tuple[Cell, Outcome]]:
        ray, waiting = self._ray, iter(calls)
        # Without max_calls=0, Ray would import torch anew for each task that has a GPU.
        remote = ray.remote(num_cpus=1, max_retries=1, max_calls=0)(_on_worker)
        while True:
            # Some tasks wait in Ray's queue, where they make a cluster that can grow do so.
            room = (self._plan.workers or 2 * self.count()) - len(self._running)
            for call in islice(waiting, max(room, 0)):
                options = remote.options(num_gpus=self._gpu_share(call[0]))
                self._running[options.remote(task, *self._given, *call)] = call[0]
            if not self._running:
                return
            for ended in ray.wait(list(self._running), timeout=1)[0]:
                yield self._running.pop(ended), self._outcome(ended)

    def close(self) -> None:
        for running in self._running:
            with suppress(Exception):  # the cluster may be what has failed
                self._ray.cancel(running, force=True)

    def _outcome(self, ended: Any) -> Outcome:
        try:
            outcome: Outcome = self._ray.get(ended)
        except self._ray.exceptions.RayTaskError as error:
            raise RunError(f"A Ray worker failed: {error.cause!r}") from error
        except self._ray.exceptions.RayError as error:
            return Outcome(f"Its Ray worker died, perhaps for lack of memory.\n\n{error}")
        return outcome

    def gpus(self) -> float:
        wanted = any(cell.settings.get("device") != "cpu" for cell in self._plan.layout.cells)
        return float(self._ray.cluster_resources().get("GPU", 0)) if wanted else 0

    def _gpu_share(self, cell: Cell) -> float:
        from fedsift.runtime.cluster import gpu_share

        return 0 if cell.settings.get("device") == "cpu" else gpu_share(self.count(), self.gpus())


@contextmanager
def open_workers(plan: Plan, address: str | None, cells: int) -> Iterator[Workers]:
    """Choose where this many cells run. A Ray that the caller has started is used as it is."""
    address = address or plan.address
    cores = min(plan.workers or cells, cells, joblib.cpu_count())
    joined = callers_ray()
    alone = (cores < 2 and not joined) or not is_installed("ray")
    if not address and {"local": True, "ray": False, "auto": alone}[plan.engine]:
        yield Workers(plan)
        return
    require("A sweep on Ray", "ray")
    from fedsift.runtime.cluster import NO_GPU, open_ray

    with open_ray(address, cores, _STORE_BYTES), closing(_RayWorkers(plan)) as workers:
        cuda = any(cell.settings.get("device") == "cuda" for cell in plan.layout.cells)
        if address and cuda and not workers.gpus():
            raise InputError(NO_GPU)
        yield workers
