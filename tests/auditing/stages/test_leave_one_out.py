"""The closed forms of the judge's regressions, against refitting without each row."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from fedsift.auditing.stages import leave_one_out
from fedsift.auditing.stages.leave_one_out import (
    RegressionSums,
    cross_validate,
    fit_blend,
    fit_ridge,
    inner_products,
    leave_rows_out,
    site_reliability,
)


def regression_data(rows, width):
    rng = np.random.default_rng(rows)
    return rng.normal(size=(rows, width)), np.eye(3)[rng.integers(3, size=rows)]


def without_each_row(ridge, features, targets):
    others = ~np.eye(len(features), dtype=bool)
    return np.vstack([ridge.fit(features[o], targets[o]).predict(features[~o]) for o in others])


@pytest.mark.parametrize(("rows", "width"), [(40, 6), (15, 30)])
def test_each_row_gets_what_a_fit_without_it_would_say(rows, width, monkeypatch):
    features, targets = regression_data(rows, width)
    scales = np.linspace(0, 1, width)
    with_constant = np.hstack([np.ones((rows, 1)), features])
    monkeypatch.setattr(leave_one_out, "PENALTIES", np.array([0.5]))
    sums = RegressionSums(with_constant.T @ with_constant, with_constant.T @ targets, rows)
    shared = cross_validate(sums, rows, [scales]).ridge
    outputs = leave_rows_out(
        with_constant @ shared.solve(sums.moments), targets, shared.leverages(with_constant)
    )
    refitted = without_each_row(Ridge(0.5), features * scales, targets)
    np.testing.assert_allclose(outputs, refitted, atol=5e-4)

    refitted = without_each_row(Ridge(0.5, fit_intercept=False), features, targets)
    np.testing.assert_allclose(fit_ridge(features, targets, 0.5)[1], refitted, atol=5e-4)


@pytest.mark.parametrize(("rows", "width"), [(40, 6), (15, 30)])
def test_each_row_gets_what_a_fit_without_its_group_would_say(rows, width):
    features, targets = regression_data(rows, width)
    groups = np.random.default_rng(0).integers(rows // 2, size=rows)
    ridge = Ridge(5.0, fit_intercept=False)
    refitted = [
        ridge.fit(features[groups != group], targets[groups != group]).predict(row[None])[0]
        for row, group in zip(features, groups, strict=True)
    ]
    _, outputs = fit_ridge(features, targets, 5.0, leave_one_out.group_blocks(groups))
    np.testing.assert_allclose(outputs, refitted, atol=0.02)


def test_cross_validation_finds_the_features_that_matter():
    features, noise = regression_data(200, 40)
    with_constant = np.hstack([np.ones((200, 1)), features])
    targets = features[:, :3] + noise
    sums = RegressionSums(
        with_constant.T @ with_constant, with_constant.T @ targets, np.square(targets).sum()
    )
    kernels = [np.ones(40), 1.0 * (np.arange(40) < 3), 1.0 * (np.arange(40) > 2)]
    weights = cross_validate(sums, 200, kernels).ridge.solve(sums.moments)
    np.testing.assert_allclose(weights[1:], np.eye(40, 3), atol=0.12)
    assert not weights[4:].any()


def test_a_blend_is_least_squares_without_negative_weights():
    first, second = np.random.default_rng(0).normal(size=(2, 50, 3))
    assert fit_blend(inner_products([first, second], 2 * first + second))[0] == pytest.approx(
        [2, 1]
    )
    assert fit_blend(inner_products([first, second], first - 9 * second))[0][1] == 0


def test_a_sites_weight_falls_with_the_share_of_its_labels_that_are_random():
    rng = np.random.default_rng(0)
    fitted = rng.dirichlet([0.2] * 4, 4000)
    labels = (fitted.cumsum(1) < rng.random((4000, 1))).sum(1)
    usual_error = (1 - np.square(fitted).sum(1)).mean()
    weights = []
    for rate in (0, 0.3, 1):
        given = np.where(rng.random(4000) < rate, rng.integers(4, size=4000), labels)
        weights.append(site_reliability(fitted - 0.25, np.eye(4)[given] - 0.25, usual_error))
    assert weights[0] == pytest.approx(1, abs=0.05)
    assert weights[0] > 2 * weights[1] > 20 * weights[2]


@pytest.mark.parametrize("explained", [0.05, 0.3, 0.9])
def test_the_signal_gain_is_the_same_for_a_weak_signal_and_a_strong_one(explained):
    ratio = explained / (1 - explained)
    error_after = 1 / (1 + 1.02 * ratio)
    gain = leave_one_out.signal_gain(1 - explained, error_after, rows=1e9)
    assert gain == pytest.approx(0.02, rel=0.02)


def test_a_gain_that_chance_explains_is_none():
    assert leave_one_out.signal_gain(1.0, 0.995, rows=500) < 0
    assert leave_one_out.signal_gain(1.0, 0.995, rows=50_000) > 1
