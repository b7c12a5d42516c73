"""Excel workbooks: their sheets, merged cells and numbers."""

import openpyxl
import pandas as pd
import pytest

from fedsift.data.readers.any_table import read_table
from tests.data.readers.saved_tables import ROWS, assert_clean, read


def test_a_workbook_is_read_from_the_sheet_that_has_the_label(tmp_path):
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        pd.DataFrame({"about": ["label"] * 3}).to_excel(book, sheet_name="Read me")
        ROWS.to_excel(book, sheet_name="Rows", startrow=3, startcol=1, index=False)
        book.sheets["Rows"]["A1"] = "Our export"
    assert_clean(read_table([str(tmp_path / "book.xlsx")], "data.path", ["label"]))


@pytest.mark.parametrize(("cell", "number"), [("1.200", 1200), (1.234, 1.234)])
def test_decimal_commas_in_a_workbook_hold_for_its_text_alone(tmp_path, cell, number):
    rows = pd.DataFrame({"x": [cell], "y": ["0,5"], "label": ["a"]})
    rows.to_excel(tmp_path / "book.xlsx", index=False)
    table = read_table([str(tmp_path / "book.xlsx")], "data.path", ["label"])
    assert [table.numbers(name)[0][0] for name in "xy"] == [number, 0.5]


def test_a_workbook_is_read_as_a_person_sees_it(tmp_path):
    book = openpyxl.Workbook()
    hidden = book.create_sheet("Old")
    hidden.sheet_state = "hidden"
    for row in [["x", "label"], *[[9, "old"]] * 30]:
        hidden.append(row)
    for row in [[], [None, "x", "label"], *([None, n, "ab"[n // 3]] for n in range(6))]:
        book.active.append(row)
    book.active.merge_cells("C3:C5")
    book.save(tmp_path / "book.xlsx")
    content = (tmp_path / "book.xlsx").read_bytes()
    assert read(tmp_path, content, name="book.xlsx").cells("label").tolist() == list("aaabbb")
    assert len(read(tmp_path, content, name="book.xlsx", sheet="Old")) == 30
