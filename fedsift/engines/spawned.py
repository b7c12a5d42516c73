"""Run the sites on spawned workers, and in this process until those are ready."""

import logging
import time
from contextlib import ExitStack, closing
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from flwr.app import Message

from fedsift.config.user_code import references_in
from fedsift.core.errors import InputError
from fedsift.engines.worker import Worker
from fedsift.runtime.grid import Pending, WorkerGrid
from fedsift.runtime.workers.user_code import UserCode
from fedsift.runtime.workers.worker_pool import WorkerPool
from fedsift.runtime.workers.worker_process import Handler, Spawner, StartError
from fedsift.sim.simulation import Simulation

# About what a worker needs to import PyTorch. A run that ends sooner would gain nothing from one.
START_SECONDS = 2.0

log = logging.getLogger(__name__)


class SpawnedWorkers:
    """Serves the sites in this process, and on workers once those have started.

    Any worker can serve any site, so the moment of the switch changes no result. If the workers
    cannot start, as with a network that cannot be pickled, this process serves to the end.
    """

    def __init__(self, simulation: Simulation, out: Path, count: int) -> None:
        self._config = simulation.config
        self._arguments = self._config.flat(), simulation.spec, simulation.sites, out
        self._count = count
        self._resources = ExitStack()
        self._starting_pool: WorkerPool | None = None
        self._ready_pool: WorkerPool | None = None
        self._start_attempted = False
        self._seconds_served = 0.0

    def grid(self) -> WorkerGrid:
        """Return a grid that sends to this process at first, and later to the workers."""
        return WorkerGrid([partial(self._send, slot) for slot in range(self._count)], self._slots)

    def start_now(self) -> None:
        """Start the workers, and wait for them."""
        self._start_or_poll(wait=True)

    def close(self) -> None:
        """End any workers."""
        self._resources.close()

    def _slots(self) -> list[int]:
        """Return the slots that can take a message. The server asks before each exchange."""
        if self._seconds_served > START_SECONDS:
            self._start_or_poll(wait=False)
        return self._ready_pool.slots() if self._ready_pool else [0]

    def _send(self, slot: int, message: Message) -> Pending:
        if self._ready_pool:
            return self._ready_pool.call(slot, message)
        return partial(self._serve_here, message)

    def _serve_here(self, message: Message) -> Message:
        worker = self._local_worker
        started = time.monotonic()
        reply = worker.handle(message)
        self._seconds_served += time.monotonic() - started
        return reply

    @cached_property
    def _local_worker(self) -> Worker:
        return Worker(*self._arguments)

    def _start_or_poll(self, wait: bool) -> None:
        """Start the workers unless that has been tried, and switch to them once they are ready."""
        try:
            if not self._start_attempted:
                self._start_attempted = True
                self._starting_pool = self._start_pool()
            pool = self._starting_pool
            if pool is None:
                return
            pool.poll(0)
            while wait and not pool.is_ready():
                pool.poll()
        except (StartError, InputError) as error:
            log.warning("The sites take turns on one core. %s", error)
            self._starting_pool = None
            self.close()
            return
        if pool.is_ready():
            self._ready_pool = pool
            self._starting_pool = None
            vars(self).pop("_local_worker", None)  # which frees its caches

    def _start_pool(self) -> WorkerPool:
        code = UserCode.of(references_in(self._config.flat()))
        spawner = Spawner(partial(_make_handler, code, *self._arguments))
        self._resources.enter_context(closing(spawner))
        pool = WorkerPool(spawner, self._config.sites.timeout, replace_dead=False)
        self._resources.enter_context(closing(pool))
        pool.start(self._count)
        return pool


def _make_handler(code: UserCode, *arguments: Any) -> Handler:
    code.receive()
    return Worker(*arguments).handle
