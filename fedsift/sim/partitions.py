"""Ways to share rows among sites. Each gives every row exactly one site; a site may get none."""

from collections.abc import Callable

import numpy as np
import pymetis
from numpy.typing import NDArray

from fedsift.config.schema import SiteSettings
from fedsift.core.evidence import Labels
from fedsift.data.graph import Adjacency

Owners = NDArray[np.int64]


def partition(
    labels: Labels, sites: SiteSettings, rng: np.random.Generator, graph: Adjacency | None = None
) -> Owners:
    """Return the number of each row's site."""
    assert sites.count  # `parse` fills in both
    assert sites.partition
    if sites.partition == "community":
        assert graph is not None
        return _communities(graph, sites.count, rng)
    return _PARTITIONS[sites.partition](labels, sites.count, sites, rng)


def _communities(graph: Adjacency, count: int, rng: np.random.Generator) -> Owners:
    """Cut the graph into parts of about equal size with few edges between them, by METIS."""
    nodes = graph.shape[0]
    if count == 1 or 2 * count > nodes or not graph.nnz:  # METIS has nothing to choose
        return np.asarray(np.arange(nodes) * count // nodes)
    adjacency = pymetis.CSRAdjacency(graph.indptr, graph.indices)
    options = pymetis.Options(seed=int(rng.integers(2**31)))
    return np.asarray(pymetis.part_graph(count, adjacency, options=options).vertex_part, np.int64)


def _deal(rows: int, shares: NDArray[np.float64], rng: np.random.Generator) -> Owners:
    """Give each site its share of the rows. The random offset rounds in no site's favour."""
    positions = (rng.permutation(rows) + rng.random()) / rows
    return np.searchsorted(np.cumsum(shares)[:-1], positions, side="right")


def _dirichlet_shares(
    count: int, sites: SiteSettings, rng: np.random.Generator
) -> NDArray[np.float64]:
    return rng.dirichlet(np.full(count, sites.alpha))


def _iid(labels: Labels, count: int, _: SiteSettings, rng: np.random.Generator) -> Owners:
    return rng.permutation(len(labels)) % count


def _quantity(labels: Labels, count: int, sites: SiteSettings, rng: np.random.Generator) -> Owners:
    return _deal(len(labels), _dirichlet_shares(count, sites, rng), rng)


def _by_class(
    labels: Labels, holds: NDArray[np.bool_], sites: SiteSettings, rng: np.random.Generator
) -> Owners:
    """Share each class among its holders. ``holds`` is classes × sites."""
    owners = np.empty_like(labels)
    for label, holding in zip(np.unique(labels), holds, strict=True):
        rows, holders = np.flatnonzero(labels == label), np.flatnonzero(holding)
        owners[rows] = holders[_deal(len(rows), _dirichlet_shares(len(holders), sites, rng), rng)]
    return owners


def _dirichlet(labels: Labels, count: int, sites: SiteSettings, rng: np.random.Generator) -> Owners:
    return _by_class(labels, np.ones((len(np.unique(labels)), count), bool), sites, rng)


def _bernoulli_dirichlet(
    labels: Labels, count: int, sites: SiteSettings, rng: np.random.Generator
) -> Owners:
    classes = len(np.unique(labels))
    holds = rng.random((classes, count)) < sites.presence
    # A site that drew no class gets one, and so does a class that drew no site.
    idle = np.flatnonzero(~holds.any(0))
    holds[rng.integers(classes, size=len(idle)), idle] = True
    unheld = np.flatnonzero(~holds.any(1))
    holds[unheld, rng.integers(count, size=len(unheld))] = True
    return _by_class(labels, holds, sites, rng)


def _shards(labels: Labels, count: int, sites: SiteSettings, rng: np.random.Generator) -> Owners:
    shards = count * sites.shards
    places = np.lexsort((rng.random(len(labels)), labels)).argsort()
    return np.asarray(rng.permutation(shards)[places * shards // len(labels)] % count)


_PARTITIONS: dict[str, Callable[[Labels, int, SiteSettings, np.random.Generator], Owners]] = {
    "iid": _iid,
    "dirichlet": _dirichlet,
    "bernoulli-dirichlet": _bernoulli_dirichlet,
    "shards": _shards,
    "quantity": _quantity,
}
