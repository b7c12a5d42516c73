"""The way from a user's data to features and labels: read, label, split, agree, encode.

Each step is a function that returns a new value. Tables and arrays take the same steps::

    source = read(config, frames)                          # a Table, or LabelledRows from arrays
    source = lay_out(source, schema.layout, config)        # tables only: a TableSource
    rows = label(source, schema.classes, config, frames)   # LabelledRows
    dataset = split(rows, config, frames)                  # a Dataset
    dataset = encode(dataset, schema.encoder, ...)         # the same, with its features

To agree is the one step that a site cannot take alone. `fedsift.server.agreement` fills in the
`DataSchema` from what all sites report between the other steps: the layout from their headers, the
classes from their counts of labels, and the encoder from summaries of their training rows.
`fedsift.client.dataset` holds a site's values in the meantime.

In this module, *places* are row indices, and ``cells`` is a `TableSource`: the table as it was
read, which arrays do not have.

The steps tell the user what they inferred through `fedsift.core.notes`.
"""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedsift.config.schema import GRAPH_IN_MEMORY, IN_MEMORY, Config, DataSettings, as_tuple
from fedsift.core.arrays import Indices
from fedsift.core.errors import InputError, some
from fedsift.core.evidence import NO_LABEL, Evidence, Labels, from_labels, is_informative
from fedsift.core.lazy_rows import LazyRows
from fedsift.core.notes import add_note, add_notes, as_fault
from fedsift.data import splits
from fedsift.data.array_types import Features
from fedsift.data.built_in.catalogue import DATA_SETS, load_built_in
from fedsift.data.columns.comparison import new_row_notes
from fedsift.data.columns.encoders import (
    Embed,
    Encoder,
    ImageEncoder,
    MatrixEncoder,
    TableEncoder,
    TensorEncoder,
)
from fedsift.data.columns.image_column import readable_rows
from fedsift.data.dataset import (
    DataSchema,
    Dataset,
    DatasetGraph,
    LabelledRows,
    Split,
    TableSource,
    ValidationRows,
)
from fedsift.data.decisions.applying import table_decisions
from fedsift.data.graph import Adjacency
from fedsift.data.identity import Hashes, row_hashes, row_ids
from fedsift.data.labels.coding import number_labels, read_evidence
from fedsift.data.labels.label_cells import names_no_class, table_labels
from fedsift.data.layout import Header, common_layout
from fedsift.data.named_arrays import NamedArrays
from fedsift.data.paths import existing_file
from fedsift.data.readers.any_table import read_rows, read_table
from fedsift.data.readers.edge_list import node_column, read_edges
from fedsift.data.readers.mat_file import read_mat
from fedsift.data.readers.npz_file import read_adjacency, read_graph, read_npz
from fedsift.data.readers.python_objects import Frames, from_python
from fedsift.data.roles import assign_roles, row_sites
from fedsift.data.tables import Table


def read(config: Config, frames: Frames | None) -> Table | LabelledRows:
    """Read ``data.name`` or ``data.path``. Arrays come with labels, in classes of their own.

    Args:
        config: The run's settings.
        frames: The objects that the user gave from Python, which settings refer to by name.
    """
    data = config.data
    if data.name:
        return _read_built_in(data.name, data)
    if data.is_table():
        return read_rows(data, frames)
    if data.path == GRAPH_IN_MEMORY:
        return read_graph(_arrays_from_python(frames, "data.path", data.path), data)
    path = existing_file(str(data.path), "data.path")
    if data.suffix() == ".mat":
        return read_mat(path, data)
    return read_npz(path, data)


def lay_out(table: Table, layout: list[str], config: Config) -> TableSource:
    """Give a table the agreed columns, and find the part that each of them plays."""
    if config.privacy.public:
        # The layout is that of the public rows, and the server has not seen this table's header.
        public = Header(columns=layout, named=True)
        headers = {"privacy.public": public, table.source: table.header}
        common_layout(headers, config.data.named_columns())  # which refuses a table too unlike them
    return assign_roles(table.laid_out(layout), config.data)


def label(
    source: TableSource | LabelledRows,
    classes: list[str],
    config: Config,
    frames: Frames | None,
    site: str | None = None,
) -> LabelledRows:
    """Number every row's label by the agreed classes.

    A table's rows also get their sites, their ids, a reviewer's decisions, and any edges.

    Args:
        source: A table from `lay_out`, or arrays from `read`.
        classes: The classes of all sites.
        config: The run's settings.
        frames: As for `read`.
        site: The name of the site that holds all these rows, unless this is a simulation.
    """
    if isinstance(source, LabelledRows):
        return _with_classes(source, classes)

    data = config.data
    table = source.table
    sites = np.full(len(table), site, object) if site else row_sites(source, config)
    truth = None
    label_names = classes
    if data.true_label:
        truth, label_names = _label_numbers(table, source.roles["data.true-label"], data, classes)
    evidence = read_evidence(source.labels, classes)
    protected = source.protected | names_no_class(source.labels, evidence)
    rows = LabelledRows(
        features=np.zeros((len(table), 0)),
        classes=classes,
        evidence=evidence,
        truth=truth,
        cells=replace(source, protected=protected),
        other_labels=label_names[len(classes) :],
        sites=sites,
        ids=row_ids(source, sites),
    )
    if data.decisions:
        rows = replace(rows, decisions=table_decisions(rows, config, required=not site))
    if data.edges:
        rows = replace(rows, graph=_read_edges(table, data.edges, data, frames))
    return rows


def split(
    rows: LabelledRows, config: Config, frames: Frames | None, site: str | None = None
) -> Dataset:
    """Set the test rows apart from those that train, and apply any decisions to the labels.

    ``frames`` and ``site`` are as for `label`. A ``site`` leaves ``data.test`` to the server.
    """
    if rows.graph is not None:
        return _split_graph(_with_decisions(rows), rows.graph, config)
    if rows.cells:
        return _split_table(rows, rows.cells, config, frames, site)
    if config.data.name:
        return _split_built_in(rows, config)
    return _split_matrix(rows, config)


def encode(
    dataset: Dataset,
    encoder: Encoder,
    site_rows: Iterable[Indices],
    config: Config,
    embed: Embed | None,
) -> Dataset:
    """Return the dataset with the features that the agreed encoder makes.

    Args:
        dataset: From `split`.
        encoder: How all sites turn their rows into features.
        site_rows: Each site's places in the dataset. A site's rows are encoded by themselves, as
            they would be in a deployment.
        config: The run's settings.
        embed: The frozen network of ``model.backbone``, if there is one.
    """
    if isinstance(encoder, MatrixEncoder):
        features = encoder.scaled(dataset.features)
        test_features = encoder.scaled(dataset.test_features)
    elif isinstance(encoder, ImageEncoder | TensorEncoder) and not embed:
        features, test_features = _pixels(dataset, encoder)
    elif dataset.cells:
        cells = dataset.cells
        features = encoder.allocate(len(dataset.rows))
        for places in site_rows:
            features[places] = encoder.encode(cells.table.take(places), embed)
        test_features = encoder.encode(cells.test, embed)
        if config.data.test and len(cells.test) and isinstance(encoder, TableEncoder):
            add_notes(new_row_notes(cells.test, encoder))
        cells.table.cache.clear()  # it only takes memory from here on
        cells.test.cache.clear()
    else:  # a built-in data set's images, for a frozen network
        assert isinstance(encoder, ImageEncoder)
        features = encoder.allocate(len(dataset.rows))
        for places in site_rows:
            features[places] = encoder.encode_pictures(dataset.features[places], embed)
        test_features = encoder.encode_pictures(dataset.test_features, embed)
    return replace(dataset, features=features, test_features=test_features)


# Parts of `read` and `label`


def _read_built_in(name: str, data: DataSettings) -> LabelledRows:
    loaded = load_built_in(name, str(data.path or ""), data.download, data.image_size)
    images, labels = loaded.train
    truth = loaded.truth if DATA_SETS[name].noisy else labels
    evidence = from_labels(labels, len(loaded.classes))
    return LabelledRows(images, loaded.classes, evidence, truth, test_set=loaded.test)


def _arrays_from_python(frames: Frames | None, key: str, name: str) -> NamedArrays:
    arrays = from_python(frames, key, name)
    return NamedArrays(Path("The graph"), list(arrays), arrays.__getitem__)


def _read_edges(table: Table, source: str, data: DataSettings, frames: Frames | None) -> Adjacency:
    if source.startswith(IN_MEMORY):
        return read_adjacency(_arrays_from_python(frames, "data.edges", source), len(table))
    path = existing_file(source, "data.edges")
    return read_edges(path, table, node_column(table, data.node), data.encoding)


def _with_classes(rows: LabelledRows, classes: list[str]) -> LabelledRows:
    """Renumber the rows' classes by a list that has them all."""
    if classes == rows.classes:
        return rows
    new_numbers = [classes.index(name) for name in rows.classes]
    evidence = np.zeros((len(rows.evidence), len(classes)), bool)
    evidence[:, new_numbers] = rows.evidence
    evidence[rows.evidence.all(1)] = True  # a row without a label may be of any class
    renumbered = np.array([*new_numbers, NO_LABEL])  # NO_LABEL, or -1, takes the last
    truth = None if rows.truth is None else renumbered[rows.truth]
    test_set = None
    if rows.test_set:
        features, labels = rows.test_set
        test_set = features, renumbered[labels]
    return replace(rows, classes=classes, evidence=evidence, truth=truth, test_set=test_set)


def _label_numbers(
    table: Table, column: str, data: DataSettings, names: list[str]
) -> tuple[Labels, list[str]]:
    """Number a column's labels by ``names``. Return them, and the names with any new ones."""
    return number_labels(table_labels(table, column, data).labels, names)


# Parts of `split`


def _split_built_in(rows: LabelledRows, config: Config) -> Dataset:
    fixed_split = splits.everything(len(rows.evidence)) if rows.test_set else None
    dataset = _training_dataset(rows, splits.split_rows(rows.given, config, fixed_split), config)
    if rows.test_set and not config.data.validation_fraction:
        features, labels = rows.test_set
        return replace(dataset, test_features=features, test_labels=labels)
    return dataset


def _split_matrix(rows: LabelledRows, config: Config) -> Dataset:
    data = config.data
    row_split = splits.split_rows(rows.test_strata, config, splits.stored_split(rows.splits, data))
    if not data.has_noisy_validation():
        scorable = scorable_rows(rows.scored_labels[row_split.test])
        row_split = replace(row_split, test=row_split.test[scorable])
    if not len(row_split.train):
        raise InputError(f"{data.path}: split {data.split or 0} has no training rows.")
    settings = {"data.split": 0} if rows.splits else {}
    return replace(_training_dataset(rows, row_split, config), settings=settings)


def _split_table(
    rows: LabelledRows, cells: TableSource, config: Config, frames: Frames | None, site: str | None
) -> Dataset:
    """Split a table, with groups and copies on one side. ``data.test`` replaces its test rows."""
    data = config.data
    content = splits.content_columns(cells)
    hashes = splits.hashes_for_copies(cells, content, config)
    row_split, groups = splits.split_table(rows, config, hashes)
    rows = _with_decisions(rows)

    label_names = rows.classes + rows.other_labels
    if data.test and not data.validation_fraction and not site:
        schema = DataSchema(layout=cells.table.columns, unused=list(cells.roles.values()))
        test, test_labels, label_names = read_test(data, schema, cells.image, label_names, frames)
    else:
        test = cells.table.take(row_split.test)
        test_labels = rows.scored_labels[row_split.test]
    if not data.has_noisy_validation():
        scorable = scorable_rows(test_labels)
        test = test.take(scorable)
        test_labels = test_labels[scorable]
    cells = replace(cells, test=test)
    _note_untrained_classes(rows.evidence[row_split.train], test_labels, label_names)
    _note_repeated_test_rows(cells, content, hashes, row_split.train)

    dataset = _training_dataset(replace(rows, cells=cells), row_split, config)
    return replace(
        dataset,
        test_features=np.zeros((len(test_labels), 0)),
        test_labels=test_labels,
        groups=None if groups is None else groups[_site_places(rows, row_split, config)],
    )


def _split_graph(rows: LabelledRows, graph: Adjacency, config: Config) -> Dataset:
    """Hide the labels of the test nodes. Those nodes stay in the graph, and go to the sites."""
    if not graph.nnz:
        cause = "loops and edges of weight 0 are dropped"
        add_note(as_fault(f"Check the graph: no edge joins two nodes, as {cause}."))
    data = config.data
    node_count = len(rows.evidence)
    stored_split = splits.stored_split(rows.splits, data)
    per_class = _labels_per_class(rows, stored_split, data)
    if per_class:
        nodes, row_split = _benchmark_split(rows, graph, per_class, config)
    else:
        nodes = np.arange(node_count)
        row_split = splits.split_rows(rows.test_strata, config, stored_split)

    places = np.arange(len(nodes))
    is_training = np.isin(places, row_split.train)
    is_stopping = np.isin(places, row_split.stopping)
    is_tested = np.isin(places, row_split.test)
    is_hidden = ~(is_training | is_stopping)
    # Where the split hides labels on purpose, those labels are the truth.
    truth = rows.scored_labels if per_class or stored_split else rows.truth
    test_labels = np.where(is_tested, rows.scored_labels[nodes], NO_LABEL)
    is_whole = len(nodes) == node_count
    edges = graph if is_whole else graph[nodes][:, nodes]
    dataset = Dataset(
        classes=rows.classes,
        features=rows.features if is_whole else rows.features[nodes],
        evidence=rows.evidence[nodes] | is_hidden[:, None],
        strata=rows.strata[nodes],
        truth=None if truth is None else truth[nodes],
        rows=nodes,
        trained=len(nodes),
        test_features=rows.features[:0].copy(),
        test_labels=rows.scored_labels[:0],
        source_rows=node_count,
        graph=DatasetGraph(edges, is_stopping, test_labels),
        settings={"data.labels-per-class": per_class},
    )
    if data.has_noisy_validation():
        validation = _validation_rows(rows, nodes[row_split.test])
        dataset = replace(dataset, validation=replace(validation, places=row_split.test))
    return _with_cells(dataset, rows, nodes)


def _labels_per_class(rows: LabelledRows, stored_split: Split | None, data: DataSettings) -> int:
    """Return how many of each class's labels train in a graph's benchmark split, or 0 for none.

    By default, only a fully labelled .npz file that has no other split gets that one.
    """
    if data.labels_per_class is not None:
        return data.labels_per_class
    has_other_split = stored_split or data.edges or "test_fraction" in data.model_fields_set
    is_benchmark = (rows.given != NO_LABEL).all() and not has_other_split
    return splits.LABELS_PER_CLASS if is_benchmark else 0


def _benchmark_split(
    rows: LabelledRows, graph: Adjacency, per_class: int, config: Config
) -> tuple[Indices, Split]:
    """Return the nodes that the benchmark split keeps, and the split by their places among them."""
    nodes = splits.main_component(graph)
    validating = config.data.validation_fraction > 0
    row_split = splits.benchmark_split(rows.given[nodes], per_class, validating, config.data_seed)
    add_note(
        f"The benchmark split keeps {len(nodes):,} of {len(rows.evidence):,} nodes: "
        f"{len(row_split.train):,} labels train, {len(row_split.stopping):,} stop early and "
        f"{len(row_split.test):,} are scored. "
        "data.labels-per-class=0 keeps every node and label."
    )
    return nodes, row_split


def _with_decisions(rows: LabelledRows) -> LabelledRows:
    if not rows.decisions:
        return rows
    return replace(rows, evidence=rows.decisions.applied(rows.evidence))


def _site_places(rows: LabelledRows, row_split: Split, config: Config) -> Indices:
    """Return the rows that go to the sites: those that train, then those that are only audited.

    A row that does not train is audited if it has a decision, or under ``audit.all-rows``.
    """
    only_audited = np.full(len(rows.evidence), config.audit.all_rows)
    if rows.decisions:
        only_audited = only_audited | (rows.decisions.answers != NO_LABEL)
    only_audited[row_split.train] = False
    return np.concatenate([row_split.train, np.flatnonzero(only_audited)])


def _training_dataset(rows: LabelledRows, row_split: Split, config: Config) -> Dataset:
    """Return the rows that go to the sites, with the split's test rows as they were read."""
    places = _site_places(rows, row_split, config)
    dataset = Dataset(
        classes=rows.classes,
        features=rows.features[places],
        evidence=rows.evidence[places],
        strata=rows.strata[places],
        truth=None if rows.truth is None else rows.truth[places],
        rows=places,
        trained=len(row_split.train),
        test_features=rows.features[row_split.test],
        test_labels=rows.scored_labels[row_split.test],
        source_rows=len(rows.evidence),
    )
    if config.data.has_noisy_validation():
        dataset = replace(dataset, validation=_validation_rows(rows, row_split.test))
    return _with_cells(dataset, rows, places)


def _validation_rows(rows: LabelledRows, places: Indices) -> ValidationRows:
    is_decided = rows.decisions.fixed if rows.decisions else np.zeros(len(rows.evidence), bool)
    return ValidationRows(
        evidence=rows.evidence[places],
        strata=rows.strata[places],
        places=places,
        sites=None if rows.sites is None else rows.sites[places],
        is_decided=is_decided[places],
    )


def _with_cells(dataset: Dataset, rows: LabelledRows, places: Indices) -> Dataset:
    """Add what only a table knows of the rows at these places. Arrays have nothing to add."""
    if not rows.cells:
        return dataset
    cells = rows.cells.take(places)
    table = cells.table
    return replace(
        dataset,
        cells=cells,
        rows=table.rows,
        files=table.files if len(table.parts) > 1 else None,
        source_rows=len(table.frame),
        sites=None if rows.sites is None else rows.sites[places],
        ids=None if rows.ids is None else rows.ids[places],
        decisions=None if rows.decisions is None else rows.decisions[places],
    )


def read_test(
    data: DataSettings,
    schema: DataSchema,
    image: str | None,
    label_names: list[str],
    frames: Frames | None,
) -> tuple[Table, Labels, list[str]]:
    """Read ``data.test``.

    Args:
        data: The settings by which it is read.
        schema: Has the training table's columns, by which a file without a header is named.
        image: The column of images, if there is one.
        label_names: The classes, and any other names that labels have been numbered by.
        frames: As for `read`.

    Returns:
        The rows, their labels, and ``label_names`` followed by the names that are new here.
    """
    if data.true_label:
        key, column = "data.true-label", schema.unused[1]
    else:
        key, column = "data.label", schema.unused[0]
    test = read_table(as_tuple(data.test), "data.test", [column], frames, data)
    test = test.named_like(schema.layout, schema.unused)
    if image:
        test, _ = readable_rows(test, test.named(image, "data.test"))
    labels, label_names = _label_numbers(test, test.named(column, key), data, label_names)
    return test, labels, label_names


def scorable_rows(test_labels: Labels) -> Indices:
    """Return the places of the test rows that have a single label, and note any others."""
    unscored = int((test_labels == NO_LABEL).sum())
    if unscored:
        add_note(f"{unscored:,} test rows have no single label and are not scored.")
    return np.flatnonzero(test_labels != NO_LABEL)


def _note_untrained_classes(training: Evidence, test: Labels, label_names: list[str]) -> None:
    trained = np.flatnonzero(training[is_informative(training)].any(0))
    untrained = np.setdiff1d(test[test != NO_LABEL], trained).tolist()
    if untrained:
        names = some(repr(label_names[number]) for number in untrained)
        add_note(f"In the test rows but in no training row, so never predicted: {names}.")


def _note_repeated_test_rows(
    cells: TableSource, content: list[str], hashes: Hashes | None, training: Indices
) -> None:
    """Count the test rows whose ``content`` is a training row's. ``hashes`` saves hashing again."""
    test = cells.test
    if not (content and set(content) <= set(test.columns)):
        return
    if hashes is None:
        hashes = row_hashes(cells.table, content)
    count = int(np.isin(row_hashes(test, content), hashes[training]).sum())
    if count:
        add_note(
            f"{count:,} of {len(test):,} test rows repeat a training row. If they are the same "
            "cases, the accuracy is too high; data.group keeps a case on one side."
        )


# Part of `encode`


def _pixels(dataset: Dataset, encoder: ImageEncoder | TensorEncoder) -> tuple[Features, Features]:
    """Return the sites' and the test images or tensors, which stay lazy if they are large."""
    if dataset.cells:
        features = encoder.encode(dataset.cells.table)
        test_features = encoder.encode(dataset.cells.test)
        dataset.cells.table.cache.clear()
    else:
        features = dataset.features
        test_features = dataset.test_features
    features = _held_if_small(features)
    test_features = _held_if_small(test_features)
    if isinstance(features, LazyRows) and not features.random:
        size = f"{features.nbytes / 2**30:,.1f} GiB"
        add_note(f"The images would take {size}, so each is read when it is needed.")
    return features, test_features


def _held_if_small(features: Features) -> Features:
    return features.held_if_small() if isinstance(features, LazyRows) else features
