"""`Table`: rows of cells, each of which knows the file that it came from."""

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from fedsift.core.arrays import Indices, Mask
from fedsift.core.errors import InputError, nearest
from fedsift.data.array_types import Names, Values
from fedsift.data.cells import (
    as_numbers,
    as_written,
    first_value,
    folded,
    is_arrow_text,
    is_nested,
    joined,
    may_have_units,
    unit_of,
)
from fedsift.data.images.decoding import SUFFIXES, Picture
from fedsift.data.images.given_tensors import GivenTensors
from fedsift.data.images.items import Items
from fedsift.data.layout import Header, matrix_columns, spelled_like

T = TypeVar("T")

_SAMPLE_ROWS = 200
MAX_DISTINCT_CELLS = 2**15  # so that their codes fit in 16 bits


@dataclass(frozen=True)
class Part:
    """One of the files, folders or data frames that a table was read from.

    Attributes:
        name: Its path, or what else messages call it.
        size: Its number of rows.
        folder: Where its relative paths of images start.
        has_header: Whether it names its columns.
        decimal_comma: Whether its numbers have decimal commas.
        is_file: Whether it is a file.
        is_folder: Whether it is a folder of images.
        items: Images from Python. The cells then hold only their previews.
        tensors: Tensors from Python, as they came.
        is_parquet: Whether it is a Parquet file.
        separator: The character between its cells, if it is a text file.
        columns: Its own columns in their order, each with the name that it came with. The keys are
            the distinct names that reading gave them, before they were matched with other parts'.
    """

    name: str
    size: int
    folder: Path
    has_header: bool = True
    decimal_comma: bool = False
    is_file: bool = False
    is_folder: bool = False
    items: Items | None = None
    tensors: GivenTensors | None = None
    is_parquet: bool = False
    separator: str = ","
    columns: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Table:
    """A view of n of the rows that were read. Taking rows copies no cells.

    The sites of a simulation are views of one frame. As pandas is slow to start on each site's few
    rows, a column is parsed once for the whole frame, and all views share the result.

    Attributes:
        source: The paths or glob, for messages.
        frame: All rows that were read, part after part.
        parts: Where they came from.
        positions: The n rows of ``frame`` that are in this view.
        cache: What has been computed from ``frame``, by its purpose and its column. It only saves
            time, so it can be cleared at any moment.
        parts_of_vectors: The columns that were added to ``frame`` for the entries of vectors.
        original_names: By column, the name that it came with.
        original_dtypes: By column, the dtype that it came with, if reading has changed that.
    """

    source: str
    frame: pd.DataFrame
    parts: list[Part]
    positions: Indices
    cache: dict[tuple[str, str], Any] = field(default_factory=dict)
    parts_of_vectors: frozenset[str] = frozenset()
    original_names: dict[str, Any] = field(default_factory=dict)
    original_dtypes: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of_matrix(cls, matrix: NDArray[Any], source: str = "") -> Self:
        """Return an n × d matrix as a table whose columns are called x1, x2 and so on."""
        frame = pd.DataFrame(matrix, columns=matrix_columns(matrix.shape[1]), copy=False)
        return cls(source, frame, [Part(source, len(frame), Path())], np.arange(len(frame)))

    # Rows

    def __len__(self) -> int:
        return len(self.positions)

    def take(self, indices: Indices | Mask | slice) -> Self:
        """Return a view of some of these rows."""
        return replace(self, positions=self.positions[indices])

    def sample(self) -> Self:
        """Return a view of at most `_SAMPLE_ROWS` rows, spread evenly."""
        step = 1 + len(self) // _SAMPLE_ROWS
        return self.take(slice(None, None, step))

    @property
    def part_numbers(self) -> Indices:
        """Each row's part, as an index into ``parts``."""
        return np.searchsorted(self._part_starts, self.positions, side="right") - 1

    @property
    def files(self) -> Names:
        """The name of each row's part."""
        return np.array([part.name for part in self.parts], object)[self.part_numbers]

    @property
    def rows(self) -> Indices:
        """Each row's number in its part, from 0."""
        return self.positions - self._part_starts[self.part_numbers]

    def place(self, index: int) -> str:
        """Name a row for a message, as in ``north.csv, row 7``."""
        row = self.take(np.array([index]))
        return f"{row.files[0]}, row {row.rows[0]}"

    @property
    def _part_starts(self) -> Indices:
        """Where each part starts in the frame, and where the last one ends."""
        return np.cumsum([0, *(part.size for part in self.parts)])

    # The names of columns

    @property
    def columns(self) -> list[str]:
        """The names of the user's columns."""
        return [name for name in self.frame.columns if name not in self.parts_of_vectors]

    @property
    def has_header(self) -> bool:
        """Whether any part names its columns."""
        return any(part.has_header for part in self.parts)

    @property
    def header(self) -> Header:
        """The columns, as a site reports them to the server."""
        return Header(columns=self.columns, named=self.has_header)

    def column(self, wanted: str, key: str) -> str:
        """Return the column that the setting ``key`` asks for, by name or by its number from 1."""
        is_number = wanted.isdecimal() and wanted not in self.frame
        if is_number and 1 <= int(wanted) <= len(self.columns):
            return self.columns[int(wanted) - 1]
        return self.named(wanted, key)

    def named(self, wanted: str, key: str) -> str:
        """Return the name of the column that is called so, whatever its case and spacing.

        Raises:
            InputError: If there is no such column, or several. The message starts with ``key``.
        """
        if wanted in self.frame:
            return wanted
        alike = [name for name in self.columns if folded(name) == folded(wanted)]
        if len(alike) == 1:
            return alike[0]

        if self.parts[0].has_header:
            advice = nearest(wanted, self.columns)
        else:
            advice = "It seems to have no header, so its columns go by their numbers, from 1."
        if "annotations" in self.frame:
            advice += " If this is Label Studio's JSON, export it as JSON-MIN or CSV instead."
        raise InputError(
            f"{key}: {self.source} has no column {wanted!r} among its {len(self.columns)}. {advice}"
        )

    def laid_out(self, layout: list[str]) -> Self:
        """Return the table with exactly these columns. One that it lacks is empty."""
        if layout == self.columns:
            return self
        frame = self.frame.set_axis(spelled_like(self.header, layout), axis=1)
        return replace(self, frame=frame.reindex(columns=layout), cache={})

    def without(self, columns: Collection[str]) -> Self:
        """Return the table with only the user's other columns."""
        kept = [name for name in self.columns if name not in columns]
        return replace(self, frame=self.frame[kept], parts_of_vectors=frozenset())

    def has_placeholder_names(self, layout: list[str]) -> bool:
        """Say whether the columns are merely numbered, as an array's are, unlike ``layout``."""
        count = len(self.columns)
        placeholders = [matrix_columns(count), [str(number) for number in range(count)]]
        return count > 0 and self.columns in placeholders and self.columns[0] not in layout

    def named_like(self, layout: list[str], unused: list[str], *alternatives: list[str]) -> Self:
        """Give columns that have no names those of the training table, by their order.

        A table whose columns have names is returned as it is.

        Args:
            layout: The training table's columns.
            unused: Those of them that are no features. This table may lack the first few.
            alternatives: Other lists of names, to be tried last.

        Raises:
            InputError: If no list of names has the right length.
        """
        if self.has_header and not self.has_placeholder_names(layout):
            return self

        count = len(self.columns)
        shortened = []
        for lacking in range(len(unused) + 1):
            shortened.append([name for name in layout if name not in unused[:lacking]])
        for names in [*shortened, *alternatives]:
            if len(names) == count:
                frame = self.frame.rename(columns=dict(zip(self.columns, names, strict=True)))
                return replace(self, frame=frame, cache={})
        raise InputError(
            f"{self.source} has no header and {count} columns, but training had {len(layout)}."
        )

    # The cells of a column

    def cells(self, column: str) -> pd.Series:
        """Return a column's n cells as they were read, indexed from 0."""
        return self.frame[column].take(self.positions).reset_index(drop=True)

    def numbers(self, column: str) -> tuple[Values, Mask]:
        """Return `as_numbers` of a column, with each part read by its own decimal mark."""
        values, is_text = self._read_once(self._numbers_by_part, column)
        return values[self.positions], is_text[self.positions]

    def map_cells(self, read: Callable[[pd.Series], Any], column: str) -> NDArray[Any]:
        """Return ``read(self.cells(column))``, but read each distinct cell once if they are few.

        Args:
            read: Gives one value for each cell, whatever the other cells are. Its results are
                cached under its ``__name__``.
            column: The column to read.
        """
        factorised = self._read_once(_factorise_if_few, column)
        if factorised is None:
            return np.asarray(read(self.cells(column)))
        codes, distinct = factorised
        results = self.cached(read.__name__, column, lambda: np.asarray(read(distinct)))
        return np.asarray(results[codes[self.positions]])

    def arrow(self, column: str) -> pa.Array:
        """Return a column for Arrow: numbers, lists and bytes as they are, and all else as text."""
        whole_column = self._read_once(_arrow_without_copy, column)
        if whole_column is not None:
            return whole_column.take(self.positions)
        cells = self.cells(column)
        if is_nested(cells) or cells.dtype.kind in "iuf":
            with suppress(pa.ArrowException):
                return pa.array(cells, from_pandas=True)
        return pa.array(cells.astype("string"))

    def is_nested(self, column: str) -> bool:
        """Say whether a column holds lists, records or bytes."""
        return self._read_once(is_nested, column)

    def unit(self, column: str) -> str:
        """Return the unit or currency that most of a column's cells have, or ``""``."""
        if not self._read_once(may_have_units, column):
            return ""
        return unit_of(self.sample().cells(column))

    def cached(self, purpose: str, column: str, compute: Callable[[], T]) -> T:
        """Return ``compute()``, which runs once for all views and so must hold for all of them."""
        if (purpose, column) not in self.cache:
            self.cache[purpose, column] = compute()
        result: T = self.cache[purpose, column]
        return result

    def _read_once(self, read: Callable[[pd.Series], T], column: str) -> T:
        """Return what a function makes of the frame's whole column."""
        return self.cached(read.__name__, column, lambda: read(self.frame[column]))

    def _numbers_by_part(self, whole_column: pd.Series) -> tuple[Values, Mask]:
        values = []
        is_text = []
        for part, (start, end) in zip(self.parts, pairwise(self._part_starts), strict=True):
            part_values, part_is_text = as_numbers(whole_column.iloc[start:end], part.decimal_comma)
            values.append(part_values)
            is_text.append(part_is_text)
        return np.concatenate(values), np.concatenate(is_text)

    # Images

    @property
    def items(self) -> list[Items]:
        """Each part's `Part.items`, or an empty list unless all parts have them."""
        items = [part.items for part in self.parts if part.items]
        return items if len(items) == len(self.parts) else []

    def pictures(self, column: str) -> list[Picture | None]:
        """Return each cell's encoded image, or the path of the file that it names, or None."""
        folders = [str(part.folder) for part in self.parts]
        pairs = zip(self.cells(column), self.part_numbers, strict=True)
        return [_picture(cell, folders[part]) for cell, part in pairs]

    def names_images(self, column: str) -> bool:
        """Say whether most of a column's cells name image files, which need not exist."""
        sample = self.sample().cells(column)
        may_be_text = sample.dtype == object or pd.api.types.is_string_dtype(sample)
        if not may_be_text or is_nested(sample):
            return False
        name_count = sum(str(cell).strip().lower().endswith(SUFFIXES) for cell in sample.tolist())
        return 2 * name_count > len(sample)

    def holds_images(self, column: str) -> bool:
        """Say whether a column holds bytes, or names image files of which some exist."""
        if self.names_images(column):
            paths = [path for path in self.sample().pictures(column) if isinstance(path, str)]
            return any(map(os.path.isfile, paths))
        whole_column = self.frame[column]
        return whole_column.dtype == object and isinstance(first_value(whole_column), bytes)


def name_cells(table: Table, column: str) -> pd.Series:
    """Return a column of names, such as those of sites, as text. Refuse any other content."""
    cells = joined(table.cells(column))
    if cells.dtype == object and any(isinstance(cell, bytes | dict) for cell in cells):
        raise InputError(f"{table.source}: column {column!r} holds neither names nor numbers.")
    refuse_line_breaks(table, column)
    return as_written(cells)


def refuse_line_breaks(table: Table, column: str) -> None:
    """Refuse a name of several lines, which is the sign of an open quote that swallowed rows."""
    text = table.cells(column)
    if text.dtype == object:
        text = text.where([isinstance(cell, str) for cell in text])
    has_break = text.astype("string").str.strip().str.contains("\n", na=False).to_numpy(bool)
    if has_break.any():
        place = table.place(int(has_break.argmax()))
        raise InputError(f"{place}: {column!r} runs over several lines. Is a quote open?")


def _arrow_without_copy(cells: pd.Series) -> pa.Array | None:
    """Return the cells as Arrow's array, if it can share their memory."""
    if is_arrow_text(cells.dtype) or cells.dtype in (np.int64, np.float64):
        return pa.array(cells, from_pandas=True)
    return None


def _factorise_if_few(cells: pd.Series) -> tuple[NDArray[np.int16], pd.Series] | None:
    """Return each cell's index among the distinct cells, and those cells, unless they are many."""
    codes, distinct = pd.factorize(cells, use_na_sentinel=False)
    if len(distinct) > MAX_DISTINCT_CELLS:
        return None
    return codes.astype(np.int16), pd.Series(distinct)


def _picture(cell: object, folder: str) -> Picture | None:
    """Return a cell's bytes, or the file that it names: beside the table, else from here.

    If there is no such file, the result is the path beside the table. This runs for every row, so
    it uses `os.path`, which is faster than `pathlib`.
    """
    if isinstance(cell, bytes):
        return cell
    if not isinstance(cell, str):
        return None
    for spelling in _path_spellings(cell):
        for start in (folder, ""):
            path = os.path.abspath(os.path.join(start, spelling))  # noqa: PTH100, PTH118
            if os.path.isfile(path):  # noqa: PTH113
                return path
    return os.path.join(folder, cell)  # noqa: PTH118


def _path_spellings(cell: str) -> list[str]:
    """Return a path as it is written, without stray spaces, and with Windows' slashes turned.

    A path from another machine's root is also given without its first folders.
    """
    with_slashes = cell.strip().replace("\\", "/")
    spellings = [cell, cell.strip(), with_slashes]
    steps = with_slashes.split("/")
    is_absolute = not steps[0] or steps[0].endswith(":")
    if is_absolute:
        for first in range(1, len(steps) - 1):
            if steps[first]:
                spellings.append("/".join(steps[first:]))
    return spellings
