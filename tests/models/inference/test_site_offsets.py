"""A strategy's offsets reach the rows that name their site, and no others."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import fedsift
from fedsift.auditing.tasks.audit import audit as audit_task
from fedsift.strategies.fedavg import FedAvg

SHORT = {"strategy.name": "fedavg", "rounds": 2, "model.hidden": 8, "data.label": "label"}
OFFSETS = {"north": [3.0, -3.0], "7": [-3.0, 3.0]}


@pytest.fixture
def with_offsets(monkeypatch):
    """Have the audit fit `OFFSETS`, and some for a site that a simulation may draw."""
    finish, run_audit = FedAvg.finish, audit_task.run
    offsets = OFFSETS | {"site-0": [9.0, 0.0], "table-0": [9.0, 0.0]}

    def with_given_offsets(context, request):
        given = offsets.get(context.site.name) if request.with_offsets else None
        totals = run_audit(context, request)
        context.totals["offsets"] = given  # a deployed site keeps its own
        return replace(totals, offsets=given)

    monkeypatch.setattr(audit_task, "run", with_given_offsets)
    monkeypatch.setattr(
        FedAvg, "finish", lambda self, state: replace(finish(self, state), calibrated=True)
    )


@pytest.fixture
def table():
    """Only its site tells a row's label."""
    columns = np.random.default_rng(0).normal(size=(200, 2)).round(3)
    table = pd.DataFrame(columns, columns=["age", "dose"])
    return table.assign(label=["no", "yes"] * 100, clinic=["north", "7"] * 100)


def save_by_site(table, folder):
    folder.mkdir()
    paths = {site: folder / f"{site}.csv" for site in OFFSETS}
    for site, rows in table.groupby("clinic"):
        rows.drop(columns="clinic").to_csv(paths[site], index=False)
    return paths


@pytest.mark.slow
def test_rows_get_the_offsets_of_the_site_in_their_column(with_offsets, run, table, tmp_path):
    result = run(SHORT, {"data.path": table, "data.site": "clinic"})
    assert result["accuracy"] == result["roc_auc"] == 1

    finished = fedsift.load(result["out"])
    rows = table[["age", "dose"]][:4]
    plain = finished.predict_proba(rows)
    named = finished.predict_proba(rows.assign(Clinic=[" NORTH", "7.0", None, "east"]))
    added = np.array([*OFFSETS.values(), [0, 0], [0, 0]])
    assert named.to_numpy() == pytest.approx(softmax(np.log(plain.to_numpy()) + added, axis=1))
    assert plain.attrs["notes"] == []
    assert len(named.attrs["notes"]) == 1
    assert "1 row(s): 'east'" in named.attrs["notes"][0]
    assert finished.predict_proba({"north": rows}).equals(plain)

    table.to_csv(tmp_path / "bare.csv", index=False, header=False)
    assert finished.predict(tmp_path / "bare.csv")["predicted"].tolist() == table["label"].tolist()
    checked = finished.check(table)
    assert (checked["suggested"] == checked["given"]).all()
    assert "offsets are left out" in " ".join(finished.export(tmp_path / "model.onnx"))

    path = Path(result["out"], "model.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"site_offsets": {"north": [1]}}))
    with pytest.raises(fedsift.InputError, match="one number for each class"):
        fedsift.load(result["out"]).predict(rows)


@pytest.mark.slow
def test_files_and_keys_name_sites_where_they_did_in_training(with_offsets, run, table, tmp_path):
    paths = save_by_site(table, tmp_path / "train")
    result = run(SHORT, {"data.path": list(paths.values())})
    assert result["accuracy"] == 1

    finished = fedsift.load(result["out"])
    rows = pd.read_csv(paths["7"])
    plain = finished.predict_proba(rows).to_numpy()
    expected = softmax(np.log(plain) + OFFSETS["7"], axis=1)
    assert finished.predict_proba(paths["7"]).to_numpy() == pytest.approx(expected)
    assert finished.predict_proba({"7": rows}).to_numpy() == pytest.approx(expected)
    for unnamed in ([rows], {"east": rows}):
        predicted = finished.predict_proba(unnamed)
        assert predicted.to_numpy() == pytest.approx(plain)
        assert predicted.attrs["notes"] == []


def test_sites_that_were_drawn_at_random_are_never_matched(with_offsets, run, table):
    result = run(SHORT, {"data.path": table.drop(columns="clinic"), "sites.count": 2})
    assert json.loads(Path(result["out"], "model.json").read_text())["site_offsets"] == {}


@pytest.mark.parametrize("own_test_files", [False, True])
def test_a_deployment_is_scored_with_them(
    with_offsets, flower_apps, table, tmp_path, own_test_files
):
    test = {}
    if own_test_files:
        test["data.test"] = list(map(str, save_by_site(table, tmp_path / "test").values()))
    result = flower_apps(save_by_site(table, tmp_path / "train")).run(SHORT, test)
    assert result["accuracy"] == result["roc_auc"] == 1
