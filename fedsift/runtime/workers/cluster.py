"""Which Ray to use, how to share its GPUs, and how to put work on one of its nodes."""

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

log = logging.getLogger(__name__)


def open_ray(address: str | None, cpus: int, store_bytes: int) -> AbstractContextManager[None]:
    """Use the Ray that the caller has started, or join a cluster, or start one of this size."""
    joins = address and not ray.is_initialized()
    return _joined(str(address)) if joins else quiet_ray(cpus, store_bytes)


def gpu_share(workers: int, gpus: float) -> float:
    """Return the part of a GPU that each worker reserves: a whole one, unless there are too few."""
    return math.floor(1000 / math.ceil(workers / gpus)) / 1000 if gpus else 0


def this_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


class WorkerAddress(NamedTuple):
    node: str
    pid: int


def this_worker() -> WorkerAddress:
    return WorkerAddress(this_node(), os.getpid())


class StallWatch:
    """Has a Ray worker killed if it stalls, which Ray then reports like any other death.

    Nothing runs on its node unless a reply takes longer than ``timeout``, from ``sites.timeout``.
    """

    def __init__(self, worker: WorkerAddress, timeout: float) -> None:
        self._worker = worker
        self._limit = stall_limit(timeout)
        self._next_look = time.monotonic() + self._limit
        self._look: Any = None

    def poll(self) -> None:
        """Call this now and then, while waiting for the worker."""
        if time.monotonic() < self._next_look:
            return
        if self._look is None or ray.wait([self._look], timeout=0)[0]:
            look = on_node(self._worker.node, kill_if_stalled, max_retries=0)
            self._look = look.remote(self._worker.pid, self._limit)
            self._next_look = time.monotonic() + self._limit


def on_node(node: str, work: Any, **options: Any) -> Any:
    """Make a function or class remote, on this node. It reserves no core, as workers hold all."""
    there: Any = NodeAffinitySchedulingStrategy(node, soft=False)
    return ray.remote(num_cpus=0, scheduling_strategy=there, **options)(work)


@contextmanager
def _joined(address: str) -> Iterator[None]:
    try:
        # Ray would keep trying a wrong address for many minutes.
        if (parts := urlsplit(address if "://" in address else f"//{address}")).port:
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
