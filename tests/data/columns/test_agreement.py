"""How the sites agree on each column's encoding, and what they send for that."""

import numpy as np
import pandas as pd
import pytest

from fedsift import InputError
from fedsift.core.federation import add_up
from fedsift.core.notes import collect_notes
from fedsift.data.columns.agreement import Choices, agree
from fedsift.data.columns.survey import common_categories, summarise
from fedsift.data.readers.any_table import read_table
from fedsift.server.opening_tasks import summary

ROWS = 300
CLASSES = ["cat", "dog", "eel"]
LABELS = np.random.default_rng(0).integers(3, size=ROWS)
RNG = np.random.default_rng(1)
NAMES = np.array(CLASSES)[LABELS]


def table_of(columns):
    return read_table(["memory:t"], "data.path", [], {"memory:t": pd.DataFrame(columns)})


class Sites:
    def __init__(self, table, count):
        self.members, self.table = np.array_split(np.arange(len(table)), count), table
        self.named, self.totals = [], []

    def summary(self, question):
        parts = (summarise(self.table.take(m), LABELS[m], CLASSES, question) for m in self.members)
        self.totals.append(add_up(summary, dict(enumerate(parts))).total)
        return self.totals[-1]

    def categories(self, columns):
        named = [common_categories(self.table.take(m), columns).common for m in self.members]
        self.named += named
        return {name: sorted({v for own in named for v in own[name]}) for name in columns}


def agreed(columns, sites=3, **choices):
    """Return the encoder, the notes, and the sites with all that they sent."""
    table = table_of(columns)
    sites = Sites(table, sites)
    with collect_notes() as notes:
        encoder = agree(sites, table.columns, Choices(**choices))
    return encoder, " ".join(notes), sites


@pytest.mark.parametrize("sites", [1, 3, 20])
def test_the_scale_is_that_of_the_pooled_rows(sites):
    values = 1e9 + np.sort(np.random.default_rng(sites).normal(size=ROWS))
    (column,) = agreed({"x": values}, sites)[0].columns
    assert column.mean == pytest.approx(values.mean(), abs=1e-5)
    assert column.scale == pytest.approx(values.std(), rel=1e-5)


def test_numbers_are_scaled_and_categories_spread_out():
    columns = {"size": ["1", "3"] * 149 + ["", "oops"], "colour": ["red", "Blue", "blue"] * 100}
    encoder, notes, _ = agreed(columns | {"constant": "7"})
    features = encoder.encode(table_of({"Colour": ["ｂlue", "green"], "size": ["３", "?"]}))
    np.testing.assert_allclose(features, [[1, 0, 1, 0], [0, 1, 0, 0]], atol=1e-6)
    assert "In 'size', 1 cell(s) are not numbers" in notes
    assert "constant or nested: constant." in notes


def test_what_is_rare_at_a_site_is_not_sent():
    colour = np.array(["red", "blue"] * 150, object)
    colour[[0, 1, 2, 3, 100, 101, 102, 103]] = "secret"  # eight in all, but four at each site
    colour[200:205] = "green"
    income = np.where(np.arange(ROWS) == 7, 81234.5, np.nan)
    remark = [f"the patient named confidential{n} is well" for n in range(ROWS)]
    encoder, _, sites = agreed({"colour": colour, "income": income, "remark": remark})
    assert encoder.columns[0].values == ["blue", "green", "red"]
    assert "secret" not in str(sites.named)
    assert sites.totals[1].number_sums()[0][:3] == (0, 0, 2**17 * 3 / 4)


def test_a_word_counts_only_if_no_site_can_single_out_a_row_by_it():
    remark = np.array([f"the patient number {n} is well" for n in range(ROWS)], object)
    words = {"spread": [0, 100, 200], "local": [1, 2, 3], "lopsided": [4, 5, 104], "rare": [6, 7]}
    for word, rows in words.items():
        remark[rows] += f" {word}"
    encoder = agreed({"remark": remark})[0]
    counted = encoder.encode(table_of({"remark": [*words]})).any(1)
    assert counted.tolist() == [True, True, False, False]
    encoder = agreed({"remark": remark}, all_words=True)[0]
    assert encoder.encode(table_of({"remark": [*words]})).any(1).all()


@pytest.mark.parametrize("size", [1e-20, 1, 1e100])
def test_numbers_of_any_size_are_summed_exactly(size):
    values = size * np.random.default_rng(0).normal(-7, 1, ROWS)
    (column,) = agreed({"x": values, "same": size / 3})[0].columns
    assert (column.mean, column.scale) == pytest.approx((values.mean(), values.std()), 1e-12, 0)


def test_sites_of_two_rows_still_get_a_scale():
    values = np.random.default_rng(0).normal(500, 100, ROWS)
    features = agreed({"x": values}, sites=150)[0].encode(table_of({"x": values}))
    assert 0.3 < features.std() < 3


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("code", [f"p-{n * 7919 % 1000}" for n in range(ROWS)]),
        ("counter", RNG.permutation(ROWS) + 1000),
        ("gappy", np.cumsum(RNG.integers(1, 900, ROWS))),
        ("account", RNG.integers(10**8, 10**9, ROWS)),
        ("PatientID", RNG.integers(100, size=ROWS)),
        ("person", [f"Name{n} Surname{n}" for n in range(ROWS)]),
    ],
)
def test_identifiers_are_left_out_and_named(name, values):
    columns = {"x": np.linspace(0, 1, ROWS), name: values}
    encoder, notes, _ = agreed(columns)
    assert [column.name for column in encoder.columns] == ["x"]
    assert f"as identifiers: {name}." in notes
    assert len(agreed(columns, keep=[name])[0].columns) == 2


@pytest.mark.parametrize(
    "values",
    [
        np.array(["A", "B", "C"])[LABELS],
        LABELS * 10 + RNG.integers(2, size=ROWS),
        LABELS + RNG.normal(0, 0.01, ROWS),
        np.where(RNG.random(ROWS) < 0.75, NAMES, "dog").astype(object) + "_folder",
    ],
)
def test_a_column_that_gives_the_label_away_is_left_out_and_named(values):
    encoder, notes, _ = agreed({"x": np.linspace(0, 1, ROWS), "copy": values})
    assert [column.name for column in encoder.columns] == ["x"]
    assert "give the label away: copy." in notes


def test_honest_columns_are_kept():
    rng = np.random.default_rng(2)
    columns = {
        "strong": 6 * LABELS + rng.normal(size=ROWS),
        "salary": rng.integers(20_000, 90_000, ROWS),
        "Reynolds number": rng.normal(2000, 99, ROWS),
        "number of rooms": rng.integers(1, 9, ROWS),
        "store_id": rng.choice(["n", "s", "e"], ROWS),
        "telling": np.where(rng.random(ROWS) < 0.9, LABELS, 0).astype(str).astype(object) + "a!",
        "plan": rng.choice(["none", "none", "none", "bank"], ROWS),
        "seen": (np.datetime64("2024-01-01") + rng.integers(400, size=ROWS)).astype(str),
        "remark": [f"a {name} was seen on day {n}" for n, name in enumerate(NAMES)],
    }
    kinds = [column.kind for column in agreed(columns)[0].columns]
    assert kinds == ["number"] * 4 + ["category"] * 3 + ["date", "common words"]


def test_classes_that_are_merely_far_apart_lose_no_column():
    encoder, notes, _ = agreed({name: 99 * LABELS + RNG.normal(size=ROWS) for name in "abc"})
    assert len(encoder.columns) == 3
    assert "each decides the label alone" in notes


def test_with_no_column_left_the_refusal_says_why():
    with pytest.raises(InputError, match=r"No column is left.*name images.*: photo"):
        agreed({"photo": [f"absent/{n}.jpg" for n in range(ROWS)]})
