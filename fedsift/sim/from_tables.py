"""Make the pool from the user's tables."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from fedsift.config.schema import DataSettings
from fedsift.data.arrays import ArrayData, featureless
from fedsift.data.edge_list import node_column, read_edges
from fedsift.data.encoders import TableEncoder, fit_encoder
from fedsift.data.evidence import is_informative
from fedsift.data.graph import Adjacency
from fedsift.data.labels import class_numbers, find_classes, label_names, read_evidence
from fedsift.data.tables import Table, one_file, read_table
from fedsift.errors import InputError, some
from fedsift.sim import splits
from fedsift.sim.from_arrays import graph_pool
from fedsift.sim.pool import Labelling, Pool, scorable_rows


@dataclass(frozen=True)
class _Source:
    table: Table
    columns: list[str]  # those that may be features
    classes: list[str]
    known: list[str]  # the classes, then any other names that the truth has
    labels: Labelling


def table_pool(path: str, label: str, data: DataSettings, seed: int, notes: list[str]) -> Pool:
    table = read_table(path, "data.path", label)
    keys = {"data.label": label, "data.true-label": data.true_label, "data.site": data.site}
    roles = {key: table.column(wanted, key) for key, wanted in keys.items() if wanted}
    if roles.get("data.site") == roles["data.label"]:
        raise InputError("data.site and data.label name the same column.")
    ids = node_column(table, data.node) if data.edges else None
    reserved = {ids, *roles.values(), *(table.column(name, "data.drop") for name in data.drop)}

    given = label_names(table, roles["data.label"])
    classes = find_classes(given, roles["data.label"], notes)
    known, truth = list(classes), None
    if data.true_label:
        truth = class_numbers(label_names(table, roles["data.true-label"]), known)
    columns = [name for name in table.cells if name not in reserved]
    source = _Source(
        table, columns, classes, known, Labelling(read_evidence(given, classes), truth)
    )
    if data.edges:
        edges = read_edges(one_file(data.edges, "data.edges"), table, ids)
        pool = _as_nodes(source, edges, data, seed, notes)
    else:
        pool = _as_rows(source, roles, data, seed, notes)

    kept = table.take(pool.rows)
    return replace(
        pool,
        rows=kept.rows,
        files=kept.files if len(set(table.files)) > 1 else None,
        sites=_site_names(kept, roles["data.site"]) if data.site else None,
    )


def _as_nodes(
    source: _Source, edges: Adjacency, data: DataSettings, seed: int, notes: list[str]
) -> Pool:
    table, columns, labels = source.table, source.columns, source.labels
    encoder = fit_encoder(table, columns, notes) if columns else TableEncoder(columns=[])
    features = encoder.encode(table) if columns else featureless(len(table), notes)
    nodes = ArrayData(features, source.classes, labels.evidence, labels.truth, [], edges)
    return graph_pool(nodes, encoder, data, seed, notes)


def _as_rows(
    source: _Source, roles: dict[str, str], data: DataSettings, seed: int, notes: list[str]
) -> Pool:
    table, known, labels = source.table, source.known, source.labels
    own = splits.everything(len(table)) if data.test else None
    split = splits.split_rows(labels.groups, data, seed, own)
    test, test_labels = table.take(split.test), labels.scoring[split.test]
    if data.test and data.label and not data.validation_fraction:
        key = "data.true-label" if data.true_label else "data.label"
        test = read_table(data.test, "data.test", data.label)
        test_labels = class_numbers(label_names(test, test.column(roles[key], key)), known)
    scorable, evidence = scorable_rows(test_labels, notes), labels.evidence[split.train]
    trained = np.flatnonzero(evidence[is_informative(evidence)].any(0))
    if unseen := np.setdiff1d(test_labels[scorable], trained).tolist():
        listed = some(repr(known[number]) for number in unseen)
        notes.append(f"In the test rows but in no training row, so never predicted: {listed}.")

    table = table.take(split.train)
    encoder = fit_encoder(table, source.columns, notes)
    return Pool(
        classes=source.classes,
        encoder=encoder,
        features=encoder.encode(table),
        evidence=evidence,
        strata=labels.strata[split.train],
        truth=None if labels.truth is None else labels.truth[split.train],
        rows=split.train,
        test_features=encoder.encode(test.take(scorable)),
        test_labels=test_labels[scorable],
    )


def _site_names(table: Table, column: str) -> NDArray[np.str_]:
    # Unlike a label, a site cannot be missing, so "NA" is a name here.
    tidy = label_names(table, column)
    raw = table.cells[column].astype("string").fillna("").str.strip()
    sites = np.asarray(tidy.where(tidy != "", raw), dtype=np.str_)
    if (sites == "").any():
        raise InputError(f"{table.place(int((sites == '').argmax()))}: {column!r} names no site.")
    return sites
