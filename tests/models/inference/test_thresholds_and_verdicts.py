"""What a practitioner does with the model: probabilities, thresholds, and each site's verdict."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

import fedsift
from fedsift import InputError
from fedsift.cli import app
from fedsift.models.inference.predictions import choose_classes
from fedsift.reports.next_steps import next_steps
from fedsift.reports.noise_wording import is_clean


def page(result, site):
    return Path(result["out"], "sites", site, "audit.html").read_text()


def test_the_table_model_finds_narrow_ranges_in_a_skewed_column(audit):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.lognormal(size=(3000, 4)), columns=list("abcd"))
    labels = (table["a"].rank(pct=True) * 6).astype(int) % 2
    accuracies = [
        audit(table, "sites.count=3", model, label=labels, rounds=20)["accuracy"]
        for model in ("model.name=auto", "model.name=mlp")
    ]
    assert accuracies[0] > max(0.93, accuracies[1] + 0.1)


def test_the_table_model_does_not_diverge_at_sites_of_a_few_wide_rows(audit, shared_data):
    table = pd.read_csv(shared_data / "crowd/music_genre_mturk.csv").drop(columns="id")
    result = audit(table, "audit.alone=false", label="class", site="annotator", rounds=5)
    assert not [note for note in result["notes"] if "diverged" in note]


def test_an_audit_of_the_heart_files_moves_little(audit, shared_data):
    result = audit(shared_data / "tables/heart/*.data", label=14, rounds=None)  # the default
    assert sum(result["bytes"].values()) < 10e6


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


@pytest.mark.parametrize("classes", [[3, 26], [0.5, 2.0], [False, True], ["3", "26"]])
def test_predictions_have_the_labels_type_and_on_request_the_index(audit, blobs, classes):
    table = blobs(classes * 50).set_axis(range(500, 400, -1))
    run = fedsift.load(audit(table, label="label", rounds=8)["out"])
    kept, chances = run.predict(table, keep_index=True), run.predict_proba(table)
    assert (kept["predicted"] == table["label"]).mean() > 0.95
    assert chances.idxmax(axis=1).tolist() == kept["predicted"].tolist()
    assert chances.index.equals(table.index)
    np.testing.assert_allclose(chances.sum(axis=1), 1)
    assert run.predict(table).index.tolist() == kept["row"].tolist() == list(range(100))
    assert "keep_index" in run.predict(table).attrs["notes"][0]


def test_a_class_with_a_threshold_wins_from_there_and_not_below():
    chances = np.array([[0.7, 0.1, 0.2], [0.8, 0.1, 0.1], [0.3, 0.6, 0.1], [0, 0.75, 0.25]])
    assert choose_classes(chances, np.array([np.nan, 0.7, 0.2])).tolist() == [2, 0, 0, 2]


def test_the_command_adds_probabilities_and_takes_thresholds(audit, blobs, tmp_path):
    blobs(["ill", "well"] * 50).to_csv(path := tmp_path / "rows.csv", index=False)
    words = ["predict", audit(path, label="label")["out"], str(path), "--out", f"{tmp_path}/p.csv"]
    CliRunner().invoke(app, [*words, "--probabilities", "--threshold", "ill=0.9"])
    found = pd.read_csv(tmp_path / "p.csv")
    assert list(found) == ["row", "predicted", "confidence", "p_ill", "p_well"]
    assert (found["predicted"] == "ill").equals(found["p_ill"] >= 0.9)
    for word in ("0.9", "sick=0.9", "ill=9"):
        assert isinstance(
            CliRunner().invoke(app, [*words, "--threshold", word]).exception, InputError
        )


def test_federating_helps_a_site_that_has_seen_too_little(audit):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(2150, 4)), columns=list("abcd"))
    table["label"] = (table["a"] * table["b"] > 0) ^ (table["c"] > 0)
    sites = {"large": table[:1000], "other": table[1000:2000], "small": table[2000:]}
    result = audit(sites, "data.test-fraction=0.4", label="label", rounds=20)
    small = result["sites"][-1]
    assert small["accuracy"] > small["accuracy_alone"] + 0.1
    assert small["gain"]["low"] > 0
    assert small["test_rows"] == 60
    assert "Yes: the shared model does better" in page(result, "small")
    assert not list(Path(result["out"]).glob("sites/small/model.*"))
    right = sum(site["accuracy"] * site["test_rows"] for site in result["sites"])
    assert right == pytest.approx(np.trace(result["confusion"]))


def test_a_site_with_a_rule_of_its_own_is_told_and_offered_a_model(audit):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(2400, 3)), columns=list("abc"))
    table = table.assign(site=np.repeat(list("pqrs"), 600))
    table["label"] = table["a"] > np.where(table["site"] == "s", table["b"], 0)
    result = audit(table, label="label", site="site", rounds=15)
    assert [site["adapted"] for site in result["sites"]][-1]
    assert "No: this site's own model does better" in page(result, "s")
    assert any("at s are right, use the adapted" in step for step in next_steps(result))
    own = table[table["site"] == "s"]
    shared, adapted = (
        (fedsift.load(folder).predict(own, keep_index=True)["predicted"] == own["label"]).mean()
        for folder in (result["out"], Path(result["out"], "sites/s"))
    )
    assert adapted > shared + 0.05


def test_sites_are_scored_on_the_truth_where_it_is_known(audit, blobs):
    noise = "noise.kind=symmetric", "noise.sites=1", "noise.rate=0.4", "noise.spread=fixed"
    result = audit(blobs(list("abc") * 200), *noise, label="label", rounds=10)
    assert min(site["accuracy"] for site in result["sites"]) > 0.9
    unmeasured = audit(blobs(list("abc") * 20), "audit.alone=false", label="label")["sites"][0]
    assert (unmeasured["accuracy"], unmeasured["accuracy_alone"]) == (None, None)


def test_pages_lead_with_what_to_do_and_a_clean_site_is_told_so(audit, flipped):
    result = audit(flipped[0], label="label", site="site", rounds=10)
    clean = result["sites"][0]
    assert ("labels look clean" in page(result, "a")) == is_clean(clean, clean["noise"])
    assert "labels look clean" not in page(result, "c")
    assert "flagged labels" in page(result, "c")
    first = next(next_steps(result, "my run"))
    assert first.endswith(". Run: fedsift review 'my run'")
    report = Path(result["out"], "report.html").read_text()
    assert (
        report.index("flagged labels") < report.index("Test accuracy") < report.index("precision")
    )
    assert "share that came true" in report


def test_a_deployment_reports_what_its_simulation_does(audit, flower_apps, clinics):
    simulated = audit(*clinics.values(), label="label")
    keys = "data.label=label", "rounds=3", "strategy.name=sift", "audit.all-rows=true"
    deployed = flower_apps(clinics).run(*keys, "privacy.level=masked")
    assert deployed["model_sha256"] == simulated["model_sha256"]
    assert deployed["roc_auc"] == pytest.approx(simulated["roc_auc"], abs=0.02)
    for key in ("accuracy", "accuracy_alone", "gain"):
        assert [s[key] for s in deployed["sites"]] == [s[key] for s in simulated["sites"]]
    assert json.loads(Path(deployed["out"], "model.json").read_text())["temperature"] == 1
