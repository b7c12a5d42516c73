"""The correction that decisions teach, on sites whose judge has learned their noise."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from fedsift.auditing.stages.feedback import Correction, JudgedRows, LocalTeachers, fit_correction


def site(seed, decisions, hidden=True, rows=600):
    """A judge that believes the labels. Some of class 0, which x3 marks, are given as class 1."""
    rng = np.random.default_rng(seed)
    truth = rng.integers(3, size=rows)
    inputs = 3 * np.eye(8)[truth] + rng.normal(size=(rows, 8))
    labels = np.where(hidden & (truth == 0) & (inputs[:, 3] > -0.5), 1, truth)
    one_hot = np.eye(3)[labels]
    judged_rows = JudgedRows(
        inputs=inputs,
        centre=np.r_[np.ones(3), np.zeros(5)],
        length=14**0.5,
        shares=one_hot.mean(0),
        part=1 / 3,
        fitted=0.7 * one_hot + 0.1,
        believed=0.97 * one_hot + 0.01,
        labels=labels,
        decided=np.where(np.arange(rows) < decisions, truth, -1),
    )
    return judged_rows, truth


def fit_together(sites):
    return fit_correction(LocalTeachers(sites))


def suspicion(rows, correction):
    return 1 - rows.corrected(correction)[np.arange(len(rows.labels)), rows.labels]


def test_the_gradient_and_the_hessian_match_finite_differences():
    rows, _ = site(0, 40)
    correction = fit_together([rows])
    steps = 1e-5 * np.eye(7)
    here, up, down = (
        rows.newton_sums(correction, correction.weights + each)
        for each in (np.zeros((1, 7)), steps, -steps)
    )
    np.testing.assert_allclose((up.losses - down.losses) / 2e-5, here.gradients[0], 1e-4, 1e-4)
    np.testing.assert_allclose((up.gradients - down.gradients) / 2e-5, here.hessians[0], 1e-4, 1e-4)


def test_a_decided_row_gets_what_it_would_without_its_decision():
    rows, _ = site(0, 40)
    correction = fit_together([rows])
    assert correction.weights[3:].any()
    for place in range(5):
        without = replace(rows, decided=np.where(np.arange(600) == place, -1, rows.decided))
        slow = without.corrected(replace(correction, moments=without.moments(correction)))
        np.testing.assert_allclose(rows.corrected(correction)[place], slow[place], atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_two_sites_decisions_show_a_third_the_noise_that_its_judge_has_learned(seed):
    first, _ = site(3 * seed, decisions=50)
    second, _ = site(3 * seed + 1, decisions=50)
    third, truth = site(3 * seed + 2, decisions=0)
    wrong = third.labels != truth
    suspicions = suspicion(third, fit_together([first, second, third]))
    assert roc_auc_score(wrong, suspicions) > 0.95
    assert suspicions.mean() == pytest.approx(wrong.mean(), abs=0.08)


@pytest.mark.parametrize("seed", range(3))
def test_decisions_on_right_labels_raise_no_suspicion(seed):
    rows, _ = site(seed, 100, hidden=False)
    assert suspicion(rows, fit_together([rows])).max() < 0.05


def test_under_ten_decisions_teach_nothing():
    rows, _ = site(0, 9)
    assert fit_together([rows]).rows == Correction().rows == 0
    assert fit_together([rows, site(1, 1)[0]]).rows == 10


@pytest.mark.parametrize("seed", range(3))
def test_relabels_are_allowed_only_once_decided_rows_have_shown_them_to_be_right(seed):
    assert fit_together([site(seed, 20)[0]]).relabel_above is None
    rows, truth = site(seed, 400, rows=2000)
    correction = fit_together([rows])
    corrected = rows.corrected(correction)[400:]
    changed = (corrected.max(1) >= correction.relabel_above) & (
        corrected.argmax(1) != rows.labels[400:]
    )
    assert changed.sum() > 50
    assert (corrected.argmax(1) == truth[400:])[changed].mean() > 0.9
