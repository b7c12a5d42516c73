"""What a whole audit lists and corrects, for each kind of data."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fedsift
from fedsift.cli import main

pytestmark = pytest.mark.slow


def test_each_file_is_a_site_and_every_row_is_listed(tmp_path, flipped, monkeypatch, capsys):
    table, wrong = flipped
    parts = {name: rows.drop(columns="site") for name, rows in table.groupby("site")}
    parts["a"].to_excel(tmp_path / "a.xlsx", index=False)
    parts["b"].iloc[:, ::-1].to_json(tmp_path / "b.jsonl", orient="records", lines=True)
    parts["c"].to_csv(tmp_path / "c.csv", index=False, sep=";", decimal=",", encoding="utf-16")
    monkeypatch.chdir(tmp_path)
    words = "fedsift audit a.xlsx b.jsonl c.csv --label label rounds=5 --out out"
    monkeypatch.setattr(sys, "argv", words.split())

    with pytest.raises(SystemExit, match="0"):
        main()

    run = fedsift.load("out")
    rows = run.audits().sort_values(["site", "row"])
    assert [(s["name"], s["rows"]) for s in run.result["sites"]] == [(n, 120) for n in "abc"]
    assert rows["row"].tolist() == list(range(120)) * 3
    assert (rows["action"] != "keep")[wrong].mean() >= 0.9
    assert set(rows["action"][~wrong]) == {"keep"}
    assert run.result["accuracy"] > 0.85
    a, b, c = run.result["sites"]
    assert max(a["estimated_noise"], b["estimated_noise"]) < 0.03
    assert c["estimated_noise"] == pytest.approx(1 / 6, abs=0.04)
    assert c["confusions"][0] == {
        "probably": "cat",
        "given": "dog",
        "rows": pytest.approx(20, abs=3),
    }
    assert "decimal commas" in capsys.readouterr().out
    again = fedsift.run("out/config.toml", out="again")
    assert again["model_sha256"] == run.result["model_sha256"]


def test_the_corrected_copy_differs_only_in_the_labels_that_were_changed(
    audit, flipped, blobs, saved, by_row
):
    table = pd.concat([flipped[0], blobs(["cat", "dog", "eel"] * 200, seed=1)], ignore_index=True)
    table["site"] = table["site"].fillna("a")  # so that there are clean rows enough for relabels
    table = table.assign(ref=[f"{n:05}" for n in range(960)], note='=1+1, "so"\nthere')
    table.loc[241, "label"] = ""
    source = saved(table)["data.path"]
    before = source.read_bytes()

    result = audit(source, label="label", site="site")

    rows = by_row(result)[240:360]
    expected = pd.read_csv(source, dtype=str, keep_default_na=False)[240:360]
    expected["label"] = rows["suggested"].where(
        rows["action"].isin(["relabel", "fill"]), rows["given"]
    )
    expected["note"] = "'" + expected["note"]
    corrected = pd.read_csv(Path(result["out"], "sites/c/corrected.csv"), dtype=str)
    assert corrected.to_dict("list") == expected.to_dict("list")
    assert corrected["label"][:2].tolist() == ["cat", "dog"]
    assert source.read_bytes() == before


def test_labels_without_any_signal_raise_no_alarm(audit, by_row):
    rng = np.random.default_rng(0)
    result = audit(rng.normal(size=(400, 10)), label=rng.random(400) < 0.15)
    assert (by_row(result)["action"] == "keep").mean() > 0.98


def test_clean_classes_that_overlap_raise_few_alarms(audit, by_row):
    marked = []
    for seed in range(3):
        labels = np.arange(200) % 2
        rows = np.random.default_rng(seed).normal(size=(200, 2)) + np.outer(labels, [2, 0])
        marked += (by_row(audit(rows, label=labels, rounds=1))["action"] == "relabel").tolist()
    assert np.mean(marked) < 0.01


def test_frames_arrays_and_files_give_the_same_model(audit, flipped, saved):
    table, _ = flipped
    rows = table.filter(like="x").to_numpy()
    by_site = {name: part.drop(columns="site") for name, part in table.groupby("site")}
    results = [
        audit(saved(table)["data.path"], label="label", site="site"),
        audit(table.set_axis(table.index[::-1]), label=7, site="site"),
        audit(by_site, label="label"),
        audit(rows, label=table["label"], site=table["site"].tolist()),
    ]
    assert len({result["model_sha256"] for result in results}) == 1
    assert list(table) == [*(f"x{n}" for n in range(6)), "label", "site"]
    with pytest.raises(fedsift.InputError, match="came from Python"):
        audit(Path(results[1]["out"], "config.toml"))
    with pytest.raises(fedsift.InputError, match="3 values, for 360 rows"):
        audit(rows, label=[1, 2, 3])


def test_a_site_of_one_row_and_a_class_of_one_site_keep_their_labels(audit, blobs, by_row):
    table = blobs(["a", "b"] * 50 + ["c"] * 20)
    table["site"] = [f"tiny-{n}" for n in range(10)] + ["x"] * 45 + ["y"] * 65
    table.loc[119, "x0":"x5"] = table.loc[0, "x0":"x5"]
    rows = by_row(audit(table, "data.limit=90", label="label", site="site"))
    assert rows["site"].tolist() == table["site"].tolist()
    assert "relabel" not in set(rows["action"])
    assert rows["suspicion"].idxmax() == 119


@pytest.mark.parametrize("as_table", [False, True])
def test_images_are_audited_and_an_unreadable_one_is_skipped(audit, stripes, as_table, caplog):
    (stripes / "across" / "broken.jpg").write_bytes(b"no image")
    (stripes / "across" / "0.png").rename(stripes / "down" / "stray.png")
    source = stripes
    if as_table:
        paths = [path.relative_to(stripes) for path in sorted(stripes.glob("*/*"))]
        listed = pd.DataFrame({"photo": paths, "kind": [path.parent for path in paths]})
        listed.to_csv(source := stripes / "photos.csv", index=False)

    result = audit(source, label="kind")

    run = fedsift.load(result["out"])
    rows, predicted = run.audits(), run.predict(source)
    assert "1 image(s) cannot be read" in " ".join(result["notes"])
    assert "across/broken.jpg" in caplog.text
    assert len(rows) == len(predicted) - 1 == predicted["predicted"].count() == 60
    assert run.predict(stripes / "down" / "1.png")["predicted"].tolist() == ["down"]
    assert (rows["image"][0], rows["suggested"][0]) == ("down/stray.png", "across")


def test_folders_can_name_the_sites(audit, tmp_path):
    for number in range(16):
        folder = tmp_path / "all" / "xy"[number % 2] / "ab"[number // 8]
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 10 * number).save(folder / f"{number}.png")
    nested = audit(tmp_path / "all", site="clinic")
    apart = audit(tmp_path / "all" / "x", tmp_path / "all" / "y")
    assert [site["name"] for site in nested["sites"] + apart["sites"]] == list("xyxy")


@pytest.mark.parametrize(
    ("files", "label", "site", "left_out"),
    [
        ("tables/heart/*.data", "14", None, ""),
        ("tables/penguins_raw.csv", "Species", "Island", "Sample Number, Individual ID"),
    ],
)
def test_real_tables_raise_few_alarms(audit, shared_data, files, label, site, left_out, by_row):
    result = audit(shared_data / files, label=label, site=site)
    assert (by_row(result)["action"] == "relabel").mean() <= 0.02
    assert (f"identifiers: {left_out}" in json.dumps(result["notes"])) == bool(left_out)
