"""A site's tables: audit.csv, with its rows most suspect first, and its corrected copy."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
from numpy.typing import NDArray

from fedsift.data.labels import given_names
from fedsift.data.layout import UNNAMED
from fedsift.data.sheet import Sheet
from fedsift.data.site_data import SiteData
from fedsift.methods.audit import Verdicts
from fedsift.store.csv_text import header_line, lines, to_csv
from fedsift.store.files import write_atomically


def write_audit(path: Path, site: SiteData, classes: list[str], verdicts: Verdicts) -> None:
    given = given_names(site.evidence, classes)
    columns: dict[str, object] = {"row": site.rows, "given": given}
    columns["suggested"] = np.array(classes, dtype=object)[verdicts.suggested]
    columns["confidence"] = np.char.mod("%.6g", verdicts.confidence)
    columns["suspicion"] = np.char.mod("%.6g", verdicts.suspicion)
    columns["action"] = verdicts.action
    if site.sheet:
        columns["decision"] = "" if site.fixed is None else np.where(site.fixed, given, "")
    if site.files is not None:
        columns["file"] = site.files
    if site.sheet and site.sheet.paths:
        columns["image"] = site.sheet.take(np.arange(len(given)))[site.sheet.image].to_pylist()
    order = np.argsort(-verdicts.suspicion, kind="stable")
    write_atomically(path, to_csv(pd.DataFrame(columns).iloc[order]))


def read_audit(path: Path) -> pd.DataFrame:
    """Read the file back, with names as the user wrote them."""
    text = dict.fromkeys(["given", "suggested", "action", "decision", "file", "image"], str)
    table = pd.read_csv(path, dtype=text, keep_default_na=False)
    return table.assign(**{n: table[n].str.removeprefix("'") for n in text if n in table})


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
