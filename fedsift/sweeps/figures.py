"""Draw a sweep's figures with matplotlib.

They go into papers, so they need PDF, legends, bands and heat maps, and a sweep is long enough to
hide matplotlib's import. A single run is not, so its report uses `reports.line_charts`.
"""

import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from textwrap import fill, shorten
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fedsift.sweeps.cells import Condition, format_setting, label
from fedsift.sweeps.results import Results, is_share

MAX_METHODS = 40
MAX_PANELS = 24

STYLE: Any = {
    "text.parse_math": False,  # a name with dollar signs stays text
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.alpha": 0.3,
}

_AXIS_NAMES = {"noise.rate": "noise rate τ", "noise.sites": "share of noisy sites ρ"}
_SPREAD = "The mean over the seeds, with one standard deviation to either side."


@dataclass(frozen=True)
class Chart:
    """A figure, with the name of its files, and its heading and caption in the report."""

    name: str
    title: str
    caption: str
    figure: Figure


class Charts:
    """Iterates over the figures that the sweep has the runs for, and draws each in turn."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self._methods = results.methods[:MAX_METHODS]
        self._conditions = results.conditions
        self._x_key = self._numeric_key()

    def __iter__(self) -> Iterator[Chart]:
        name = self._results.accuracy_name
        metric = self._results.layout.metric
        if metric != "accuracy" and self._has_metric(metric):
            if is_share(metric):
                figure = self._comparison(metric, f"{metric}, %")
            else:
                figure = self._comparison(metric, metric, factor=1)
            yield Chart("metric", metric, _SPREAD, figure)
        if self._has_metric("accuracy"):
            title = "Accuracy"
            if self._x_key:
                title += f" against {_AXIS_NAMES.get(self._x_key, self._x_key)}"
            figure = self._comparison("accuracy", f"{name}, %")
            yield Chart("accuracy", title, _SPREAD, figure)
            if self._x_key:
                caption = f"Mean {name} in percent. All maps share one scale."
                yield Chart("heat", "Heat maps", caption, self._heat_maps(self._x_key))
        if self._has_metric("accuracy_last_five"):
            yield Chart("curves", "Learning curves", _SPREAD, self._curves(f"{name}, %"))
        if self._has_metric("audit.auroc"):
            caption = "How well each method's suspicions rank the wrong labels first; 50 is chance."
            figure = self._comparison("audit.auroc", "AUROC, %")
            yield Chart("audit", "Audit quality", caption, figure)
        if self._has_metric("seconds.total"):
            caption = "The mean for one run on one core. Bytes are up and down, for all sites."
            yield Chart("cost", "Time and bytes", caption, self._cost())

    def _has_metric(self, metric: str) -> bool:
        return metric in self._results.runs and bool(self._results.runs[metric].notna().any())

    def _numeric_key(self) -> str | None:
        """Choose the x axis: noise, if the grid varies it, else any key that has numbers."""
        conditions = list(self._conditions.values())
        for key in [*_AXIS_NAMES, *reversed(conditions[0])]:
            values = [condition.get(key) for condition in conditions]
            if all(type(value) in (int, float) for value in values) and len(set(values)) > 1:
                return key
        return None

    def _group_conditions(self, *keys: str) -> dict[str, list[str]]:
        """Group the conditions that differ only in these keys, under what they share."""
        groups: dict[str, list[str]] = {}
        for name, condition in self._conditions.items():
            groups.setdefault(_label_without(condition, *keys), []).append(name)
        return groups

    def _comparison(self, metric: str, axis: str, factor: float = 100) -> Figure:
        """Compare the methods: as lines if the conditions have a numeric key, and else as dots."""
        values = factor * self._results.by_seed(metric)
        return self._lines(values, axis, self._x_key) if self._x_key else self._dots(values, axis)

    def _lines(self, values: pd.DataFrame, axis: str, key: str) -> Figure:
        groups = self._group_conditions(key)
        figure, panels = _panels(list(groups), 3.0, _AXIS_NAMES.get(key, key), axis)
        for axes, names in zip(panels, groups.values(), strict=False):
            names = sorted(names, key=lambda name: self._conditions[name][key])
            xs = [self._conditions[name][key] for name in names]
            for method in self._methods:
                self._draw_band(axes, method, xs, values.loc[method].loc[names], marked=True)
            if xs[0] > 0 and xs[-1] / xs[0] >= 50:
                axes.set_xscale("log")
                axes.minorticks_off()
            ticks = xs[:: math.ceil(len(xs) / 8)]
            axes.set_xticks(ticks, map(format_setting, ticks))
        return self._with_legend(figure)

    def _dots(self, values: pd.DataFrame, axis: str) -> Figure:
        height = 0.9 + 0.22 * len(self._methods)
        figure, panels = _panels(list(self._conditions), height, axis, "")
        for axes, name in zip(panels, self._conditions, strict=False):
            for row, method in enumerate(self._methods):
                seeds = values.loc[method, name]
                colour = self._style(method)["color"]
                axes.errorbar(seeds.mean(), row, xerr=seeds.std(), marker="o", color=colour)
        self._name_rows(panels[0])
        return figure

    def _heat_maps(self, key: str) -> Figure:
        """Draw ρ × τ. In a grid that lacks one of them, the other conditions go down the map."""
        first_condition = next(iter(self._conditions.values()))
        is_noise_grid = key == "noise.rate" and "noise.sites" in first_condition
        if is_noise_grid:
            groups = self._group_conditions(key, "noise.sites")
        else:
            groups = {"": list(self._conditions)}
        means = 100 * self._results.by_seed("accuracy").mean(axis=1)
        maps = {}
        for shared, names in groups.items():
            conditions = [self._conditions[name] for name in names]
            if is_noise_grid:
                rows = [condition["noise.sites"] for condition in conditions]
            else:
                rows = [_label_without(condition, key) for condition in conditions]
            columns = [condition[key] for condition in conditions]
            index = pd.MultiIndex.from_arrays([rows, columns])
            for method in self._methods:
                cells = pd.Series(means[method][names].to_numpy(), index).unstack()
                title = ", ".join(filter(None, [method, shared]))
                maps[title] = cells
        height = 1.1 + 0.35 * min(len(cells), 20)
        y_label = "ρ" if is_noise_grid else ""
        figure, panels = _panels(list(maps), height, _AXIS_NAMES.get(key, key), y_label)
        for axes, cells in zip(panels, maps.values(), strict=False):
            _paint_heat_map(axes, cells, means.min(), means.max())
        return figure

    def _curves(self, axis: str) -> Figure:
        figure, panels = _panels(list(self._conditions), 2.6, "round", axis)
        for axes, name in zip(panels, self._conditions, strict=False):
            for method in self._methods:
                by_seed = self._results.curves.get((method, name))
                curves = 100 * pd.DataFrame(by_seed, dtype=float).T  # rounds × seeds
                self._draw_band(axes, method, curves.index + 1, curves, marked=len(curves) == 1)
            axes.locator_params("x", integer=True)
        return self._with_legend(figure)

    def _cost(self) -> Figure:
        costs = self._results.costs().loc[self._methods]
        figure, panels = _panels(list(costs), 0.9 + 0.22 * len(costs), "", "")
        colours = [self._style(method)["color"] for method in self._methods]
        for axes, name in zip(panels, costs, strict=True):
            bars = axes.barh(range(len(costs)), costs[name].fillna(0), color=colours)
            labels = ["" if np.isnan(cost) else f"{cost:,.1f}" for cost in costs[name]]
            axes.bar_label(bars, labels, padding=3)
            axes.margins(x=0.2)
            axes.grid(False)
        self._name_rows(panels[0])
        return figure

    def _draw_band(
        self, axes: Axes, method: str, xs: Any, seeds: pd.DataFrame, marked: bool
    ) -> None:
        """Draw the mean of ``seeds``, which is points × seeds, within one standard deviation."""
        mean = seeds.mean(axis=1)
        deviation = seeds.std(axis=1)
        style = self._style(method)
        if not marked:
            style["marker"] = ""
        axes.plot(xs, mean, **style)
        axes.fill_between(xs, mean - deviation, mean + deviation, fc=style["color"], alpha=0.12)

    def _style(self, method: str) -> dict[str, Any]:
        """Give a method the same look in every figure. Reference lines are black and grey."""
        references = self._results.references
        if method in references:
            position = [name for name in self._methods if name in references].index(method)
            colour: Any = ["black", "grey"][position % 2]
            line = ":"
        else:
            position = [name for name in self._methods if name not in references].index(method)
            colour = colormaps["tab10"](range(10))[position % 10]
            line = ["-", "--", "-."][position // 10 % 3]
        marker = "osD^v"[position % 5]
        return {"color": colour, "linestyle": line, "marker": marker, "markersize": 4}

    def _name_rows(self, axes: Axes) -> None:
        axes.set_yticks(range(len(self._methods)), map(_shortened, self._methods))
        axes.set_ylim(len(self._methods) - 0.4, -0.6)

    def _with_legend(self, figure: Figure) -> Figure:
        names = list(map(_shortened, self._methods))
        width, height = figure.get_size_inches()
        entry_inches = 0.65 + 0.075 * max(map(len, names))
        columns = max(1, int(width / entry_inches))
        figure.set_size_inches(width, height + 0.2 * math.ceil(len(names) / columns))
        lines = [Line2D([], [], **self._style(method)) for method in self._methods]
        figure.legend(lines, names, loc="outside lower center", ncols=columns, frameon=False)
        return figure


def as_svg(figure: Figure) -> str:
    """Return a figure as SVG, without the date and random ids that would differ each time."""
    file = io.StringIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fedsift"}):
        omitted = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(file, format="svg", metadata=omitted)
    return file.getvalue()


def as_pdf(figure: Figure) -> bytes:
    """Return a figure as PDF, without the date that would differ each time."""
    file = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}):  # publishers refuse the default, Type 3
        figure.savefig(file, format="pdf", metadata={"CreationDate": None})
    return file.getvalue()


def _label_without(condition: Condition, *keys: str) -> str:
    return label({key: value for key, value in condition.items() if key not in keys})


def _shortened(name: str) -> str:
    return name if len(name) <= 40 else f"{name[:19]}…{name[-20:]}"


def _panels(
    titles: list[str], height: float, x_label: str, y_label: str
) -> tuple[Figure, list[Axes]]:
    """Make a figure with a panel for each title, each ``height`` inches high."""
    titles = titles[:MAX_PANELS]
    columns = 2 if len(titles) == 4 else min(len(titles), 3)
    rows = math.ceil(len(titles) / columns)
    figure = Figure(figsize=(2.2 + 2.6 * columns, height * rows), layout="constrained")
    panels = list(figure.subplots(rows, columns, sharey=True, squeeze=False).flat)
    for position, (axes, title) in enumerate(zip(panels, titles, strict=False)):
        starts_row = position % columns == 0
        wrapped = fill(shorten(title, 120), 40)
        axes.set(title=wrapped, xlabel=x_label, ylabel=y_label if starts_row else "")
        axes.grid()
    for unused in panels[len(titles) :]:
        unused.remove()
    return figure, panels[: len(titles)]


def _paint_heat_map(axes: Axes, cells: pd.DataFrame, low: float, high: float) -> None:
    """Shade a table of percentages, and write each in its cell."""
    axes.grid(False)
    axes.pcolormesh(np.ma.masked_invalid(cells.to_numpy()), vmin=low, vmax=high)
    axes.set_xticks(np.arange(cells.shape[1]) + 0.5, map(format_setting, cells.columns))
    axes.set_yticks(np.arange(len(cells)) + 0.5, [_shortened(str(name)) for name in cells.index])
    for (row, column), value in np.ndenumerate(cells.to_numpy()):
        if not np.isnan(value):
            ink = "black" if value > (low + high) / 2 else "white"
            axes.text(column + 0.5, row + 0.5, f"{value:.1f}", ha="center", va="center", color=ink)
