"""The optimizers, against those of PyTorch."""

import copy

import pytest
import torch
from torch import nn

from fedsift.models.training.optimizers import Adam, Muon, Sgd, orthogonalised

REFERENCES = {
    Sgd: lambda weights, momentum: torch.optim.SGD(weights, 0.1, momentum, weight_decay=0.01),
    Adam: lambda weights, first: torch.optim.Adam(weights, 0.1, (first, 0.999), weight_decay=0.01),
}


@pytest.mark.parametrize("momentum", [0.0, 0.8])
@pytest.mark.parametrize("kind", REFERENCES)
def test_steps_equal_those_of_torchs_classes(kind, momentum):
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    theirs = copy.deepcopy(ours)
    optimizer = kind(ours, 0.1, momentum, 0.01)
    reference = REFERENCES[kind](theirs.parameters(), momentum)

    for step, rows in enumerate(torch.randn(6, 8, 4)):
        layers = 1 + step % 2  # the second layer has a gradient at every other step
        reference.zero_grad()
        for network in (ours, theirs):
            network[:layers](rows).square().mean().backward()
        optimizer.step()
        reference.step()

    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize(("length", "moved"), [(0.5, 0.5), (50, 2)])
def test_only_a_gradient_past_the_limit_is_shortened(length, moved):
    layer = nn.Linear(4, 1, bias=False)
    before = layer.weight.detach().clone()
    layer.weight.grad = torch.full((1, 4), length / 2)
    Sgd(layer, 1, 0, max_gradient=2).step()
    torch.testing.assert_close(before - layer.weight, torch.full((1, 4), moved / 2))


@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
def test_an_orthogonalised_matrix_keeps_its_singular_vectors_and_has_even_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    values = left.T @ orthogonalised(matrix) @ right.T / max(shape[0] / shape[1], 1) ** 0.5
    torch.testing.assert_close(values, values.diag().diag(), atol=1e-4, rtol=0)
    assert 0.65 < values.diag().min() <= values.diag().max() < 1.25


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="PyTorch has Muon from 2.9 on")
def test_muon_steps_a_convolution_as_torch_steps_its_matrix_and_the_classifier_plainly():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(2, 4, 3, bias=False), nn.Linear(4, 3, bias=False))
    kernel, classifier = network.parameters()
    matrix = nn.Parameter(kernel.detach().flatten(1).clone())
    plain = nn.Parameter(classifier.detach().clone())
    ours = Muon(network, 0.1, 0.6)
    theirs = [
        torch.optim.Muon([matrix], 0.1, weight_decay=0, momentum=0.6),
        torch.optim.SGD([plain], 0.1, 0.6, nesterov=True),
    ]
    for _ in range(3):
        kernel.grad, classifier.grad = torch.randn_like(kernel), torch.randn_like(classifier)
        matrix.grad, plain.grad = kernel.grad.flatten(1).clone(), classifier.grad.clone()
        for optimizer in (ours, *theirs):
            optimizer.step()
    torch.testing.assert_close(kernel.flatten(1), matrix, atol=0.01, rtol=0)  # torch's is bfloat16
    torch.testing.assert_close(classifier, plain)


def test_muon_steps_the_classifiers_of_twin_networks_plainly_though_a_gate_follows():
    twins = [nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 3)) for _ in range(2)]
    network = nn.ModuleList([*twins, nn.Linear(3, 1)])
    for weight in network.parameters():
        weight.detach().zero_()
        weight.grad = torch.full_like(weight, 5.0)
    Muon(network, 0.1, momentum=0).step()
    for hidden, classifier in twins:
        assert classifier.weight.eq(-0.5).all()
        assert hidden.weight.abs().max() < 0.1
