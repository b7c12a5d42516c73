import pandas as pd
import pytest

from fedsift import InputError
from fedsift.data.cells import names
from fedsift.data.labels import class_numbers, count_labels, find_classes, read_evidence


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
    ],
)
def test_classes_keep_the_users_names(cells, classes, numbers):
    labels = names(pd.Series(cells))
    assert find_classes(count_labels(labels, "label"), "label", []) == classes
    assert class_numbers(labels, list(classes)).tolist() == numbers


@pytest.mark.parametrize(
    ("cells", "message"),
    [(["a", "a", ""], "two or more classes"), (range(100), "does not look like classes")],
)
def test_a_column_that_holds_no_classes_is_refused(cells, message):
    with pytest.raises(InputError, match=message):
        find_classes(count_labels(names(pd.Series(cells)), "label"), "label", [])


def test_bars_join_candidates():
    cells = names(
        pd.Series(["cat|dog", " Dog | eel ", "cat", "cat|ｃａｔ", "cat|?", "|", "eel|dog|cat"])
    )
    classes = find_classes(count_labels(cells, "label"), "label", [])
    assert classes == ["cat", "dog", "eel"]
    sets = ["".join(map(str, row)) for row in read_evidence(cells, classes).astype(int)]
    assert sets == ["110", "011", "100", "100", "100", "111", "111"]
    assert class_numbers(cells, classes).tolist() == [-1, -1, 0, 0, 0, -1, -1]
