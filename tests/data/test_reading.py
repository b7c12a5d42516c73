import gzip
import json

import numpy as np
import pandas as pd
import pytest

from fedsift import InputError
from fedsift.data import paths
from fedsift.data.cells import names, numbers
from fedsift.data.reading import read_table

CLEAN = "size,town,label\n1.5,Zürich,a\n1200,Köln,b\n,Zürich,a\n4,Köln,b\n"
ROWS = pd.DataFrame(
    {"size": [1.5, 1200, None, 4], "town": ["Zürich", "Köln"] * 2, "label": ["a", "b"] * 2}
)
SPACED = CLEAN.replace("\n,", "\n?,").replace(",", "  ")
SAVED = {
    "clean": CLEAN.encode(),
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": CLEAN.replace("\n", "\r").encode(),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows": CLEAN.encode("cp1252"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200,0").encode(),
    "thousands": CLEAN.replace("1200", '"1,200"').encode(),
    "title": f"Our export\n\n{CLEAN}".encode(),
    "padded title": f"Our export,,\n,,\n{CLEAN}".encode(),
    "excel's hint": f"sep=,\n{CLEAN}".encode(),
    "blank rows": (CLEAN.replace("\n", "\n\n") + ",,\n  \n").encode(),
    "spaces": CLEAN.replace(",", " , ").encode(),
    "marks for missing": CLEAN.replace("\n,", "\nNA,").encode(),
    "no last newline": CLEAN.strip().encode(),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "space-separated": SPACED.encode(),
    "space-separated with decimal commas": SPACED.replace(".", ",").encode(),
    "stray tabs": CLEAN.replace(",", ",\t").encode(),
    "spaces before quotes": CLEAN.replace(",Köln", ', "Köln"').encode(),
    "stray separators": CLEAN.replace(",b", ",b,", 1).encode(),
    "r's row names": b'size town label\n"1" 1.5 Z\xfcrich a\n"2" 1200 K\xf6ln b\n'
    b'"3" NA Z\xfcrich a\n"4" 4 K\xf6ln b\n',
    "units in cells": CLEAN.replace("1.5", "1.5 kg").replace("1200", "1200 kg").encode(),
    "units row": CLEAN.replace("label\n", "label\n(kg),,\n").encode(),
    "two-row header": f"Measured,Known,Known\n{CLEAN}".encode(),
    "totals row": f"{CLEAN}Total,,4\n".encode(),
    "footnote": f"{CLEAN}\nSource: our records\n".encode(),
    "header again": CLEAN.replace("\n,", "\nsize,town,label\n,").encode(),
    "json lines": ROWS.to_json(orient="records", lines=True).encode(),
    "parquet": ROWS.to_parquet(),
}


def read(tmp_path, content, label="label", name="rows.csv", notes=None):
    (tmp_path / name).write_bytes(content)
    return read_table([str(tmp_path / name)], "data.path", [label], [] if notes is None else notes)


def assert_clean(table):
    np.testing.assert_equal(table.numbers("size")[0], [1.5, 1200, np.nan, 4])
    assert names(table.cells("town")).tolist() == ["Zürich", "Köln"] * 2
    assert names(table.cells("label")).tolist() == ["a", "b"] * 2
    assert table.rows.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, form):
    assert_clean(read(tmp_path, SAVED[form]))


def test_what_was_inferred_is_said(tmp_path):
    notes = []
    text = "Export\n" + CLEAN.replace(",", ";").replace(".", ",")
    read(tmp_path, text.encode("cp1252"), notes=notes)
    for words in ("rows.csv", "Windows-1252", "semicolons", "1 line(s) of title", "decimal commas"):
        assert words in notes[0]


def test_a_workbook_is_read_from_the_sheet_that_has_the_label(tmp_path):
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        pd.DataFrame({"about": ["label"] * 3}).to_excel(book, sheet_name="Read me")
        ROWS.to_excel(book, sheet_name="Rows", startrow=3, startcol=1, index=False)
        book.sheets["Rows"]["A1"] = "Our export"
    assert_clean(read_table([str(tmp_path / "book.xlsx")], "data.path", ["label"], []))


def test_json_records_may_nest_and_differ(tmp_path):
    records = [{"a": {"b": 1}, "label": ["x", "y"]}, {"label": "x", "c": True}]
    table = read(tmp_path, json.dumps(records, indent=2).encode(), name="rows.json")
    assert table.frame.to_dict("list") == {
        "a.b": ["1", ""],
        "label": ["x|y", "x"],
        "c": ["", "true"],
    }


def test_cyrillic_windows_text_is_recognised(tmp_path):
    text = (
        "отзыв,label\n" + "очень хороший товар и быстрая доставка,да\nсовсем не работает,нет\n" * 9
    )
    assert read(tmp_path, text.encode("cp1251")).cells("label")[1] == "нет"


def test_negative_numbers_may_be_written_in_many_ways():
    assert numbers(pd.Series(["-5", "−5", "(5)", "5-", "-$5", "'-5"]))[0].tolist() == [-5] * 6


def test_the_files_other_columns_settle_an_ambiguous_number(tmp_path):
    assert read(tmp_path, b"x;y;label\n1,234;0,5;a\n").numbers("x")[0] == [1.234]
    assert numbers(pd.Series(["1,234"]))[0] == [1234]


@pytest.mark.parametrize("header", ["", "x,y,z\n", "0,1,2\n", "Title\n\nx,y,z\n", "Title,,\n"])
def test_a_label_by_number_works_with_or_without_a_header(tmp_path, header):
    table = read(tmp_path, f"{header}5,?,a\n6,7,b\n".encode(), label="3")
    assert table.cells(table.column("3", "data.label")).tolist() == ["a", "b"]


@pytest.mark.parametrize("first", [b"oops,1.5,2.5,1,0", b"0,1,2,1,0", b",,,,1"])
def test_odd_first_and_last_rows_are_still_data(tmp_path, first):
    content = first + b"\n1,2,3,4,0\n1,2,3,4,1" * 9 + b"\naverage,2,3,4,0"
    assert len(read(tmp_path, content, label="5")) == 20


@pytest.mark.parametrize("header", ["", "cap,odour,kind\n"])
def test_a_table_without_numbers_needs_no_header_either(tmp_path, header):
    assert len(read(tmp_path, (header + "x,s,e\nb,s,p\n" * 3).encode(), label="3")) == 6


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no table"),
        (b"x,label\n", "no rows"),
        (b"x,x,label\n1,2,a\n", "more than one column is called 'x'"),
        (b"x,y,label\n1,2,a\n1,2,a\n3,b\n4,5,b\n", "line 4: 2 cells"),
        (b"x,y,label\n1,2,a\n1,2,a\n3,4,5,b", "line 4: 4 cells"),
        (b"x,y,label\n1,2,a\n1,2,a\nlost\n4,5,b\n", "line 4: 1 cells"),
        (gzip.compress(CLEAN.encode()), "compressed"),
        (bytes(range(256)), "neither text"),
        (b'{"x": 1}\n{"x": ', "line 2: not a whole JSON record"),
        (b"PAR1 and then rubbish", "not readable as Parquet"),
    ],
)
def test_a_broken_file_is_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"rows\.csv.*{message}"):
        read(tmp_path, content)


def test_files_are_matched_by_column_name_and_keep_their_own_conventions(tmp_path):
    (tmp_path / "a.csv").write_text("body mass,y,z,label\n1.5,0,0,p\n2,0,0,q\n")
    (tmp_path / "b.csv").write_text("Label;Body_Mass;y\nr;3,5;0\n")
    for pattern in (tmp_path, tmp_path / "*.csv"):
        notes = []
        table = read_table([str(pattern)], "data.path", ["label"], notes)
        assert table.numbers("body mass")[0].tolist() == [1.5, 2, 3.5]
        assert (table.files.tolist(), table.rows.tolist()) == (["a.csv"] * 2 + ["b.csv"], [0, 1, 0])
        assert "b.csv lacks these columns, which count as missing: z." in notes


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("label,u,v\nr,3,4\n", r"b\.csv.*differ in their columns: u, v, x, y"),
        ("x,y\n3,4\n", r"b\.csv has no column 'label'"),
        ("3,4\n5,6\n", r"b\.csv has no header and 2 columns"),
    ],
)
def test_files_that_do_not_match_are_refused(tmp_path, other, message):
    (tmp_path / "a.csv").write_text("x,y,label\n1,2,p\n")
    (tmp_path / "b.csv").write_text(other)
    with pytest.raises(InputError, match=message):
        read_table([str(tmp_path)], "data.path", ["label"], [])


def test_files_past_the_limit_are_refused_unread(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(paths.MAX_BYTES + 1)
    with pytest.raises(InputError, match="the limit is 2 GiB"):
        read_table([str(tmp_path)], "data.path", ["label"], [])
