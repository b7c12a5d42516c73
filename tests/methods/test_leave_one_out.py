import numpy as np
import pytest
from sklearn.linear_model import Ridge

from fedsift.methods.expansion import Expansion
from fedsift.methods.leave_one_out import Spectrum, Sums


@pytest.mark.parametrize(("rows", "width"), [(40, 6), (15, 30)])
def test_each_row_gets_what_a_fit_without_it_would_say(rows, width):
    rng = np.random.default_rng(rows)
    features, targets = rng.normal(size=(rows, width)), np.eye(3)[rng.integers(3, size=rows)]
    scales, weights = np.append(rng.random(width - 1), 0), np.repeat([0.3, 2.0], [5, rows - 5])
    sites = [vars(Sums.of(features[part], targets[part])) for part in (np.s_[:5], np.s_[5:])]
    sums = Sums(**{name: 0.3 * sites[0][name] + 2 * sites[1][name] for name in sites[0]})

    found = Spectrum.fit(sums, scales).left_out(features[5:], targets[5:], 2.0, [0.5, 4.0])

    for fitted, penalty in zip(found, (0.5, 4.0), strict=True):
        for row in range(5, rows):
            rest = np.arange(rows) != row
            slow = Ridge(penalty).fit((features * scales)[rest], targets[rest], weights[rest])
            expected = slow.predict(features[[row]] * scales)[0]
            np.testing.assert_allclose(fitted[row - 5], expected, atol=2e-4)


def test_moving_the_targets_gives_the_regression_on_the_moved_ones():
    rng = np.random.default_rng(0)
    features, targets = rng.normal(2, 1, (40, 6)), np.eye(3)[rng.integers(3, size=40)]
    scales, moves = np.append(rng.random(5), 0), rng.normal(size=(40, 3))
    spectrum = Spectrum.fit(Sums.of(features, targets), scales)

    moved = spectrum.moved(features.T @ moves, moves.sum(0))

    slow = Ridge(2.0).fit(features * scales, targets + moves).predict(features * scales)
    found = moved.left_out(features, 0 * targets, 1.0, [2.0])[0]
    np.testing.assert_allclose(found + moves.mean(0), slow, atol=2e-4)


def test_the_blocks_approach_their_kernels():
    rows = np.random.default_rng(0).normal(5, 3, (50, 8))
    expansion = Expansion(rows.mean(0), rows.var(0), 10**6, np.random.default_rng(1))
    linear, *_, radial = np.split(expansion(rows), np.cumsum(expansion.widths)[:-1], axis=1)
    unit = (rows - rows.mean(0)) / np.sqrt(rows.var(0).sum())
    np.testing.assert_allclose(linear, unit, atol=1e-5)
    kernel = np.exp(-np.square(unit[:, None] - unit).sum(2))
    assert np.abs(radial @ radial.T - kernel).mean() < 0.04
