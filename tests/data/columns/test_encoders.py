"""Properties of the encoders, over any cells."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsift.data.columns.encoders import (
    CLIP,
    CategoryColumn,
    NumberColumn,
    TableEncoder,
    WordsColumn,
)
from fedsift.data.tables import Part, Table

pytestmark = pytest.mark.slow

ENCODER = TableEncoder(
    columns=[
        NumberColumn(name="number", mean=3, scale=2, marks_missing=True),
        CategoryColumn(name="category", values=["east", "west"]),
        WordsColumn(name="text", weights=[1.0] * 32),
    ]
)
ROWS = st.lists(
    st.tuples(
        st.none() | st.floats(allow_infinity=False),
        st.sampled_from(["east", " West", "north", "", None]),
        st.none() | st.text(max_size=20),
    ),
    min_size=1,
    max_size=12,
)


def table_of(rows):
    frame = pd.DataFrame(rows, columns=["number", "category", "text"]).astype({"number": float})
    return Table("rows", frame, [Part("rows", len(rows), Path())], np.arange(len(rows)))


@given(ROWS)
def test_features_are_what_the_formulas_give(rows):
    features = ENCODER.encode(table_of(rows))
    assert (features.shape, features.dtype) == ((len(rows), 36), np.float32)
    for (number, category, _), row in zip(rows, features, strict=True):
        missing = number is None or np.isnan(number)
        score = 0 if missing else np.clip((number - 3) / 2, -CLIP, CLIP)
        np.testing.assert_allclose(row[:2], [score, missing], atol=1e-5)
        assert row[2:4].tolist() == [category == "east", category == " West"]
        assert round(float(np.linalg.norm(row[4:])), 4) in (0, 3)


@given(ROWS, st.data())
def test_a_rows_features_depend_on_no_other_row_nor_on_the_stored_form(rows, data):
    chosen = data.draw(st.lists(st.integers(0, len(rows) - 1), min_size=1))
    stored = TableEncoder.model_validate_json(ENCODER.model_dump_json())
    alone = stored.encode(table_of([rows[place] for place in chosen]))
    np.testing.assert_array_equal(alone, ENCODER.encode(table_of(rows))[chosen])
