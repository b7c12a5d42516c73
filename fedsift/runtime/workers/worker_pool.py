"""A pool of worker processes on this machine. A dead or stalled worker's jobs are run again."""

import logging
import tempfile
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import wait
from typing import Any

from fedsift.core.errors import RunError
from fedsift.runtime.workers.stalls import POLL_SECONDS, StallClock, stall_limit
from fedsift.runtime.workers.worker_process import StartError, WorkerProcess, receive, send

# How often one job may get a new worker. The job itself may be what kills its workers.
_MAX_REPLACEMENTS = 1

log = logging.getLogger(__name__)


class WorkerLostError(RunError):
    """Both a job's worker and that worker's replacement died or stalled on the job."""


@dataclass(eq=False)
class PoolJob:
    """A message on its way through the pool."""

    message: Any
    done: bool = False
    reply: Any = None  # or the `RunError` that takes its place
    replacements: int = 0


@dataclass
class _Worker:
    process: WorkerProcess
    clock: StallClock
    ready: bool = False
    replacements: int = 0  # how many workers before it in the slot never became ready
    # Only the first job is sent. With two on the way, each side could wait for the other to read.
    jobs: deque[PoolJob] = field(default_factory=deque)


class WorkerPool:
    """A pool of worker processes in numbered slots.

    Each slot has a queue of its own, so that a site stays with the worker that has its caches.

    Args:
        start_worker: Takes a folder for temporary files, and starts a worker.
        timeout: ``sites.timeout``. A worker that stalls for so long is replaced.
        replace_dead: Whether to replace a dead worker too. Otherwise the others take its jobs,
            which helps where it has run out of memory.
    """

    def __init__(
        self, start_worker: Callable[[str], WorkerProcess], timeout: float, replace_dead: bool
    ) -> None:
        self._start_worker = start_worker
        self._stall_limit = stall_limit(timeout)
        self._replace_dead = replace_dead
        self._workers: dict[int, _Worker] = {}
        self._scratch = tempfile.TemporaryDirectory(prefix="fedsift-", ignore_cleanup_errors=True)
        self._last_tick = time.monotonic()

    def start(self, count: int) -> None:
        """Start the workers, without waiting for them."""
        for slot in range(count):
            self._start(slot)

    def slots(self) -> list[int]:
        """Return the slots that have a worker, which may still be starting."""
        return sorted(self._workers)

    def idle_slots(self) -> list[int]:
        """Return the slots whose worker has no job."""
        return [slot for slot in self.slots() if not self._workers[slot].jobs]

    def is_ready(self) -> bool:
        """Say whether every worker had started at the last `poll`."""
        return all(worker.ready for worker in self._workers.values())

    def submit(self, slot: int, message: Any) -> PoolJob:
        """Queue a message for a slot's worker, or for another if that one has died."""
        job = PoolJob(message)
        self._queue(slot, job)
        return job

    def call(self, slot: int, message: Any) -> Callable[[], Any]:
        """Submit a message, and return a function that waits for its reply."""
        return partial(self.result, self.submit(slot, message))

    def result(self, job: PoolJob) -> Any:
        """Wait for a job's reply.

        Raises:
            WorkerLostError: The job has cost two workers.
            RunError: The handler raised an exception, or no worker is left.
        """
        while not job.done:
            self.poll()
        if isinstance(job.reply, RunError):
            raise job.reply
        return job.reply

    def poll(self, seconds: float = POLL_SECONDS) -> None:
        """Take the messages that have come, waiting up to ``seconds`` for one. Check for stalls."""
        awaited = {
            slot: worker
            for slot, worker in self._workers.items()
            if worker.jobs or not worker.ready
        }
        readable = wait([worker.process.connection for worker in awaited.values()], seconds)
        tick_is_due = time.monotonic() - self._last_tick >= POLL_SECONDS
        if tick_is_due:
            self._last_tick = time.monotonic()
        for slot, worker in awaited.items():
            if self._workers.get(slot) is not worker:  # it was lost while taking another's jobs
                continue
            if worker.process.connection in readable:
                self._receive(slot)
            elif tick_is_due:
                worker.clock.tick()
                if worker.clock.seconds >= self._stall_limit:
                    self._handle_loss(slot, stalled=True)

    def close(self) -> None:
        """Kill the workers, and remove their temporary files."""
        while self._workers:
            _, worker = self._workers.popitem()
            worker.process.end()
        self._scratch.cleanup()

    def _start(self, slot: int) -> _Worker:
        child = self._start_worker(self._scratch.name)
        child.connection.settimeout(self._stall_limit)
        self._workers[slot] = _Worker(child, StallClock(child.process))
        return self._workers[slot]

    def _queue(self, slot: int, job: PoolJob) -> None:
        if slot not in self._workers:
            slot = min(self._workers)
        worker = self._workers[slot]
        worker.jobs.append(job)
        if worker.ready and len(worker.jobs) == 1:
            self._send_next(slot)

    def _send_next(self, slot: int) -> None:
        worker = self._workers[slot]
        worker.clock.seconds = 0
        try:
            send(worker.process.connection, worker.jobs[0].message)
        except OSError as error:
            self._handle_loss(slot, stalled=isinstance(error, TimeoutError))

    def _receive(self, slot: int) -> None:
        worker = self._workers[slot]
        try:
            message = receive(worker.process.connection)
        except OSError as error:
            self._handle_loss(slot, stalled=isinstance(error, TimeoutError))
            return
        if isinstance(message, StartError):
            raise message
        if worker.ready:
            job = worker.jobs.popleft()
            job.reply = message
            job.done = True
        worker.ready = True
        if worker.jobs:
            self._send_next(slot)

    def _handle_loss(self, slot: int, stalled: bool) -> None:
        """End a worker, and queue its jobs again."""
        worker = self._workers.pop(slot)
        cause = f"died {worker.process.end()}"
        if stalled:
            cause = f"made no progress for {self._stall_limit:g} seconds (see sites.timeout)"
        if stalled or self._replace_dead or not worker.ready:
            self._replace(slot, worker, cause)
        elif self._workers:
            log.warning("A worker %s. The others serve its sites.", cause)
        else:
            raise RunError(f"Every worker is lost; the last {cause}. Fewer take less memory.")
        for job in worker.jobs:
            self._queue(slot, job)

    def _replace(self, slot: int, lost: _Worker, cause: str) -> None:
        """Start another worker in the slot. Fail the current job if this was its second attempt."""
        if not lost.ready and lost.replacements == _MAX_REPLACEMENTS:
            raise StartError(f"A worker cannot start: it {cause}.")
        log.warning("A worker %s, and is replaced.", cause)
        successor = self._start(slot)
        if not lost.ready:
            successor.replacements = lost.replacements + 1
        elif lost.jobs[0].replacements < _MAX_REPLACEMENTS:
            lost.jobs[0].replacements += 1
        else:
            job = lost.jobs.popleft()
            job.reply = WorkerLostError(
                f"Two workers were lost to the same work; the last {cause}."
            )
            job.done = True
