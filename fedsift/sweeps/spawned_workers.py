"""A sweep's cells on worker processes of this machine, one core each."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from fedsift.runtime.workers.carried import Carried
from fedsift.runtime.workers.worker_pool import Job, WorkerLostError, WorkerPool
from fedsift.runtime.workers.worker_process import Handler, Spawner
from fedsift.sweeps.cells import Cell
from fedsift.sweeps.plan import Plan
from fedsift.sweeps.tasks import Outcome
from fedsift.sweeps.workers import Call, Task, Workers, longest_timeout, users_code


@contextmanager
def spawned_workers(plan: Plan, count: int) -> Iterator[Workers]:
    """Start ``count`` workers, and end them after the block."""
    with closing(Spawner(partial(_make_handler, users_code(plan), plan.frames))) as spawner:
        pool = WorkerPool(spawner, longest_timeout(plan), replace_dead=True)
        with closing(pool):
            pool.start(count)
            yield _SpawnedWorkers(plan, pool)


class _SpawnedWorkers(Workers):
    def __init__(self, plan: Plan, pool: WorkerPool) -> None:
        super().__init__(plan)
        self._pool = pool

    def count(self) -> int:
        return len(self._pool.slots())

    def each(self, task: Task, calls: Iterable[Call]) -> Iterator[tuple[Cell, Outcome]]:
        waiting = iter(calls)
        running: dict[Job, Cell] = {}
        while True:
            for slot, call in zip(self._pool.idle_slots(), waiting, strict=False):
                running[self._pool.submit(slot, (task, call))] = call[0]
            if not running:
                return
            self._pool.poll()
            for job in [job for job in running if job.done]:
                yield running.pop(job), self._outcome(job)

    def _outcome(self, job: Job) -> Outcome:
        try:
            outcome: Outcome = self._pool.result(job)
        except WorkerLostError as error:
            return Outcome(str(error))
        return outcome


def _make_handler(code: Carried, frames: dict[str, Any]) -> Handler:
    code.receive()

    def handle(message: tuple[Task, Call]) -> Outcome:
        task, call = message
        return task(frames, *call)

    return handle
