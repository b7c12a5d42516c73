"""Which figures a sweep has: those of its file, or else the default ones."""

from collections.abc import Iterator

from fedsift.sweeps.output.figures.chart import ROUND_COSTS, Chart, ChartMaker
from fedsift.sweeps.output.figures.heat_maps import NOISE_KEYS, heat_maps
from fedsift.sweeps.output.presentation import FigureSpec
from fedsift.sweeps.output.record import file_names
from fedsift.sweeps.output.results import Results
from fedsift.sweeps.output.selection import Selection, are_numbers
from fedsift.sweeps.output.wording import Wording

# The default figures after those of the sweep's metric. Each is drawn if any run has the curve.
_CURVES = {
    "curves": FigureSpec(metrics=["accuracy"]),
    "memorised": FigureSpec(metrics=["labels.memorised"]),
    "wrong-in-training": FigureSpec(metrics=["labels.wrong_in_training"]),
    "bytes": FigureSpec(metrics=["accuracy"], x="bytes"),
}


_NamedSpecs = list[tuple[str, FigureSpec]]


def all_charts(results: Results) -> Iterator[Chart]:
    """Draw each figure in turn. The results' extra metrics get figures too."""
    has_own_figures = bool(results.presentation.figures)
    specs = _chosen_specs(results) if has_own_figures else _default_specs(results)
    for metric in results.extra_metrics:
        drawn = [spec for _, spec in specs]
        specs += [
            (name, spec) for name, spec in _metric_specs(results, metric) if spec not in drawn
        ]

    wording = Wording(results)
    *names, heat_name = file_names([*(name for name, _ in specs), "heat"])
    for name, (_, spec) in zip(names, specs, strict=True):
        yield ChartMaker(results, wording, spec).chart(name)
    is_noise_grid = set(NOISE_KEYS) <= set(_numeric_keys(results))
    if is_noise_grid and not has_own_figures and results.has_metric(results.layout.metric):
        yield heat_maps(results, wording, heat_name)


def _chosen_specs(results: Results) -> _NamedSpecs:
    figures = results.presentation.figures
    return [(name, figures[name]) for name in figures if f"figures.{name}" not in results.left_out]


def _default_specs(results: Results) -> _NamedSpecs:
    specs = _metric_specs(results, results.layout.metric)
    if results.layout.metric != "accuracy":
        specs += _metric_specs(results, "accuracy")
    for name, spec in _CURVES.items():
        needed = list(spec.metrics)
        if spec.x in ROUND_COSTS:
            needed.append(ROUND_COSTS[spec.x])
        if all(map(results.has_curve, needed)):
            specs.append((name, spec))
    return specs


def _metric_specs(results: Results, metric: str) -> _NamedSpecs:
    """Return the figures of one metric: its final values, and its curves unless in `_CURVES`."""
    specs = []
    if results.has_metric(metric):
        specs.append((metric, FigureSpec(metrics=[metric], x=_default_x(results))))
    by_round = FigureSpec(metrics=[metric])
    if results.has_curve(metric) and by_round not in _CURVES.values():
        specs.append((f"{metric}-curves", by_round))
    return specs


def _default_x(results: Results) -> str:
    """Choose the x axis: noise, if the grid varies it, else the last key that has numbers."""
    numeric_keys = _numeric_keys(results)
    for key in [*NOISE_KEYS, *reversed(numeric_keys)]:
        if key in numeric_keys:
            return key
    return "method"


def _numeric_keys(results: Results) -> list[str]:
    """Return the keys of the conditions that take several values, all of them numbers."""
    conditions = Selection(results.layout).conditions
    keys = []
    for key in conditions[0]:
        values = [condition.get(key) for condition in conditions]
        if are_numbers(values) and len(set(values)) > 1:
            keys.append(key)
    return keys
