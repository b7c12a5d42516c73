"""Sums whose bits do not depend on the order of their terms."""

import math

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fedsift.core.exact_sum import ExactSum, largest_term


def summed(terms):
    total = ExactSum()
    for term in terms:
        total.add(term)
    return total


NUMBERS = st.floats(-(2.0**30), 2.0**30, width=32)


@given(arrays(np.float32, st.tuples(st.integers(1, 20), st.just(3)), elements=NUMBERS), st.data())
def test_order_and_grouping_change_no_bit(values, data):
    terms = [{"x": row} for row in torch.tensor(values)]
    order = data.draw(st.permutations(range(len(terms))))
    groups = np.array_split(order, data.draw(st.integers(1, len(terms))))

    straight = summed(terms).total()["x"]
    grouped = summed(summed(terms[i] for i in group).partial for group in groups).total()["x"]

    assert torch.equal(straight, grouped)
    exact = [math.fsum(column) for column in values.T.tolist()]
    np.testing.assert_allclose(straight, exact, rtol=1e-15, atol=len(terms) * 2.0**-25)


def test_terms_of_the_largest_size_do_not_overflow():
    total = summed([{"x": torch.tensor([largest_term(64)])}] * 64).total()["x"]
    assert float(total) == 64 * largest_term(64)
