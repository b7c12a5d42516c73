"""Scores of probabilities, against scikit-learn and against simulated test sets."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from fedsift.auditing.tasks.alone import best_alone
from fedsift.evaluation.metrics.curves import count_by_probability
from fedsift.evaluation.metrics.model_figures import SiteScores, has_learned
from fedsift.evaluation.metrics.paired import PairedBrier
from fedsift.evaluation.scoring import confusion


def two_classes(risks):
    return np.column_stack([1 - risks, risks])


def learned(probabilities, labels, bins=4096):
    counts = confusion(probabilities.argmax(1), labels, probabilities.shape[1])
    return has_learned(counts, count_by_probability(probabilities, labels, bins))


def test_many_classes_get_confidence_beside_accuracy():
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet(np.ones(3), 100)
    labels = rng.integers(3, size=100)
    figures = SiteScores.of(probabilities, labels, 3).figures(list("abc"), [])
    expected = {
        "roc_auc": roc_auc_score(labels, probabilities, multi_class="ovr"),
        "brier": np.square(probabilities - np.eye(3)[labels]).sum(1).mean(),
        "predicted": probabilities.max(1).mean(),
        "observed": (probabilities.argmax(1) == labels).mean(),
    }
    figures |= figures["calibration"]
    assert {name: figures[name] for name in expected} == pytest.approx(expected, abs=1e-4)


def test_figures_that_would_show_single_rows_are_withheld():
    probabilities = two_classes(np.linspace(0.1, 0.9, 20))
    labels = (np.arange(20) >= 18).astype(int)
    assert SiteScores.of(probabilities[1:], labels[1:], 3) is None
    assert SiteScores.of(probabilities, labels, 3).roc_auc is None
    assert SiteScores.of(probabilities, labels, 2).roc_auc == 1


@pytest.mark.parametrize("bins", [32, 4096])
def test_whether_a_model_has_learned(bins):
    rng = np.random.default_rng(0)
    risks = expit(rng.normal(size=1000) - 3.5)  # never enough to predict the rare class
    labels = (rng.random(1000) < risks).astype(int)
    constant = two_classes(np.full(1000, labels.mean()))
    assert learned(two_classes(risks), labels, bins) is True
    assert learned(two_classes(risks[::-1]), labels, bins) is False
    assert learned(two_classes(risks[::-1][:100]), labels[:100], bins) is None
    assert learned(constant[:100], labels[:100], bins) is False
    assert learned(constant[:10], labels[:10], bins) is None


def test_neither_wrong_test_labels_nor_faint_probabilities_hide_that_it_has():
    classes = np.arange(600) % 2
    labels = np.where(np.arange(600) % 3 == 0, 1 - classes, classes)
    assert learned(two_classes(0.01 + 0.98 * classes), labels) is True
    labels = np.arange(600) % 100
    assert learned((1 + 0.01 * np.eye(100)[labels]) / 100.01, labels) is True


@pytest.mark.parametrize("class_count", [2, 5])
def test_guessing_seldom_passes_for_learning(class_count):
    rng = np.random.default_rng(0)
    shares = rng.dirichlet(np.full(class_count, 3))
    verdicts = [
        learned(rng.dirichlet(5 * shares, 300), rng.choice(class_count, 300, p=shares), 32)
        for _ in range(300)
    ]
    assert verdicts.count(True) < 0.08 * 300


def test_the_paired_interval_holds_where_test_rows_often_lack_the_rare_class():
    rng = np.random.default_rng(0)
    right = two_classes(np.full(40, 0.04))
    too_low = two_classes(np.full(40, 0.01))
    leads = [
        PairedBrier.of((rng.random(40) < 0.04).astype(int), right, too_low, 3).lead
        for _ in range(400)
    ]
    assert np.mean([lead["low"] <= 0.03**2 <= lead["high"] for lead in leads]) > 0.93


def test_a_site_with_a_rare_class_chooses_by_probabilities():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(2400, 2))
    risks = np.where(np.abs(rows[:, 0]) > 1, 0.4, 0.01)  # no row's likelier class is the rare one
    labels = 2 * (rng.random(2400) < risks)
    is_validation = np.arange(1600) % 4 == 0
    name, probabilities = best_alone(rows[:1600], labels[:1600], is_validation, rows[1600:], 3)
    assert name == "gradient boosting"
    assert not probabilities[:, 1].any()
    assert roc_auc_score(labels[1600:], probabilities[:, 2]) > 0.8
