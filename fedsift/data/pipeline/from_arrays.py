"""Make a dataset from arrays: a built-in set, a matrix of rows, or the nodes of a graph."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedsift.config.schema import GRAPH_IN_MEMORY, Config, DataSettings
from fedsift.core.errors import InputError
from fedsift.core.evidence import NO_LABEL, from_labels
from fedsift.data.arrays import ArrayData, Arrays, Split
from fedsift.data.built_in.catalogue import DATA_SETS, load_built_in
from fedsift.data.cells import Mask
from fedsift.data.dataset import Dataset, DatasetGraph, scorable_rows
from fedsift.data.paths import one_file
from fedsift.data.pipeline import splits
from fedsift.data.readers.mat_file import read_mat
from fedsift.data.readers.npz_file import read_graph, read_npz
from fedsift.data.readers.python_objects import Frames, from_python


def read_arrays(data: DataSettings, frames: Frames | None, notes: list[str]) -> ArrayData:
    if data.path == GRAPH_IN_MEMORY:
        return read_graph(arrays_from_python(frames, "data.path", data.path), data, notes)
    path = one_file(str(data.path), "data.path")
    if data.suffix() == ".mat":
        return read_mat(path, data, notes)
    return read_npz(path, data, notes)


def arrays_from_python(frames: Frames | None, key: str, name: str) -> Arrays:
    arrays = from_python(frames, key, name)
    return Arrays(Path("The graph"), list(arrays), arrays.__getitem__)


def array_dataset(file: ArrayData, config: Config, notes: list[str]) -> Dataset:
    if file.graph is not None:
        return _graph_dataset(file, config, notes)
    split = splits.split_rows(file.groups, config, splits.own_split(file.splits, config.data))
    split = replace(split, test=split.test[scorable_rows(file.scoring[split.test], notes)])
    if not len(split.train):
        number = config.data.split or 0
        raise InputError(f"{config.data.path}: split {number} has no training rows.")
    settings = {"data.split": 0} if file.splits else {}
    return replace(split_dataset(file, split, config), settings=settings)


def built_in_dataset(name: str, config: Config) -> Dataset:
    data = config.data
    loaded = load_built_in(name, str(data.path or ""), data.download, data.image_size)
    images, labels = loaded.train
    truth = loaded.truth if DATA_SETS[name].noisy else labels
    file = ArrayData(images, loaded.classes, from_labels(labels, len(loaded.classes)), truth, [])
    split = splits.split_rows(labels, config, loaded.test and splits.everything(len(labels)))
    dataset = split_dataset(file, split, config)
    if loaded.test and not config.data.validation_fraction:
        return replace(dataset, test_features=loaded.test[0], test_labels=loaded.test[1])
    return dataset


def split_dataset(
    file: ArrayData, split: Split, config: Config, listed: Mask | bool = False
) -> Dataset:
    """The training rows come first. The ``listed`` others follow; under ``audit.all-rows``, all."""
    others = np.full(len(file.evidence), config.audit.all_rows) | listed
    others[split.train] = False
    rows = np.concatenate([split.train, np.flatnonzero(others)])
    return Dataset(
        classes=file.classes,
        features=file.features[rows],
        evidence=file.evidence[rows],
        strata=file.strata[rows],
        truth=None if file.truth is None else file.truth[rows],
        rows=rows,
        trained=len(split.train),
        test_features=file.features[split.test],
        test_labels=file.scoring[split.test],
        source_rows=len(file.evidence),
    )


def _graph_dataset(file: ArrayData, config: Config, notes: list[str]) -> Dataset:
    assert file.graph is not None
    if not file.graph.nnz:
        notes.append(
            "Check the graph: no edge joins two nodes, as loops and edges of weight 0 are dropped."
        )
    data, count = config.data, len(file.evidence)
    own, per_class = splits.own_split(file.splits, data), data.labels_per_class
    if per_class is None:
        plain = own or data.edges or "test_fraction" in data.model_fields_set
        complete = (file.given != NO_LABEL).all()
        per_class = splits.LABELS_PER_CLASS if complete and not plain else 0
    nodes = splits.main_component(file.graph) if per_class else np.arange(count)
    if per_class:
        validating = data.validation_fraction > 0
        split = splits.benchmark_split(file.given[nodes], per_class, validating, config.data_seed)
        notes.append(
            f"The benchmark split keeps {len(nodes):,} of {count:,} nodes: "
            f"{len(split.train):,} labels train, {len(split.stopping):,} stop early and "
            f"{len(split.test):,} are scored. data.labels-per-class=0 keeps every node and label."
        )
    else:
        split = splits.split_rows(file.groups, config, own)
    stopping, trains, tested = np.zeros((3, len(nodes)), bool)
    stopping[split.stopping] = trains[split.train] = tested[split.test] = True
    truth = file.scoring if per_class or own else file.truth  # hidden labels are the truth
    edges = file.graph if len(nodes) == count else file.graph[nodes][:, nodes]
    return Dataset(
        classes=file.classes,
        features=file.features if len(nodes) == count else file.features[nodes],
        evidence=file.evidence[nodes] | ~(trains | stopping)[:, None],
        strata=file.strata[nodes],
        truth=None if truth is None else truth[nodes],
        rows=nodes,
        trained=len(nodes),
        test_features=file.features[:0].copy(),
        test_labels=file.scoring[:0],
        source_rows=count,
        graph=DatasetGraph(edges, stopping, np.where(tested, file.scoring[nodes], NO_LABEL)),
        settings={"data.labels-per-class": per_class},
    )
