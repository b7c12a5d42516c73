"""The corrected rows of several sites as one table: a file to download, or a data frame."""

import json
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from fedsift.data.array_types import Indices
from fedsift.data.column_types import Description, restored_column
from fedsift.data.layout import written_name
from fedsift.data.sheet import Sheet
from fedsift.data.site_data import SiteData
from fedsift.reviewing.site_review import SiteReview
from fedsift.store.corrected_file import Changes, as_file


class CorrectedTable:
    """The rows of some sites in the order of the source, with what has been decided so far.

    Args:
        reviews: The sites, each of which has read its audit.
        only_decisions: Whether to leave out the audit's own ``relabel`` and ``fill``.
    """

    def __init__(self, reviews: Sequence[SiteReview], only_decisions: bool = False) -> None:
        sites = [review.stored.site for review in reviews]
        self._sheets = [_sheet(site) for site in sites]
        self._label_column = self._sheets[0].label

        positions = _source_positions(sites)
        self._order = positions.argsort(kind="stable")
        self._positions = positions[self._order]
        self._cells = _stacked([sheet.cells() for sheet in self._sheets]).take(self._order)

        by_site = [review.changes(only_decisions) for review in reviews]
        new_labels = np.concatenate([changes.new_labels for changes in by_site])
        dropped = np.concatenate([changes.dropped for changes in by_site])
        self._changes = Changes(new_labels, dropped)[self._order]

    def file(self) -> tuple[str, bytes]:
        """Return the name and content of a file like a site's corrected.csv."""
        batches = self._changes.applied(self._cells.to_batches(), self._label_column)
        name, content = as_file(batches, self._sheets[0].has_header)
        if isinstance(content, bytes):
            return name, content
        return name, "".join(content).encode()

    def frame(self) -> pd.DataFrame:
        """Return the rows with the source's names and dtypes, indexed by their numbers in it."""
        descriptions = json.loads(self._sheets[0].descriptions or "{}")
        values = pa.concat_tables(sheet.values() for sheet in self._sheets)
        if values.num_columns:
            values = values.take(self._order)

        columns = []
        names = []
        for column in self._cells.column_names:
            description = descriptions.get(column, {})
            cells = restored_column(column, self._cells[column], values, description)
            if column == self._label_column:
                cells = self._with_new_labels(cells)
            columns.append(cells)
            names.append(_source_name(column, description))

        frame = pd.concat(columns, axis=1, ignore_index=True)
        frame = frame.set_axis(pd.Index(names), axis=1).set_axis(self._positions)
        frame = frame[~self._changes.dropped]
        frame.attrs["notes"] = self._notes()
        return frame

    def _with_new_labels(self, labels: pd.Series) -> pd.Series:
        """Give each relabelled row the value of a row that came with its new label.

        So the column keeps its type, be that integers, categories or lists. A label that no row
        came with is given as text.
        """
        old_texts = pd.Series(self._cells[self._label_column].to_pylist(), dtype=object)
        examples = old_texts.dropna().drop_duplicates()  # the first row with each label
        relabelled = np.flatnonzero(self._changes.relabelled)
        new_texts = self._changes.new_labels[relabelled]
        example_places = pd.Index(examples).get_indexer(new_texts)
        has_example = example_places >= 0

        source_rows = np.arange(len(labels))
        source_rows[relabelled[has_example]] = examples.index[example_places[has_example]]
        labels = labels.take(source_rows).reset_index(drop=True)
        if not has_example.all():
            if not isinstance(labels.dtype, pd.StringDtype):
                labels = labels.astype(object)
            labels.iloc[relabelled[~has_example]] = new_texts[~has_example]
        return labels

    def _notes(self) -> list[str]:
        """Tell the user if some of the source's rows are not in the table."""
        source_rows = self._sheets[0].source_rows or 0
        absent = source_rows - len(self._positions)
        if absent <= 0:
            return []
        return [
            f"{absent:,} of the source's {source_rows:,} rows are left out, as none of these "
            "audits lists them. Held-out rows are audited only under audit.all-rows."
        ]


def _sheet(site: SiteData) -> Sheet:
    assert site.sheet
    return site.sheet


def _source_name(column: str, description: Description) -> object:
    """Return the name that a column had in the user's data, which need not be text."""
    name = description.get("name", written_name(column))
    return tuple(name) if isinstance(name, list) else name  # JSON has no tuples


def _source_positions(sites: list[SiteData]) -> Indices:
    """Number the sheets' rows, site after site, by their places among all the source's rows.

    A stored sheet may lack those places. Then the files are taken in the order of their names.
    """
    stored = [site.sheet.positions for site in sites if site.sheet]
    recorded = [positions for positions in stored if positions is not None]
    if len(recorded) == len(sites):
        return np.concatenate(recorded)

    by_site = []
    for site in sites:
        keys = pd.DataFrame({"row": site.rows, "file": "" if site.files is None else site.files})
        by_site.append(keys.iloc[_sheet(site).order])
    rows = pd.concat(by_site)
    sizes = rows.groupby("file")["row"].max() + 1
    starts = sizes.cumsum() - sizes
    return np.asarray(rows["file"].map(starts) + rows["row"], np.int64)


def _stacked(tables: list[pa.Table]) -> pa.Table:
    """Put the sites' rows one under the other."""
    names = tables[0].column_names
    return pa.table({name: _stacked_column([table[name] for table in tables]) for name in names})


def _stacked_column(parts: list[pa.ChunkedArray]) -> pa.ChunkedArray:
    """Join the sites' parts of a column under a type that holds them all, or else as text."""
    if len({part.type for part in parts}) > 1:  # the type of an all-null part does not count
        parts = [pa.nulls(len(part)) if part.null_count == len(part) else part for part in parts]
    tables = [pa.table({"cells": part}) for part in parts]
    try:
        return pa.concat_tables(tables, promote_options="permissive")["cells"]
    except pa.ArrowException:
        cells = [cell for part in parts for cell in part.to_pylist()]
        return pa.chunked_array([[None if cell is None else str(cell) for cell in cells]])
