"""Workers as resident Ray actors, on a Ray of our own or on a cluster."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

import ray
from flwr.app import Message

from fedsift.config.schema import Config
from fedsift.config.user_code import references_in
from fedsift.core.errors import RunError
from fedsift.engines.node_rows import NodeRows, RowSupply, held_bytes
from fedsift.engines.worker import SiteFiles, Worker, outgoing, store
from fedsift.messages import Call
from fedsift.models.device import choose_device
from fedsift.runtime.grid import Pending, WorkerGrid
from fedsift.runtime.workers.actor_pool import ActorPool
from fedsift.runtime.workers.carried import Carried
from fedsift.runtime.workers.cluster import NO_GPU, WorkerAddress, gpu_share, open_ray, this_worker
from fedsift.sim.simulation import Simulation
from fedsift.store.run_folder import RunFolder

_MESSAGE_BYTES = 2**28  # room in the object store for each worker; Ray spills past it

log = logging.getLogger(__name__)


class WorkerActor:
    def __init__(self, arguments: list[Any], code: Carried) -> None:
        """``arguments`` has one reference, in a list so that `start` is what may fail on it."""
        self._arguments, self._code = arguments[0], code

    def address(self) -> WorkerAddress:
        return this_worker()

    def start(self, rows: NodeRows) -> str | None:
        self._code.receive()
        settings, spec, out = ray.get(self._arguments)
        choose_device(settings["device"])  # Ray may count a GPU that PyTorch cannot use
        sites, warning = rows.get()
        self._worker = Worker(settings, spec, sites, out)
        return warning

    def handle(self, message: Message, files: SiteFiles | None = None) -> Any:
        if files is None:
            return self._worker.handle(message)
        return self._worker.handle_remote(message, files)


@contextmanager
def ray_grid(simulation: Simulation, out: Path) -> Iterator[WorkerGrid]:
    """Start the actors. The sites move out of ``simulation``, into the object store."""
    config, folder = simulation.config, RunFolder(out, list(simulation.sites))
    ours, cores = not (config.ray.cluster() or ray.is_initialized()), config.workers or 1
    code = Carried.of(references_in(config.flat()))
    store_bytes = 2 * held_bytes(simulation.sites) + cores * _MESSAGE_BYTES
    with open_ray(config.ray.cluster(), cores, store_bytes):
        resources = ray.cluster_resources()
        if not ours:
            config = _with_device(config, simulation.auto_device, resources.get("GPU", 0))
        count, share = _room(config, len(simulation.sites), resources)
        arguments = ray.put((config.flat(), simulation.spec, out))
        rows = RowSupply(simulation, code, other_nodes=not ours)
        simulation.sites.clear()
        remote: Any = ray.remote(WorkerActor).options(num_cpus=1, num_gpus=share)
        create = partial(remote.remote, [arguments], code)
        pool = ActorPool(create, rows.for_node, count, config.sites.timeout)
        send = pool.call if ours else partial(_send_remote, pool, folder)
        with closing(rows), closing(pool):
            pool.wait_for_start()
            yield WorkerGrid([partial(send, place) for place in range(count)], pool.present)


def _with_device(config: Config, auto: bool, gpus: float) -> Config:
    """Check the workers' device against the cluster. ``auto`` has followed this machine."""
    if config.device == "cuda" and not gpus:
        if not auto:
            raise RunError(NO_GPU)
        log.warning("The Ray cluster has no GPU, so the sites train on CPUs.")
        return config.model_copy(update={"device": "cpu"})
    if config.device == "cpu" and gpus and auto:
        log.warning("The sites train on CPUs. device=cuda would use the Ray cluster's GPUs.")
    return config


def _room(config: Config, sites: int, resources: dict[str, float]) -> tuple[int, float]:
    """Return how many workers to ask for, and each one's part of a GPU."""
    gpus = resources.get("GPU", 0) if config.device == "cuda" else 0
    count = min(config.workers or int(gpus or resources.get("CPU", 0)) or 1, sites)
    return count, gpu_share(count, gpus)


def _send_remote(pool: ActorPool, folder: RunFolder, place: int, message: Message) -> Pending:
    call = Call.from_record(message.content)
    sent = outgoing(folder, call)
    pending = pool.call(place, message, sent)

    def wait() -> Message:
        reply, files = pending()
        store(folder, call, sent, files)
        return cast(Message, reply)

    return wait
