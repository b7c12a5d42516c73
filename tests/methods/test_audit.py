import numpy as np
import pytest
import torch

from fedsift.methods.audit import Beliefs, believe, decide, sure_enough, unverifiable
from fedsift.methods.noise_model import NoiseModel, fit_noise_model


def site(noise, seed=0, rows=3000, shift=None):
    """Return the log odds of Gaussian classes, the true labels and the noisy ones."""
    rng = np.random.default_rng(seed)
    truth = rng.integers(4, size=rows)
    log_odds = 2.5 * (2.5 * np.eye(4)[truth] + rng.normal(size=(rows, 4)))
    wrong = (truth + (shift or rng.integers(1, 4, rows))) % 4
    given = np.where(rng.random(rows) < noise, wrong, truth)
    return torch.tensor(log_odds), torch.tensor(truth), torch.tensor(given)


def one_hot(labels):
    return torch.eye(4, dtype=torch.bool)[labels]


def audit(scores, evidence):
    labels = evidence.int().argmax(1).where(evidence.sum(1) == 1, -1)
    posterior = believe(fit_noise_model(scores, labels), scores, evidence).numpy()
    beliefs = Beliefs(posterior, posterior, kept=np.zeros(len(labels), bool))
    return decide(beliefs, evidence.numpy(), None, 0, "site")


def test_the_posterior_is_bayes_rule():
    model = NoiseModel(2.0, torch.zeros(2), torch.tensor([[0.9, 0.1], [0.3, 0.7]]))
    scores = 2 * torch.tensor([[0.8, 0.2]] * 2).log()
    expected = [[0.08 / 0.22, 0.14 / 0.22], [0.8, 0.2]]  # labelled 1, and not labelled
    np.testing.assert_allclose(model.posterior(scores, torch.tensor([1, -1])), expected, atol=1e-6)


@pytest.mark.parametrize("scale", [0.1, 1, 30])
def test_the_temperature_and_the_confusion_are_recovered(scale):
    log_odds, _, given = site(0.3, shift=1)
    model = fit_noise_model(scale * log_odds, given)
    assert model.temperature == pytest.approx(scale, rel=0.35)
    expected = 0.7 * np.eye(4) + 0.3 * np.roll(np.eye(4), 1, axis=1)
    np.testing.assert_allclose(model.confusion, expected, atol=0.08)


@pytest.mark.parametrize("noise", [0.2, 0.5])
def test_wrong_labels_are_found_and_counted(noise):
    scores, truth, given = site(noise)
    verdicts = audit(scores, one_hot(given))
    relabelled = verdicts.action == "relabel"
    assert (verdicts.suggested == truth.numpy())[relabelled].mean() > 0.93
    assert relabelled.mean() > noise / 2
    assert verdicts.noise.share()["estimate"] == pytest.approx(noise, abs=0.04)


@pytest.mark.parametrize("seed", range(3))
def test_a_classifiers_own_mistakes_are_not_blamed_on_clean_labels(seed):
    scores, truth, _ = site(0, seed)
    assert (scores.argmax(1) != truth).double().mean() > 0.07
    assert (audit(scores, one_hot(truth)).action != "keep").mean() < 0.003


def test_open_rows_are_filled_from_their_candidates():
    scores = torch.tensor([[9.0, 5, 0, 0]] * 3 + [[0.0, 0, 0, 0]])
    evidence = torch.tensor([[0, 1, 1, 0], [0, 0, 0, 0], [1, 1, 1, 1], [1, 1, 1, 1]]).bool()
    verdicts = audit(scores, evidence)
    assert verdicts.suggested[:3].tolist() == [1, 0, 0]
    assert verdicts.action.tolist() == ["fill", "fill", "fill", "review"]
    assert verdicts.suspicion.tolist() == [0, 0, 0, 0]


def test_labels_that_nobody_else_can_check_are_marked():
    labels = torch.tensor([0] * 6 + [1] * 6 + [2, -1])
    assert unverifiable(labels, [50, 6, 50]).tolist() == [False] * 6 + [True] * 6 + [False] * 2
    for alone in ([6, 6, 1], None):
        assert unverifiable(labels, alone).tolist() == [False] * 12 + [True, False]


def test_the_least_sure_disputes_are_held_back_until_the_rest_average_95_percent():
    confidence = np.array([0.8, 1, 0.88, 0.99, 0.9, 0.96])
    pairs = np.array([0, 0, 0, 0, 1, 2])  # one pair's sure rows vouch for no other pair's
    assert sure_enough(confidence, pairs).tolist() == [False, True, True, True, False, True]
