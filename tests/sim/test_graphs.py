"""Rewiring, partitioning and splitting a simulated graph."""

import numpy as np
import pytest

from fedsift.config.schema import SiteSettings
from fedsift.data.graph import undirected
from fedsift.data.splits import benchmark_split
from fedsift.sim.graphs import rewire, share_between
from fedsift.sim.partitions import partition


@pytest.fixture
def edges(planted):
    pairs = planted(3000)["edges"]
    return undirected(*pairs.T, np.ones(len(pairs)), 3000, "")


LABELS = np.arange(3000) % 3


def test_rewired_edges_join_different_classes(edges):
    rewired = rewire(edges, LABELS, 0.4, np.random.default_rng(0))
    before = share_between(edges, LABELS)
    assert share_between(rewired, LABELS) == pytest.approx(0.4 + 0.6 * before, abs=0.01)
    assert rewired.nnz == pytest.approx(edges.nnz, rel=0.01)
    assert (rewired != rewired.T).nnz == 0


@pytest.mark.parametrize("count", [1, 3, 2000])
def test_communities_are_even_and_cut_few_edges(edges, count):
    sites = SiteSettings(count=count, partition="community")
    owners = partition(LABELS, sites, np.random.default_rng(0), edges)
    assert np.bincount(owners).max() <= 1.05 * 3000 / count + 1
    assert count > 3 or share_between(edges, owners) < 0.15


def test_the_benchmark_split_keeps_its_parts_apart():
    split, tuning = (benchmark_split(LABELS, 20, validating, 0) for validating in (False, True))
    assert np.bincount(LABELS[split.train]).tolist() == [20, 20, 20]
    assert (len(split.stopping), len(split.test)) == (500, 1500)
    together = np.concatenate([split.train, split.stopping, split.test, tuning.test])
    assert sorted(together) == list(range(3000))
