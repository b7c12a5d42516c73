"""The rules by which rows go to training or to scoring. `pipeline.split` applies them."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import connected_components

from fedsift.config.schema import Config, DataSettings
from fedsift.core.arrays import Indices, Mask
from fedsift.core.errors import InputError
from fedsift.core.evidence import NO_LABEL, Labels
from fedsift.core.notes import add_note
from fedsift.core.seeds import generator
from fedsift.core.site import Groups
from fedsift.data.array_types import Names
from fedsift.data.cells import as_names
from fedsift.data.columns.leakage import is_called_identifier
from fedsift.data.dataset import LabelledRows, Split, TableSource
from fedsift.data.graph import Adjacency
from fedsift.data.identity import Hashes, row_hashes
from fedsift.data.tables import Table

# The sizes in `benchmark_split`.
LABELS_PER_CLASS = 20
KNOWN_NODES = 1500
STOPPING_NODES = 500

_MIN_ROWS_TO_DRAW_ALONE = 20  # smaller sites draw their test rows together
_AGREEING = 0.95  # of a site's sets of equal rows, for them to be copies and not several answers


def split_table(
    rows: LabelledRows, config: Config, hashes: Hashes | None
) -> tuple[Split, Groups | None]:
    """Split a table so that the rows of a group, or a row and its copies, stay on one side.

    The draw goes by the labels before any decision, so that a review changes no row's side.

    Args:
        rows: The table's rows.
        config: The run's settings.
        hashes: Those of the rows' content, if copies are to be found by them.

    Returns:
        The split, and the groups if there are any.
    """
    assert rows.cells
    sites = rows.sites
    groups = None
    if "data.group" in rows.cells.roles:
        group_names = _group_names(rows)
        groups = Groups(pd.factorize(group_names)[0], copies=False)[:]
        split = split_by_group(group_names, config, sites)
    elif config.privacy.per_row:
        split = split_by_content(rows.cells.table, config, sites)
    else:
        if hashes is not None:
            groups = _copies(hashes, rows.given, sites)
        split = _split_at_random(rows, groups, config)

    if rows.decisions:
        dropped = rows.decisions.dropped
        split = Split(split.train[~dropped[split.train]], split.test[~dropped[split.test]])
    if sites is not None and not config.privacy.per_row:
        split = with_every_site(split, sites)
    return split, groups


def content_columns(cells: TableSource) -> list[str]:
    """Return the columns in which copies are equal: all but those that number the rows."""
    frame = cells.table.frame
    numbering = [
        column
        for column in cells.columns
        if is_called_identifier(column) and frame[column].astype(str).is_unique
    ]
    return [column for column in cells.columns if column not in numbering] or cells.columns


def hashes_for_copies(cells: TableSource, content: list[str], config: Config) -> Hashes | None:
    """Return a hash of each row's ``content``, unless the settings rule out looking for copies."""
    if "data.group" in cells.roles or config.data.copies == "each" or config.privacy.per_row:
        return None
    return row_hashes(cells.table, content)


def _group_names(rows: LabelledRows) -> Names:
    """Return the cells of ``data.group``. A row without one is a group of its own."""
    assert rows.cells
    assert rows.ids is not None
    column = rows.cells.roles["data.group"]
    groups = as_names(rows.cells.table.cells(column)).to_numpy(object)
    return np.asarray(np.where(groups == "", "\n" + rows.ids, groups))


def _copies(hashes: Hashes, labels: Labels, sites: Names | None) -> Groups | None:
    """Return each row with its copies as a group, or None if no row has a copy."""
    groups = Groups(_first_copies(hashes, labels, sites), copies=True)
    count = int((~groups.leading).sum())
    if not count:
        return None
    repeats = "1 row repeats" if count == 1 else f"{count:,} rows repeat"
    add_note(
        f"{repeats} another, label and all. Such rows count once in the audit, and "
        "stay together, so that no test row repeats a training row. data.copies=each "
        "undoes that."
    )
    return groups


def _first_copies(hashes: Hashes, labels: Labels, sites: Names | None) -> Indices:
    """Return, for each row, the place of the first row of which it is a copy, or its own.

    Equal rows may also be several people's answers on one item, or different cases in a table of
    few categories. But those disagree at times, or are many.
    """
    rows = pd.DataFrame({"hash": hashes, "label": labels, "place": np.arange(len(labels))})
    rows["site"] = 0 if sites is None else pd.factorize(sites)[0]
    equal = rows.groupby(["site", "hash"])
    sizes = equal["place"].transform("size")
    firsts = equal["place"].transform("first")
    agree = equal["label"].transform("nunique") == 1
    leads_a_set = (sizes > 1) & (firsts == rows["place"])
    agreeing_share = agree.astype(float).where(leads_a_set).groupby(rows["site"]).transform("mean")
    is_copy = agree & (agreeing_share >= _AGREEING) & (sizes <= Groups.MAX_COPIES)
    return np.asarray(firsts.where(is_copy, rows["place"]))


def _split_at_random(rows: LabelledRows, groups: Groups | None, config: Config) -> Split:
    """Draw a side for the first row of each group. The other rows follow it."""
    firsts = groups.firsts if groups else np.arange(len(rows.evidence))
    leaders, leader_of_row = np.unique(firsts, return_inverse=True)
    fixed_split = everything(len(leaders)) if config.data.test else None
    leader_sites = None if rows.sites is None else rows.sites[leaders]
    drawn = split_rows(rows.test_strata[leaders], config, fixed_split, leader_sites)
    train = np.flatnonzero(np.isin(leader_of_row, drawn.train))
    test = np.flatnonzero(np.isin(leader_of_row, drawn.test))
    return Split(train, test)


def hold_out(labels: Labels, fraction: float, rng: np.random.Generator) -> tuple[Indices, Indices]:
    """Split into kept and held-out rows. Each class gives its share, but never its last row."""
    order = rng.permutation(len(labels))
    order = order[labels[order].argsort(kind="stable")]
    ordered = labels[order]
    due = np.diff(np.floor(np.arange(len(order) + 1) * fraction + 0.5)) > 0
    first_of_class = np.diff(ordered, prepend=NO_LABEL - 1) > 0
    held = due & ~first_of_class & (ordered != NO_LABEL)
    return np.sort(order[~held]), np.sort(order[held])


def stored_split(splits: list[Split], data: DataSettings) -> Split | None:
    """Return the file's split that ``data.split`` asks for, if the file has any."""
    if data.split is not None and data.split >= len(splits):
        held = f"has splits 0 to {len(splits) - 1}" if splits else "has no splits of its own"
        raise InputError(f"data.split={data.split}, but {data.path} {held}.")
    return splits[data.split or 0] if splits else None


def split_rows(
    labels: Labels, config: Config, fixed_split: Split | None, sites: Names | None = None
) -> Split:
    """Apply the ``data`` keys to a ``fixed_split``, such as a file's, or else to a random one.

    Under ``data.validation-fraction``, the rows to score on come from the training rows.
    Where the rows come with their ``sites``, each draws its own, as it would when deployed. Tiny
    sites draw together, or they would have no row to spare.
    """
    data = config.data
    seed = config.data_seed
    pools = pd.Series(np.full(len(labels), "") if sites is None else sites)
    draws_alone = pools.map(pools.value_counts()) >= _MIN_ROWS_TO_DRAW_ALONE
    pools = pools.where(draws_alone, "").to_numpy()

    def draw(rows: Indices, fraction: float, seed: int, purpose: str) -> Split:
        is_held = np.zeros(len(labels), bool)
        for pool, group in pd.Series(rows).groupby(pools[rows]):
            pool_rows = group.to_numpy()
            _, held = hold_out(labels[pool_rows], fraction, generator(seed, purpose, pool))
            is_held[pool_rows[held]] = True
        return Split(rows[~is_held[rows]], rows[is_held[rows]])

    # A benchmark's test rows are the same for every seed, so tuning never meets them.
    test_seed = 0 if data.name else seed
    split = fixed_split or draw(np.arange(len(labels)), data.test_fraction, test_seed, "test")
    if data.validation_fraction:
        validation = draw(split.train, data.validation_fraction, seed, "validate")
        split = replace(validation, stopping=split.stopping)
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
    quotas = counts[:1] / np.geomspace(1, ratio, len(classes))
    for label, quota in zip(classes, quotas, strict=True):
        shuffled = rng.permutation(np.flatnonzero(labels == label))
        kept[shuffled[max(round(quota), 1) :]] = False
    return kept


def split_by_content(table: Table, config: Config, sites: Names | None) -> Split:
    """Split so that no row's side depends on another row, as row-level privacy needs."""
    cells = table.frame.take(table.positions)
    cells = cells.apply(lambda column: column.map(repr) if column.dtype == object else column)
    hashes = pd.util.hash_pandas_object(cells, index=False)
    copies = hashes.groupby([hashes.to_numpy(), np.zeros(len(cells)) if sites is None else sites])
    keys = pd.DataFrame({"row": hashes, "copy": copies.cumcount(), "seed": config.data_seed})
    return _split_by_keys(keys, config, sites)


def split_by_group(groups: Names, config: Config, sites: Names | None) -> Split:
    """A group's name decides its side, so that sites which share it agree without a word."""
    return _split_by_keys(pd.DataFrame({"group": groups, "seed": config.data_seed}), config, sites)


def _split_by_keys(keys: pd.DataFrame, config: Config, sites: Names | None) -> Split:
    """Split by each row's hash, whose two halves serve as two uniform draws from [0, 1)."""
    data = config.data
    hashes = pd.util.hash_pandas_object(keys, index=False)
    test_draws, validation_draws = np.array(divmod(hashes.to_numpy(), np.uint64(2**32))) / 2**32
    tested = test_draws < (0 if data.test else data.test_fraction)
    validated = ~tested & (validation_draws < data.validation_fraction)
    train = np.flatnonzero(~tested & ~validated)
    if data.limit:
        train = np.sort(train[test_draws[train].argsort(kind="stable")[: data.limit]])
    emptied = config.privacy.per_row and sites is not None and set(sites) - set(sites[train])
    # A deployed site's refusal would tell the server of its rows, so it goes on with none.
    must_not_refuse = config.privacy.per_row and config.sites.names
    if (emptied or not len(train)) and not must_not_refuse:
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
