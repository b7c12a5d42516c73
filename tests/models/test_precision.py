"""Mixed precision, and the benchmark that times it on a GPU."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fedsift
from fedsift.methods.fedcova.coding_rate import CodingRateLoss
from fedsift.models.networks.architecture import Architecture
from fedsift.models.networks.network import Network
from fedsift.server import defaults
from tests.simulations import simulated

CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=CUDA)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["mlp", "resnet6", "cnn"])
def test_mixed_precision_is_close_and_keeps_the_loss_and_the_weights_in_float32(name, device):
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (60, 3, 8, 8), generator=generator, dtype=torch.uint8).to(device)
    loss_of = CodingRateLoss(torch.zeros(3, 4, 4, device=device), 0.1)
    losses, gradients = [], []
    for precision in ("full", "mixed"):
        architecture = Architecture(name, (3, 8, 8), 32, 4, "covariance", 3)
        network = Network(architecture).placed(device, precision)
        losses.append(loss_of(network(images), torch.eye(3, device=device).repeat(20, 1)))
        losses[-1].backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in network.parameters()]))
    assert {tensor.dtype for tensor in (*losses, *gradients)} == {torch.float32}
    assert not torch.equal(*gradients)
    assert torch.cosine_similarity(*gradients, 0) > 0.9
    torch.testing.assert_close(*losses, rtol=0.05, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_mixed_run_learns_and_is_not_the_full_one(run, device):
    settings = {"rounds": 5, "noise.kind": "none", "sites.count": 2, "device": device}
    mixed, full = (run(settings, precision=precision) for precision in ("mixed", "full"))
    assert mixed["model_sha256"] != full["model_sha256"]
    assert mixed["accuracy"] == pytest.approx(full["accuracy"], abs=0.02)
    assert mixed["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("native", "least", "more", "chosen"),
    [
        (True, 1, {}, "mixed"),
        (False, 1, {}, "full"),
        (True, 10**7, {}, "full"),
        (True, 1, {"trainer.batch-size": 10}, "full"),
        (True, 1, {"precision": "full"}, "full"),
    ],
)
def test_auto_mixes_only_where_it_gains(monkeypatch, native, least, more, chosen):
    monkeypatch.setattr(defaults, "has_bfloat16", lambda device: native)
    monkeypatch.setattr(defaults, "MIN_VALUES_FOR_MIXED_PRECISION", least)
    assert simulated({"sites.count": 2, "data.limit": 200} | more).config.precision == chosen


@pytest.mark.slow
def test_the_benchmark_of_scripts_gpu_also_runs_on_a_cpu():
    root = Path(fedsift.__file__).parents[1]
    arguments = ["--device", "cpu", "--sites", "2", "--rows", "20", "--side", "4", "--rounds", "1"]
    command = [sys.executable, "-m", "benchmarks", "gpu", *arguments]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    names = [line.partition(":")[0] for line in done.stdout.splitlines()]
    assert names == ["bare PyTorch", "FedAvg", "FedCova", "fedcova-plus"]
