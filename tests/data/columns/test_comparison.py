"""A site is compared with the others, and new rows with training."""

import numpy as np
import pandas as pd
import pytest

import fedsift
from fedsift.config.parse import parse
from fedsift.data.readers.python_objects import Inputs
from fedsift.sim.simulation import simulate


def clinic(seed, rows=40):
    rng = np.random.default_rng(seed)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(400, size=rows), "D")
    columns = {"weight": rng.normal(75, 12, rows).round(1), "dose": rng.lognormal(size=rows)}
    columns |= {"ward": rng.choice(["east", "west"], rows), "seen": days.strftime("%Y-%m-%d")}
    return pd.DataFrame(columns | {"label": rng.choice(["ill", "well"], rows)})


def checks(sites):
    given = (inputs := Inputs()).taken_from({"data.path": sites, "data.label": "label"})
    return [note for note in simulate(parse(given), inputs.frames).notes if "Check" in note]


CHANGES = {
    "grams": ("weight", lambda cells: cells * 1000, "far larger"),
    "pounds": ("weight", lambda cells: cells * 2.2, "far larger"),
    "milli": ("dose", lambda cells: cells / 1000, "far smaller"),
    "sentinel": ("weight", lambda cells: cells.mask(cells.index % 9 == 0, -999), "far beyond"),
    "zeros": ("weight", lambda cells: cells * 0, "0 in nearly every row"),
    "empty": ("dose", lambda cells: cells * np.nan, "empty"),
    "words": ("ward", lambda cells: cells.str[0], "not known"),
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_the_site_and_the_column_that_stand_apart_are_named(change):
    column, changed, words = CHANGES[change]
    sites = {name: clinic(seed) for seed, name in enumerate("abc")}
    sites["c"][column] = changed(sites["c"][column])
    (note,) = checks(sites)
    assert note.startswith(f"Check at c: {column!r}")
    assert words in note


def test_serial_numbers_among_dates_and_other_names_for_the_classes_are_named():
    sites = {"a": clinic(0), "b": clinic(1), "c": clinic(2)}
    sites["c"] = sites["c"].assign(seen=45_000 + np.arange(40) % 7, label=["p", "q"] * 20)
    seen, labels = checks(sites)
    assert seen.startswith("Check at c: 'seen': numbers")
    assert labels.startswith("Check at c: its labels 'p', 'q'")


def test_half_of_the_sites_may_differ_from_the_other_half():
    sites = {name: clinic(seed) for seed, name in enumerate("abcd")}
    for name in "cd":
        sites[name]["weight"] *= 1000
    assert any(note.startswith("Check at c, d: 'weight': far larger") for note in checks(sites))


def test_units_are_compared_even_where_the_numbers_are_alike():
    sites = {name: clinic(seed) for seed, name in enumerate("abc")}
    for name, unit in zip("abc", "$$€", strict=True):
        sites[name]["weight"] = unit + sites[name]["weight"].astype(str)
    assert checks(sites) == [
        "Check the units of 'weight', which are not converted: one at a, b; another at c."
    ]


@pytest.mark.parametrize("seed", range(5))
def test_sites_that_differ_by_chance_get_no_note(seed):
    sizes = [8, 15, 40, 200]
    assert checks({f"s{n}": clinic([seed, n], rows) for n, rows in enumerate(sizes)}) == []


@pytest.mark.slow
def test_new_rows_are_compared_with_training(audit):
    run = fedsift.load(audit({"a": clinic(0), "b": clinic(1)}, label="label")["out"])
    new = clinic(2)
    assert run.predict(new).attrs["notes"] == []
    for column, changed, words in CHANGES.values():
        (note,) = run.predict(new.assign(**{column: changed(new[column])})).attrs["notes"]
        assert repr(column) in note
        assert words in note
    assert "far larger" in run.predict(new[:1].assign(weight=70_000)).attrs["notes"][0]


@pytest.mark.slow
def test_a_deployed_site_compares_itself_with_the_masked_totals(flower_apps, tmp_path):
    paths = {name: tmp_path / f"{name}.csv" for name in "abc"}
    for seed, (name, path) in enumerate(paths.items()):
        rows = clinic(seed)
        rows.assign(weight=rows["weight"] * (1000 if name == "c" else 1)).to_csv(path, index=False)
    settings = "data.label=label", "rounds=1", "privacy.level=masked", "strategy.name=fedavg"
    notes = flower_apps(paths).run(*settings)["notes"]
    assert any(note.startswith("Check at c: 'weight': far larger") for note in notes)


RANGES = ["0-4", "5-9", "10-14", "15-19", "20-24", "25-29"]
RESAVED = {"5-9": "9-May", "10-14": "14-Oct"}  # as Excel saves them


def with_ranges(seed):
    return clinic(seed, rows=90).assign(size=RANGES * 15)


@pytest.mark.slow
def test_new_rows_with_a_few_unknown_categories_are_noted(audit):
    run = fedsift.load(audit({"a": with_ranges(0), "b": with_ranges(1)}, label="label")["out"])
    new = with_ranges(2)
    assert run.predict(new).attrs["notes"] == []
    one_typo = new.assign(size=["0 to 4", *new["size"][1:]])
    for changed in (new.replace(RESAVED), one_typo):
        (note,) = run.predict(changed).attrs["notes"]
        assert "'size': values that are not known in training" in note


def test_a_site_whose_ranges_became_dates_is_named():
    sites = {"a": with_ranges(0), "b": with_ranges(1), "c": with_ranges(2).replace(RESAVED)}
    (note,) = checks(sites)
    assert note.startswith("Check at c: 'size': values that are not known")
