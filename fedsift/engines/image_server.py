"""Read images on the driver's machine, for the nodes of a cluster that lack their files."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray

from fedsift.data.site_data import SiteData
from fedsift.runtime.workers.user_code import UserCode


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


def served_by(server: Any, sites: dict[str, SiteData]) -> dict[str, SiteData]:
    """Return these sites, whose features are `LazyRows`, with the server as their reader."""
    served = {}
    for name, site in sites.items():
        lazy_rows: Any = site.features
        features = replace(lazy_rows, read=partial(_fetch, server, name))
        served[name] = replace(site, features=features)
    return served


def _fetch(server: Any, site: str, numbers: NDArray[np.int64], rng: Any) -> NDArray[Any]:
    return np.array(ray.get(server.read.remote(site, numbers, rng)))  # Ray's copy is read-only
