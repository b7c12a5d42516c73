"""Networks that are not fedsift's: the user's own, and those of torchvision and timm."""

import sys
from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from typer.testing import CliRunner

import fedsift
from fedsift import InputError
from fedsift.cli import app
from fedsift.config import user_code
from fedsift.config.registry import TRAINERS
from fedsift.deploy.setup.creation import create
from fedsift.models.networks.architecture import Architecture
from fedsift.models.networks.network import Network

SMALL = {"rounds": 2, "data.limit": 120, "sites.count": 2, "sites.partition": "iid"}
MODULE = """from torch import nn

def make(input_shape, outputs):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(16), nn.ReLU(), nn.Linear(16, outputs))

def broken(input_shape, outputs):
    return 1 / 0
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    """It lies in the working directory, and is neither installed nor on the path."""
    (tmp_path / "mine.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("mine", None)


def linear(input_shape, outputs, bias=True):
    network = nn.Sequential(nn.Flatten(), nn.Linear(int(np.prod(input_shape)), outputs, bias))
    network.register_buffer("mask", torch.ones(2, dtype=torch.bool))
    return network


@pytest.mark.slow
@pytest.mark.parametrize(
    "strategy", ["fedcova", "fedavg", "sift", "fedsgd", "rofl", "fedgr", "krum"]
)
def test_a_factory_trains_under_each_kind_of_strategy(run, strategy):
    asked = []

    def factory(input_shape, outputs):
        asked.append((input_shape, outputs))
        return linear(input_shape, outputs)

    result = run(SMALL, {"model.name": factory, "strategy.name": strategy, "sites.count": 4})
    assert set(asked) == {((1, 8, 8), 64 if strategy == "fedcova" else 10)}
    assert not [note for note in result["notes"] if "left out" in note]
    assert "network.backbone.1.weight" in load_file(f"{result['out']}/model.safetensors")


@pytest.mark.slow
def test_a_stored_model_runs_no_code_unless_it_is_named(run, module, blobs, saved, tmp_path):
    rows = saved(table := blobs(list("abc") * 40))
    out = run(rows, "model.name=mine:make", "strategy.name=fedavg", rounds=30)["out"]
    del sys.modules["mine"]
    with pytest.raises(InputError, match="--model mine:make"):
        fedsift.load(out).predict(table)
    assert len(fedsift.load(out).audits()) == 96
    assert "mine" not in sys.modules

    named = fedsift.load(out, model="mine:make")
    assert (named.predict(table)["predicted"] == table["label"]).mean() > 0.9
    passed = fedsift.load(out, model=sys.modules["mine"].make)
    assert passed.predict_proba(table).equals(named.predict_proba(table))
    words = ["export", out, "--out", "model.onnx", "--model", "mine:make"]
    assert CliRunner().invoke(app, words).exit_code == 0
    columns = {name: table[name].to_numpy() for name in table.columns[:-1]}
    exported = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, columns)[0]
    np.testing.assert_allclose(exported, named.predict_proba(table), atol=1e-5)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("mine:broken", r'(?s)mine.py", line 7, in broken.*ZeroDivisionError'),
        ("mine:absent", "cannot load mine:absent"),
        ("absent:make", "must be installed, or in"),
        (lambda shape, outputs: linear(shape, 3), r"gives \[2, 3\], not \[2, 64\]"),
        (lambda shape, outputs: None, "returned a NoneType"),
        (nn.Linear(64, 10), "a function of"),
        ("resnet19", "Did you mean 'resnet18'"),
        ("timm/hf-hub:somebody/model", "is unknown"),
    ],
)
def test_a_bad_network_is_refused_before_anything_is_written(module, tmp_path, model, message):
    with pytest.raises(InputError, match=message):
        fedsift.run(SMALL, {"model.name": model}, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_fedsifts_own_frames_stay_out_of_messages_after_a_rival_is_loaded(module):
    assert TRAINERS["proden"]
    with pytest.raises(InputError, match="must be installed") as refusal:
        user_code.load("model.name", "absent:make")
    assert "Traceback" not in str(refusal.value)


@pytest.mark.parametrize("name", ["resnet34", "resnet50", "squeezenet1_1", "timm/test_vit"])
def test_architectures_go_by_name(name):
    network = Network(Architecture(name, (1, 12, 12), 16, 8, "covariance", 3))
    features = network(torch.randint(255, (2, 1, 12, 12), dtype=torch.uint8))
    assert features.shape == (2, 8)
    assert features.norm(dim=1).tolist() == pytest.approx([1, 1], abs=1e-4)


@pytest.mark.slow
def test_a_librarys_network_starts_from_weights_for_other_classes(run, tmp_path):
    import timm

    start = timm.create_model("test_resnet", num_classes=7).state_dict()
    save_file(start, path := tmp_path / "start.safetensors")
    settings = SMALL | {"model.name": "test_resnet", "model.weights": path, "rounds": 1}
    out = run(settings, "strategy.name=fedavg", "trainer.learning-rate=1e-9")["out"]
    trained = load_file(f"{out}/model.safetensors")
    torch.testing.assert_close(
        trained["network.backbone.net.conv1.0.weight"], start["conv1.0.weight"]
    )
    assert len(fedsift.load(out).predict(np.zeros((2, 8, 8), np.uint8))) == 2


@pytest.mark.slow
def test_a_sweep_tells_factories_apart_and_notices_a_change(tmp_path, no_figures):
    def sweep(*biases, **more):
        factories = [partial(linear, bias=bias) for bias in biases]
        plan = {"base": SMALL | {"engine": "local"}, "grid": {"model.name": factories}}
        return fedsift.sweep(plan, out=tmp_path, **more)

    assert sweep(True, False)["model_sha256"].nunique() == 2
    assert sweep(True, False, dry_run=True)["status"].tolist() == ["done", "done"]
    assert sweep(False, True, dry_run=True)["status"].tolist() == ["to run", "to run"]


@pytest.mark.parametrize("key", ["model.name", "trainer.name", "strategy.name"])
def test_a_deployed_site_imports_only_what_its_manifest_allows(flower_apps, clinics, module, key):
    (deployed := flower_apps(clinics)).nodes[0]["allow"] = "mine:other"
    source = "from fedsift.plugin import *\nclass T(Trainer): loss = None\nclass S(FedAvg): pass\n"
    with open("mine.py", "a") as file:  # noqa: PTH123
        file.write(source)
    name = {"model.name": "mine:make", "trainer.name": "mine:T", "strategy.name": "mine:S"}[key]
    with pytest.raises(InputError, match=f"refuses: it runs only .* and not {name}"):
        deployed.run("data.label=label", {key: name})


@pytest.mark.slow
def test_a_deployment_that_allows_it_gives_its_simulations_model(flower_apps, clinics, module, run):
    settings = "data.label=label", "model.name=mine:make", "rounds=2"
    manifest = create(
        [*map(str, clinics.values()), *settings], None, [], None, clinics["north"].parent / "d"
    )
    assert [site.allow for site in manifest.sites] == [["mine:make"]] * 3
    for node in (deployed := flower_apps(clinics)).nodes:
        node["allow"] = "mine:make"
    simulated = run({"data.path": list(clinics.values())}, *settings)
    assert deployed.run(*settings)["model_sha256"] == simulated["model_sha256"]
