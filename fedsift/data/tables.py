"""Rows of cells, each of which knows the file that it came from."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from fedsift.core.errors import InputError, nearest
from fedsift.data import cells
from fedsift.data.cells import Mask, Values, folded
from fedsift.data.images import decoding as images
from fedsift.data.images.given_tensors import GivenTensors
from fedsift.data.images.items import Items
from fedsift.data.layout import Header, matrix_columns, spelled_like

Indices = NDArray[np.int64]
Names = NDArray[np.object_]
T = TypeVar("T")

_SAMPLE_ROWS = 200
_FEW_DISTINCT = 2**15


@dataclass(frozen=True)
class Part:
    """One of the files, folders or data frames that a table was read from."""

    name: str
    size: int
    folder: Path  # where its relative paths start
    has_header: bool = True
    comma: bool = False  # whether its numbers have decimal commas
    is_file: bool = False
    is_folder: bool = False  # of images
    items: Items | None = None  # from Python: the images themselves, of which cells hold previews
    given: GivenTensors | None = None  # from Python: the rows as they came


@dataclass(frozen=True)
class Table:
    """Some of the rows that were read. Taking rows copies no cells."""

    source: str  # the paths or glob, for messages
    frame: pd.DataFrame  # all rows that were read, part after part
    parts: list[Part]
    picked: Indices
    parsed: dict[tuple[str, str], Any] = field(default_factory=dict)  # see `_once`
    parts_of_vectors: frozenset[str] = frozenset()  # columns of `frame` that the files lack
    # By column, the name that it came with, and its dtype if reading has changed that.
    given_names: dict[str, Any] = field(default_factory=dict)
    given_dtypes: dict[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.picked)

    @property
    def columns(self) -> list[str]:
        return [name for name in self.frame.columns if name not in self.parts_of_vectors]

    @property
    def part_numbers(self) -> Indices:
        return np.searchsorted(self._starts, self.picked, side="right") - 1

    @property
    def files(self) -> NDArray[np.object_]:
        return np.array([part.name for part in self.parts], object)[self.part_numbers]

    @property
    def rows(self) -> Indices:
        """Each row's number in its own file, from 0."""
        return self.picked - self._starts[self.part_numbers]

    @property
    def _starts(self) -> Indices:
        return np.cumsum([0, *(part.size for part in self.parts)])

    @classmethod
    def of_matrix(cls, matrix: NDArray[Any], source: str = "") -> Self:
        """Its columns are called x1, x2 and so on."""
        frame = pd.DataFrame(matrix, columns=matrix_columns(matrix.shape[1]), copy=False)
        return cls(source, frame, [Part(source, len(frame), Path())], np.arange(len(frame)))

    def take(self, indices: Indices | Mask | slice) -> Self:
        return replace(self, picked=self.picked[indices])

    def cells(self, column: str) -> pd.Series:
        return self.frame[column].take(self.picked).reset_index(drop=True)

    def numbers(self, column: str) -> tuple[Values, Mask]:
        """Return `cells.numbers`, with each file read by its own conventions."""
        values, is_text = self._once(self._all_numbers, column)
        return values[self.picked], is_text[self.picked]

    def _all_numbers(self, whole: pd.Series) -> tuple[Values, Mask]:
        read = [
            cells.as_numbers(whole.iloc[start:end], part.comma)
            for part, (start, end) in zip(self.parts, pairwise(self._starts), strict=True)
        ]
        values, is_text = map(np.concatenate, zip(*read, strict=True))
        return values, is_text

    def each(self, read: Callable[[pd.Series], Any], column: str) -> NDArray[Any]:
        """Return what ``read`` makes of these cells, each of which it must take by itself."""
        if not (found := self._once(_few_distinct, column)):
            return np.asarray(read(self.cells(column)))
        codes, distinct = found
        if (key := (read.__name__, column)) not in self.parsed:
            self.parsed[key] = np.asarray(read(distinct))
        return np.asarray(self.parsed[key][codes[self.picked]])

    def arrow(self, column: str) -> pa.Array:
        """Numbers, lists and bytes keep their types, and all else becomes text."""
        if (whole := self._once(_without_copy, column)) is not None:
            return whole.take(self.picked)
        if cells.is_nested(own := self.cells(column)) or own.dtype.kind in "iuf":
            with suppress(pa.ArrowException):
                return pa.array(own, from_pandas=True)
        return pa.array(own.astype("string"))

    def is_nested(self, column: str) -> bool:
        return self._once(cells.is_nested, column)

    def unit(self, column: str) -> str:
        """Return the unit or currency that most of the cells have, if any."""
        marked = self._once(cells.may_have_units, column)
        return cells.unit_of(self.sample().cells(column)) if marked else ""

    def _once(self, read: Callable[[pd.Series], T], column: str) -> T:
        """Read a column once for all sites, as pandas is slow to start on each small one."""
        if (key := (read.__name__, column)) not in self.parsed:
            self.parsed[key] = read(self.frame[column])
        found: T = self.parsed[key]
        return found

    def pictures(self, column: str) -> list[images.Picture | None]:
        """Return a column of encoded images, or the files that it names."""
        pairs = zip(self.cells(column), self.part_numbers, strict=True)
        folders = [str(part.folder) for part in self.parts]
        return [_picture(cell, folders[part]) for cell, part in pairs]

    @property
    def items(self) -> list[Items]:
        """Those of every part, or none."""
        items = [part.items for part in self.parts if part.items]
        return items if len(items) == len(self.parts) else []

    def names_images(self, column: str) -> bool:
        """Say whether a column holds the names of image files, wherever they may be."""
        sample = self.sample().cells(column)
        textual = sample.dtype == object or pd.api.types.is_string_dtype(sample)
        if not textual or cells.is_nested(sample):
            return False
        named = sum(str(cell).strip().lower().endswith(images.SUFFIXES) for cell in sample.tolist())
        return 2 * named > len(sample)

    def holds_images(self, column: str) -> bool:
        if self.names_images(column):
            found = self.sample().pictures(column)
            return any(isinstance(path, str) and os.path.isfile(path) for path in found)  # noqa: PTH113
        whole = self.frame[column]
        return whole.dtype == object and isinstance(cells.first_value(whole), bytes)

    def sample(self) -> Self:
        return replace(self, picked=self.picked[:: 1 + len(self) // _SAMPLE_ROWS])

    def place(self, index: int) -> str:
        """Name a row for a message."""
        row = self.take(np.array([index]))
        return f"{row.files[0]}, row {row.rows[0]}"

    @property
    def has_header(self) -> bool:
        return any(part.has_header for part in self.parts)

    @property
    def header(self) -> Header:
        return Header(columns=self.columns, named=self.has_header)

    def laid_out(self, layout: list[str]) -> Self:
        """Return the table with these columns. One that it lacks is empty."""
        if layout == self.columns:
            return self
        frame = self.frame.set_axis(spelled_like(self.header, layout), axis=1)
        return replace(self, frame=frame.reindex(columns=layout), parsed={})

    def named_like(self, layout: list[str], unused: list[str], *others: list[str]) -> Self:
        """Give columns without names those of a training file, by their order.

        They may lack that file's first ``unused`` columns, or be one of the ``others``.
        """
        count = len(self.columns)
        defaults = [matrix_columns(count), [str(n) for n in range(count)]]
        by_default = self.columns in defaults and self.columns[0] not in layout
        if not by_default and self.has_header:
            return self
        fewer = [[c for c in layout if c not in unused[:n]] for n in range(len(unused) + 1)]
        for names in [*fewer, *others]:
            if len(names) == count:
                return replace(self, frame=self.frame.set_axis(names, axis=1), parsed={})
        raise InputError(
            f"{self.source} has no header and {count} columns, but training had {len(layout)}."
        )

    def column(self, wanted: str, key: str) -> str:
        """Return the name of the column that a key means, by its name or its number from 1."""
        number = int(wanted) if wanted.isdecimal() and wanted not in self.frame else 0
        in_range = 1 <= number <= len(self.columns)
        return self.columns[number - 1] if in_range else self.named(wanted, key)

    def named(self, wanted: str, key: str) -> str:
        """Return the name of the column that is called so, whatever its case and spacing."""
        if wanted in self.frame:
            return wanted
        alike = [name for name in self.columns if folded(name) == folded(wanted)]
        if len(alike) == 1:
            return alike[0]
        advice = nearest(wanted, self.columns)
        if not self.parts[0].has_header:
            advice = "It seems to have no header, so its columns go by their numbers, from 1."
        if "annotations" in self.frame:
            advice += " If this is Label Studio's JSON, export it as JSON-MIN or CSV instead."
        raise InputError(
            f"{key}: {self.source} has no column {wanted!r} among its {len(self.columns)}. {advice}"
        )


def _without_copy(whole: pd.Series) -> pa.Array | None:
    plain = cells.is_arrow_text(whole.dtype) or whole.dtype in (np.int64, np.float64)
    return pa.array(whole, from_pandas=True) if plain else None


def _few_distinct(whole: pd.Series) -> tuple[NDArray[np.int16], pd.Series] | None:
    """Return each cell's place among the distinct ones, and those, unless they are many."""
    codes, distinct = pd.factorize(whole, use_na_sentinel=False)
    return (codes.astype(np.int16), pd.Series(distinct)) if len(distinct) <= _FEW_DISTINCT else None


def _picture(cell: object, folder: str) -> images.Picture | None:
    """Look beside the table, then from the working directory, then with Windows' slashes turned.

    A path from another machine's root is also tried without its first folders.
    """
    if not isinstance(cell, str):
        return cell if isinstance(cell, bytes) else None
    steps = (turned := cell.strip().replace("\\", "/")).split("/")
    rooted = not steps[0] or steps[0].endswith(":")
    tails = ["/".join(steps[n:]) for n in range(1, len(steps) - 1) if rooted and steps[n]]
    names = cell, cell.strip(), turned, *tails
    tried = (os.path.abspath(os.path.join(at, name)) for name in names for at in (folder, ""))  # noqa: PTH100, PTH118
    return next(filter(os.path.isfile, tried), os.path.join(folder, cell))  # noqa: PTH118
