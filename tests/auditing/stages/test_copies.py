"""Finding copies of a row whose labels conflict."""

import numpy as np
import pytest

from fedsift.auditing.stages.copies import conflicting_copies
from fedsift.core.evidence import NO_LABEL


@pytest.mark.parametrize("width", [2, 7, 300])
def test_copies_conflict_only_if_their_labels_differ(width):
    rows = np.random.default_rng(0).normal(size=(50, width))[
        [0, 0, 1, 1, 2, 2, 2, 3, 3, *range(4, 50)]
    ]
    labels = np.array([0, 1, 0, 0, 1, 1, 0, 0, NO_LABEL, *[0] * 46])
    assert np.flatnonzero(conflicting_copies(rows, labels)).tolist() == [0, 1, 4, 5, 6]


def test_equal_rows_of_a_coarse_table_are_no_copies():
    rng = np.random.default_rng(0)
    rows = rng.integers(5, size=(1000, 4)).astype(float)
    assert len(np.unique(rows, axis=0)) < 600
    for columns in (rows, rows[:, :1]):
        assert not conflicting_copies(columns, rng.integers(2, size=1000)).any()
