"""Sites that train together, against the same sites one by one."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from fedsift.client import cohorts
from fedsift.config.parse import parse
from fedsift.core.site import Site
from fedsift.core.stats import SiteStats
from fedsift.strategies import fedavg

# Sites of many sizes, so that batches and rows are padded.
SMALL = {"strategy.name": "fedavg", "sites.count": 40, "sites.partition": "dirichlet", "rounds": 2}
SMALL |= {"trainer.name": "ce", "trainer.batch-size": 16, "trainer.learning-rate": 0.02}
SMALL |= {"model.hidden": 16, "trainer.weight-decay": 0.1}


@pytest.fixture
def trained(monkeypatch):
    """The sizes of the cohorts that have trained."""
    sizes = []

    def counted(sites, weights):
        result = cohorts.train_cohort(sites, weights)
        sizes.append(len(sites))
        return result

    monkeypatch.setattr(fedavg, "train_cohort", counted)
    return sizes


@pytest.mark.parametrize(
    "more",
    [
        {"trainer.epochs": 2, "sites.dropout": 0.2, "noise.kind": "missing", "noise.rate": 0.3},
        {"trainer.momentum": 0, "noise.kind": "candidates", "noise.rate": 0.2},
    ],
)
def test_a_cohort_trains_as_its_sites_would_alone(run, metrics, trained, monkeypatch, more):
    together = run(SMALL, more)
    assert sum(trained) > 50
    monkeypatch.setattr(cohorts, "LEAST_SITES", 1000)
    trained.clear()
    alone = run(SMALL, more)
    assert not trained

    models = (load_file(f"{each['out']}/model.safetensors") for each in (together, alone))
    torch.testing.assert_close(*models, rtol=1e-4, atol=1e-5)
    for ours, theirs in zip(metrics(together), metrics(alone), strict=True):
        assert (ours["sites"], ours["rows"]) == (theirs["sites"], theirs["rows"])
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-5)


def test_the_number_of_nodes_changes_no_bit(run, flower_apps, trained):
    assert flower_apps().run(SMALL)["model_sha256"] == run(SMALL)["model_sha256"]
    assert trained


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
    formed = cohorts.form_cohorts(parse(plain), members, 784)
    assert [len(cohort) for cohort in formed] == [25] * 4
    assert {name[0] for cohort in formed for name in cohort} == {"s"}
    for unfit in ({"trainer.optimizer": "adam"}, {"model.name": "cnn"}, {"model.twin": True}):
        assert cohorts.form_cohorts(parse(plain | unfit), members, 784) == []
    assert cohorts.form_cohorts(parse(plain), members, 100_000) == []
