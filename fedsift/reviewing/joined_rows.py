"""The user's rows from several sites, joined again in the order of the source."""

import json
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa

from fedsift.core.arrays import Indices
from fedsift.data.column_types import Description, restored_column
from fedsift.data.layout import written_name
from fedsift.data.sheet import Sheet
from fedsift.data.site_data import SiteData
from fedsift.data.sources import Source


class JoinedRows:
    """The N rows of some sites, as they came. Their cells are unpacked only when they are needed.

    Args:
        sites: The sites, each of which has a sheet.

    Attributes:
        sites: The same.
        sheets: Their sheets.
        label_column: The name of the column of labels.
        order: N, each row's index among the sheets' rows, counted site after site.
        positions: N, each row's position among all the rows of the source, in ascending order.
    """

    def __init__(self, sites: list[SiteData]) -> None:
        self.sites = sites
        self.sheets = [_sheet(site) for site in sites]
        self.label_column = self.sheets[0].label
        positions = _source_positions(sites)
        self.order = positions.argsort(kind="stable")
        self.positions = positions[self.order]

    def locate(self, rows: Indices) -> tuple[Indices, Indices]:
        """Return the index of each of these rows' sites, and its index in that site's sheet."""
        stacked_rows = self.order[rows]
        site_starts = np.cumsum([0, *(len(sheet.order) for sheet in self.sheets)])
        site_indices = site_starts.searchsorted(stacked_rows, side="right") - 1
        return site_indices, stacked_rows - site_starts[site_indices]

    def by_source(self) -> list[tuple[Source, Indices]]:
        """Return each file with the rows that came from it, in the order of reading."""
        sources: dict[str, Source] = {}
        source_names = []
        for site, sheet in zip(self.sites, self.sheets, strict=True):
            site_sources = sheet.sources() or _assumed_sources(site)
            sources.update({source.name: source for source in site_sources})
            if site.files is None:
                source_names.append(np.full(len(sheet.order), site_sources[0].name, object))
            else:
                source_names.append(site.files[sheet.order])
        in_order = pd.Series(np.concatenate(source_names)[self.order], dtype=object)
        rows_by_source = in_order.groupby(in_order, sort=False).indices
        return [(sources[name], rows_by_source[name]) for name in in_order.unique()]

    @cached_property
    def cells(self) -> pa.Table:
        """All rows as the sheets have them, which is mostly as text."""
        return _stacked([sheet.cells() for sheet in self.sheets]).take(self.order)

    def typed_columns(self) -> dict[str, pd.Series]:
        """Return each column of `cells` in the type that it came with."""
        values = pa.concat_tables(sheet.values() for sheet in self.sheets)
        if values.num_columns:
            values = values.take(self.order)
        columns = {}
        for column in self.cells.column_names:
            description = self._descriptions.get(column, {})
            columns[column] = restored_column(column, self.cells[column], values, description)
        return columns

    def original_name(self, column: str) -> object:
        """Return the name that a column had in the user's data, which need not be text."""
        name = self._descriptions.get(column, {}).get("name", written_name(column))
        return tuple(name) if isinstance(name, list) else name  # JSON has no tuples

    @cached_property
    def _descriptions(self) -> dict[str, Description]:
        return dict(json.loads(self.sheets[0].descriptions or "{}"))


def _sheet(site: SiteData) -> Sheet:
    assert site.sheet
    return site.sheet


def _assumed_sources(site: SiteData) -> list[Source]:
    """Describe the sources of a sheet that does not. Each is taken to have all its columns."""
    sheet = _sheet(site)
    columns = {column: written_name(column) for column in sheet.schema().names}
    if site.files is None:
        return [Source("", sheet.source_rows or 0, columns, sheet.has_header)]
    last_rows = pd.Series(site.rows).groupby(site.files).max()
    return [
        Source(str(name), row + 1, columns, sheet.has_header) for name, row in last_rows.items()
    ]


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
