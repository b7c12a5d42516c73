"""`fedsift.run` and `fedsift.load`: the run folder, the seed, and bad input."""

import hashlib
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits

import fedsift


@pytest.mark.parametrize("strategy", ["fedcova", "fedavg", "solo"])
def test_the_run_folder_keeps_the_contract(run, audits, metrics, strategy):
    result = run(f"strategy.name={strategy}", "sites.count=4", rounds=5)
    out = Path(result["out"])

    assert json.loads((out / "result.json").read_text()) | {"out": str(out)} == result
    assert (result["format"], result["rounds"], result["classes"]) == (1, 5, list("0123456789"))
    assert (
        result["model_sha256"]
        == hashlib.sha256((out / "model.safetensors").read_bytes()).hexdigest()
    )
    assert 0 < result["seconds"]["rounds"] < result["seconds"]["total"]
    assert [line["round"] for line in metrics(result)] == [1, 2, 3, 4, 5]
    assert "<svg" in (out / "report.html").read_text()
    assert not list(out.rglob(".*"))

    rows = audits(result)
    assert " ".join(rows) == "row given suggested confidence suspicion action id ask site"
    assert rows["site"].value_counts().to_dict() == {s["name"]: s["rows"] for s in result["sites"]}
    assert rows.groupby("site")["suspicion"].is_monotonic_decreasing.all()
    truth = load_digits().target[rows["row"]].astype(str)
    mended = rows["suggested"].where(rows["action"] == "relabel", rows["given"])
    assert result["labels"]["wrong_before"] == pytest.approx((rows["given"] != truth).mean())
    assert result["labels"]["wrong_after"] == pytest.approx((mended != truth).mean())


@pytest.mark.slow
def test_the_seed_decides_the_model_and_config_toml_repeats_it(run, blobs, saved, monkeypatch):
    settings = saved(blobs(["a", "b", "c"] * 40))
    monkeypatch.chdir(settings["data.path"].parent)
    first, other = (run(settings, "data.path=*.csv", rounds=4, seed=seed) for seed in (0, 1))
    monkeypatch.chdir("/")
    again = run(Path(first["out"], "config.toml"))
    assert again["model_sha256"] == first["model_sha256"] != other["model_sha256"]


def test_the_realised_noise_is_reported(run):
    noise = {"rate": 0.4, "sites": 1, "spread": "fixed"}
    result = run("sites.partition=shards", "sites.shards=1", "sites.count=5", noise=noise, rounds=1)
    assert 0.15 < result["labels"]["wrong_before"] < 0.32  # a site has two or three classes


@pytest.mark.slow
def test_true_labels_and_test_rows_do_not_reach_training(run, blobs, saved):
    table = blobs(["a", "b"] * 60)
    results = []
    for seed, truth in enumerate([table["label"], ["b", "a", "c"] * 40]):
        test = saved(blobs(["a", "b"] * 9, seed).assign(truth="a"), "test.csv")["data.path"]
        settings = saved(table.assign(truth=truth)) | {"data.test": test}
        results.append(
            run(settings, "data.true-label=truth", "sites.partition=dirichlet", rounds=4)
        )
    assert results[0]["model_sha256"] == results[1]["model_sha256"]
    assert results[0]["labels"]["wrong_before"] == 0 < results[1]["labels"]["wrong_before"]


@pytest.mark.parametrize("strategy", ["fedcova", "fedavg"])
def test_the_stored_model_predicts_from_its_own_files(run, blobs, saved, strategy):
    test = saved(blobs(["3", "26"] * 30, seed=1).iloc[:, ::-1], "test.csv")["data.path"]
    settings = saved(blobs(["3", "26"] * 60)) | {"data.test": test}
    result = run(settings, f"strategy.name={strategy}", "sites.count=2", rounds=8)

    predicted = fedsift.load(result["out"]).predict(test)["predicted"]

    assert result["classes"] == ["3", "26"]
    assert (predicted == ["3", "26"] * 30).mean() == result["accuracy"]
    assert result["accuracy"] > 0.9
    assert "labels" not in result


@pytest.mark.slow
@pytest.mark.parametrize("model", ["cnn", "resnet18"])
def test_images_in_parquet_files_train(run, audits, png, tmp_path, model):
    digits = load_digits()
    images = [{"bytes": png(np.uint8(image * 15)), "path": "x.png"} for image in digits.images[:80]]
    table = pd.DataFrame({"image": images, "label": digits.target[:80] % 2})
    table[:50].to_parquet(tmp_path / "a.parquet")
    table[50:].to_parquet(tmp_path / "b.parquet")

    data = {"path": tmp_path / "*.parquet", "label": "label", "limit": 40}
    rows = audits(run(f"model.name={model}", "sites.count=2", data=data, rounds=1))

    places = rows["row"] + 50 * (rows["file"] == "b.parquet")
    assert places.nunique() == 40
    assert rows["given"].tolist() == [str(label) for label in table["label"][places]]


@pytest.mark.slow
def test_empty_sites_are_named_and_no_row_is_lost(run, audits):
    sites = {"count": 50, "partition": "dirichlet", "alpha": 0.01}
    result = run("data.limit=100", sites=sites, rounds=4)
    skipped = re.findall(r"site-\d+", result["notes"][0])
    assert len({*skipped, *(site["name"] for site in result["sites"])}) == 50
    assert len(skipped) > 10
    assert audits(result)["row"].nunique() == len(audits(result)) == 100


def test_unseen_and_rare_classes_and_unlabelled_rows_are_reported(run, audits, blobs, saved):
    test = saved(blobs(["cat", "dog", "fox", ""] * 5), "test.csv")["data.path"]
    settings = saved(blobs(["cat", "dog"] * 40 + ["owl", "-1"])) | {"data.test": test}
    result = run(settings, "sites.count=2", rounds=5)
    notes = " ".join(result["notes"])
    assert result["classes"] == ["cat", "dog", "owl"]
    assert "never predicted: 'fox'" in notes
    assert "only one training row: 'owl'" in notes
    assert "5 test rows have no single label" in notes
    assert result["accuracy"] <= 2 / 3
    assert audits(result).query("row == 81")["given"].tolist() == [""]


def test_all_rows_can_be_audited_with_none_held_out(run, audits, blobs, saved):
    result = run(saved(blobs(["a", "b"] * 30)), "data.test-fraction=0", "sites.count=1", rounds=2)
    assert result["accuracy"] is None
    assert sorted(audits(result)["row"]) == list(range(60))


@pytest.mark.slow
def test_users_names_stay_text(tmp_path, audits, blobs, saved):
    names = ["=1+1", "<b>x</b>", "../x", "@a", "..", "'q"]
    table = blobs(names * 30).assign(site=np.repeat([*names, "/abs", "A/", "a?", "x" * 300], 18))
    out = tmp_path / "deep" / "run"

    settings = saved(table) | {"data.site": "site", "noise.kind": "symmetric"}
    result = fedsift.run(settings, engine="local", rounds=2, out=out, progress=True)

    assert sorted(result["classes"]) == sorted(names)
    assert {site["name"] for site in result["sites"]} == set(table["site"])
    assert set(audits(result)["given"]) == {"'=1+1", "<b>x</b>", "../x", "'@a", "..", "''q"}
    assert len({path.parent.name.lower() for path in out.glob("sites/*/audit.csv")}) == 10
    outside = {path for path in tmp_path.rglob("*") if out not in (path, *path.parents)}
    assert outside == {tmp_path / "rows.csv", tmp_path / "deep"}
    report = (out / "report.html").read_text()
    assert "&lt;b&gt;x&lt;/b&gt;" in report
    assert "<b>" not in report


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.label=lable", "no column 'lable'.*Did you mean 'label'"),
        ("data.label=9", "no column '9' among its 7"),
        ("data.drop=x0,x9", "data.drop: .* no column 'x9'"),
        ("data.drop=1,2,3,4,5,6", "No column is left"),
        ("data.site=label", "the same column"),
        ("data.test=absent.csv", "data.test: found no"),
        ("model.name=cnn", "needs images"),
        ("trainer.augment=crop", "needs images"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, blobs, saved, setting, message):
    with pytest.raises(fedsift.InputError, match=message):
        fedsift.run(saved(blobs(["a", "b"] * 20)), setting, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_folder_that_holds_a_run_is_refused_and_untouched(run):
    out = Path(run(rounds=1)["out"])
    before = {path: path.read_bytes() for path in out.rglob("*.*")}
    with pytest.raises(fedsift.InputError, match="already holds a run"):
        fedsift.run(out=out, seed=1)
    assert {path: path.read_bytes() for path in out.rglob("*.*")} == before
