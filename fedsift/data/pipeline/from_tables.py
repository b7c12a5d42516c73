"""Make the dataset from the user's tables and images. Its features are made once it has sites."""

from dataclasses import replace
from typing import Any

import numpy as np

from fedsift.config.schema import IN_MEMORY, Config, DataSettings, as_tuple
from fedsift.core.errors import InputError, some
from fedsift.core.evidence import NO_LABEL, Evidence, Labels, is_informative
from fedsift.data.arrays import ArrayData
from fedsift.data.cells import folded, tidy
from fedsift.data.columns.image_column import image_column, readable
from fedsift.data.columns.vectors import find_vectors, parts, with_parts
from fedsift.data.dataset import DataSchema, Dataset, TableSource, scorable_rows
from fedsift.data.decisions.applying import table_decisions
from fedsift.data.identity import row_ids
from fedsift.data.labels.coding import class_numbers, name_cells, read_evidence
from fedsift.data.labels.label_cells import names_no_class, table_labels
from fedsift.data.layout import Header, common_layout
from fedsift.data.paths import one_file, site_names
from fedsift.data.pipeline import splits
from fedsift.data.pipeline.from_arrays import array_dataset, arrays_from_python, split_dataset
from fedsift.data.pipeline.table_split import TableSplitter
from fedsift.data.readers.any_table import read_table
from fedsift.data.readers.edge_list import node_column, read_edges
from fedsift.data.readers.npz_file import edges_in
from fedsift.data.readers.python_objects import Frames
from fedsift.data.tables import Table


def like_public(table: Table, layout: list[str], data: DataSettings, notes: list[str]) -> Table:
    """Give a table the columns of ``privacy.public``, unless it is too unlike them."""
    headers = {"privacy.public": Header(columns=layout, named=True), table.source: table.header}
    common_layout(headers, data.named_columns(), notes)
    return table.laid_out(layout)


def table_dataset(
    cells: TableSource,
    config: Config,
    frames: Frames | None,
    notes: list[str],
    classes: list[str],
    site: str | None,
) -> Dataset:
    """With ``site``, all rows are that one's, and ``data.test`` is somebody else's to read."""
    data, table = config.data, cells.table
    sites = np.full(len(table), site, object) if site else _site_names(cells, config, notes)
    known, truth = list(classes), None  # the classes, then any other names that the truth has
    if data.true_label:
        truth = _label_numbers(table, cells.roles["data.true-label"], data, known)
    blank = np.zeros((len(table), 0))
    file = ArrayData(blank, classes, read_evidence(cells.labels, classes), truth, [])
    cells = replace(cells, protected=cells.protected | names_no_class(cells.labels, file.evidence))
    strata, given = file.groups, file.given  # before any decision, so the test rows stay the same
    ids, decisions, groups = row_ids(cells, sites), None, None
    if data.decisions:
        decisions = table_decisions(cells, ids, sites, file, config, notes, required=not site)
        file = replace(file, evidence=decisions.applied(file.evidence))

    if data.edges:
        if data.edges.startswith(IN_MEMORY):
            edges = edges_in(arrays_from_python(frames, "data.edges", data.edges), len(table))
        else:
            path, nodes = one_file(data.edges, "data.edges"), node_column(table, data.node)
            edges = read_edges(path, table, nodes, data.encoding, notes)
        dataset = array_dataset(replace(file, graph=edges), config, notes)
    else:
        dropped = decisions.dropped if decisions else np.zeros(len(table), bool)
        groups = (splitter := TableSplitter(cells, ids, sites, config)).groups(given, notes)
        split = splitter.split(strata, groups, dropped)
        test, labels = table.take(split.test), file.scoring[split.test]
        if data.test and not data.validation_fraction and not site:
            agreed = DataSchema(layout=table.columns, unused=list(cells.roles.values()))
            test, labels = read_test(data, agreed, cells.image, known, frames, notes)
        scorable = scorable_rows(labels, notes)
        cells, labels = replace(cells, test=test.take(scorable)), labels[scorable]
        _note_unseen(file.evidence[split.train], labels, known, notes)
        splitter.note_repeated(cells.test, split.train, notes)
        answered = decisions.answers != NO_LABEL if decisions else False
        dataset = split_dataset(file, split, config, listed=answered)
        dataset = replace(dataset, test_features=np.zeros((len(labels), 0)), test_labels=labels)

    cells = cells.take(dataset.rows)
    table = cells.table
    by_row = {"sites": sites, "decisions": decisions, "ids": ids, "groups": groups}
    kept: Any = {key: each[dataset.rows] for key, each in by_row.items() if each is not None}
    files = table.files if len(table.parts) > 1 else None
    kept["source_rows"] = len(table.frame)
    return replace(dataset, cells=cells, rows=table.rows, files=files, **kept)


def table_source(table: Table, data: DataSettings, notes: list[str]) -> TableSource:
    """Give each column its role, and skip the rows whose image cannot be read."""
    ids = node_column(table, data.node) if data.edges else None
    roles = _roles(table, data)
    reserved = {ids, *roles.values(), *(table.column(name, "data.drop") for name in data.drop)}
    columns = [name for name in table.columns if name not in reserved]
    keep = [table.column(name, "data.keep") for name in data.keep]
    shapes = None
    if image := image_column(table, columns, notes):
        table, shapes = readable(table, image, notes)
    vectors = {} if image or data.scale == "none" else find_vectors(table, columns)
    table = with_parts(table, vectors)
    columns = [n for c in columns for n in (parts(c, vectors[c]) if c in vectors else [c])]
    found = table_labels(table, roles["data.label"], data)
    return TableSource(
        table=table,
        test=table.take(table.picked[:0]),
        columns=columns,
        keep=keep,
        roles=roles,
        image=image,
        shapes=shapes,
        labels=found.labels,
        marks=found.marks,
        protected=found.protected,
        vectors=vectors,
    )


def _label_numbers(table: Table, column: str, data: DataSettings, known: list[str]) -> Labels:
    return class_numbers(table_labels(table, column, data).labels, known)


def _roles(table: Table, data: DataSettings) -> dict[str, str]:
    keys = {"data.label": data.label, "data.true-label": data.true_label, "data.site": data.site}
    keys |= {"data.id": data.id, "data.group": data.group}
    if all(part.is_folder for part in table.parts):  # whatever the user calls its levels
        if data.site and "site" not in table.columns:
            raise InputError(
                f"data.site needs folders of the form site/class/image in {table.source}."
            )
        keys |= {"data.label": "label", "data.site": data.site and "site"}
    elif not data.label:
        raise InputError("data.label is missing: name the column to train on.")
    roles = {key: table.column(wanted, key) for key, wanted in keys.items() if wanted}
    for key in ("data.site", "data.id", "data.group"):
        if roles.get(key) == roles["data.label"]:
            raise InputError(f"{key} and data.label name the same column.")
    return roles


def _note_unseen(training: Evidence, test: Labels, known: list[str], notes: list[str]) -> None:
    trained = np.flatnonzero(training[is_informative(training)].any(0))
    if unseen := np.setdiff1d(test, trained).tolist():
        names = some(repr(known[number]) for number in unseen)
        notes.append(f"In the test rows but in no training row, so never predicted: {names}.")


def read_test(
    data: DataSettings,
    agreed: DataSchema,
    image: str | None,
    known: list[str],
    frames: Frames | None,
    notes: list[str],
) -> tuple[Table, Labels]:
    """Return the rows of ``data.test`` and their labels. New names are added to ``known``."""
    key = "data.true-label" if data.true_label else "data.label"
    column = agreed.unused[bool(data.true_label)]
    test = read_table(as_tuple(data.test), "data.test", [column], notes, frames, data)
    test = test.named_like(agreed.layout, agreed.unused)
    if image:
        test, _ = readable(test, test.named(image, "data.test"), notes)
    return test, _label_numbers(test, test.named(column, key), data, known)


def site_names_in(table: Table, column: str, notes: list[str]) -> splits.Names:
    """Unlike a label, a site cannot be missing, so "NA" is a name here."""
    written, usual = tidy(name_cells(table, column)), dict[str, str]()
    names = {name: usual.setdefault(folded(name), name) for name in written.value_counts().index}
    if merged := [f"{name!r} as {other!r}" for name, other in names.items() if name != other]:
        notes.append(f"These sites are read as others: {some(merged)}.")
    sites: splits.Names = written.map(names).to_numpy(object)
    if (unnamed := sites == "").any():
        raise InputError(f"{table.place(int(unnamed.argmax()))}: {column!r} names no site.")
    return sites


def _site_names(cells: TableSource, config: Config, notes: list[str]) -> splits.Names | None:
    """Return each row's site, if a column or its file names one."""
    table = cells.table
    if column := cells.roles.get("data.site"):
        return site_names_in(table, column, notes)
    if config.sites.partition != "files" and (config.sites.partition or len(table.parts) == 1):
        return None
    names = site_names({part.name: part.is_file for part in table.parts})
    if splits_by_name := [name for name in names if folded(name) in ("test", "val", "validation")]:
        notes.append(f"{some(splits_by_name)} trains, as a site. To score on it, use data.test.")
    return np.array(names, object)[table.part_numbers]
