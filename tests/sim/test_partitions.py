"""Sharing rows among simulated sites, and holding out test rows."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsift.config.schema import SiteSettings
from fedsift.data.splits import hold_out
from fedsift.sim.partitions import partition

KINDS = ["iid", "dirichlet", "bernoulli-dirichlet", "shards", "quantity"]
LABELS = np.arange(6000) % 10


def counts(kind, alpha=0.5, **settings):
    sites = SiteSettings(count=20, partition=kind, alpha=alpha, **settings)
    return pd.crosstab(partition(LABELS, sites, np.random.default_rng(0)), LABELS).to_numpy()


@pytest.mark.parametrize("kind", KINDS)
@given(
    labels=st.lists(st.integers(-1, 11), min_size=1, max_size=200),
    count=st.integers(1, 80),
    alpha=st.floats(1e-6, 1e6),
    seed=st.integers(0, 99),
)
def test_every_row_gets_one_site_and_the_seed_decides_which(kind, labels, count, alpha, seed):
    sites = SiteSettings(count=count, partition=kind, alpha=alpha)
    owners, again = (partition(np.array(labels), sites, np.random.default_rng(seed)) for _ in "ab")
    assert len(owners) == len(labels)
    assert set(owners) <= set(range(count))
    assert owners.tolist() == again.tolist()


@given(st.lists(st.integers(-1, 5), min_size=1, max_size=80), st.floats(0, 0.99))
def test_holding_out_loses_no_row_and_leaves_every_class_one(labels, fraction):
    labels = np.array(labels)
    kept, held = hold_out(labels, fraction, np.random.default_rng(0))
    assert sorted([*kept, *held]) == list(range(len(labels)))
    assert set(labels[kept]) == set(labels)
    assert -1 not in labels[held]
    assert len(held) <= fraction * len(labels) + 1


def test_iid_sites_are_equal_and_hold_every_class():
    assert set(counts("iid").sum(1)) == {300}
    assert counts("iid").min() > 10


def test_a_smaller_alpha_concentrates_each_class():
    largest = [counts("dirichlet", alpha).max(0).mean() / 600 for alpha in (0.01, 1, 1000)]
    assert largest[0] > 0.7 > largest[1] > 0.1 > largest[2]


@pytest.mark.parametrize("presence", [0.3, 0.7])
def test_bernoulli_sites_hold_their_share_of_the_classes(presence):
    held = counts("bernoulli-dirichlet", 5, presence=presence) > 0
    assert held.mean() == pytest.approx(presence, abs=0.08)


def test_shards_give_a_site_that_many_classes():
    assert (counts("shards", shards=2) > 0).sum(1).max() == 2


def test_quantity_skews_sizes_but_not_classes():
    table = counts("quantity")
    assert table.sum(1).std() > 150  # of 300 on average
    largest = table[table.sum(1).argmax()]
    np.testing.assert_allclose(largest / largest.sum(), 0.1, atol=0.04)


def test_holding_out_is_stratified_and_spares_single_and_unlabelled_rows():
    labels = np.array([0] * 100 + [1] * 20 + [2] + [-1] * 30)
    kept, held = hold_out(labels, 0.25, np.random.default_rng(0))
    assert sorted([*kept, *held]) == list(range(151))
    np.testing.assert_allclose(np.bincount(labels[held]), [25, 5], atol=1)
