"""Files of any format as one table, alone or several together."""

import json

import pandas as pd
import pyreadstat
import pytest

from fedsift import InputError
from fedsift.core.notes import collect_notes
from fedsift.data import paths
from fedsift.data.readers.any_table import read_table
from tests.data.readers.saved_tables import ROWS, assert_clean, read


def test_json_records_may_nest_and_differ(tmp_path):
    records = [{"a": {"b": 1}, "label": ["x", "y"]}, {"label": "x", "c": True}]
    table = read(tmp_path, json.dumps(records, indent=2).encode(), name="rows.json")
    assert table.frame.to_dict("list") == {
        "a.b": ["1", ""],
        "label": ["x|y", "x"],
        "c": ["", "true"],
    }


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
