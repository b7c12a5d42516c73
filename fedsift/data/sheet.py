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
from fedsift.data.images import Picture
from fedsift.data.label_lists import unpacked_cells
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
        compression = "zstd" if rows.nbytes > _SMALL_BYTES else None
        sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression=compression)
        with pa.ipc.new_file(sink, rows.schema, options=options) as writer:
            writer.write_table(rows, max(1, _BATCH_CELLS // rows.num_columns))
        packed = np.frombuffer(sink.getvalue(), np.uint8).copy()
        paths = table.pictures(image) if image and table.names_images(image) else None
        pairs = zip(labels.to_numpy()[order], given.to_pylist(), strict=True)
        spellings = {}
        for (read, cell), _ in Counter(compress(pairs, ~protected[order])).most_common():
            if cell is not None and read not in spellings:
                spellings[read] = cell
        several = np.array([BAR in names for names in labels.tolist()], bool)
        return cls(
            packed, order, label, table.has_header, image, paths, spellings, several, protected
        )

    def batches(self) -> Iterator[tuple[Indices, pa.RecordBatch]]:
        """Yield the rows in the order of the source, after their places at the site."""
        reader, start = pa.ipc.open_file(pa.py_buffer(self.packed), options=_ONE_THREAD), 0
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
