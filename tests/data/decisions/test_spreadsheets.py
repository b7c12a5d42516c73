"""Ids and classes that a spreadsheet has rewritten as numbers."""

import tempfile

import pytest

import fedsift
from fedsift.data.decisions.spreadsheets import Spellings
from tests.data.decisions.study import (
    FRAGILE_IDS,
    LONG_IDS,
    Study,
    patients,
    read,
)


@pytest.mark.slow
@pytest.mark.parametrize("ref", FRAGILE_IDS)
def test_ids_that_a_spreadsheet_makes_equal_are_told_apart_or_refused(ref):
    with tempfile.TemporaryDirectory() as folder:
        study = Study(folder, "data.id=ref", table=patients().assign(label=["a", "b"] * 24))
        study.type(ref, "drop", "numbers")
        path, first = study.path(ref), study.out
        study.run()
        study.assert_applied()

        read(path).drop(columns="id_hash").to_csv(path, index=False)  # as earlier releases wrote
        study.out = first
        with pytest.raises(fedsift.InputError, match=r"could be several rows|no longer has"):
            study.run()


@pytest.mark.slow
def test_classes_that_a_spreadsheet_makes_equal_are_told_apart_or_refused(tmp_path):
    table = patients(["250.10", "250.1", "401.90"])
    study = Study(tmp_path, "data.drop=ref", "data.label-kind=classes", table=table)
    study.click("p10", "250.10")
    study.click("p9", "250.1")
    study.type("p12", "keep", "numbers", meaning="250.10")
    study.type("p13", "401.90", "numbers")
    study.type("p14", "[250.10]", "numbers", meaning="250.10")
    study.run()
    study.assert_applied()

    study.type("p16", "250.10", "numbers")
    with pytest.raises(fedsift.InputError, match=r"could be either\. Write \[250\.1"):
        study.run()


@pytest.mark.parametrize(
    ("cell", "meanings"),
    [
        ("007", ["007"]),
        ("7", ["007", "7"]),
        ("[7]", ["7"]),
        ("1.00E+05", ["1e5"]),
        ("1,1", ["1.10"]),
        ("1234567890123450000", LONG_IDS),
        ("1.23457E+18", []),
    ],
)
def test_what_a_saved_cell_may_mean(cell, meanings):
    assert Spellings(["007", "7", "1e5", "1.10", *LONG_IDS]).meanings(cell) == meanings


@pytest.mark.slow
def test_a_decision_follows_an_id_that_a_spreadsheet_has_changed_in_the_source(tmp_path):
    study = Study(tmp_path, "data.id=ref", table=patients().drop(index=1))
    study.type("007", "drop")
    study.table = study.table.replace({"ref": {"007": "7"}})
    study.run()
    assert study.decisions() == {"7": "drop"}


@pytest.mark.slow
def test_a_decision_does_not_pass_from_a_deleted_id_to_its_number(tmp_path):
    study = Study(tmp_path, "data.id=ref")
    study.type("007", "b")  # which is the label of row 7
    study.table = study.table.drop(index=0)
    with pytest.raises(fedsift.InputError, match="no longer has the decided row"):
        study.run()
