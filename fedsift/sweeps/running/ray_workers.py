"""Run a sweep's cells as Ray tasks of one core each.

A run uses `ActorPool`, because its workers hold the sites' rows from round to round. Cells share
nothing, so they are plain tasks. Ray then does the queueing, each cell can ask for a GPU or not,
and the cells that wait make an autoscaling cluster grow.
"""

import time
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import ray
from typing_extensions import override

from fedsift.core.errors import InputError, RunError
from fedsift.core.reuse import Memo
from fedsift.runtime.workers.cluster import (
    NO_GPU,
    StallWatch,
    gpu_share,
    open_ray,
    requested_workers,
    seconds_to_get_worker,
    starts_private_ray,
    this_worker,
)
from fedsift.runtime.workers.user_code import UserCode
from fedsift.sweeps.cells import Cell
from fedsift.sweeps.plan import Plan
from fedsift.sweeps.running.tasks import CellOutcome
from fedsift.sweeps.running.workers import (
    Arguments,
    ArgumentsFor,
    CellTask,
    Outcomes,
    Workers,
    longest_timeout,
    user_code,
)

_STORE_BYTES = 2**28  # Ray spills past it
_CANCEL_SECONDS = 5


@contextmanager
def ray_workers(plan: Plan, address: str | None, cores: int) -> Iterator[Workers]:
    """Use the caller's Ray, or the cluster at ``address``, or else a new Ray of ``cores``."""
    is_private = starts_private_ray(address)
    with open_ray(address, cores, _STORE_BYTES):
        workers = _RayWorkers(plan)
        try:
            if address and "cuda" in plan.devices() and not workers.gpus():
                raise InputError(NO_GPU)
            yield workers
        finally:
            # A private Ray is about to be killed, with its tasks. Cancelling them first would gain
            # nothing, and Ray can abort this process in a race after a forced cancellation.
            if not is_private:
                workers.cancel_unfinished()


@lru_cache(maxsize=1)
def _memo_of(sweep_id: str) -> Memo:
    """Return a worker's memo for a sweep. The worker may go on to serve another."""
    return Memo()


def _on_worker(
    task: CellTask, sweep_id: str, code: UserCode, frames: list[Any], *arguments: Any
) -> Iterator[Any]:
    """Yield where this runs, and then the task's outcome.

    ``frames`` is a list of one reference. The list keeps Ray from unpickling the frames before the
    user's code has been received.
    """
    yield this_worker()
    code.receive()
    with _memo_of(sweep_id).active():
        outcome = task(ray.get(frames[0]), *arguments)
    yield outcome


def _discard(stream: Any, seconds: float) -> None:
    """Read the errors of a task that was lost or cancelled, as Ray prints any that stay unread."""
    with suppress(Exception):
        ray.get(stream.completed(), timeout=seconds)
    with suppress(Exception):
        while ray.wait([stream], timeout=0)[0]:
            ray.get(next(stream), timeout=0)


@dataclass
class _Attempt:
    """A task that has been submitted to Ray. It has a ``watch`` once a worker has taken it."""

    arguments: Arguments
    is_retry: bool
    watch: StallWatch | None = None

    @property
    def cell(self) -> Cell:
        """The task's cell."""
        cell: Cell = self.arguments[0]
        return cell


class _RayWorkers(Workers):
    """Submits the cells to Ray. One whose worker dies or stalls is tried once more."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._id = uuid.uuid4().hex
        self._code = ray.put(user_code(plan))
        self._frames = ray.put(plan.frames)
        self._timeout = longest_timeout(plan)
        self._devices = plan.devices()
        # Without max_calls=0, Ray would import torch anew for each task that has a GPU.
        self._remote: Any = ray.remote(num_cpus=1, max_retries=0, max_calls=0)(_on_worker)
        self._attempts: dict[Any, _Attempt] = {}  # by the stream of what `_on_worker` yields

    @override
    def count(self) -> int:
        cores = int(ray.cluster_resources().get("CPU", 0)) or 1
        return min(requested_workers(self._plan.workers, self.gpus(), cores), cores)

    def gpus(self) -> float:
        """Return the number of the cluster's GPUs, or 0 if every cell asks for the CPU."""
        if self._devices == {"cpu"}:
            return 0
        return float(ray.cluster_resources().get("GPU", 0))

    @override
    def run(self, task: CellTask, queue: deque[Cell], arguments_for: ArgumentsFor) -> Outcomes:
        last_active = time.monotonic()
        while True:
            # Some tasks wait in Ray's queue, where they make a cluster that can grow do so.
            max_submitted = self._plan.workers or 2 * self.count()
            while queue and len(self._attempts) < max_submitted:
                self._submit(task, _Attempt(arguments_for(queue.popleft()), is_retry=False))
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
            elif time.monotonic() - last_active > seconds_to_get_worker(self._timeout):
                raise RunError("Ray had no room for a cell within sites.timeout.")

    def cancel_unfinished(self) -> None:
        """Stop the cells that still run or wait, on a Ray that outlives the sweep."""
        for stream in self._attempts:
            with suppress(Exception):  # the cluster may be what has failed
                ray.cancel(stream, force=True)
        deadline = time.monotonic() + _CANCEL_SECONDS
        for stream in self._attempts:
            _discard(stream, max(deadline - time.monotonic(), 0))

    def _submit(self, task: CellTask, attempt: _Attempt) -> None:
        on_cpu = attempt.cell.settings.get("device") == "cpu"
        share = 0 if on_cpu else gpu_share(self.count(), self.gpus())
        function = self._remote.options(num_gpus=share)
        stream = function.remote(task, self._id, self._code, [self._frames], *attempt.arguments)
        self._attempts[stream] = attempt

    def _read(self, task: CellTask, stream: Any) -> Outcomes:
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
                self._submit(task, _Attempt(attempt.arguments, is_retry=True))
                return
            message = CellOutcome(f"Its Ray worker died, perhaps for lack of memory.\n\n{error}")
        if isinstance(message, CellOutcome):
            del self._attempts[stream]
            yield attempt.cell, message
        else:
            attempt.watch = StallWatch(message, self._timeout)
