"""Sift, the default for tables: its targets, its linear model and its network."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import fedsift
from fedsift.auditing.stages.calibration import TEMPERATURES
from fedsift.client.node import Node
from fedsift.config.parse import parse
from fedsift.config.sources import gather
from fedsift.sim.simulation import simulate
from fedsift.strategies.sift import network

SMALL = "strategy.name=sift", "model.hidden=32", "rounds=6"


def believed(result, site):
    return load_file(Path(result["out"], "sites", site, "state.safetensors"))["believed"]


@pytest.fixture
def table(blobs):
    """Three sites, all of which give 30% of their rows one of the other two classes."""
    table = blobs(list("abc") * 150).assign(site=np.repeat(list("xyz"), 150))
    rows = np.arange(450)
    other = np.array(list("abc"))[(rows + 1 + rows // 10 % 2 * (rows > 20)) % 3]
    return table.assign(truth=table["label"], label=table["label"].mask(rows % 10 < 3, other))


@pytest.mark.slow
def test_it_learns_and_ranks_where_no_site_is_clean(run):
    noisy = "noise.sites=1", "noise.rate=0.7", "sites.count=4", "rounds=8"
    sift, fedavg = (run(*noisy, f"strategy.name={name}") for name in ("sift", "fedavg"))
    assert sift["accuracy"] > fedavg["accuracy"] + 0.05
    assert sift["audit"]["auroc"] > 0.9


@pytest.mark.slow
def test_fitting_again_mends_more_of_the_targets(run, monkeypatch):
    def right():
        result = run(*SMALL, "rounds=1", "noise.kind=instance", "noise.sites=1", "noise.rate=0.45")
        simulation = simulate(parse(gather(Path(result["out"], "config.toml"))))
        truths = simulation.scorer.truths
        return sum((believed(result, s).argmax(1) == truths[s].labels).sum() for s in truths)

    refined = right()
    monkeypatch.setattr("fedsift.strategies.sift.strategy.REFITS", 0)
    assert refined > right()


@pytest.mark.slow
def test_a_habit_that_all_sites_share_is_ranked_first_but_not_claimed(audit, table):
    habit = table["truth"].map({"a": "b", "b": "c", "c": "a"})
    table["label"] = table["truth"].mask(table.index % 10 < 3, habit)
    result = audit(table, "data.true-label=truth", label="label", site="site")
    assert result["strategy"] == "sift"
    assert result["accuracy"] > 0.8
    assert result["audit"]["auroc"] > 0.95
    assert result["noise"]["estimate"] is None


@pytest.mark.slow
def test_the_labels_of_test_rows_are_audited_but_not_learned_from(audit, table, monkeypatch):
    settings = {"label": "label", "site": "site", "model": {"hidden": 32}}
    table = table.drop(columns="truth")
    first, begin = audit(table, **settings), Node.__init__

    def rolled(data):
        held = np.arange(len(data.evidence))[:, None] >= len(data.evidence) - data.held
        return replace(data, evidence=np.where(held, np.roll(data.evidence, 1, 1), data.evidence))

    def with_other_test_labels(node, config, spec, sites, *rest):
        begin(node, config, spec, {name: rolled(data) for name, data in sites.items()}, *rest)

    monkeypatch.setattr(Node, "__init__", with_other_test_labels)
    second = audit(table, **settings)
    assert first["model_sha256"] == second["model_sha256"]
    assert first["sites"][0]["agreement"] > second["sites"][0]["agreement"]


@pytest.mark.slow
def test_decided_labels_and_those_that_nobody_can_check_are_trained_on(audit, table, tmp_path):
    table = table.drop(columns="truth")
    table.loc[2:11:3, "label"] = "only here"
    (tmp_path / "audit.csv").write_text("row,given,suggested,decision\n0,b,a,keep\n")
    settings = f"data.decisions={tmp_path}", "data.test-fraction=0"
    rows = believed(audit(table, *settings, label="label", site="site"), "x")
    assert rows[[0, 2]].tolist() == [[0, 1, 0, 0], [0, 0, 0, 1]]
    assert rows[12, 0] > 0.75  # labelled b as row 0 is, and not decided


def test_with_too_few_labels_to_judge_it_trains_on_them_as_given(run, blobs, saved):
    result = run(saved(blobs(list("ab") * 4)), *SMALL, "sites.count=2", "data.test-fraction=0")
    assert "sift trained on the labels as given: fewer than 10" in " ".join(result["notes"])
    assert "relabel" not in set(fedsift.load(result["out"]).audits()["action"])


@pytest.mark.slow
def test_another_loss_trains_on_the_new_labels(audit, table):
    settings = "trainer.name=gce", "data.true-label=truth", "data.test-fraction=0"
    result = audit(table, *SMALL, *settings, label="label", site="site")
    labels = load_file(Path(result["out"], "sites/x/state.safetensors"))["labels"]
    assert (labels == np.arange(150) % 3).mean() > 0.95


def patients(rows, offsets, curved=False, seed=0):
    """Sites whose risks differ by `offsets`, for reasons that no column shows."""
    rng = np.random.default_rng(seed)
    columns = rng.normal(size=(rows, 4))
    sites = np.arange(rows) % len(offsets)
    signal = 4 * columns[:, 0] * columns[:, 1] if curved else 1.5 * columns[:, 0]
    risk = expit(signal + np.array(offsets)[sites])
    table = pd.DataFrame(columns.round(3)).add_prefix("x")
    return table.assign(site=[f"s{n}" for n in sites], ill=rng.random(rows) < risk), risk


@pytest.mark.slow
def test_a_linear_table_takes_fifteen_exchanges_and_keeps_each_sites_risk(audit):
    offsets = [-3, -1, 0.5]
    result = audit(patients(3000, offsets)[0], label="ill", site="site")
    assert (result["exchanges"], result["rounds"]) == (15, 1)
    assert not any(site["noisier"] or site["noise"]["low"] for site in result["sites"])

    new, risk = patients(3000, offsets, seed=1)
    run = fedsift.load(result["out"])
    assert np.abs(run.predict_proba(new)[True] - risk).mean() < 0.025
    without_site = run.predict_proba(new.drop(columns="site"))[True]
    assert without_site.mean() == pytest.approx(risk.mean(), abs=0.04)


@pytest.mark.slow
def test_the_network_is_added_where_there_are_curves(audit):
    result = audit(patients(2000, [0, 0], curved=True)[0], label="ill", site="site", rounds=15)
    assert result["rounds"] == 15
    assert result["roc_auc"] > 0.85  # a linear model gets 0.5


@pytest.mark.slow
def test_a_network_that_has_not_learned_does_not_spoil_the_linear_model(audit, monkeypatch):
    table, _ = patients(2000, [0, 0])
    linear = audit(table, label="ill", site="site")
    monkeypatch.setattr("fedsift.strategies.sift.strategy.MIN_CURVE_GAIN", -np.inf)
    both = audit(table, "trainer.learning-rate=1e-9", label="ill", site="site")
    assert both["rounds"] == 3
    assert both["roc_auc"] > linear["roc_auc"] - 0.005


@pytest.mark.slow
def test_copies_with_opposite_labels_are_for_review_in_an_audit_and_in_a_check(
    audit, blobs, by_row
):
    table = blobs(list("abcdef") * 150)
    copies = table[:120].assign(label=np.roll(table["label"][:120], 1))
    table = pd.concat([table, copies], ignore_index=True)
    result = audit(table, "sites.count=1", label="label")
    checked = fedsift.load(result["out"]).check(table).set_index("row").sort_index()
    for rows in (by_row(result), checked):
        assert set(rows["action"][:120]) == set(rows["action"][900:]) == {"review"}


@pytest.mark.slow
def test_a_check_claims_no_noise_in_clean_rows_whose_classes_overlap(audit):
    table, _ = patients(2000, [-1, -1])
    table["ill"] ^= np.random.default_rng(2).random(2000) < 0.1
    run = fedsift.load(audit(table, label="ill", site="site")["out"])
    checked = run.check(patients(2000, [-1, -1], seed=1)[0])
    assert checked.attrs["noise"] == {"estimate": None, "low": 0, "high": None, "basis": "visible"}
    assert "relabel" not in set(checked["action"])


@pytest.mark.slow
def test_a_check_fills_nothing_by_a_model_that_has_not_learned(audit):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(1200, 4))).add_prefix("x")
    table["label"] = rng.choice(["a", "b", ""], 1200, p=[0.65, 0.3, 0.05])
    run = fedsift.load(audit(table[:600], label="label")["out"])
    assert set(run.check(table[600:])["action"]) == {"keep", "review"}


@pytest.mark.parametrize(("gain", "share"), [(0.4, 0), (50, 1)])
def test_the_network_gets_a_share_only_on_clear_evidence(gain, share):
    losses = -gain * network.NETWORK_SHARES[:, None] + np.zeros(len(TEMPERATURES))
    assert network.best_blend(losses) == (share, 1)


@pytest.mark.slow
def test_an_audit_of_the_heart_files_moves_little(audit, shared_data):
    result = audit(shared_data / "tables/heart/*.data", label=14, rounds=None)  # the default
    assert sum(result["bytes"].values()) < 10e6


@pytest.mark.slow
@pytest.mark.parametrize("flipped", [0.1, 0.2])
def test_a_rare_class_is_ranked_well_and_rid_of_some_of_its_flips(audit, shared_data, flipped):
    """Flips everywhere look like a risk that all rows share, so not all can be taken out."""
    table = pd.read_csv(shared_data / "tables/mammography.csv")
    truth = table.pop("label") == "calcification"
    labels = truth ^ (np.random.default_rng(0).random(len(table)) < flipped)
    run = fedsift.load(audit(table, "sites.count=5", label=labels, rounds=15)["out"])
    risks = run.predict_proba(table)[True]
    assert roc_auc_score(truth, risks) > 0.85
    assert truth.mean() - 0.015 < risks.mean() < labels.mean()
