"""The sketch that counts how many sites hold a row."""

import numpy as np
import pytest

from fedsift.privacy import hiding


@pytest.mark.parametrize("holders", [1, 5])
def test_the_sketch_counts_how_many_sites_hold_a_row(holders):
    rows = np.random.default_rng(0).normal(size=(5, 400, 3))[np.arange(5) // holders]
    total = sum(hiding.sketch(np.vstack([site, site[:99]])) for site in rows)
    assert hiding.copies_per_row(total) == pytest.approx(holders, rel=0.25)
