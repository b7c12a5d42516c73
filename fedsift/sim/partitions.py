"""Decide which rows each site holds. Start at `rows_by_site`.

No row is at two sites, and a site may get no row. The built-in partitions are at the end.
"""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsift.config.origins import Layer, Origin
from fedsift.config.parse import parse_layers
from fedsift.config.schema import Config, SiteSettings, is_user_partition
from fedsift.core.arrays import Indices
from fedsift.core.errors import InputError
from fedsift.core.evidence import Labels
from fedsift.core.notes import add_note
from fedsift.core.optional import require
from fedsift.core.seeds import generator
from fedsift.data.dataset import Dataset
from fedsift.data.graph import Adjacency
from fedsift.data.labels.coding import in_order
from fedsift.data.readers.python_objects import Frames
from fedsift.sim.user_partition import UNUSED, numbered_sites, read_partition

Owners = NDArray[np.int64]
"""The number of each row's site."""

Rng = np.random.Generator

_ROWS_PER_SITE = 200  # of a file that is split at random; fewer would make most categories rare
_MIN_DEFAULT_SITES = 2
_MAX_DEFAULT_SITES = 10


def site_settings(config: Config, dataset: Dataset) -> dict[str, Any]:
    """Return default ``sites.*`` keys for the user's data, unless a setting divides its rows."""
    if config.sites.partition or config.data.site:
        return {}
    if dataset.sites is not None:
        return {"sites.partition": "files"}
    rows = min(dataset.source_rows, config.data.limit or dataset.source_rows)
    count = min(max(rows // _ROWS_PER_SITE, _MIN_DEFAULT_SITES), _MAX_DEFAULT_SITES)
    return {"sites.partition": "iid", "sites.count": count}


def rows_by_site(
    dataset: Dataset, config: Config, frames: Frames | None = None
) -> dict[str, Indices]:
    """Return the places in ``dataset`` of each site's rows, with its training rows first.

    A site that gets no row is left out, with a note.
    """
    defaults = site_settings(config, dataset)
    if defaults:
        config = parse_layers([Layer(Origin.DATA, defaults), *config.layers()])
    if "sites.count" in defaults:
        count = defaults["sites.count"]
        add_note(f"No column names the sites, so the rows are shared at random among {count}.")

    partition_name = config.sites.partition
    if partition_name and is_user_partition(partition_name):
        owners, names = _by_user_partition(partition_name, dataset, config, frames)
    elif dataset.sites is None:
        assert config.sites.count
        names = numbered_sites(config.sites.count)
        owners = _by_built_in_partition(dataset, config)
    else:
        names = in_order(set(dataset.sites))
        owners = pd.Index(names).get_indexer(dataset.sites)

    site_rows = dict(zip(names, _group_by_owner(owners, len(names)), strict=True))
    empty_sites = [name for name, rows in site_rows.items() if not len(rows)]
    if empty_sites:
        add_note(f"Skipped, as they hold no rows: {', '.join(empty_sites)}.")
    return {name: rows for name, rows in site_rows.items() if len(rows)}


def _group_by_owner(owners: Owners, site_count: int) -> list[Indices]:
    """Return each site's rows, in ascending order."""
    # `UNUSED` is -1, so those rows sort first, as a group of their own.
    group_ends = np.bincount(owners + 1, minlength=site_count + 1).cumsum()
    _, *site_rows = np.split(owners.argsort(kind="stable"), group_ends[:-1])
    return site_rows


def _by_built_in_partition(dataset: Dataset, config: Config) -> Owners:
    """Share out the rows. A group of rows goes where its first row does."""
    rng = generator(config.data_seed, "partition")
    edges = dataset.graph.edges if dataset.graph else None
    first_rows = dataset.groups.firsts if dataset.groups else np.arange(len(dataset.rows))
    # Each group is represented by its first row, its leader. A row without a group leads itself.
    leaders, group_of_row = np.unique(first_rows, return_inverse=True)
    training_leaders = leaders[leaders < dataset.trained]
    training_owners = partition(dataset.strata[training_leaders], config.sites, rng, edges)
    # Groups that are only audited go to the sites in proportion to the training groups.
    held_owners = rng.choice(training_owners, len(leaders) - len(training_owners))
    return np.concatenate([training_owners, held_owners])[group_of_row]


def _by_user_partition(
    name: str, dataset: Dataset, config: Config, frames: Frames | None
) -> tuple[Owners, list[str]]:
    """Return each row's site or `UNUSED`, and the sites' names."""
    owners, names = read_partition(name, dataset, frames)
    count = config.sites.count
    if count and count != len(names):
        raise InputError(f"sites.count={count}, but sites.partition has {len(names)} sites.")

    training_owners = owners[: dataset.trained]
    training_owners = training_owners[training_owners != UNUSED]
    if not len(training_owners):
        raise InputError("sites.partition names no training row.")
    unused_count = dataset.trained - len(training_owners)
    if unused_count:
        add_note(f"{unused_count:,} training rows are at no site of sites.partition, and unused.")

    # A partitioner sees only the training rows. The others go to the sites in proportion.
    rng = generator(config.data_seed, "partition")
    held_owners = rng.choice(training_owners, len(dataset.rows) - len(owners))
    owners = np.concatenate([owners, held_owners])
    site_can_train = np.isin(owners, training_owners)
    return np.where(site_can_train, owners, UNUSED), names


def partition(
    labels: Labels, sites: SiteSettings, rng: Rng, graph: Adjacency | None = None
) -> Owners:
    """Divide n rows by the built-in ``sites.partition``. Return the number of each row's site.

    Args:
        labels: The n rows' classes.
        sites: The ``sites.*`` keys.
        rng: The source of all draws.
        graph: The n × n edges, which ``community`` needs.
    """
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


def _deal_rows(rows: int, shares: NDArray[np.float64], rng: Rng) -> Owners:
    """Give each site its share of the rows. The random offset rounds in no site's favour."""
    positions = (rng.permutation(rows) + rng.random()) / rows
    return np.searchsorted(np.cumsum(shares)[:-1], positions, side="right")


def _dirichlet_shares(count: int, sites: SiteSettings, rng: Rng) -> NDArray[np.float64]:
    return rng.dirichlet(np.full(count, sites.alpha))


def _iid(labels: Labels, count: int, sites: SiteSettings, rng: Rng) -> Owners:
    """Deal the rows at random, equally many to each site."""
    return rng.permutation(len(labels)) % count


def _quantity(labels: Labels, count: int, sites: SiteSettings, rng: Rng) -> Owners:
    """Deal the rows at random, with the sites' sizes drawn from Dirichlet(α)."""
    return _deal_rows(len(labels), _dirichlet_shares(count, sites, rng), rng)


def _by_class(labels: Labels, holds: NDArray[np.bool_], sites: SiteSettings, rng: Rng) -> Owners:
    """Share each class among its holders. ``holds`` is classes × sites."""
    owners = np.empty_like(labels)
    for label, holding in zip(np.unique(labels), holds, strict=True):
        rows = np.flatnonzero(labels == label)
        holders = np.flatnonzero(holding)
        shares = _dirichlet_shares(len(holders), sites, rng)
        owners[rows] = holders[_deal_rows(len(rows), shares, rng)]
    return owners


def _dirichlet(labels: Labels, count: int, sites: SiteSettings, rng: Rng) -> Owners:
    """Share each class among all sites, in proportions drawn from Dirichlet(α)."""
    return _by_class(labels, np.ones((len(np.unique(labels)), count), bool), sites, rng)


def _bernoulli_dirichlet(labels: Labels, count: int, sites: SiteSettings, rng: Rng) -> Owners:
    """Give a site each class with the chance ``sites.presence``, then act as `_dirichlet`."""
    classes = len(np.unique(labels))
    holds = rng.random((classes, count)) < sites.presence
    # A site that drew no class gets one, and so does a class that drew no site.
    empty_sites = np.flatnonzero(~holds.any(0))
    holds[rng.integers(classes, size=len(empty_sites)), empty_sites] = True
    orphan_classes = np.flatnonzero(~holds.any(1))
    holds[orphan_classes, rng.integers(count, size=len(orphan_classes))] = True
    return _by_class(labels, holds, sites, rng)


def _shards(labels: Labels, count: int, sites: SiteSettings, rng: Rng) -> Owners:
    """Sort the rows by class, cut them into equal shards, and deal each site ``sites.shards``."""
    shard_count = count * sites.shards
    tie_breakers = rng.random(len(labels))
    ranks = np.lexsort((tie_breakers, labels)).argsort()
    shard_of_row = ranks * shard_count // len(labels)
    return np.asarray(rng.permutation(shard_count)[shard_of_row] % count)


_PARTITIONS = {
    "iid": _iid,
    "quantity": _quantity,
    "shards": _shards,
    "dirichlet": _dirichlet,
    "bernoulli-dirichlet": _bernoulli_dirichlet,
}
