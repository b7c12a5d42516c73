"""FedCova from end to end: its accuracy, its schedule and its ablations."""

from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.serverapp.strategy import Strategy as FlowerStrategy
from safetensors.torch import load_file

from fedsift.client.node import Node
from fedsift.config.parse import parse
from fedsift.config.strategies import FedCovaSettings
from fedsift.core.strategy import from_record, to_record
from fedsift.core.tensors import strip_prefix
from fedsift.engines.worker import Worker
from fedsift.methods.fedcova.covariance import Moments
from fedsift.models.device import repeatable
from fedsift.models.networks.network import Network, infer, state_of
from fedsift.runtime.federation import GridFederation
from fedsift.runtime.grid import WorkerGrid
from fedsift.runtime.transport import Transport
from fedsift.sim.simulation import simulate
from fedsift.store.run_folder import RunFolder
from fedsift.strategies.fedcova.strategy import FedCova

SMALL = {"rounds": 4, "sites.count": 3, "data.limit": 300}


@pytest.mark.slow
def test_fedcova_beats_fedavg_on_the_demo_and_mends_most_labels(run):
    fedcova, fedavg = run(), run("strategy.name=fedavg")
    assert fedcova["accuracy"] > max(0.93, fedavg["accuracy"] + 0.02)
    assert fedcova["labels"]["wrong_after"] < fedcova["labels"]["wrong_before"] / 3
    assert fedcova["audit"]["auroc"] > 0.97
    bounds, true = np.array([[s["noise"]["low"], s["wrong_before"]] for s in fedcova["sites"]]).T
    assert (bounds <= true).all()
    assert np.corrcoef(bounds, true)[0, 1] > 0.9


@pytest.mark.slow
def test_clean_labels_are_left_alone(run, audits):
    corrected = run("noise.kind=none", rounds=15)
    plain = run("noise.kind=none", "strategy.corrector=false", rounds=15)
    assert (audits(corrected)["action"] == "relabel").mean() < 0.005
    assert corrected["accuracy"] >= plain["accuracy"] - 0.003


@pytest.mark.slow
def test_a_model_that_has_not_learned_relabels_nothing(run, audits, metrics, blobs, saved):
    table = blobs(list("abcde") * 600)
    table["label"] = np.random.default_rng(0).permutation(table["label"])

    result = run(saved(table), "sites.count=5", "audit.judge=model", rounds=4)

    assert set(audits(result)["action"]) == {"keep"}
    assert "no better than chance" in result["notes"][-1]
    assert [line["correcting_sites"] for line in metrics(result)[1:3]] == [0, 0]


def under_flowers_loop(settings, folder):
    """Return the strategy after `Strategy.start`, Flower's result, and the simulation."""
    simulation = simulate(parse(settings))
    config, spec = simulation.config, simulation.spec
    worker = Worker(config.flat(), spec, simulation.sites, folder)
    grid = WorkerGrid([lambda message: lambda: worker.handle(message)])
    strategy = FedCova(config, spec, GridFederation(Transport(grid), simulation.stats))
    assert isinstance(strategy, FlowerStrategy)
    with repeatable():
        first = to_record(state_of(Network(spec.architecture)))
        return strategy, strategy.start(grid, first, num_rounds=config.rounds), simulation


def test_a_round_of_fedcova_gets_the_pooled_covariances(tmp_path):
    strategy, outcome, simulation = under_flowers_loop(SMALL | {"rounds": 1}, tmp_path)
    assert outcome.train_metrics_clientapp[1]["rows"] == 300
    features, evidence = (
        torch.tensor(np.concatenate([getattr(site, name) for site in simulation.sites.values()]))
        for name in ("features", "evidence")
    )
    pooled = Moments.of(infer(Network(simulation.spec.architecture), features), evidence.float())
    torch.testing.assert_close(strategy.flower_state.moments.covariances(), pooled.covariances())
    torch.testing.assert_close(strategy.flower_state.anchors, pooled.covariances())


@pytest.mark.slow
def test_flowers_own_loop_runs_fedcova_with_its_corrector_as_ours_does(run, tmp_path):
    settings = {"rounds": 10, "sites.count": 5}
    _, outcome, simulation = under_flowers_loop(settings, tmp_path)
    lines = outcome.train_metrics_clientapp
    assert [lines[round].get("correcting_sites") for round in (3, 4, 9)] == [None, 3, 3]
    ours = strip_prefix("network", load_file(Path(run(settings)["out"], "model.safetensors")))
    torch.testing.assert_close(from_record(outcome.arrays), ours, rtol=0, atol=0)

    folder, before, after = RunFolder(tmp_path, list(simulation.sites)), 0, 0
    for site, truth in simulation.scorer.truths.items():
        given = truth.evidence.argmax(1)
        before += (given != truth.labels).sum()
        after += (
            np.asarray(folder.site(site).load_state().get("labels", given)) != truth.labels
        ).sum()
    assert after < before / 2


def test_the_schedule_scales_to_the_rounds():
    settings = FedCovaSettings(correct_start=0.42, corrections=10)
    assert sorted(settings.correction_rounds(500)) == list(range(210, 500, 29))
    assert settings.correction_rounds(4) == {2, 3}
    assert FedCovaSettings(corrector=False).correction_rounds(500) == set()


@pytest.mark.slow
def test_each_ablation_gives_a_model_of_its_own(run):
    changes = "corrector=false tolerance=0 means=true alpha=1 classifier=gaussian anchor=0"
    changes += " temperature=1 guard=false"
    results = [run(SMALL), *(run(SMALL, f"strategy.{change}") for change in changes.split())]
    assert len({result["model_sha256"] for result in results}) == len(results)
    assert min(result["accuracy"] for result in results) > 0.4


@pytest.mark.slow
def test_only_a_share_of_the_sites_trains(run, metrics):
    result = run("sites.fraction=0.3", rounds=8)
    lines = metrics(result)
    assert {line["sites"] for line in lines} == {3}
    assert len({line["rows"] for line in lines}) > 4
    assert result["accuracy"] > 0.75


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fedcova", "fedavg"])
def test_a_class_that_one_site_holds_keeps_its_labels(run, audits, blobs, saved, strategy):
    table = blobs(["a", "b"] * 150).assign(site=np.repeat(["p", "q", "r"], 100))
    table.loc[:19:2, "label"] = "only here"  # rows that look just like class a

    result = run(saved(table), "data.site=site", f"strategy.name={strategy}", rounds=8)

    rows = audits(result)
    assert "relabel" not in set(rows.loc[rows["given"] == "only here", "action"])
    assert rows["suspicion"].between(0, 1).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["candidates", "missing"])
@pytest.mark.parametrize("strategy", ["fedcova", "fedavg"])
def test_open_labels_are_trained_around_and_filled(run, audits, strategy, kind):
    noise = {"kind": kind, "rate": 0.3, "sites": 1}
    result = run(f"strategy.name={strategy}", "sites.partition=iid", noise=noise, rounds=15)
    filled = audits(result).query("action == 'fill'")
    assert result["labels"]["filled_right"] > 0.8
    assert result["labels"]["missing" if kind == "missing" else "ambiguous"] > 0.2
    for given, suggested in zip(filled["given"], filled["suggested"], strict=True):
        assert given == "" or suggested in given.split("|")


def test_fedcova_samples_its_covariances_only_between_corrections(run, monkeypatch):
    described = {}

    def counted(features, memberships, means=False, of=Moments.of):
        described.setdefault(rounds[-1], []).append(len(features))
        return of(features, memberships, means)

    rounds, serve = [None], Node.serve
    monkeypatch.setattr(Moments, "of", counted)
    monkeypatch.setattr(Node, "serve", lambda n, c: rounds.append((c.task, c.round)) or serve(n, c))
    settings = "sites.count=2 sites.partition=iid noise.kind=none model.dim=10 strategy.sample=1"
    assert run(*settings.split(), "strategy.corrections=1", rounds=5)["accuracy"] > 0.9
    assert [described["train", r] for r in (1, 2, 3)] == [[320] * 2, [720] * 2, [320] * 2]
    assert described["class_moments", 5] == [720] * 2
