"""Stage 1, features: fixed random vectors φ(x), on which a linear model can fit curves.

They learn from no label, so they cannot memorise a wrong one. Sums of φφᵀ leave the sites, so their
number is limited by how many rows hide each other in those sums: see `privacy.hiding`.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedsift.core.seeds import generator
from fedsift.core.tensors import Array
from fedsift.privacy import hiding

KERNELS = {  # the weights of an `Expansion`'s four blocks
    "linear": (1, 0, 0, 0),
    "additive": (1, 1, 0, 0),
    "pairwise": (1, 1, 4, 0),
    "radial": (1, 0, 0, 10),
    "all": (1, 1, 1, 1),
}
FEW_COLUMNS = 256  # past this, single columns and pairs are too many to try

# Limits of time and memory.
MAX_COLUMNS = 8192
_MAX_SHARED_COLUMNS = 2048
_MAX_WAVES = 1536  # half as many for rows of more than `FEW_COLUMNS`
_CACHED_ROWS = 64  # whose waves stay in the processor's cache


class Expansion:
    """φ: a constant, and then four blocks of about unit length.

    The first block has the columns that vary most. The others are random Fourier features, called
    waves (Rahimi and Recht, 2007): of single columns, of pairs of columns and of the whole row.
    The blocks' inner products approach a linear, an additive, a pairwise and an RBF kernel.

    Args:
        mean: d, the mean row.
        variances: d, those of the columns.
        columns: How many columns to keep.
        waves: How many waves to add.
    """

    def __init__(
        self, mean: Array, variances: Array, columns: int, waves: int, rng: np.random.Generator
    ) -> None:
        input_width = len(mean)
        self._mean = mean
        self.length = math.sqrt(variances.sum()) or 1.0  # of a centred row
        self.columns = np.sort(by_variance(variances)[:columns])

        # A column of zeros and ones has no curve to fit.
        is_binary = np.abs(variances - mean * (1 - mean)) <= 1e-5
        curved = np.flatnonzero(~is_binary)
        single_count = 0
        pair_count = 0
        if input_width <= FEW_COLUMNS:
            if len(curved):
                single_count = min(max(waves // 4, 2 * len(curved)), waves // 2)
            pair_count = (waves - single_count) // 2
        radial_count = waves - single_count - pair_count

        self._phases = rng.uniform(0, 2 * math.pi, waves).astype(np.float32)
        single = self._single_waves(curved, single_count, rng)
        pairs = _pair_waves(input_width, pair_count, rng)
        radial = rng.standard_normal((input_width, radial_count)) * math.sqrt(2) / self.length
        # A rare category's deviation is small, and must not be blown up.
        deviations = np.sqrt(np.maximum(variances, variances.mean() / 4)).clip(min=1e-9)[:, None]
        blocks = [single / deviations, pairs / deviations, radial]
        self._frequencies = np.hstack(blocks).astype(np.float32)

        counts = [single_count, pair_count, radial_count]
        self._heights = np.sqrt(2 / np.repeat(counts, counts), dtype=np.float32)
        self.widths = [len(self.columns), *counts]
        self.width = 1 + sum(self.widths)

    def _single_waves(
        self, curved: NDArray[np.intp], count: int, rng: np.random.Generator
    ) -> Array:
        """Return their frequencies. A column's first two waves are like a square and a cube."""
        turns = np.arange(count) // max(len(curved), 1)
        is_early = turns < 2
        speeds = np.where(is_early, 1 + 0.6 * turns, 1.3 * rng.standard_normal(count))
        self._phases[:count][is_early] = turns[is_early] * math.pi / 2
        return _frequencies(len(self._mean), np.resize(curved, (count, 1)), speeds[:, None])

    def __call__(self, rows: Array) -> Array:
        """Return n × `width` features for n × d rows."""
        centred = np.asarray(rows - self._mean, np.float32)
        first_wave = 1 + len(self.columns)
        features = np.empty((len(rows), self.width), np.float32)
        features[:, 0] = 1
        features[:, 1:first_wave] = centred[:, self.columns] / np.float32(self.length)
        step = max(_CACHED_ROWS, len(self._mean))  # wide rows are spent on the product anyway
        for start in range(0, len(rows), step):
            waves = centred[start : start + step] @ self._frequencies
            np.cos(np.add(waves, self._phases, out=waves), out=waves)
            np.multiply(waves, self._heights, out=features[start : start + step, first_wave:])
        return features

    def sizes(self, usual_value: float) -> Array:
        """Return each feature's usual size, given that of a row's values which are not zero."""
        linear = np.full(len(self.columns), usual_value / self.length)
        return np.concatenate([[1], linear, self._heights / math.sqrt(2)], dtype=np.float32)

    def kernels(self) -> list[Array]:
        """Return the features' scales, without the constant, for each distinct one of `KERNELS`.

        The linear kernel is the first.
        """
        weights = np.array(list(KERNELS.values())) * np.array(self.widths).astype(bool)
        shares = weights / weights.sum(1, keepdims=True).clip(min=1)
        distinct = dict.fromkeys(map(tuple, shares))
        return [np.repeat(np.sqrt(kernel), self.widths) for kernel in distinct]


@dataclass(frozen=True)
class FeaturePlan:
    """All that a site needs to work out the same features as the others.

    There are two sets. The *narrow* one is for the regression that all sites share, which is exact
    but needs Σ φφᵀ. The *wide* one is for regressions that sites fit alone, and then average.

    Attributes:
        mean: d, the mean row of all sites.
        variances: d, those of the columns.
        usual_value: The size of a usual value that is not zero.
        rows: The number of rows in the sums.
        hidden_rows: How many of them hide each other: see `hiding.hidden_rows`.
        narrow_size: The columns and the waves of the narrow set.
        wide_size: Those of the wide set; zeros where it would add little.
    """

    seed: int
    mean: Array
    variances: Array
    usual_value: float = 1
    rows: int = 0
    hidden_rows: float = 0
    narrow_size: tuple[int, int] = (0, 0)
    wide_size: tuple[int, int] = (0, 0)

    @property
    def inputs(self) -> int:
        """The width d of a row."""
        return len(self.mean)

    @cached_property
    def narrow(self) -> Expansion:
        return self.expansion(*self.narrow_size, "narrow")

    @cached_property
    def wide(self) -> Expansion:
        return self.expansion(*self.wide_size, "wide")

    @property
    def triangle(self) -> int:
        """The number of distinct entries in the narrow Σ φφᵀ."""
        return self.narrow.width * (self.narrow.width + 1) // 2

    @property
    def jitter(self) -> np.float32:
        """The deviation of the noise on each row's terms, in units of their usual size."""
        return np.float32(hiding.jitter(self.narrow.width, self.inputs, self.hidden_rows))

    @property
    def shares_all_columns(self) -> bool:
        """Whether the rows are many enough to hide a regression on every column."""
        return self.narrow_size[0] == self.inputs

    def expansion(self, columns: int, waves: int, purpose: str) -> Expansion:
        return Expansion(self.mean, self.variances, columns, waves, generator(self.seed, purpose))


def plan_features(
    seed: int,
    mean: Array,
    variances: Array,
    nonzero_shares: Array,
    rows: int,
    hidden_rows: float,
    classes: int,
) -> FeaturePlan:
    """Plan as many features as the rows can hide.

    Args:
        mean: d, the mean row.
        variances: d, those of the columns.
        nonzero_shares: d, the share of the rows that have a value other than 0 in each column.
    """
    input_width = len(mean)
    # A usual row's values that are not zero, among the first so many columns.
    values_among = nonzero_shares[by_variance(variances)].cumsum()
    values_per_row = max(float(values_among[-1]), 1e-9)

    allowed = [hiding.gram_width(hidden_rows, v) for v in values_among[:_MAX_SHARED_COLUMNS]]
    columns = max((count for count, limit in enumerate(allowed, 1) if count <= limit), default=0)
    narrow_waves = 0
    if columns == len(allowed):
        room = hiding.gram_width(hidden_rows, values_per_row) - columns
        narrow_waves = min(room, max_waves(input_width))

    room = hiding.moments_width(hidden_rows, values_per_row, classes) - input_width
    wide_waves = min(max(room, 0), max_waves(input_width))
    wide_size = (0, 0)
    if columns and (columns < input_width or wide_waves > 2 * narrow_waves):
        wide_size = (min(input_width, MAX_COLUMNS), wide_waves)

    usual_value = math.sqrt(variances.sum() / values_per_row)
    narrow_size = (columns, narrow_waves)
    return FeaturePlan(
        seed, mean, variances, usual_value, rows, hidden_rows, narrow_size, wide_size
    )


def max_waves(input_width: int) -> int:
    return _MAX_WAVES if input_width <= FEW_COLUMNS else _MAX_WAVES // 2


def by_variance(variances: Array) -> NDArray[np.intp]:
    """Return the columns, those that vary most first. Standard scores stay in their order."""
    return (-variances.round(4)).argsort(kind="stable")


def _pair_waves(input_width: int, count: int, rng: np.random.Generator) -> Array:
    """Return the frequencies of waves on two columns each. All columns get their turns."""
    turns = [rng.permutation(input_width) for _ in range(2 * count // input_width + 1)]
    chosen = np.concatenate(turns)[: 2 * count].reshape(count, 2)
    return _frequencies(input_width, chosen, rng.standard_normal((count, 2)) / math.sqrt(2))


def _frequencies(input_width: int, columns: NDArray[np.intp], speeds: Array) -> Array:
    """Return d × count frequencies, each of which involves only its own few columns."""
    frequencies = np.zeros((input_width, len(columns)))
    frequencies[columns, np.arange(len(columns))[:, None]] = speeds
    return frequencies
