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

from fedsift.data.cells import BAR, Mask, tidy
from fedsift.data.column_types import column_types
from fedsift.data.images.decoding import Picture
from fedsift.data.labels.label_lists import unpacked_cells
from fedsift.data.layout import REPEATED, UNNAMED
from fedsift.data.tables import Indices, Table

_BATCH_CELLS = 2**17
_SMALL_BYTES = 2**14  # up to which compression saves little, and slows each of many sites
_ONE_THREAD = pa.ipc.IpcReadOptions(use_threads=False)  # others cost more than a batch takes


@dataclass(frozen=True)
class Sheet:
    packed: NDArray[np.uint8]  # Arrow's file format, in the order of the source
    order: Indices  # for each packed row, its place among the site's rows
    label: str
    has_header: bool
    image: str | None  # the column of images
    paths: list[Picture | None] | None  # their files, if it names files
    spellings: dict[str, str]  # each label's cell, commonest first
    # By place at the site. The review files of earlier releases have neither.
    several: Mask | None = None  # whether the label's cell lists several names
    protected: Mask | None = None  # whether the audit must leave that cell as it is
    # What it takes to rebuild the source as a data frame. Earlier releases stored none of this.
    positions: Indices | None = None  # for each packed row, its number among all that were read
    source_rows: int | None = None  # how many those were
    descriptions: str | None = None  # `ColumnTypes.descriptions`
    packed_values: NDArray[np.uint8] | None = None  # these rows of `ColumnTypes.values`, if any

    @classmethod
    def of(
        cls, table: Table, label: str, image: str | None, labels: pd.Series, protected: Mask
    ) -> Self:
        """``labels`` are the cells of the column ``label``, as they were read."""
        order = table.picked.argsort()
        given = (ordered := table.take(order)).cells(label)
        if given.dtype.kind == "f":
            given = tidy(given)
        given = unpacked_cells(given, label)
        given = pa.array(given.astype("string"))
        rows = pa.table({n: given if n == label else ordered.arrow(n) for n in table.columns})
        paths = table.pictures(image) if image and table.names_images(image) else None
        pairs = zip(labels.to_numpy()[order], given.to_pylist(), strict=True)
        spellings = {}
        for (read, cell), _ in Counter(compress(pairs, ~protected[order])).most_common():
            if cell is not None and read not in spellings:
                spellings[read] = cell
        several = np.array([BAR in names for names in labels.tolist()], bool)
        types = column_types(table, label)
        has_values = types.values.num_columns > 0
        return cls(
            packed=_packed(rows),
            order=order,
            label=label,
            has_header=table.has_header,
            image=image,
            paths=paths,
            spellings=spellings,
            several=several,
            protected=protected,
            positions=ordered.picked,
            source_rows=len(table.frame),
            descriptions=types.descriptions,
            packed_values=_packed(types.values.take(ordered.picked)) if has_values else None,
        )

    def cells(self) -> pa.Table:
        """Return all rows, in the order of the source."""
        return _opened(self.packed).read_all()

    def values(self) -> pa.Table:
        """Return those rows of `ColumnTypes.values`, which may have no column."""
        if self.packed_values is None:
            return pa.table({})
        return _opened(self.packed_values).read_all()

    def texts(self, column: str, rows: Indices) -> list[str]:
        """Return a column's text in some of the packed rows, without unpacking other columns."""
        if not len(rows):
            return []
        field = _opened(self.packed).schema.get_field_index(column)
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=[field])
        cells = _opened(self.packed, options).read_all()[column]
        return [cell or "" for cell in cells.take(rows).to_pylist()]

    def batches(self) -> Iterator[tuple[Indices, pa.RecordBatch]]:
        """Yield the rows in the order of the source, after their places at the site."""
        reader, start = _opened(self.packed), 0
        for number in range(reader.num_record_batches):
            batch = reader.get_batch(number)
            yield self.order[start : start + len(batch)], batch
            start += len(batch)

    def take(self, wanted: Indices) -> pa.Table:
        """Return the rows at these places of the site, in that order."""
        chosen = np.zeros(len(self.order), bool)
        chosen[wanted] = True
        found = [batch.take(np.flatnonzero(chosen[places])) for places, batch in self.batches()]
        ranks = np.empty(len(self.order), np.int64)
        ranks[self.order] = chosen[self.order].cumsum() - 1
        return pa.Table.from_batches(found).take(ranks[wanted])


def written_name(column: str) -> str:
    """Return a column's name without what reading has added to make it distinct."""
    return "" if column.startswith(UNNAMED) else column.partition(REPEATED)[0]


def _packed(rows: pa.Table) -> NDArray[np.uint8]:
    compression = "zstd" if rows.nbytes > _SMALL_BYTES else None
    options = pa.ipc.IpcWriteOptions(compression=compression)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, rows.schema, options=options) as writer:
        writer.write_table(rows, max(1, _BATCH_CELLS // rows.num_columns))
    return np.frombuffer(sink.getvalue(), np.uint8).copy()


def _opened(
    packed: NDArray[np.uint8], options: pa.ipc.IpcReadOptions = _ONE_THREAD
) -> pa.ipc.RecordBatchFileReader:
    return pa.ipc.open_file(pa.py_buffer(packed), options=options)
