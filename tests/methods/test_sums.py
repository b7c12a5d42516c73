import numpy as np
import pytest
import torch

from fedsift.methods.averaging import apply_mean_change, weighted_change
from fedsift.methods.exact_sum import ExactSum, largest_term


def summed(terms):
    total = ExactSum()
    for term in terms:
        total.add(term)
    return total


@pytest.mark.parametrize("seed", range(5))
def test_order_and_grouping_change_no_bit(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(30, 50)) * 10.0 ** rng.integers(-4, 5, (30, 1))
    terms = [{"x": row} for row in torch.tensor(values, dtype=torch.float32)]
    groups = np.array_split(rng.permutation(30), rng.integers(2, 8))

    straight = summed(terms).total()["x"]
    grouped = summed(summed(terms[i] for i in group).partial for group in groups).total()["x"]

    assert torch.equal(straight, grouped)
    np.testing.assert_allclose(straight, values.astype("f4").sum(0, dtype="f8"), atol=1e-6)


def test_terms_of_the_largest_size_do_not_overflow():
    total = summed([{"x": torch.tensor([largest_term(64)])}] * 64).total()["x"]
    assert float(total) == 64 * largest_term(64)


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
