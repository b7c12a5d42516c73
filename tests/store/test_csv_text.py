"""Writing CSV whose cells a spreadsheet does not run as formulas."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsift.store import csv_text

CELLS = st.text(alphabet="a1-+=@'\" .,;\t\n\r\f%e", max_size=4)


@given(st.lists(CELLS, max_size=4))
def test_a_look_at_the_whole_column_misses_no_cell(cells):
    cell_by_cell = csv_text.body_lines([[*cells, ","]])  # the comma rules out the short cut
    assert csv_text.body_lines([cells]) + '","\n' == cell_by_cell


@given(st.lists(CELLS, max_size=4))
def test_cells_come_back_with_at_most_an_apostrophe_more(cells):
    text = csv_text.body_lines([cells, ["x"] * len(cells)])
    read = [row[0] for row in csv.reader(io.StringIO(text, newline=""))]
    assert [cell.removeprefix("'") for cell in read] == cells


@pytest.mark.parametrize(
    ("cell", "written"),
    [("=1+1", "'=1+1"), (" @a", "' @a"), ("-a", "'-a"), ("-1.5e3", "-1.5e3"), ("-1-1", "'-1-1")],
)
def test_a_formula_is_guarded_and_a_number_is_not(cell, written):
    assert csv_text.body_lines([[cell]]) == f"{written}\n"
