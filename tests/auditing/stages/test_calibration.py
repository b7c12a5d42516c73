"""The temperature and the offsets that calibrate a model."""

import numpy as np
import pytest
from scipy.special import softmax

from fedsift.auditing.stages.calibration import best_temperature, site_offsets, temperature_losses


def drawn_labels(rng, logits):
    return (softmax(logits, axis=1).cumsum(1) < rng.random((len(logits), 1))).sum(1)


@pytest.mark.parametrize("temperature", [0.5, 1, 2])
def test_a_temperature_is_undone_around_the_centre(temperature):
    centre = np.array([2.0, 0, -1])
    logits = centre + np.random.default_rng(0).normal(size=(5000, 3))
    seen = centre + temperature * (logits - centre)
    losses = temperature_losses(seen, softmax(logits, axis=1), centre)
    assert best_temperature(losses)[0] == pytest.approx(temperature)


def test_a_few_rows_hardly_move_the_temperature():
    losses = temperature_losses(np.array([[1.0, 0]] * 2), np.array([[1.0, 0]] * 2))
    assert 0.85 < best_temperature(losses)[0] <= 1


@pytest.mark.parametrize("rate", [0, 0.25])
@pytest.mark.parametrize("risk", [0, 1.5])
def test_offsets_find_a_sites_risk_and_not_its_flips(rate, risk):
    rng = np.random.default_rng(0)
    logits = np.column_stack([np.zeros(8000), 1.5 * rng.normal(size=8000) - 2])
    labels = drawn_labels(rng, logits + np.array([0, risk])) ^ (rng.random(8000) < rate)
    matrix = np.array([[1 - rate, rate], [rate, 1 - rate]])
    assert np.diff(site_offsets(logits, matrix.T[labels])) == pytest.approx(risk, abs=0.15)


def test_offsets_that_chance_explains_are_shrunk_away():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(300, 30))
    assert np.abs(site_offsets(logits, np.eye(30)[drawn_labels(rng, logits)])).max() < 0.2
