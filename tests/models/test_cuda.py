"""The CUDA path, on a pretend device and, where there is one, on a real GPU."""

import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from typer.testing import CliRunner

import fedsift
from fedsift import InputError, apps
from fedsift.cli import app
from fedsift.config.parse import parse
from fedsift.config.registry import STRATEGIES
from fedsift.deploy.setup.creation import create
from fedsift.estimators import Sift
from fedsift.methods.fedcova import coding_rate
from fedsift.models import device
from tests.pretend_cuda import pretend_cuda

REAL = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
SMALL = {"rounds": 2, "sites.count": 3, "data.limit": 120, "model.hidden": 16}
MANY = SMALL | {"sites.count": 32, "sites.partition": "iid", "data.limit": 128, "rounds": 1}
MANY |= {"audit.judge": "model", "audit.alone": False, "trainer.augment": "none"}
CASES = {name: SMALL | {"strategy.name": name} for name in STRATEGIES.built_in if name != "ridge"}
CASES |= {name: SMALL | {"trainer.name": name} for name in ("gce", "sce", "mixup", "coteaching")}
CASES |= {
    "fedcova": SMALL | {"rounds": 4, "strategy.correct-start": 0.25, "strategy.guard": False},
    "fedcova-plus": CASES["fedcova-plus"] | {"rounds": 4, "strategy.correct-every": 2},
    "fedcorr": CASES["fedcorr"] | {"rounds": 6},
    "fedned": CASES["fedned"] | {"rounds": 5, "strategy.uncertainty": 1},
    "fedgr": CASES["fedgr"] | {"rounds": 5},
    "fedelc": SMALL | {"strategy.name": "fedelc", "rounds": 3},
    "fedlsr": SMALL | {"trainer.name": "fedlsr"},
    "fixmatch": SMALL | {"trainer.name": "fixmatch", "noise.kind": "missing"},
    "labelprop": SMALL | {"trainer.name": "labelprop", "noise.kind": "missing"},
    "proden": SMALL | {"trainer.name": "proden", "noise.kind": "candidates"},
    "eac": SMALL | {"model.name": "cnn", "trainer.name": "eac", "trainer.optimizer": "adam"},
    "cnn": SMALL | {"model.name": "cnn", "trainer.augment": "crop-flip"},
    "resnet6": SMALL | {"model.name": "resnet6", "strategy.name": "fedcova-plus", "rounds": 3},
    "clex": SMALL | {"model.name": "cnn", "trainer.name": "clex", "trainer.optimizer": "adam"},
    "resnet18": SMALL | {"model.name": "resnet18", "rounds": 1, "data.limit": 30},
    "mixed precision": SMALL | {"model.name": "cnn", "precision": "mixed"},
    "fedavg in cohorts": MANY | {"strategy.name": "fedavg"},
    "fedcova in cohorts": MANY | {"trainer.optimizer": "adam"},
}
GRAPH_TRAINERS = ["mlp", "sgc", "appnp", "dagnn"]
EVERY_CASE = [*CASES, "mixed", "ridge", "graph", *GRAPH_TRAINERS, "table", "table in cohorts"]


@pytest.fixture
def case(request, ways, graph, blobs, saved):
    table = saved(blobs(list("abc") * 64), "own.csv") | {"strategy.name": "sift", "rounds": 2}
    cases = {name: graph | {"trainer.name": name, "rounds": 2} for name in GRAPH_TRAINERS}
    cases["table"] = table | {"sites.count": 2, "audit.all-rows": True}
    cases["table in cohorts"] = table | {"sites.count": 32, "audit.alone": False, "rounds": 1}
    return (CASES | ways | cases)[request.param]


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.slow
@pytest.mark.parametrize("case", EVERY_CASE, indirect=True)
def test_the_pretend_device_gives_the_cpus_very_result(run, audits, case, monkeypatch):
    # The two forms of the loss round differently, so both devices must take the same one.
    monkeypatch.setattr(coding_rate, "should_avoid_syncs", lambda _: True)
    on_cpu = run(case, device="cpu")
    with pretend_cuda() as pretend:
        on_gpu = run(case)
    assert pretend.calls > 50
    assert (on_gpu["notes"], on_gpu["model_sha256"]) == (on_cpu["notes"], on_cpu["model_sha256"])
    assert audits(on_gpu).equals(audits(on_cpu))
    assert not torch.are_deterministic_algorithms_enabled()


@REAL
@pytest.mark.parametrize("case", EVERY_CASE, indirect=True)
def test_a_real_gpu_repeats_and_agrees_with_the_cpu(run, case):
    first, second, on_cpu = (run(case, device=name) for name in ("cuda", "cuda", "cpu"))
    assert first["model_sha256"] == second["model_sha256"]
    assert not [note for note in first["notes"] if "left out" in note]
    assert first["accuracy"] == pytest.approx(on_cpu["accuracy"], abs=0.1)


IMAGES = SMALL | {"audit.judge": "model", "trainer.augment": "crop-flip", "trainer.epochs": 1}


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fedcova", "fedavg", "fedcova-plus"])
@pytest.mark.parametrize("model", ["cnn", "resnet6"])
def test_a_step_never_waits_for_the_gpu(run, strategy, model):
    def waits(epochs):
        with pretend_cuda() as pretend:
            run(IMAGES, {"model.name": model, "strategy.name": strategy, "trainer.epochs": epochs})
        return pretend.waits

    assert waits(epochs=3) == waits(epochs=1) > 0


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fedcova", "fedavg", "fedcova-plus"])
def test_a_round_brings_back_one_sum_and_waits_a_few_times_for_each_site(run, strategy):
    site_count = 6
    settings = IMAGES | {"model.name": "cnn", "strategy.name": strategy, "sites.count": site_count}
    counts = []
    for rounds in (1, 2):
        with pretend_cuda() as pretend:
            out = run(settings, rounds=rounds)["out"]
        counts.append(np.array([pretend.waits, pretend.values_to_host]))
    waits, values = counts[1] - counts[0]
    weights = sum(array.size for array in load_file(Path(out, "model.safetensors")).values())
    assert waits <= 8 * site_count
    assert values < 2 * weights


@REAL
@pytest.mark.parametrize("model", ["mlp", "resnet6", "cnn", "resnet18"])
@pytest.mark.parametrize("strategy", ["fedcova", "fedavg", "fedcova-plus"])
def test_a_real_gpu_learns(run, strategy, model):
    settings = f"strategy.name={strategy} model.name={model} noise.kind=none sites.partition=iid"
    # On a CPU, the slowest pair is FedCova with the CNN, at under 0.8.
    assert run(*settings.split(), device="cuda", rounds=15)["accuracy"] > 0.6


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda there: there + torch.ones(2, 2), "expected one device"),
        (lambda there: there.T.detach().numpy(), "to numpy"),
        (lambda there: torch.ones(2)[there[0] > 0], "indices should be on cpu"),
        (lambda there: there.long() @ there.long(), "integers"),
        (lambda there: there.index_select(0, there[0].long()), "would not repeat"),
        (lambda there: torch.conv2d(there[None, None], there[None, None]), "TF32"),
    ],
)
def test_the_pretend_device_refuses_what_cuda_would_get_wrong(pretend, wrong, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        wrong(torch.nn.Parameter(torch.ones(2, 2)).to("cuda"))


@pytest.mark.slow
def test_a_stored_model_serves_on_either_device(audit, blobs):
    table = blobs(list("abc") * 30)
    out = audit(table, label="label", device="cpu")["out"]
    with pretend_cuda() as pretend:
        expected = fedsift.load(out, device="cpu").predict_proba(table)
        assert not pretend.calls
        stored = fedsift.load(out)
        assert stored.predict_proba(table).equals(expected)
        assert len(stored.check(table)) == len(table)
        rows, labels = table.drop(columns="label").to_numpy(), table["label"]
        assert (Sift(rounds=8).fit(rows, labels).predict(rows) == labels).mean() > 0.9
    assert pretend.calls


def test_cuda_is_refused_where_there_is_none(run, no_gpu, blobs, saved):
    with pytest.raises(InputError, match="no CUDA device"):
        run(device="cuda")
    settings = saved(blobs(list("ab") * 20))
    words = ["predict", run(settings, rounds=1)["out"], str(settings["data.path"]), "--device"]
    assert CliRunner().invoke(app, [*words, "cpu"]).exit_code == 0
    assert "no CUDA device" in str(CliRunner().invoke(app, [*words, "cuda"]).exception)
    assert "not 'gpu'" in str(CliRunner().invoke(app, [*words, "gpu"]).exception)


def test_a_card_that_pytorch_has_no_code_for_is_passed_over_with_a_warning(
    run, blobs, saved, monkeypatch, caplog
):
    def ones(*sizes, device=None, real=torch.ones, **more):
        if device == "cuda":
            raise RuntimeError("CUDA error: no kernel image is available\nCompile with ...")
        return real(*sizes, device=device, **more)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", ones)
    out = run(saved(table := blobs(list("ab") * 20)), rounds=1)["out"]
    assert len(fedsift.load(out).predict(table)) == 40
    assert caplog.text.count("The CPU is used, as PyTorch cannot compute on this GPU") == 2
    with pytest.raises(InputError, match=r"no kernel image is available\)\. Use device=cpu"):
        run(device="cuda")


@pytest.mark.slow
def test_flowers_nodes_without_a_gpu_serve_a_server_with_one(run, flower_apps, monkeypatch, caplog):
    def without_gpu(message, context, client_app=apps.client_app):
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: False)
            return client_app(message, context)

    monkeypatch.setattr(apps, "client_app", without_gpu)
    with pretend_cuda():
        result = flower_apps().run(SMALL)
    assert tomllib.loads(Path(result["out"], "config.toml").read_text())["device"] == "cuda"
    assert result["model_sha256"] == run(SMALL, device="cpu")["model_sha256"]
    assert "this node uses its CPU" in caplog.text


@pytest.mark.slow
def test_a_gpu_simulations_config_deploys_on_cpus_and_on_gpus(run, flower_apps, clinics, tmp_path):
    settings = {"data.path": list(clinics.values()), "data.label": "label", "rounds": 2}
    with pretend_cuda():
        simulated = run(settings, "strategy.name=sift")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        create([f"{simulated['out']}/config.toml"], None, [], None, tmp_path / "out")
        config = {"config": tmp_path / "out/server/run.toml"}
        on_cpus = flower_apps(clinics).run(config)
    with pretend_cuda() as pretend:
        on_gpus = flower_apps(clinics).run(config)
    assert pretend.calls > 50
    assert on_cpus["model_sha256"] == on_gpus["model_sha256"] == simulated["model_sha256"]


@pytest.mark.parametrize(("native", "precision"), [(True, "mixed"), (False, "full")])
def test_a_node_that_lacks_the_gpu_does_not_emulate_its_bfloat16(
    no_gpu, monkeypatch, native, precision
):
    monkeypatch.setattr(device, "has_bfloat16", lambda name: native)
    own = device.with_local_device(parse({"device": "cuda", "precision": "mixed"}))
    assert (own.device, own.precision) == ("cpu", precision)
