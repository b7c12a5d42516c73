"""The figures of a sweep."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from textwrap import fill, shorten
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fedsift.sweeps.cells import label, shown
from fedsift.sweeps.results import Results, is_share

MOST_METHODS = 40
MOST_PANELS = 24

STYLE: Any = {
    "text.parse_math": False,  # a name with dollar signs stays text
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.alpha": 0.3,
}

_AXES = {"noise.rate": "noise rate τ", "noise.sites": "share of noisy sites ρ"}
_SPREAD = "The mean over the seeds, with one standard deviation to either side."


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    caption: str
    figure: Figure


class Charts:
    """Draws those figures that the sweep has the runs for."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self._methods = results.methods[:MOST_METHODS]
        self._conditions = results.conditions
        self._x = self._numeric_key()

    def __iter__(self) -> Iterator[Chart]:
        name = self._results.accuracy_name
        if (metric := self._results.layout.metric) != "accuracy" and self._has(metric):
            factor, unit = (100, ", %") if is_share(metric) else (1, "")
            yield Chart("metric", metric, _SPREAD, self._compared(metric, metric + unit, factor))
        if self._has("accuracy"):
            against = f" against {_AXES.get(self._x, self._x)}" if self._x else ""
            figure = self._compared("accuracy", f"{name}, %")
            yield Chart("accuracy", f"Accuracy{against}", _SPREAD, figure)
            if self._x:
                caption = f"Mean {name} in percent. All maps share one scale."
                yield Chart("heat", "Heat maps", caption, self._heat(self._x))
        if self._has("accuracy_last_five"):
            yield Chart("curves", "Learning curves", _SPREAD, self._curves(f"{name}, %"))
        if self._has("audit.auroc"):
            caption = "How well each method's suspicions rank the wrong labels first; 50 is chance."
            figure = self._compared("audit.auroc", "AUROC, %")
            yield Chart("audit", "Audit quality", caption, figure)
        if self._has("seconds.total"):
            caption = "The mean for one run on one core. Bytes are up and down, for all sites."
            yield Chart("cost", "Time and bytes", caption, self._cost())

    def _has(self, metric: str) -> bool:
        return metric in self._results.runs and bool(self._results.runs[metric].notna().any())

    def _numeric_key(self) -> str | None:
        """Choose the x axis: noise, if the grid varies it, else any key that has numbers."""
        conditions = list(self._conditions.values())
        for key in [*_AXES, *reversed(conditions[0])]:
            values = [condition.get(key) for condition in conditions]
            if all(type(value) in (int, float) for value in values) and len(set(values)) > 1:
                return key
        return None

    def _grouped(self, *keys: str) -> dict[str, list[str]]:
        """Group the conditions that differ only in these keys, under what they share."""
        groups: dict[str, list[str]] = {}
        for name, condition in self._conditions.items():
            rest = {key: value for key, value in condition.items() if key not in keys}
            groups.setdefault(label(rest), []).append(name)
        return groups

    def _compared(self, metric: str, axis: str, factor: float = 100) -> Figure:
        values = factor * self._results.by_seed(metric)
        return self._lines(values, axis, self._x) if self._x else self._dots(values, axis)

    def _lines(self, values: pd.DataFrame, axis: str, key: str) -> Figure:
        groups = self._grouped(key)
        figure, panels = _panels(list(groups), 3.0, _AXES.get(key, key), axis)
        for axes, names in zip(panels, groups.values(), strict=False):
            names = sorted(names, key=lambda name: self._conditions[name][key])
            xs = [self._conditions[name][key] for name in names]
            for method in self._methods:
                self._band(axes, method, xs, values.loc[method].loc[names], marked=True)
            if xs[0] > 0 and xs[-1] / xs[0] >= 50:
                axes.set_xscale("log")
                axes.minorticks_off()
            axes.set_xticks(ticks := xs[:: math.ceil(len(xs) / 8)], map(shown, ticks))
        return self._with_legend(figure)

    def _dots(self, values: pd.DataFrame, axis: str) -> Figure:
        height = 0.9 + 0.22 * len(self._methods)
        figure, panels = _panels(list(self._conditions), height, axis, "")
        for axes, name in zip(panels, self._conditions, strict=False):
            for place, method in enumerate(self._methods):
                seeds, colour = values.loc[method, name], self._style(method)["color"]
                axes.errorbar(seeds.mean(), place, xerr=seeds.std(), marker="o", color=colour)
        self._name_rows(panels[0])
        return figure

    def _heat(self, key: str) -> Figure:
        """Draw ρ × τ. In a grid that lacks one of them, the other conditions go down the map."""
        both = key == "noise.rate" and "noise.sites" in next(iter(self._conditions.values()))
        groups = self._grouped(key, "noise.sites") if both else {"": list(self._conditions)}
        means = 100 * self._results.by_seed("accuracy").mean(axis=1)
        maps = {}
        for shared, names in groups.items():
            conditions = [self._conditions[name] for name in names]
            rest = [label({k: v for k, v in each.items() if k != key}) for each in conditions]
            down = [each["noise.sites"] for each in conditions] if both else rest
            places = pd.MultiIndex.from_arrays([down, [each[key] for each in conditions]])
            for method in self._methods:
                cells = pd.Series(means[method][names].to_numpy(), places).unstack()
                maps[", ".join(filter(None, [method, shared]))] = cells
        height = 1.1 + 0.35 * min(len(cells), 20)
        figure, panels = _panels(list(maps), height, _AXES.get(key, key), "ρ" * both)
        for axes, cells in zip(panels, maps.values(), strict=False):
            _paint(axes, cells, means.min(), means.max())
        return figure

    def _curves(self, axis: str) -> Figure:
        figure, panels = _panels(list(self._conditions), 2.6, "round", axis)
        for axes, name in zip(panels, self._conditions, strict=False):
            for method in self._methods:
                curves = 100 * pd.DataFrame(self._results.curves.get((method, name)), dtype=float).T
                self._band(axes, method, curves.index + 1, curves, marked=len(curves) == 1)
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

    def _band(self, axes: Axes, method: str, xs: Any, seeds: pd.DataFrame, marked: bool) -> None:
        mean, deviation, style = seeds.mean(axis=1), seeds.std(axis=1), self._style(method)
        style["marker"] *= marked
        axes.plot(xs, mean, **style)
        axes.fill_between(xs, mean - deviation, mean + deviation, fc=style["color"], alpha=0.12)

    def _style(self, method: str) -> dict[str, Any]:
        """Give a method the same look in every figure. Reference lines are black and grey."""
        is_reference = method in (references := self._results.references)
        place = [m for m in self._methods if (m in references) == is_reference].index(method)
        colours: Any = ["black", "grey"] if is_reference else colormaps["tab10"](range(10))
        return {
            "color": colours[place % len(colours)],
            "linestyle": ":" if is_reference else ["-", "--", "-."][place // 10 % 3],
            "marker": "osD^v"[place % 5],
            "markersize": 4,
        }

    def _name_rows(self, axes: Axes) -> None:
        axes.set_yticks(range(len(self._methods)), map(_brief, self._methods))
        axes.set_ylim(len(self._methods) - 0.4, -0.6)

    def _with_legend(self, figure: Figure) -> Figure:
        names = list(map(_brief, self._methods))
        width, height = figure.get_size_inches()
        columns = max(1, int(width / (0.65 + 0.075 * max(map(len, names)))))
        figure.set_size_inches(width, height + 0.2 * math.ceil(len(names) / columns))
        lines = [Line2D([], [], **self._style(method)) for method in self._methods]
        figure.legend(lines, names, loc="outside lower center", ncols=columns, frameon=False)
        return figure


def _brief(name: str) -> str:
    return name if len(name) <= 40 else f"{name[:19]}…{name[-20:]}"


def _panels(titles: list[str], height: float, x: str, y: str) -> tuple[Figure, list[Axes]]:
    titles = titles[:MOST_PANELS]
    across = 2 if len(titles) == 4 else min(len(titles), 3)
    down = math.ceil(len(titles) / across)
    figure = Figure(figsize=(2.2 + 2.6 * across, height * down), layout="constrained")
    panels = list(figure.subplots(down, across, sharey=True, squeeze=False).flat)
    for place, (axes, title) in enumerate(zip(panels, titles, strict=False)):
        axes.set(title=fill(shorten(title, 120), 40), xlabel=x, ylabel="" if place % across else y)
        axes.grid()
    for unused in panels[len(titles) :]:
        unused.remove()
    return figure, panels[: len(titles)]


def _paint(axes: Axes, cells: pd.DataFrame, least: float, most: float) -> None:
    """Shade a table of percentages, and write each in its cell."""
    axes.grid(False)
    axes.pcolormesh(np.ma.masked_invalid(cells.to_numpy()), vmin=least, vmax=most)
    axes.set_xticks(np.arange(cells.shape[1]) + 0.5, map(shown, cells.columns))
    axes.set_yticks(np.arange(len(cells)) + 0.5, [_brief(str(name)) for name in cells.index])
    for (row, column), value in np.ndenumerate(cells.to_numpy()):
        if not np.isnan(value):
            ink = "black" if value > (least + most) / 2 else "white"
            axes.text(column + 0.5, row + 0.5, f"{value:.1f}", ha="center", va="center", color=ink)
