"""Find the part that each column of a table plays: label, site, id, group, image or feature."""

import numpy as np

from fedsift.config.schema import Config, DataSettings
from fedsift.core.errors import InputError, some
from fedsift.core.notes import add_note
from fedsift.data.array_types import Names
from fedsift.data.cells import folded, tidy
from fedsift.data.columns.image_column import find_image_column, readable_rows
from fedsift.data.columns.vectors import find_vectors, part_names, with_parts
from fedsift.data.dataset import TableSource
from fedsift.data.labels.label_cells import table_labels
from fedsift.data.paths import site_names
from fedsift.data.readers.edge_list import node_column
from fedsift.data.tables import Table, name_cells


def assign_roles(table: Table, data: DataSettings) -> TableSource:
    """Give each column its role, and skip the rows whose image cannot be read."""
    nodes = node_column(table, data.node) if data.edges else None
    roles = _named_roles(table, data)
    dropped = [table.column(name, "data.drop") for name in data.drop]
    reserved = {nodes, *roles.values(), *dropped}
    columns = [name for name in table.columns if name not in reserved]
    keep = [table.column(name, "data.keep") for name in data.keep]

    image = find_image_column(table, columns)
    shapes = None
    if image:
        table, shapes = readable_rows(table, image)

    vectors = {} if image or data.scale == "none" else find_vectors(table, columns)
    table = with_parts(table, vectors)
    features = []
    for column in columns:
        features += part_names(column, vectors[column]) if column in vectors else [column]

    label_column = table_labels(table, roles["data.label"], data)
    return TableSource(
        table=table,
        test=table.take(table.positions[:0]),
        columns=features,
        keep=keep,
        roles=roles,
        image=image,
        shapes=shapes,
        labels=label_column.labels,
        marks=label_column.marks,
        protected=label_column.protected,
        vectors=vectors,
    )


def _named_roles(table: Table, data: DataSettings) -> dict[str, str]:
    """Return the column that each of the settings names, by the setting's key."""
    settings = {
        "data.label": data.label,
        "data.true-label": data.true_label,
        "data.site": data.site,
        "data.id": data.id,
        "data.group": data.group,
    }
    if all(part.is_folder for part in table.parts):
        if data.site and "site" not in table.columns:
            raise InputError(
                f"data.site needs folders of the form site/class/image in {table.source}."
            )
        # Folders of images have these two columns, whatever the user calls their levels.
        settings["data.label"] = "label"
        settings["data.site"] = "site" if data.site else None
    elif not data.label:
        raise InputError("data.label is missing: name the column to train on.")

    roles = {key: table.column(name, key) for key, name in settings.items() if name}
    for key in ("data.site", "data.id", "data.group"):
        if roles.get(key) == roles["data.label"]:
            raise InputError(f"{key} and data.label name the same column.")
    return roles


def row_sites(cells: TableSource, config: Config) -> Names | None:
    """Return each row's site, if a column or its file names one."""
    table = cells.table
    if "data.site" in cells.roles:
        return site_names_in(table, cells.roles["data.site"])

    partition = config.sites.partition
    files_are_sites = partition == "files" or (not partition and len(table.parts) != 1)
    if not files_are_sites:
        return None
    names = site_names({part.name: part.is_file for part in table.parts})
    meant_for_scoring = [name for name in names if folded(name) in ("test", "val", "validation")]
    if meant_for_scoring:
        add_note(f"{some(meant_for_scoring)} trains, as a site. To score on it, use data.test.")
    return np.array(names, object)[table.part_numbers]


def site_names_in(table: Table, column: str) -> Names:
    """Return the site that each cell of a column names, in its most common spelling.

    Unlike a label, a site cannot be missing, so "NA" is a name here.
    """
    written = tidy(name_cells(table, column))
    most_common: dict[str, str] = {}
    read_as = {}
    for spelling in written.value_counts().index:
        read_as[spelling] = most_common.setdefault(folded(spelling), spelling)
    merged = [f"{name!r} as {other!r}" for name, other in read_as.items() if name != other]
    if merged:
        add_note(f"These sites are read as others: {some(merged)}.")

    sites: Names = written.map(read_as).to_numpy(object)
    unnamed = sites == ""
    if unnamed.any():
        raise InputError(f"{table.place(int(unnamed.argmax()))}: {column!r} names no site.")
    return sites
