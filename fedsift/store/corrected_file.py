"""A site's own table, with its labels corrected."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
from numpy.typing import NDArray

from fedsift.core.decisions import Decisions
from fedsift.core.evidence import NO_LABEL, Labels
from fedsift.data.labels import class_numbers
from fedsift.data.layout import REPEATED, UNNAMED
from fedsift.data.site_data import SiteData
from fedsift.store.csv_text import header_line, lines

_TEXT = pa.large_string()


def corrected_rows(
    site: SiteData, classes: list[str], suggested: Labels, actions: NDArray[np.str_]
) -> Iterator[pa.RecordBatch]:
    """Yield them in the source's order, with the decisions and each other relabel and fill.

    A new label is spelled as the site itself spells it. Only a person's decision replaces a
    protected cell, such as a list of tags, or an ``NA`` that might be a class.
    """
    sheet = site.sheet
    assert sheet
    decisions = site.decisions or Decisions.none(site.evidence)
    changed = ((actions == "relabel") | (actions == "fill")) & (decisions.answers == NO_LABEL)
    if sheet.protected is not None:
        changed &= ~sheet.protected
    labels = np.where(changed, suggested, decisions.answers.clip(min=NO_LABEL))
    own = _own_spellings(sheet.spellings, classes)
    spelled = [own.get(number, name) for number, name in enumerate(classes)]
    names, kept = np.array([*spelled, None], object)[labels], ~decisions.dropped
    for places, batch in sheet.batches():
        old, column = batch[sheet.label], batch.schema.get_field_index(sheet.label)
        new = pc.coalesce(pa.array(names[places], old.type), old)
        batch = batch.set_column(column, sheet.label, new)
        yield batch if kept[places].all() else batch.filter(kept[places])


def _own_spellings(spellings: dict[str, str], classes: list[str]) -> dict[int, str]:
    """Return each class's commonest cell, from `Sheet.spellings`."""
    numbers = _numbers_met(tuple(classes))
    if new := [label for label in spellings if label not in numbers]:
        found = class_numbers(pd.Series(new, dtype=object), list(classes))
        numbers.update(zip(new, found.tolist(), strict=True))
    return {numbers[label]: cell for label, cell in reversed(spellings.items())}


@lru_cache(maxsize=1)
def _numbers_met(classes: tuple[str, ...]) -> dict[str, int]:
    """Return where labels' class numbers are kept. Finding them is slow, and sites share most."""
    return {}


def as_file(batches: Iterator[pa.RecordBatch], header: bool) -> tuple[str, bytes | Iterable[str]]:
    """Return the file's name and content."""
    first = next(batches)
    if any(pa.types.is_nested(kind) or kind == pa.binary() for kind in first.schema.types):
        sink = pa.BufferOutputStream()  # CSV cannot hold these
        pa.parquet.write_table(pa.Table.from_batches([first, *batches]), sink)
        return "corrected.parquet", sink.getvalue().to_pybytes()
    names = ["" if name.startswith(UNNAMED) else name for name in first.schema.names]
    names = [name.partition(REPEATED)[0] for name in names]
    body = (
        lines(map(_texts, batch.columns), are_source_cells=True)
        for batch in chain([first], batches)
    )
    return "corrected.csv", chain([header_line(names) * header], body)


def _texts(cells: pa.Array) -> list[str]:
    text = cells if cells.type in (pa.string(), _TEXT) else cells.cast(_TEXT)
    return list((text.fill_null("") if text.null_count else text).to_numpy(zero_copy_only=False))
