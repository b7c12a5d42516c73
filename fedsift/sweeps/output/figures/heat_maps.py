"""Draw a sweep's metric over a grid of noise, as a map for each method."""

import numpy as np

from fedsift.sweeps.metrics import describe
from fedsift.sweeps.output.experiment import Experiment
from fedsift.sweeps.output.figures.chart import MAX_PANELS, Chart
from fedsift.sweeps.output.figures.panels import PanelLabels, make_panels
from fedsift.sweeps.output.results import Results
from fedsift.sweeps.output.selection import Selection
from fedsift.sweeps.output.statistics import mean_and_deviation, present
from fedsift.sweeps.output.wording import Wording, sentences

NOISE_KEYS = ("noise.rate", "noise.sites")  # on the x axis of a map, and on its y axis


def heat_maps(results: Results, wording: Wording, name: str) -> Chart:
    """Draw the sweep's metric over ρ × τ, for each method and each value of the other keys."""
    metric = results.layout.metric
    selection = Selection(results.layout)
    x_key, y_key = NOISE_KEYS
    xs = sorted({condition[x_key] for condition in selection.conditions})
    ys = sorted({condition[y_key] for condition in selection.conditions})
    labels = []
    maps = []
    for shared, conditions in selection.groups(list(NOISE_KEYS)):
        for method in selection.methods:
            means = np.full((len(ys), len(xs)), np.nan)
            for condition in conditions:
                mean, _ = mean_and_deviation(results.by_seed(method.cells_under(condition), metric))
                means[ys.index(condition[y_key]), xs.index(condition[x_key])] = mean
            method_name = wording.method(method, describe(metric).of_audit)
            heading = (method_name, *wording.heading(shared))
            labels.append(PanelLabels(heading, wording.axis(x_key), wording.axis(y_key)))
            maps.append(means)

    measured = present(np.array(maps))
    low, high = (measured.min(), measured.max()) if measured.size else (0, 1)
    figure, all_axes = make_panels(labels[:MAX_PANELS])
    for axes, means in zip(all_axes, maps, strict=False):
        axes.pcolormesh(np.ma.masked_invalid(means), vmin=low, vmax=high)
        axes.set_xticks(np.arange(len(xs)) + 0.5, map(str, xs))
        axes.set_yticks(np.arange(len(ys)) + 0.5, map(str, ys))
        for (row, column), value in np.ndenumerate(means):
            if np.isfinite(value):
                ink = "black" if value > (low + high) / 2 else "white"
                place = (column + 0.5, row + 0.5)
                axes.text(*place, f"{value:.3g}", ha="center", va="center", color=ink, size=8)

    title = f"{wording.metric(metric)} over the grid of noise"
    mean_over = "mean over " if len(results.seeds) > 1 else ""
    caption = [
        f"{title}: {mean_over}{wording.repetitions()}. All maps share one scale",
        *wording.meanings([metric]),
        *Experiment(results, wording, selection).describe(selection.conditions, [metric]),
        wording.missing_runs(selection.methods, selection.conditions),
    ]
    if len(maps) > MAX_PANELS:
        caption.append(f"Only the first {MAX_PANELS} of {len(maps)} maps are drawn")
    return Chart(name, title, sentences(caption), figure)
