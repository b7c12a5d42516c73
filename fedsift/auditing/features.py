"""The features of the judge's two regressions, which every site works out alike."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fedsift.core.lazy_rows import as_rows
from fedsift.core.seeds import generator
from fedsift.data.given_tensors import as_images
from fedsift.data.site_data import Features
from fedsift.methods import hiding
from fedsift.methods.expansion import FEW_COLUMNS, Expansion, texture
from fedsift.methods.neighbours import Array

MOST_COLUMNS = 8192
_MOST_WAVES = 1536  # half as many for rows of more than `FEW_COLUMNS`


@dataclass(frozen=True)
class FeatureSpec:
    """Which rows the regressions take, and their two sets of features."""

    seed: int
    all_rows: bool  # or only those that train, so that training owes nothing to the test rows
    inputs: int  # the width of a row, as `as_vectors` gives it
    # Once the sites have described their inputs:
    mean: Array = field(default_factory=lambda: np.zeros(0))
    variances: Array = field(default_factory=lambda: np.zeros(0))
    value: float = 1  # the usual size of one that is not zero
    label_shares: Array = field(default_factory=lambda: np.zeros(0))
    rows: int = 0  # in the sums of all sites
    hidden: float = 0  # the rows that hide each other
    largest: str = ""  # the site that has most of the labels, if one does
    narrow_size: tuple[int, int] = (0, 0)  # the shared regression's columns and waves
    wide_size: tuple[int, int] = (0, 0)  # the averaged one's

    @cached_property
    def narrow(self) -> Expansion:
        return self.expansion(*self.narrow_size, "narrow")

    @cached_property
    def wide(self) -> Expansion:
        return self.expansion(*self.wide_size, "wide")

    @property
    def most_waves(self) -> int:
        return _MOST_WAVES // (1 if self.inputs <= FEW_COLUMNS else 2)

    @property
    def triangle(self) -> int:
        return self.narrow.width * (self.narrow.width + 1) // 2

    def expansion(self, columns: int, waves: int, purpose: str) -> Expansion:
        return Expansion(self.mean, self.variances, columns, waves, generator(self.seed, purpose))

    @property
    def jitter(self) -> np.float32:
        return np.float32(hiding.jitter(self.narrow.width, self.inputs, self.hidden))


def as_vectors(features: Features, seed: int) -> Array:
    """Return a table's rows as they are, and images as fixed random features of their patches."""
    if features.ndim == 2:
        return features
    return texture(as_rows(as_images(features)), generator(seed, "texture"))
