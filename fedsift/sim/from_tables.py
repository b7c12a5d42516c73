"""Make the pool from the user's tables."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedsift.config.schema import DataSettings
from fedsift.data.arrays import ArrayData, featureless
from fedsift.data.edge_list import node_column, read_edges
from fedsift.data.encoders import TableEncoder, fit_encoder
from fedsift.data.evidence import is_informative
from fedsift.data.labels import class_numbers, find_classes, label_names, read_evidence
from fedsift.data.tables import Table, one_file, read_table
from fedsift.errors import InputError, some
from fedsift.sim import splits
from fedsift.sim.from_arrays import graph_pool
from fedsift.sim.pool import Pool, scorable_rows, strata_and_scoring


def table_pool(path: str, label: str, data: DataSettings, seed: int, notes: list[str]) -> Pool:
    table = read_table(path, "data.path", label)
    keys = {"data.label": label, "data.true-label": data.true_label, "data.site": data.site}
    roles = {key: table.column(wanted, key) for key, wanted in keys.items() if wanted}
    if roles.get("data.site") == roles["data.label"]:
        raise InputError("data.site and data.label name the same column.")
    ids = node_column(table, data.node) if data.edges else None
    reserved = {ids, *roles.values(), *(table.column(name, "data.drop") for name in data.drop)}
    columns = [name for name in table.cells if name not in reserved]
    several_files = len(set(table.files)) > 1

    given = label_names(table, roles["data.label"])
    classes = find_classes(given, roles["data.label"], notes)
    evidence, known, truth = read_evidence(given, classes), list(classes), None
    if data.true_label:
        truth = class_numbers(label_names(table, roles["data.true-label"]), known)

    if data.edges:
        edges = read_edges(one_file(data.edges, "data.edges"), table, ids)
        encoder = fit_encoder(table, columns, notes) if columns else TableEncoder(columns=[])
        features = encoder.encode(table) if columns else featureless(len(table), notes)
        nodes = ArrayData(features, classes, evidence, truth, [], edges)
        pool = graph_pool(nodes, encoder, data, seed, notes)
        table = table.take(pool.rows)
    else:
        strata, scoring = strata_and_scoring(evidence, truth)
        own = splits.everything(len(table)) if data.test else None
        split = splits.split_rows(strata, data, seed, own)
        test, test_labels = table.take(split.test), scoring[split.test]
        if data.test and not data.validation_fraction:
            key = "data.true-label" if data.true_label else "data.label"
            test = read_table(data.test, "data.test", label)
            test_labels = class_numbers(label_names(test, test.column(roles[key], key)), known)
        scorable, table = scorable_rows(test_labels, notes), table.take(split.train)
        evidence = evidence[split.train]
        trained = np.flatnonzero(evidence[is_informative(evidence)].any(0))
        if unseen := np.setdiff1d(test_labels[scorable], trained).tolist():
            listed = some(repr(known[number]) for number in unseen)
            notes.append(f"In the test rows but in no training row, so never predicted: {listed}.")
        encoder = fit_encoder(table, columns, notes)
        pool = Pool(
            classes=classes,
            encoder=encoder,
            features=encoder.encode(table),
            evidence=evidence,
            strata=strata[split.train],
            truth=None if truth is None else truth[split.train],
            rows=table.rows,
            test_features=encoder.encode(test.take(scorable)),
            test_labels=test_labels[scorable],
        )
    return replace(
        pool,
        rows=table.rows,
        files=table.files if several_files else None,
        sites=_site_names(table, roles["data.site"]) if data.site else None,
    )


def _site_names(table: Table, column: str) -> NDArray[np.str_]:
    # Unlike a label, a site cannot be missing, so "NA" is a name here.
    tidy = label_names(table, column)
    raw = table.cells[column].astype("string").fillna("").str.strip()
    sites = np.asarray(tidy.where(tidy != "", raw), dtype=np.str_)
    if (sites == "").any():
        raise InputError(f"{table.place(int((sites == '').argmax()))}: {column!r} names no site.")
    return sites
