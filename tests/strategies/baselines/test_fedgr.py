"""FedGR's mixture and loss, and what they gain over FedAvg."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.mixture import GaussianMixture

from fedsift.config.strategies import FedGRSettings
from fedsift.methods.mixture import lower_component_probabilities
from fedsift.models.networks.architecture import Architecture
from fedsift.models.networks.network import Network, state_of
from fedsift.strategies.baselines.fedgr import RevisedLoss


def test_a_histogram_gives_the_mixture_of_its_values():
    rng = np.random.default_rng(0)
    losses = np.concatenate([rng.normal(1, 0.3, 600), rng.normal(3, 0.7, 400)]).clip(0)[:, None]
    mixture, bins = (
        GaussianMixture(2, random_state=0).fit(losses),
        (losses[:, 0] / 0.05).astype(int),
    )
    found = lower_component_probabilities(
        (np.arange(320) + 0.5) * 0.05, np.bincount(bins, minlength=320)
    )[bins]
    assert np.abs(found - mixture.predict_proba(losses)[:, mixture.means_.argmin()]).mean() < 0.02


def test_the_loss_is_the_sum_of_its_three_terms():
    torch.manual_seed(0)
    network = Network(Architecture("mlp", (5,), 7, 2, "linear", 3)).eval()
    rows, labels, targets = (
        torch.randn(4, 5),
        torch.tensor([0, 1, 2, 0]),
        torch.tensor([0, 2, -1, 1]),
    )
    trust, shared, logits = torch.rand(4), torch.randn(4, 7), torch.randn(4, 3)
    average = {name: 0 * weight for name, weight in state_of(network).items()}
    loss = RevisedLoss(FedGRSettings(), trust, targets, shared, average, 1000, logits)
    found = loss(
        network, SimpleNamespace(rows=rows, indices=torch.arange(4), targets=torch.eye(3)[labels])
    )

    def divergence(own, teacher):
        p, q = (2 * teacher).softmax(0), (2 * own).softmax(0)
        return (p * (p / q).log()).sum()

    expected = 0
    for n, (features, own) in enumerate(zip(network.features(rows), network(rows), strict=True)):
        expected -= trust[n] * own.log_softmax(0)[labels[n]]
        expected -= (1 - trust[n]) * own.log_softmax(0)[targets[n]] * (targets[n] >= 0)
        expected += 0.1 * divergence(features, shared[n]) + divergence(own, logits[n])
    assert found.item() == pytest.approx(expected.item() / 4, rel=1e-5)
    torch.testing.assert_close(average["head.0.weight"], 0.01 * network.head[0].weight.detach())


@pytest.mark.slow
def test_it_keeps_sites_from_memorising_what_fedavg_does(run):
    settings = "sites.count=2 sites.partition=iid data.limit=500 noise.kind=flip noise.sites=1 "
    settings += "noise.rate=0.5 noise.spread=fixed trainer.epochs=5 trainer.batch-size=64 rounds=8 "
    settings += "trainer.learning-rate=0.02 trainer.schedule=constant"
    fedavg, fedgr = (
        run(*settings.split(), f"strategy.name={name}") for name in ("fedavg", "fedgr")
    )
    assert fedgr["accuracy"] > fedavg["accuracy"] + 0.05
    assert "logits" not in load_file(f"{fedgr['out']}/sites/site-0/state.safetensors")
