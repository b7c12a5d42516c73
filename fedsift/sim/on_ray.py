"""Workers as resident Ray actors, on a Ray of our own or on a cluster."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

import ray
from flwr.app import Message

from fedsift.config.own_code import references_in
from fedsift.config.schema import Config
from fedsift.core.lazy_rows import LazyRows
from fedsift.runtime.actor_pool import ActorPool
from fedsift.runtime.carried import Carried
from fedsift.runtime.cluster import gpu_share, open_ray
from fedsift.runtime.grid import Pending, WorkerGrid
from fedsift.runtime.records import Call
from fedsift.sim.simulation import Simulation
from fedsift.sim.worker import SiteFiles, Worker, outgoing, store
from fedsift.store.run_folder import RunFolder

_MESSAGE_BYTES = 2**28  # room in the object store for each worker; Ray spills past it


class WorkerActor:
    def __init__(self, arguments: list[Any], code: Carried) -> None:
        """``arguments`` has one reference, in a list so that `start` is what may fail on it."""
        self._arguments, self._code = arguments[0], code

    def start(self) -> None:
        self._code.receive()
        self._worker = Worker(*ray.get(self._arguments))

    def handle(self, message: Message, files: SiteFiles | None = None) -> Any:
        if files is None:
            return self._worker.handle(message)
        return self._worker.handle_remote(message, files)


@contextmanager
def ray_grid(simulation: Simulation, out: Path) -> Iterator[WorkerGrid]:
    """Start the actors. The sites move out of ``simulation``, into the object store."""
    config, folder = simulation.config, RunFolder(out, list(simulation.sites))
    ours, cores = not (config.ray.cluster() or ray.is_initialized()), config.workers or 1
    sites = simulation.sites.values()
    code = Carried.of(references_in(config.flat()))
    data_bytes = sum(site.evidence.nbytes for site in sites)
    data_bytes += sum(s.features.nbytes for s in sites if not isinstance(s.features, LazyRows))
    data_bytes += sum(site.sheet.packed.nbytes for site in sites if site.sheet)
    with open_ray(config.ray.cluster(), cores, 2 * data_bytes + cores * _MESSAGE_BYTES):
        count, share = _room(config, len(simulation.sites), ray.cluster_resources())
        arguments = ray.put((config.flat(), simulation.spec, simulation.sites, out))
        simulation.sites.clear()
        remote: Any = ray.remote(WorkerActor).options(num_cpus=1, num_gpus=share)
        pool = ActorPool(partial(remote.remote, [arguments], code), count, config.sites.timeout)
        send = pool.call if ours else partial(_send_remote, pool, folder)
        try:
            pool.wait_for_start()
            yield WorkerGrid([partial(send, place) for place in range(count)], pool.present)
        finally:
            pool.close()


def _room(config: Config, sites: int, resources: dict[str, float]) -> tuple[int, float]:
    """Return how many workers to ask for, and each one's part of a GPU."""
    gpus = resources.get("GPU", 0) if config.device == "cuda" else 0
    count = min(config.workers or int(gpus or resources.get("CPU", 0)) or 1, sites)
    return count, gpu_share(count, gpus)


def _send_remote(pool: ActorPool, folder: RunFolder, place: int, message: Message) -> Pending:
    call = Call.from_record(message.content)
    pending = pool.call(place, message, outgoing(folder, call))

    def wait() -> Message:
        reply, files = pending()
        store(folder, call, files)
        return cast(Message, reply)

    return wait
