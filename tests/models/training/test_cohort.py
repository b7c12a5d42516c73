"""Sites that train together, against the same sites one by one."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from fedsift.client import cohorts
from fedsift.config.parse import parse
from fedsift.core.site import Site
from fedsift.core.stats import SiteStats
from fedsift.models.networks.architecture import Architecture
from fedsift.strategies import fedavg
from fedsift.strategies.fedcova import tasks as fedcova
from fedsift.strategies.sift import network as sift

# Sites of many sizes, so that batches and rows are padded.
SMALL = {"strategy.name": "fedavg", "sites.count": 40, "sites.partition": "dirichlet", "rounds": 2}
SMALL |= {"trainer.name": "ce", "trainer.batch-size": 16, "trainer.learning-rate": 0.02}
SMALL |= {"model.hidden": 16, "trainer.weight-decay": 0.1}


@pytest.fixture
def trained(monkeypatch):
    """The sizes of the cohorts that have trained."""
    sizes = []

    def counted(sites, *more):
        result = cohorts.train_cohort(sites, *more)
        sizes.append(len(sites))
        return result

    for strategy in (fedavg, fedcova, sift):
        monkeypatch.setattr(strategy, "train_cohort", counted)
    return sizes


def with_batch_norm(shape, outputs):
    inner = nn.Linear(8, 8)  # it is used twice
    layers = nn.Flatten(), nn.Linear(64, 8), nn.BatchNorm1d(8), nn.Tanh(), inner, nn.Tanh(), inner
    return nn.Sequential(*layers, nn.Linear(8, outputs))


class Branching(nn.Linear):
    def __init__(self, shape, outputs):
        super().__init__(64, outputs)

    def forward(self, rows):
        scores = super().forward(rows.flatten(1))
        return scores if scores.sum() > 0 else scores + 1  # which vmap cannot batch


EVEN = {"sites.partition": "iid", "trainer.augment": "none"}
FEDCOVA = {"strategy.name": "fedcova", "trainer.name": "cova", "model.dim": 12}
PIECEWISE = {"strategy.name": "sift", "model.name": "piecewise", "model.dropout": 0}
CASES = {
    "missing": {"trainer.epochs": 2, "sites.dropout": 0.2, "noise.kind": "missing"},
    "candidates": {"trainer.momentum": 0, "noise.kind": "candidates", "noise.rate": 0.2},
    "fedcova": FEDCOVA,
    "corrected": FEDCOVA | EVEN | {"rounds": 4, "strategy.guard": False, "strategy.threshold": 0.1},
    "sift": {"strategy.name": "sift"},
    "clipped": EVEN | {"trainer.max-gradient": 0.1},
    "adam": EVEN | {"trainer.optimizer": "adam", "trainer.learning-rate": 1e-4},
    "linear": {"model.name": "linear", "model.dropout": 0},
    "own": EVEN | {"model.name": with_batch_norm},
}


def assert_alike(run, metrics, monkeypatch, trained, *settings):
    together = run(*settings)
    sizes = trained.copy()
    monkeypatch.setattr(cohorts, "MIN_ROUND_SITES", 1000)
    alone = run(*settings)
    assert trained == sizes

    models = [load_file(f"{each['out']}/model.safetensors") for each in (together, alone)]
    for model in models:  # an eigenvector's sign is free
        if (whiteners := model.pop("classifier.whiteners", None)) is not None:
            model["precisions"] = whiteners @ whiteners.mT / whiteners.square().max()
    torch.testing.assert_close(*models, rtol=1e-3, atol=2e-5)
    for ours, theirs in zip(metrics(together), metrics(alone), strict=True):
        for key in ("sites", "rows", "relabelled"):
            assert ours.get(key) == theirs.get(key)
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-4)
    return together


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_cohort_trains_as_its_sites_would_alone(run, metrics, trained, monkeypatch, case):
    result = assert_alike(run, metrics, monkeypatch, trained, SMALL, CASES[case])
    assert sum(size for size in trained if size > 1) > 50
    assert case != "corrected" or any(line.get("relabelled") for line in metrics(result))


@pytest.mark.slow
def test_so_does_one_of_sifts_table_model(run, metrics, trained, monkeypatch, blobs):
    table = {"data.path": blobs(list("abc") * 600), "data.label": "label", "sites.count": 40}
    assert_alike(run, metrics, monkeypatch, trained, table, PIECEWISE, "rounds=2")
    assert sum(trained) > 50


@pytest.mark.slow
def test_a_network_that_cannot_be_batched_trains_site_by_site(run, metrics, trained, monkeypatch):
    assert_alike(run, metrics, monkeypatch, trained, SMALL, EVEN, {"model.name": Branching})
    assert not trained


@pytest.mark.slow
def test_the_number_of_nodes_changes_no_bit(run, flower_apps, trained):
    assert flower_apps().run(SMALL)["model_sha256"] == run(SMALL)["model_sha256"]
    assert trained


@pytest.mark.slow
def test_a_site_that_diverges_spares_its_cohort(run, metrics, monkeypatch):
    def rows(site, sound=Site.rows.fget):
        return sound(site) * (np.nan if site.name == "site-07" else 1 / 255)

    monkeypatch.setattr(Site, "rows", property(rows))
    (line,) = metrics(run(SMALL, "sites.partition=iid", rounds=1))
    assert (line["sites"], list(line["failed"])) == (39, ["site-07"])


def test_cohorts_are_even_and_leave_out_sites_that_cannot_join():
    def member(rows, trainer="ce"):
        return SiteStats(trainer=trainer, rows=rows, labelled=rows)

    members = {f"s{n}": member(50) for n in range(100)}
    members |= {"large": member(5000), "one row": member(1), "other": member(50, "gce")}
    plain = {"strategy.name": "fedavg", "model.name": "mlp", "trainer.augment": "none"}
    network = Architecture("mlp", (784,), 256, 64, "linear", 10)
    light, heavy = {"weight": torch.empty(100, 100)}, {"weight": torch.empty(1000, 1000)}
    formed = cohorts.form_cohorts(parse(plain), network, heavy, members)
    assert [len(cohort) for cohort in formed] == [25] * 4
    assert {name[0] for cohort in formed for name in cohort} == {"s"}

    adam = parse(plain | {"trainer.optimizer": "adam"})  # each site then needs all the weights
    assert cohorts.form_cohorts(adam, network, light, members) == formed
    for weights in (heavy, {"convolution": torch.empty(2, 2, 3, 3)}):
        assert cohorts.form_cohorts(adam, network, weights, members) == []
    for unfit in (replace(network, twin=True), replace(network, shape=(100_000,))):
        assert cohorts.form_cohorts(parse(plain), unfit, light, members) == []
