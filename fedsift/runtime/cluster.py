"""Which Ray to use, how to share its GPUs, and how to put work on one of its nodes."""

import logging
import math
import socket
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fedsift.core.errors import RunError
from fedsift.runtime.internals.ray import quiet_ray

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
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # Ray's tips
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError) as error:
        raise RunError(f"Cannot join the Ray cluster at {address}: {error}") from None
    try:
        if not ray.cluster_resources().get("CPU"):
            log.warning("The cluster has no core yet. The work waits until a node brings one.")
        yield
    finally:
        ray.shutdown()
