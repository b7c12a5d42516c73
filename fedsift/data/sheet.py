"""A site's rows as they came, kept compressed until its page and corrected copy are written."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from fedsift.core.arrays import Indices, Mask
from fedsift.data.cells import BAR, tidy
from fedsift.data.column_types import column_types
from fedsift.data.images.decoding import Picture
from fedsift.data.labels.label_lists import unpacked_cells
from fedsift.data.sources import Source, pack_sources, unpack_sources
from fedsift.data.tables import Table

Packed = NDArray[np.uint8]
"""The bytes of a table in Arrow's file format."""

_BATCH_CELLS = 2**17
_MAX_UNCOMPRESSED_BYTES = 2**14  # up to which compression saves little, and slows many small sites
_ONE_THREAD = pa.ipc.IpcReadOptions(use_threads=False)  # more threads cost more than a batch takes


@dataclass(frozen=True)
class Sheet:
    """The user's cells for the n rows of one site.

    Rows have two orders. The site's order is that of its features and evidence, and a row's number
    in it is its place. The packed rows are in the order of the source. Review files store the
    fields under these names, and those of earlier releases lack the fields that have a default.

    Attributes:
        packed: The cells. Numbers, lists and bytes keep their types. All else is text, as is the
            column of labels.
        order: For each packed row, its place.
        label: The column of labels.
        has_header: Whether the source names its columns.
        image: The column of images, if there is one.
        paths: By place, the images' files, if that column names files.
        spellings: For each label, the cell that most often spells it. The commonest come first.
        several: By place, whether the label's cell lists several names.
        protected: By place, whether the audit must leave the label's cell as it is.
        positions: For each packed row, its position among all rows that were read. This and the
            fields below serve to rebuild the source as a data frame.
        source_rows: How many rows were read.
        descriptions: `ColumnTypes.descriptions`.
        packed_values: The packed rows' part of `ColumnTypes.values`, if that has any column.
        packed_sources: The `sources`, as JSON.
    """

    packed: Packed
    order: Indices
    label: str
    has_header: bool
    image: str | None
    paths: list[Picture | None] | None
    spellings: dict[str, str]
    several: Mask | None = None
    protected: Mask | None = None
    positions: Indices | None = None
    source_rows: int | None = None
    descriptions: str | None = None
    packed_values: Packed | None = None
    packed_sources: str | None = None

    @classmethod
    def of(
        cls, table: Table, label: str, image: str | None, labels: pd.Series, protected: Mask
    ) -> Self:
        """Pack a site's rows.

        Args:
            table: The n rows, in the site's order.
            label: The column of labels.
            image: The column of images, if there is one.
            labels: The n labels that were read from that column: `LabelColumn.labels`.
            protected: The n rows' `LabelColumn.protected`.
        """
        order = table.positions.argsort()
        ordered = table.take(order)
        label_cells = _as_text(ordered.cells(label), label)
        columns = {
            name: label_cells if name == label else ordered.arrow(name) for name in table.columns
        }

        paths = None
        if image and table.names_images(image):
            paths = table.pictures(image)

        types = column_types(table, label)
        packed_values = None
        if types.values.num_columns:
            packed_values = _pack(types.values.take(ordered.positions))

        return cls(
            packed=_pack(pa.table(columns)),
            order=order,
            label=label,
            has_header=table.has_header,
            image=image,
            paths=paths,
            spellings=_spellings(labels.to_numpy()[order], label_cells, protected[order]),
            several=np.array([BAR in names for names in labels.tolist()], bool),
            protected=protected,
            positions=ordered.positions,
            source_rows=len(table.frame),
            descriptions=types.descriptions,
            packed_values=packed_values,
            packed_sources=pack_sources(table),
        )

    def sources(self) -> list[Source]:
        """Return the files that the rows came from, or none for a sheet of an earlier release."""
        return unpack_sources(self.packed_sources or "[]")

    def schema(self) -> pa.Schema:
        """Return the names and types of the columns, without unpacking any."""
        return _open(self.packed).schema

    def cells(self) -> pa.Table:
        """Return all rows, in the order of the source."""
        return _open(self.packed).read_all()

    def values(self) -> pa.Table:
        """Return the same rows of `ColumnTypes.values`, which may have no column."""
        if self.packed_values is None:
            return pa.table({})
        return _open(self.packed_values).read_all()

    def texts(self, column: str, rows: Indices) -> list[str]:
        """Return a column's text in some of the packed rows, without unpacking other columns."""
        if not len(rows):
            return []
        field = self.schema().get_field_index(column)
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=[field])
        cells = _open(self.packed, options).read_all()[column]
        return [cell or "" for cell in cells.take(rows).to_pylist()]

    def batches(self) -> Iterator[tuple[Indices, pa.RecordBatch]]:
        """Yield the rows in the order of the source, as pairs of their places and their cells."""
        reader = _open(self.packed)
        start = 0
        for number in range(reader.num_record_batches):
            batch = reader.get_batch(number)
            yield self.order[start : start + len(batch)], batch
            start += len(batch)

    def take(self, wanted: Indices) -> pa.Table:
        """Return the rows at these places, in that order. One batch is unpacked at a time."""
        reader = _open(self.packed)
        if reader.num_record_batches == 1:  # as at a small site, where each step's overhead counts
            return pa.Table.from_batches([reader.get_batch(0).take(self.order.argsort()[wanted])])
        is_wanted = np.zeros(len(self.order), bool)
        is_wanted[wanted] = True
        batches = [
            batch.take(np.flatnonzero(is_wanted[places])) for places, batch in self.batches()
        ]
        # The batches are in the order of the source. Find each place's row among them.
        row_of_place = np.empty(len(self.order), np.int64)
        row_of_place[self.order] = is_wanted[self.order].cumsum() - 1
        return pa.Table.from_batches(batches).take(row_of_place[wanted])


def _as_text(label_cells: pd.Series, column: str) -> pa.Array:
    """Return label cells as text, with ``1`` for the float 1.0, and with bars in lists."""
    if label_cells.dtype.kind == "f":
        label_cells = tidy(label_cells)
    return pa.array(unpacked_cells(label_cells, column).astype("string"))


def _spellings(labels: np.ndarray, cells: pa.Array, protected: Mask) -> dict[str, str]:
    """Return each label's commonest cell, among the rows that are not protected."""
    pairs = zip(labels, cells.to_pylist(), strict=True)
    spellings: dict[str, str] = {}
    for (label, cell), _ in Counter(compress(pairs, ~protected)).most_common():
        if cell is not None:
            spellings.setdefault(label, cell)
    return spellings


def _pack(rows: pa.Table) -> Packed:
    compression = "zstd" if rows.nbytes > _MAX_UNCOMPRESSED_BYTES else None
    options = pa.ipc.IpcWriteOptions(compression=compression)
    batch_rows = max(1, _BATCH_CELLS // rows.num_columns)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, rows.schema, options=options) as writer:
        writer.write_table(rows, batch_rows)
    return np.frombuffer(sink.getvalue(), np.uint8).copy()


def _open(
    packed: Packed, options: pa.ipc.IpcReadOptions = _ONE_THREAD
) -> pa.ipc.RecordBatchFileReader:
    return pa.ipc.open_file(pa.py_buffer(packed), options=options)
