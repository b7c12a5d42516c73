"""Tables and figures, from runs whose figures are made up."""

import json
import re

import pytest

from fedsift.sweeps.figures import Charts
from fedsift.sweeps.folder import SweepFolder
from fedsift.sweeps.markup import as_latex, as_markdown
from fedsift.sweeps.plan import read_plan
from fedsift.sweeps.results import Results
from fedsift.sweeps.tables import ResultTable, all_tables


@pytest.fixture
def results(tmp_path):
    def results(plan, accuracy):
        """A cell whose accuracy is None has not been run."""
        folder, layout = SweepFolder(tmp_path), read_plan(plan, out=tmp_path).layout
        for cell in layout.cells:
            if (value := accuracy(cell)) is not None:
                (path := folder.cell(cell)).mkdir(parents=True)
                result = {"format": 1, "strategy": cell.method, "accuracy": value, "rounds": 1}
                result |= {"seconds": {"total": 1 + cell.seed}, "bytes": {"up": 10**6, "down": 0}}
                result["scored_on"] = "test"
                (path / "result.json").write_text(json.dumps(result))
                (path / "metrics.jsonl").write_text(json.dumps({"accuracy": value}))
                (path / "config.toml").touch()
        return Results(folder, layout)

    return results


def test_tables_give_the_spread_and_pair_by_seed(results):
    scores = {
        "median": [0.52, 0.72, 0.92],
        "fedavg": [0.5, 0.7, 0.9],
        "krum": [None, 0.6, 0.7],
        "solo": [None] * 3,
        "clean": [1.0] * 3,
    }
    plan = {"seeds": 3, "grid": {"strategy.name": list(scores)}}

    accuracy, paired, *_ = all_tables(results(plan, lambda cell: scores[cell.method][cell.seed]))

    assert accuracy.rows == [
        ["median", "72.0 ± 20.0", "2.0", "1.0"],
        ["fedavg", "70.0 ± 20.0", "2.0", "1.0"],
        ["krum", "65.0 ± 7.1 (n=2)", "2.5", "1.0"],
        ["solo", "–", "–", "–"],
        ["clean", "100.0 ± 0.0", "2.0", "1.0"],
    ]
    assert accuracy.best == {(0, 1)}
    assert paired.rows[:2] == [["median", "+2.0 ± 0.0"], ["krum", "-15.0 ± 7.1 (n=2)"]]


def test_a_noise_grid_gives_tables_that_fit_and_maps_of_rho_by_tau(results):
    grid = {"noise.kind": ["symmetric", "asymmetric"], "noise.rate": [0.7, 0.1]}
    grid["noise.sites"] = [0.2, 0.6, 0.4]
    found = results(
        {"grid": grid}, lambda c: c.condition["noise.sites"] * c.condition["noise.rate"]
    )

    first, second, _versions = all_tables(found)
    assert "(asymmetric)" in second.title
    assert (first.header[2], first.rows[0][2]) == ("τ=0.7, ρ=0.6", "42.0")

    charts = {chart.name: chart.figure for chart in Charts(found)}
    heat, lines = charts["heat"].axes[0], charts["accuracy"].axes[0]
    assert [tick.get_text() for tick in heat.get_yticklabels()] == ["0.2", "0.4", "0.6"]
    assert heat.collections[0].get_array().ravel().tolist() == pytest.approx([2, 14, 4, 28, 6, 42])
    assert lines.get_title() == "symmetric, ρ=0.2"
    assert lines.lines[0].get_xydata().ravel().tolist() == pytest.approx([0.1, 2, 0.7, 14])


def test_a_sweep_that_has_not_started_has_no_table_and_no_figure(results):
    empty = results({"grid": {"noise.rate": [0.1, 0.2]}}, lambda cell: None)
    assert all_tables(empty) == list(Charts(empty)) == []


def test_names_stay_text_in_markdown_and_latex():
    table = ResultTable("t", ["method", "τ"], [["[a]|<b>_50%\n\\x & {y}", "-1.0 ± 2"]], {(0, 1)})
    row = as_markdown(table).splitlines()[-1]
    assert len(re.findall(r"(?<!\\)\|", row)) == 3
    assert row.endswith(r"\<b\>\_50% \\x \& {y} | **-1.0 ± 2** |")
    name = r"{[}a]\textbar{}\textless{}b\textgreater{}\_50\% \textbackslash{}x \& \{y\}"
    assert name + r" & \textbf{$-$1.0 $\pm$ 2} \\" in as_latex(table).splitlines()
