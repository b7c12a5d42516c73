"""Reading a column once for all sites, against reading each site's own cells."""

import numpy as np
import pandas as pd
import pytest

from fedsift.data import tables
from fedsift.data.cells import as_categories, unit_of
from fedsift.data.columns.dates import look_like_dates
from fedsift.data.columns.words import count_words
from fedsift.data.readers.any_table import read_table

CELLS = ["North", " north ", "NA", None, "1.0", "3 kg", "2024-01-31", "東京 都", "-", "$4", "1e3"]


@pytest.fixture
def table(tmp_path):
    rng = np.random.default_rng(0)
    for name in "ab":
        cells = {"mixed": rng.choice(CELLS, 40), "plain": rng.normal(size=40)}
        pd.DataFrame(cells).to_csv(tmp_path / f"{name}.csv", index=False)
    return read_table([str(tmp_path / "*.csv")], "data.path", ["mixed"])


@pytest.mark.parametrize("few", [2, 100])
@pytest.mark.parametrize("read", [as_categories, count_words, look_like_dates])
def test_a_site_gets_what_its_own_cells_give(table, monkeypatch, few, read):
    monkeypatch.setattr(tables, "MAX_DISTINCT_CELLS", few)
    for site in map(table.take, np.arange(80).reshape(-1, 4).T):
        assert site.map_cells(read, "mixed").tolist() == read(site.cells("mixed")).tolist()


@pytest.mark.slow
def test_no_unit_is_missed_and_arrow_holds_the_sites_cells_in_one_piece(table):
    rows = [table.take([number]) for number in range(80)]
    assert [row.unit("mixed") for row in rows] == [unit_of(row.cells("mixed")) for row in rows]
    assert {row.unit("mixed") for row in rows} == {"", "kg", "$"}
    assert table.unit("plain") == ""
    assert table.frame["plain"].array.__arrow_array__().num_chunks == 1
    site = table.take(np.array([70, 3]))
    assert site.arrow("plain").to_pylist() == site.cells("plain").tolist()
