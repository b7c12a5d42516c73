"""Parquet, SPSS and Stata store types, which must survive reading."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest

from fedsift import InputError
from fedsift.config.schema import DataSettings
from fedsift.core.notes import collect_notes
from fedsift.data.columns.dates import as_days
from fedsift.data.readers.any_table import read_rows


def read(path):
    data = DataSettings(path=str(path), label="label")
    return read_rows(data, None)


def read_column(tmp_path, column):
    table = pa.table({"when": column, "label": ["a"] * len(column)})
    pq.write_table(table, tmp_path / "a.parquet")
    return read(tmp_path / "a.parquet")


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "first"), [(pa.int64(), 2**62), (pa.uint64(), 2**63)])
def test_long_ids_beside_a_missing_one_stay_exact(audit, blobs, tmp_path, kind, first):
    ids = [None, *range(first, first + 59)]
    table = pa.table(blobs(["a", "b"] * 30)).append_column("customer_id", pa.array(ids, kind))
    pq.write_table(table, tmp_path / "a.parquet")
    result = audit(tmp_path / "a.parquet", label="label")
    assert "Left out, as identifiers: customer_id. data.keep would use them." in result["notes"]
    files = Path(result["out"]).glob("sites/*/corrected.csv")
    written = pd.concat(pd.read_csv(file, dtype=str, na_filter=False) for file in files)
    assert sorted(written["customer_id"]) == ["", *map(str, ids[1:])]


@pytest.mark.parametrize(
    "column",
    [
        pa.array([19_000, 3_000_000, None], pa.date32()),
        pa.array([19_000, -800_000, None], pa.date32()),
        pa.array([19_000 * 86_400, 3 * 10**11, None], pa.timestamp("s", "UTC")),
        pa.array([19_000 * 86_400, 3 * 10**11, None], pa.timestamp("s", "Europe/Paris")),
    ],
)
def test_a_year_that_python_cannot_hold_spoils_no_other_date(tmp_path, column):
    np.testing.assert_equal(
        as_days(read_column(tmp_path, column).cells("when")), [19_000, np.nan, np.nan]
    )


def test_a_time_keeps_its_nanoseconds(tmp_path):
    table = read_column(tmp_path, pa.array([3_600 * 10**9 + 123], pa.time64("ns")))
    assert table.cells("when").tolist() == ["01:00:00.000000123"]


def test_a_column_that_cannot_be_read_is_named(tmp_path):
    with pytest.raises(InputError, match="the column 'when' is not readable"):
        read_column(tmp_path, pa.array([[3_000_000]], pa.list_(pa.date32())))


@pytest.mark.parametrize("kind", ["sav", "dta"])
def test_a_measurement_with_a_few_labelled_codes_stays_numbers(tmp_path, kind):
    columns = {
        "age": ([31, 99, 45, 99, 52, 67], {99: "Refused", 98: "Unknown"}),
        "children": ([0, 1, 2, 3, -1, 1], {0: "None", -1: "Not asked"}),
        "agrees": ([1, 2, 3, 4, 5, 3], {1: "Not at all", 5: "Fully"}),
        "ward": ([1, 2, 1, 2, 3, np.nan], {1: "East", 2: "West"}),
        "label": ([1, 2, 3, 9, 1, 2], {9: "Other"}),
    }
    frame = pd.DataFrame({name: codes for name, (codes, _) in columns.items()})
    labels = {name: labels for name, (_, labels) in columns.items()}
    path = str(tmp_path / f"survey.{kind}")
    getattr(pyreadstat, f"write_{kind}")(frame, path, variable_value_labels=labels)
    with collect_notes() as notes:
        table = read(path)
    np.testing.assert_equal(table.cells("age").to_numpy(), [31, np.nan, 45, np.nan, 52, 67])
    np.testing.assert_equal(table.cells("children").to_numpy(), [0, 1, 2, 3, np.nan, 1])
    assert table.cells("agrees").tolist() == [1, 2, 3, 4, 5, 3]
    assert table.cells("ward").tolist() == ["East", "West", "East", "West", "3", ""]
    assert table.cells("label").tolist() == ["1", "2", "3", "Other", "1", "2"]
    assert "'age', 'children', read as missing" in notes[0]
