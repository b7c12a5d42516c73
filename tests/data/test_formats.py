"""The table of file formats, and what it takes to add one."""

import importlib
import sys
from types import SimpleNamespace

import pandas as pd

from fedsift.core.notes import add_note, collect_notes
from fedsift.data.formats import FORMATS, Format
from fedsift.data.readers.any_table import read_table
from fedsift.data.readers.base import FileTable


def test_every_format_names_a_reader():
    for format in FORMATS.values():
        module, function = format.reader.split(":")
        assert callable(
            getattr(importlib.import_module(f"fedsift.data.readers.{module}"), function)
        )


def test_a_new_format_takes_one_reader_and_one_line(tmp_path, monkeypatch):
    def read(path, options):
        add_note("feathers")
        return FileTable(pd.read_feather(path))

    monkeypatch.setitem(sys.modules, "fedsift.data.readers.feather", SimpleNamespace(read=read))
    monkeypatch.setitem(FORMATS, ".feather", Format("feather:read"))
    pd.DataFrame({"x": [1, 2], "label": ["a", "b"]}).to_feather(tmp_path / "rows.feather")
    with collect_notes() as notes:
        table = read_table([str(tmp_path)], "data.path", ["label"])
    assert table.cells("label").tolist() == ["a", "b"]
    assert notes == ["Found in rows.feather: feathers."]
