"""Partitions that the user supplies: lists of rows, and Flower's partitioners."""

import json

import numpy as np
import pytest

from fedsift import InputError
from tests.simulations import simulated

LABELS = np.arange(120) % 3


def test_lists_of_rows_are_the_sites(tmp_path, blobs):
    data = {"data.path": blobs(LABELS), "data.label": "label", "data.test-fraction": 0}
    parts = {"odd": np.arange(1, 120, 2), "even": range(0, 100, 2)}
    (tmp_path / "parts.json").write_text(json.dumps([[*map(int, p)] for p in parts.values()]))
    named = simulated(data | {"sites.partition": parts})
    assert {name: site.rows.tolist() for name, site in named.sites.items()} == {
        name: list(rows) for name, rows in parts.items()
    }
    assert any(note.startswith("10 training rows are at no site") for note in named.notes)
    filed = simulated(data | {"sites.partition": str(tmp_path / "parts.json")})
    assert filed.sites["site-1"].rows.tolist() == list(parts["even"])
    held_out = simulated({"sites.partition": [range(900), range(900, 1797)]}).sites
    assert held_out["site-0"].rows.max() < 900 <= held_out["site-1"].rows.min()
    bad = {"in parts 0 and 1": [[1, 2], [2]], "go from 0 to 119": [[120]], "whole": [[0.5]]}
    for message, partition in bad.items():
        with pytest.raises(InputError, match=message):
            simulated(data | {"sites.partition": partition})


@pytest.mark.parametrize("part", [[[1, 2], [3]], [1, [2]], object()])
def test_a_part_that_is_no_list_of_numbers_is_refused(part, blobs):
    data = {"data.path": blobs(LABELS), "data.label": "label"}
    with pytest.raises(InputError, match="part 1 is no list of whole row numbers"):
        simulated(data | {"sites.partition": [[0], part]})


@pytest.mark.slow
def test_a_partitioner_of_flwr_datasets_shares_the_rows(blobs):
    partitioners = pytest.importorskip("flwr_datasets.partitioner")
    two_each = partitioners.PathologicalPartitioner(5, "label", 2, "deterministic")
    for _ in range(2):  # it is left unused
        stats = simulated({"sites.partition": two_each, "noise.kind": "none"}).stats
    assert [np.flatnonzero(site.counts).tolist() for site in stats.values()] == [
        [n, n + 1] for n in range(5)
    ]
    data = {
        "data.path": blobs(LABELS).assign(writer=["p"] * 100 + ["q"] * 20),
        "data.label": "label",
    }
    by_writer = {"sites.partition": partitioners.NaturalIdPartitioner("writer")}
    assert simulated(data | by_writer).sites["site-1"].rows.min() >= 100
