"""How the sites' rows reach each node of a cluster: read there if large, or else sent to it.

The driver's copy stays in its own node's object store. Ray moves it only to a node that asks.
A node that lacks the files of images fetches each batch from the driver's `ImageServer`.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray

from fedsift.config.parse import parse
from fedsift.core.errors import InputError, some
from fedsift.core.lazy_rows import LazyRows
from fedsift.data.digests import whole_digests
from fedsift.data.site_data import SiteData
from fedsift.models.spec import ModelSpec
from fedsift.runtime.workers.cluster import on_node, this_node
from fedsift.runtime.workers.user_code import UserCode
from fedsift.sim.dataset import rebuilt_sites
from fedsift.sim.simulation import Simulation

LARGE_BYTES = 2**28  # below this, sending the rows is not worth a process that reads them


def held_bytes(sites: Mapping[str, SiteData]) -> int:
    """Return the memory that the sites' rows take. Images that are read on demand take none."""
    size = 0
    for site in sites.values():
        size += site.evidence.nbytes
        if not isinstance(site.features, LazyRows):
            size += site.features.nbytes
        if site.sheet:
            size += site.sheet.packed.nbytes
    return size


@dataclass(frozen=True)
class NodeRows:
    """Where the workers of one node find the sites.

    Attributes:
        shipped: Ray's reference to the driver's copy.
        reading: Ray's reference to the result of `_read`, if the node reads the rows itself.
        timeout: The seconds to wait for that result.
        images: The driver's `ImageServer`, if the rows are images that are read on demand.
    """

    shipped: Any
    reading: Any = None
    timeout: float | None = None
    images: Any = None

    def get(self) -> tuple[dict[str, SiteData], str | None]:
        """Return the sites, and a warning if the node should have read them but could not."""
        try:
            local_sites = self.reading and ray.get(self.reading, timeout=self.timeout)
        except ray.exceptions.RayTaskError as error:
            reason = str(error.cause) if isinstance(error.cause, InputError) else repr(error.cause)
        except ray.exceptions.GetTimeoutError:
            reason = f"Reading took over sites.timeout={self.timeout:g} seconds."
        except ray.exceptions.RayError as error:
            reason = f"The reading process ended with {type(error).__name__}."
        else:
            return local_sites or ray.get(self.shipped), None
        node = f"The Ray node {ray.util.get_node_ip_address()} ({this_node()[:8]})"
        if self.images:
            warning = f"{node} gets every batch of images from this machine, which is slow."
            return _served_by(self.images, ray.get(self.shipped)), f"{warning} {reason}"
        return ray.get(self.shipped), f"{node} gets the rows from this machine instead. {reason}"


class RowSupply:
    """The driver's side. It has each other node read once, when the first worker lands there.

    Args:
        simulation: The opened run, with the driver's copy of the sites.
        code: The user's code, which reading may need.
        other_nodes: Whether the cluster has any node beside the driver's.
    """

    def __init__(self, simulation: Simulation, code: UserCode, other_nodes: bool) -> None:
        config = simulation.config
        sites = simulation.sites
        self._code = code
        self._timeout = config.sites.timeout
        self._settings = config.flat()
        self._spec = simulation.spec
        self._image_server: Any = None
        self._shipped = ray.put(sites)
        self._rows_by_node = {this_node(): NodeRows(self._shipped)}
        self._is_lazy = any(isinstance(site.features, LazyRows) for site in sites.values())

        # Running a frozen encoder again would cost more than sending its vectors.
        can_reread = not (simulation.from_python or config.model.backbone)
        self._digests: dict[str, str] | None = None  # set only if other nodes read the rows
        if other_nodes and (self._is_lazy or (can_reread and held_bytes(sites) >= LARGE_BYTES)):
            self._digests = whole_digests(sites, simulation.digests)

    def for_node(self, node: str) -> NodeRows:
        """Return where a node's workers find the sites. The first call starts any reading there."""
        if self._digests is None:
            return NodeRows(self._shipped)
        if node not in self._rows_by_node:
            self._rows_by_node[node] = self._start_reading(node)
        return self._rows_by_node[node]

    def close(self) -> None:
        """Stop the image server, and any reading that is still going on."""
        with suppress(Exception):  # the cluster may be what has failed
            if self._image_server:
                ray.kill(self._image_server)
            for rows in self._rows_by_node.values():
                if rows.reading:
                    ray.cancel(rows.reading, force=True)

    def _start_reading(self, node: str) -> NodeRows:
        # A reference is passed in a list, as Ray would otherwise replace it with its value.
        if self._is_lazy and not self._image_server:
            server = on_node(this_node(), ImageServer)
            self._image_server = server.remote([self._shipped], self._code)
        # The process sees the true labels, so it ends with this call and never hosts a worker.
        read = on_node(node, _read, max_calls=1, max_retries=0)
        lazy = [self._shipped] if self._is_lazy else []
        reading = read.remote(self._code, self._settings, self._spec, lazy, self._digests)
        return NodeRows(self._shipped, reading, self._timeout, self._image_server)


def _read(
    code: UserCode,
    settings: dict[str, Any],
    spec: ModelSpec,
    lazy: list[Any],
    digests: dict[str, str],
) -> dict[str, SiteData] | None:
    """Read the sites on this node, and check that they are the same as the driver's.

    ``lazy`` may hold a reference to sites that only list their images. Then this node's copies of
    those images are checked, and None is returned.
    """
    code.receive()
    sites = ray.get(lazy[0]) if lazy else rebuilt_sites(parse(settings), spec)
    local_digests = whole_digests(sites)
    differing = [
        name for name in digests | local_digests if digests.get(name) != local_digests.get(name)
    ]
    if differing:
        raise InputError(f"Its files give other rows for {some(differing)}.")
    return None if lazy else sites


class ImageServer:
    """A Ray actor on the driver's node, which reads batches of images for other nodes."""

    def __init__(self, sites: list[Any], code: UserCode) -> None:
        """Load the sites.

        ``sites`` is a list of one reference. The list keeps Ray from unpickling the sites before
        the user's code has been received.
        """
        code.receive()
        self._sites = ray.get(sites[0])

    def read(self, site: str, numbers: NDArray[np.int64], rng: Any) -> Any:
        """Return the images of these rows of a site."""
        return self._sites[site].features.read(numbers, rng)


def _served_by(server: Any, sites: dict[str, SiteData]) -> dict[str, SiteData]:
    """Return these sites, whose features are `LazyRows`, with the server as their reader."""
    served = {}
    for name, site in sites.items():
        lazy_rows: Any = site.features
        features = replace(lazy_rows, read=partial(_fetch, server, name))
        served[name] = replace(site, features=features)
    return served


def _fetch(server: Any, site: str, numbers: NDArray[np.int64], rng: Any) -> NDArray[Any]:
    return np.array(ray.get(server.read.remote(site, numbers, rng)))  # Ray's copy is read-only
