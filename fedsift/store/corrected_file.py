"""A site's corrected copy of its table."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
from numpy.typing import NDArray

from fedsift.data.layout import UNNAMED
from fedsift.data.sheet import Sheet
from fedsift.store.csv_text import header_line, lines
from fedsift.store.files import write_atomically


def write_corrected(folder: Path, sheet: Sheet, labels: NDArray[np.object_]) -> None:
    """``labels`` has a new name for each row of the site, or None where its cell stays."""
    batches = _relabelled(sheet, labels)
    first = next(batches)
    if any(pa.types.is_nested(kind) or kind == pa.binary() for kind in first.schema.types):
        sink = pa.BufferOutputStream()  # CSV cannot hold these
        pa.parquet.write_table(pa.Table.from_batches([first, *batches]), sink)
        write_atomically(folder / "corrected.parquet", sink.getvalue().to_pybytes())
        return
    names = ["" if name.startswith(UNNAMED) else name for name in first.schema.names]
    body = (lines(batch.columns) for batch in chain([first], batches))
    write_atomically(folder / "corrected.csv", chain([header_line(names) * sheet.has_header], body))


def _relabelled(sheet: Sheet, labels: NDArray[np.object_]) -> Iterator[pa.RecordBatch]:
    for places, batch in sheet.batches():
        old = batch[sheet.label]
        new = pc.coalesce(pa.array(labels[places], old.type), old)
        yield batch.set_column(batch.schema.get_field_index(sheet.label), sheet.label, new)
