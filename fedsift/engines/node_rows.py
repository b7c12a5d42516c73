"""How the sites' rows reach each node of a cluster: read there if large, or else sent to it.

The driver's copy stays in its own node's object store. Ray moves it only to a node that asks.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray

from fedsift.config.parse import parse
from fedsift.core.errors import InputError, some
from fedsift.core.lazy_rows import LazyRows
from fedsift.data.digests import whole_digests
from fedsift.data.site_data import SiteData
from fedsift.engines.image_server import ImageServer, served_by
from fedsift.models.spec import ModelSpec
from fedsift.runtime.workers.cluster import on_node, this_node
from fedsift.runtime.workers.user_code import UserCode
from fedsift.sim.dataset import rebuilt_sites
from fedsift.sim.simulation import Simulation

LARGE_BYTES = 2**28  # below this, sending the rows is not worth a process that reads them

Sites = dict[str, SiteData]


def held_bytes(sites: Mapping[str, SiteData]) -> int:
    own = sites.values()
    size = sum(site.evidence.nbytes for site in own)
    size += sum(site.features.nbytes for site in own if not isinstance(site.features, LazyRows))
    return size + sum(site.sheet.packed.nbytes for site in own if site.sheet)


@dataclass(frozen=True)
class NodeRows:
    """Where the workers of one node find the sites."""

    shipped: Any  # a reference to the driver's copy
    reading: Any = None  # one to the result of the node's `_read`
    timeout: float | None = None  # for that result
    images: Any = None  # the `ImageServer`, if the rows are lazy

    def get(self) -> tuple[Sites, str | None]:
        """Return the sites, and a warning if the node should have read them but could not."""
        try:
            own = self.reading and ray.get(self.reading, timeout=self.timeout)
        except ray.exceptions.RayTaskError as error:
            reason = str(error.cause) if isinstance(error.cause, InputError) else repr(error.cause)
        except ray.exceptions.GetTimeoutError:
            reason = f"Reading took over sites.timeout={self.timeout:g} seconds."
        except ray.exceptions.RayError as error:
            reason = f"The reading process ended with {type(error).__name__}."
        else:
            return own or ray.get(self.shipped), None
        node = f"The Ray node {ray.util.get_node_ip_address()} ({this_node()[:8]})"
        if self.images:
            warning = f"{node} gets every batch of images from this machine, which is slow."
            return served_by(self.images, ray.get(self.shipped)), f"{warning} {reason}"
        return ray.get(self.shipped), f"{node} gets the rows from this machine instead. {reason}"


class RowSupply:
    """The driver's side. It has each other node read once, when the first worker lands there."""

    def __init__(self, simulation: Simulation, code: UserCode, other_nodes: bool) -> None:
        config, sites = simulation.config, simulation.sites
        self._code, self._timeout, self._images = code, config.sites.timeout, None
        self._shipped = ray.put(sites)
        self._nodes = {this_node(): NodeRows(self._shipped)}
        self._lazy = any(isinstance(site.features, LazyRows) for site in sites.values())
        # Running a frozen encoder again would cost more than sending its vectors.
        readable = not (simulation.from_python or config.model.backbone)
        reads = other_nodes and (self._lazy or (readable and held_bytes(sites) >= LARGE_BYTES))
        self._digests = whole_digests(sites, simulation.digests) if reads else None
        self._run = config.flat(), simulation.spec

    def for_node(self, node: str) -> NodeRows:
        if self._digests is None:
            return NodeRows(self._shipped)
        if node not in self._nodes:
            if self._lazy and not self._images:
                server = on_node(this_node(), ImageServer)
                self._images = server.remote([self._shipped], self._code)
            # The process sees the true labels, so it ends with this call and never hosts a worker.
            read = on_node(node, _read, max_calls=1, max_retries=0)
            lazy = [self._shipped] if self._lazy else []
            reading = read.remote(self._code, *self._run, lazy, self._digests)
            self._nodes[node] = NodeRows(self._shipped, reading, self._timeout, self._images)
        return self._nodes[node]

    def close(self) -> None:
        with suppress(Exception):  # the cluster may be what has failed
            if self._images:
                ray.kill(self._images)
            for reading in filter(None, (rows.reading for rows in self._nodes.values())):
                ray.cancel(reading, force=True)


def _read(
    code: UserCode,
    settings: dict[str, Any],
    spec: ModelSpec,
    lazy: list[Any],
    digests: dict[str, str],
) -> Sites | None:
    """Return the sites as this node reads them, if they are the driver's.

    ``lazy`` may refer to sites that only list their images. Then those are checked, and no more.
    """
    code.receive()
    sites = ray.get(lazy[0]) if lazy else rebuilt_sites(parse(settings), spec)
    found = whole_digests(sites)
    if other := [name for name in digests | found if digests.get(name) != found.get(name)]:
        raise InputError(f"Its files give other rows for {some(other)}.")
    return None if lazy else sites
