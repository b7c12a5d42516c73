"""Discriminant analysis from the sites' summed moments."""

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from fedsift.methods.fedcova.discriminant import PooledMoments, discriminant_scores, leading_basis
from fedsift.methods.fedcova.plus import class_targets


def classes(rows, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, rows, p=[0.6, 0.3, 0.1])
    features = (rng.normal(size=(rows, 4)) + np.eye(3, 4)[labels]) @ rng.normal(size=(4, 4)) + 2
    return torch.tensor(features).float(), torch.eye(3)[labels]


def test_with_many_rows_the_scores_are_those_of_scikit_learn():
    features, weights = classes(200_000)
    moments = PooledMoments.of(features, weights)
    reference = LinearDiscriminantAnalysis().fit(features.double(), weights.argmax(1))
    ours = discriminant_scores(features[:50], moments, moments).softmax(1)
    np.testing.assert_allclose(ours, reference.predict_proba(features[:50].double()), atol=0.01)


def test_the_total_less_a_site_gives_the_scores_of_the_others_rows():
    features, weights = classes(300)
    total = PooledMoments.from_arrays(PooledMoments.of(features, weights).to_arrays())
    site = PooledMoments.of(features[:100], weights[:100])
    others = PooledMoments.of(features[100:], weights[100:])
    external = discriminant_scores(features[:100], total - site, site)
    torch.testing.assert_close(external, discriminant_scores(features[:100], others, site))


def test_a_class_that_one_site_alone_holds_is_described_by_that_site():
    weights = torch.eye(4)[torch.arange(90) // 30]  # nobody holds the last class
    features = 8 * weights + torch.randn(90, 4, generator=torch.Generator().manual_seed(0))
    site = PooledMoments.of(features[50:], weights[50:])
    scores = discriminant_scores(features, PooledMoments.of(features, weights) - site, site)
    assert scores.argmax(1).equal(weights.argmax(1))
    assert scores.softmax(1)[:, 3].max() == 0


@pytest.mark.parametrize("value", [0, 1000])
def test_rows_that_are_all_alike_get_finite_scores(value):
    features, weights = torch.full((6, 4), float(value)), torch.eye(2).repeat(3, 1)
    moments = PooledMoments.of(features, weights)
    assert discriminant_scores(features, moments - moments, moments).isfinite().all()


def test_a_narrow_basis_loses_nothing_of_the_leading_directions():
    directions = class_targets(3, 12, np.random.default_rng(0))
    basis = leading_basis(directions, 5, torch.eye(12, 5))
    torch.testing.assert_close(basis.T @ basis, torch.eye(5))
    torch.testing.assert_close(directions @ basis @ basis.T, directions)


def test_given_shares_replace_those_of_the_rows():
    features = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))
    moments = PooledMoments.of(features, torch.eye(3)[torch.arange(60) % 3])
    shares = torch.tensor([0.7, 0.2, 0.1])
    even = discriminant_scores(features, moments, moments)
    uneven = discriminant_scores(features, moments, moments, shares)
    torch.testing.assert_close(uneven - even, (3 * shares).log().expand(60, 3))
