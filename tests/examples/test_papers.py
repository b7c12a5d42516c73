"""The papers in examples/papers, and the module that they share."""

import hashlib
import importlib
import json
from dataclasses import replace
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from fedsift import InputError
from fedsift.config.parse import parse
from fedsift.sweeps.plan import read_plan

FOLDER = Path(__file__).parents[2] / "examples" / "papers"
PAPERS = sorted(path.stem for path in FOLDER.glob("*.py") if "\ndef sweeps(" in path.read_text())


@pytest.fixture
def shared(monkeypatch):
    """The module paper.py, with its folder on the path, as when a paper is run."""
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module("paper")


@pytest.mark.parametrize("size", ["small", "full"])
@pytest.mark.parametrize("name", PAPERS)
def test_every_run_of_a_paper_has_valid_settings(name, size, shared, tmp_path, monkeypatch):
    def empty_file(paper, file):
        path = tmp_path / file.name
        path.parent.mkdir(exist_ok=True)
        path.touch()
        return str(path)

    monkeypatch.setattr(shared.Paper, "file", empty_file)
    paper = shared.Paper(tmp_path, size, dry_run=True)
    sweeps = shared.chosen_sweeps(paper, importlib.import_module(name).sweeps)

    assert sweeps
    for sweep in sweeps.values():
        cells = read_plan(sweep, out=tmp_path / "out").layout.cells
        for settings in {json.dumps(cell.settings) for cell in cells}:
            parse(json.loads(settings))


def test_only_the_sweeps_asked_for_need_their_files(shared, tmp_path):
    sweeps = importlib.import_module("clex").sweeps
    paper = shared.Paper(tmp_path / "out", data=tmp_path)

    assert list(shared.chosen_sweeps(replace(paper, only=("fashion",)), sweeps)) == ["fashion"]
    with pytest.raises(InputError, match=r"train-0\.parquet is missing"):
        shared.chosen_sweeps(paper, sweeps)


def test_another_built_in_set_is_not_read_from_the_folder_of_the_papers_own(shared, tmp_path):
    (tmp_path / "cifar10").mkdir()
    paper = shared.Paper(tmp_path / "out", data=tmp_path)
    on_cifar100 = replace(paper, overrides=("data.name=cifar100",))

    assert paper.built_in("cifar10")["data.path"] == str(tmp_path / "cifar10")
    assert "data.path" not in on_cifar100.built_in("cifar10")


def test_a_papers_own_arguments_are_told_from_settings(shared, tmp_path):
    words = ["size=full", f"data={tmp_path}", "rounds=2", "only=a,b", "--dry-run", "shard=1/2"]
    paper = shared.parse_arguments("pta", words)

    out = Path("runs/pta-full").absolute()
    assert paper == shared.Paper(out, "full", tmp_path, ("a", "b"), True, ("rounds=2",), "1/2")
    assert paper.by_size(small=1, full=2) == 2
    for word, message in [("size=huge", "small or full"), ("full", "not KEY=VALUE")]:
        with pytest.raises(InputError, match=message):
            shared.parse_arguments("pta", [word])


def test_a_file_is_downloaded_once_and_only_if_it_is_the_right_one(shared, tmp_path):
    source = tmp_path / "source.mat"
    source.write_bytes(b"rows")
    file = shared.DataFile("set.mat", source.as_uri(), hashlib.sha256(b"rows").hexdigest())
    paper = shared.Paper(tmp_path / "out", data=tmp_path / "data")

    with pytest.raises(InputError, match="a dry run fetches nothing"):
        replace(paper, dry_run=True).file(file)
    with pytest.raises(InputError, match=r"invalid hash.*Save file:"):
        paper.file(replace(file, sha256="0" * 64))
    with pytest.raises(InputError, match=r"is missing\. Ask its authors"):
        paper.file(shared.DataFile("set.mat", "Ask its authors."))
    assert Path(paper.file(file)).read_bytes() == b"rows"

    source.unlink()
    assert replace(paper, data=tmp_path).file(file) == str(tmp_path / "data" / "set.mat")


def test_a_paper_runs_the_sweeps_asked_for_and_then_its_figures(shared, tmp_path, monkeypatch):
    def sweep(plan, *overrides, out, dry_run, **options):
        return plan, overrides, out, dry_run

    def sweeps(paper):
        return {"first": {"seeds": 1}, "second": {"seeds": 2}}

    def finish(paper, results):
        assert results == {"second": ({"seeds": 2}, ("rounds=2",), tmp_path / "second", False)}
        paper.save(Figure(figsize=(1, 1)), "empty")

    monkeypatch.setattr("fedsift.sweep", sweep, raising=False)
    paper = shared.Paper(tmp_path, only=("second",), overrides=("rounds=2",))

    shared.run(replace(paper, dry_run=True), sweeps, finish)
    shared.run(replace(paper, shard="1/2"), sweeps, finish)
    assert not list(tmp_path.iterdir())
    shared.run(paper, sweeps, finish)
    assert {path.name for path in (tmp_path / "figures").iterdir()} == {"empty.pdf", "empty.png"}
    with pytest.raises(InputError, match="none of first, second"):
        shared.run(replace(paper, only=("third",)), sweeps)
