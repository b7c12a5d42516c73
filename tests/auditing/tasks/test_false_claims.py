"""Tables on which an audit could claim what it cannot know."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer

import fedsift

pytestmark = pytest.mark.slow

TRUTH = {"label": "label", "site": "site", "data.true-label": "truth"}


def noisy(rows=240, columns=20, gap=3.5, seed=0):
    rng = np.random.default_rng(seed)
    truth = np.arange(rows) % 2
    table = pd.DataFrame(rng.normal(size=(rows, columns)).round(3)).add_prefix("x")
    table["x0"] += gap * truth
    wrong = rng.permutation(rows) < 0.15 * rows
    return table.assign(label=truth ^ wrong, truth=truth, site=np.arange(rows) * 2 // rows)


def notes(result):
    return " ".join(result["notes"])


def test_matched_controls_flip_no_label(audit, by_row):
    rng = np.random.default_rng(0)
    cases = {"age": rng.choice(["young", "old"], 75), "sex": rng.choice(["f", "m"], 75)}
    table = pd.DataFrame(cases).iloc[np.arange(150) // 2].assign(label=["case", "control"] * 75)
    result = audit(table, label="label")
    assert set(by_row(result)["action"]) == {"keep"}
    assert result["noise"]["estimate"] is None
    assert "The columns predict nothing" in notes(result)


def test_copies_of_rows_change_no_verdict(audit, by_row):
    table = noisy(600)
    once, twice = audit(table, **TRUTH), audit(pd.concat([table, table]), **TRUTH)
    assert twice["noise"]["estimate"] == pytest.approx(once["noise"]["estimate"], abs=0.02)
    flagged = [(by_row(result)["action"] != "keep").to_numpy() for result in (once, twice)]
    assert flagged[0].sum() > 60
    assert (np.tile(flagged[0], 2) == flagged[1]).mean() > 0.98
    assert "600 rows repeat another" in notes(twice)


@pytest.mark.parametrize("seed", range(3))
def test_the_largest_sites_own_fit_hides_none_of_its_noise(audit, by_row, seed):
    rows, truth = load_breast_cancer(return_X_y=True, as_frame=True)
    order = np.random.default_rng(0).permutation(len(rows))
    large, wrong = order < 300, (order < 300) & (order % 5 == 0)
    result = audit(rows.assign(label=truth ^ wrong, truth=truth, site=large), **TRUTH, seed=seed)
    assert (by_row(result)["action"] != "keep")[wrong].mean() > 0.7


def test_different_peoples_answers_on_an_item_are_evidence(audit):
    rng = np.random.default_rng(0)
    items = pd.DataFrame(rng.normal(size=(30, 40)).round(2)).add_prefix("x")
    table = items.assign(truth=np.arange(30) % 2).iloc[np.arange(300) % 30]
    labels = table["truth"].to_numpy() ^ (rng.random(300) < 0.2)
    table = table.assign(label=labels, site=np.arange(300) // 60)
    assert audit(table, **TRUTH)["audit"]["auroc"] > 0.9


def test_a_patients_visits_vouch_for_each_other_unless_they_are_a_group(audit):
    table = noisy(160, 60).assign(patient_id=[f"P{n}" for n in range(160)])
    again = table.copy()
    again.iloc[:, :60] += np.random.default_rng(1).normal(0, 0.02, (160, 60))
    visits = pd.concat([table, again])
    loose, grouped = audit(visits, **TRUTH), audit(visits, "data.group=patient_id", **TRUTH)
    assert "set data.group=patient_id" in notes(loose)
    assert grouped["audit"]["auroc"] > loose["audit"]["auroc"] + 0.1


@pytest.mark.parametrize("copies", ["once", "each"])
def test_repeated_rows_do_not_flatter_the_score_in_silence(audit, copies):
    table = noisy(100, 60, gap=0).drop(columns=["truth", "site"]).iloc[np.arange(300) % 100]
    result = audit(
        table, f"data.copies={copies}", "data.test-fraction=0.4", label="label", rounds=30
    )
    assert ("test rows repeat a training row" in notes(result)) == (copies == "each")
    assert (result["accuracy"] > 0.68) == (copies == "each")


@pytest.mark.parametrize("flipped", [0, 0.1])
def test_a_rare_classs_noise_is_flagged_and_its_right_labels_are_kept(audit, by_row, flipped):
    rng = np.random.default_rng(0)
    truth, wrong = rng.random(4000) < 0.03, rng.random(4000) < flipped
    rows = rng.normal(size=(4000, 6)) + np.outer(truth, [2.5, 2, 0, 0, 0, 0])
    actions = by_row(audit(rows, "sites.count=5", label=truth ^ wrong))["action"].to_numpy()
    if flipped:
        assert (actions != "keep")[wrong].mean() > 0.5
        assert wrong[actions != "keep"].mean() > 0.7
    else:
        assert (actions == "relabel")[truth].mean() <= 0.01


def test_rows_of_another_form_are_not_filled(audit, blobs, by_row):
    doses = pd.DataFrame({"form": "medication", "dose": np.arange(200) % 8 * 5, "label": ""})
    table = pd.concat(
        [blobs(list("abc") * 50).assign(form=""), doses, blobs(["a"] * 9).assign(label="")]
    )
    actions = by_row(audit(table, label="label"))["action"]
    assert set(actions[150:350]) == {"review"}
    assert set(actions[350:]) == {"fill"}


@pytest.mark.parametrize("judge", ["kernel", "model"])
def test_no_noise_is_claimed_of_many_classes_that_were_not_learned(audit, by_row, judge):
    rng, labels = np.random.default_rng(0), np.arange(2000) % 100
    rows = rng.normal(size=(100, 16))[labels] + rng.normal(size=(2000, 16))
    result = audit(rows, f"audit.judge={judge}", label=labels)
    assert result["noise"]["estimate"] is None
    assert result["noise"]["low"] == 0
    assert "relabel" not in set(by_row(result)["action"])
    assert "relabel" not in set(fedsift.load(result["out"]).check(rows, labels)["action"])
