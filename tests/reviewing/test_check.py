"""`fedsift check` audits new rows with a stored run."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedsift
from fedsift.cli import main

pytestmark = pytest.mark.slow

PETS = ["cat", "dog", "eel"]


@pytest.fixture
def finished(audit, blobs):
    table = blobs(PETS * 100).assign(ref=[f"r{n}" for n in range(300)])
    table.loc[::30, "label"] = "dog"
    return fedsift.load(out := audit(table, "data.id=ref", label="label", rounds=12)["out"]), out


@pytest.fixture
def month(blobs):
    table = blobs(PETS * 40, seed=1).assign(ref=[f"m{n}" for n in range(120)])
    table.loc[:59:3, "label"] = "eel"
    return table


def command(monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["fedsift", "check", *map(str, words)])
    with pytest.raises(SystemExit) as stopped:
        main()
    return stopped.value.code


def test_new_rows_with_more_noise_than_the_run_had_are_audited(finished, month):
    run, out = finished
    before = {path: path.stat().st_mtime_ns for path in Path(out).rglob("*")}

    rows = run.check(month)

    assert set(rows["id"][:20]) == {f"m{n}" for n in range(0, 60, 3)}
    assert set(rows["suggested"][:20]) == {"cat"}
    assert set(rows["action"][:20]) <= {"relabel", "review"}
    assert set(rows["action"][20:]) == {"keep"}
    assert sorted(rows["ask"]) == list(range(1, 121))
    assert rows.attrs["noise"]["estimate"] == pytest.approx(1 / 6, abs=0.03)
    assert rows.dtypes.to_dict() == run.audits().dtypes[list(rows)].to_dict()
    assert before == {path: path.stat().st_mtime_ns for path in Path(out).rglob("*")}


def test_rows_and_labels_are_taken_in_the_forms_that_an_audit_takes(audit, blobs):
    table = blobs(PETS * 40).set_axis([*"abcdef", "kind"], axis=1)
    run = fedsift.load(audit(table, label="kind")["out"])
    features, labels = table.drop(columns="kind"), table["kind"].to_numpy()
    verdict = ["row", "given", "suggested", "suspicion"]
    expected = run.check(table)[verdict]
    for rows in (features, features.to_numpy()):
        pd.testing.assert_frame_equal(run.check(rows, labels)[verdict], expected)
        pd.testing.assert_frame_equal(run.check((rows, labels))[verdict], expected)


def test_a_new_class_is_reviewed_and_an_empty_label_filled(finished, month):
    month = month.rename(columns={"label": "kind"})
    month.loc[[100, 101, 103], "kind"] = ["fox", "", "dog|eel"]
    checked = finished[0].check(month, "kind")
    rows = checked.set_index("row").loc[[100, 101, 103], ["given", "suggested", "action"]]
    expected = [["fox", "dog", "review"], ["", "eel", "fill"], ["dog|eel", "dog", "fill"]]
    assert rows.to_numpy().tolist() == expected
    assert "no class 'fox'" in " ".join(checked.attrs["notes"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.drop(columns="label"), "--label.*no column 'label'"),
        (lambda table: table.drop(columns="x1"), "no column 'x1'"),
        (lambda table: table.assign(label=np.arange(120) % 3), "names one of the run's classes"),
    ],
)
def test_unfit_rows_are_refused(finished, month, change, message):
    with pytest.raises(fedsift.InputError, match=message):
        finished[0].check(change(month))


def test_its_decisions_are_never_overwritten_and_feed_a_run(
    finished, month, saved, audit, tmp_path, monkeypatch, capsys
):
    source, target = saved(month)["data.path"], tmp_path / "checked.csv"
    words = finished[1], source, "--label", "label", "--out"
    assert [command(monkeypatch, *words, target) for _ in range(2)] == [0, 0]
    assert "Wrong labels: about" in capsys.readouterr().err
    rows = pd.read_csv(target, dtype=str)
    rows.loc[0, "decision"] = "accept"
    rows.to_csv(target, index=False)

    for precious in (target, source, next(Path(finished[1]).glob("sites/*/audit.csv"))):
        before = precious.read_bytes()
        assert (command(monkeypatch, *words, precious), precious.read_bytes()) == (2, before)

    result = audit(source, "data.id=ref", f"data.decisions={target}", label="label")
    decided = fedsift.load(result["out"]).audits().query("decision != ''")
    assert decided[["id", "given"]].to_numpy().tolist() == [[rows["id"][0], "cat"]]


def test_folders_of_images_are_checked(audit, stripes):
    run = fedsift.load(audit(stripes, rounds=12)["out"])
    (stripes / "across" / "0.png").rename(stripes / "down" / "stray.png")
    assert run.check(stripes)["image"][0] == "down/stray.png"
