"""The kernel judge learns from all sites' rows, but no label sways its own score."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from sklearn.metrics import roc_auc_score

import fedsift
from fedsift.auditing.stages import leave_one_out
from fedsift.auditing.tasks import judge
from fedsift.auditing.tasks.site_regression import FITTED
from fedsift.privacy import hiding


@pytest.mark.slow
def test_no_label_sways_its_own_rows_scores(audit, blobs, monkeypatch):
    """At small sites with many columns, the network memorises. The judge must not."""
    rng, seen = np.random.default_rng(0), {}
    table = blobs(["a", "b"] * 30).join(pd.DataFrame(rng.normal(size=(60, 80))).add_prefix("n"))
    table["site"] = np.repeat(["p", "q"], 30)
    # All labels together choose among the regressions, so leave no choice.
    monkeypatch.setattr(judge, "MIN_RELIABILITY_SPREAD", np.inf)
    monkeypatch.setattr(leave_one_out, "fit_blend", lambda inner: (np.array([0.5, 0.5]), 1.0))
    monkeypatch.setattr(leave_one_out, "PENALTIES", np.array([0.003]))
    monkeypatch.setattr(hiding, "jitter", lambda *_: 0)
    for label in "ab":
        table.loc[0, "label"] = label
        settings = "data.test-fraction=0", "strategy.name=fedcova", "model.dim=8"
        result = audit(table, *settings, label="label", site="site", rounds=40)
        assert fedsift.load(result["out"]).predict(table[:1])["predicted"][0] == label
        seen[label] = load_file(Path(result["out"], "sites/p/state.safetensors"))[FITTED][0]
    np.testing.assert_allclose(seen["a"], seen["b"], atol=1 / 60)  # its part in the labels' shares


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(600,), (580, 20), (120,) * 5])
def test_curves_are_found_however_the_rows_are_shared(audit, sizes):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rows := rng.normal(size=(600, 3))).add_prefix("x")
    table["truth"] = rows[:, 0] * rows[:, 1] > 0
    table["label"] = table["truth"] ^ (rng.random(600) < 0.15)
    table["site"] = np.repeat(np.arange(len(sizes)), sizes)
    result = audit(table, "data.true-label=truth", label="label", site="site", rounds=1)
    assert result["audit"]["auroc"] > 0.88  # a linear judge gets 0.5
    assert result["exchanges"] <= 15 + 2  # with a round of the network, and its validation


@pytest.mark.slow
def test_rows_that_are_like_no_other_do_not_spoil_the_judge(audit, blobs):
    table = blobs(list("abc") * 100).join(pd.DataFrame(np.eye(300, 12)).add_prefix("lone"))
    table["truth"] = table["label"]
    table.loc[20::5, "label"] = table["label"].shift(1)
    result = audit(table, "data.true-label=truth", "sites.count=5", label="label", rounds=1)
    assert result["audit"]["auroc"] > 0.99
    for path in Path(result["out"]).glob("sites/*/state.safetensors"):
        assert np.abs(load_file(path)[FITTED]).max() < 3


def test_a_graphs_labels_are_judged_with_its_edges(audit, planted, tmp_path, by_row):
    graph, wrong = planted(), np.arange(300) < 45
    np.savez(tmp_path / "graph.npz", **graph | {"labels": (graph["labels"] + wrong) % 3})
    result = audit(tmp_path / "graph.npz", "sites.count=1", rounds=1)
    assert roc_auc_score(wrong, by_row(result)["suspicion"]) > 0.95


@pytest.mark.slow
def test_free_text_alone_is_learned_from(audit, by_row):
    rng = np.random.default_rng(0)
    topics = [["goal", "match", "team", "coach"], ["oven", "flour", "bake", "dough"]]
    truth, wrong = np.arange(200) % 2, np.arange(200) < 20
    text = [f"note {n}: the {' and '.join(rng.choice(topics[t], 3))}" for n, t in enumerate(truth)]
    result = audit(pd.DataFrame({"text": text}), label=truth ^ wrong, rounds=8)
    assert roc_auc_score(wrong, by_row(result)["suspicion"]) > 0.98
    new = pd.DataFrame({"text": ["What a goal by the team", "Bake the dough"]})
    assert fedsift.load(result["out"]).predict(new)["predicted"].tolist() == [0, 1]
