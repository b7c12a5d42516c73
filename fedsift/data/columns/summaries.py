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

from fedsift.core.result_fields import NON_NEGATIVE, Shape
from fedsift.core.wide_sum import DIGITS, SMALLEST, from_digits
from fedsift.data.array_types import Values
from fedsift.data.columns.encoders import Profile
from fedsift.data.columns.image_column import MAX_SIDE
from fedsift.data.columns.words import BUCKETS, FINE_BUCKETS

COMMON_ROWS = 5  # a value with fewer rows at a site is not named
MAX_CATEGORIES = 100
FEW_VALUES = 20  # a column with no more is a code for something, whatever its name
MAX_VALUE = 1e110  # whose square, times any number of rows, fits `wide_sum`

Kind = Literal["number", "date", "category", "text"]


class Question(BaseModel):
    """What the server asks about the columns, in one of two exchanges.

    Attributes:
        look: In the first exchange, the columns whose cells to count.
        measure: In the second, the kind to measure each column as.
        day_first: The columns in which a date that could be either has the day first.
        values: By column, the categories to count.
        all_words: Whether ``data.words`` is ``all``.
    """

    look: list[str] = []
    measure: dict[str, Kind] = {}
    day_first: list[str] = []
    values: dict[str, list[str]] = {}
    all_words: bool = False

    def of_kind(self, *kinds: Kind) -> list[str]:
        """Return the columns that are measured as one of these kinds."""
        return [name for name, kind in self.measure.items() if kind in kinds]

    @property
    def sizes(self) -> "SummarySizes":
        """The sizes that the answer's tensors must have."""
        return SummarySizes(
            looked=len(self.look),
            measured=len(self.measure),
            numeric=len(self.of_kind("number", "date")),
            texts=len(self.of_kind("text")),
            buckets=BUCKETS if self.all_words else FINE_BUCKETS,
            values=sum(map(len, self.values.values())),
        )


class SummarySizes(NamedTuple):
    """How many columns of each sort, buckets of words and categories a `ColumnSummary` covers."""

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
    common: int = 0  # cells whose value has `COMMON_ROWS` or more
    numbers: int = 0
    fractions: int = 0  # numbers that are not whole
    varied: int = 0  # whether it has more than `FEW_VALUES`
    text: int = 0  # filled cells that are no number
    dates: int = 0
    words: int = 0  # in all cells together
    day_order: int = 0  # see `dates.day_order`
    open_order: int = 0  # see `dates.is_order_open`
    image_names: int = 0  # whether the cells name image files


class ColumnStats(NamedTuple):
    """How closely a column follows the label, compared with chance, and how its numbers look."""

    grouped: float = 0  # labelled rows that share their value with another
    mixed: float = 0  # how many of them differ in label from such another
    mixed_by_chance: float = 0
    spelling: float = 0  # labelled rows whose cell has a class's name in it
    misspelled: float = 0  # how many of them name another class
    misspelled_by_chance: float = 0
    negative: float = 0  # whether any number is negative
    fractional: float = 0  # whether any is not whole
    unordered: float = 0  # whether they do not rise from row to row
    uneven: float = 0  # whether they do not all have the same seven or more digits
    too_large: float = 0  # whether any is beyond `MAX_VALUE`
    exact: float = 0  # the numbers at sites that have `COMMON_ROWS` of them
    rounded: float = 0  # those at other sites

    @property
    def number_count(self) -> float:
        """How many cells hold a number."""
        return self.exact + self.rounded


class NumberSums(NamedTuple):
    """Sums over a column's numbers, as fractions, which may be of any size.

    The first four are the `power_sums` of x, and the next four are those of arcsinh x.
    """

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
        """Return the mean and the variance of x, or of arcsinh x if ``logarithmic``.

        The rounded sums count only if no site has sent exact ones.
        """
        if logarithmic:
            exact_sums = self.log_exact, self.log_exact_squares
            rounded_sums = self.log_rounded, self.log_rounded_squares
        else:
            exact_sums = self.exact, self.exact_squares
            rounded_sums = self.rounded, self.rounded_squares
        total, squares = exact_sums if stats.exact else rounded_sums
        count = max(int(stats.exact or stats.rounded), 1)

        mean = total / count
        variance = squares / count - mean**2
        rounding_error = 2 * SMALLEST + mean**2 / 10**24
        return float(mean), float(variance) if variance > rounding_error else 0.0


def power_sums(values: Values) -> list[Fraction]:
    """Return the exact Σ x and Σ x², then the rounded ones. One of the two pairs is zero.

    Exact sums would give a few values away. So fewer than `COMMON_ROWS` values fill the rounded
    pair, which shows only the sign of their mean and the power of two that bounds them.
    """
    zeros = [Fraction(), Fraction()]
    count = len(values)
    if not count:
        return zeros + zeros

    if np.ptp(values):
        mean = values.mean()
        variance = values.var()
    else:
        mean = values[0]
        variance = 0.0
    are_few = count < COMMON_ROWS
    if are_few:
        with np.errstate(divide="ignore"):
            bound = np.exp2(np.ceil(np.log2(np.abs(values).max())))
        mean = np.sign(mean) * bound * 3 / 4
        variance = (bound / 4) ** 2

    sums = [count * Fraction(mean), count * (Fraction(variance) + Fraction(mean) ** 2)]
    return zeros + sums if are_few else sums + zeros


@dataclass(frozen=True)
class ColumnSummary:
    """Each column's counts of cells, values and words, its scale, and its tie to the label."""

    rows: Annotated[Tensor, Shape(2), NON_NEGATIVE]  # all, and those with a label
    cells: Annotated[Tensor, Shape("question.sizes.looked", len(CellCounts._fields))]
    profiles: Annotated[Tensor, Shape("question.sizes.looked", len(Profile._fields))]
    stats: Annotated[Tensor, Shape("question.sizes.measured", len(ColumnStats._fields))]
    sums: Annotated[Tensor, Shape("question.sizes.numeric", len(NumberSums._fields), DIGITS)]
    values: Annotated[Tensor, Shape("question.sizes.values"), NON_NEGATIVE]
    # For each bucket: its rows, whether there are any, and whether there is just one.
    words: Annotated[Tensor, Shape("question.sizes.texts", 3, "question.sizes.buckets")]

    def number_sums(self) -> list[NumberSums]:
        """Return the sums of each column of numbers or dates, in the question's order."""
        return [NumberSums(*from_digits(column)) for column in self.sums.numpy()]


@dataclass(frozen=True)
class Categories:
    """For each column of categories, the values that have five rows or more at the site."""

    common: dict[str, Annotated[list[str], Field(max_length=MAX_CATEGORIES)]]


class ImageSizes(BaseModel):
    """The site's most common image size, its channels, and the range of pixels of over 8 bits."""

    channels: Literal[1, 3]
    height: int = Field(ge=1, le=MAX_SIDE)
    width: int = Field(ge=1, le=MAX_SIDE)
    count: int = Field(ge=1)  # the images of that size
    low: float = Field(0, ge=-1e40, le=0)
    high: float = Field(0, ge=0, le=1e40)
    own: tuple[int, int, int] | None = None  # of images from Python, which keep their shape
    floats: tuple[float, float] | None = None  # their range, if they stay floats

    @classmethod
    def of(cls, shapes: Values) -> Self:
        """Summarise n images from n × 5 descriptions: channels, height, width, low and high."""
        images_by_size = Counter(map(tuple, shapes[:, 1:3].tolist()))
        (height, width), count = images_by_size.most_common(1)[0]
        channels: Literal[1, 3] = 3 if shapes[:, 0].max() > 1 else 1
        low = shapes[:, 3].min()
        high = shapes[:, 4].max()
        return cls(channels=channels, height=height, width=width, count=count, low=low, high=high)


def common_shape(sites: Iterable[ImageSizes]) -> tuple[int, int, int]:
    """Return the most channels that any site has, and the most common height and width."""
    votes: Counter[tuple[int, int]] = Counter()
    channels = 1
    for sizes in sites:
        votes[sizes.height, sizes.width] += sizes.count
        channels = max(channels, sizes.channels)
    (height, width), _ = votes.most_common(1)[0]
    return channels, height, width
