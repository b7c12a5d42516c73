"""The terminal's summary gives the report's answers, within 80 columns."""

from pathlib import Path

import pytest
from rich.cells import cell_len

from fedsift.console.bar import plain_console
from fedsift.console.closing import print_summary
from tests.reports.invented_results import answers, many_sites, result, reviewed, site, visible

FOLDER = Path("/data", "a long name " * 8, "first")


def printed(run, capsys, folder=FOLDER):
    print_summary(plain_console(), run, folder)
    return capsys.readouterr().out


@pytest.mark.parametrize("name", ["[bold]north", "北京協和医院" * 20])
@pytest.mark.parametrize("columns", [200, 80, 60])
def test_only_commands_and_paths_pass_the_width(name, columns, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns))
    noise = reviewed(0.021, 0.011, 0.029)
    run = result(noise, site(name, noise, 1_000_000, review=100_000), site("b", visible(None)))
    output = printed(run, capsys)
    lines = [line for line in output.splitlines() if str(FOLDER) not in line]
    assert max(map(cell_len, lines)) <= min(columns, 80)
    (row,) = [line for line in lines if "1,000,000" in line]
    assert row.startswith(f"  {name[:3]}")
    assert "about 2.1%, between 1.1% and 2.9%" in row
    assert f"   fedsift review '{FOLDER}'\n" in output


def test_it_has_the_reports_words_and_counts_the_sites_that_it_leaves_out(capsys):
    run = many_sites(30)
    words = " ".join(printed(run, capsys).split())
    said = answers(run, FOLDER)
    for answer in ("problem", "certainty", "model"):
        assert said[answer] in words
    assert "The report has 25 more sites." in words


def test_a_containers_paths_are_not_shown(capsys):
    run = many_sites(1)
    del run["sites"][0]["folder"]
    output = printed(run, capsys, Path("/server/runs/main"))
    assert "/server" not in output
    assert "runs/main/audit.csv, in each site's folder" in output
