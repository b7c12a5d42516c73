import numpy as np
import pytest

from fedsift import InputError
from fedsift.data import tables
from fedsift.data.cells import names, numbers
from fedsift.data.tables import read_table

CLEAN = "size,town,label\n1.5,Zürich,a\n1200,Köln,b\n,Zürich,a\n"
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
}


def read(tmp_path, content, label="label", name="rows.csv"):
    (tmp_path / name).write_bytes(content)
    return read_table(str(tmp_path / name), "data.path", label)


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, form):
    table = read(tmp_path, SAVED[form])
    np.testing.assert_equal(numbers(table.cells["size"])[0], [1.5, 1200, np.nan])
    assert names(table.cells["town"]).tolist() == ["Zürich", "Köln", "Zürich"]
    assert names(table.cells["label"]).tolist() == ["a", "b", "a"]
    assert table.rows.tolist() == [0, 1, 2]


@pytest.mark.parametrize("header", ["", "x,y,z\n", "0,1,2\n"])
def test_a_label_by_number_works_with_or_without_a_header(tmp_path, header):
    table = read(tmp_path, f"{header}5,?,a\n6,7,b\n".encode(), label="3")
    assert table.cells[table.column("3", "data.label")].tolist() == ["a", "b"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no table"),
        (b"x,label\n", "no rows"),
        (b"x,x,label\n1,2,a\n", "more than one column is called 'x'"),
        (b"x,y,label\n1,2,a\n1,2,a\n3,b\n4,5,b\n", "line 4: 2 cells"),
        (b"x,y,label\n1,2,a\n1,2,a\n3,4,5,b", "line 4: 4 cells"),
        (b"PK\x03\x04\0\0", "neither text nor Parquet"),
        (b"PAR1 and then rubbish", "not readable as Parquet"),
    ],
)
def test_a_broken_file_is_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"rows\.csv.*{message}"):
        read(tmp_path, content)


def test_files_are_matched_by_column_name_and_keep_their_own_row_numbers(tmp_path):
    (tmp_path / "a.csv").write_text("x,label\n1,p\n2,q\n")
    (tmp_path / "b.csv").write_text("label,x\nr,3\n")
    for pattern in (tmp_path, tmp_path / "*.csv"):
        table = read_table(str(pattern), "data.path", "label")
        assert table.cells["x"].tolist() == ["1", "2", "3"]
        assert (table.files.tolist(), table.rows.tolist()) == (["a.csv"] * 2 + ["b.csv"], [0, 1, 0])
    (tmp_path / "c.csv").write_text("label,y\nr,3\n")
    with pytest.raises(InputError, match=r"c\.csv.*differ in their columns: x, y"):
        read_table(str(tmp_path), "data.path", "label")


def test_files_past_the_limit_are_refused_unread(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(tables.MAX_BYTES + 1)
    with pytest.raises(InputError, match="the limit is 2 GiB"):
        read_table(str(tmp_path), "data.path", "label")
