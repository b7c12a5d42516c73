"""The knots of a column, against its quantiles."""

import numpy as np
import pytest

from fedsift.methods import quantiles


@pytest.mark.parametrize("zeros", [0, 0.9])
def test_knots_are_the_quantiles_beside_any_common_value(zeros):
    rng = np.random.default_rng(0)
    raw = rng.exponential(size=20_000) * (rng.random(20_000) >= zeros)
    values, edges = (
        ((raw - raw.mean()) / raw.std()).clip(-10, 10)[:, None],
        quantiles.first_edges(1, 64),
    )
    edges = quantiles.refine_edges(edges[0], quantiles.histograms(values, edges)[0])
    knots, means = quantiles.knots(edges, quantiles.histograms(values, edges[None])[0], 8)
    shares = np.histogram(values[raw > 0], knots)[0] / (raw > 0).sum()
    assert shares[2:-1].min() > 0.08
    assert shares.max() < 0.3
    ramps = ((values - knots[:-1]) / np.diff(knots)).clip(0, 1).mean(0)
    np.testing.assert_allclose(means[1:], ramps[1:], atol=0.01)  # the first starts within a cell
