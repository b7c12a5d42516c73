"""Delimited text as people save it: titles, headers, quotation marks and numbers."""

import gzip
import lzma

import pandas as pd
import pytest

from fedsift import InputError
from fedsift.core.notes import collect_notes
from fedsift.data.cells import as_numbers
from tests.data.readers.saved_tables import CLEAN, ROWS, assert_clean, read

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


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, form):
    assert_clean(read(tmp_path, SAVED_FORMS[form]))


def test_what_was_inferred_is_said(tmp_path):
    text = "Export\n" + CLEAN.replace(",", ";").replace(".", ",")
    with collect_notes() as notes:
        read(tmp_path, text.encode("cp1252"))
    for words in ("rows.csv", "Windows-1252", "semicolons", "1 line(s) of title", "decimal commas"):
        assert words in notes[0]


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
