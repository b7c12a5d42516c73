"""The check of a site's data, by itself and when the site starts."""

import logging
import shutil

import numpy as np
import pytest
import scipy.io
from PIL import Image

from fedsift import InputError
from fedsift.deploy.inspection import start_check
from fedsift.deploy.inspection.data_check import check_data
from fedsift.deploy.inspection.start_check import check_at_start

LABEL = {"data.label": "label"}
ROWS = "".join(f"{n},{n % 7},{'ill' if n % 3 else 'well'}\n" for n in range(30))
TABLE = "age,dose,label\n" + ROWS


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def test_the_rows_the_label_column_and_the_classes_are_reported(data):
    text = (TABLE + "1,2,?\n3,4,ill|well\n5,6,other\n").replace(",", ";").replace("\n", "\r\n")
    (data / "rows.csv").write_text(text, "utf-8-sig")
    report = check_data(data, LABEL)
    assert report.facts[:5] == [
        "Read 33 rows and 3 columns from rows.csv.",
        "The labels are in the column 'label'.",
        "3 classes, with their rows: 'ill' (20), 'other' (1), 'well' (10).",
        "Without a label: 1 row.",
        "With several labels: 1 row.",
    ]
    assert (report.doubts, report.problems) == ([], [])


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("rows.csv", TABLE.replace("label", "lable"), "Did you mean 'lable'?"),
        ("rows.csv", "", "found no table"),
        ("rows.xlsx", TABLE, "not readable as a workbook"),
        ("notes.docx", TABLE, "neither tables nor images"),
        ("scan.png", TABLE, "cannot be read"),
        ("rows.mat", TABLE, "rows.mat"),
    ],
)
def test_what_no_run_could_read_is_a_problem(data, name, content, words):
    (data / name).write_text(content)
    (problem,) = check_data(data, LABEL).problems
    assert words in problem


ACCEPTABLE = {
    "one class": (TABLE.replace("well", "ill").encode(), LABEL, "Every label is 'ill'"),
    "no labels": (TABLE.replace("well", "").replace("ill", "").encode(), LABEL, "No row has"),
    "no header": (ROWS.encode(), LABEL, "no header names"),
    "unknown label": (TABLE.encode(), {}, "data.label"),
    "many values": (TABLE.encode(), {"data.label": "age"}, "may refuse"),
    "a code page": (
        TABLE.replace("label", "příznak").encode("cp1250"),
        {"data.label": "příznak"},
        "server's data.encoding",
    ),
}


@pytest.mark.parametrize("case", ACCEPTABLE)
def test_what_the_servers_settings_or_other_sites_may_settle_is_only_a_doubt(data, case):
    content, settings, words = ACCEPTABLE[case]
    (data / "rows.csv").write_bytes(content)
    report = check_data(data, settings)
    assert report.problems == []
    (doubt,) = report.doubts
    assert words in doubt


def test_columns_are_matched_as_loosely_as_between_sites(data):
    (data / "rows.csv").write_text(TABLE.replace("label", "Final_Label"))
    report = check_data(data, {"data.label": "final label", "data.drop": ["only elsewhere"]})
    assert (report.doubts, report.problems) == ([], [])
    assert "'ill' (20)" in str(report)


def test_the_kind_of_data_is_told_from_the_files(data, graph):
    for name in ("cat", "dog"):
        (data / "images" / name).mkdir(parents=True)
    for number, name in enumerate(["cat", "cat", "dog"]):
        Image.new("L", (8, 8), number).save(data / "images" / name / f"{number}.png")
    assert "'cat' (2), 'dog' (1)" in str(check_data(data / "images", {}))

    (data / "matrix").mkdir()
    (data / "matrix/._rows.mat").write_bytes(b"what macOS adds")
    arrays = {"data": np.arange(40.0).reshape(20, 2), "target": np.eye(2)[[0, 1] * 10].T}
    scipy.io.savemat(data / "matrix/rows.mat", arrays)
    assert check_data(data / "matrix", {}).facts[0] == "Read 20 rows from rows.mat."

    (data / "graph").mkdir()
    shutil.copy(graph["data.path"], data / "graph")
    assert " nodes from " in check_data(data / "graph", {}).facts[0]


def test_a_site_without_data_is_refused_at_its_start(data):
    with pytest.raises(InputError, match="is missing"):
        check_at_start(data.parent, data / "absent", LABEL)
    for name in (".DS_Store", "Thumbs.db", "~$rows.xlsx", ".git/rows.csv", "cats/desktop.ini"):
        (data / name).parent.mkdir(exist_ok=True)
        (data / name).write_text(TABLE)
    (data / "loop").symlink_to(data)
    with pytest.raises(InputError, match="is empty"):
        check_at_start(data.parent, data, LABEL)


def test_the_start_reads_only_small_data_before_the_first_run(data, caplog, monkeypatch):
    def logged():
        caplog.clear()
        with caplog.at_level(logging.INFO):
            check_at_start(data.parent, data, {"data.label": "diagnosis"})
        return caplog.text

    (data / "rows.csv").write_text(TABLE)
    assert "Mend this: data.label" in logged()
    monkeypatch.setattr(start_check, "MAX_BYTES_AT_START", 100)
    assert "too large" in logged()
    (data.parent / "runs/main").mkdir(parents=True)
    (data.parent / "runs/main/start.json").touch()
    assert logged() == ""


@pytest.mark.slow
def test_a_run_reads_the_same_file_of_arrays_as_the_check(flower_apps, tmp_path):
    sites = {name: tmp_path / name for name in ("north", "south")}
    for seed, folder in enumerate(sites.values()):
        folder.mkdir()
        (folder / "._rows.mat").write_bytes(b"what macOS adds")
        features = np.random.default_rng(seed).normal(size=(40, 2))
        scipy.io.savemat(
            folder / "rows.mat", {"data": features, "target": np.eye(2)[[0, 1] * 20].T}
        )
    settings = "data.path=sites:*.mat", "rounds=1", "strategy.name=fedavg", "audit.judge=model"
    assert [site["rows"] for site in flower_apps(sites).run(*settings)["sites"]] == [32, 32]
