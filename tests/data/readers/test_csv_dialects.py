"""Plain CSV is read as it was written, whatever its cells hold."""

import csv

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsift import InputError
from fedsift.core.notes import collect_notes
from fedsift.data.readers.any_table import read_table

PIECES = [*",;\t| \"'\n#\\=+-.", ", ", ', "', "\r\n", "word", "two words", "7", "1,5", "é", "日本"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
NAMES = ["text", "body mass", "size, kg", "a;b", "a|b", 'say "x"', "# of rooms", "2024"]
MTURK = ["HITId", "Input.text", "Answer.topic", "Approve", "Reject"]


def read(path, label="label"):
    return read_table([str(path)], "data.path", [label]).frame


@st.composite
def frames(draw):
    """Columns of awkward text or of numbers, and a label that may be called as its column is."""
    labels = draw(st.lists(st.sampled_from(["a", "b c", "label"]), min_size=1, max_size=3)) * 2
    columns = {"label": labels}
    for name in draw(st.lists(st.sampled_from(NAMES), min_size=1, max_size=3, unique=True)):
        cells = draw(st.sampled_from([TEXTS, TEXTS, st.floats(-1e3, 1e3).map(repr)]))
        columns[name] = draw(st.lists(cells, min_size=len(labels), max_size=len(labels)))
    return pd.DataFrame(columns)[draw(st.permutations(list(columns)))]


@pytest.mark.slow
@settings(max_examples=150)
@given(
    frame=frames(),
    options=st.fixed_dictionaries(
        {
            "sep": st.sampled_from(",,;"),
            "index": st.booleans(),
            "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
            "lineterminator": st.sampled_from(["\n", "\r\n"]),
            "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
        }
    ),
)
def test_any_csv_that_pandas_writes_is_read_cell_for_cell(tmp_path_factory, frame, options):
    path = tmp_path_factory.getbasetemp() / "from_pandas.csv"
    frame.to_csv(path, **options)
    table = read(path).iloc[:, int(options["index"]) :]
    assert table.to_dict("list") == frame.to_dict("list")


@pytest.mark.parametrize("separator", ",;\t|")
def test_even_rows_need_no_header_to_show_their_separator(tmp_path, separator):
    rows = [[f"it's {n} o'clock 1 2 3", "a b"] for n in range(9)]
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv", sep=separator, header=False, index=False)
    assert read(tmp_path / "a.csv", "2").to_numpy().tolist() == rows


def test_decimal_commas_without_a_header_are_no_separators(tmp_path):
    (tmp_path / "a.csv").write_text("1,5;2,25;a\n3,5;4,75;b\n" * 3)
    assert read(tmp_path / "a.csv", "3").iloc[0].tolist() == ["1,5", "2,25", "a"]


def test_lines_of_a_quoted_cell_stay_one_cell_though_each_looks_like_a_row(tmp_path):
    frame = pd.DataFrame({"text": ["Sir, hello\nWell, no\nBye", "plain"], "label": ["a", "b"]})
    frame.to_csv(tmp_path / "a.csv", index=False)
    assert read(tmp_path / "a.csv").to_dict("list") == frame.to_dict("list")


def write_batch(path, rows, title=""):
    with path.open("w", newline="") as file:
        file.write(title)
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows([MTURK, *rows])


@pytest.mark.parametrize("title", ["", "Batch 7\n"])
def test_rows_may_all_stop_before_the_headers_last_columns(tmp_path, title):
    rows = [[f"3H{n}", "my parcel is late", "shipping"] for n in range(5)]
    rejected = ["3H5", "wrong fee", "billing", "", "spam"]
    write_batch(tmp_path / "batch.csv", [*rows, rejected], title)
    with collect_notes() as notes:
        table = read(tmp_path / "batch.csv", "Answer.topic")
    assert list(table) == MTURK
    assert table.to_numpy().tolist() == [*([*row, "", ""] for row in rows), rejected]
    assert "5 row(s) that stop before" in notes[0]


@pytest.mark.parametrize("odd", [["3H5", "billing"], ["3H5", "well", " no", "billing"]])
def test_among_short_rows_one_of_another_width_is_still_refused(tmp_path, odd):
    write_batch(tmp_path / "batch.csv", [["3H0", "late", "shipping"]] * 5 + [odd])
    with pytest.raises(InputError, match=f"line 7: {len(odd)} cells"):
        read(tmp_path / "batch.csv", "Answer.topic")
