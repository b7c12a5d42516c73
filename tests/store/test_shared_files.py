"""What is meant to be shared holds no cell, though the cells give rise to every kind of note."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat
import pytest

SHARED = ("report.html", "result.json", "start.json", "metrics.jsonl")
MARKS = ("zqx", "987,654", "987654", "7654321")  # each planted cell holds one of these
ROWS = 60


def planted(site):
    """Return a site's rows. Site c differs from the others in each way that gets a note."""
    rng, odd = np.random.default_rng(ord(site)), site == "c"
    labels = np.array(["ill", "well"] * (ROWS // 2))
    columns = {
        "score": rng.normal(size=ROWS).round(2) + 3 * (labels == "ill"),
        "street": [f"Zqxstraße {site}{n}" for n in range(ROWS)],
        "patient_id": [f"zqx-{site}-{n // 2}" for n in range(ROWS)],
        "ward": rng.choice(["zqx north", "zqx south"] if odd else ["zqx east", "zqx west"], ROWS),
        "smokes": rng.choice(["yes", "no", "1", "0"], ROWS),
        "weight": [f"{n} {'zqxlb' if odd else 'zqxkg'}" for n in rng.integers(50, 99, ROWS)],
        "dose": ["zqx unknown", "-7654321" if odd else "5", *rng.integers(1, 40, ROWS - 2)],
        "seen": ["zqx never", *(f"0{1 + n % 9}/0{1 + n % 7}/2024" for n in range(ROWS - 1))],
        "remark": [f"zqx said that day {n} was\nlong" for n in rng.integers(40, size=ROWS)],
        "verdict": [f"zqx {label}" for label in labels],
        "constant": "zqx same",
    }
    return pd.DataFrame(columns | {"label": labels})


@pytest.fixture
def files(tmp_path):
    """Each site's file, in Windows-1252, with a title, a row of units and a footnote."""
    paths = {site: tmp_path / f"{site}.csv" for site in "abc"}
    for site, path in paths.items():
        header, body = planted(site).to_csv(index=False).split("\n", 1)
        units = "zqx points" + "," * header.count(",")
        text = f"Zqx export\n{header}\n{units}\n{body}Source: zqx records\n"
        path.write_bytes(text.encode("cp1252"))
    return paths


def assert_no_marks(text, where):
    assert not [mark for mark in MARKS if mark in text.casefold()], where


def assert_shares_no_cell(result, *expected_notes):
    for name in SHARED:
        assert_no_marks(Path(result["out"], name).read_text(), name)
    for words in expected_notes:
        assert words in " ".join(result["notes"])


@pytest.mark.slow
def test_notes_on_tables_quote_no_cell(audit, files, tmp_path):
    assert_shares_no_cell(
        audit(tmp_path / "*.csv", label="label"),
        *("Windows-1252", "of title", "of units", "of notes at the end", "of several lines"),
        *("identifiers", "give the label away", "constant", "yes and no", "not numbers"),
        *("not dates", "not known", "far beyond", "Check the units"),
    )


@pytest.mark.slow
def test_notes_on_numbers_and_codes_quote_no_cell(audit, tmp_path):
    rows = pd.DataFrame({"pay": [987_654, *range(1001, 1060)], "label": ["ill", "well"] * 30})
    rows.assign(pay=rows["pay"].map("{:,}".format)).to_csv(tmp_path / "a.csv", index=False)
    labels = {"pay": {987_654: "zqx refused"}}
    pyreadstat.write_sav(rows, str(tmp_path / "b.sav"), variable_value_labels=labels)
    assert_shares_no_cell(audit(tmp_path, label="label"), "as thousands", "labelled codes")


@pytest.mark.slow
def test_only_the_log_names_an_unreadable_image(audit, stripes, caplog):
    (next(stripes.iterdir()) / "zqx-patient.png").write_text("no image")
    with caplog.at_level(logging.WARNING):
        assert_shares_no_cell(audit(stripes), "1 image(s) cannot be read")
    assert "zqx-patient.png" in caplog.text


@pytest.mark.slow
def test_a_deployment_shares_no_cell(flower_apps, files):
    apps = flower_apps(files)
    result = apps.run("data.label=label", "rounds=1", "strategy.name=fedavg")
    assert_shares_no_cell(result, "not known", "Check the units")
    for site in files:
        assert_no_marks((apps.folder / site / "runs/main/start.json").read_text(), site)
    # Only these tasks are documented to name a site's common categories and its units.
    for call, reply in apps.heard:
        if call.task not in ("categories", "oddities"):
            assert_no_marks(repr((reply.values, reply.failures, reply.traceback)), call.task)


@pytest.mark.parametrize(
    "last_lines", ["zqx,1\n" + "1," * 11 + "ill\n", "1," * 2 + "zqx-c-0," + "1," * 8 + "ill\n"]
)
def test_a_deployed_sites_error_keeps_its_cells_in_its_own_log(
    flower_apps, files, caplog, last_lines
):
    for site, path in files.items():
        rows = planted(site).assign(patient_id=[f"zqx-{site}-{n}" for n in range(ROWS)])
        path.write_text(rows.to_csv(index=False) + last_lines * (site == "c"))
    apps = flower_apps(files)
    with pytest.raises(Exception, match="its own log") as raised:
        apps.run("data.label=label", "data.id=patient_id", "rounds=1")
    assert "zqx" in caplog.text
    assert_no_marks(str(raised.value), "the server's error")
    assert_no_marks(repr([reply.failures for _, reply in apps.heard]), "the replies")
