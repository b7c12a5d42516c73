"""MATLAB files of features, candidate sets, true labels and splits."""

import numpy as np
import pytest
from scipy import sparse
from scipy.io import savemat

from fedsift import InputError
from fedsift.config.schema import DataSettings
from fedsift.data.readers.mat_file import read_mat

TRUTH = np.arange(12) % 3
FEATURES = np.arange(36.0).reshape(12, 3)  # as many features as classes
CANDIDATES = np.eye(3)[TRUTH] + np.eye(3)[(TRUTH + 1) % 3] * (np.arange(12) < 6)[:, None]
PLAIN = {"data": FEATURES, "partial_target": CANDIDATES.T, "target": np.eye(3)[TRUTH].T}
MASKS = np.array([np.arange(12) < 8, np.arange(12) >= 4])
NUMBERS = np.array([np.flatnonzero(mask) for mask in MASKS])


def cell_array(parts):
    """Return what MATLAB stores as a cell array of column vectors."""
    array = np.empty((len(parts), 1), object)
    for place, part in enumerate(parts):
        array[place, 0] = part[:, None]
    return array


@pytest.fixture
def read(tmp_path):
    def read(label=None, **changes):
        variables = {name: value for name, value in (PLAIN | changes).items() if value is not None}
        savemat(tmp_path / "a.mat", variables)
        return read_mat(tmp_path / "a.mat", DataSettings(label=label))

    return read


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"data": FEATURES.T},
        {"partial_target": CANDIDATES, "target": np.eye(3)[TRUTH]},
        {name: sparse.csc_array(matrix) for name, matrix in PLAIN.items()},
        {"partial_target": 2 * CANDIDATES - 1},
        {"target": TRUTH + 1},
        {"target": TRUTH},
        {"data": None, "X": FEATURES},
        {"partial_target": None, "sets": CANDIDATES, "label": "sets"},
    ],
)
def test_every_layout_reads_alike(read, changes):
    file = read(**changes)
    np.testing.assert_array_equal(file.features, FEATURES)
    np.testing.assert_array_equal(file.evidence, CANDIDATES)
    np.testing.assert_array_equal(file.truth, TRUTH)
    assert (file.classes, file.splits) == (["0", "1", "2"], [])


@pytest.mark.parametrize(
    "changes",
    [
        {"tr_idx": cell_array(MASKS), "te_idx": cell_array(~MASKS)},
        {"tr_idx": cell_array(NUMBERS + 1)},
        {"tr_idx": NUMBERS},
        {"te_idx": ~MASKS.T},
    ],
)
def test_splits_are_masks_or_row_numbers(read, changes):
    splits = read(**changes).splits
    assert [split.train.tolist() for split in splits] == NUMBERS.tolist()
    assert [split.test.tolist() for split in splits] == [[8, 9, 10, 11], [0, 1, 2, 3]]


def test_an_empty_set_is_no_label(read):
    assert read(partial_target=CANDIDATES * (np.arange(12) > 0)[:, None]).evidence[0].all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": None}, "has no features.*holds partial_target"),
        ({"data": np.ones((5, 4))}, r"'partial_target' has shape \(3, 12\)"),
        ({"data": np.where(FEATURES == 7, np.nan, FEATURES)}, "NaN .* row 2"),
        ({"data": "words"}, "'data' is not a matrix"),
        ({"target": TRUTH + 5}, "'target' names a class"),
        ({"tr_idx": NUMBERS + 9}, "'tr_idx' names a row"),
        ({"tr_idx": MASKS, "te_idx": MASKS}, "share rows"),
    ],
)
def test_a_bad_file_is_refused(read, changes, message):
    with pytest.raises(InputError, match=message):
        read(**changes)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "not readable"), (b"a,b\n" * 99, "not readable"), (b"x" * 124 + b"\0\2IM", "-v7")],
)
def test_another_kind_of_file_is_refused(tmp_path, content, message):
    (tmp_path / "a.mat").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_mat(tmp_path / "a.mat", DataSettings())
