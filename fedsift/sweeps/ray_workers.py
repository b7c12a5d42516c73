"""A sweep's cells as Ray tasks of one core each."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import ray

from fedsift.core.errors import InputError, RunError
from fedsift.runtime.workers.carried import Carried
from fedsift.runtime.workers.cluster import NO_GPU, StallWatch, gpu_share, open_ray, this_worker
from fedsift.sweeps.cells import Cell
from fedsift.sweeps.plan import Plan
from fedsift.sweeps.tasks import Outcome
from fedsift.sweeps.workers import Call, Task, Workers, longest_timeout, users_code

_STORE_BYTES = 2**28  # Ray spills past it
_CANCEL_SECONDS = 5
_MIN_WAIT_SECONDS = 60  # for room, as `sites.timeout` may only define simulated stragglers


@contextmanager
def ray_workers(plan: Plan, address: str | None, cores: int) -> Iterator[Workers]:
    """Use the caller's Ray, or the cluster at ``address``, or else a new Ray of ``cores``."""
    with open_ray(address, cores, _STORE_BYTES), closing(_RayWorkers(plan)) as workers:
        cuda = any(cell.settings.get("device") == "cuda" for cell in plan.layout.cells)
        if address and cuda and not workers.gpus():
            raise InputError(NO_GPU)
        yield workers


def _on_worker(task: Task, code: Carried, frames: list[Any], *call: Any) -> Iterator[Any]:
    """Yield where this runs, and then the task's outcome.

    ``frames`` has one reference, as they can be unpickled only once the code is found.
    """
    yield this_worker()
    code.receive()
    yield task(ray.get(frames[0]), *call)


def _discard(stream: Any, seconds: float) -> None:
    """Read the errors of a task that was lost or cancelled, as Ray prints any that stay unread."""
    with suppress(Exception):
        ray.get(stream.completed(), timeout=seconds)
    with suppress(Exception):
        while ray.wait([stream], timeout=0)[0]:
            ray.get(next(stream), timeout=0)


@dataclass
class _Attempt:
    call: Call
    is_retry: bool
    watch: StallWatch | None = None  # once a worker has taken it


class _RayWorkers(Workers):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._shared = ray.put(users_code(plan)), [ray.put(plan.frames)]
        self._timeout = longest_timeout(plan)
        # Without max_calls=0, Ray would import torch anew for each task that has a GPU.
        self._remote: Any = ray.remote(num_cpus=1, max_retries=0, max_calls=0)(_on_worker)
        self._attempts: dict[Any, _Attempt] = {}  # by the stream of what `_on_worker` yields

    def count(self) -> int:
        cores = int(ray.cluster_resources().get("CPU", 0)) or 1
        return min(self._plan.workers or int(self.gpus()) or cores, cores)

    def gpus(self) -> float:
        wanted = any(cell.settings.get("device") != "cpu" for cell in self._plan.layout.cells)
        return float(ray.cluster_resources().get("GPU", 0)) if wanted else 0

    def each(self, task: Task, calls: Iterable[Call]) -> Iterator[tuple[Cell, Outcome]]:
        waiting = iter(calls)
        last_active = time.monotonic()
        while True:
            # Some tasks wait in Ray's queue, where they make a cluster that can grow do so.
            room = (self._plan.workers or 2 * self.count()) - len(self._attempts)
            for call in islice(waiting, max(room, 0)):
                self._submit(task, _Attempt(call, is_retry=False))
            if not self._attempts:
                return
            streams, _ = ray.wait(list(self._attempts), timeout=1)
            for stream in streams:
                yield from self._read(task, stream)
            watches = [attempt.watch for attempt in self._attempts.values() if attempt.watch]
            for watch in watches:
                watch.poll()
            if streams or watches:
                last_active = time.monotonic()
            elif time.monotonic() - last_active > max(self._timeout, _MIN_WAIT_SECONDS):
                raise RunError("Ray had no room for a cell within sites.timeout.")

    def close(self) -> None:
        for stream in self._attempts:
            with suppress(Exception):  # the cluster may be what has failed
                ray.cancel(stream, force=True)
        deadline = time.monotonic() + _CANCEL_SECONDS
        for stream in self._attempts:
            _discard(stream, max(deadline - time.monotonic(), 0))

    def _submit(self, task: Task, attempt: _Attempt) -> None:
        on_cpu = attempt.call[0].settings.get("device") == "cpu"
        share = 0 if on_cpu else gpu_share(self.count(), self.gpus())
        stream = self._remote.options(num_gpus=share).remote(task, *self._shared, *attempt.call)
        self._attempts[stream] = attempt

    def _read(self, task: Task, stream: Any) -> Iterator[tuple[Cell, Outcome]]:
        """Take a task's next message. Yield its cell's outcome, if that is now known."""
        attempt = self._attempts[stream]
        try:
            message = ray.get(next(stream))
        except ray.exceptions.RayTaskError as error:
            raise RunError(f"A Ray worker failed: {error.cause!r}") from error
        except ray.exceptions.RayError as error:
            _discard(stream, _CANCEL_SECONDS)
            if not attempt.is_retry:
                del self._attempts[stream]
                self._submit(task, _Attempt(attempt.call, is_retry=True))
                return
            message = Outcome(f"Its Ray worker died, perhaps for lack of memory.\n\n{error}")
        if isinstance(message, Outcome):
            del self._attempts[stream]
            yield attempt.call[0], message
        else:
            attempt.watch = StallWatch(message, self._timeout)
