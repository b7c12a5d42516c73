"""FedCova's class covariances, and the classifiers that are built from them."""

import numpy as np
import pytest
import torch
from scipy.linalg import fractional_matrix_power
from scipy.stats import multivariate_normal

from fedsift.methods.fedcova.covariance import (
    CovarianceClassifier,
    Moments,
    class_scores,
    subsample_memberships,
)
from fedsift.methods.triangles import pack_triangles, unpack_triangles


@pytest.fixture
def rows():
    rng = torch.Generator().manual_seed(0)
    features = torch.nn.functional.normalize(torch.randn(90, 6, generator=rng) + 0.5)
    return features, torch.arange(90) % 3


def moments(features, labels, classes=3, means=False):
    return Moments.of(features, torch.eye(classes)[labels], means)


@pytest.mark.parametrize("alpha", [1, 1.5, 2, 3])
def test_subspace_scores_match_the_formula(rows, alpha):
    features, labels = rows
    scores = CovarianceClassifier.fit(moments(*rows), 0.1, "subspace", alpha)(features)
    for j in range(3):
        own, z = features[labels == j].double().numpy(), features.double().numpy()
        matrix = fractional_matrix_power(own.T @ own / len(own) + 0.1 * np.eye(6), -alpha)
        expected = -(np.einsum("nd,de,ne->n", z, matrix, z) ** (1 / alpha))
        np.testing.assert_allclose(scores[:, j], expected, rtol=1e-4)


def test_gaussian_rule_with_means_is_the_log_density_plus_the_prior(rows):
    features, labels = rows[0], rows[1].clamp(max=1)  # classes of 30 and 60 rows
    fitted = CovarianceClassifier.fit(moments(features, labels, 2, means=True), 0.1, "gaussian")
    for j in range(2):
        own = features[labels == j].double().numpy()
        normal = multivariate_normal(own.mean(0), np.cov(own.T, bias=True) + 0.1 * np.eye(6))
        expected = normal.logpdf(features) + np.log(len(own) / 90) + 3 * np.log(2 * np.pi)
        np.testing.assert_allclose(fitted(features)[:, j], expected, atol=1e-4)


def test_leaving_a_site_out_gives_the_covariance_of_the_other_rows(rows):
    features, labels = rows
    external = moments(*rows).without(moments(features[:20], labels[:20]))
    expected = moments(features[20:], labels[20:])
    torch.testing.assert_close(external.covariances(), expected.covariances())


def test_a_class_that_one_site_holds_is_not_divided_by_zero(rows):
    features, labels = rows
    external = moments(*rows).without(moments(features[labels == 2], labels[labels == 2]))
    torch.testing.assert_close(external.covariances(), moments(*rows).covariances())


@pytest.mark.parametrize("rule", ["subspace", "gaussian"])
def test_an_empty_class_is_never_predicted_even_far_from_all_rows(rows, rule):
    queries = torch.cat([rows[0], 1e3 * torch.ones(1, 6)])
    probabilities = CovarianceClassifier.fit(moments(*rows, 4), 0.1, rule)(queries).softmax(1)
    torch.testing.assert_close(probabilities.sum(1), torch.ones(91))
    assert (probabilities[:, 3] == 0).all()


def test_a_class_missing_from_a_round_keeps_its_older_moments(rows):
    features, labels = rows
    newer = moments(2 * features[labels < 2], labels[labels < 2])
    filled = newer.filled_from(moments(*rows))
    torch.testing.assert_close(filled.scatters[:2], newer.scatters[:2])
    torch.testing.assert_close(filled.scatters[2], moments(*rows).scatters[2])


@pytest.mark.parametrize("side", [1, 2, 7, 64])
def test_a_triangle_holds_a_symmetric_matrix(side):
    matrices = torch.randn(3, side, side, generator=torch.Generator().manual_seed(side))
    matrices = matrices + matrices.mT
    assert pack_triangles(matrices).shape == (3, side * (side + 1) // 2)
    assert torch.equal(unpack_triangles(pack_triangles(matrices)), matrices)


def test_a_thinned_site_keeps_its_counts_and_on_average_each_rows_weight():
    shared = torch.tensor([[0.5, 0.5, 0], [0, 0, 0]])
    memberships = torch.cat([torch.eye(3)[[0] * 20 + [1] * 3], shared])
    rng = np.random.default_rng(0)
    draws = torch.stack([subsample_memberships(memberships, 5, rng) for _ in range(1000)])
    assert (draws[:, :20, 0].count_nonzero(1) == 5).all()
    assert (draws[:, 20:] == memberships[20:]).all()
    assert (draws.sum(1) == memberships.sum(0)).all()
    torch.testing.assert_close(draws.mean(0), memberships, atol=0.2, rtol=0)


@pytest.mark.parametrize("means", [False, True])
@pytest.mark.parametrize(("rule", "alpha"), [("subspace", 2), ("subspace", 1), ("gaussian", 2)])
@pytest.mark.parametrize("sign", [1, -1])  # privacy's noise can give negative variances
def test_scores_without_a_classifier_are_the_classifiers(means, rule, alpha, sign):
    rng = torch.Generator().manual_seed(0)
    features = torch.randn(50, 6, generator=rng)
    moments = Moments.of(features, torch.eye(4)[torch.randint(3, (50,), generator=rng)], means)
    moments.scatters[0] *= sign
    expected = CovarianceClassifier.fit(moments, 0.1, rule, alpha)(features)
    scores = class_scores(features, moments, 0.1, rule, alpha)
    torch.testing.assert_close(scores, expected, rtol=1e-4, atol=1e-4)
