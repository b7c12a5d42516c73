"""Draw one figure: metrics by round, against a key of the grid, or by method."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from fedsift.sweeps.cells import Condition
from fedsift.sweeps.metrics import Curve, describe
from fedsift.sweeps.output.experiment import Experiment
from fedsift.sweeps.output.figures.panels import PanelLabels, line_style, make_panels
from fedsift.sweeps.output.presentation import ROUND_AXES, FigureSpec
from fedsift.sweeps.output.results import FinishedRun, Results
from fedsift.sweeps.output.selection import Method, are_numbers
from fedsift.sweeps.output.statistics import Values, mean_and_deviation
from fedsift.sweeps.output.text import shortened, to_matplotlib, to_plain
from fedsift.sweeps.output.wording import Wording, lower_case, sentences

MAX_METHODS = 40
MAX_PANELS = 24

_MAX_TICKS = 8
_MARKERS_PER_CURVE = 6
_LOG_RATIO = 10  # between the methods' costs or a key's values, above which x is logarithmic
_ROUND_TITLES = {"round": "Round", "bytes": "Traffic so far (MB)", "seconds": "Time so far (s)"}
ROUND_COSTS = {"bytes": "bytes.total", "seconds": "seconds"}  # the metric that an x axis sums


@dataclass(frozen=True)
class Chart:
    """A figure, with the name of its files, its heading in the report, and its caption."""

    name: str
    title: str
    caption: str
    figure: Figure


@dataclass(frozen=True)
class _Panel:
    """A panel's metric, what its conditions share, and those conditions, which differ only in x."""

    metric: str
    shared: Condition
    conditions: list[Condition]


class ChartMaker:
    """Draws the figure that one `FigureSpec` describes."""

    def __init__(self, results: Results, wording: Wording, spec: FigureSpec) -> None:
        self._results = results
        self._wording = wording
        self._spec = spec
        self._metrics = spec.metrics or [results.layout.metric]
        self._of_audit = describe(self._metrics[0]).of_audit
        self._selection = spec.select(results.layout)
        self._methods = self._selection.methods[:MAX_METHODS]
        self._groups = self._selection.groups([spec.x_key] if spec.x_key else [])
        self._has_short_runs = False

    def chart(self, name: str) -> Chart:
        """Draw the figure, under this name."""
        groups = self._groups[: max(MAX_PANELS // len(self._metrics), 1)]
        panels = [_Panel(metric, *group) for metric in self._metrics for group in groups]
        labels = list(map(self._labels, panels))
        is_matrix = len(self._metrics) > 1 and 1 < len(groups) <= 4  # with a row for each metric
        columns = len(groups) if is_matrix else None

        drawn = [method for method in self._methods if self._has_values(method)]
        names = [self._wording.method(method, self._of_audit) for method in drawn]
        if self._spec.x == "method":
            figure, all_axes = make_panels(labels, columns=columns, row_names=names)
        else:
            legend = list(zip(names, map(self._style, drawn), strict=True))
            figure, all_axes = make_panels(
                labels, columns=columns, legend=legend, has_slanted_ticks=self._has_slanted_ticks()
            )

        for panel, axes in zip(panels, all_axes, strict=True):
            if self._spec.x == "method":
                self._draw_dots(axes, panel, drawn)
            elif self._spec.x_key:
                self._draw_against_key(axes, panel, drawn)
            else:
                self._draw_curves(axes, panel, drawn)
            axes.grid()
        for start in range(0, len(panels), len(groups)):
            self._share_scale(all_axes[start : start + len(groups)], panels[start].metric)
        return Chart(name, self._title(), self._caption(drawn, len(groups)), figure)

    def _labels(self, panel: _Panel) -> PanelLabels:
        title = self._wording.heading(panel.shared)
        metric = self._wording.metric(panel.metric)
        if self._spec.x == "method":
            return PanelLabels(title, x=metric, y="")
        x = _ROUND_TITLES.get(self._spec.x) or self._wording.axis(self._spec.x)
        return PanelLabels(title, x, y=metric)

    def _has_values(self, method: Method) -> bool:
        """Say whether a method has anything to draw. If not, it stays out of the legend."""
        for condition in self._selection.conditions:
            for run in self._results.finished(method.cells_under(condition)):
                measured = run.curves if self._spec.x in ROUND_AXES else run.metrics
                if any(metric in measured for metric in self._metrics):
                    return True
        return False

    def _style(self, method: Method) -> dict[str, Any]:
        return line_style(method.position, self._results.is_reference(method.cells()))

    def _draw_dots(self, axes: Axes, panel: _Panel, methods: list[Method]) -> None:
        for row, method in enumerate(methods):
            seeds = self._results.by_seed(method.cells_under(panel.conditions[0]), panel.metric)
            mean, low, high = _band(seeds, panel.metric)
            style = self._style(method)
            axes.plot([low, high], [row, row], color=style["color"])
            axes.plot(mean, row, color=style["color"], marker=style["marker"], clip_on=False)
        if self._spec.log and _has_positive_points(axes, column=0):
            axes.set_xscale("log", nonpositive="mask")

    def _draw_against_key(self, axes: Axes, panel: _Panel, methods: list[Method]) -> None:
        key = self._spec.x
        conditions = [condition for condition in panel.conditions if key in condition]
        values = [condition[key] for condition in conditions]
        is_numeric = are_numbers(values)
        xs = np.array(values if is_numeric else range(len(values)), float)

        for method in methods:
            cells = map(method.cells_under, conditions)
            seeds = np.array([self._results.by_seed(each, panel.metric) for each in cells])
            style = self._style(method)
            if key not in method.conditions[0] and len(xs) > 1:
                style["marker"] = ""  # it was not run at each x
            _draw_line(axes, xs, seeds, panel.metric, style)

        axes.update_datalim([(x, 0) for x in xs], updatey=False)  # also where nothing has run
        if is_numeric:
            self._scale_axes(axes, xs)
            step = max(math.ceil(len(xs) / _MAX_TICKS), 1)
        else:  # names stand at equal distances, and each needs its tick
            self._scale_axes(axes, np.array([]))
            step = 1
        labels = [to_matplotlib(shortened(self._wording.value(key, value), 16)) for value in values]
        slant: Any = {"rotation": 35, "ha": "right"} if self._has_slanted_ticks() else {}
        axes.set_xticks(xs[::step], labels[::step], **slant)

    def _has_slanted_ticks(self) -> bool:
        """Say whether the values on the x axis are too long to stand side by side."""
        key = self._spec.x_key
        if not key:
            return False
        _, first_group = self._groups[0]
        conditions = [condition for condition in first_group if key in condition]
        labels = [to_plain(self._wording.value(key, condition[key])) for condition in conditions]
        room = 50 if len(self._groups) * len(self._metrics) <= 2 else 30  # characters
        longest = max(map(len, labels), default=0)
        return min(len(labels), _MAX_TICKS) * (longest + 1) > room

    def _draw_curves(self, axes: Axes, panel: _Panel, methods: list[Method]) -> None:
        ends = []  # where each method's line ends on the x axis
        for method in methods:
            runs = self._results.finished(method.cells_under(panel.conditions[0]))
            runs = [run for run in runs if panel.metric in run.curves]
            if not runs:
                continue
            rounds = sorted({number for run in runs for number in run.curves[panel.metric]})
            curves = [run.curves[panel.metric] for run in runs]
            self._has_short_runs |= any(max(curve) < rounds[-1] for curve in curves)
            seeds = np.array([_latest(curve, rounds) for curve in curves]).T  # rounds × seeds
            xs = self._round_positions(runs, rounds)

            # Each method's markers start at another round, so that equal curves hide no marker.
            step = math.ceil(len(rounds) / _MARKERS_PER_CURVE)
            style = self._style(method) | {"markevery": (method.position % step, step)}
            _draw_line(axes, xs, describe(panel.metric).scale * seeds, panel.metric, style)
            if np.isfinite(seeds).any():
                ends.append(xs[-1])

        if self._spec.x == "round":
            axes.locator_params("x", integer=True, min_n_ticks=1)
            ends = ends[:1]  # so that a short run does not make the axis logarithmic
        self._scale_axes(axes, np.array(ends))

    def _round_positions(self, runs: list[FinishedRun], rounds: list[int]) -> Values:
        """Return where these rounds stand on the x axis, as a mean over the runs."""
        if self._spec.x == "round":
            return np.array(rounds, float)
        cost = ROUND_COSTS[self._spec.x]
        totals = []
        for run in runs:
            by_round = run.curves.get(cost, {})
            so_far = dict(zip(by_round, np.cumsum(list(by_round.values())), strict=True))
            totals.append(_latest(so_far, rounds))
        mean, _ = mean_and_deviation(np.array(totals).T)
        return describe(cost).scale * mean

    def _scale_axes(self, axes: Axes, xs: Values) -> None:
        """Make axes logarithmic as asked, and the x axis also if ``xs`` lie far apart.

        An axis without a positive value stays linear. An x of zero, as in a grid of weights, gets
        its own place left of the others.

        Args:
            axes: A panel, with its lines drawn.
            xs: The values of the key on the x axis, or the x at which each method's curve ends.
        """
        positive = xs[xs > 0]
        is_spread = positive.size > 0 and positive.max() > _LOG_RATIO * positive.min()
        if (is_spread or "x" in self._spec.log) and positive.size:
            if (xs <= 0).any():
                axes.set_xscale("symlog", linthresh=positive.min())
            else:
                axes.set_xscale("log", nonpositive="mask")
            if self._spec.x_key or is_spread:
                axes.xaxis.set_minor_locator(NullLocator())
        if "y" in self._spec.log and _has_positive_points(axes, column=1):
            axes.set_yscale("log", nonpositive="mask")

    def _share_scale(self, all_axes: list[Axes], metric: str) -> None:
        """Give the panels of one metric the same range, so that they can be compared by eye."""
        is_across = self._spec.x == "method"
        axis = "x" if is_across else "y"
        is_log = bool(self._spec.log) if is_across else "y" in self._spec.log
        if is_log:  # the other panels have nothing to show
            all_axes = [axes for axes in all_axes if _has_positive_points(axes, "xy".index(axis))]
        limits = [
            axes.get_xlim() if is_across else axes.get_ylim()
            for axes in all_axes
            if np.isfinite(axes.dataLim.get_points()).all()
        ]
        if not limits:
            return
        lowest, highest = describe(metric).bounds
        low = min(limit[0] for limit in limits)
        high = max(limit[1] for limit in limits)
        margin = 0.03 * (high - low)  # so that a line along a bound stays visible
        shared = (max(low, lowest - margin), min(high, highest + margin))
        for axes in all_axes:
            axes.set(**{f"{axis}lim": shared})

    def _title(self) -> str:
        subject = self._wording.metrics(self._metrics, with_units=False)
        if self._spec.x_key:
            axis = self._wording.axis(self._spec.x_key)
            is_named_by_user = self._spec.x_key in self._results.presentation.names
            return f"{subject} against {axis if is_named_by_user else lower_case(axis)}"
        endings = {
            "method": "by method",
            "round": "by round",
            "bytes": "against the bytes up and down so far, for all sites",
            "seconds": "against the time so far",
        }
        return f"{subject} {endings[self._spec.x]}"

    def _caption(self, drawn: list[Method], group_count: int) -> str:
        wording = self._wording
        shown = [condition for _, group in self._groups[:group_count] for condition in group]
        statistic = wording.repetitions()
        if len(self._results.seeds) > 1:
            statistic = f"mean over {statistic}, with one standard deviation to either side"
        notes = [wording.missing_runs(self._methods, shown)]
        if len(self._selection.methods) > MAX_METHODS:
            notes.append(f"Only the first {MAX_METHODS} methods are drawn")
        if group_count < len(self._groups):
            notes.append(f"Only the first {group_count} of {len(self._groups)} panels are drawn")
        if self._has_short_runs:
            notes.append("A run that stopped early keeps its last value")
        absent = [wording.method(method) for method in self._methods if method not in drawn]
        if absent:
            notes.append(f"No values for: {'; '.join(absent)}")
        return sentences(
            [
                self._spec.caption,
                f"{self._title()}: {statistic}",
                *wording.meanings(self._metrics),
                *Experiment(self._results, wording, self._selection).describe(shown, self._metrics),
                *notes,
            ]
        )


def _has_positive_points(axes: Axes, column: int) -> bool:
    """Say whether a point is drawn whose x (column 0) or y (column 1) is above zero."""
    for line in axes.lines:
        points = np.asarray(line.get_xydata())
        if (np.isfinite(points).all(1) & (points[:, column] > 0)).any():
            return True
    return False


def _latest(curve: Curve, rounds: list[int]) -> Values:
    """Return a curve's latest value at each of these rounds, or NaN before its first."""
    positions = np.searchsorted(list(curve), rounds, side="right")
    return np.array([np.nan, *curve.values()], float)[positions]


def _band(seeds: Values, metric: str) -> tuple[Values, Values, Values]:
    """Return the mean of … × seeds values, and the band of one standard deviation around it.

    The band's low and high ends are cut to the values that the metric can take.
    """
    mean, deviation = mean_and_deviation(seeds)
    low, high = np.clip([mean - deviation, mean + deviation], *describe(metric).bounds)
    return mean, low, high


def _draw_line(axes: Axes, xs: Values, seeds: Values, metric: str, style: dict[str, Any]) -> None:
    """Draw the mean of points × seeds values, within its band."""
    if not xs.size:
        return
    mean, low, high = _band(seeds, metric)
    axes.plot(xs, mean, **style)
    if np.isfinite(low).any():
        axes.fill_between(xs, low, high, facecolor=style["color"], alpha=0.12)
