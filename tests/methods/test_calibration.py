import numpy as np
import pytest
from scipy.special import softmax

from fedsift.methods import calibration
from fedsift.methods.mistakes import NoiseParameters, SiteNoise, counted, fit_site

RIGHT = np.eye(4)
EVEN = NoiseParameters(2.0, np.zeros(4), np.full(4, 0.25), 0.8 * RIGHT + 0.2 / 3 * (1 - RIGHT))


def drawn(rate, sharpness=2.0, seed=0, rows=3000, shift=None):
    """Return scores, true classes and labels, drawn as the noise model assumes."""
    rng = np.random.default_rng(seed)
    scores = rng.normal(0, 2, (rows, 4))
    truth = (sharpness * scores + rng.gumbel(size=scores.shape)).argmax(1)
    wrong = (truth + (shift or rng.integers(1, 4, rows))) % 4
    return scores, truth, np.where(rng.random(rows) < rate, wrong, truth)


def fitted(scores, labels):
    """Return the blurred, the middling and the sharp model."""
    shares = np.bincount(labels) / len(labels)
    return calibration.fit(shares, lambda grid: calibration.e_step(grid, scores, labels)).models


def test_the_posterior_is_bayes_rule():
    shared = NoiseParameters(0.5, np.zeros(2), np.full(2, 0.5), np.eye(2))
    model = SiteNoise(shared, np.array([[0.9, 0.1], [0.3, 0.7]]))
    found = model.posterior(2 * np.log([[0.8, 0.2]] * 2), np.array([1, -1]))
    np.testing.assert_allclose(found, [[0.08 / 0.22, 0.14 / 0.22], [0.8, 0.2]])


def test_the_counts_are_sums_of_each_rows_posterior():
    scores, _, labels = drawn(0.3, rows=50)
    pairs = np.random.default_rng(0).uniform(0.1, 1, (4, 4))
    prior = EVEN.prior(scores)
    joints = [row[:, None] * pairs for row in prior]
    seen = [joint * RIGHT[label] for joint, label in zip(joints, labels, strict=True)]
    observed, expected = counted(pairs, prior, labels)
    np.testing.assert_allclose(observed, sum(joint / joint.sum() for joint in seen))
    np.testing.assert_allclose(expected, sum(joint / joint.sum() for joint in joints))


def test_tallies_add_up_however_the_rows_are_shared():
    scores, _, labels = drawn(0.3, rows=200)
    models = calibration.initial_parameters(np.full(4, 0.25))
    parts = [calibration.e_step(models, scores[m], labels[m]) for m in (labels < 1, labels >= 1)]
    for whole, *each in zip(calibration.e_step(models, scores, labels), *parts, strict=True):
        np.testing.assert_allclose(whole, sum(each))


@pytest.mark.parametrize("shift", [None, 1])
@pytest.mark.parametrize("rate", [0.1, 0.4])
def test_the_confusion_is_recovered_when_no_row_is_known_to_be_clean(rate, shift):
    scores, _, labels = drawn(rate, sharpness=4, shift=shift)
    model = fitted(scores, labels)[1]
    mistakes = np.roll(RIGHT, 1, axis=1) if shift else (1 - RIGHT) / 3
    np.testing.assert_allclose(model.confusion, (1 - rate) * RIGHT + rate * mistakes, atol=0.06)


def test_a_blurred_judge_does_not_blame_clean_labels():
    scores, truth, labels = drawn(0, sharpness=1)
    assert (scores.argmax(1) != truth).mean() > 0.2
    for model in fitted(scores, labels):
        posterior = fit_site(model, scores, labels).posterior(scores, labels)
        assert (posterior.argmax(1) != truth).mean() < 0.01


@pytest.mark.parametrize("rows", [400, 4000])
def test_scores_that_say_nothing_do_not_explain_a_rare_class_away(rows):
    rng, shares = np.random.default_rng(0), np.array([0.85, 0.15])
    scores = calibration.as_scores(shares + rng.normal(0, 0.003, (rows, 1)) * [1, -1])
    labels = rng.choice(2, rows, p=shares)
    for model in fitted(scores, labels):
        posterior = fit_site(model, scores, labels).posterior(scores, labels)
        assert posterior[labels == 1, 1].min() > 0.5


@pytest.mark.parametrize("rate", [0, 0.2, 0.7])
def test_a_site_finds_its_own_rate_and_its_own_mistakes(rate):
    scores, truth, labels = drawn(rate, rows=800, shift=1)
    posterior = fit_site(EVEN, scores, labels).posterior(scores, labels)
    assert 1 - posterior[np.arange(800), labels].mean() == pytest.approx(rate, abs=0.05)
    assert (posterior.argmax(1) == truth).mean() > (scores.argmax(1) == truth).mean() + 0.03


def test_a_mix_that_the_scores_already_show_is_not_counted_twice():
    rng = np.random.default_rng(0)
    scores = rng.normal([0.6, 0, 0, 0], 0.2, (400, 4))
    prior = EVEN.prior(scores)
    labels = ((prior @ EVEN.confusion).cumsum(1) < rng.random((400, 1))).sum(1)
    unlabelled = fit_site(EVEN, scores, labels).posterior(scores, np.full(400, -1))
    np.testing.assert_allclose(unlabelled.mean(0), prior.mean(0), atol=0.06)


def test_the_matching_temperature_undoes_a_scale():
    logits = np.random.default_rng(0).normal(0, 2, (500, 3))
    found = calibration.matching_temperature(70 * logits, softmax(logits, axis=1))
    assert found == pytest.approx(70, rel=0.15)


def test_the_likelihoods_are_those_of_the_matrices_with_other_odds():
    scores, _, labels = drawn(0.3, rows=200)
    uneven = np.random.default_rng(0).dirichlet(np.ones(4), 4)
    model = NoiseParameters(2.0, EVEN.biases, EVEN.mix, uneven)
    (found,) = calibration.e_step([model], scores, labels).likelihoods
    for likelihood, odds in zip(found, calibration.ODDS, strict=True):
        confusion = uneven * np.where(RIGHT, 1, odds)
        chances = model.prior(scores) @ (confusion / confusion.sum(1, keepdims=True))
        assert likelihood == pytest.approx(np.log(chances[np.arange(200), labels]).sum())
