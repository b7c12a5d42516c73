"""Resident Ray actors that may be slow to start, and may die with their machine."""

import logging
import time
from collections.abc import Callable
from typing import Any

import ray

from fedsift.core.errors import RunError
from fedsift.runtime.workers.cluster import StallWatch, WorkerAddress

_TRIES = 4  # for one call, as it may be what kills the actors
_START_SECONDS = 20  # from the first actor to the last; later ones join as they come

_LOST = (
    ray.exceptions.RayActorError,
    ray.exceptions.OutOfMemoryError,
    ray.exceptions.ObjectLostError,  # a reply that was still on the machine
)

log = logging.getLogger(__name__)


class ActorPool:
    """A number of places. An actor holds nothing that cannot be made again.

    One that dies or stalls is replaced as soon as the cluster has room, and the others do its work.
    """

    def __init__(
        self, create: Callable[[], Any], supply: Callable[[str], Any], count: int, timeout: float
    ) -> None:
        """``create`` makes an actor, with the methods ``address``, ``start`` and ``handle``.

        ``start`` takes what ``supply`` gives for the actor's node, and may return a warning.
        """
        self._create, self._supply, self._timeout = create, supply, timeout
        self._actors = [create() for _ in range(count)]
        self._starting = {actor.address.remote(): place for place, actor in enumerate(self._actors)}
        self._placed: dict[int, WorkerAddress] = {}  # by place, for the actors that have a node
        self._start_watches: dict[int, StallWatch] = {}  # by place, for those that load their rows
        self._warned: set[str] = set()

    def wait_for_start(self) -> None:
        """Wait for the actors to start, so that the first round is not held up by it."""
        self.present()
        deadline = time.monotonic() + _START_SECONDS
        while self._starting and (left := deadline - time.monotonic()) > 0:
            ray.wait(list(self._starting), timeout=left)
            self.present()

    def present(self) -> list[int]:
        """Return the places whose actors are ready. Wait if there is none."""
        deadline = time.monotonic() + self._timeout
        failures = [0] * len(self._actors)  # one lost machine fails many places at once
        while starting := list(self._starting):
            for started in ray.wait(starting, num_returns=len(starting), timeout=0)[0]:
                place = self._starting.pop(started)
                self._start_watches.pop(place, None)
                try:
                    result = ray.get(started)
                except ray.exceptions.RayError as error:
                    failures[place] += 1
                    if failures[place] >= _TRIES or isinstance(error, ray.exceptions.RayTaskError):
                        raise RunError(f"A Ray worker cannot start: {error}") from error
                    self._replace(place)
                else:
                    self._advance(place, result)
            for watch in self._start_watches.values():
                watch.poll()
            if len(self._starting) < len(self._actors):
                break
            if self._placed:  # there is room, and loading the rows may take a while
                deadline = time.monotonic() + self._timeout
            elif time.monotonic() > deadline:
                raise RunError(f"Ray had no room for a worker within {self._timeout:g} seconds.")
            ray.wait(list(self._starting), timeout=1)
        return sorted(set(range(len(self._actors))) - set(self._starting.values()))

    def call(self, place: int, *arguments: Any, tries: int = _TRIES) -> Callable[[], Any]:
        """Start ``handle`` at a place, or at another if it is empty. Return what waits for it."""
        if place in self._starting.values():
            present = self.present()
            place = present[place % len(present)]
        actor = self._actors[place]
        address = self._placed[place]
        future = actor.handle.remote(*arguments)

        def wait() -> Any:
            watch = StallWatch(address, self._timeout)
            while not ray.wait([future], timeout=1)[0]:
                watch.poll()
            try:
                return ray.get(future)
            except _LOST as error:
                if tries == 1:
                    raise RunError(f"Ray workers keep dying: {error}") from error
            except ray.exceptions.RayError as error:
                raise RunError(f"A Ray worker failed: {error}") from error
            if self._actors[place] is actor:
                log.warning("A Ray worker was lost. Its sites are served again.")
                self._replace(place)
            return self.call(place, *arguments, tries=tries - 1)()

        return wait

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)

    def _advance(self, place: int, result: Any) -> None:
        """Take what an actor's ``address`` has returned, or after that its ``start``."""
        if place not in self._placed:
            self._placed[place] = result
            self._start_watches[place] = StallWatch(result, self._timeout)
            self._starting[self._actors[place].start.remote(self._supply(result.node))] = place
        elif result and result not in self._warned:
            self._warned.add(result)
            log.warning("%s", result)

    def _replace(self, place: int) -> None:
        self._placed.pop(place, None)
        ray.kill(self._actors[place])
        self._actors[place] = self._create()
        self._starting[self._actors[place].address.remote()] = place
