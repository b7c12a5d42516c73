import copy

import pytest
import torch
from torch import nn

from fedsift.models.optimizers import Adam, Sgd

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
