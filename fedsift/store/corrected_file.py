"""corrected.csv, a site's table with corrected labels, and changes.csv, which lists the changes.

Start at `find_changes`. Both files are made from its result alone, so they cannot disagree.
"""

from collections import Counter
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

from fedsift.core.arrays import Indices, Mask
from fedsift.core.decisions import Decisions
from fedsift.core.evidence import NO_LABEL, Labels, single_labels
from fedsift.data.labels.coding import class_numbers
from fedsift.data.layout import written_name
from fedsift.data.paths import CHANGES_COLUMNS
from fedsift.data.sheet import Sheet
from fedsift.data.site_data import SiteData
from fedsift.store.csv_text import body_lines, header_line


@dataclass(frozen=True)
class Changes:
    """How the corrected table differs from the source, for n rows in the order of the source.

    Attributes:
        new_labels: (n,) Each row's new label cell, or None if its cell stays.
        dropped: (n,) Whether each row is left out.
        by_person: (n,) Whether a person has decided on the row. If not, a change is the audit's.
        had_label: (n,) Whether the row came with a single label.
    """

    new_labels: NDArray[np.object_]
    dropped: Mask
    by_person: Mask
    had_label: Mask

    def __getitem__(self, rows: slice | Indices) -> "Changes":
        return Changes(*(values[rows] for values in vars(self).values()))

    @classmethod
    def joined(cls, parts: Iterable["Changes"]) -> "Changes":
        """Put the changes of several sites one after the other."""
        by_field = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*map(np.concatenate, by_field))

    @property
    def relabelled(self) -> Mask:
        """(n,) Whether each row gets a new label cell."""
        return np.asarray(pd.notna(self.new_labels))

    @property
    def changed_rows(self) -> Indices:
        """The rows that get a new label cell or are left out."""
        return np.flatnonzero(self.relabelled | self.dropped)

    @property
    def actions(self) -> NDArray[np.str_]:
        """(n,) For each of the `changed_rows`, "relabel", "fill" or "drop"."""
        return np.select([self.dropped, self.had_label], ["drop", "relabel"], "fill")

    @property
    def deciders(self) -> NDArray[np.str_]:
        """(n,) For each of the `changed_rows`, "person" or "audit"."""
        return np.where(self.by_person, "person", "audit")

    def counts(self) -> dict[str, dict[str, int]]:
        """Count the changes by who decided them, and then by their action."""
        changed = self[self.changed_rows]
        counts = Counter(zip(changed.deciders.tolist(), changed.actions.tolist(), strict=True))
        return {
            decider: {action: counts[decider, action] for action in ("relabel", "fill", "drop")}
            for decider in ("person", "audit")
        }

    def applied(self, batches: Iterable[pa.RecordBatch], label: str) -> Iterator[pa.RecordBatch]:
        """Yield the source's rows with the column ``label`` corrected, and without dropped rows."""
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
        site: A site with n rows. It must have a sheet, which holds the source's cells.
        classes: The names of the classes.
        suggested: (n,) The audit's class for each row.
        accepted: (n,) Whether a row gets that class, unless a person has decided. See `is_applied`.
    """
    sheet = site.sheet
    assert sheet
    decisions = site.decisions or Decisions.none(site.evidence)
    by_audit = accepted & (decisions.answers == NO_LABEL)
    if sheet.protected is not None:
        by_audit &= ~sheet.protected
    new_classes = np.where(by_audit, suggested, decisions.answers)[sheet.order]

    return Changes(
        new_labels=_new_cells(sheet, classes, new_classes, decisions.checked[sheet.order]),
        dropped=decisions.dropped[sheet.order],
        by_person=(decisions.answers != NO_LABEL)[sheet.order],
        had_label=(single_labels(decisions.undone(site.evidence)) != NO_LABEL)[sheet.order],
    )


def _new_cells(
    sheet: Sheet, classes: list[str], new_classes: Labels, is_checked: Mask
) -> NDArray[np.object_]:
    """Return `Changes.new_labels`, from each row's new class, which is negative if it gets none."""
    new_labels = np.full(len(new_classes), None, object)
    rows = np.flatnonzero(new_classes >= 0)
    if not len(rows):
        return new_labels

    new_classes = new_classes[rows]
    new_cells = _site_spellings(sheet, classes)[new_classes]
    old_cells = np.array(sheet.texts(sheet.label, rows), object)
    differs = new_cells != old_cells
    # A label that a person has confirmed stays as it is, even if it has a rare spelling.
    checked = differs & is_checked[rows]
    old_classes = _class_numbers(list(old_cells[checked]), classes)
    differs[checked] = old_classes != new_classes[checked]
    new_labels[rows[differs]] = new_cells[differs]
    return new_labels


def is_applied(actions: NDArray[np.str_]) -> Mask:
    """Mark the rows whose action is one that the corrected table carries out."""
    return np.asarray((actions == "relabel") | (actions == "fill"))


def _site_spellings(sheet: Sheet, classes: list[str]) -> NDArray[np.object_]:
    """Return each class's most common spelling at the site, or its name if the site has none."""
    numbers = _class_numbers(list(sheet.spellings), classes)
    spellings: dict[int, str] = {}
    for number, cell in zip(numbers.tolist(), sheet.spellings.values(), strict=True):
        spellings.setdefault(number, cell)  # the sheet lists the most common first
    return np.array([spellings.get(number, name) for number, name in enumerate(classes)], object)


def _class_numbers(labels: list[str], classes: list[str]) -> Labels:
    """Return the class that each label names. Any other label gets a number that is no class's."""
    cache = _class_number_cache(tuple(classes))
    uncached = list(set(labels) - cache.keys())
    if uncached:
        numbers = class_numbers(pd.Series(uncached, dtype=object), classes)
        cache.update(zip(uncached, numbers.tolist(), strict=True))
    return np.array([cache[label] for label in labels], np.int64)


@lru_cache(maxsize=1)
def _class_number_cache(classes: tuple[str, ...]) -> dict[str, int]:
    """Return a shared cache from label to class. Looking one up is slow, and sites share most."""
    return {}


def as_file(batches: Iterator[pa.RecordBatch], header: bool) -> tuple[str, bytes | Iterable[str]]:
    """Return the name and the content of the corrected table's file.

    It is corrected.csv, in pieces of text, unless a column holds lists or bytes. CSV cannot hold
    those, so it is then corrected.parquet.

    Args:
        batches: The corrected rows, in at least one batch.
        header: Whether a CSV file starts with the columns' names.
    """
    first = next(batches)
    if any(map(needs_parquet, first.schema)):
        return "corrected.parquet", parquet_bytes(pa.Table.from_batches([first, *batches]))
    names = list(map(written_name, first.schema.names)) if header else None
    return "corrected.csv", csv_pieces(chain([first], batches), names)


def needs_parquet(column: pa.Field) -> bool:
    """Say whether a column holds lists or bytes, which CSV cannot."""
    return bool(pa.types.is_nested(column.type) or column.type == pa.binary())


def parquet_bytes(rows: pa.Table) -> bytes:
    """Return the content of a Parquet file with these rows."""
    sink = pa.BufferOutputStream()
    pa.parquet.write_table(rows, sink)
    return bytes(sink.getvalue().to_pybytes())


def csv_pieces(
    batches: Iterable[pa.RecordBatch], names: list[str] | None, separator: str = ","
) -> Iterator[str]:
    """Yield the text of a CSV file with the user's rows, under a header if there are names."""
    if names is not None:
        yield header_line(names, separator)
    for batch in batches:
        yield body_lines(map(_as_texts, batch.columns), separator, are_source_cells=True)


def _as_texts(cells: pa.Array) -> list[str]:
    if cells.type not in (pa.string(), pa.large_string()):
        cells = cells.cast(pa.large_string())
    if cells.null_count:
        cells = cells.fill_null("")
    return list(cells.to_numpy(zero_copy_only=False))


def changes_text(site: SiteData, changes: Changes) -> str:
    """Return the text of changes.csv: each changed or dropped row, in the order of the source."""
    return changes_csv(change_columns(site, changes, changes.changed_rows))


def changes_csv(columns: dict[str, list[str]]) -> str:
    """Return `change_columns` as the text of a CSV file."""
    return header_line(columns) + body_lines(columns.values(), are_source_cells=True)


def change_columns(site: SiteData, changes: Changes, changed: Indices) -> dict[str, list[str]]:
    """Return the columns of changes.csv, for some of `Changes.changed_rows`.

    ``from`` and ``to`` are the label cells of the source and of the corrected table. A row is
    identified by the same columns as in audit.csv.
    """
    sheet = site.sheet
    assert sheet
    places = sheet.order[changed]  # the same rows, as the site numbers them
    changes = changes[changed]

    rows = [str(row) for row in site.rows[places].tolist()]
    old_cells = sheet.texts(sheet.label, changed)
    new_cells = [cell or "" for cell in changes.new_labels]
    cells = [rows, old_cells, new_cells, changes.deciders.tolist(), changes.actions.tolist()]
    columns = dict(zip(CHANGES_COLUMNS, cells, strict=True))
    if site.files is not None:
        columns["file"] = site.files[places].tolist()
    if sheet.image and sheet.paths:
        columns["image"] = sheet.texts(sheet.image, changed)
    if site.ids is not None:
        columns["id"] = site.ids[places].tolist()
    return columns
