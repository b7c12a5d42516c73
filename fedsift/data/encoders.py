"""Turn a table's columns into features, by a recipe that is stored with the model."""

from __future__ import annotations

import io
from collections import Counter
from typing import Literal

import numpy as np
import pandas as pd
from PIL import Image, ImageOps
from pydantic import BaseModel

from fedsift.data.cells import categories, numbers
from fedsift.data.site_data import Features, allocate
from fedsift.data.tables import Table
from fedsift.errors import InputError, some

MAX_SIDE = 224
MAX_CATEGORIES = 100
MIN_CATEGORY_ROWS = 5
CLIP = 10  # standard deviations; one mistyped value must not swamp a batch


class NumberColumn(BaseModel):
    """A standard score, and a mark for missing cells if training had any."""

    name: str
    mean: float
    scale: float
    marks_missing: bool

    def width(self) -> int:
        return 1 + self.marks_missing

    def encode(self, cells: pd.Series) -> Features:
        values, _ = numbers(cells)
        scores = np.nan_to_num((values - self.mean) / self.scale).clip(-CLIP, CLIP)
        return np.column_stack([scores, np.isnan(values)])[:, : self.width()]


class CategoryColumn(BaseModel):
    """One feature for each common value. Any other value sets none of them."""

    name: str
    values: list[str]

    def width(self) -> int:
        return len(self.values)

    def encode(self, cells: pd.Series) -> Features:
        places = pd.Index(self.values).get_indexer(categories(cells))
        return np.asarray(places[:, None] == np.arange(self.width()))


class TableEncoder(BaseModel):
    kind: Literal["table"] = "table"
    columns: list[NumberColumn | CategoryColumn]

    def encode(self, table: Table) -> Features:
        width = sum(column.width() for column in self.columns)
        features, start = allocate(len(table), (width,), np.float32), 0
        for column in self.columns:
            cells = table.cells[table.column(column.name, "A feature is missing")]
            features[:, start : start + column.width()] = column.encode(cells)
            start += column.width()
        return features


class ImageEncoder(BaseModel):
    kind: Literal["image"] = "image"
    column: str
    shape: tuple[int, int, int]  # channels, height, width

    def encode(self, table: Table) -> Features:
        channels, height, width = self.shape
        features = allocate(len(table), self.shape, np.uint8)
        cells = table.cells[table.column(self.column, "The images are missing")]
        for index, encoded in enumerate(cells):
            try:
                image = ImageOps.exif_transpose(Image.open(io.BytesIO(encoded)))
                if image.mode.startswith("I;16"):  # converting would clip it to white
                    image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                image = image.convert("L" if channels == 1 else "RGB").resize((width, height))
            except _UNREADABLE:
                raise _unreadable(table, index, self.column) from None
            features[index] = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
        return features


class MatrixEncoder(BaseModel):
    """The rows of a .mat or .npz file, which are used as they come."""

    kind: Literal["matrix"] = "matrix"
    width: int


Encoder = TableEncoder | ImageEncoder | MatrixEncoder

_UNREADABLE = (OSError, SyntaxError, TypeError, ValueError, Image.DecompressionBombError)


def _unreadable(table: Table, index: int, column: str) -> InputError:
    return InputError(f"{table.place(index)}: {column!r} does not hold a readable image.")


def fit_encoder(table: Table, columns: list[str], notes: list[str]) -> TableEncoder | ImageEncoder:
    """Learn how to encode these columns. If one holds images, it alone is used."""
    images = [name for name in columns if isinstance(_first(table.cells[name]), bytes)]
    if len(images) > 1:
        raise InputError(f"{table.source}: {some(images)} all hold images. data.drop all but one.")
    if images:
        return _fit_images(table, images[0])
    fitted = {name: _fit_column(table, name, notes) for name in columns}
    if unused := [name for name, column in fitted.items() if column is None]:
        notes.append(f"Left out, as constant or neither numbers nor categories: {some(unused)}.")
    if len(unused) == len(columns):
        raise InputError(f"{table.source}: no column of numbers, categories or images is left.")
    return TableEncoder(columns=[column for column in fitted.values() if column])


def _first(cells: pd.Series) -> object:
    return next(iter(cells.dropna()), None)


def _fit_images(table: Table, column: str) -> ImageEncoder:
    sizes: Counter[tuple[int, int]] = Counter()
    grey = True
    for index, encoded in enumerate(table.cells[column]):
        try:
            image = Image.open(io.BytesIO(encoded))  # reads the header only
        except _UNREADABLE:
            raise _unreadable(table, index, column) from None
        sizes[image.size] += 1
        grey &= Image.getmodebase(image.mode) == "L"
    size = sizes.most_common(1)[0][0]
    width, height = (max(1, round(side * min(1, MAX_SIDE / max(size)))) for side in size)
    return ImageEncoder(column=column, shape=(1 if grey else 3, height, width))


def _fit_column(table: Table, name: str, notes: list[str]) -> NumberColumn | CategoryColumn | None:
    cells = table.cells[name]
    if name.startswith("(unnamed") or isinstance(_first(cells), dict | list | np.ndarray):
        return None
    values, is_text = numbers(cells)
    known = values[~np.isnan(values)]
    if len(known) and is_text.sum() <= len(known) / 10:
        if is_text.any():
            first = int(is_text.argmax())
            notes.append(
                f"Column {name!r} holds numbers, so {is_text.sum()} cell(s) of text count as "
                f"missing, such as {cells.iloc[first]!r} in {table.place(first)}."
            )
        incomplete = len(known) < len(values)
        if known.min() == known.max() and not incomplete:
            return None
        with np.errstate(over="ignore", invalid="ignore"):
            mean, scale = float(known.mean()), float(known.std())
        if not np.isfinite(scale):
            raise InputError(f"{table.source}: the numbers in {name!r} are too large to scale.")
        scale = scale if known.min() < known.max() else 1.0
        return NumberColumn(name=name, mean=mean, scale=scale, marks_missing=incomplete)
    counts = categories(cells).value_counts().sort_index()
    filled = counts.drop("", errors="ignore")
    common = filled[filled >= MIN_CATEGORY_ROWS].nlargest(MAX_CATEGORIES)
    if len(counts) < 2 or 2 * common.sum() <= filled.sum():
        return None
    return CategoryColumn(name=name, values=sorted(common.index))
