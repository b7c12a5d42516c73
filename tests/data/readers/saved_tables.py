"""One small table, and ways to save it, read it back and check it."""

import numpy as np
import pandas as pd

from fedsift.config.schema import DataSettings
from fedsift.data.cells import as_names
from fedsift.data.readers.any_table import read_table

CLEAN = "size,town,label\n1.5,Zürich,a\n1200,Köln,b\n,Zürich,a\n4,Köln,b\n"
ROWS = pd.DataFrame(
    {"size": [1.5, 1200, None, 4], "town": ["Zürich", "Köln"] * 2, "label": ["a", "b"] * 2}
)


def read(tmp_path, content, label="label", name="rows.csv", **keys):
    (tmp_path / name).write_bytes(content)
    data = DataSettings(**keys)
    return read_table([str(tmp_path / name)], "data.path", [label], data=data)


def assert_clean(table):
    np.testing.assert_equal(table.numbers("size")[0], [1.5, 1200, np.nan, 4])
    assert as_names(table.cells("town")).tolist() == ["Zürich", "Köln"] * 2
    assert as_names(table.cells("label")).tolist() == ["a", "b"] * 2
    assert table.rows.tolist() == [0, 1, 2, 3]
