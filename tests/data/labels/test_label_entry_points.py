"""Labels mean the same wherever they come in, and corrected.csv loses none that may be right."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

import fedsift
from fedsift import InputError
from fedsift.config.parse import parse
from fedsift.reports.summary import headline
from fedsift.reviewing.corrected_table import CorrectedTable
from fedsift.reviewing.review import Review
from fedsift.sim.simulation import simulate


def corrected_labels(result):
    """Return the labels of all sites' corrected.csv, in the order of the column x5."""
    paths = Path(result["out"]).glob("sites/*/corrected.csv")
    rows = pd.concat(pd.read_csv(path, dtype={"label": str}, na_filter=False) for path in paths)
    return rows.sort_values("x5")["label"].tolist()


@pytest.fixture
def table(blobs):
    """Three classes at two sites, with rising x5."""
    rows = blobs(["cat", "dog", "eel"] * 40)
    return rows.assign(x5=np.sort(rows["x5"]) + np.arange(120) / 1000, site=["a"] * 60 + ["b"] * 60)


def write_labels(path, labels):
    """Save numbers as the labels of a file of any kind. Return the settings that read it."""
    features = np.random.default_rng(0).normal(size=(len(labels), 2))
    frame = pd.DataFrame(features, columns=["u", "v"]).assign(label=labels)
    writers = {
        ".csv": lambda: frame.to_csv(path, index=False),
        ".jsonl": lambda: frame.to_json(path, orient="records", lines=True),
        ".parquet": lambda: frame.to_parquet(path),
        ".mat": lambda: savemat(path, {"X": features, "label": labels}),
        ".npz": lambda: np.savez(path, x=features, label=labels, edges=[[0, 1], [1, 2], [2, 3]]),
    }
    writers[path.suffix]()
    return {"data.path": str(path), "data.label": "label", "sites.count": 2}


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet", ".mat", ".npz"])
def test_every_kind_of_file_has_the_same_marks_and_refuses_a_count(tmp_path, suffix):
    settings = write_labels(tmp_path / f"marked{suffix}", np.array([0, 1, 2, -100] * 20))
    simulation = simulate(parse(settings))
    assert simulation.spec.classes == ["0", "1", "2"]
    assert any("'-100' (20 rows)" in note for note in simulation.notes)
    assert simulate(parse(settings | {"data.missing": "2"})).spec.classes == ["-100", "0", "1"]

    days = np.random.default_rng(0).geometric(0.2, 1000)
    with pytest.raises(InputError, match="count or a measurement"):
        simulate(parse(write_labels(tmp_path / f"days{suffix}", days)))


@pytest.mark.slow
def test_minus_100_is_no_label_in_arrays_test_rows_and_checked_rows(audit, table):
    rows, labels = table.iloc[:, :5].to_numpy(), np.arange(120) % 3
    labels[::4] = -100
    result = audit(rows, label=labels, data={"test": (rows[:40] + 0.1, labels[:40])})
    assert result["classes"] == ["0", "1", "2"]
    assert "10 test rows have no single label and are not scored." in result["notes"]
    assert result["accuracy"] > 0.9
    new = pd.DataFrame(rows, columns=["x1", "x2", "x3", "x4", "x5"]).assign(label=labels)
    checked = fedsift.load(result["out"]).check(new).set_index("row").sort_index()
    assert (checked["given"] == "").tolist() == (labels == -100).tolist()


@pytest.mark.slow
def test_deployed_sites_agree_on_a_mark_and_keep_it(flower_apps, table, tmp_path):
    table["label"] = np.where(np.arange(120) % 10 == 0, -100, np.arange(120) % 3)
    paths = {name: tmp_path / f"{name}.csv" for name in "abc"}
    for number, path in enumerate(paths.values()):
        table.drop(columns="site")[40 * number : 40 * number + 40].to_csv(path, index=False)
    apps = flower_apps(paths)
    result = apps.run("data.label=label", "rounds=2", "strategy.name=sift", "audit.all-rows=true")
    assert result["classes"] == ["0", "1", "2"]
    assert sum(site["fill"] for site in result["sites"]) > 6
    written = pd.concat(map(pd.read_csv, apps.folder.glob("*/runs/main/corrected.csv")))
    assert (written["label"] == -100).sum() == 12


@pytest.mark.slow
@pytest.mark.parametrize("name", ["NA", "-1"])
def test_a_mark_that_might_be_a_class_is_filled_only_when_the_user_names_it(audit, table, name):
    table.loc[:9, "label"] = [name] * 8 + ["?", ""]
    result = audit(table, label="label", site="site")
    assert corrected_labels(result)[:10] == [name] * 8 + ["eel", "cat"]
    assert any(f"keeps {name!r}" in note and "data.missing" in note for note in result["notes"])

    named = audit(table, label="label", site="site", data={"missing": [name, "?"]})
    assert corrected_labels(named)[:9] == ["cat", "dog", "eel"] * 3


@pytest.mark.slow
def test_tags_are_kept_and_the_summary_says_what_was_assumed(audit, table):
    tags = ["cat|dog", "dog|eel", "eel|cat|dog"]
    table.loc[:2, "label"] = tags
    result = audit(table, label="label", site="site")
    assert corrected_labels(result)[:3] == tags
    assert dict(headline(result))["Sets of labels"] == (
        "3 rows have several; exactly one of each was taken to be true. "
        "Accuracy is only on test rows with a single label"
    )
    files = CorrectedTable(Review(Path(result["out"])).sites).files()
    assert any(b"eel|cat|dog" in content for name, content in files if "corrected" in name)
    assert any("corrected.csv keeps the lists" in note for note in result["notes"])

    candidates = audit(table, label="label", site="site", data={"candidates": "|"})
    assert corrected_labels(candidates)[:3] == ["cat", "dog", "eel"]


@pytest.mark.slow
def test_a_multi_hot_matrix_is_kept(audit, table):
    matrix = np.eye(3, dtype=int)[np.arange(120) % 3]
    matrix[0, 1] = 1
    result = audit(table.drop(columns="label"), label=matrix, site="site")
    assert result["label_sets"] == 1
    assert corrected_labels(result)[:2] == ["1|1|0", "0|1|0"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"label": [{"value": "cat", "user": "ann"}]}, "records"),
        ({"label": {"choices": ["cat", "dog"]}}, "holds a record"),
        ({"label": "cat", "answer": "reject"}, "says reject in 1 row,"),
    ],
)
def test_an_annotation_tools_export_is_refused_for_what_it_holds(tmp_path, record, message):
    plain = [
        {"x": n, "label": name, "answer": "accept"} for n, name in enumerate(["cat", "dog"] * 9)
    ]
    path = tmp_path / "export.jsonl"
    path.write_text("\n".join(map(json.dumps, [*plain, {"x": 0} | record])))
    with pytest.raises(InputError, match=message):
        simulate(parse({"data.path": str(path), "data.label": "label"}))


@pytest.mark.slow
def test_a_note_on_an_unlearned_model_counts_what_was_marked(audit):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(300, 4))).add_prefix("x")
    rows["label"] = rng.choice(["a", "b", ""], 300)
    result = audit(rows, "audit.judge=model", "strategy.name=fedavg", label="label")
    fills = sum(site["fill"] for site in result["sites"])
    (note,) = (note for note in result["notes"] if "no better than chance" in note)
    assert fills
    assert f"{fills} labels were filled in" in note
