"""Averaging the sites' weights, and the server's step."""

import torch

from fedsift.core.exact_sum import ExactSum
from fedsift.methods.averaging import apply_mean_change, nesterov_step, weighted_change


def summed(terms):
    total = ExactSum()
    for term in terms:
        total.add(term)
    return total


def test_statistics_are_averaged_by_rows_and_integers_stay_integers():
    before = {"running_mean": torch.tensor([1.0]), "batches": torch.tensor(10)}
    sites = [
        weighted_change(before, {"running_mean": torch.tensor([m]), "batches": torch.tensor(b)}, n)
        for m, b, n in [(2.0, 11, 10), (6.0, 14, 30)]
    ]
    after = apply_mean_change(before, summed(sites).total(), 40)
    assert after["running_mean"].tolist() == [5.0]
    assert after["running_mean"].dtype == torch.float32
    assert (after["batches"].item(), after["batches"].dtype) == (13, torch.int64)


def test_the_servers_step_is_torchs_nesterov_step():
    reference = torch.nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([reference], 0.7, 0.6, nesterov=True)
    weights, velocity = {"w": torch.ones(3)}, {}
    for change in torch.randn(4, 3, generator=torch.Generator().manual_seed(0)):
        mean = {"w": weights["w"] + change}
        weights, velocity = nesterov_step(weights, mean, velocity, 0.7, 0.6)
        reference.grad = -change
        optimizer.step()
    torch.testing.assert_close(weights["w"], reference.detach())
