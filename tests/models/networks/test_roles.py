"""Networks with tied, frozen, constant and unusually typed tensors, through whole runs."""

import itertools
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import fedsift
from fedsift import RunError

LABELS = np.arange(120) % 3
ROWS = (3 * np.eye(4)[LABELS] + np.random.default_rng(0).normal(size=(120, 4))).astype(np.float32)
QUICK = {"data.path": (ROWS, LABELS), "strategy.name": "fedavg", "rounds": 2, "sites.count": 4}
QUICK |= {"sites.partition": "iid", "audit.judge": "model", "trainer.batch-size": 8}
MASK = nn.Transformer.generate_square_subsequent_mask(3)


class Odd(nn.Module):
    """It holds one tensor of each kind that is not a plain float32 parameter."""

    def __init__(self, shape, outputs):
        super().__init__()
        self.first, self.tied, self.last = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, outputs)
        self.tied.weight = self.first.weight
        self.frozen = nn.Linear(4, 4, bias=False).bfloat16().requires_grad_(False)
        self.frozen.weight.copy_(torch.eye(4))
        self.brain, self.halved = nn.Linear(4, 4).bfloat16(), nn.Linear(4, 4).half()
        self.wide = nn.Linear(4, 4).double()
        self.phase = nn.Parameter(torch.ones(4, dtype=torch.complex64))
        self.table = nn.Embedding(2, 4, sparse=True)
        self.lazy, self.never_called = nn.LazyBatchNorm1d(), nn.LazyLinear(2)
        self.register_buffer("mask", MASK.clone())
        self.register_buffer("flags", torch.tensor([True, False]))
        self.register_buffer("order", torch.tensor([2**60 + 1, 5]))
        self.register_buffer("neighbours", torch.eye(4).to_sparse())
        self.register_buffer("shift", torch.randn(4), persistent=False)
        self.register_buffer("peak", torch.full((4,), -torch.inf))
        self.register_buffer("device_marker", torch.empty(0))
        self.register_buffer("has_trained", torch.tensor(False))

    def forward(self, rows):
        if self.training:
            self.peak = torch.maximum(self.peak, rows.amax(0))
            self.has_trained.fill_(True)
        hidden = self.first(rows) + self.tied(rows) + self.frozen(rows.bfloat16()).float()
        hidden = hidden + self.brain(rows.bfloat16()) + self.halved(rows.half())
        hidden = hidden + self.wide(rows.double()).float() + self.table((rows[:, 0] > 0).long())
        hidden = (self.neighbours @ (hidden * self.phase).real.T).T
        return {"hidden": hidden, "logits": self.last(self.lazy(hidden) + self.shift)}


def stored(result):
    state = load_file(f"{result['out']}/model.safetensors")
    return {name.removeprefix("network.backbone."): tensor for name, tensor in state.items()}


def assert_constants_are_intact(state):
    assert state["frozen.weight"].dtype == torch.bfloat16
    assert state["frozen.weight"].equal(torch.eye(4))
    assert state["mask"].equal(MASK)
    assert state["flags"].tolist() == [True, False]
    assert state["order"].tolist() == [2**60 + 1, 5]
    assert state["tied.weight"].equal(state["first.weight"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        *(f"strategy.name={name}" for name in ("fedcova", "fedsgd", "fedprox", "fedadam", "solo")),
        *(f"strategy.name={name}" for name in ("krum", "fedgr", "fedned", "fednoro", "fedcorr")),
        "trainer.name=coteaching trainer.optimizer=adam trainer.learning-rate=0.01",
        "privacy.level=masked privacy.transcript=true",
    ],
)
def test_every_kind_of_tensor_trains_and_is_stored_whole(run, settings):
    result = run(QUICK, {"model.name": Odd, "seed": 3}, *settings.split())
    assert not [note for note in result["notes"] if "left out" in note]
    assert_constants_are_intact(state := stored(result))
    assert state["has_trained"]
    assert 1 < state["peak"].min() <= state["peak"].max() <= ROWS.max()
    assert not state["phase"].equal(torch.ones(4, dtype=torch.complex64))
    assert (state["halved.weight"].dtype, state["wide.weight"].dtype) == (torch.half, torch.double)


@pytest.mark.slow
def test_a_loaded_model_has_the_random_values_that_are_not_stored(run):
    def shifted(shape, outputs):
        network = nn.Sequential(nn.Linear(4, outputs))
        network.register_buffer("shift", 5 * torch.randn(4), persistent=False)
        network.register_forward_pre_hook(lambda module, inputs: inputs[0] + module.shift)
        return network

    settings = {"model.name": shifted, "seed": 5, "data.test": (ROWS, LABELS), "rounds": 10}
    result = run(QUICK, settings, "trainer.learning-rate=0.02", "noise.kind=none")
    predicted = fedsift.load(result["out"], model=shifted).predict(ROWS)["predicted"]
    assert (predicted == LABELS).mean() == result["accuracy"] > 0.85


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fedavg", "fedcova"])
def test_differential_privacy_adds_no_noise_to_what_never_trains(run, tmp_path, strategy):
    public = pd.DataFrame(ROWS[:60] + 0.1, columns=["x1", "x2", "x3", "x4"])
    public.assign(label=LABELS[:60]).to_csv(tmp_path / "public.csv", index=False)
    private = {"privacy.epsilon": 8, "privacy.public": tmp_path / "public.csv"}
    state = stored(run(QUICK, private, {"model.name": Odd, "strategy.name": strategy}))
    assert_constants_are_intact(state)
    assert state["lazy.num_batches_tracked"] == 0


def two_layers(shape, outputs):
    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, outputs))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    ["strategy.name=fedadam", "strategy.name=fedsgd", "strategy.name=krum", "sites.count=32"],
)
def test_a_layer_trains_under_two_names_as_under_one(run, settings):
    def aliased(shape, outputs):
        network = two_layers(shape, outputs)
        network[1].again = network[0]
        return network

    one, two = (run(QUICK, {"model.name": each}, settings) for each in (two_layers, aliased))
    assert one["bytes"] == two["bytes"]
    assert stored(two)["1.again.weight"].equal(stored(one)["0.weight"])


@pytest.mark.slow
def test_a_cohort_trains_such_a_network_as_its_sites_would(run, monkeypatch):
    class Tracking(nn.Module):
        def __init__(self, shape, outputs):
            super().__init__()
            self.frozen, self.last = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, outputs)
            self.register_buffer("mask", MASK.clone())
            self.register_buffer("mean", torch.zeros(4))

        def forward(self, rows):
            if self.training:
                self.mean = (self.mean + rows.mean(0)) / 2
            return self.last(self.frozen(rows))

    settings = QUICK | {"model.name": Tracking, "sites.count": 32}
    with monkeypatch.context() as patch:
        patch.setattr("fedsift.client.context.TaskContext.fit", None)  # no site trains by itself
        together = stored(run(settings))
    monkeypatch.setattr("fedsift.client.cohorts.MIN_ROUND_SITES", 99)
    torch.testing.assert_close(together, stored(run(settings)))


@pytest.mark.slow
def test_frozen_and_constant_tensors_are_not_sent(run):
    def with_ballast(shape, outputs):
        network = two_layers(shape, outputs)
        network[1].ballast = nn.Linear(100, 100).requires_grad_(False)
        network.register_buffer("table", torch.randn(100, 100))
        return network

    light, heavy = (run(QUICK, {"model.name": each}) for each in (two_layers, with_ballast))
    assert heavy["bytes"] == light["bytes"]
    assert {"1.ballast.weight", "table"} < stored(heavy).keys()


def test_a_layer_that_the_factory_put_in_eval_mode_keeps_its_statistics(run):
    def factory(shape, outputs):
        frozen = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).requires_grad_(False).eval()
        pretrained = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()
        return nn.Sequential(frozen, nn.BatchNorm1d(4).eval(), pretrained, nn.Linear(4, outputs))

    state = stored(run(QUICK, {"model.name": factory}))
    assert not state["0.1.running_mean"].any()
    assert not state["1.running_mean"].any()
    assert state["2.1.running_mean"].all()


def test_a_constant_that_changes_after_all_ends_the_run_with_its_name(run):
    class Rare(nn.Linear):
        def __init__(self, shape, outputs):
            super().__init__(4, outputs)
            self.register_buffer("large_batches", torch.zeros(()))

        def forward(self, rows):
            if self.training and len(rows) > 6:
                self.large_batches += 1
            return super().forward(rows)

    with pytest.raises(RunError, match=r"changed backbone\.large_batches"):
        run(QUICK, {"model.name": Rare})


@pytest.mark.slow
def test_a_network_in_bfloat16_is_exported(run, tmp_path):
    def factory(shape, outputs):
        return two_layers(shape, outputs).bfloat16()

    model = fedsift.load(run(QUICK, {"model.name": factory})["out"], model=factory)
    model.export(tmp_path / "model.onnx")
    exported = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"rows": ROWS})[0]
    np.testing.assert_allclose(exported, model.predict_proba(ROWS), atol=0.03)


@pytest.fixture
def deployed(flower_apps, clinics, monkeypatch):
    """Return a deployment, its settings, and the frozen values that any network has trained on.

    The factory gives other frozen values each time, as one does that reads a site's own file.
    """
    builds, trained_on = itertools.count(1), []

    class Drifting(nn.Linear):
        def __init__(self, shape, outputs):
            super().__init__(shape[0], outputs)
            self.register_buffer("scale", torch.full((500,), next(builds)).bfloat16())

        def forward(self, rows):
            if self.training and len(rows) > 6:  # not in the trial
                trained_on.append(float(self.scale[0]))
            return super().forward(rows * self.scale[0].float() / 10)

    monkeypatch.setattr(sys.modules[__name__], "Drifting", Drifting, raising=False)
    apps, name = flower_apps(clinics), f"{__name__}:Drifting"
    for node in apps.nodes:
        node["allow"] = name
    settings = {"data.label": "label", "model.name": name, "strategy.name": "fedavg", "rounds": 3}
    return apps, settings | {"audit.judge": "model"}, trained_on


@pytest.mark.slow
def test_deployed_sites_keep_the_servers_frozen_values_through_a_restart(deployed):
    apps, settings, trained_on = deployed
    apps.meddle = lambda call, node: call.round >= 2 and "it crashed"
    with pytest.raises(RunError):
        apps.run(settings)
    apps.meddle = lambda call, node: None
    result = apps.run("resume=true")

    assert len(trained_on) >= 9
    assert set(trained_on) == {float(stored(result)["scale"][0])}
    sent = [call.task for call, _ in apps.heard if any("scale" in n for n in call.tensors())]
    assert [task for task in sent if not task.startswith("score")] == ["receive_fixed"] * 3
    assert not (apps.out / "fixed.safetensors").exists()


@pytest.mark.slow
def test_a_resumed_run_goes_on_with_its_first_frozen_values(run, tmp_path):
    def factory(shape, outputs):
        network = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, outputs))
        network[0].bias.fill_(factory.bias)
        return network

    def interrupt(metrics):
        raise KeyboardInterrupt

    factory.bias = 1
    settings = QUICK | {"model.name": factory, "strategy.name": "fedavgm", "rounds": 4}
    straight = run(settings)
    with pytest.raises(KeyboardInterrupt):
        fedsift.run(settings, "engine=local", out=tmp_path / "run", on_round=interrupt)
    factory.bias = 2
    resumed = fedsift.run(settings, out=tmp_path / "run", resume=True)
    assert resumed["model_sha256"] == straight["model_sha256"]


def test_frozen_pretrained_weights_reach_the_sites_without_being_sent(run, tmp_path, monkeypatch):
    monkeypatch.setattr("fedsift.client.fixed_tensors.SiteFixedTensors.receive", None)
    seen = []

    def factory(shape, outputs):
        network = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, outputs))
        network[0].register_forward_hook(lambda layer, *_: seen.append(float(layer.bias[0])))
        return network

    start = factory((4,), 3).state_dict() | {"0.bias": torch.full((4,), 0.5)}
    save_file(start, tmp_path / "start.safetensors")
    result = run(QUICK, {"model.name": factory, "model.weights": tmp_path / "start.safetensors"})
    assert set(seen[-12:]) == {0.5}
    assert stored(result)["0.bias"].tolist() == [0.5] * 4
