"""Decide which rows each site holds. Every row gets exactly one site; a site may get none."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsift.config.parse import parse
from fedsift.config.schema import Config, SiteSettings, is_user_partition
from fedsift.core.errors import InputError
from fedsift.core.evidence import Labels
from fedsift.core.optional import require
from fedsift.core.seeds import generator
from fedsift.data.dataset import Dataset
from fedsift.data.graph import Adjacency
from fedsift.data.labels.coding import in_order
from fedsift.data.readers.python_objects import Frames
from fedsift.data.tables import Indices
from fedsift.sim.own_partition import UNUSED, own_owners

Owners = NDArray[np.int64]
Rng = np.random.Generator
_ROWS_A_SITE = 200  # of a file that is split at random; fewer would make most categories rare


def site_settings(config: Config, dataset: Dataset, notes: list[str]) -> dict[str, Any]:
    """Return the keys for how the user's own rows are shared, if none says so."""
    if config.sites.partition or config.data.site:
        return {}
    if dataset.sites is not None:
        return {"sites.partition": "files"}
    rows = min(dataset.source_rows, config.data.limit or dataset.source_rows)
    count = min(max(rows // _ROWS_A_SITE, 2), 10)
    notes.append(f"No column names the sites, so the rows are shared at random among {count}.")
    return {"sites.partition": "iid", "sites.count": count}


def numbered_sites(count: int) -> list[str]:
    return [f"site-{number:0{len(str(count - 1))}}" for number in range(count)]


def rows_by_site(
    dataset: Dataset, config: Config, notes: list[str], frames: Frames | None = None
) -> dict[str, Indices]:
    """Return the rows of each site that has any. Its training rows come first."""
    if chosen := site_settings(config, dataset, notes):
        config = parse(config.flat() | chosen)
    if (own := config.sites.partition) and is_user_partition(own):
        owners, names = _own(own, dataset, config, frames, notes)
    elif dataset.sites is None:
        assert config.sites.count
        names = numbered_sites(config.sites.count)
        rng, edges = generator(config.data_seed, "partition"), dataset.graph and dataset.graph.edges
        # A group goes where its first row does.
        firsts = dataset.groups.firsts if dataset.groups else np.arange(len(dataset.rows))
        leaders, groups = np.unique(firsts, return_inverse=True)
        owners = partition(
            dataset.strata[leaders[leaders < dataset.trained]], config.sites, rng, edges
        )
        owners = np.concatenate([owners, rng.choice(owners, len(leaders) - len(owners))])[groups]
    else:
        names = in_order(set(dataset.sites))
        owners = pd.Index(names).get_indexer(dataset.sites)
    ends = np.bincount(owners + 1, minlength=len(names) + 1).cumsum()  # `UNUSED` rows come first
    site_rows = dict(
        zip(names, np.split(owners.argsort(kind="stable"), ends[:-1])[1:], strict=True)
    )
    if empty := [name for name, rows in site_rows.items() if not len(rows)]:
        notes.append(f"Skipped, as they hold no rows: {', '.join(empty)}.")
    return {name: rows for name, rows in site_rows.items() if len(rows)}


def _own(
    name: str, dataset: Dataset, config: Config, frames: Frames | None, notes: list[str]
) -> tuple[Owners, list[str]]:
    owners, sites = own_owners(name, dataset, frames)
    names = numbered_sites(sites) if isinstance(sites, int) else sites
    if (count := config.sites.count) and count != len(names):
        raise InputError(f"sites.count={count}, but sites.partition has {len(names)} sites.")
    if not len(used := owners[: dataset.trained][owners[: dataset.trained] != UNUSED]):
        raise InputError("sites.partition names no training row.")
    if unused := dataset.trained - len(used):
        notes.append(f"{unused:,} training rows are at no site of sites.partition, and unused.")
    rest = generator(config.data_seed, "partition").choice(used, len(dataset.rows) - len(owners))
    owners = np.concatenate([owners, rest])
    return np.where(np.isin(owners, used), owners, UNUSED), names  # a site needs a training row


def partition(
    labels: Labels, sites: SiteSettings, rng: Rng, graph: Adjacency | None = None
) -> Owners:
    """Return the number of each row's site."""
    assert sites.count  # `parse` fills in both
    assert sites.partition
    if sites.partition == "community":
        assert graph is not None
        return _communities(graph, sites.count, rng)
    return _PARTITIONS[sites.partition](labels, sites.count, sites, rng)


def _communities(graph: Adjacency, count: int, rng: Rng) -> Owners:
    """Cut the graph into parts of about equal size with few edges between them, by METIS."""
    nodes = graph.shape[0]
    if count == 1 or 2 * count > nodes or not graph.nnz:  # METIS has nothing to choose
        return np.asarray(np.arange(nodes) * count // nodes)
    require("sites.partition=community", "pymetis")
    import pymetis

    adjacency = pymetis.CSRAdjacency(graph.indptr, graph.indices)
    options = pymetis.Options(seed=int(rng.integers(2**31)))
    return np.asarray(pymetis.part_graph(count, adjacency, options=options).vertex_part, np.int64)


def _deal(rows: int, shares: NDArray[np.float64], rng: Rng) -> Owners:
    """Give each site its share of the rows. The random offset rounds in no site's favour."""
    positions = (rng.permutation(rows) + rng.random()) / rows
    return np.searchsorted(np.cumsum(shares)[:-1], positions, side="right")


def _dirichlet_shares(count: int, sites: SiteSettings, rng: Rng) -> NDArray[np.float64]:
    return rng.dirichlet(np.full(count, sites.alpha))


def _iid(labels: Labels, count: int, sites: SiteSettings, rng: Rng) -> Owners:
    return rng.permutation(len(labels)) % count


def _quantity(labels: Labels, count: int, sites: SiteSettings, rng: Rng) -> Owners:
    return _deal(len(labels), _dirichlet_shares(count, sites, rng), rng)


def _by_class(labels: Labels, holds: NDArray[np.bool_], sites: SiteSettings, rng: Rng) -> Owners:
    """Share each class among its holders. ``holds`` is classes × sites."""
    owners = np.empty_like(labels)
    for label, holding in zip(np.unique(labels), holds, strict=True):
        rows, holders = np.flatnonzero(labels == label), np.flatnonzero(holding)
        owners[rows] = holders[_deal(len(rows), _dirichlet_shares(len(holders), sites, rng), rng)]
    return owners


def _dirichlet(labels: Labels, count: int, sites: SiteSettings, rng: Rng) -> Owners:
    return _by_class(labels, np.ones((len(np.unique(labels)), count), bool), sites, rng)


def _bernoulli_dirichlet(labels: Labels, count: int, sites: SiteSettings, rng: Rng) -> Owners:
    classes = len(np.unique(labels))
    holds = rng.random((classes, count)) < sites.presence
    # A site that drew no class gets one, and so does a class that drew no site.
    idle = np.flatnonzero(~holds.any(0))
    holds[rng.integers(classes, size=len(idle)), idle] = True
    unheld = np.flatnonzero(~holds.any(1))
    holds[unheld, rng.integers(count, size=len(unheld))] = True
    return _by_class(labels, holds, sites, rng)


def _shards(labels: Labels, count: int, sites: SiteSettings, rng: Rng) -> Owners:
    shards = count * sites.shards
    places = np.lexsort((rng.random(len(labels)), labels)).argsort()
    return np.asarray(rng.permutation(shards)[places * shards // len(labels)] % count)


_PARTITIONS = {"iid": _iid, "quantity": _quantity, "shards": _shards, "dirichlet": _dirichlet}
_PARTITIONS["bernoulli-dirichlet"] = _bernoulli_dirichlet
