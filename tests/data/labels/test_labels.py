"""From a column's cells to classes, candidate sets and unlabelled rows."""

import numpy as np
import pandas as pd
import pytest

from fedsift import InputError
from fedsift.config.schema import DataSettings
from fedsift.core.notes import collect_notes
from fedsift.data.labels.classes import count_labels, find_classes
from fedsift.data.labels.coding import class_numbers, read_evidence
from fedsift.data.labels.label_cells import read_labels


def read(cells, **keys):
    """Return the labels, the classes and the notes."""
    data = DataSettings(path="rows.csv", **keys)
    column = read_labels(pd.Series(cells), "label", data)
    counts = count_labels(column.labels, "label")
    with collect_notes() as notes:
        classes = find_classes(counts, column.marks, "label", data)
    return column.labels, classes, notes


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
        ([0, 1, -100], ["0", "1"], [0, 1, -1]),
        ([-100.0, -1.0, 0, 1, 2], ["0", "1", "2"], [-1, -1, 0, 1, 2]),
        ([-9, -8, 1, 2], ["1", "2"], [-1, -1, 0, 1]),
        ([-999, -1, 1], ["-1", "1"], [-1, 0, 1]),
        (["yes", "no", "1", "yes", "-100"], ["no", "yes"], [1, 0, 1, 1, -1]),
        ([-2, -1, 0, 1, 2], ["-2", "-1", "0", "1", "2"], [0, 1, 2, 3, 4]),
        ([-100, 0, 100], ["-100", "0", "100"], [0, 1, 2]),
        (["250.10", "250.1"], ["250.1", "250.10"], [1, 0]),
        (["[0,10]", "(10,20]"], ["(10,20]", "[0,10]"], [1, 0]),
        (["[18-25]", "[deleted]"], ["[18-25]", "[deleted]"], [0, 1]),
        (["[0. 1.]", "[1. 0.]"], ["0", "1"], [1, 0]),
        ([[False, True], [True, False]], ["0", "1"], [1, 0]),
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
    assert "'Cat.' as 'cat' (1 row), 'DOG' as 'dog' (1 row)" in note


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


def test_a_named_mark_matches_however_its_number_is_written():
    assert read(["0", "1", "99.0", "-1"], missing=99)[1] == ["-1", "0", "1"]


@pytest.mark.parametrize("doubtful", ["unknown", "999", "255"])
def test_a_class_that_is_often_a_mark_is_named(doubtful):
    (note,) = read(["1", "2", doubtful])[2]
    assert repr(doubtful) in note
    assert "data.missing" in note


@pytest.mark.parametrize(
    ("one", "two"),
    [
        ("['250.10']", "['250.10', 'big cat']"),
        ('["250.10"]', '["250.10","big\\u0020cat"]'),
        ("['250.10']", "['250.10' 'big cat']"),
        ("[np.str_('250.10')]", "[np.str_('250.10'), np.str_('big cat')]"),
        ("('250.10',)", "('250.10', 'big cat')"),
        ("[250.10]", "[250.10, big cat]"),
        ("{250.10}", '{250.10,"big cat"}'),
        ("250.10", 'c("250.10", "big cat")'),
        ("250.10", '{"choices": ["250.10", "big cat"]}'),
        (["250.10", None], {"choices": np.array(["250.10", "big cat"])}),
        (("250.10",), frozenset(["250.10", "big cat"])),
    ],
)
def test_a_list_gives_its_classes_in_any_notation(one, two):
    labels, classes, _ = read([one, two, "eel"])
    assert classes == ["250.10", "big cat", "eel"]
    assert read_evidence(labels, classes).astype(int).tolist() == [[1, 0, 0], [1, 1, 0], [0, 0, 1]]


@pytest.mark.parametrize(
    ("cells", "content"),
    [
        ([[{"value": "a", "user": "u"}], [{"value": "b", "user": "u"}]], "records"),
        (["[{'value': 'a', 'user': 'u'}]", "b"], "records"),
        (['{"ann": "a", "bob": "b"}', '{"ann": "b", "bob": "b"}'], "records"),
        (['[[0, 5, "a"]]', '[[2, 4, "b"]]'], "spans"),
        (["0|5|a", "2|4|b"], "spans or scores"),
        ([[0.1, 0.9], [0.7, 0.3], [0.5, 0.5]], "probabilities"),
        ([[0, 3, 2], [5, 0, 0], [1, 0, 4]], "counts of votes"),
        ([[0, 0, 0], [1, 1, 1], [1, 1, 0], [0, 1, 0]], "answers of yes or no"),
        (["a;a;b", "b;b;b", "a;a;a"], "data.candidates=';'"),
        (["a", "b", "c", "a, b", "b, c"], "data.candidates=','"),
        (["a", "b", "c", "a b", "b c"], "data.candidates=' '"),
    ],
)
def test_cells_that_hold_more_than_classes_are_refused_for_what_they_hold(cells, content):
    with pytest.raises(InputError, match=content):
        read(cells)


@pytest.mark.parametrize(
    ("cells", "keys", "classes"),
    [
        (["a;a;b", "b;b;b", "a;a;a"], {"candidates": ";"}, ["a", "b"]),
        (["a;b", "b;a"], {"label_kind": "classes"}, ["a;b", "b;a"]),
        (["[0, 5]", "[6, 9]"], {"label_kind": "classes"}, ["[0, 5]", "[6, 9]"]),
        (["3+3", "3+4", "4+3"], {}, ["3+3", "3+4", "4+3"]),
        (["good", "very good", "bad", "very bad"], {}, ["bad", "good", "very bad", "very good"]),
    ],
)
def test_joined_names_can_be_classes_or_candidates(cells, keys, classes):
    assert read(cells, **keys)[1] == classes


def falling(rng, values, ratio):
    shares = ratio ** np.linspace(0, -1, len(values))
    return rng.choice(values, 4000, p=shares / shares.sum())


QUANTITIES = {
    "visits": lambda rng: rng.poisson(3, 1000),
    "days": lambda rng: rng.geometric(0.2, 1000),
    "age": lambda rng: rng.integers(18, 90, 1000),
    "temperature": lambda rng: rng.normal(37, 0.6, 1000).round(1),
    "change": lambda rng: rng.normal(0, 8, 1000).round(),
    "price": lambda rng: rng.lognormal(5, 0.5, 1000).round(),
}
CLASSES = {
    "digits": lambda rng: rng.integers(10, size=1000),
    "numbered": lambda rng: rng.integers(100, size=1000),
    "a thousand": lambda rng: rng.integers(1000, size=4000),
    "long tail": lambda rng: falling(rng, np.arange(100), 100),
    "grades": lambda rng: rng.normal(5, 1.5, 1000).round().clip(0, 10),
    "codes": lambda rng: falling(rng, np.sort(rng.uniform(1, 999, 60)).round(2), 100),
    "a family of codes": lambda rng: rng.choice([f"{250 + n / 10:.2f}" for n in range(20)], 1000),
}


@pytest.mark.parametrize("name", QUANTITIES)
def test_a_count_or_a_measurement_is_refused_unless_the_user_says_otherwise(name):
    cells = QUANTITIES[name](np.random.default_rng(0))
    with pytest.raises(InputError, match=r"count or a measurement.*data\.label-kind=classes"):
        read(cells)
    assert len(read(cells, label_kind="classes", missing=[])[1]) == len(set(cells))


@pytest.mark.parametrize("name", CLASSES)
def test_numbered_classes_grades_and_codes_are_classes(name):
    cells = CLASSES[name](np.random.default_rng(0))
    assert len(read(cells)[1]) == len(set(cells))


def test_numbers_that_may_be_either_get_a_note():
    rng = np.random.default_rng(0)
    assert "without any order" in read(CLASSES["codes"](rng))[2][0]
    assert read(rng.integers(100, size=4000))[2] == []


@pytest.mark.slow
def test_the_corpus_keeps_its_classes_also_when_they_are_numbered(shared_data):
    for path in (shared_data / "corpus").glob("*.csv.gz"):
        truth = pd.read_csv(path, usecols=["truth"])["truth"]
        by_size = pd.Index(truth.value_counts().index).get_indexer(truth)
        for cells in (truth, pd.factorize(truth, sort=True)[0], by_size):
            assert len(read(cells)[1]) == truth.nunique(), path.name
