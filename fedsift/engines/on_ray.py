"""Run the sites on Ray actors, on a Ray that fedsift starts or on a cluster."""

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
from fedsift.engines.site_files import SiteFiles, files_to_send, store_returned_files
from fedsift.engines.worker import Worker
from fedsift.messages import Call
from fedsift.models.device import choose_device
from fedsift.runtime.grid import Pending, WorkerGrid
from fedsift.runtime.workers.actor_pool import ActorPool
from fedsift.runtime.workers.cluster import (
    NO_GPU,
    WorkerAddress,
    gpu_share,
    open_ray,
    requested_workers,
    starts_private_ray,
    this_worker,
)
from fedsift.runtime.workers.user_code import UserCode
from fedsift.sim.simulation import Simulation
from fedsift.store.run_folder import RunFolder

_MESSAGE_BYTES = 2**28  # room in the object store for each worker; Ray spills past it

log = logging.getLogger(__name__)


class WorkerActor:
    """A `Worker` as a Ray actor, with the methods that `ActorPool` calls."""

    def __init__(self, arguments: list[Any], code: UserCode) -> None:
        """Keep a reference to the worker's settings, model spec and run folder.

        ``arguments`` is a list of that one reference. The list keeps Ray from fetching it here,
        so that a failure shows in `start`.
        """
        self._arguments = arguments[0]
        self._code = code

    def address(self) -> WorkerAddress:
        """Return the actor's node and process id."""
        return this_worker()

    def start(self, rows: NodeRows) -> str | None:
        """Load the sites and build the worker. Return any warning about how the rows came."""
        self._code.receive()
        settings, spec, out = ray.get(self._arguments)
        choose_device(settings["device"])  # Ray may count a GPU that PyTorch cannot use
        sites, warning = rows.get()
        self._worker = Worker(settings, spec, sites, out)
        return warning

    def handle(self, message: Message, files: SiteFiles | None = None) -> Any:
        """Return the reply to a message. If given ``files``, also return the changed files."""
        if files is None:
            return self._worker.handle(message)
        return self._worker.handle_remote(message, files)


@contextmanager
def ray_grid(simulation: Simulation, out: Path) -> Iterator[WorkerGrid]:
    """Start the actors. The sites move out of ``simulation``, into the object store."""
    config = simulation.config
    folder = RunFolder(out, list(simulation.sites))
    is_private = starts_private_ray(config.ray.cluster())
    cores = config.workers or 1
    code = UserCode.of(references_in(config.flat()))
    store_bytes = 2 * held_bytes(simulation.sites) + cores * _MESSAGE_BYTES
    with open_ray(config.ray.cluster(), cores, store_bytes):
        resources = ray.cluster_resources()
        if not is_private:
            config = with_cluster_device(config, simulation.auto_device, resources.get("GPU", 0))
        count, share = workers_and_gpu_share(config, len(simulation.sites), resources)
        arguments = ray.put((config.flat(), simulation.spec, out))
        rows = RowSupply(simulation, code, other_nodes=not is_private)
        simulation.sites.clear()
        actor_class: Any = ray.remote(WorkerActor).options(num_cpus=1, num_gpus=share)
        create = partial(actor_class.remote, [arguments], code)
        pool = ActorPool(create, rows.for_node, count, config.sites.timeout)
        send = pool.call if is_private else partial(_send_remote, pool, folder)
        with closing(rows), closing(pool):
            pool.wait_for_start()
            yield WorkerGrid([partial(send, slot) for slot in range(count)], pool.ready_slots)


def with_cluster_device(config: Config, is_auto: bool, gpus: float) -> Config:
    """Check the workers' device against the cluster.

    ``is_auto`` says that the device was chosen for this machine, and not set by the user.
    """
    if config.device == "cuda" and not gpus:
        if not is_auto:
            raise RunError(NO_GPU)
        log.warning("The Ray cluster has no GPU, so the sites train on CPUs.")
        return config.model_copy(update={"device": "cpu"})
    if config.device == "cpu" and gpus and is_auto:
        log.warning("The sites train on CPUs. device=cuda would use the Ray cluster's GPUs.")
    return config


def workers_and_gpu_share(
    config: Config, sites: int, resources: dict[str, float]
) -> tuple[int, float]:
    """Return how many workers to ask for, and each one's part of a GPU."""
    gpus = resources.get("GPU", 0) if config.device == "cuda" else 0
    count = min(requested_workers(config.workers, gpus, resources.get("CPU", 0)), sites)
    return count, gpu_share(count, gpus)


def _send_remote(pool: ActorPool, folder: RunFolder, slot: int, message: Message) -> Pending:
    """Send a message with the sites' files, and store those that come back with the reply."""
    call = Call.from_record(message.content)
    sent = files_to_send(folder, call)
    pending = pool.call(slot, message, sent)

    def wait() -> Message:
        reply, files = pending()
        store_returned_files(folder, call, sent, files)
        return cast(Message, reply)

    return wait
