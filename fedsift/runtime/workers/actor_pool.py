"""A pool of Ray actors for a run. They may be slow to start, and may die with their machine.

`WorkerPool` does the same job for local processes, but the two can share no queue. That pool owns
its workers' sockets, and queues their messages itself. Here Ray queues the calls, decides where and
when an actor starts, and reports its death.
"""

import logging
import time
from collections.abc import Callable
from typing import Any

import ray

from fedsift.core.errors import RunError
from fedsift.runtime.workers.cluster import StallWatch, WorkerAddress, seconds_to_get_worker

_MAX_ATTEMPTS = 4  # for one call, which may itself be what kills the actors
_START_SECONDS = 20  # to wait from the first actor to the last; later ones join as they come

_LOSS_ERRORS = (
    ray.exceptions.RayActorError,
    ray.exceptions.OutOfMemoryError,
    ray.exceptions.ObjectLostError,  # a reply that was still on the machine
)

log = logging.getLogger(__name__)


class ActorPool:
    """A pool of Ray actors in numbered slots.

    An actor that dies or stalls is replaced as soon as the cluster has room. Meanwhile the others
    do its work, so an actor must hold nothing that cannot be made again.

    Args:
        create: Makes an actor with the methods ``address``, ``start`` and ``handle``. The first two
            are called once, in that order. ``start`` may return a warning.
        supply: Takes the id of an actor's node, and returns the argument of ``start``.
        count: The number of slots.
        timeout: ``sites.timeout``, for `StallWatch` and `seconds_to_get_worker`.
    """

    def __init__(
        self, create: Callable[[], Any], supply: Callable[[str], Any], count: int, timeout: float
    ) -> None:
        self._create = create
        self._supply = supply
        self._timeout = timeout
        self._actors = [create() for _ in range(count)]
        # The slot of each unfinished call to `address` or `start`.
        self._starting = {actor.address.remote(): slot for slot, actor in enumerate(self._actors)}
        self._addresses: dict[int, WorkerAddress] = {}  # by slot, for the actors that have a node
        self._start_watches: dict[int, StallWatch] = {}  # by slot, for those that load their rows
        self._warned: set[str] = set()

    def wait_for_start(self) -> None:
        """Wait for the actors to start, so that the first round is not held up by it."""
        self.ready_slots()
        deadline = time.monotonic() + _START_SECONDS
        while self._starting:
            seconds_left = deadline - time.monotonic()
            if seconds_left <= 0:
                return
            ray.wait(list(self._starting), timeout=seconds_left)
            self.ready_slots()

    def ready_slots(self) -> list[int]:
        """Return the slots whose actors have started. Wait if there is none.

        Raises:
            RunError: If Ray places no actor on a node in time.
        """
        limit = seconds_to_get_worker(self._timeout)
        deadline = time.monotonic() + limit
        # Failures count by slot, because one lost machine fails many slots at once.
        failures = [0] * len(self._actors)
        while self._starting:
            self._poll_starts(failures)
            if len(self._starting) < len(self._actors):
                break
            if self._addresses:  # an actor has a node, and may need long to load its rows
                deadline = time.monotonic() + limit
            elif time.monotonic() > deadline:
                raise RunError(f"Ray had no room for a worker within {limit:g} seconds.")
            ray.wait(list(self._starting), timeout=1)
        starting_slots = set(self._starting.values())
        return [slot for slot in range(len(self._actors)) if slot not in starting_slots]

    def call(self, slot: int, *arguments: Any, attempts: int = _MAX_ATTEMPTS) -> Callable[[], Any]:
        """Call ``handle`` on a slot's actor, or on another if that one is still starting.

        Returns:
            A function that waits for the reply, and repeats the call if the actor is lost.
        """
        if slot in self._starting.values():
            ready = self.ready_slots()
            slot = ready[slot % len(ready)]
        actor = self._actors[slot]
        address = self._addresses[slot]
        future = actor.handle.remote(*arguments)

        def wait() -> Any:
            watch = StallWatch(address, self._timeout)
            while not ray.wait([future], timeout=1)[0]:
                watch.poll()
            try:
                return ray.get(future)
            except _LOSS_ERRORS as error:
                if attempts == 1:
                    raise RunError(f"Ray workers keep dying: {error}") from error
            except ray.exceptions.RayError as error:
                raise RunError(f"A Ray worker failed: {error}") from error
            if self._actors[slot] is actor:
                log.warning("A Ray worker was lost. Its sites are served again.")
                self._replace(slot)
            return self.call(slot, *arguments, attempts=attempts - 1)()

        return wait

    def close(self) -> None:
        """Kill the actors."""
        for actor in self._actors:
            ray.kill(actor)

    def _poll_starts(self, failures: list[int]) -> None:
        """Move each starting actor on if it has answered, and replace any that has died."""
        futures = list(self._starting)
        finished, _ = ray.wait(futures, num_returns=len(futures), timeout=0)
        for future in finished:
            slot = self._starting.pop(future)
            self._start_watches.pop(slot, None)
            try:
                result = ray.get(future)
            except ray.exceptions.RayError as error:
                failures[slot] += 1
                actor_raised = isinstance(error, ray.exceptions.RayTaskError)
                if actor_raised or failures[slot] >= _MAX_ATTEMPTS:
                    raise RunError(f"A Ray worker cannot start: {error}") from error
                self._replace(slot)
            else:
                self._advance(slot, result)
        for watch in self._start_watches.values():
            watch.poll()

    def _advance(self, slot: int, result: Any) -> None:
        """Take what an actor's ``address`` has returned, or after that its ``start``."""
        if slot not in self._addresses:
            self._addresses[slot] = result
            self._start_watches[slot] = StallWatch(result, self._timeout)
            future = self._actors[slot].start.remote(self._supply(result.node))
            self._starting[future] = slot
        elif result and result not in self._warned:
            self._warned.add(result)
            log.warning("%s", result)

    def _replace(self, slot: int) -> None:
        self._addresses.pop(slot, None)
        ray.kill(self._actors[slot])
        self._actors[slot] = self._create()
        self._starting[self._actors[slot].address.remote()] = slot
