"""Delimited text as people save it: titles, headers, quotation marks and numbers."""

import gzip
import json
import lzma

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest

from fedsift import InputError
from fedsift.config.schema import DataSettings
from fedsift.core.notes import collect_notes
from fedsift.data import paths
from fedsift.data.cells import as_names, as_numbers
from fedsift.data.readers import text_file
from fedsift.data.readers.any_table import read_table

CLEAN = "size,town,label\n1.5,Zürich,a\n1200,Köln,b\n,Zürich,a\n4,Köln,b\n"
ROWS = pd.DataFrame(
    {"size": [1.5, 1200, None, 4], "town": ["Zürich", "Köln"] * 2, "label": ["a", "b"] * 2}
)
SPACED = CLEAN.replace("\n,", "\n?,").replace(",", "  ")
SAVED_FORMS = {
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
    "gzip": gzip.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
}


def read(tmp_path, content, label="label", name="rows.csv", **keys):
    (tmp_path / name).write_bytes(content)
    data = DataSettings(**keys)
    return read_table([str(tmp_path / name)], "data.path", [label], data=data)


def assert_clean(table):
    np.testing.assert_equal(table.numbers("size")[0], [1.5, 1200, np.nan, 4])
    assert as_names(table.cells("town")).tolist() == ["Zürich", "Köln"] * 2
    assert as_names(table.cells("label")).tolist() == ["a", "b"] * 2
    assert table.rows.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, form):
    assert_clean(read(tmp_path, SAVED_FORMS[form]))


def test_what_was_inferred_is_said(tmp_path):
    text = "Export\n" + CLEAN.replace(",", ";").replace(".", ",")
    with collect_notes() as notes:
        read(tmp_path, text.encode("cp1252"))
    for words in ("rows.csv", "Windows-1252", "semicolons", "1 line(s) of title", "decimal commas"):
        assert words in notes[0]


def test_a_workbook_is_read_from_the_sheet_that_has_the_label(tmp_path):
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        pd.DataFrame({"about": ["label"] * 3}).to_excel(book, sheet_name="Read me")
        ROWS.to_excel(book, sheet_name="Rows", startrow=3, startcol=1, index=False)
        book.sheets["Rows"]["A1"] = "Our export"
    assert_clean(read_table([str(tmp_path / "book.xlsx")], "data.path", ["label"]))


def test_json_records_may_nest_and_differ(tmp_path):
    records = [{"a": {"b": 1}, "label": ["x", "y"]}, {"label": "x", "c": True}]
    table = read(tmp_path, json.dumps(records, indent=2).encode(), name="rows.json")
    assert table.frame.to_dict("list") == {
        "a.b": ["1", ""],
        "label": ["x|y", "x"],
        "c": ["", "true"],
    }


@pytest.mark.parametrize("encoding", [None, "utf-8", "cp1250"])
@pytest.mark.parametrize(
    "cell",
    ["+POSITIVE", "~{<:Ky2;S{#~}", "\x1b$B$3$s\x1b(B", "<meta charset=koi8-r>é", "Ã©tÃ© 日本 🙂"],
)
def test_ascii_and_utf8_are_never_changed(tmp_path, cell, encoding):
    content = f"text,label\n{cell},a\n" + "-NEGATIVE,b\n+POSITIVE,a\n" * 15
    with collect_notes() as notes:
        table = read(tmp_path, content.encode(), encoding=encoding)
    assert table.cells("text")[0] == cell
    assert notes == []


@pytest.mark.parametrize(
    "cell", ["Große Straße", "España", "Tromsø", "5 µg", "città", "£5", "it’s"]
)
def test_one_accent_in_a_file_is_windows_1252(tmp_path, cell):
    content = "x,text,label\n" + "1.5,Main Street,a\n2.25,Bern,b\n" * 45 + f"1,{cell},a\n"
    assert read(tmp_path, content.encode("cp1252")).cells("text")[90] == cell


@pytest.mark.parametrize(
    ("encoding", "cell"),
    [
        ("cp1251", "очень хороший товар и быстрая доставка"),
        ("cp1253", "η παραγγελία ήρθε πολύ αργά"),
        ("shift-jis", "配送が遅いので商品を返品したいです"),
        ("euc-kr", "배송이 너무 느려서 환불하고 싶어요"),
        ("gbk", "发货太慢了我要退货"),
    ],
)
def test_text_in_another_script_is_recognised_with_a_note(tmp_path, encoding, cell):
    content = "text,label\n" + f"{cell},a\n" * 9
    with collect_notes() as notes:
        assert read(tmp_path, content.encode(encoding)).cells("text")[0] == cell
    assert "data.encoding" in notes[0]


@pytest.mark.parametrize(
    ("encoding", "cell"),
    [("cp1251", "очень хороший товар"), ("shift-jis", "日本\\a~"), ("utf-8", "\x1b[31mred\x1b[0m")],
)
def test_a_named_encoding_is_obeyed(tmp_path, encoding, cell):
    content = f"text,label\n{cell},a\n".encode(encoding)
    with collect_notes() as notes:
        assert read(tmp_path, content, encoding=encoding).cells("text")[0] == cell
    assert notes == []


def test_negative_numbers_may_be_written_in_many_ways():
    assert as_numbers(pd.Series(["-5", "−5", "(5)", "5-", "-$5", "'-5"]))[0].tolist() == [-5] * 6


def test_the_files_other_columns_settle_an_ambiguous_number(tmp_path):
    assert read(tmp_path, b"x;y;label\n1,234;0,5;a\n").numbers("x")[0] == [1.234]
    assert as_numbers(pd.Series(["1,234"]))[0] == [1234]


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
        (b"x,label,label\n1,2,a\n", "more than one column is called 'label'"),
        (b"x,y,label\n1,2,a\n1,2,a\n3,b\n4,5,b\n", "line 4: 2 cells"),
        (b"x,y,label\n1,2,a\n1,2,a\n3,4,5,b", "line 4: 4 cells"),
        (b"x,y,label\n1,2,a\n1,2,a\nlost\n4,5,b\n", "line 4: 1 cells"),
        (gzip.compress(CLEAN.encode())[:-9], "ended before"),
        (b'x,y,label\n1,"a,b",c\n1,"open,a\n1,2,a\n3,"4",b\n', "line 3: a quotation mark"),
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
        with collect_notes() as notes:
            table = read_table([str(pattern)], "data.path", ["label"])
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
        read_table([str(tmp_path)], "data.path", ["label"])


def test_files_past_the_limit_are_refused_unread(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(paths.MAX_BYTES + 1)
    with pytest.raises(InputError, match="the limit is 2 GiB"):
        read_table([str(tmp_path)], "data.path", ["label"])


def test_an_assumed_encoding_is_noted_and_a_key_settles_it(tmp_path):
    text = "town,label\nŁódź,a\nKraków,b\n"
    with collect_notes() as notes:
        read(tmp_path, text.encode("cp1250"))
    assert "data.encoding" in notes[0]
    for content in (text.encode("cp1250"), text.encode(), text.encode("utf-16")):
        assert read(tmp_path, content, encoding="cp1250").cells("town")[0] == "Łódź"


def test_a_stray_byte_in_utf8_is_not_passed_over(tmp_path):
    content = "name,label\nJosé,a\n".encode() + b"Ren\xe9e,b\n"
    with collect_notes() as notes:
        read(tmp_path, content)
    assert "data.encoding" in notes[0]
    with pytest.raises(InputError, match=r"line 3\. Set data\.encoding"):
        read(tmp_path, content, encoding="utf-8")


@pytest.mark.parametrize("closing", ['"c d', 'c d"', "c d"])
def test_a_stray_quotation_mark_swallows_no_rows(tmp_path, closing):
    texts = ["a b", '"a b', "b c", "a c", closing, "d"]
    content = "text\tlabel\n" + "".join(f"{text}\tx\n" for text in texts)
    with collect_notes() as notes:
        assert read(tmp_path, content.encode()).cells("text").tolist() == texts
    assert "line 3" in notes[0]


def test_a_surveys_questions_under_the_header_are_no_data(tmp_path):
    content = b"x,label\nHow large?,Which?\nQID1,QID2\n" + b"1,a\n2,b\n" * 9
    assert set(read(tmp_path, content).cells("label")) == {"a", "b"}


def test_every_line_that_gives_no_row_is_counted(tmp_path):
    content = b'Export\nx,y,label\n1,"a\nb",p\n# checked\n2,c,q\n3,d,p\n4,e,q\nTotal,,\n'
    with collect_notes() as notes:
        assert read(tmp_path, content).cells("y").tolist() == ["a\nb", "c", "d", "e"]
    for words in ("title", "several lines", "comment", "totals", "4 rows of data in 9 lines"):
        assert words in notes[0]


def test_a_number_that_could_be_either_is_named_and_a_key_settles_it(tmp_path):
    content = b"x;label\n2,511;a\n"
    with collect_notes() as notes:
        assert read(tmp_path, content).numbers("x")[0] == [2511]
    assert "data.decimal=comma" in notes[0]
    assert read(tmp_path, content, decimal="comma").numbers("x")[0] == [2.511]
    assert read(tmp_path, b"x,y,label\n1.911,0.5,a\n", decimal="comma").numbers("x")[0] == [1.911]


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


@pytest.mark.parametrize("kind", ["dta", "sav", "xpt", "csv.zip", "csv.bz2"])
def test_other_programs_files_are_found_in_a_folder_and_read(tmp_path, kind):
    path = str(tmp_path / f"north.{kind}")
    if kind in ("dta", "sav"):
        write = getattr(pyreadstat, f"write_{kind}")
        coded = ROWS.assign(label=[1, 2] * 2)
        write(coded, path, variable_value_labels={"label": {1: "a", 2: "b"}})
    elif kind == "xpt":
        pyreadstat.write_xport(ROWS, path)
    else:
        ROWS.to_csv(path, index=False)
    table = read_table([str(tmp_path)], "data.path", ["label"])
    assert_clean(table)
    assert paths.site_names({table.parts[0].name: True}) == ["north"]


@pytest.mark.parametrize(
    "content",
    [
        b"\n".join([b"1," * 200_000 + b"2"] * 3),
        b"".join(b'{"k%d": 1, "j%d": 2}\n' % (n, n) for n in range(10_000)),
    ],
)
def test_too_many_columns_are_refused_before_any_table_is_made(tmp_path, monkeypatch, content):
    monkeypatch.setattr("pyarrow.csv.read_csv", None)
    monkeypatch.setattr("pyarrow.record_batch", None)
    monkeypatch.setattr(pd, "concat", None)
    with pytest.raises(InputError, match="columns; the limit is 10,000"):
        read(tmp_path, content)


def test_a_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text_file, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="unpacks to over"):
        read(tmp_path, gzip.compress(CLEAN.encode() * 100))
