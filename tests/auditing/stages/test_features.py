"""The judge's random features, against the kernels that they approximate."""

import numpy as np

from fedsift.auditing.stages.features import Expansion


def test_the_blocks_approach_their_kernels():
    rows = np.random.default_rng(0).normal(5, 3, (50, 8))
    expansion = Expansion(rows.mean(0), rows.var(0), 8, 1536, np.random.default_rng(1))
    linear, *_, radial = np.split(expansion(rows)[:, 1:], np.cumsum(expansion.widths)[:-1], axis=1)
    unit = (rows - rows.mean(0)) / np.sqrt(rows.var(0).sum())
    np.testing.assert_allclose(linear, unit, atol=1e-5)
    kernel = np.exp(-np.square(unit[:, None] - unit).sum(2))
    assert np.abs(radial @ radial.T - kernel).mean() < 0.04
