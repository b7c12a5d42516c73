"""What a site's page shows of a row: how to find it, and its image, its texts and its cells."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from fedsift.core.arrays import Indices
from fedsift.data.identity import is_fingerprint, row_name
from fedsift.data.site_data import SiteData
from fedsift.reports.site_page.thumbnails import thumbnails
from fedsift.reports.wording.cells import cell_text, column_texts

_MAX_COLUMNS = 20
_MAX_CELL_LENGTH = 400
_MAX_NAME_LENGTH = 60
_MAX_SHORT_CELL_LENGTH = 40  # a column with a longer cell is shown as a paragraph


@dataclass(frozen=True)
class Excerpt:
    """One row.

    Attributes:
        name: Its `row_name`, as on the review page.
        source: Its file if the site has several, and any fingerprint. It may be empty.
        image: A data URL, which is empty if the image is gone. None if the site has no images.
        texts: The column's name and the cell, for each long cell. Empty cells are left out.
        cells: The same for the short ones.
    """

    name: str
    source: str
    image: str | None
    texts: list[tuple[str, str]]
    cells: list[tuple[str, str]]


@dataclass(frozen=True)
class Excerpts:
    """Some rows of a site.

    Attributes:
        rows: Each row's excerpt.
        hidden_columns: How many columns had to be left out.
        has_row_numbers: Whether a row's number stands in its name.
    """

    rows: list[Excerpt]
    hidden_columns: int
    has_row_numbers: bool

    @classmethod
    def of(cls, site: SiteData, places: Indices) -> "Excerpts":
        """Take the rows at these places, of which there must be one or more."""
        ids = [str(id) for id in (site.rows if site.ids is None else site.ids)[places]]
        table = site.sheet.take(places) if site.sheet else None
        images = thumbnails(site, places, table)
        columns = _telling_columns(site, table, ids) if table else {}

        # Texts come first, so that a hundred columns of numbers cannot crowd them out.
        long_names = [name for name, cells in columns.items() if _is_long(cells)][:_MAX_COLUMNS]
        short_names = [name for name in columns if name not in long_names]
        short_names = short_names[: _MAX_COLUMNS - len(long_names)]
        texts = _cells_by_row(columns, long_names, len(places))
        cells = _cells_by_row(columns, short_names, len(places))

        has_fingerprints = is_fingerprint(ids[0])
        names = list(map(row_name, ids, site.rows[places]))
        sources = _sources(site, places, ids if has_fingerprints else None)
        row_images: Sequence[str | None] = images or [None for _ in places]
        parts = zip(names, sources, row_images, texts, cells, strict=True)
        return cls(
            rows=[Excerpt(*row_parts) for row_parts in parts],
            hidden_columns=len(columns) - len(long_names) - len(short_names),
            has_row_numbers=has_fingerprints or site.ids is None,
        )


def _telling_columns(site: SiteData, table: pa.Table, ids: list[str]) -> dict[str, list[str]]:
    """Return the cells by column, without the label, the id, the site's name and images' bytes.

    A column of numbers that comes too late to be shown has no cells.
    """
    sheet = site.sheet
    assert sheet
    shown_elsewhere = {sheet.label, None if sheet.paths else sheet.image}
    site_names = [site.name] * len(ids)
    columns: dict[str, list[str]] = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name in shown_elsewhere:
            continue
        is_numeric = pa.types.is_floating(column.type) or pa.types.is_integer(column.type)
        if is_numeric and len(columns) >= _MAX_COLUMNS:
            columns[name] = []
            continue
        cells = column_texts(column, _MAX_CELL_LENGTH)
        if cells not in (ids, site_names):
            columns[name] = cells
    return columns


def _is_long(cells: list[str]) -> bool:
    return max(map(len, cells), default=0) > _MAX_SHORT_CELL_LENGTH


def _cells_by_row(
    columns: dict[str, list[str]], names: list[str], row_count: int
) -> list[list[tuple[str, str]]]:
    """Return for each row the names and cells of these columns, without its empty cells."""
    rows: list[list[tuple[str, str]]] = [[] for _ in range(row_count)]
    for name in names:
        short_name = cell_text(name, _MAX_NAME_LENGTH)
        for row, cell in zip(rows, columns[name], strict=True):
            if cell:
                row.append((short_name, cell))
    return rows


def _sources(site: SiteData, places: Indices, fingerprints: list[str] | None) -> list[str]:
    """Return each row's file, if the site has several, and its fingerprint, if those are given."""
    files = site.files
    has_several_files = files is not None and (files != files[0]).any()
    sources = []
    for number, place in enumerate(places.tolist()):
        parts = []
        if files is not None and has_several_files:
            parts.append(str(files[place]))
        if fingerprints:
            parts.append(f"id {fingerprints[number]}")
        sources.append(", ".join(parts))
    return sources
