import numpy as np
import pandas as pd
import pytest

from fedsift.config.schema import SiteSettings
from fedsift.sim.partitions import partition
from fedsift.sim.splits import hold_out

KINDS = ["iid", "dirichlet", "bernoulli-dirichlet", "shards", "quantity"]
LABELS = np.arange(6000) % 10


def counts(kind, alpha=0.5, **settings):
    sites = SiteSettings(count=20, partition=kind, alpha=alpha, **settings)
    return pd.crosstab(partition(LABELS, sites, np.random.default_rng(0)), LABELS).to_numpy()


@pytest.mark.parametrize("kind", KINDS)
def test_every_row_gets_one_site(kind):
    for seed in range(30):
        rng = np.random.default_rng(seed)
        labels = rng.integers(-1, rng.integers(1, 12), rng.integers(1, 200))
        count, alpha = int(rng.integers(1, 80)), 10.0 ** rng.integers(-6, 3)
        owners = partition(labels, SiteSettings(count=count, partition=kind, alpha=alpha), rng)
        assert owners.shape == labels.shape
        assert set(owners) <= set(range(count))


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
