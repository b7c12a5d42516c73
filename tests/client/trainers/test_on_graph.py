"""PTA, its baselines and label propagation on a graph that sites share."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from fedsift import InputError
from fedsift.strategies.stopping import EarlyStopping

PTA = {"trainer.name": "pta", "rounds": 20, "patience": 0}


def model(result):
    return load_file(Path(result["out"], "model.safetensors"))


def soft_labels(result, audits):
    """Return every node's soft label, in the order of the file."""
    soft, rows = np.zeros((300, 3)), audits(result)
    for site in result["sites"]:
        nodes = np.sort(rows.loc[rows["site"] == site["name"], "row"])
        soft[nodes] = load_file(Path(result["out"], site["folder"], "state.safetensors"))["soft"]
    return soft


@pytest.mark.slow
@pytest.mark.parametrize(("trainer", "tolerance"), [("pta", 1e-6), ("labelprop", 5e-3)])
def test_honoured_edges_give_the_pooled_soft_labels(run, audits, graph, trainer, tolerance):
    settings = graph | {"trainer.name": trainer, "sites.partition": "iid", "rounds": 1}
    settings |= {"trainer.warm-up": 1} if trainer == "labelprop" else {}
    pooled, honoured, dropped = (
        soft_labels(run(settings, change), audits)
        for change in ("sites.count=1", "sites.crossing=honour", "sites.crossing=drop")
    )
    np.testing.assert_allclose(honoured, pooled, atol=tolerance)
    assert np.abs(dropped - pooled).max() > 0.1


@pytest.mark.slow
def test_honoured_edges_give_the_pooled_model_and_predictions(run, graph):
    settings = graph | PTA | {"trainer.learning-rate": 0.02}
    pooled, honoured = run(settings, "sites.count=1"), run(settings, "sites.crossing=honour")
    torch.testing.assert_close(model(honoured), model(pooled), atol=1e-3, rtol=0)
    assert honoured["accuracy"] == pooled["accuracy"]


@pytest.mark.slow
def test_propagation_helps_both_in_training_and_in_predicting(run, graph):
    settings = graph | {"sites.count": 1, "rounds": 60}
    blind = run(settings, "trainer.name=mlp")["accuracy"]
    fast = run(settings, "trainer.name=pta", "trainer.fast=true")["accuracy"]
    assert run(settings, "trainer.name=pta")["accuracy"] > max(0.85, fast) >= fast > blind
    for words in ("sgc", "appnp", "dagnn", "pta trainer.form=static", "pta trainer.form=dynamic"):
        assert run(settings, *f"trainer.name={words}".split())["accuracy"] > blind + 0.1, words


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fedavg", "fedcova", "solo"])
def test_auto_picks_pta_and_every_node_is_audited(run, audits, graph, strategy):
    result = run(graph, f"strategy.name={strategy}", rounds=10)
    assert {site["trainer"] for site in result["sites"]} == {"pta"}
    assert result["accuracy"] > 0.7
    assert audits(result)["row"].nunique() == sum(site["rows"] for site in result["sites"]) > 290
    assert run(Path(result["out"], "config.toml"))["model_sha256"] == result["model_sha256"]


@pytest.mark.slow
def test_only_the_training_labels_reach_the_model(run, audits, graph, planted):
    arrays = planted() | {"idx_train": range(30), "idx_val": range(30, 60)}
    settings, hashes = graph | PTA | {"data.labels-per-class": None, "rounds": 3}, set()
    for shift in (0, 1):
        arrays["labels"][30:] = (arrays["labels"][30:] + shift) % 3
        np.savez(graph["data.path"], **arrays)
        result = run(settings)
        hashes.add(result["model_sha256"])
        assert set(audits(result).query("given != ''")["row"]) == set(range(60))
    assert len(hashes) == 1


@pytest.mark.slow
def test_a_run_stops_early_with_its_best_model(run, metrics, graph):
    stopped = run(graph, PTA, "sites.count=1", "trainer.fast=true", rounds=500, patience=5)
    scores = {line["round"]: line["stopping_accuracy"] for line in metrics(stopped)[1:]}
    assert stopped["rounds"] < 200
    # A round scores the weights that it received.
    best = [round - 1 for round, score in scores.items() if score == max(scores.values())]
    shorter = (run(graph, PTA, "sites.count=1", rounds=r)["model_sha256"] for r in best[::-1])
    assert stopped["model_sha256"] in shorter


def test_a_falling_loss_renews_the_patience():
    stopping, waited = EarlyStopping(), []
    for step, (right, loss) in enumerate([(5, 9), (4, 9), (4, 8), (4, 8), (4, 8)]):
        scores = SimpleNamespace(stopping_rows=9, stopping_right=right, stopping_loss=loss)
        stopping = stopping.after({"step": step}, scores, patience=2)
        waited.append(stopping.waited)
    assert (waited, stopping.outdone, stopping.weights) == ([0, 1, 0, 1, 2], True, {"step": 0})


@pytest.mark.slow
def test_a_node_table_without_features_is_labelled_by_walks(run, audits, saved, tmp_path):
    nodes = pd.DataFrame({"id": list("abcdefghi"), "label": ["x", *[""] * 4, "y", "", "", ""]})
    (tmp_path / "edges.txt").write_text("a b\nb c\nc d\nd e\ne f\ng h\n")  # i is isolated
    settings = saved(nodes) | {"data.edges": tmp_path / "edges.txt", "sites.count": 1}

    result = run(settings, "strategy.name=fedavg", rounds=2)

    rows = audits(result).sort_values("row")
    assert result["sites"][0]["no_evidence"] == 3
    assert "".join(rows["suggested"][1:5]) == "xxyy"
    assert rows["action"].tolist()[1:] == ["fill"] * 4 + ["keep"] + ["review"] * 3
    assert rows["confidence"].between(0.5, 1).all()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("trainer.name=appnp sites.crossing=honour", "needs pta at every site"),
        ("strategy.name=solo sites.crossing=honour", "solo makes none"),
        ("trainer.name=dagnn model.name=shallow", "needs model.name=gated"),
        ("data.split=0", "has no splits of its own"),
    ],
)
def test_what_does_not_fit_a_graph_is_refused(run, graph, words, message):
    with pytest.raises(InputError, match=message):
        run(graph, *words.split())


@pytest.mark.slow
def test_pta_on_a_real_graph(run, shared_data):
    result = run(PTA, f"data.path={shared_data}/graphs/citeseer.npz", "sites.count=1", rounds=50)
    assert result["sites"][0]["rows"] == 2110
    assert result["accuracy"] > 0.68


def test_a_hub_that_outweighs_its_sites_rows_is_a_sound_reply(run, tmp_path):
    edges = np.column_stack([np.zeros(60, int), np.arange(1, 61)])
    labels = np.append(-1, np.arange(60) % 2)
    np.savez(tmp_path / "star.npz", edges=edges, features=np.eye(61), labels=labels)
    settings = {"data.path": tmp_path / "star.npz", "data.test-fraction": 0, "sites.count": 1}
    result = run(settings, "trainer.name=pta", "strategy.name=fedcova", rounds=1)
    assert "left out" not in " ".join(result["notes"])
