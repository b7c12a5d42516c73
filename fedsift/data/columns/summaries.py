"""The questions that the server asks about columns and images, and all that a site answers.

Every figure on a column adds up over the sites, so that it can be masked. A flag becomes the number
of sites at which it holds.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, Field
from torch import Tensor

from fedsift.core.task import NON_NEGATIVE, Shape
from fedsift.core.wide_sum import DIGITS, SMALLEST, from_digits
from fedsift.data.cells import Values
from fedsift.data.columns.encoders import Profile
from fedsift.data.columns.image_column import MAX_SIDE
from fedsift.data.columns.words import BUCKETS, FINE_BUCKETS

COMMON_ROWS = 5  # a value with fewer rows at a site is not named
MAX_CATEGORIES = 100
FEW_VALUES = 20  # a column with no more is a code for something, whatever its name
LARGEST_VALUE = 1e110  # whose square, times any number of rows, fits `wide_sum`

Kind = Literal["number", "date", "category", "text"]


class Question(BaseModel):
    """The first has the columns to look at. The second has the kind to measure each one as."""

    look: list[str] = []
    measure: dict[str, Kind] = {}
    day_first: list[str] = []
    values: dict[str, list[str]] = {}  # by column, the categories to count
    all_words: bool = False  # see ``data.words``

    def of_kind(self, *kinds: Kind) -> list[str]:
        return [name for name, kind in self.measure.items() if kind in kinds]

    @property
    def sizes(self) -> "_Sizes":
        kinds = len(self.of_kind("number", "date")), len(self.of_kind("text"))
        buckets = BUCKETS if self.all_words else FINE_BUCKETS
        values = sum(map(len, self.values.values()))
        return _Sizes(len(self.look), len(self.measure), *kinds, buckets, values)


class _Sizes(NamedTuple):
    looked: int
    measured: int
    numeric: int
    texts: int
    buckets: int
    values: int


class CellCounts(NamedTuple):
    """Counts of cells, from which a column's kind follows."""

    filled: int = 0
    distinct: int = 0
    repeated: int = 0  # cells whose value occurs again
    common: int = 0  # cells whose value is common
    numbers: int = 0
    fractions: int = 0  # numbers that are not whole
    varied: int = 0  # whether it has more than `FEW_VALUES`
    text: int = 0
    dates: int = 0
    words: int = 0
    day_order: int = 0  # see `dates.day_order`
    open_order: int = 0
    image_names: int = 0


class ColumnStats(NamedTuple):
    """How closely a column follows the label, beside chance, and how its numbers look."""

    grouped: float = 0  # labelled rows that share their value with another
    mixed: float = 0  # how many of them differ in label from such another
    mixed_by_chance: float = 0
    spelling: float = 0  # labelled rows whose cell has a class's name in it
    misspelled: float = 0  # how many of them name another class
    misspelled_by_chance: float = 0
    negative: float = 0
    fractional: float = 0
    unordered: float = 0  # whether they do not rise from row to row
    uneven: float = 0  # whether they do not all have the same seven or more digits
    too_large: float = 0
    exact: float = 0  # the numbers at sites that have `COMMON_ROWS` of them
    rounded: float = 0  # those at other sites


class NumberSums(NamedTuple):
    """Figures of any size. The first four come from `powers`, and the next four of arcsinh x."""

    exact: Fraction
    exact_squares: Fraction
    rounded: Fraction
    rounded_squares: Fraction
    log_exact: Fraction
    log_exact_squares: Fraction
    log_rounded: Fraction
    log_rounded_squares: Fraction
    pairs: Fraction  # of numbers at the same site
    spread: Fraction  # their sum of squares within classes
    spread_by_chance: Fraction

    def moments(self, stats: ColumnStats, logarithmic: bool = False) -> tuple[float, float]:
        """Return the mean and the variance, of the exact numbers if there are any."""
        start, count = 4 * logarithmic + 2 * (not stats.exact), int(stats.exact or stats.rounded)
        mean, square = (total / max(count, 1) for total in self[start : start + 2])
        variance = square - mean**2
        return float(mean), float(variance) if variance > 2 * SMALLEST + mean**2 / 10**24 else 0.0


def powers(values: Values) -> list[Fraction]:
    """Return Σ x and Σ x², then two zeros.

    A few values would give themselves away. So for those the zeros come first, and only their
    power of two counts.
    """
    if not len(values):
        return [Fraction()] * 4
    mean, variance = (values.mean(), values.var()) if np.ptp(values) else (values[0], 0.0)
    if few := len(values) < COMMON_ROWS:
        with np.errstate(divide="ignore"):
            size = np.exp2(np.ceil(np.log2(np.abs(values).max())))
        mean, variance = np.sign(mean) * size * 3 / 4, (size / 4) ** 2
    sums = [len(values) * Fraction(mean), len(values) * (Fraction(variance) + Fraction(mean) ** 2)]
    return [Fraction()] * 2 + sums if few else sums + [Fraction()] * 2


@dataclass(frozen=True)
class Summary:
    """Counts of each column's kinds of cells, values and words; its scale; its tie to the label."""

    rows: Annotated[Tensor, Shape(2), NON_NEGATIVE]  # all, and those with a label
    cells: Annotated[Tensor, Shape("question.sizes.looked", len(CellCounts._fields))]
    profiles: Annotated[Tensor, Shape("question.sizes.looked", len(Profile._fields))]
    stats: Annotated[Tensor, Shape("question.sizes.measured", len(ColumnStats._fields))]
    sums: Annotated[Tensor, Shape("question.sizes.numeric", len(NumberSums._fields), DIGITS)]
    values: Annotated[Tensor, Shape("question.sizes.values"), NON_NEGATIVE]
    # For each bucket: its rows, whether there are any, and whether there is just one.
    words: Annotated[Tensor, Shape("question.sizes.texts", 3, "question.sizes.buckets")]

    def number_sums(self) -> list[NumberSums]:
        return [NumberSums(*from_digits(column)) for column in self.sums.numpy()]


@dataclass(frozen=True)
class Categories:
    """For each column of categories, those that have five rows or more there."""

    common: dict[str, Annotated[list[str], Field(max_length=MAX_CATEGORIES)]]


class Sizes(BaseModel):
    """Its commonest size, whether any image is in colour, and the range of any deeper pixels."""

    channels: Literal[1, 3]
    height: int = Field(ge=1, le=MAX_SIDE)
    width: int = Field(ge=1, le=MAX_SIDE)
    count: int = Field(ge=1)
    low: float = Field(0, ge=-1e40, le=0)
    high: float = Field(0, ge=0, le=1e40)
    own: tuple[int, int, int] | None = None  # of images from Python, which keep their shape
    floats: tuple[float, float] | None = None  # their range, if they stay floats

    @classmethod
    def of(cls, shapes: Values) -> Self:
        """Take each image's `images.Decoded.description`."""
        (height, width), count = Counter(map(tuple, shapes[:, 1:3].tolist())).most_common(1)[0]
        channels: Literal[1, 3] = 3 if shapes[:, 0].max() > 1 else 1
        low, high = shapes[:, 3].min(), shapes[:, 4].max()
        return cls(channels=channels, height=height, width=width, count=count, low=low, high=high)


def common_shape(sites: Iterable[Sizes]) -> tuple[int, int, int]:
    votes: Counter[tuple[int, int]] = Counter()
    channels = 1
    for sizes in sites:
        votes[sizes.height, sizes.width] += sizes.count
        channels = max(channels, sizes.channels)
    return channels, *votes.most_common(1)[0][0]
