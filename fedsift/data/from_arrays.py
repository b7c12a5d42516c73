"""Make a dataset from a matrix of rows, or from the nodes of a graph."""

import numpy as np

from fedsift.config.schema import Config, DataSettings
from fedsift.core.errors import InputError
from fedsift.core.evidence import NO_LABEL
from fedsift.data import splits
from fedsift.data.arrays import ArrayData
from fedsift.data.dataset import Dataset, DatasetGraph, Labelling, scorable_rows


def matrix_dataset(file: ArrayData, config: Config, notes: list[str]) -> Dataset:
    data, seed = config.data, config.seed
    labels = Labelling(file.evidence, file.truth)
    strata, scoring = labels.strata, labels.scoring
    split = splits.split_rows(labels.groups, data, seed, splits.own_split(file.splits, data))
    train, test = split.train, split.test[scorable_rows(scoring[split.test], notes)]
    if not len(train):
        raise InputError(f"{data.path}: split {data.split or 0} has no training rows.")
    rows = splits.audited(split, len(strata), config.audit.all_rows)
    return Dataset(
        classes=file.classes,
        features=file.features[rows],
        evidence=file.evidence[rows],
        strata=strata[rows],
        truth=None if file.truth is None else file.truth[rows],
        rows=rows,
        trained=len(train),
        test_features=file.features[test],
        test_labels=scoring[test],
        settings={"data.split": 0} if file.splits else {},
    )


def graph_dataset(file: ArrayData, data: DataSettings, seed: int, notes: list[str]) -> Dataset:
    assert file.graph is not None
    labels = Labelling(file.evidence, file.truth)
    strata, scoring = labels.strata, labels.scoring
    own, per_class = splits.own_split(file.splits, data), data.labels_per_class
    if per_class is None:
        plain = own or data.edges or "test_fraction" in data.model_fields_set
        complete = (labels.given != NO_LABEL).all()
        per_class = splits.LABELS_PER_CLASS if complete and not plain else 0
    nodes = splits.main_component(file.graph) if per_class else np.arange(len(strata))
    if per_class:
        validating = data.validation_fraction > 0
        split = splits.benchmark_split(labels.given[nodes], per_class, validating, seed)
        notes.append(
            f"The benchmark split keeps {len(nodes):,} of {len(strata):,} nodes: "
            f"{len(split.train):,} labels train, {len(split.stopping):,} stop early and "
            f"{len(split.test):,} are scored. data.labels-per-class=0 keeps every node and label."
        )
    else:
        split = splits.split_rows(labels.groups, data, seed, own)
    stopping, trains, tested = np.zeros((3, len(nodes)), bool)
    stopping[split.stopping] = trains[split.train] = tested[split.test] = True
    truth = scoring if per_class or own else file.truth  # labels that were hidden are the truth
    whole = len(nodes) == len(strata)
    return Dataset(
        classes=file.classes,
        features=file.features if whole else file.features[nodes],
        evidence=file.evidence[nodes] | ~(trains | stopping)[:, None],
        strata=strata[nodes],
        truth=None if truth is None else truth[nodes],
        rows=nodes,
        trained=len(nodes),
        test_features=file.features[:0].copy(),
        test_labels=scoring[:0],
        graph=DatasetGraph(
            file.graph if whole else file.graph[nodes][:, nodes],
            stopping,
            np.where(tested, scoring[nodes], NO_LABEL),
        ),
        settings={"data.labels-per-class": per_class},
    )
