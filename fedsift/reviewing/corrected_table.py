"""The corrected rows of several sites: as a data frame, or as the files that they came from.

The download's summary, its list of changes and its files all follow from one `Changes`, so they
cannot differ. `download` packs the files.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fedsift.core.arrays import Indices
from fedsift.data.paths import CHANGES_FILE
from fedsift.data.sources import Source
from fedsift.reviewing.file_names import ARCHIVE_NAME, corrected_names
from fedsift.reviewing.joined_rows import JoinedRows
from fedsift.reviewing.site_review import SiteReview
from fedsift.store.corrected_file import (
    Changes,
    change_columns,
    changes_csv,
    csv_pieces,
    needs_parquet,
    parquet_bytes,
)
from fedsift.store.csv_text import SEPARATORS

_BATCH_ROWS = 10_000  # that are turned into text at a time


@dataclass(frozen=True)
class _File:
    """A corrected file: its name, its source, and which of the table's rows came from there."""

    name: str
    source: Source
    rows: Indices


class CorrectedTable:
    """The rows of some sites in the order of the source, with what has been decided so far.

    Later decisions do not change it. The rows' cells are unpacked only when they are needed.

    Args:
        reviews: The sites, each of which has read its audit.
        only_decisions: Whether to leave out the audit's own ``relabel`` and ``fill``.
    """

    def __init__(self, reviews: Sequence[SiteReview], only_decisions: bool = False) -> None:
        self._rows = JoinedRows([review.stored.site for review in reviews])
        self._site_changes = [review.changes(only_decisions) for review in reviews]
        self._changes = Changes.joined(self._site_changes)[self._rows.order]

    # What the files will change

    def summary(self) -> dict[str, Any]:
        """Say what the download holds, in types that JSON has.

        Returns:
            ``person`` and ``audit``, the counts of their changes by action; ``changes``, the total;
            ``rows``, the number that are kept; ``name``, that of the download; ``files``, the
            names of the files in it; and ``notes``, sentences for the user.
        """
        names = [file.name for file in self._files]
        if self.name == ARCHIVE_NAME:
            names.append(CHANGES_FILE)
        return {
            **self._changes.counts(),
            "changes": len(self._changes.changed_rows),
            "rows": int((~self._changes.dropped).sum()),
            "name": self.name,
            "files": names,
            "notes": self._download_notes(),
        }

    def change_list(self, start: int = 0, count: int = 50) -> list[dict[str, str]]:
        """Return ``count`` changes from ``start`` on, with changes.csv's columns and ``site``."""
        columns = self._change_columns(self._changes.changed_rows[start : start + count])
        lines = zip(*columns.values(), strict=True)
        return [dict(zip(columns, cells, strict=True)) for cells in lines]

    def _change_columns(self, rows: Indices) -> dict[str, list[str]]:
        """Describe the changes to these rows of the table, in their order."""
        site_indices, sheet_rows = self._rows.locate(rows)

        columns: dict[str, list[str]] = {}
        # The first site is always included, so that a list without changes has its column names.
        for index in np.union1d(site_indices, [0]).tolist():
            site = self._rows.sites[index]
            changed = sheet_rows[site_indices == index]
            site_columns = change_columns(site, self._site_changes[index], changed)
            site_columns["site"] = [site.name] * len(changed)
            for name, cells in site_columns.items():
                columns.setdefault(name, []).extend(cells)

        # The lines stand site after site. Put them back in the order of ``rows``.
        lines = site_indices.argsort(kind="stable").argsort().tolist()
        return {name: [cells[line] for line in lines] for name, cells in columns.items()}

    def _download_notes(self) -> list[str]:
        notes = []
        source_rows = sum(file.source.size for file in self._files)
        absent = source_rows - len(self._rows.positions)
        if absent > 0:
            notes.append(
                f"{absent:,} of your {source_rows:,} rows are not in the download. They were not "
                "audited, or belong to a site that is not in this review."
            )
        if any(file.source.is_folder for file in self._files):
            notes.append(
                "For a folder of images, the download is a table of each image's path and corrected"
                " label. No image is moved or copied. To train on the table, save it in its folder."
            )
        return notes

    # The files

    @property
    def name(self) -> str:
        """The name of the only file, or that of the archive for several."""
        return self._files[0].name if len(self._files) == 1 else ARCHIVE_NAME

    def files(self) -> Iterator[tuple[str, bytes]]:
        """Yield the name and content of each source's corrected file. Several get a changes.csv."""
        for file in self._files:
            yield file.name, self._content(file)
        if self.name == ARCHIVE_NAME:
            columns = self._change_columns(self._changes.changed_rows)
            yield CHANGES_FILE, changes_csv(columns).encode()

    @cached_property
    def _files(self) -> list[_File]:
        """The files, in the order in which their sources were read."""
        fields = {field for sheet in self._rows.sheets for field in sheet.schema()}
        nested_columns = {field.name for field in fields if needs_parquet(field)}
        by_source = self._rows.by_source()
        suffixes = [_suffix(source, nested_columns) for source, _ in by_source]
        names = corrected_names([source.name for source, _ in by_source], suffixes)
        return [
            _File(name, source, rows) for name, (source, rows) in zip(names, by_source, strict=True)
        ]

    def _content(self, file: _File) -> bytes:
        columns = file.source.columns
        if file.name.endswith(".parquet"):
            kept = file.rows[~self._changes.dropped[file.rows]]
            cells = [_as_arrow(self._corrected_columns[column].take(kept)) for column in columns]
            return parquet_bytes(pa.table(cells, names=list(columns.values())))

        batches = self._rows.cells.take(file.rows).select(list(columns)).to_batches(_BATCH_ROWS)
        corrected = self._changes[file.rows].applied(batches, self._rows.label_column)
        header = list(columns.values()) if file.source.has_header else None
        separator = file.source.separator if file.source.separator in SEPARATORS else ","
        return "".join(csv_pieces(corrected, header, separator)).encode()

    # The rows

    def frame(self) -> pd.DataFrame:
        """Return the rows with the source's names and dtypes, indexed by their numbers in it."""
        names = [self._rows.original_name(column) for column in self._corrected_columns]
        frame = pd.concat(self._corrected_columns.values(), axis=1, ignore_index=True)
        frame = frame.set_axis(pd.Index(names), axis=1).set_axis(self._rows.positions)
        frame = frame[~self._changes.dropped]
        frame.attrs["notes"] = self._frame_notes()
        return frame

    @cached_property
    def _corrected_columns(self) -> dict[str, pd.Series]:
        """Each column in the type that it came with, with the new labels. No row is dropped yet."""
        columns = self._rows.typed_columns()
        label_column = self._rows.label_column
        columns[label_column] = self._with_new_labels(columns[label_column])
        return columns

    def _with_new_labels(self, labels: pd.Series) -> pd.Series:
        """Give each relabelled row the value of a row that came with its new label.

        So the column keeps its type, be that integers, categories or lists. A label that no row
        came with is given as text.
        """
        old_texts = pd.Series(self._rows.cells[self._rows.label_column].to_pylist(), dtype=object)
        examples = old_texts.dropna().drop_duplicates()  # the first row with each label
        relabelled = np.flatnonzero(self._changes.relabelled)
        new_texts = self._changes.new_labels[relabelled]
        example_places = pd.Index(examples).get_indexer(new_texts)
        has_example = example_places >= 0

        source_rows = np.arange(len(labels))
        source_rows[relabelled[has_example]] = examples.index[example_places[has_example]]
        labels = labels.take(source_rows).reset_index(drop=True)
        if not has_example.all():
            if not isinstance(labels.dtype, pd.StringDtype):
                labels = labels.astype(object)
            labels.iloc[relabelled[~has_example]] = new_texts[~has_example]
        return labels

    def _frame_notes(self) -> list[str]:
        """Tell the user if some of the source's rows are not in the table."""
        source_rows = self._rows.sheets[0].source_rows or 0
        absent = source_rows - len(self._rows.positions)
        if absent <= 0:
            return []
        return [
            f"{absent:,} of the source's {source_rows:,} rows are left out, as none of these "
            "audits lists them. Held-out rows are audited only under audit.all-rows."
        ]


def _suffix(source: Source, nested_columns: set[str]) -> str:
    if source.is_parquet or nested_columns & source.columns.keys():
        return ".parquet"
    return ".tsv" if source.separator == "\t" else ".csv"


def _as_arrow(cells: pd.Series) -> pa.Array:
    """Return a column for a Parquet file. Cells that have no type in common become text."""
    try:
        return pa.array(cells, from_pandas=True)
    except (pa.ArrowException, TypeError, OverflowError):
        return pa.array(cells.astype("string"))
