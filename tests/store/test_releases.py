"""What earlier releases stored opens, predicts and resumes. releases/write.py wrote the folders."""

import shutil
import tomllib
from contextlib import nullcontext
from pathlib import Path

import pandas as pd
import pytest
import tomli_w
import torch
import yaml
from safetensors.torch import load_file

import fedsift
from benchmarks.attacks import read
from fedsift.config import registry
from fedsift.config.parse import parse
from fedsift.config.sources import gather
from fedsift.core.decisions import DROPPED
from fedsift.core.errors import Refusal
from fedsift.deploy.docker.compose import compose_file
from fedsift.deploy.folder.manifest import Manifest
from fedsift.privacy.gaussian import cost_of
from fedsift.privacy.masks import MaskSpec
from fedsift.reviewing.review import Review
from fedsift.store.migrations import ADDED_AFTER_FIRST_RELEASE, ADDED_AFTER_SECOND_RELEASE
from fedsift.store.site_ledger import SiteLedger
from fedsift.sweeps.output.write import rebuild
from tests.reviewing.states import contents

RELEASES = Path(__file__).parents[1] / "releases"


def stored(pattern):
    paths = sorted(RELEASES.glob(f"*/{pattern}"))
    assert paths
    return pytest.mark.parametrize(
        "folder", paths, indirect=True, ids=lambda path: path.relative_to(RELEASES).as_posix()
    )


@pytest.fixture
def folder(request, tmp_path, monkeypatch):
    """Copy one stored folder into `tmp_path`, beside the rows and the plug-in that it needs."""
    release, *inside = request.param.relative_to(RELEASES).parts
    shutil.copytree(RELEASES / release / "rows", tmp_path / "rows")
    shutil.copytree(request.param, copy := tmp_path.joinpath(*inside))
    for path in filter(Path.is_file, copy.rglob("*")):
        if path.suffix != ".safetensors" and b"@ROOT@" in (content := path.read_bytes()):
            path.write_text(content.decode().replace("@ROOT@", tmp_path.as_posix()))
    monkeypatch.syspath_prepend(tmp_path / "rows")
    registry.installed_plugins.cache_clear()
    yield copy
    registry.installed_plugins.cache_clear()


def assert_same_model(out, expected):
    """Another kind of processor rounds in its own way."""
    found = load_file(Path(out, "model.safetensors"))
    for state in (found, expected := load_file(expected)):
        if "classifier.whiteners" in state:  # whose columns have no sign
            state["classifier.whiteners"] @= state["classifier.whiteners"].mT.clone()
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


@stored("finished/*")
def test_a_finished_run_opens_predicts_and_reports(folder, tmp_path):
    run = fedsift.load(folder)
    predicted = run.predict(tmp_path / "rows/west.csv")
    expected = pd.read_csv(folder / "expected.csv")
    assert predicted["predicted"].tolist() == expected["predicted"].tolist()
    assert predicted["confidence"].tolist() == pytest.approx(expected["confidence"], abs=1e-4)
    assert len(run.audits()) == sum(site["rows"] for site in run.result["sites"])
    assert f"{run.result['accuracy']:.1%}" in rebuild(str(folder)).read_text()
    assert fedsift.run(out=folder, resume=True) == run.result | {"out": str(folder)}


@stored("images")
def test_a_model_with_the_earlier_default_network_predicts_as_it_did(folder, tmp_path):
    assert gather(folder / "config.toml")["model.name"] == "cnn"
    predicted = fedsift.load(folder).predict(tmp_path / "rows/images.npz")
    expected = pd.read_csv(folder / "expected.csv")
    assert predicted["predicted"].astype(int).tolist() == expected["predicted"].tolist()
    assert predicted["confidence"].tolist() == pytest.approx(expected["confidence"], abs=1e-4)


@pytest.mark.slow
@stored("finished/sift")
def test_a_finished_run_checks_new_rows_and_its_audit_files_feed_back(folder, run, tmp_path):
    assert len(fedsift.load(folder).check(tmp_path / "rows/west.csv")) == 40
    rows = pd.read_csv(path := folder / "sites/west/audit.csv", dtype=str)
    rows.assign(decision=["accept", *[""] * 39]).to_csv(path, index=False)
    again = folder / "config.toml", f"data.decisions={folder}"
    decided = fedsift.load(run(*again)["out"]).audits().query("decision != ''")
    expected = [["west", int(rows["row"][0]), rows["suggested"][0]]]
    assert decided[["site", "row", "given"]].to_numpy().tolist() == expected
    pd.read_csv(west := tmp_path / "rows/west.csv")[1:].to_csv(west, index=False)
    if "id" in rows:  # by which the decision follows its row
        moved = fedsift.load(run(*again)["out"]).audits().query("decision != ''")
        assert moved["row"].tolist() == [int(rows["row"][0]) - 1]
    else:
        with pytest.raises(fedsift.InputError, match=r"have moved since|the data now has"):
            run(*again)


@pytest.mark.slow
@stored("finished/*")
def test_a_finished_runs_settings_repeat_it(folder, run):
    result = run(folder / "config.toml")
    if folder.name in ("sift", "fedcova"):  # which correct labels by another noise model now
        assert result["accuracy"] >= fedsift.load(folder).result["accuracy"] - 0.05
    else:
        assert_same_model(result["out"], folder / "model.safetensors")


@pytest.mark.slow
@stored("unfinished/*")
def test_an_unfinished_run_ends_as_its_release_would_end_it(folder, metrics):
    before = (folder / "metrics.jsonl").read_text().splitlines()[0]
    result = fedsift.run(out=folder, resume=True)
    assert (folder / "metrics.jsonl").read_text().startswith(before)  # with its seconds
    assert [line["round"] for line in metrics(result)] == list(range(1, result["rounds"] + 1))
    if "private" in folder.name:  # it has counted the rounds before the pause
        assert result["privacy"]["epsilon"] == pytest.approx(1000)
    elif folder.name == "sift":  # which judges the labels again, and goes on with today's loss
        assert result["accuracy"] > 0.6  # a third is chance
        assert len(list(folder.glob("sites/*/audit.csv"))) == 3
    else:
        assert_same_model(folder, folder / "expected.safetensors")


@pytest.mark.slow
@stored("reviewed")
def test_a_reviewed_run_opens_with_its_decisions_which_feed_a_new_run(folder, audit, tmp_path):
    def decisions(out):
        rows = fedsift.load(out).audits().query("decision != ''")
        return sorted(rows[["site", "row", "decision"]].itertuples(index=False, name=None))

    before, review = decisions(folder), Review(folder)
    assert (len(before), review.figures()["noise"]["basis"]) == (36, "reviewed")
    review.learn()
    result = audit(f"{tmp_path}/rows/*.csv", f"data.decisions={folder}", label="label")
    assert decisions(folder) == decisions(result["out"]) == before


@stored("reviewed")
def test_what_an_earlier_release_learned_stays_when_the_files_are_updated(folder):
    def verdicts():
        rows = fedsift.load(folder).audits().set_index(["site", "row"]).sort_index()
        waiting = rows[rows["decision"] == ""]
        return rows[["decision", "ask", "chance"]], waiting[["suggested", "suspicion", "action"]]

    before = verdicts()
    figures = Review(folder).figures()
    fedsift.review(folder, update=True)
    for old, new in zip(before, verdicts(), strict=True):
        pd.testing.assert_frame_equal(old, new, atol=1e-5)
    result = fedsift.load(folder).result
    assert Review(folder).figures() == figures
    assert (result["noise"], result["decisions"]["total"]) == (figures["noise"], 36)


@stored("finished/*")
def test_opening_a_finished_run_for_review_changes_nothing(folder):
    before = contents(folder)
    has_rows = any(folder.glob("sites/*/review.safetensors"))
    with nullcontext() if has_rows else pytest.raises(fedsift.InputError, match="run it again"):
        fedsift.review(folder, update=True)
    assert contents(folder) == before


@stored("masked")
def test_a_deployed_sites_review_changes_only_its_own_run(folder):
    def others():
        files = filter(Path.is_file, folder.rglob("*"))
        return {path: path.read_bytes() for path in files if path.parent != own}

    own = folder / "north/runs/main"
    before = others()
    with Review(folder / "north") as review:
        review.decide([0], DROPPED)
        assert (own / "review.journal").exists()
    assert pd.read_csv(own / "changes.csv")["action"].tolist().count("drop") == 1
    assert others() == before


@pytest.mark.slow
@stored("audited")
def test_a_run_that_was_killed_and_then_reviewed_resumes_with_its_decisions(folder):
    paths = sorted(folder.glob("sites/*/audit.csv"))
    columns = ["row", "decision", "original", "ask", "chance", "weight"]

    def read_rows(path):
        return pd.read_csv(path, usecols=columns, index_col="row").sort_index()

    before = [read_rows(path) for path in paths]
    fedsift.run(out=folder, resume=True)
    for path, rows in zip(paths, before, strict=True):
        rows["weight"] += 1  # a weight now includes its own row
        pd.testing.assert_frame_equal(read_rows(path), rows)
    assert fedsift.load(folder).result["decisions"]["total"] == 36
    assert [len(pd.read_csv(path.with_name("corrected.csv"))) for path in paths] == [39] * 3


@pytest.mark.slow
@stored("decided")
def test_a_run_whose_rows_are_now_read_differently_begins_again(folder):
    """Its release left the decided test rows out of the audit."""
    result = fedsift.run(out=folder, resume=True)
    assert "began again" in " ".join(result["notes"])
    assert (fedsift.load(folder).audits()["decision"] != "").sum() == 12


@stored("masked")
def test_a_sites_ledger_and_transcript_still_open(folder):
    ledger = SiteLedger(folder / "north/privacy.sqlite")
    assert ledger.booked(but="") == pytest.approx(cost_of(2, 1e-5))
    path = min(folder.glob("north/runs/main/received/*-train.safetensors"))
    used = MaskSpec.model_validate_json(read(path)[0]["masks"])
    with pytest.raises(Refusal, match="used these masks before"):
        ledger.use_masks(used.digest)
    assert ledger.note_question(b"new masks", b"a question", ["north"]) == ["north"]


@stored("deployed")
def test_an_unfinished_deployment_resumes(folder, tmp_path, flower_apps):
    sites = {path.stem: path for path in sorted(tmp_path.glob("rows/*.csv"))}
    result = flower_apps(sites, folder).run("resume=true")
    assert_same_model(result["out"], folder / "expected.safetensors")
    assert len(list(folder.glob("*/runs/main/audit.csv"))) == 3


@pytest.mark.slow
@stored("sweep")
def test_a_sweep_is_reported_and_only_its_new_cells_run(folder, tmp_path):
    before = pd.read_csv(folder / "results.csv")
    assert "median" in rebuild(str(folder)).read_text()
    base = {"engine": "local", "rounds": 4, "model.hidden": 8, "audit.judge": "model"}
    base |= {"data.label": "label", "data.path": f"{tmp_path}/rows/*.csv"}
    plan = {"base": base, "grid": {"strategy.name": ["fedavg", "median", "krum"]}, "seeds": 1}
    listed = fedsift.sweep(plan, out=folder, dry_run=True)
    assert listed["status"].tolist() == ["done", "done", "to run"]
    runs = fedsift.sweep(plan, out=folder)
    assert runs["model_sha256"].tolist()[:2] == before["model_sha256"].tolist()


@stored("deployment")
def test_a_deployments_manifests_still_give_its_services(folder):
    for home in (folder, *folder.glob("sites/*")):
        written = yaml.safe_load((home / "docker-compose.yml").read_text())["services"]
        current = yaml.safe_load(compose_file(Manifest.read(home)))["services"]
        assert written
        for name, service in written.items():
            if name == "superlink":  # fedsift now starts it, and finds its keys by itself
                assert "--keys=/server/keys" in current[name]["command"]
            else:
                assert set(service["command"]) <= set(current[name]["command"])
    settings = tomllib.loads((folder / "server/run.toml").read_text())
    assert parse(gather(folder / "server/run.toml")).rounds == settings["rounds"]


@pytest.mark.slow
def test_a_run_on_text_from_before_the_privacy_keys_resumes_as_it_began(flower_apps, saved):
    """Such a run has hashed all words, and sent its sums without masks."""
    texts = [f"a {name} was seen on day {n % 50}" for n in range(60) for name in ("cat", "dog")]
    settings = saved(pd.DataFrame({"text": texts, "label": ["x", "y"] * 60}))
    settings |= {"data.words": "all", "rounds": 3, "strategy.name": "fedavg", "model.hidden": 8}
    settings |= {"data.copies": "each"}
    straight, paused = flower_apps().run(settings), flower_apps()
    paused.meddle = lambda call, node: call.round == 2 and "it crashed"
    with pytest.raises(fedsift.RunError):
        paused.run(settings)
    path = paused.out / "config.toml"
    stored_settings = tomllib.loads(path.read_text())
    for key in ADDED_AFTER_FIRST_RELEASE | ADDED_AFTER_SECOND_RELEASE:
        section, _, name = key.partition(".")
        del stored_settings[section][name]
    path.write_text(tomli_w.dumps(stored_settings))
    paused.meddle = lambda call, node: None
    resumed = paused.run("resume=true", "privacy.level=auto")
    assert (resumed["model_sha256"], resumed["privacy_level"]) == (straight["model_sha256"], "open")
