"""Cells that are spelled differently but mean the same."""

import pytest

import fedsift

pytestmark = pytest.mark.slow

NAMES = ["cat", "dog", "eel"]


def test_yes_and_1_are_one_category_and_north_is_one_site(audit, blobs):
    table = blobs(NAMES * 40).assign(smokes=["yes", "no"] * 30 + ["1", "0"] * 30)
    table["clinic"] = ["North"] * 40 + ["north"] * 20 + ["South"] * 60
    result = audit(table, label="label", site="clinic")
    assert [site["name"] for site in result["sites"]] == ["North", "South"]
    assert "These sites are read as others: 'north' as 'North'." in result["notes"]
    new = [table[:9].assign(smokes=word) for word in ("yes", "1", "no")]
    yes, one, no = map(fedsift.load(result["out"]).predict, new)
    assert yes.equals(one)
    assert not yes.equals(no)
