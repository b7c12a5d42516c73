"""Stage 1, features: fixed random vectors φ(x), on which a linear model can fit curves.

They learn from no label, so they cannot memorise a wrong one. `Expansion` computes them, and
`plan_features` chooses how many there are. Sums of φφᵀ leave the sites, and a sum of too many
features over too few rows would give those rows away. `privacy.hiding` has the limits.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedsift.core.arrays import Array
from fedsift.core.seeds import generator
from fedsift.privacy import hiding

# The weightings of an `Expansion`'s four blocks, among which cross-validation chooses.
KERNELS = {
    "linear": (1, 0, 0, 0),
    "additive": (1, 1, 0, 0),
    "pairwise": (1, 1, 4, 0),
    "radial": (1, 0, 0, 10),
    "all": (1, 1, 1, 1),
}
FEW_COLUMNS = 256  # wider rows get no waves of single columns or pairs, which would be too many

# Limits of time and memory.
MAX_COLUMNS = 8192  # in a regression that a site fits alone
_MAX_SHARED_COLUMNS = 2048  # in the regression that all sites share
_MAX_WAVES = 1536  # half as many for rows of more than `FEW_COLUMNS`
_CACHED_ROWS = 64  # are computed at a time, so that their waves stay in the processor's cache


class Expansion:
    """The feature map φ, which gives a constant and then four blocks of about unit length.

    The first block is the centred columns that vary most. The others are random Fourier features
    cos(ω · x + phase), called *waves* (Rahimi and Recht, 2007). Their frequencies ω involve a
    single column, a pair of columns, or the whole row. So the four blocks' inner products approach
    a linear, an additive, a pairwise and a radial (RBF) kernel.

    Args:
        mean: d, the mean row.
        variances: d, the variance of each column.
        columns: How many columns to keep.
        waves: How many waves to add.
        rng: Draws the waves, and so must be the same at every site.

    Attributes:
        length: The root-mean-square length of a centred row.
        columns: The indices of the columns that are kept.
        widths: The number of features in each block.
        width: D, the number of all features, with the constant.
    """

    def __init__(
        self, mean: Array, variances: Array, columns: int, waves: int, rng: np.random.Generator
    ) -> None:
        input_width = len(mean)
        self._mean = mean
        self.length = math.sqrt(variances.sum()) or 1.0
        self.columns = np.sort(columns_by_variance(variances)[:columns])

        # A column of zeros and ones has no curve to fit.
        is_binary = np.abs(variances - mean * (1 - mean)) <= 1e-5
        curved_columns = np.flatnonzero(~is_binary)
        counts = _split_waves(waves, input_width, len(curved_columns))
        single_count, pair_count, radial_count = counts

        self._phases = rng.uniform(0, 2 * math.pi, waves).astype(np.float32)
        single = self._draw_single_waves(curved_columns, single_count, rng)
        pairs = _draw_pair_waves(input_width, pair_count, rng)
        radial = rng.standard_normal((input_width, radial_count)) * math.sqrt(2) / self.length
        # Waves of one or two columns act on standardised values. The deviation has a floor, as a
        # rare category's is small and would amplify its column.
        deviations = np.sqrt(np.maximum(variances, variances.mean() / 4)).clip(min=1e-9)[:, None]
        blocks = [single / deviations, pairs / deviations, radial]
        self._frequencies = np.hstack(blocks).astype(np.float32)

        self._amplitudes = np.sqrt(2 / np.repeat(counts, counts), dtype=np.float32)
        self.widths = [len(self.columns), *counts]
        self.width = 1 + sum(self.widths)

    def _draw_single_waves(
        self, columns: NDArray[np.intp], count: int, rng: np.random.Generator
    ) -> Array:
        """Return d × count frequencies for waves that cycle through the given columns.

        A column's first two waves are not random: they are a cosine and a sine, which act like a
        square and a cube. This also sets their phases.
        """
        cycles = np.arange(count) // max(len(columns), 1)
        is_fixed = cycles < 2
        frequencies = np.where(is_fixed, 1 + 0.6 * cycles, 1.3 * rng.standard_normal(count))
        self._phases[:count][is_fixed] = cycles[is_fixed] * math.pi / 2
        wave_columns = np.resize(columns, (count, 1))
        return _frequency_matrix(len(self._mean), wave_columns, frequencies[:, None])

    def __call__(self, rows: Array) -> Array:
        """Return n × `width` features for n × d rows."""
        centred = np.asarray(rows - self._mean, np.float32)
        first_wave = 1 + len(self.columns)
        features = np.empty((len(rows), self.width), np.float32)
        features[:, 0] = 1
        features[:, 1:first_wave] = centred[:, self.columns] / np.float32(self.length)
        # For wide rows, the matrix product takes most of the time, and gains from larger blocks.
        step = max(_CACHED_ROWS, len(self._mean))
        for start in range(0, len(rows), step):
            waves = centred[start : start + step] @ self._frequencies
            np.add(waves, self._phases, out=waves)
            np.cos(waves, out=waves)
            np.multiply(waves, self._amplitudes, out=features[start : start + step, first_wave:])
        return features

    def sizes(self, usual_value: float) -> Array:
        """Return the D features' typical magnitudes, given that of an input which is not zero."""
        linear = np.full(len(self.columns), usual_value / self.length)
        return np.concatenate([[1], linear, self._amplitudes / math.sqrt(2)], dtype=np.float32)

    def kernels(self) -> list[Array]:
        """Return, for each of `KERNELS`, the D − 1 scales of all features but the constant.

        The linear kernel is the first. Where empty blocks make two kernels equal, one is left out.
        """
        has_features = np.array(self.widths).astype(bool)
        weights = np.array(list(KERNELS.values())) * has_features
        shares = weights / weights.sum(1, keepdims=True).clip(min=1)
        distinct_kernels = dict.fromkeys(map(tuple, shares))
        return [np.repeat(np.sqrt(kernel), self.widths) for kernel in distinct_kernels]


@dataclass(frozen=True)
class FeaturePlan:
    """All that a site needs to work out the same features as the others.

    There are two sets. The *narrow* one is for the regression that all sites share, which is exact
    but needs Σ φφᵀ. The *wide* one is for regressions that sites fit alone, and then average.

    Attributes:
        seed: The run's seed, from which the waves are drawn.
        mean: d, the mean row of all sites.
        variances: d, the variance of each column.
        usual_value: The typical magnitude of an input that is not zero.
        rows: The number of rows in the sums.
        hidden_rows: The number of rows that remain in a sum when the largest site subtracts its
            own. A row is hidden only among those.
        narrow_size: The number of columns and of waves in the narrow set.
        wide_size: The same for the wide set; zeros where it would add little.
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
        """The features of the regression that all sites share."""
        return self.expansion(*self.narrow_size, "narrow")

    @cached_property
    def wide(self) -> Expansion:
        """The features of the regressions that sites fit alone, and then average."""
        return self.expansion(*self.wide_size, "wide")

    @property
    def triangle(self) -> int:
        """The number of distinct entries in the narrow Σ φφᵀ."""
        return self.narrow.width * (self.narrow.width + 1) // 2

    @property
    def jitter(self) -> np.float32:
        """The standard deviation of the noise that hides a row in the sums, by a feature's size."""
        return np.float32(hiding.jitter(self.narrow.width, self.inputs, self.hidden_rows))

    @property
    def shares_all_columns(self) -> bool:
        """Whether the rows are many enough to hide a regression on every column."""
        return self.narrow_size[0] == self.inputs

    def expansion(self, columns: int, waves: int, purpose: str) -> Expansion:
        """Build a feature map. The same ``purpose`` gives the same waves at every site."""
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
    """Plan as many features as can be summed without giving a row away.

    Args:
        seed: The run's seed.
        mean: d, the mean row.
        variances: d, the variance of each column.
        nonzero_shares: d, the share of the rows that have a value other than 0 in each column.
        rows: The number of rows in the sums.
        hidden_rows: The number of those among which a row is hidden: see `FeaturePlan`.
        classes: C.
    """
    input_width = len(mean)
    # Entry k is the mean number of nonzero values that a row has in the k + 1 most varied columns.
    nonzero_counts = nonzero_shares[columns_by_variance(variances)].cumsum()
    values_per_row = max(float(nonzero_counts[-1]), 1e-9)

    # The narrow set takes as many columns as its Σ φφᵀ can hide, and waves only if all fit.
    narrow_columns = 0
    for count, nonzero_count in enumerate(nonzero_counts[:_MAX_SHARED_COLUMNS], 1):
        if count <= hiding.gram_width(hidden_rows, nonzero_count):
            narrow_columns = count
    narrow_waves = 0
    if narrow_columns == min(input_width, _MAX_SHARED_COLUMNS):
        spare_width = hiding.gram_width(hidden_rows, values_per_row) - narrow_columns
        narrow_waves = min(spare_width, max_waves(input_width))

    # The wide set sends only D × C weights, so it may have more. It is used if it adds much.
    spare_width = hiding.moments_width(hidden_rows, values_per_row, classes) - input_width
    wide_waves = min(max(spare_width, 0), max_waves(input_width))
    adds_much = narrow_columns < input_width or wide_waves > 2 * narrow_waves
    wide_size = (0, 0)
    if narrow_columns and adds_much:
        wide_size = (min(input_width, MAX_COLUMNS), wide_waves)

    return FeaturePlan(
        seed=seed,
        mean=mean,
        variances=variances,
        usual_value=math.sqrt(variances.sum() / values_per_row),
        rows=rows,
        hidden_rows=hidden_rows,
        narrow_size=(narrow_columns, narrow_waves),
        wide_size=wide_size,
    )


def max_waves(input_width: int) -> int:
    """Return the number of waves that time and memory allow for rows of this width."""
    return _MAX_WAVES if input_width <= FEW_COLUMNS else _MAX_WAVES // 2


def columns_by_variance(variances: Array) -> NDArray[np.intp]:
    """Return the columns' indices by falling variance. Rounding keeps scaled ones in order."""
    return (-variances.round(4)).argsort(kind="stable")


def _split_waves(waves: int, input_width: int, curved_count: int) -> list[int]:
    """Return how many waves are of single columns, of pairs of columns and of the whole row."""
    single_count = 0
    pair_count = 0
    if input_width <= FEW_COLUMNS:
        if curved_count:
            # A quarter of the waves, or two for each column, but no more than half.
            single_count = min(max(waves // 4, 2 * curved_count), waves // 2)
        pair_count = (waves - single_count) // 2
    return [single_count, pair_count, waves - single_count - pair_count]


def _draw_pair_waves(input_width: int, count: int, rng: np.random.Generator) -> Array:
    """Return d × count frequencies for waves of two columns, using all about equally often."""
    permutations = [rng.permutation(input_width) for _ in range(2 * count // input_width + 1)]
    pairs = np.concatenate(permutations)[: 2 * count].reshape(count, 2)
    return _frequency_matrix(input_width, pairs, rng.standard_normal((count, 2)) / math.sqrt(2))


def _frequency_matrix(input_width: int, columns: NDArray[np.intp], frequencies: Array) -> Array:
    """Spread count × k frequencies over their count × k ``columns``, in a d × count matrix."""
    matrix = np.zeros((input_width, len(columns)))
    matrix[columns, np.arange(len(columns))[:, None]] = frequencies
    return matrix
