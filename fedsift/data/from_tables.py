"""Make the dataset from the user's tables and images. Its features are made once it has sites."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsift.config.schema import Config, DataSettings, listed
from fedsift.core.errors import InputError, some
from fedsift.core.evidence import NO_LABEL, Labels, from_labels, is_informative
from fedsift.data import splits
from fedsift.data.arrays import ArrayData
from fedsift.data.dataset import DataSchema, Dataset, Labelling, TableSource, scorable_rows
from fedsift.data.decisions import read_decisions
from fedsift.data.edge_list import node_column, read_edges
from fedsift.data.from_arrays import graph_dataset
from fedsift.data.image_column import image_column, readable
from fedsift.data.labels import (
    class_numbers,
    label_names,
    read_evidence,
)
from fedsift.data.layout import Header, common_layout
from fedsift.data.paths import one_file, site_names
from fedsift.data.reading import Frames, read_table
from fedsift.data.tables import Table


@dataclass(frozen=True)
class _Source:
    cells: TableSource  # of all rows
    classes: list[str]
    known: list[str]  # the classes, then any other names that the truth has
    labels: Labelling
    groups: Labels  # `Labelling.groups` before any decision, so that the test rows stay the same
    sites: NDArray[np.object_] | None
    fixed: NDArray[np.bool_] | None


def read_rows(data: DataSettings, frames: Frames | None, notes: list[str]) -> Table:
    return read_table(listed(data.path), "data.path", data.named_columns(), notes, frames)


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
    data = config.data
    source = _labelled(cells, config, notes, classes, site)
    cells, table, labels = source.cells, source.cells.table, source.labels
    if data.edges:
        edges = read_edges(one_file(data.edges, "data.edges"), table, node_column(table, data.node))
        blank = np.zeros((len(table), 0))
        nodes = ArrayData(blank, source.classes, labels.evidence, labels.truth, [], edges)
        dataset = graph_dataset(nodes, data, config.seed, notes)
    else:
        dataset = _as_rows(source, config, frames, notes, site)

    def kept(by_row: Any) -> Any:
        return None if by_row is None else by_row[dataset.rows]

    table = table.take(dataset.rows)
    return replace(
        dataset,
        cells=replace(dataset.cells or cells, table=table, shapes=kept(cells.shapes)),
        rows=table.rows,
        files=table.files if len(table.parts) > 1 else None,
        sites=kept(source.sites),
        fixed=kept(source.fixed),
    )


def table_source(table: Table, data: DataSettings, notes: list[str]) -> TableSource:
    """Give each column its part, and skip the rows whose image cannot be read."""
    ids = node_column(table, data.node) if data.edges else None
    roles = _roles(table, data)
    reserved = {ids, *roles.values(), *(table.column(name, "data.drop") for name in data.drop)}
    columns = [name for name in table.columns if name not in reserved]
    keep = [table.column(name, "data.keep") for name in data.keep]
    shapes = None
    if image := image_column(table, columns, notes):
        table, shapes = readable(table, image, notes)
    return TableSource(table, table.take(table.picked[:0]), columns, keep, roles, image, shapes)


def _labelled(
    cells: TableSource,
    config: Config,
    notes: list[str],
    classes: list[str],
    site: str | None,
) -> _Source:
    """Read the labels and any decisions."""
    data, table = config.data, cells.table
    sites = np.full(len(table), site, object) if site else _site_names(table, cells.roles, config)
    known, truth = list(classes), None
    if data.true_label:
        truth = class_numbers(label_names(table, cells.roles["data.true-label"]), known)
    labels = Labelling(read_evidence(cells.labels, classes), truth)
    groups, fixed = labels.groups, None
    if data.decisions:
        decided = read_decisions(
            data.decisions, table, cells.image, labels.evidence, classes, required=not site
        )
        fixed = decided != NO_LABEL
        changed = int((decided != labels.given)[fixed].sum())
        notes.append(f"Decisions fix {fixed.sum():,} labels, and change {changed:,} of them.")
        evidence = np.where(fixed[:, None], from_labels(decided, len(classes)), labels.evidence)
        labels = Labelling(evidence, truth)
    return _Source(cells, classes, known, labels, groups, sites, fixed)


def _roles(table: Table, data: DataSettings) -> dict[str, str]:
    keys = {"data.label": data.label, "data.true-label": data.true_label, "data.site": data.site}
    if all(part.is_folder for part in table.parts):  # whatever the user calls its levels
        if data.site and "site" not in table.columns:
            raise InputError(
                f"data.site needs folders of the form site/class/image in {table.source}."
            )
        keys |= {"data.label": "label", "data.site": data.site and "site"}
    elif not data.label:
        raise InputError("data.label is missing: name the column to train on.")
    roles = {key: table.column(wanted, key) for key, wanted in keys.items() if wanted}
    if roles.get("data.site") == roles["data.label"]:
        raise InputError("data.site and data.label name the same column.")
    return roles


def _as_rows(
    source: _Source, config: Config, frames: Frames | None, notes: list[str], site: str | None
) -> Dataset:
    data, cells, known, labels = config.data, source.cells, source.known, source.labels
    own = splits.everything(len(cells.table)) if data.test else None
    split = splits.split_rows(source.groups, data, config.seed, own, source.sites)
    if source.sites is not None:
        split = splits.with_every_site(split, source.sites)
    test, test_labels = cells.table.take(split.test), labels.scoring[split.test]
    if data.test and not data.validation_fraction and not site:
        agreed = DataSchema(layout=cells.table.columns, unused=list(cells.roles.values()))
        test, test_labels = read_test(data, agreed, cells.image, known, frames, notes)
    scorable, evidence = scorable_rows(test_labels, notes), labels.evidence[split.train]
    trained = np.flatnonzero(evidence[is_informative(evidence)].any(0))
    if unseen := np.setdiff1d(test_labels[scorable], trained).tolist():
        names = some(repr(known[number]) for number in unseen)
        notes.append(f"In the test rows but in no training row, so never predicted: {names}.")

    rows = splits.audited(split, len(cells.table), config.audit.all_rows)
    return Dataset(
        classes=source.classes,
        features=np.zeros((len(rows), 0)),
        evidence=labels.evidence[rows],
        strata=labels.strata[rows],
        truth=None if labels.truth is None else labels.truth[rows],
        rows=rows,
        trained=len(split.train),
        test_features=np.zeros((len(scorable), 0)),
        test_labels=test_labels[scorable],
        cells=replace(cells, test=test.take(scorable)),
    )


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
    test = read_table(listed(data.test), "data.test", [column], notes, frames)
    test = test.named_like(agreed.layout, agreed.unused)
    if image:
        test, _ = readable(test, test.named(image, "data.test"), notes)
    return test, class_numbers(label_names(test, test.named(column, key)), known)


def _site_names(table: Table, roles: dict[str, str], config: Config) -> NDArray[np.object_] | None:
    """Return each row's site, if a column or its file names one."""
    if column := roles.get("data.site"):
        # Unlike a label, a site cannot be missing, so "NA" is a name here.
        tidy = label_names(table, column)
        raw = table.cells(column).astype("string").fillna("").str.strip()
        sites: NDArray[np.object_] = tidy.where(tidy != "", raw).to_numpy(object)
        if (sites == "").any():
            raise InputError(
                f"{table.place(int((sites == '').argmax()))}: {column!r} names no site."
            )
        return sites
    if config.sites.partition != "files" and (config.sites.partition or len(table.parts) == 1):
        return None
    names = site_names({part.name: part.is_file for part in table.parts})
    return np.array(names, object)[table.part_numbers]
