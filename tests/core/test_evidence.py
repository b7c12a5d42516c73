"""Labels, candidate sets and unlabelled rows as one boolean matrix."""

import numpy as np

from fedsift.core import evidence


def test_empty_and_full_sets_both_count_as_unlabelled():
    rows = np.array([[0, 1, 0], [1, 1, 0], [0, 0, 0], [1, 1, 1]], bool)
    assert evidence.is_informative(rows).tolist() == [True, True, False, False]
    assert evidence.single_labels(rows).tolist() == [1, -1, -1, -1]
    assert evidence.memberships(rows).tolist() == [[0, 1, 0], [0.5, 0.5, 0], [0] * 3, [0] * 3]
