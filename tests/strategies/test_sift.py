from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import fedsift
from fedsift.auditing.refit import Refit
from fedsift.client.node import Node
from fedsift.config.parse import parse
from fedsift.config.sources import gather
from fedsift.sim.simulation import simulate

SMALL = "strategy.name=sift", "model.hidden=32", "rounds=6"


def believed(result, site):
    return load_file(Path(result["out"], "sites", site, "state.safetensors"))["believed"]


@pytest.fixture
def table(blobs):
    """Three sites, all of which call 30% of each class by the next one's name."""
    table = blobs(list("abc") * 150).assign(site=np.repeat(list("xyz"), 150))
    wrong = np.arange(450) % 10 < 3
    shifted = table["label"].map({"a": "b", "b": "c", "c": "a"})
    return table.assign(truth=table["label"], label=table["label"].mask(wrong, shifted))


def test_it_learns_and_mends_where_no_site_is_clean(run):
    noisy = "noise.sites=1", "noise.rate=0.7", "sites.count=4", "rounds=8"
    sift, fedavg = (run(*noisy, f"strategy.name={name}") for name in ("sift", "fedavg"))
    assert sift["accuracy"] > fedavg["accuracy"] + 0.05
    assert sift["labels"]["wrong_after"] < 0.6 * sift["labels"]["wrong_before"]


def test_fitting_again_mends_more_of_the_targets(run, monkeypatch):
    def right():
        result = run(*SMALL, "rounds=1", "noise.kind=instance", "noise.sites=1", "noise.rate=0.45")
        simulation = simulate(parse(gather(Path(result["out"], "config.toml"))))
        truths = simulation.scorer.truths
        return sum((believed(result, s).argmax(1) == truths[s].labels).sum() for s in truths)

    refined = right()
    monkeypatch.setattr("fedsift.strategies.sift.refine", lambda fitter, judge: Refit(judge))
    assert refined > right()


def test_mistakes_that_all_sites_share_are_found(audit, table):
    result = audit(table, "data.true-label=truth", label="label", site="site")
    assert result["strategy"] == "sift"
    assert result["labels"]["wrong_after"] < 0.05
    assert [s["estimated_noise"] for s in result["sites"]] == pytest.approx([0.3] * 3, abs=0.05)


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
    assert first["sites"][0]["estimated_noise"] != second["sites"][0]["estimated_noise"]


def test_decided_labels_and_those_that_nobody_can_check_are_trained_on(audit, table, tmp_path):
    table = table.drop(columns="truth")
    table.loc[2:11:3, "label"] = "only here"
    (tmp_path / "audit.csv").write_text("row,given,suggested,decision\n0,b,a,keep\n")
    settings = f"data.decisions={tmp_path}", "data.test-fraction=0"
    rows = believed(audit(table, *settings, label="label", site="site"), "x")
    assert rows[[0, 2]].tolist() == [[0, 1, 0, 0], [0, 0, 0, 1]]
    assert rows[12, 0] > 0.9  # labelled b as row 0 is, and not decided


def test_with_too_few_labels_to_judge_it_trains_on_them_as_given(run, blobs, saved):
    result = run(saved(blobs(list("ab") * 4)), *SMALL, "sites.count=2", "data.test-fraction=0")
    assert "sift trained on the labels as given: fewer than 10" in " ".join(result["notes"])
    assert "relabel" not in set(fedsift.load(result["out"]).audits()["action"])


def test_another_loss_trains_on_the_new_labels(audit, table):
    settings = "trainer.name=gce", "data.true-label=truth", "data.test-fraction=0"
    result = audit(table, *SMALL, *settings, label="label", site="site")
    labels = load_file(Path(result["out"], "sites/x/state.safetensors"))["labels"]
    assert (labels == np.arange(150) % 3).mean() > 0.95
