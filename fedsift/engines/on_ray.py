"""Workers as resident Ray actors."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import ray
from flwr.app import Message

from fedsift.engines.grid import Pending, Send
from fedsift.engines.quiet_ray import quiet_ray
from fedsift.engines.worker import Worker
from fedsift.errors import RunError
from fedsift.sim.simulation import Simulation

_MESSAGE_BYTES = 2**28  # room in the object store for each worker; Ray spills past it
# A worker holds nothing that cannot be made again, so one that dies is replaced and asked anew.
_REVIVAL = {"max_restarts": -1, "max_task_retries": 3}


class WorkerActor:
    """It is set up by its first message, as Ray warns of reviving an actor that has arguments."""

    _worker: Worker | None = None

    def handle(self, arguments: list[Any], message: Message) -> Message:
        """``arguments`` has one reference, in a list so that Ray does not fetch it every time."""
        self._worker = self._worker or Worker(*ray.get(arguments[0]))
        return self._worker.handle(message)


@contextmanager
def ray_workers(simulation: Simulation, out: Path) -> Iterator[list[Send]]:
    """Start the actors. The sites move out of ``simulation``, into the object store."""
    count = simulation.config.workers or 1
    data_bytes = sum(
        site.features.nbytes
        + site.evidence.nbytes
        + (site.sheet.packed.nbytes if site.sheet else 0)
        for site in simulation.sites.values()
    )
    with quiet_ray(count, 2 * data_bytes + count * _MESSAGE_BYTES):
        arguments = ray.put((simulation.config.flat(), simulation.card, simulation.sites, out))
        simulation.sites.clear()
        # An actor that reserved a core would wait for ever in a caller's Ray that has too few.
        remote: Any = ray.remote(WorkerActor).options(num_cpus=0, **_REVIVAL)
        actors = [remote.remote() for _ in range(count)]
        try:
            yield [partial(_send, actor, arguments) for actor in actors]
        finally:
            for actor in actors:
                ray.kill(actor)


def _send(actor: Any, arguments: Any, message: Message) -> Pending:
    return partial(_wait, actor.handle.remote([arguments], message))


def _wait(future: Any) -> Message:
    try:
        reply: Message = ray.get(future)
    except ray.exceptions.RayError as error:
        raise RunError(f"A Ray worker failed: {error}") from error
    return reply
