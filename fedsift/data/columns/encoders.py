"""Turn a table's columns into features, by a recipe that is stored with the model."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from pydantic import BaseModel, Field
from typing_extensions import override

from fedsift.core.errors import InputError
from fedsift.data.array_types import Features, Values, allocate
from fedsift.data.cells import as_categories, as_names
from fedsift.data.columns.dates import as_days
from fedsift.data.columns.image_column import pictures_at
from fedsift.data.columns.vectors import part_names, with_parts
from fedsift.data.columns.words import FINE_BUCKETS, hashed_pieces, hashed_words
from fedsift.data.images.decoding import Depth, Picture, lazy_images, to_8_bits
from fedsift.data.images.given_tensors import as_images, cast_rows, read_given, storage_type
from fedsift.data.images.items import read_items
from fedsift.data.tables import Table

CLIP = 10  # standard deviations; one mistyped value must not swamp a batch
TEXT_LENGTH = 3.0  # of a text's features, where a standard score has about 1

Embed = Callable[[Sequence[str | Picture]], Features]
"""A frozen encoder: texts or images to vectors of unit length."""

_BLOCK_ROWS = 2**14
_BLOCK_IMAGES = 128


class Column(BaseModel):
    """How one column of a table becomes features."""

    name: str

    def width(self) -> int:
        """Return the number of features that the column gives."""
        raise NotImplementedError

    def encode(self, table: Table, column: str, embed: Embed | None) -> Features:
        """Return n × width features for the table's n rows.

        Args:
            table: The rows.
            column: The table's own spelling of this column's name.
            embed: The frozen encoder, if the run has one.
        """
        raise NotImplementedError


class _StandardisedColumn(Column):
    """A column whose first feature is a standard score."""

    mean: float
    scale: float
    marks_missing: bool  # whether a second feature is 1 for a missing cell

    @override
    def width(self) -> int:
        return 2 if self.marks_missing else 1

    def standardised(self, values: Values) -> Values:
        """Return (x − mean) / scale, unclipped, with NaN for a missing cell."""
        with np.errstate(over="ignore"):
            return (values - self.mean) / self.scale

    def scores(self, values: Values) -> Features:
        """Return n × 1 clipped scores, with 0 for a missing cell, or n × 2 with its mark."""
        scores = np.nan_to_num(self.standardised(values)).clip(-CLIP, CLIP)
        features = np.column_stack([scores, np.isnan(values)])
        return features if self.marks_missing else features[:, :1]


class NumberColumn(_StandardisedColumn):
    """A standard score, and a mark for missing cells if training had any."""

    kind: Literal["number"] = "number"
    logarithmic: bool = False  # whether arcsinh x is standardised in place of x

    @override
    def standardised(self, values: Values) -> Values:
        return super().standardised(np.arcsinh(values) if self.logarithmic else values)

    @override
    def encode(self, table: Table, column: str, embed: Embed | None) -> Features:
        values, _ = table.numbers(column)
        return self.scores(values)


class DateColumn(_StandardisedColumn):
    """A standard score of the time, and its cosine and sine over the year, week and day."""

    kind: Literal["date"] = "date"
    day_first: bool
    periods: list[float]  # in days

    @override
    def width(self) -> int:
        return super().width() + 2 * len(self.periods)

    @override
    def encode(self, table: Table, column: str, embed: Embed | None) -> Features:
        values = as_days(table.cells(column), self.day_first)
        angles = 2 * np.pi * values[:, None] / self.periods
        circles = np.nan_to_num(np.hstack([np.cos(angles), np.sin(angles)]))
        return np.hstack([self.scores(values), circles])


class CategoryColumn(Column):
    """One feature for each common value. Any other value sets none of them."""

    kind: Literal["category"] = "category"
    values: list[str]
    counts: list[int] = []  # their rows in training, at the sites where they are common
    merged: dict[str, str] = {}  # other words for them

    @override
    def width(self) -> int:
        return len(self.values)

    @override
    def encode(self, table: Table, column: str, embed: Embed | None) -> Features:
        place_of = {value: place for place, value in enumerate(self.values)}
        place_of.update({word: place_of.get(value, -1) for word, value in self.merged.items()})
        cells = table.map_cells(as_categories, column)
        places = np.array([place_of.get(cell, -1) for cell in cells], int)
        return np.asarray(places[:, None] == np.arange(self.width()))


class _HashedColumn(Column):
    """Hashed words, weighted by how rare each bucket is."""

    weights: list[float]

    @override
    def width(self) -> int:
        return len(self.weights)

    @override
    def encode(self, table: Table, column: str, embed: Embed | None) -> Features:
        marks = self._marks(table.cells(column)).astype(np.float32).toarray()
        weighted = marks * np.array(self.weights, np.float32)
        lengths = np.linalg.norm(weighted, axis=1, keepdims=True)
        return np.asarray(weighted * (TEXT_LENGTH / lengths.clip(min=1e-9)))

    def _marks(self, cells: pd.Series) -> Any:
        return hashed_words(cells, self.width())


class WordsColumn(_HashedColumn):
    """All of a text's words, hashed into as many buckets as there are weights."""

    kind: Literal["words"] = "words"


class CommonWordsColumn(_HashedColumn):
    """Only the words and pieces that several rows have. A rare one would single out its row."""

    kind: Literal["common words"] = "common words"
    buckets: list[Annotated[int, Field(ge=0, lt=FINE_BUCKETS)]]

    @override
    def _marks(self, cells: pd.Series) -> Any:
        return hashed_pieces(cells)[:, self.buckets]


class EmbeddedColumn(Column):
    """A frozen encoder's view of a text. An empty cell gives zeros."""

    kind: Literal["embedded"] = "embedded"
    size: int

    @override
    def width(self) -> int:
        return self.size

    @override
    def encode(self, table: Table, column: str, embed: Embed | None) -> Features:
        assert embed
        texts = as_names(table.cells(column))
        is_filled = (texts != "").to_numpy()
        return np.where(is_filled[:, None], TEXT_LENGTH * embed(texts.tolist()), 0)


AnyColumn = (
    NumberColumn | DateColumn | CategoryColumn | WordsColumn | CommonWordsColumn | EmbeddedColumn
)


class Profile(NamedTuple):
    """The sums over a column by which `comparison` tells whether some rows stand apart."""

    rows: float
    filled: float  # cells that hold a number or text
    numbers: float
    nonzero: float  # numbers other than 0, over which the sums below run
    logs: float  # Σ log |x|
    log_squares: float  # Σ (log |x|)²
    log_spread: float  # the squares of log |x| around each site's own mean


class TableEncoder(BaseModel):
    """Encodes a table's columns, and sets their features side by side."""

    kind: Literal["table"] = "table"
    columns: list[Annotated[AnyColumn, Field(discriminator="kind")]]
    vectors: dict[str, int] = {}  # the file's columns that hold vectors, and their lengths
    profiles: dict[str, Profile] = {}  # of all sites' training rows
    units: dict[str, str] = {}  # by column, the unit that most sites' cells name

    @cached_property
    def vector_parts(self) -> set[str]:
        """The names of the columns that are one number of a vector."""
        return {part for name, length in self.vectors.items() for part in part_names(name, length)}

    def numbers(self) -> list[int]:
        """Return the places of the features that are a number or a date, but no vector's."""
        places = []
        start = 0
        for column in self.columns:
            if isinstance(column, _StandardisedColumn) and column.name not in self.vector_parts:
                places.append(start)
            start += column.width()
        return places

    def passes(self) -> int:
        """Return how often a frozen encoder sees each row."""
        return sum(column.kind == "embedded" for column in self.columns)

    def is_words(self) -> bool:
        """Say whether there are hashed words, and nothing else but categories."""
        others = [column for column in self.columns if column.kind != "category"]
        return bool(others) and all(isinstance(column, _HashedColumn) for column in others)

    def allocate(self, rows: int) -> Features:
        """Return zeroed room for the features of this many rows."""
        width = sum(column.width() for column in self.columns)
        return allocate(rows, (max(width, 1),), np.float32)

    def encode(self, table: Table, embed: Embed | None = None) -> Features:
        """Return n × d features. Without columns, as for bare nodes, the one feature is 1."""
        row_count = len(table)
        features = self.allocate(row_count)
        features[:, 0] = 1
        table = with_parts(table, self.vectors)
        start = 0
        for column in self.columns:
            name = table.named(column.name, "A feature is missing")
            end = start + column.width()
            # Which way round a site writes its dates is inferred from all of them together.
            block_rows = max(1, row_count) if column.kind == "date" else _BLOCK_ROWS
            for first_row in range(0, row_count, block_rows):
                rows = slice(first_row, first_row + block_rows)
                block = table.take(rows) if block_rows < row_count else table
                features[rows, start:end] = column.encode(block, name, embed)
            start = end
        return features


class ImageEncoder(BaseModel):
    """Encodes a column of images as pixels of one shape, or as a frozen encoder's vectors."""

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
        """Return how often a frozen encoder sees each row."""
        return 1 if self.size else 0

    def allocate(self, rows: int) -> Features:
        """Return zeroed room for the features of this many rows."""
        if self.size:
            return allocate(rows, (self.size,), np.float32)
        return allocate(rows, self.shape, np.float32 if self.floats else np.uint8)

    def encode(self, table: Table, embed: Embed | None = None) -> Features:
        """Return the features of a table's images, all of which must be readable."""
        items = table.items
        if items and (self.floats or not all(part.as_bytes for part in items)):
            rows = read_items(
                items, table.positions, self.shape, bool(self.floats), self.normalised
            )
            return self.encode_pictures(rows, embed) if embed else rows.held_if_small()
        if self.normalised:
            raise InputError(
                "The model was trained on normalised images. Give a Dataset or an array of such."
            )
        column = table.named(self.column, "The images are missing")
        if embed:  # which takes each image as it is
            pictures = [picture for picture in table.pictures(column) if picture is not None]
            return self.encode_pictures(pictures, embed)
        return self.encode_pictures(pictures_at(table, column, self.shape), None)

    def encode_pictures(
        self, pictures: Sequence[Picture] | Features, embed: Embed | None
    ) -> Features:
        """Return n images as pixels or, with ``embed``, as n × size vectors of length √size."""
        if not embed:
            rows: Features = lazy_images(pictures, self.shape, self.depth).held_if_small()
            return rows
        features = self.allocate(len(pictures))
        for start in range(0, len(pictures), _BLOCK_IMAGES):
            block = list(pictures[start : start + _BLOCK_IMAGES])
            if self.depth:
                block = [to_8_bits(picture, self.depth) for picture in block]
            features[start : start + len(block)] = np.sqrt(features.shape[1]) * embed(block)
        return features


class MatrixEncoder(BaseModel):
    """The rows of a .mat file or of a graph. Without ``columns``, they are used as they come."""

    kind: Literal["matrix"] = "matrix"
    width: int
    columns: list[NumberColumn] = []

    def scaled(self, matrix: Features) -> Features:
        """Return an n × width matrix as standard scores, if there are ``columns``."""
        if not self.columns:
            return matrix
        pairs = zip(self.columns, matrix.T, strict=True)
        scores = [column.scores(values.astype(float)) for column, values in pairs]
        return np.hstack(scores, dtype=np.float32)


class TensorEncoder(BaseModel):
    """Tensors from Python, which reach a network of the user's own as they came."""

    kind: Literal["tensor"] = "tensor"
    shape: tuple[int, ...]  # of a row
    dtype: Annotated[str, Field(pattern=r"^(bool|bfloat16|u?int(8|16|32|64)|float(16|32|64))$")]
    columns: list[NumberColumn] = []  # of vectors: how `prepared` scales them

    def passes(self) -> int:
        """Return 0, as no frozen encoder sees the rows."""
        return 0

    def allocate(self, rows: int) -> Features:
        """Return zeroed room for this many tensors."""
        return allocate(rows, self.shape, storage_type(self.dtype).type)

    def encode(self, table: Table, embed: Embed | None = None) -> Features:
        """Return the rows' tensors. Vectors may also come as a table's columns."""
        tensors = [part.tensors for part in table.parts if part.tensors]
        if len(tensors) == len(table.parts):
            rows: Features = read_given(tensors, table.positions, self.shape, self.dtype)
            return rows
        if not self.columns:
            raise InputError(
                f"The network takes tensors of shape {self.shape}. Give an array or a Dataset."
            )
        names = [table.named(column.name, "A feature is missing") for column in self.columns]
        matrix = np.column_stack([table.numbers(name)[0] for name in names])
        return cast_rows(matrix, storage_type(self.dtype))

    def prepared(self, rows: Features) -> Features:
        """Return encoded rows for the methods that compare rows: scaled columns, or images."""
        if self.columns:
            return MatrixEncoder(width=len(self.columns), columns=self.columns).scaled(rows)
        images: Features = as_images(rows)
        return images


Encoder = TableEncoder | ImageEncoder | MatrixEncoder | TensorEncoder


def row_shape(encoder: Encoder) -> tuple[int, ...]:
    """Return the shape of one encoded row."""
    if isinstance(encoder, MatrixEncoder):
        return (encoder.width,)
    return encoder.allocate(0).shape[1:]


def usual_length(encoder: Encoder) -> float:
    """Return the typical Euclidean norm of an encoded row, without looking at any."""
    if isinstance(encoder, TableEncoder):
        # A column adds about 1 to the squared norm, a date's period 1 more, and a text its square.
        columns = encoder.columns
        texts = sum(isinstance(column, _HashedColumn | EmbeddedColumn) for column in columns)
        periods = sum(len(column.periods) for column in columns if isinstance(column, DateColumn))
        return math.sqrt(len(columns) + periods + (TEXT_LENGTH**2 - 1) * texts)
    shape = row_shape(encoder)
    length = math.sqrt(math.prod(shape))
    is_image = len(shape) == 3
    return length / 2 if is_image else length  # pixels go from 0 to 1
