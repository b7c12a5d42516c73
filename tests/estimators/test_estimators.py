"""The methods as scikit-learn estimators."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import load_digits, make_moons
from sklearn.metrics import roc_auc_score
from sklearn.utils.estimator_checks import parametrize_with_checks

from fedsift import InputError
from fedsift.estimators import CLEX, DPCLS, PTA, LabelPropagation, Sift


@pytest.mark.slow
@parametrize_with_checks([DPCLS(), LabelPropagation(), PTA(rounds=5), Sift(rounds=2)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.fixture
def digits():
    rows, labels = load_digits(return_X_y=True)
    return rows[:400] / 16, labels[:400]


def test_dpcls_finds_the_label_among_the_candidates(digits):
    rows, labels = digits
    sets = np.eye(10, dtype=bool)[labels] | (np.random.default_rng(0).random((400, 10)) < 0.3)
    fitted = DPCLS().fit(rows[:300], sparse.csr_array(sets[:300]))
    assert sets[np.arange(300), fitted.transduction_].all()
    assert (fitted.transduction_ == labels[:300]).mean() > 0.95
    assert fitted.score(rows[300:], labels[300:]) > 0.8
    with pytest.raises(InputError, match="ridge"):
        DPCLS(ridge=-1).fit(rows, labels)


def test_propagation_follows_the_neighbours_or_the_given_graph():
    rows, labels = make_moons(200, noise=0.05, random_state=0)
    few = np.where(np.arange(200) < 6, labels, -1)
    assert (LabelPropagation().fit(rows, few).transduction_ == labels).all()
    path = sparse.diags_array([1.0, 1, 1, 1, 0], offsets=1)  # the last node has no edge
    walked = LabelPropagation().fit(np.arange(6)[:, None], [0, -1, -1, -1, 1, -1], adjacency=path)
    assert walked.label_distributions_[:5, 1] == pytest.approx([0, 0.25, 0.5, 0.75, 1])
    assert walked.reached_.tolist() == [True] * 5 + [False]


@pytest.mark.slow
def test_pta_gains_from_the_edges(planted):
    arrays = planted()
    rows, labels, ends = arrays["features"], arrays["labels"], arrays["edges"].T
    adjacency = sparse.coo_array((np.ones(ends.shape[1]), ends), (300, 300))
    fitted = PTA(rounds=30).fit(rows, np.where(np.arange(300) < 30, labels, -1), adjacency)
    assert (fitted.transduction_ == labels).mean() > max(0.85, fitted.score(rows, labels))


@pytest.mark.slow
def test_sift_ranks_wrong_labels_first_and_keeps_the_classes_names(digits):
    rows, labels = digits
    wrong, names = np.arange(400) % 7 == 0, np.array(list("jihgfedcba"))
    given = names[np.where(wrong, (labels + np.arange(400) % 9 + 1) % 10, labels)]
    fitted = Sift(rounds=5).fit(rows, given, sites=np.arange(400) % 2)
    assert roc_auc_score(wrong, fitted.suspicion_) > 0.98
    assert fitted.score(rows, names[labels]) > 0.9


@pytest.mark.slow
def test_clex_takes_images_and_behaves_as_an_estimator():
    rng, labels = np.random.default_rng(0), np.array([3, 7, 9] * 30)
    images = (rng.random((90, 8, 8)) + (np.arange(8)[:, None] == labels[:, None, None] % 8)) / 2
    fitted = clone(CLEX(rounds=6)).fit(images, labels)
    assert fitted.score(images, labels) > 0.9
    again = pickle.loads(pickle.dumps(fitted))
    assert np.array_equal(again.predict_proba(images), fitted.predict_proba(images))
    with pytest.raises(InputError, match="needs images"):
        CLEX().fit(images[:, 0], labels)


@pytest.mark.parametrize("mark", [-1, -100, np.nan, None])
def test_any_mark_is_no_label_in_fit_and_score(mark):
    rows, labels = make_moons(200, noise=0.05, random_state=0)
    few = np.where(np.arange(200) < 20, labels, mark)
    fitted = LabelPropagation().fit(rows, few)
    assert fitted.classes_.tolist() == [0, 1]
    assert fitted.score(rows, few) == 1


def test_masked_and_nullable_integers_are_no_label_and_the_classes_stay_integers():
    rows, labels = make_moons(40, random_state=0)
    hidden = np.arange(40) >= 20
    labels[hidden] = 7
    for y in (np.ma.masked_array(labels, hidden), pd.Series(labels, dtype="Int64").mask(hidden)):
        classes = LabelPropagation().fit(rows, y).classes_
        assert (classes.tolist(), classes.dtype.kind) == ([0, 1], "i")


@pytest.mark.slow
def test_na_is_no_label_unless_the_settings_name_the_marks(digits):
    rows, labels = digits[0][:90], np.array(["EU", "NA", "SA"])[digits[1][:90] % 3]
    fitted = DPCLS().fit(rows, labels)
    assert fitted.classes_.tolist() == ["EU", "SA"]
    assert "'NA'" in fitted.notes_[0]
    assert "give y as a matrix" in fitted.notes_[0]  # as DPCLS takes no settings
    assert len(Sift(rounds=1, settings={"data.missing": []}).fit(rows, labels).classes_) == 3


def test_a_count_is_refused_unless_it_is_categorical():
    rng = np.random.default_rng(0)
    rows, days = rng.normal(size=(1000, 2)), rng.geometric(0.2, 1000)
    with pytest.raises(InputError, match="count or a measurement"):
        LabelPropagation().fit(rows, days)
    assert LabelPropagation().fit(rows, pd.Categorical(days)).classes_[0] == 1


def test_a_prediction_among_its_rows_candidates_scores(digits):
    rows, labels = digits
    fitted = DPCLS().fit(rows, labels)
    predicted = np.eye(10, dtype=int)[fitted.predict(rows[:4])]
    others = np.roll(predicted, 1, axis=1)
    sets = np.array([predicted[0] + others[0], others[1], 0 * others[2], predicted[3]])
    assert fitted.score(rows[:4], sets) == pytest.approx(2 / 3)
    assert fitted.score(rows[:4], sparse.csr_array(sets), sample_weight=[1, 6, 9, 1]) == 0.25


@pytest.mark.slow
def test_a_random_state_gives_the_seed(digits):
    rows, labels = digits[0][:60], digits[1][:60] % 2

    def probabilities(seed):
        estimator = Sift(rounds=1, random_state=np.random.RandomState(seed))
        return estimator.fit(rows, labels).predict_proba(rows)

    first = probabilities(1)
    assert np.array_equal(first, probabilities(1))
    assert not np.array_equal(first, probabilities(2))
