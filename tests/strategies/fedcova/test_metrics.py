"""What each round's line says of FedCova's model and of its corrector."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from fedsift.config.parse import parse
from fedsift.config.strategies import FedCovaSettings
from fedsift.methods.fedcova.covariance import CovarianceClassifier, Moments
from fedsift.sim.simulation import simulate
from fedsift.strategies.fedcova.corrector import Disagreement, choose_sites

PAPER = {"trainer.schedule": "constant", "strategy.temperature": 10, "strategy.guard": False}


@pytest.mark.slow
def test_a_round_is_scored_as_a_run_that_ends_with_it(run, metrics):
    settings = PAPER | {"strategy.corrector": False, "sites.count": 4}
    ends = [run(settings, rounds=rounds) for rounds in (1, 2, 3)]
    assert [line["accuracy"] for line in metrics(ends[-1])] == [end["accuracy"] for end in ends]


@pytest.mark.slow
def test_a_round_whose_covariances_never_came_has_no_accuracy(
    flower_apps, metrics, clinics, tmp_path
):
    deployed = flower_apps(clinics)
    deployed.meddle = lambda call, node: call.round == 2 and "away"
    result = deployed.run("data.label=label", "rounds=3", {"data.test": str(clinics["north"])})
    assert [line["accuracy"] is None for line in metrics(result)] == [True, False, False]


@pytest.mark.slow
def test_a_corrector_that_changes_nothing_says_so(run, metrics):
    result = run(PAPER, seed=1, rounds=4)
    assert {line.get("correcting_sites") for line in metrics(result)} == {None, 0}
    assert any("The corrector changed no label" in note for note in result["notes"])
    assert (
        result["model_sha256"]
        == run(PAPER, "strategy.corrector=false", seed=1, rounds=4)["model_sha256"]
    )


@pytest.mark.slow
def test_the_correctors_relabels_and_their_precision_are_those_at_the_sites(run, metrics):
    settings = {"rounds": 8, "strategy.corrections": 1, "strategy.guard": False}
    result, truths = run(settings), simulate(parse(settings)).scorer.truths
    (line,) = (line for line in metrics(result) if "relabelled" in line)
    right, wrong = [], []
    for name, truth in truths.items():
        given = truth.evidence.argmax(1)
        path = Path(result["out"], "sites", name, "state.safetensors")
        labels = np.asarray(load_file(path).get("labels", given)) if path.exists() else given
        right += (labels == truth.labels)[labels != given].tolist()
        wrong += (labels != truth.labels).tolist()
    assert line["relabelled"] == len(right) > 20
    assert line["relabel_precision"] == pytest.approx(np.mean(right))
    assert result["labels"]["wrong_in_training"] == pytest.approx(np.mean(wrong))


def test_only_the_noisiest_sites_need_be_judged_without_their_own_covariances():
    asked = []

    def ask(sites, external):
        asked.append((sites, external))
        return {site: Disagreement(int(site) / 10, 1, 1 + external) for site in sites}

    assert choose_sites(FedCovaSettings(external=1), list("1234"), ask) == {"3": 1, "4": 2}
    assert asked == [(list("1234"), False), (["4"], True)]


def test_orthogonality_is_one_less_the_cosine_of_the_main_directions():
    features = torch.tensor([[1, 0, 0], [-0.6, 0.8, 0], [0, 0, 1.0]])
    moments = Moments.of(features, torch.eye(3, 4))  # the last class has no rows
    assert CovarianceClassifier.fit(moments, 0.1).orthogonality() == pytest.approx(1 - 0.6 / 3)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fedavg", "sift", "fedcorr"])
def test_the_labels_in_training_are_the_methods_and_not_the_audits(run, metrics, strategy):
    result = run({"strategy.name": strategy, "rounds": 15, "sites.count": 5})
    labels = result["labels"]
    assert labels["wrong_in_training"] == metrics(result)[-1]["labels"]["wrong_in_training"]
    if strategy == "fedavg":
        assert labels["wrong_in_training"] == labels["wrong_before"]
    else:
        assert labels["wrong_in_training"] < labels["wrong_before"] - 0.02


def test_without_the_truth_there_is_no_share_of_wrong_labels(run, metrics, blobs, saved):
    assert "labels" not in metrics(run(saved(blobs(list("ab") * 30)), rounds=1))[0]
