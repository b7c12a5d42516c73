import pandas as pd
import pytest

from fedsift import InputError
from fedsift.config.schema import DataSettings
from fedsift.data.cells import joined, spelled
from fedsift.data.labels import (
    class_numbers,
    count_labels,
    find_classes,
    read_evidence,
    read_labels,
)


def read(cells, **keys):
    """Return the labels, the classes and the notes."""
    data, notes = DataSettings(**keys), []
    labels, _ = read_labels(spelled(joined(pd.Series(cells))), data)
    return labels, find_classes(count_labels(labels, "label"), "label", notes, data), notes


@pytest.mark.parametrize(
    ("cells", "classes", "numbers"),
    [
        (["26", "3", "26"], ["3", "26"], [1, 0, 1]),
        ([26.0, 3.0, None], ["3", "26"], [1, 0, -1]),
        (["1.0", "1", "0"], ["0", "1"], [1, 1, 0]),
        (["cat", "dog", "-1"], ["cat", "dog"], [0, 1, -1]),
        (["-1", "1"], ["-1", "1"], [0, 1]),
        (["-1", "0", "1"], ["-1", "0", "1"], [0, 1, 2]),
        (["-1", "0", "1", "2"], ["0", "1", "2"], [-1, 0, 1, 2]),
        (["cat", " cat ", "CAT", "none", "NA", "?"], ["cat", "none"], [0, 0, 0, 1, -1, -1]),
        ([">50K", ">50K.", ">50K", "<=50K"], ["<=50K", ">50K"], [1, 1, 1, 0]),
        (["+", "-"], ["+", "-"], [0, 1]),
        (["007", "08"], ["007", "08"], [0, 1]),
        (["250.00", "428.0", "401.9"], ["250.00", "401.9", "428.0"], [0, 2, 1]),
        (["a", ".a", "#NULL!", ".", "b"], ["a", "b"], [0, -1, -1, -1, 1]),
        (["yes", "yes", "no", "no", "1", "0", "TRUE"], ["no", "yes"], [1, 1, 0, 0, 1, 0, 1]),
        (["yes", "no", "1", "2"], ["1", "2", "no", "yes"], [3, 2, 0, 1]),
        ([[0, 1, 0], [1, 0, 0], [0, 0, 1], [0, 0, 0]], ["0", "1", "2"], [1, 0, 2, -1]),
    ],
)
def test_classes_keep_the_users_names(cells, classes, numbers):
    labels, found, _ = read(cells)
    assert found == classes
    assert class_numbers(labels, list(classes)).tolist() == numbers


@pytest.mark.parametrize(
    ("cells", "message"),
    [(["a", "a", ""], "two or more classes"), (range(100), "does not look like classes")],
)
def test_a_column_that_holds_no_classes_is_refused(cells, message):
    with pytest.raises(InputError, match=message):
        read(cells)


def test_bars_join_candidates():
    written = ["cat|dog", " Dog | eel ", "cat", "cat|ｃａｔ", "cat|?", "|", "eel|dog|cat"]
    cells, classes, _ = read(written)
    assert classes == ["cat", "dog", "eel"]
    sets = ["".join(map(str, row)) for row in read_evidence(cells, classes).astype(int)]
    assert sets == ["110", "011", "100", "100", "100", "111", "111"]
    assert class_numbers(cells, classes).tolist() == [-1, -1, 0, 0, 0, -1, -1]


def test_each_merged_spelling_is_named():
    (note,) = read(["cat", "cat", "Cat.", "1.50", "dog", "dog", "DOG"])[2]
    assert "'Cat.' as 'cat' (1 rows), 'DOG' as 'dog' (1 rows)" in note


@pytest.mark.parametrize(
    ("missing", "classes"), [("[]", ["-1", "a", "NA", "tbd"]), ("TBD,-1", ["a", "NA"])]
)
def test_the_marks_for_no_label_can_be_replaced(missing, classes):
    assert read(["a", "NA", "-1", "tbd", ""], missing=missing)[1] == classes


def test_labels_joined_by_another_mark_are_named_and_a_key_reads_them():
    cells = ["a", "b", "c", "a#b"]
    assert "data.candidates='#'" in read(cells)[2][0]
    labels, classes, notes = read(cells, candidates="#")
    assert (read_evidence(labels, classes)[3].tolist(), notes) == ([True, True, False], [])
