"""Turn a table's columns into features, by a recipe that is stored with the model."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from pydantic import BaseModel, Field

from fedsift.core.errors import InputError
from fedsift.data.cells import Values, categories, names
from fedsift.data.columns.dates import days
from fedsift.data.columns.image_column import pictures_at
from fedsift.data.columns.vectors import parts, with_parts
from fedsift.data.columns.words import FINE_BUCKETS, hashed_pieces, hashed_words
from fedsift.data.images.decoding import Depth, Picture, lazy_images, to_8_bits
from fedsift.data.images.given_tensors import as_images, cast_rows, read_given, storage_type
from fedsift.data.images.items import read_items
from fedsift.data.site_data import Features, allocate
from fedsift.data.tables import Table

CLIP = 10  # standard deviations; one mistyped value must not swamp a batch
TEXT_LENGTH = 3.0  # of a text's features, where a standard score has about 1

Embed = Callable[[Sequence[str | Picture]], Features]
"""A frozen encoder: texts or images to vectors of unit length."""

_BLOCK_ROWS, _BLOCK_IMAGES = 2**14, 128


class Column(BaseModel):
    name: str

    def width(self) -> int:
        raise NotImplementedError

    def encode(self, table: Table, column: str, embed: Embed | None) -> Features:
        """``column`` is the table's own spelling of the name."""
        raise NotImplementedError


class _Scored(Column):
    mean: float
    scale: float
    marks_missing: bool

    def width(self) -> int:
        return 1 + self.marks_missing

    def standardised(self, values: Values) -> Values:
        with np.errstate(over="ignore"):
            return (values - self.mean) / self.scale

    def scores(self, values: Values) -> Features:
        scores = np.nan_to_num(self.standardised(values)).clip(-CLIP, CLIP)
        return np.column_stack([scores, np.isnan(values)])[:, : 1 + self.marks_missing]


class NumberColumn(_Scored):
    """A standard score, and a mark for missing cells if training had any."""

    kind: Literal["number"] = "number"
    logarithmic: bool = False

    def standardised(self, values: Values) -> Values:
        return super().standardised(np.arcsinh(values) if self.logarithmic else values)

    def encode(self, table: Table, column: str, embed: Embed | None) -> Features:
        return self.scores(table.numbers(column)[0])


class DateColumn(_Scored):
    """The same for the time, and its place on the circles of the year, the week and the day."""

    kind: Literal["date"] = "date"
    day_first: bool
    periods: list[float]  # in days

    def width(self) -> int:
        return super().width() + 2 * len(self.periods)

    def encode(self, table: Table, column: str, embed: Embed | None) -> Features:
        values = days(table.cells(column), self.day_first)
        angles = 2 * np.pi * values[:, None] / self.periods
        circles = np.nan_to_num(np.hstack([np.cos(angles), np.sin(angles)]))
        return np.hstack([self.scores(values), circles])


class CategoryColumn(Column):
    """One feature for each common value. Any other value sets none of them."""

    kind: Literal["category"] = "category"
    values: list[str]
    counts: list[int] = []  # their rows in training, at the sites where they are common
    merged: dict[str, str] = {}  # other words for them

    def width(self) -> int:
        return len(self.values)

    def encode(self, table: Table, column: str, embed: Embed | None) -> Features:
        known = {value: place for place, value in enumerate(self.values)}
        known |= {word: known.get(value, -1) for word, value in self.merged.items()}
        places = np.array([known.get(cell, -1) for cell in table.each(categories, column)], int)
        return np.asarray(places[:, None] == np.arange(self.width()))


class _Words(Column):
    """Hashed words, weighted by how rare each bucket is."""

    weights: list[float]

    def width(self) -> int:
        return len(self.weights)

    def encode(self, table: Table, column: str, embed: Embed | None) -> Features:
        marks = self._marks(table.cells(column)).astype(np.float32).toarray()
        weighted = marks * np.array(self.weights, np.float32)
        lengths = np.linalg.norm(weighted, axis=1, keepdims=True)
        return np.asarray(weighted * (TEXT_LENGTH / lengths.clip(min=1e-9)))

    def _marks(self, cells: pd.Series) -> Any:
        return hashed_words(cells, self.width())


class WordsColumn(_Words):
    kind: Literal["words"] = "words"


class CommonWordsColumn(_Words):
    """Only the words and pieces that several rows have. A rare one would single out its row."""

    kind: Literal["common words"] = "common words"
    buckets: list[Annotated[int, Field(ge=0, lt=FINE_BUCKETS)]]

    def _marks(self, cells: pd.Series) -> Any:
        return hashed_pieces(cells)[:, self.buckets]


class EmbeddedColumn(Column):
    """A frozen encoder's view of a text. An empty cell gives zeros."""

    kind: Literal["embedded"] = "embedded"
    size: int

    def width(self) -> int:
        return self.size

    def encode(self, table: Table, column: str, embed: Embed | None) -> Features:
        assert embed
        texts = names(table.cells(column))
        return np.where((texts != "").to_numpy()[:, None], TEXT_LENGTH * embed(texts.tolist()), 0)


AnyColumn = (
    NumberColumn | DateColumn | CategoryColumn | WordsColumn | CommonWordsColumn | EmbeddedColumn
)


class Profile(NamedTuple):
    """What some rows are compared by. The last four are of log |x|, for numbers other than 0."""

    rows: float
    filled: float
    numbers: float
    sized: float
    logs: float
    log_squares: float
    log_spread: float  # the squares around each site's own mean


class TableEncoder(BaseModel):
    kind: Literal["table"] = "table"
    columns: list[Annotated[AnyColumn, Field(discriminator="kind")]]
    vectors: dict[str, int] = {}  # the file's columns that hold vectors, and their lengths
    profiles: dict[str, Profile] = {}  # of all sites' training rows
    units: dict[str, str] = {}

    @cached_property
    def vector_parts(self) -> set[str]:
        return {part for name, length in self.vectors.items() for part in parts(name, length)}

    def numbers(self) -> list[int]:
        """Return the places of the features that are a number or a date, but no vector's."""
        starts = np.cumsum([0, *(column.width() for column in self.columns)]).tolist()
        scored = {c.name for c in self.columns if isinstance(c, _Scored)} - self.vector_parts
        return [n for n, column in zip(starts, self.columns, strict=False) if column.name in scored]

    def passes(self) -> int:
        """Return how often a frozen encoder sees each row."""
        return sum(column.kind == "embedded" for column in self.columns)

    def is_words(self) -> bool:
        others = [column for column in self.columns if column.kind != "category"]
        return bool(others) and all(isinstance(column, _Words) for column in others)

    def allocate(self, rows: int) -> Features:
        width = sum(column.width() for column in self.columns)
        return allocate(rows, (max(width, 1),), np.float32)

    def encode(self, table: Table, embed: Embed | None = None) -> Features:
        """With no columns, as in a graph's table of bare nodes, the one feature is 1."""
        features, start = self.allocate(len(table)), 0
        features[:, 0], table = 1, with_parts(table, self.vectors)
        for column in self.columns:
            name, end = table.named(column.name, "A feature is missing"), start + column.width()
            # Which way round a site writes its dates is inferred from all of them together.
            step = max(1, len(table)) if column.kind == "date" else _BLOCK_ROWS
            for first in range(0, len(table), step):
                block = table.take(slice(first, first + step)) if step < len(table) else table
                features[first : first + step, start:end] = column.encode(block, name, embed)
            start = end
        return features


class ImageEncoder(BaseModel):
    kind: Literal["image"] = "image"
    column: str
    shape: tuple[int, int, int]  # channels, height, width
    size: int | None = None  # of a frozen encoder's vectors, which then stand for the pixels
    depth: Depth | None = None  # without it, each image of over 8 bits has a scale of its own
    floats: tuple[float, float] | None = None  # of images that come as floats: their range

    @property
    def normalised(self) -> bool:
        """Whether the images come on a scale of the user's own, and not from 0 to 1."""
        return self.floats is not None and not 0 <= self.floats[0] <= self.floats[1] <= 1

    def passes(self) -> int:
        return 1 if self.size else 0

    def allocate(self, rows: int) -> Features:
        if self.size:
            return allocate(rows, (self.size,), np.float32)
        return allocate(rows, self.shape, np.float32 if self.floats else np.uint8)

    def encode(self, table: Table, embed: Embed | None = None) -> Features:
        """Every image must be readable."""
        items = table.items
        if items and (self.floats or not all(part.as_bytes for part in items)):
            rows = read_items(items, table.picked, self.shape, bool(self.floats), self.normalised)
            return self.encode_pictures(rows, embed) if embed else rows.held_if_small()
        if self.normalised:
            raise InputError(
                "The model was trained on normalised images. Give a Dataset or an array of such."
            )
        column = table.named(self.column, "The images are missing")
        if embed:  # which takes each image as it is
            return self.encode_pictures([p for p in table.pictures(column) if p is not None], embed)
        return self.encode_pictures(pictures_at(table, column, self.shape), None)

    def encode_pictures(
        self, pictures: Sequence[Picture] | Features, embed: Embed | None
    ) -> Features:
        if not embed:
            rows: Features = lazy_images(pictures, self.shape, self.depth).held_if_small()
            return rows
        features = self.allocate(len(pictures))
        for start in range(0, len(pictures), _BLOCK_IMAGES):
            block = list(pictures[start : start + _BLOCK_IMAGES])
            block = [to_8_bits(p, self.depth) for p in block] if self.depth else block
            features[start : start + len(block)] = np.sqrt(features.shape[1]) * embed(block)
        return features


class MatrixEncoder(BaseModel):
    """The rows of a .mat file or of a graph. Without ``columns``, they are used as they come."""

    kind: Literal["matrix"] = "matrix"
    width: int
    columns: list[NumberColumn] = []

    def scaled(self, matrix: Features) -> Features:
        if not self.columns:
            return matrix
        pairs = zip(self.columns, matrix.T, strict=True)
        return np.hstack([c.scores(values.astype(float)) for c, values in pairs], dtype=np.float32)


class TensorEncoder(BaseModel):
    """Tensors from Python, which reach a network of the user's own as they came."""

    kind: Literal["tensor"] = "tensor"
    shape: tuple[int, ...]  # of a row
    dtype: Annotated[str, Field(pattern=r"^(bool|bfloat16|u?int(8|16|32|64)|float(16|32|64))$")]
    columns: list[NumberColumn] = []  # of vectors: how `prepared` scales them

    def passes(self) -> int:
        return 0

    def allocate(self, rows: int) -> Features:
        return allocate(rows, self.shape, storage_type(self.dtype).type)

    def encode(self, table: Table, embed: Embed | None = None) -> Features:
        """Vectors may also come as a table's columns."""
        given = [part.given for part in table.parts if part.given]
        if len(given) == len(table.parts):
            rows: Features = read_given(given, table.picked, self.shape, self.dtype)
            return rows
        if not self.columns:
            raise InputError(
                f"The network takes tensors of shape {self.shape}. Give an array or a Dataset."
            )
        found = [table.named(column.name, "A feature is missing") for column in self.columns]
        matrix = np.column_stack([table.numbers(name)[0] for name in found])
        return cast_rows(matrix, storage_type(self.dtype))

    def prepared(self, rows: Features) -> Features:
        """Return encoded rows for the methods that compare rows: scaled columns, or images."""
        if self.columns:
            return MatrixEncoder(width=len(self.columns), columns=self.columns).scaled(rows)
        images: Features = as_images(rows)
        return images


Encoder = TableEncoder | ImageEncoder | MatrixEncoder | TensorEncoder


def row_shape(encoder: Encoder) -> tuple[int, ...]:
    return (encoder.width,) if isinstance(encoder, MatrixEncoder) else encoder.allocate(0).shape[1:]


def usual_length(encoder: Encoder) -> float:
    """Return about how long an encoded row is, without looking at any."""
    if isinstance(encoder, TableEncoder):
        texts = sum(isinstance(c, _Words | EmbeddedColumn) for c in encoder.columns)
        circles = sum(len(c.periods) for c in encoder.columns if isinstance(c, DateColumn))
        return math.sqrt(len(encoder.columns) + circles + (TEXT_LENGTH**2 - 1) * texts)
    shape = row_shape(encoder)
    return math.sqrt(math.prod(shape)) / (2 if len(shape) == 3 else 1)  # pixels go from 0 to 1
