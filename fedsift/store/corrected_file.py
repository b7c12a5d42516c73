"""A site's own table, with its labels corrected. Start at `find_changes`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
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
from fedsift.data.cells import Mask
from fedsift.data.labels.coding import class_numbers
from fedsift.data.sheet import Sheet, written_name
from fedsift.data.site_data import SiteData
from fedsift.store.csv_text import header_line, lines

_TEXT = pa.large_string()


@dataclass(frozen=True)
class Changes:
    """How the corrected table differs from the source, for n rows in the order of the source.

    Every corrected table, and changes.csv, is made from this alone. So they cannot disagree.
    """

    new_labels: NDArray[np.object_]  # each row's new label cell, or None if its cell stays
    dropped: Mask

    def __getitem__(self, rows: slice | NDArray[np.int64]) -> "Changes":
        return Changes(self.new_labels[rows], self.dropped[rows])

    @property
    def relabelled(self) -> Mask:
        """Mark the rows that get a new label cell."""
        return np.asarray(pd.notna(self.new_labels))

    def applied(self, batches: Iterable[pa.RecordBatch], label: str) -> Iterator[pa.RecordBatch]:
        """Yield the n rows with the new cells in the column ``label``, and without the dropped."""
        start = 0
        for batch in batches:
            changes = self[start : start + len(batch)]
            start += len(batch)
            old_cells = batch[label]
            cells = pc.coalesce(pa.array(changes.new_labels, old_cells.type), old_cells)
            batch = batch.set_column(batch.schema.get_field_index(label), label, cells)
            yield batch.filter(~changes.dropped) if changes.dropped.any() else batch


def find_changes(site: SiteData, classes: list[str], suggested: Labels, accepted: Mask) -> Changes:
    """Work out which cells the site's decisions and the audit's suggestions change.

    A new label is spelled as the site itself spells it. Only a person's decision replaces a
    protected cell, such as a list of tags, or an ``NA`` that might be a class.

    Args:
        site: Its n rows, which must have a sheet.
        classes: The names of the classes.
        suggested: n, the audit's class for each row.
        accepted: n, the rows that get that class unless a person has answered, from `is_applied`.
    """
    sheet = site.sheet
    assert sheet
    decisions = site.decisions or Decisions.none(site.evidence)
    by_audit = accepted & (decisions.answers == NO_LABEL)
    if sheet.protected is not None:
        by_audit &= ~sheet.protected
    new_classes = np.where(by_audit, suggested, decisions.answers)[sheet.order]

    changes = Changes(np.full(len(new_classes), None, object), decisions.dropped[sheet.order])
    rows = np.flatnonzero(new_classes >= 0)
    if not len(rows):
        return changes

    new_classes = new_classes[rows]
    new_cells = _spellings(sheet, classes)[new_classes]
    old_cells = np.array(sheet.texts(sheet.label, rows), object)
    differs = new_cells != old_cells
    # A label that a person has confirmed stays as it is, even if it has a rare spelling.
    checked = differs & decisions[sheet.order[rows]].checked
    differs[checked] = _class_numbers(list(old_cells[checked]), classes) != new_classes[checked]
    changes.new_labels[rows[differs]] = new_cells[differs]
    return changes


def is_applied(actions: NDArray[np.str_]) -> Mask:
    """Mark the rows whose action is one that the corrected table carries out."""
    return np.asarray((actions == "relabel") | (actions == "fill"))


def _spellings(sheet: Sheet, classes: list[str]) -> NDArray[np.object_]:
    """Return each class's commonest cell at the site, or its name if the site has none."""
    numbers = _class_numbers(list(sheet.spellings), classes)
    commonest: dict[int, str] = {}
    for number, cell in zip(numbers.tolist(), sheet.spellings.values(), strict=True):
        commonest.setdefault(number, cell)
    return np.array([commonest.get(number, name) for number, name in enumerate(classes)], object)


def _class_numbers(labels: list[str], classes: list[str]) -> Labels:
    """Return the class that each label names. Any other label gets a number that is no class's."""
    numbers = _numbers_met(tuple(classes))
    new_labels = list(set(labels) - numbers.keys())
    if new_labels:
        found = class_numbers(pd.Series(new_labels, dtype=object), list(classes))
        numbers.update(zip(new_labels, found.tolist(), strict=True))
    return np.array([numbers[label] for label in labels], np.int64)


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
    names = map(written_name, first.schema.names)
    body = (
        lines(map(_texts, batch.columns), are_source_cells=True)
        for batch in chain([first], batches)
    )
    return "corrected.csv", chain([header_line(names) * header], body)


def _texts(cells: pa.Array) -> list[str]:
    text = cells if cells.type in (pa.string(), _TEXT) else cells.cast(_TEXT)
    return list((text.fill_null("") if text.null_count else text).to_numpy(zero_copy_only=False))
