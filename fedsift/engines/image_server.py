"""Read images on the driver's machine, for the nodes of a cluster that lack their files."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray

from fedsift.data.site_data import SiteData
from fedsift.runtime.workers.carried import Carried


class ImageServer:
    def __init__(self, sites: list[Any], code: Carried) -> None:
        """``sites`` has one reference, as they can be unpickled only once the code is found."""
        code.receive()
        self._sites = ray.get(sites[0])

    def read(self, site: str, numbers: NDArray[np.int64], rng: Any) -> Any:
        return self._sites[site].features.read(numbers, rng)


def served_by(server: Any, sites: dict[str, SiteData]) -> dict[str, SiteData]:
    """Return these sites, whose features are `LazyRows`, with the server as their reader."""
    served = {}
    for name, site in sites.items():
        lazy: Any = site.features
        served[name] = replace(site, features=replace(lazy, read=partial(_fetch, server, name)))
    return served


def _fetch(server: Any, site: str, numbers: NDArray[np.int64], rng: Any) -> NDArray[Any]:
    return np.array(ray.get(server.read.remote(site, numbers, rng)))  # Ray's copy is read-only
