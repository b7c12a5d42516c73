"""A run's figures on the method's own labels and suspicions, and on what its network memorises."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score

import fedsift
from fedsift import plugin
from fedsift.core.errors import Refusal
from fedsift.core.site import LOSS_SUSPICIONS, SUSPICIONS
from fedsift.deploy.run.scoring_tasks import score
from fedsift.evaluation.method_work import MethodTracker, WrongRows, training_labels
from fedsift.privacy.site_level import bounds_of
from fedsift.reports.summary import headline
from fedsift.store.checkpoint import load_checkpoint
from tests.simulations import simulated

CLASSES = list("abcde")


class AllZero(plugin.Trainer):
    def loss(self, network, batch):
        batch.site.relabel(torch.zeros_like(batch.site.given))
        return self.strategy_loss(network(batch.rows), batch.targets)


class Guessing(plugin.FedAvg):
    def round(self, state, number):
        if number == 2:
            self.suspect_sites({"clean": 1, "noisy": torch.tensor(2), "skewed": 3})
        state, metrics = super().round(state, number)
        return state, metrics | {"bytes": 7}


@pytest.fixture
def table(blobs):
    """Three sites of 100 rows. `noisy` has 40 wrong labels, and `skewed` only two classes."""
    rows = blobs(CLASSES * 40 + list("aaab") * 25)
    rows["site"] = np.repeat(["clean", "noisy", "skewed"], 100)
    rows["truth"] = rows["label"]
    rows.loc[100:139, "label"] = np.roll(CLASSES * 8, 1)
    return rows


@pytest.fixture
def settings(table, blobs):
    test = blobs(CLASSES * 20, seed=1)
    test.loc[:49, "x1"] = 0  # so that the class b is harder
    return {
        "data.path": table,
        "data.test": test.assign(truth=test["label"]),
        "data.label": "label",
        "data.true-label": "truth",
        "data.site": "site",
        "audit.judge": "model",
        "model.hidden": 16,
        "rounds": 3,
    }


def test_a_method_that_ruins_the_labels_is_not_credited_with_the_audits_figures(
    run, settings, table
):
    result = run(settings, {"strategy.name": "fedavg", "trainer.name": AllZero})
    labels = result["labels"]
    is_relabelled = table["label"] != "a"
    is_mended = is_relabelled & (table["truth"] == "a")
    assert labels["wrong_in_training"] == pytest.approx((table["truth"] != "a").mean())
    assert labels["relabelled"] == pytest.approx(is_relabelled.mean())
    assert labels["relabel_precision"] == pytest.approx(is_mended.sum() / is_relabelled.sum())
    assert labels["relabel_recall"] == pytest.approx(is_mended.sum() / 40)
    assert result["suspicion"] == {"row_auroc": None, "site_auroc": None}
    assert dict(headline(result))["Method's labels"].startswith("61.7% of those that it trained on")


def test_fedavg_has_no_relabels_and_its_figures_are_those_of_its_predictions(
    run, metrics, settings, table
):
    result = run(settings, {"strategy.name": Guessing})
    lines = metrics(result)
    labels = result["labels"]
    assert labels["wrong_in_training"] == labels["wrong_before"]
    assert (labels["relabelled"], labels["relabel_precision"], labels["relabel_recall"]) == (
        0,
        None,
        0,
    )
    summary = dict(headline(result))
    assert summary["Method's labels"] == "13.3% of those that it trained on are wrong"
    assert summary["Method's changes"] == "it changed no label"
    assert lines[-1]["labels"].items() <= labels.items()

    model = fedsift.load(result["out"])
    wrong = table.query("label != truth")
    assert labels["memorised"] == np.mean(
        model.predict(wrong)["predicted"].to_numpy() == wrong["label"]
    )
    assert labels["memorised_rows"] == 40

    test = settings["data.test"]
    recalls = (
        (test["label"] == model.predict(test)["predicted"].to_numpy()).groupby(test["label"]).mean()
    )
    expected = pd.crosstab(table["site"], table["truth"], normalize="index") @ recalls
    accuracies = {site["name"]: site["site_accuracy"] for site in result["sites"]}
    assert expected.nunique() > 1
    assert accuracies == pytest.approx(expected.to_dict())
    assert (
        result["worst_site_accuracy"]
        == lines[-1]["worst_site_accuracy"]
        == min(accuracies.values())
    )

    assert [line["suspicion"]["site_auroc"] for line in lines] == [None, 0.5, 0.5]
    assert [site["suspicion"] for site in result["sites"]] == [1, 2, 3]

    weights = load_file(Path(result["out"], "model.safetensors"))
    model_bytes = sum(tensor.nbytes for tensor in weights.values())
    per_round = pytest.approx({"up": 3 * model_bytes, "down": 3 * model_bytes}, rel=0.01)
    assert [line["bytes"] for line in lines] == [per_round] * 3
    assert lines[0]["strategy_bytes"] == 7


def test_pooled_rows_have_no_worst_site(run, metrics, settings):
    result = run(settings, {"strategy.name": "pooled", "rounds": 1})
    assert result["accuracy"] is not None
    assert result["worst_site_accuracy"] is metrics(result)[0]["worst_site_accuracy"] is None


def test_accuracy_by_site_on_noisy_validation_rows_uses_no_true_label(run, settings, table):
    del settings["data.test"]
    table.loc[:59, "truth"] = "e"
    settings |= {"data.test-fraction": 0, "data.validation-fraction": 0.15}
    result = run(settings, {"strategy.name": "fedavg"})
    confusion = np.array(result["confusion"])
    recalls = confusion.diagonal() / confusion.sum(1)
    assert len(set(recalls)) > 1
    for site in result["sites"]:
        assert site["site_accuracy"] == pytest.approx(np.average(recalls, weights=site["counts"]))


def test_a_network_that_fits_its_wrong_labels_has_memorised_them(run, metrics, settings, table):
    noise = np.random.default_rng(0).normal(size=(300, 40))
    wide = table.join(pd.DataFrame(noise).add_prefix("noise"))
    fitting = {"model.hidden": 64, "trainer.epochs": 60, "rounds": 1, "strategy.name": "solo"}
    del settings["data.test"]
    result = run(settings | {"data.path": wide} | fitting)
    assert result["labels"]["memorised"] > 0.9
    accuracies = {site["name"]: site["site_accuracy"] for site in result["sites"]}
    assert result["worst_site_accuracy"] == accuracies["noisy"] < accuracies["clean"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "offers"),
    [
        ("strategy.name=fedcova", "row site"),
        ("strategy.name=fedcova-plus strategy.correct-every=2", "row"),
        ("strategy.name=sift", "row"),
        ("strategy.name=fedcorr", "row site"),
        ("strategy.name=fednoro", "site"),
        ("strategy.name=fedned", "site"),
        ("strategy.name=rofl", "row"),
        ("strategy.name=fedgr", "row"),
        ("strategy.name=fedavg trainer.name=coteaching", "row"),
    ],
)
def test_the_built_in_methods_offer_their_suspicions(run, settings, table, method, offers):
    result = run(settings, *method.split(), "trainer.batch-size=25", rounds=5)
    aurocs = {unit: result["suspicion"][f"{unit}_auroc"] for unit in ("row", "site")}
    assert [unit for unit, auroc in aurocs.items() if auroc is not None] == offers.split()
    if "fedned" not in method:  # whose entropies on random rows say little of such small sites
        assert all(aurocs[unit] > 0.8 for unit in offers.split())
    if "row" in offers:
        paths = sorted(Path(result["out"]).glob("sites/*/state.safetensors"))
        states = [load_file(path) for path in paths]
        (key,) = states[0].keys() & {SUSPICIONS, LOSS_SUSPICIONS}
        suspicions = torch.cat([state[key] for state in states])
        expected = roc_auc_score(table["label"] != table["truth"], suspicions)
        assert aurocs["row"] == pytest.approx(expected)


def test_a_trainer_does_not_hide_the_suspicions_of_its_strategy(run, metrics, settings):
    result = run(settings, {"strategy.name": "fedcorr", "trainer.name": "fedlsr"})
    after_stage_1, *later = (line["suspicion"]["row_auroc"] for line in metrics(result))
    assert later == [after_stage_1] * 2


def test_a_trainers_suspicions_are_not_ranked_together_with_its_strategys(settings):
    truths = simulated(settings).scorer.truths
    perfect = {name: torch.from_numpy(truth.is_wrong).float() for name, truth in truths.items()}
    states = {name: {LOSS_SUSPICIONS: -scores} for name, scores in perfect.items()}
    tracker = MethodTracker(truths)
    assert tracker.figures({}, lambda name, _: states[name])["row_auroc"] == (0, 300)
    states["noisy"][SUSPICIONS] = perfect["noisy"]
    assert tracker.figures({"noisy": 1}, lambda name, _: states[name])["row_auroc"] == (1, 100)


def test_a_deployed_site_withholds_the_memorisation_of_very_few_rows(flower_apps, table, tmp_path):
    table.loc[:1, "label"] = "e"
    files = {}
    for name, rows in table.groupby("site"):
        files[name] = tmp_path / f"{name}.csv"
        rows.drop(columns="site").to_csv(files[name], index=False)
    settings = {"data.label": "label", "data.true-label": "truth", "data.test-fraction": 0}
    settings |= {"strategy.name": "fedavg", "rounds": 1, "audit.judge": "model"}
    labels = flower_apps(files).run(settings)["labels"]
    assert labels["wrong_before"] == pytest.approx(42 / 300)
    assert labels["memorised_rows"] == 40


def test_a_site_does_not_send_its_scores_under_differential_privacy():
    with pytest.raises(Refusal):
        bounds_of(score)


def test_the_sample_of_wrong_rows_is_small_and_fixed(blobs):
    settings = {"data.path": blobs(CLASSES * 200), "data.label": "label", "sites.count": 20}
    simulation = simulated(settings | {"noise.kind": "flip", "noise.rate": 0.5})
    truths = simulation.scorer.truths
    sample = WrongRows.sample(truths, simulation.config)
    assert len(sample.labels) == len(sample.features) == 100 < len(WrongRows.all(truths).labels)
    assert all(truths[name].is_wrong[rows].all() for name, rows in sample.rows.items())
    again = WrongRows.sample(dict(reversed(truths.items())), simulation.config)
    assert np.array_equal(again.features, sample.features)

    # To relabel a row with NO_LABEL leaves it to train on its given label.
    truth = next(iter(truths.values()))
    state = {"labels": torch.full(truth.training_labels.shape, plugin.NO_LABEL)}
    assert np.array_equal(training_labels(truth, state), truth.training_labels)


def test_quick_rounds_share_checkpoints_and_resume_with_the_same_figures(
    run, metrics, settings, tmp_path, monkeypatch
):
    monkeypatch.setattr("fedsift.server.rounds._MAX_UNSAVED_SHARE", 0.4)
    monkeypatch.setattr("fedsift.server.rounds._MAX_UNSAVED_SECONDS", np.inf)
    settings |= {"strategy.name": Guessing, "trainer.name": "coteaching", "rounds": 8}

    def interrupt(line):
        if line["round"] == 6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fedsift.run(settings, engine="local", out=tmp_path, on_round=interrupt)
    assert load_checkpoint(tmp_path / "checkpoint.safetensors")["metrics"].count("\n") == 4
    resumed = fedsift.run(settings, engine="local", out=tmp_path, resume=True)
    straight = run(settings)
    for line, expected in zip(metrics(resumed), metrics(straight), strict=True):
        assert line | {"seconds": 0} == expected | {"seconds": 0}
    for key in ("model_sha256", "labels", "suspicion", "sites"):
        assert resumed[key] == straight[key]


def test_a_graph_is_scored_on_the_nodes_that_its_sites_predict(run, graph):
    settings = graph | {"trainer.name": "pta", "noise.kind": "flip", "noise.rate": 0.4, "rounds": 2}
    result = run(settings)
    scorer = simulated(settings).scorer
    is_memorised = []
    for site in result["sites"]:
        predicted = load_file(Path(result["out"], site["folder"], "state.safetensors"))["predicted"]
        test_labels = scorer.test_nodes[site["name"]]
        is_right = (predicted.numpy() == test_labels)[test_labels != plugin.NO_LABEL]
        has_enough_test_rows = len(is_right) >= 20
        assert (site["site_accuracy"] == pytest.approx(is_right.mean())) == has_enough_test_rows
        truth = scorer.truths[site["name"]]
        is_memorised += (predicted.numpy() == truth.training_labels)[truth.is_wrong].tolist()
    assert result["labels"]["memorised"] == pytest.approx(np.mean(is_memorised))
