"""What a deployed site's run folder holds in the end, and what can be done with it."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from flwr.app import Message
from rich.console import Console
from typer.testing import CliRunner

import fedsift
from fedsift import InputError
from fedsift.cli import app
from fedsift.console.closing import print_summary
from fedsift.core.decisions import DROPPED
from fedsift.deploy.run.handover import Handover, SiteModel
from fedsift.messages import Reply, pack_request
from fedsift.models.inference.predictor import read_weights
from fedsift.reviewing.review import Review
from fedsift.store.handover_file import read_handover

pytestmark = pytest.mark.slow

SHORT = {"data.label": "label", "rounds": 2, "model.hidden": 8, "privacy.level": "masked"}
SIFT = SHORT | {"strategy.name": "sift", "audit.all-rows": True}


@pytest.fixture
def sites(tmp_path):
    """Save three sites whose classes overlap, in mixes that call for offsets."""
    rng = np.random.default_rng(0)
    paths = {}
    for name, share in {"north": 0.15, "south": 0.85, "west": 0.7}.items():
        is_ill = rng.random(70) < share
        table = pd.DataFrame(rng.normal(size=(70, 3)) + 0.6 * is_ill[:, None]).add_prefix("x")
        paths[name] = tmp_path / f"{name}.csv"
        table.round(3).assign(label=np.where(is_ill, "ill", "well")).to_csv(
            paths[name], index=False
        )
    return paths


def at(deployed, site):
    return deployed.folder / site / "runs/main"


def stored_spec(folder):
    return json.loads((folder / "model.json").read_text())


def assert_predicts_as_the_server(deployed, site, rows):
    """The server knows a site's rows by their file's name. A site needs no name."""
    renamed = shutil.copy(rows, deployed.folder / "new.csv")
    own = fedsift.load(at(deployed, site)).predict_proba(renamed)
    assert own.equals(fedsift.load(deployed.out).predict_proba(rows))


def ask(deployed, call):
    message = Message(call.to_record(), 2, "query")
    return Reply.from_record(deployed.send(deployed.nodes[0], message)().content)


def test_a_site_has_the_model_and_its_own_figures_and_nothing_of_the_others(flower_apps, sites):
    result = (deployed := flower_apps(sites)).run(SIFT)
    folder = at(deployed, "north")
    run = fedsift.load(folder)
    offsets = stored_spec(deployed.out)["site_offsets"]

    assert list(offsets) == list(sites)
    assert all(offsets["north"] + offsets["south"])
    assert stored_spec(folder)["site_offsets"] == {"north": offsets["north"]}
    for file in folder.rglob("*.*"):
        text = file.read_bytes().decode("latin-1")
        assert not re.search(r"\b(south|west)\b", text), file
        assert str(offsets["south"][0]) not in text, file
    last_calls = [call for call, _ in deployed.heard if call.task in ("score_curves", "finish")]
    assert str(offsets["south"][0]) not in json.dumps([call.fields for call in last_calls])
    assert [bool(call.arrays) for call in last_calls] == [True] * 3 + [False] * 3

    (own,) = run.result["sites"]
    for figure in ("name", "rows", "counts", "relabel", "review", "noise"):
        assert own[figure] == result["sites"][0][figure]
    assert 0 < run.result["scored_rows"] < result["scored_rows"]
    assert run.result["model_learned"] == result["model_learned"]

    for site, rows in sites.items():
        assert_predicts_as_the_server(deployed, site, rows)
    rows = sites["north"]
    assert run.check(rows).equals(fedsift.load(deployed.out).check(rows))
    assert np.array_equal(run.embed(rows), fedsift.load(deployed.out).embed(rows))
    assert set(run.audits()["site"]) == {"north"}

    assert "offsets" not in " ".join(run.export(deployed.folder / "model.onnx"))
    session = onnxruntime.InferenceSession(deployed.folder / "model.onnx")
    table = pd.read_csv(rows)
    inputs = {each.name: table[each.name].to_numpy() for each in session.get_inputs()}
    np.testing.assert_allclose(session.run(None, inputs)[0], run.predict_proba(table), atol=1e-5)

    Review(folder).decide([0], DROPPED)
    assert CliRunner().invoke(app, ["report", str(folder)]).output == f"{folder / 'audit.html'}\n"
    assert fedsift.load(folder).result["decisions"]["dropped"] == 1
    assert len(run.corrected()) == 69


@pytest.mark.parametrize(
    "settings",
    [
        "strategy.name=fedcova rounds=2",
        "strategy.name=ridge rounds=2 model.hidden=8",
        "strategy.name=fedcova rounds=2 privacy.epsilon=8",
        "privacy.epsilon=8 privacy.unit=row",
    ],
)
def test_every_kind_of_model_reaches_the_sites(flower_apps, clinics, settings):
    public = {"privacy.public": clinics["north"]} if "epsilon" in settings else {}
    result = (deployed := flower_apps(clinics)).run("data.label=label", *settings.split(), public)
    assert read_handover(deployed.out) == list(clinics)
    assert stored_spec(at(deployed, "south"))["model_sha256"] == result["model_sha256"]
    assert_predicts_as_the_server(deployed, "south", clinics["south"])
    assert "relabel" in fedsift.load(at(deployed, "south")).result["sites"][0]
    without_x5 = fedsift.load(at(deployed, "west")).predict(clinics["west"])
    with_empty_x5 = pd.read_csv(clinics["west"]).assign(x5=np.nan)
    assert without_x5.equals(fedsift.load(deployed.out).predict(with_empty_x5))


@pytest.mark.parametrize("first_missed", ["audit", "score_curves"])
def test_a_site_that_was_away_gets_the_model_when_the_finished_run_is_resumed(
    flower_apps, sites, first_missed
):
    deployed = flower_apps(sites)
    missed = {first_missed, "score_curves", "finish"}
    deployed.meddle = lambda call, node: node["site"] == "west" and call.task in missed and "away"
    result = deployed.run(SIFT)
    assert read_handover(deployed.out) == ["north", "south"]
    console = Console(record=True)
    print_summary(console, result, deployed.out)
    summary = console.export_text()
    assert "have not got the model: west." in summary
    assert "fedsift predict runs/main new.csv" in summary
    with pytest.raises(InputError, match=r"holds no (model|finished run)"):
        fedsift.load(at(deployed, "west")).predict(sites["west"])

    deployed.meddle = lambda call, node: None
    deployed.heard.clear()
    pd.read_csv(sites["west"])[5:].to_csv(sites["west"], index=False)  # mended meanwhile
    assert deployed.run("resume=true") == result
    asked = [(call.task, *call.sites) for call, _ in deployed.heard if call.sites]
    assert asked == [("finish", "west")]
    assert list(stored_spec(at(deployed, "west"))["site_offsets"]) in ([], ["west"])
    assert_predicts_as_the_server(deployed, "west", sites["west"])

    deployed.heard.clear()
    deployed.run("resume=true")
    assert not [call for call, _ in deployed.heard if call.sites]


def test_a_folder_of_an_earlier_release_opens_and_keeps_its_adapted_model(flower_apps, sites):
    (deployed := flower_apps(sites)).run(SIFT)
    (deployed.out / "handover.json").unlink()
    for site in sites:
        (at(deployed, site) / "config.toml").unlink()
        (at(deployed, site) / "result.json").unlink()
    for file in at(deployed, "south").glob("model.*"):  # north's stands for an adapted model
        file.unlink()
    adapted = fedsift.load(at(deployed, "north")).predict(sites["north"])
    without_model = fedsift.load(at(deployed, "south"))
    assert len(without_model.audits()) == len(without_model.corrected()) == 70
    with pytest.raises(InputError, match=r"holds no model.*--resume"):
        without_model.predict(sites["south"])

    deployed.run("resume=true")
    assert fedsift.load(at(deployed, "north") / "adapted").predict(sites["north"]).equals(adapted)
    assert_predicts_as_the_server(deployed, "south", sites["south"])


def test_a_site_stores_no_model_but_one_of_the_runs_network(flower_apps, sites):
    (deployed := flower_apps(sites)).run(SHORT, "strategy.name=fedavg")
    folder = at(deployed, "north")
    last = next(c for c, _ in deployed.heard if c.task == "finish" and "north" in c.sites)
    state = read_weights(folder, None)
    before = stored_spec(folder)

    def hand_over(model, card=None, **terms):
        run = json.loads(last.run) | terms
        run["card"] |= card or {}
        fields, arrays, _ = pack_request(Handover(True, model))
        return ask(deployed, replace(last, run=json.dumps(run), fields=fields, arrays=arrays))

    sound = SiteModel(state, 1.0, None)
    foreign_code = {"architecture": before["architecture"] | {"name": "made_up_module:network"}}
    backbone = {"name": "/made/up", "revision": None, "sha256": "0" * 64, "resolution": None}
    for reply, reason in [
        (hand_over(replace(sound, state={"other": torch.zeros(1)})), "not of the run's network"),
        (hand_over(replace(sound, offsets=[1.0])), "not of the run's network"),
        (hand_over(replace(sound, temperature=0.0)), "ValidationError"),
        (hand_over(sound, foreign_code), "only the code that its manifest allows"),
        (hand_over(sound, {"backbone": backbone}), "model.backbone"),
        (hand_over(sound, id="0123abcd"), "no folder of this run"),
    ]:
        assert reason in reply.failures["north"]
    assert stored_spec(folder) == before

    assert not hand_over(sound, {"conventions": {"path": "/made/up"}}).failures
    assert stored_spec(folder)["conventions"] == {}
