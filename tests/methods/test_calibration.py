import numpy as np
import pytest
import torch
from scipy.special import softmax

from fedsift.methods import calibration

EVEN = np.zeros(4)


def federation(rates, sharpness, seed):
    """Return each site's scores, true classes and labels, drawn as the model has it."""
    rng, sites = np.random.default_rng(seed), []
    for rate in rates:
        scores = rng.normal(0, 2, (600, 4))
        truth = (sharpness * scores + rng.gumbel(size=scores.shape)).argmax(1)
        labels = np.where(rng.random(600) < rate, (truth + rng.integers(1, 4, 600)) % 4, truth)
        sites.append((scores, truth, labels))
    return sites


def likeliest(sites):
    parts = np.array([calibration.likelihoods(scores, EVEN, labels) for scores, _, labels in sites])
    return max(calibration.readings(parts[:, 0].sum(0), parts[:, 1].mean(0)))


@pytest.mark.parametrize(("sharpness", "seed"), [(1.6, 0), (4, 1)])
def test_the_sharpness_and_each_sites_rate_are_recovered(sharpness, seed):
    rates = [0, 0.1, 0.3, 0.5]
    sites = federation(rates, sharpness, seed)
    reading = likeliest(sites)
    assert reading.sharpness == pytest.approx(sharpness, rel=0.3)
    for rate, (scores, _, labels) in zip(rates, sites, strict=True):
        noise = calibration.calibrate(scores, EVEN, labels, reading)
        assert 1 - float(noise.confusion.diagonal().mean()) == pytest.approx(rate, abs=0.07)


def test_a_blurred_judge_does_not_blame_clean_labels():
    sites = federation([0, 0, 0], 0.8, seed=2)
    for scores, truth, labels in sites:
        noise = calibration.calibrate(scores, EVEN, labels, likeliest(sites))
        posterior = noise.posterior(torch.tensor(scores), torch.tensor(labels)).numpy()
        assert (scores.argmax(1) != truth).mean() > 0.2
        assert (posterior.argmax(1) != truth).mean() < 0.02


def test_the_matching_temperature_undoes_a_scale():
    logits = np.random.default_rng(0).normal(0, 2, (500, 3))
    found = calibration.matching_temperature(70 * logits, softmax(logits, axis=1))
    assert found == pytest.approx(70, rel=0.15)
