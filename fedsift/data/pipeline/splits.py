"""Which rows train, and which are scored."""

from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse.csgraph import connected_components

from fedsift.config.schema import Config, DataSettings
from fedsift.core.errors import InputError
from fedsift.core.evidence import NO_LABEL, Labels
from fedsift.core.seeds import generator
from fedsift.data.arrays import Split
from fedsift.data.cells import Mask
from fedsift.data.graph import Adjacency
from fedsift.data.tables import Indices, Table

LABELS_PER_CLASS = 20
KNOWN_NODES = 1500
STOPPING_NODES = 500
_ROWS_TO_DRAW = 20

Names = NDArray[np.object_]


def hold_out(labels: Labels, fraction: float, rng: np.random.Generator) -> tuple[Indices, Indices]:
    """Split into kept and held-out rows. Each class gives its share, but never its last row."""
    order = rng.permutation(len(labels))
    order = order[labels[order].argsort(kind="stable")]
    ordered = labels[order]
    due = np.diff(np.floor(np.arange(len(order) + 1) * fraction + 0.5)) > 0
    first_of_class = np.diff(ordered, prepend=NO_LABEL - 1) > 0
    held = due & ~first_of_class & (ordered != NO_LABEL)
    return np.sort(order[~held]), np.sort(order[held])


def own_split(splits: list[Split], data: DataSettings) -> Split | None:
    """Return the file's split that ``data.split`` asks for, if the file has any."""
    if data.split is not None and data.split >= len(splits):
        held = f"has splits 0 to {len(splits) - 1}" if splits else "has no splits of its own"
        raise InputError(f"data.split={data.split}, but {data.path} {held}.")
    return splits[data.split or 0] if splits else None


def split_rows(
    labels: Labels, config: Config, own: Split | None, sites: Names | None = None
) -> Split:
    """Apply the ``data`` keys to the file's own split, or to a random one.

    Under ``data.validation-fraction``, the rows to score on come from the training rows.
    Where the rows come with their ``sites``, each draws its own, as it would when deployed. Tiny
    sites draw together, or they would have no row to spare.
    """
    data, seed = config.data, config.data_seed
    owners = pd.Series(np.full(len(labels), "") if sites is None else sites)
    owners = owners.where(owners.map(owners.value_counts()) >= _ROWS_TO_DRAW, "").to_numpy()

    def drawn(rows: Indices, fraction: float, seed: int, purpose: str) -> Split:
        held = np.zeros(len(labels), bool)
        for site, group in pd.Series(rows).groupby(owners[rows]):
            own = group.to_numpy()
            held[own[hold_out(labels[own], fraction, generator(seed, purpose, site))[1]]] = True
        return Split(rows[~held[rows]], rows[held[rows]])

    # A benchmark's test rows are the same for every seed, so tuning never meets them.
    test_seed = 0 if data.name else seed
    split = own or drawn(np.arange(len(labels)), data.test_fraction, test_seed, "test")
    if fraction := data.validation_fraction:
        split = replace(drawn(split.train, fraction, seed, "validate"), stopping=split.stopping)
    if data.long_tail:
        kept = long_tail(labels[split.train], data.long_tail, generator(seed, "long tail"))
        split = replace(split, train=split.train[kept])
    if data.limit and data.limit < len(split.train):
        sample = generator(seed, "limit").choice(split.train, data.limit, replace=False)
        split = replace(split, train=np.sort(sample))
    return split


def long_tail(labels: Labels, ratio: float, rng: np.random.Generator) -> Mask:
    """Keep n₀ / ratio^(j / (C − 1)) rows of class j, and one at least (Cui et al., CVPR 2019)."""
    classes, counts = np.unique(labels[labels != NO_LABEL], return_counts=True)
    kept = np.ones(len(labels), bool)
    for label, most in zip(classes, counts[:1] / np.geomspace(1, ratio, len(classes)), strict=True):
        kept[rng.permutation(np.flatnonzero(labels == label))[max(round(most), 1) :]] = False
    return kept


def split_by_content(table: Table, config: Config, sites: Names | None) -> Split:
    """Split so that no row's side depends on another row, as row-level privacy needs."""
    cells = table.frame.take(table.picked)
    cells = cells.apply(lambda column: column.map(repr) if column.dtype == object else column)
    hashes = pd.util.hash_pandas_object(cells, index=False)
    copies = hashes.groupby([hashes.to_numpy(), np.zeros(len(cells)) if sites is None else sites])
    keys = pd.DataFrame({"row": hashes, "copy": copies.cumcount(), "seed": config.data_seed})
    return _split_by_keys(keys, config, sites)


def split_by_group(groups: Names, config: Config, sites: Names | None) -> Split:
    """A group's name decides its side, so that sites which share it agree without a word."""
    return _split_by_keys(pd.DataFrame({"group": groups, "seed": config.data_seed}), config, sites)


def _split_by_keys(keys: pd.DataFrame, config: Config, sites: Names | None) -> Split:
    data, hashes = config.data, pd.util.hash_pandas_object(keys, index=False)
    first, second = np.array(divmod(hashes.to_numpy(), np.uint64(2**32))) / 2**32
    tested = first < (0 if data.test else data.test_fraction)
    validated = ~tested & (second < data.validation_fraction)
    train = np.flatnonzero(~tested & ~validated)
    if data.limit:
        train = np.sort(train[first[train].argsort(kind="stable")[: data.limit]])
    bare = config.privacy.per_row and sites is not None and set(sites) - set(sites[train])
    # A deployed site's refusal would tell the server of its rows, so it goes on with none.
    must_not_refuse = config.privacy.per_row and config.sites.names
    if (bare or not len(train)) and not must_not_refuse:
        raise InputError("A site has no row left to train on. Lower data.test-fraction.")
    return Split(train, np.flatnonzero(validated if data.validation_fraction else tested))


def with_every_site(split: Split, sites: Names) -> Split:
    """Give a training row back to each site that has none left."""
    numbers, _ = pd.factorize(sites)
    firsts = np.unique(numbers, return_index=True)[1]
    needed = np.delete(firsts, numbers[split.train])
    return Split(np.union1d(split.train, needed), np.setdiff1d(split.test, needed))


def everything(rows: int) -> Split:
    """Return the split of a file whose test rows are elsewhere."""
    return Split(np.arange(rows), np.arange(0))


def main_component(graph: Adjacency) -> Indices:
    """Return the nodes of the largest component, or all nodes if it has no more than half."""
    components = connected_components(graph, directed=False)[1]
    largest = np.flatnonzero(components == np.bincount(components).argmax())
    return largest if 2 * len(largest) > len(components) else np.arange(len(components))


def benchmark_split(labels: Labels, per_class: int, validating: bool, seed: int) -> Split:
    """Split a graph's nodes as Gasteiger et al. (2019) do.

    Of the known nodes, some of each class train, some stop early, and the rest validate.
    All nodes that are not known are test nodes.
    """
    order = generator(seed, "test").permutation(np.flatnonzero(labels != NO_LABEL))
    known, test = np.split(order, [min(KNOWN_NODES, 3 * len(order) // 4)])
    trains = np.zeros(len(known), bool)
    for label in np.unique(labels[known]):
        trains[np.flatnonzero(labels[known] == label)[:per_class]] = True
    stopping, validation = np.split(known[~trains], [min(STOPPING_NODES, len(known) // 3)])
    return Split(known[trains], validation if validating else test, stopping)
