"""The questions that the server asks about columns and images, and all that a site answers."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, Field

from fedsift.data.cells import Values
from fedsift.data.image_column import MAX_SIDE
from fedsift.data.tables import Indices

COMMON_ROWS = 5  # a value, or a bucket of words, with fewer rows at a site is not sent
MAX_CATEGORIES = 100

Kind = Literal["number", "date", "category", "text"]


class Question(BaseModel):
    """The first has the columns to look at. The second has the kind to measure each one as."""

    look: list[str] = []
    measure: dict[str, Kind] = {}
    day_first: list[str] = []


class CellCounts(BaseModel):
    """Counts of cells, from which a column's kind follows."""

    filled: int = 0
    distinct: int = 0
    repeated: int = 0  # cells whose value occurs again
    common: int = 0  # cells whose value is common
    numbers: int = 0
    fractions: int = 0  # numbers that are not whole
    text: int = 0
    dates: int = 0
    words: int = 0
    day_order: int = 0  # see `dates.day_order`
    open_order: bool = False
    image_names: bool = False

    @classmethod
    def total(cls, parts: Sequence[Self]) -> "CellCounts":
        """Return the sites' counts added up. A flag is set if any site's is."""
        sums: dict[str, Any] = {n: sum(getattr(p, n) for p in parts) for n in cls.model_fields}
        return cls.model_construct(**sums)


class MeanVariance(BaseModel):
    count: int = 0
    mean: float = 0
    variance: float = 0

    @classmethod
    def of(cls, values: Values) -> Self:
        """A few values would give themselves away, so only their power of two is sent."""
        if not len(values):
            return cls()
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            mean, variance = values.mean(), values.var() * (values.min() < values.max())
            if len(values) < COMMON_ROWS:
                size = np.exp2(np.ceil(np.log2(np.abs(values).max())))
                mean, variance = np.sign(mean) * size * 3 / 4, (size / 4) ** 2
        sound = np.isfinite(mean) and np.isfinite(variance)
        return cls(count=len(values), mean=mean if sound else 0, variance=variance if sound else -1)

    @classmethod
    def total(cls, parts: Sequence[Self]) -> Self:
        """Return the moments of the sites' values together, by the exact ones if there are any."""
        exact = [part for part in parts if part.count >= COMMON_ROWS]
        moments = [(part.count, part.mean, part.variance) for part in exact or parts]
        counts, means, variances = np.array(moments).T
        if not counts.any():
            return cls()
        mean = np.average(means, weights=counts)
        between = (means - mean) ** 2 * (np.ptp(means[counts > 0]) > 1e-12 * abs(mean))
        variance = np.average(variances + between, weights=counts)
        count = sum(part.count for part in parts)
        return cls(count=count, mean=mean, variance=variance if variances.min() >= 0 else -1)


class LabelAssociation(BaseModel):
    """How closely a column follows the label. Each measure has its value by chance beside it."""

    grouped: int = 0  # labelled rows that share their value with another
    mixed: tuple[float, float] = (0, 0)  # how many of them differ in label from such another
    spread: tuple[float, float] = (0, 0)  # the sum of squares of numbers, within classes
    spelling: int = 0  # labelled rows whose cell has a class's name in it
    misspelled: tuple[float, float] = (0, 0)  # how many of them name another class


class ColumnStats(BaseModel):
    moments: MeanVariance = MeanVariance()
    log_moments: MeanVariance = MeanVariance()
    negative: bool = False
    whole: bool = True
    rising: bool = True  # from row to row
    long: bool = True  # every number has the same seven or more digits
    counts: dict[str, int] = {}  # of the common values, or of the common buckets of words
    association: LabelAssociation = LabelAssociation()


class Summary(BaseModel):
    """For each column: counts of its kinds of cells, its scale or common values, and leakage."""

    rows: int
    labelled: int
    looks: dict[str, CellCounts] = {}
    measures: dict[str, ColumnStats] = {}


class Sizes(BaseModel):
    """A site's commonest size, and whether it has any image in colour."""

    channels: Literal[1, 3]
    height: int = Field(ge=1, le=MAX_SIDE)
    width: int = Field(ge=1, le=MAX_SIDE)
    count: int = Field(ge=1)

    @classmethod
    def of(cls, shapes: Indices) -> Self:
        (height, width), count = Counter(map(tuple, shapes[:, 1:].tolist())).most_common(1)[0]
        channels: Literal[1, 3] = 3 if shapes[:, 0].max() > 1 else 1
        return cls(channels=channels, height=height, width=width, count=count)


def common_shape(sites: Iterable[Sizes]) -> tuple[int, int, int]:
    votes: Counter[tuple[int, int]] = Counter()
    channels = 1
    for sizes in sites:
        votes[sizes.height, sizes.width] += sizes.count
        channels = max(channels, sizes.channels)
    return channels, *votes.most_common(1)[0][0]
