"""Start or join Ray, share its GPUs, and watch its workers. Runs and sweeps both use this."""

import logging
import math
import os
import socket
import time
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fedsift.core.errors import RunError
from fedsift.runtime.internals.ray import quiet_ray, without_rays_handlers
from fedsift.runtime.workers.stalls import kill_if_stalled, stall_limit

NO_GPU = "device=cuda, but the Ray cluster has no GPU. Add a node with one, or use device=cpu."

_CONNECT_SECONDS = 10
_MIN_WAIT_SECONDS = 60

log = logging.getLogger(__name__)


def open_ray(address: str | None, cpus: int, store_bytes: int) -> AbstractContextManager[None]:
    """Use the Ray that the caller has started, or join a cluster, or start one of this size."""
    if address and not ray.is_initialized():
        return _join_cluster(address)
    return quiet_ray(cpus, store_bytes)


def starts_private_ray(address: str | None) -> bool:
    """Say whether `open_ray` would start a Ray on this machine, and kill it after the block."""
    return not address and not ray.is_initialized()


def requested_workers(workers: int | None, gpus: float, cpus: float) -> int:
    """Return the setting ``workers``, or by default one worker for each GPU, or else each core."""
    return workers or int(gpus) or int(cpus) or 1


def seconds_to_get_worker(timeout: float) -> float:
    """Return how many seconds Ray may take to provide a worker, given ``sites.timeout``.

    That is at least a minute. Users set a short timeout to simulate stragglers, and a busy machine
    cannot start a worker that fast.
    """
    return max(timeout, _MIN_WAIT_SECONDS)


def gpu_share(workers: int, gpus: float) -> float:
    """Return the part of a GPU that each worker reserves: a whole one, unless there are too few."""
    if not gpus:
        return 0
    workers_per_gpu = math.ceil(workers / gpus)
    return math.floor(1000 / workers_per_gpu) / 1000  # rounded down, so that the parts fit


def this_node() -> str:
    """Return the id of the Ray node on which this process runs."""
    return str(ray.get_runtime_context().get_node_id())


class WorkerAddress(NamedTuple):
    """A Ray worker's node, and its process id there."""

    node: str
    pid: int


def this_worker() -> WorkerAddress:
    """Return the address of this process."""
    return WorkerAddress(this_node(), os.getpid())


class StallWatch:
    """Kills a Ray worker that stalls. Ray then reports that like any other death.

    Nothing runs on its node unless a reply takes longer than ``timeout``, from ``sites.timeout``.
    """

    def __init__(self, worker: WorkerAddress, timeout: float) -> None:
        self._worker = worker
        self._limit = stall_limit(timeout)
        self._next_check = time.monotonic() + self._limit
        self._check: Any = None

    def poll(self) -> None:
        """Start a check on the worker's node if one is due. Call this while waiting for a reply."""
        if time.monotonic() < self._next_check:
            return
        if self._check is None or ray.wait([self._check], timeout=0)[0]:
            check = on_node(self._worker.node, kill_if_stalled, max_retries=0)
            self._check = check.remote(self._worker.pid, self._limit)
            self._next_check = time.monotonic() + self._limit


def on_node(node: str, work: Any, **options: Any) -> Any:
    """Make a function or class remote, on this node. It reserves no core, as workers hold all."""
    affinity: Any = NodeAffinitySchedulingStrategy(node, soft=False)
    return ray.remote(num_cpus=0, scheduling_strategy=affinity, **options)(work)


@contextmanager
def _join_cluster(address: str) -> Iterator[None]:
    try:
        # Ray would keep trying a wrong address for many minutes.
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.port:
            socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
        without_tips = warnings.catch_warnings(action="ignore", category=FutureWarning)
        with without_tips, without_rays_handlers():
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError) as error:
        raise RunError(f"Cannot join the Ray cluster at {address}: {error}") from None
    try:
        if not ray.cluster_resources().get("CPU"):
            log.warning("The cluster has no core yet. The work waits for one, up to sites.timeout.")
        yield
    finally:
        ray.shutdown()
