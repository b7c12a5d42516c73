"""What the figures draw, from runs whose figures are made up."""

import pytest
from matplotlib import rc_context
from matplotlib.text import Text

from fedsift.sweeps.output.figures.choice import all_charts
from fedsift.sweeps.output.figures.panels import STYLE, PanelLabels, as_svg, line_style, make_panels
from fedsift.sweeps.output.text import mark_maths
from tests.sweeps.output.invented_runs import invented_results


@pytest.fixture
def charts(tmp_path):
    def charts(plan, outcome):
        return {
            chart.name: chart for chart in all_charts(invented_results(tmp_path, plan, outcome))
        }

    return charts


def points(chart, line=0):
    return chart.figure.axes[0].lines[line].get_xydata().ravel().tolist()


def test_a_noise_grid_gives_lines_against_tau_and_maps_of_rho_by_tau(charts):
    grid = {"noise.rate": [0.7, 0.1], "noise.sites": [0.2, 0.6, 0.4]}
    drawn = charts(
        {"grid": grid}, lambda cell: cell.condition["noise.sites"] * cell.condition["noise.rate"]
    )

    heat = drawn["heat"].figure.axes[0]
    assert [tick.get_text() for tick in heat.get_yticklabels()] == ["0.2", "0.4", "0.6"]
    assert heat.collections[0].get_array().ravel().tolist() == pytest.approx([2, 14, 4, 28, 6, 42])
    assert drawn["accuracy"].figure.axes[0].get_title() == "ρ=0.2"
    assert points(drawn["accuracy"]) == pytest.approx([0.1, 2, 0.7, 14])


def test_the_default_curves_follow_rounds_and_bytes(charts):
    def outcome(cell):
        history = [
            {
                "round": number,
                "accuracy": 0.3 * number + 0.4 * cell.seed,
                "labels": {"memorised": 0.1 * number, "wrong_in_training": 0.4},
                "bytes": {"up": 10**6, "down": 10**6 * number},
            }
            for number in (1, 2)
        ]
        return {"history": history[: 1 + cell.seed]}

    drawn = charts({"seeds": 2}, outcome)

    assert points(drawn["curves"]) == pytest.approx([1, 50, 2, 65])
    assert "stopped early keeps its last value" in drawn["curves"].caption
    band = drawn["curves"].figure.axes[0].collections[0].get_paths()[0].vertices
    assert band[:, 1].max() == 100
    assert points(drawn["memorised"]) == pytest.approx([1, 10, 2, 15])
    assert points(drawn["wrong-in-training"]) == pytest.approx([1, 40, 2, 40])
    assert points(drawn["bytes"]) == pytest.approx([2, 50, 3.5, 65])


def test_a_figure_draws_a_logged_metric_against_a_methods_key(charts):
    plan = {
        "grid": {"trainer.learning-rate": [1, 0.01]},
        "variants": {"a": {"rounds": 1}, "silent": {"rounds": 2}},
        "figures": {"f": {"metrics": "x", "x": "trainer.learning-rate"}},
    }

    def outcome(cell):
        x = 3 * cell.settings["trainer.learning-rate"]
        return {"history": [{"x": x}] if cell.variant == "a" else []}

    (chart,) = charts(plan, outcome).values()

    assert points(chart) == pytest.approx([0.01, 0.03, 1, 3])
    assert chart.figure.axes[0].get_xscale() == "log"
    assert [text.get_text() for text in chart.figure.legends[0].texts] == ["a"]
    assert chart.caption.endswith("No values for: silent.")


@pytest.mark.parametrize(("title", "is_text"), [("$x$", True), (mark_maths("$x$"), False)])
def test_only_maths_turns_an_svgs_text_into_outlines(title, is_text):
    figure, _ = make_panels([PanelLabels([title], "x", "y")])
    assert ("<text" in as_svg(figure)) == is_text


def test_logarithmic_axes_cope_with_zeros_and_with_empty_panels(charts):
    grid = {"trainer.weight-decay": [0, 0.001, 0.1], "rounds": [1, 2, 3]}
    plan = {"grid": grid, "figures": {"f": {"x": "trainer.weight-decay", "log": ["x", "y"]}}}

    figure = charts(plan, lambda cell: [0.5, 0.0, None][cell.settings["rounds"] - 1])["f"].figure

    as_svg(figure)
    assert [axes.get_yscale() for axes in figure.axes] == ["log", "linear", "linear"]
    assert figure.axes[0].get_xlim()[0] < 0


def test_a_method_without_the_key_is_a_level_line(charts):
    variants = {"a": {"grid": {"trainer.epochs": [1, 2]}}, "b": {"rounds": 1}}
    plan = {"variants": variants, "figures": {"f": {"x": "trainer.epochs"}}}
    chart = charts(plan, lambda cell: cell.settings.get("trainer.epochs", 5) / 10)["f"]
    assert points(chart, 0) == pytest.approx([1, 10, 2, 20])
    assert points(chart, 1) == pytest.approx([1, 50, 2, 50])


@rc_context(STYLE)
def test_a_long_label_wraps_and_no_text_is_too_small_to_read(charts):
    name = "share of the rows that the model is sure of"
    plan = {"grid": {"noise.rate": [0.1, 0.2], "noise.sites": [0.2, 0.4, 0.6]}, "metric": name}
    drawn = charts(plan, lambda cell: {"history": [{name: 0.5}]})

    figure = next(iter(drawn.values())).figure
    label = figure.axes[0].yaxis.label
    assert label.get_text().split() == name.split()
    figure.draw_without_rendering()
    assert figure.bbox.contains(*label.get_window_extent().min)
    assert label.get_window_extent().height < figure.bbox.height
    for chart in drawn.values():
        assert min(text.get_size() for text in chart.figure.findobj(Text) if text.get_text()) >= 8


def test_curves_differ_in_more_than_colour():
    styles = [line_style(position, is_reference=False) for position in range(40)]
    assert len({(style["linestyle"], style["marker"]) for style in styles}) == 40


def test_a_sweep_that_has_not_started_has_no_figure(charts):
    assert not charts({"grid": {"noise.rate": [0.1, 0.2]}}, lambda cell: None)


def test_every_caption_says_how_many_runs_its_means_lack(charts):
    def outcome(cell):
        return "diverged" if cell.seed and cell.condition["noise.rate"] == 0.4 else 0.5

    grid = {"noise.rate": [0.2, 0.4], "noise.sites": [0.5, 1]}
    drawn = charts({"seeds": 2, "grid": grid}, outcome)
    assert list(drawn) == ["accuracy", "heat"]
    assert all("leave out 2 of the 8 runs" in chart.caption for chart in drawn.values())
