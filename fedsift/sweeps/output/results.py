"""Read a sweep's finished runs."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from fedsift.config.sources import gather
from fedsift.core.errors import InputError, nearest
from fedsift.store.result_file import read_metrics
from fedsift.sweeps.cells import (
    Cell,
    SweepLayout,
    format_setting,
    is_reference_strategy,
    point_name,
)
from fedsift.sweeps.folder import SweepFolder
from fedsift.sweeps.metrics import METRICS, Curve, curves, describe, final_metrics, last_values
from fedsift.sweeps.output.presentation import misfits, named_metrics, read_presentation
from fedsift.sweeps.output.record import OutputRecord
from fedsift.sweeps.output.statistics import Values

# The metrics that results.csv has for every sweep.
_COLUMNS = (
    "accuracy",
    "balanced_accuracy",
    "accuracy_last_five",
    "worst_site_accuracy",
    "labels.wrong_before",
    "labels.wrong_after",
    "labels.wrong_in_training",
    "labels.relabelled",
    "labels.relabel_precision",
    "labels.relabel_recall",
    "labels.memorised",
    "labels.filled_right",
    "suspicion.row_auroc",
    "suspicion.site_auroc",
    "audit.auroc",
    "audit.average_precision",
    "rounds_trained",
    "seconds.total",
    "seconds.rounds",
    "bytes.up",
    "bytes.down",
)
_COUNT_COLUMNS = ("rounds_trained", "bytes.up", "bytes.down")  # which hold whole numbers
_TEXT_COLUMNS = ("scored_on", "model_sha256")  # which are copied from result.json


@dataclass(frozen=True)
class FinishedRun:
    """What tables and figures need of a cell that has finished.

    Attributes:
        metrics: The final value of each metric.
        curves: The metrics of the rounds.
        settings: All its settings, the defaults included, by dotted key.
        site_rows: The number of training rows at each site.
        scored_on: ``test`` or ``validation``, if any rows were scored.
        scored_on_true_labels: Whether the labels of those rows are known to be right.
        is_reference: Whether its strategy is there to be compared with, and does not compete. In
            a sweep of one strategy, all runs compete.
    """

    metrics: dict[str, float]
    curves: dict[str, Curve]
    settings: dict[str, Any]
    site_rows: list[int]
    scored_on: str | None
    scored_on_true_labels: bool
    is_reference: bool


class Results:
    """The results of a sweep's cells, as far as they have run.

    Args:
        folder: The sweep's folder.
        layout: Its cells.
        extra_metrics: Metrics to show beside those that the sweep file names.

    Attributes:
        csv_rows: The rows of results.csv, one for each cell that has finished or failed.
        presentation: The sweep file's names, tables and figures.
        left_out: For each of its tables and figures that does not fit the cells, why not.
        record: What the folder's output held when these results were read.
        extra_metrics: Those given, after those that were added to the folder earlier.
        seeds: The seeds, in the sweep's order.
        failures: Each failed cell, with its message.
        versions: By package, how many cells ran with each version.
    """

    def __init__(
        self, folder: SweepFolder, layout: SweepLayout, extra_metrics: Sequence[str] = ()
    ) -> None:
        self.folder = folder
        self.layout = layout
        self.presentation = read_presentation(layout)
        self.left_out = misfits(self.presentation, layout)
        self.record = OutputRecord.read(folder)
        self.extra_metrics = list(dict.fromkeys([*self.record.metrics, *extra_metrics]))
        self.seeds = list(dict.fromkeys(cell.seed for cell in layout.cells))
        self.failures: list[tuple[Cell, str]] = []
        self.versions: dict[str, Counter[str]] = defaultdict(Counter)
        self._finished: dict[str, FinishedRun] = {}
        self._failed_ids: set[str] = set()
        self._named_metrics = named_metrics(layout)
        self._has_several_strategies = len({cell.strategy for cell in layout.cells}) > 1

        rows = [self._read_cell(cell) for cell in layout.cells]
        self.csv_rows = _as_frame([row for row in rows if row], layout.varied)

    def finished(self, cells: Sequence[Cell]) -> list[FinishedRun]:
        """Return the runs of those of these cells that have finished."""
        return [self._finished[cell.id] for cell in cells if cell.id in self._finished]

    def has_failed(self, cell: Cell) -> bool:
        """Say whether a cell has run and failed."""
        return cell.id in self._failed_ids

    def is_reference(self, cells: Sequence[Cell]) -> bool:
        """Say whether a method's cells are there to be compared with, and do not compete."""
        runs = self.finished(cells)
        return bool(runs) and all(run.is_reference for run in runs)

    def has_metric(self, metric: str) -> bool:
        """Say whether any run has a final value of a metric."""
        return any(metric in run.metrics for run in self._finished.values())

    def has_curve(self, metric: str) -> bool:
        """Say whether any run has a metric by round."""
        return any(metric in run.curves for run in self._finished.values())

    def by_seed(self, cells: Sequence[Cell], metric: str) -> Values:
        """Return a metric's final value for each of `seeds`, in the unit that is shown.

        Args:
            cells: Those of one method under one condition. A seed without a value gets NaN.
            metric: The metric's dotted name.
        """
        values = dict.fromkeys(self.seeds, np.nan)
        for cell in cells:
            if cell.id in self._finished:
                values[cell.seed] = self._finished[cell.id].metrics.get(metric, np.nan)
        shown = describe(metric).scale * np.array(list(values.values()), float)
        return np.where(np.isfinite(shown), shown, np.nan)

    def check_metric(self, metric: str) -> None:
        """Refuse a metric that no run has. A method's own are known only once it has run."""
        known = dict.fromkeys(METRICS)
        for run in self._finished.values():
            known |= dict.fromkeys([*run.metrics, *run.curves])
        if self._finished and metric not in known:
            hint = nearest(metric, known)
            raise InputError(f"metric: no run has {metric!r}. {hint} The runs are kept.")

    def check_named_metrics(self) -> None:
        """Refuse a metric of the sweep file that no run has, once all cells have finished."""
        if all(cell.id in self._finished for cell in self.layout.cells):
            for metric in self._named_metrics:
                self.check_metric(metric)

    def _read_cell(self, cell: Cell) -> dict[str, Any] | None:
        """Return a cell's row of results.csv, or None if it has not run. Keep its run or error."""
        path = self.folder.cell(cell)
        location = {"folder": path.relative_to(self.folder.path).as_posix()}
        result = self.folder.result(cell)
        if result:
            return self._read_finished(cell, result) | location
        error = self.folder.error(cell)
        if not error:
            return None
        self.failures.append((cell, error))
        self._failed_ids.add(cell.id)
        return cell_columns(cell, self.layout.varied, {}) | {"error": error} | location

    def _read_finished(self, cell: Cell, result: dict[str, Any]) -> dict[str, Any]:
        path = self.folder.cell(cell)
        by_round = curves(read_metrics(path))
        run = FinishedRun(
            metrics=final_metrics(result, by_round),
            curves=by_round,
            settings=gather(path / "config.toml"),
            site_rows=[site["rows"] for site in result["sites"]],
            scored_on=result.get("scored_on"),
            scored_on_true_labels=result.get("test_labels") != "given",
            is_reference=self._has_several_strategies and is_reference_strategy(cell.strategy),
        )
        self._finished[cell.id] = run
        for package, version in result.get("versions", {"software": "not recorded"}).items():
            self.versions[package][version] += 1

        further = [*last_values(run.curves), *self._named_metrics, *self.extra_metrics]
        row: dict[str, Any] = {name: run.metrics[name] for name in further if name in run.metrics}
        row |= cell_columns(cell, self.layout.varied, run.settings)
        row |= {name: run.metrics.get(name) for name in _COLUMNS}
        return row | {name: result.get(name) for name in _TEXT_COLUMNS}


def _as_frame(rows: list[dict[str, Any]], varied: list[str]) -> pd.DataFrame:
    """Return results.csv: the columns that every sweep has, and then any others of these rows."""
    naming_columns = ["method", "condition", *varied, "seed"]
    fixed_columns = [*naming_columns, *_COLUMNS, *_TEXT_COLUMNS, "error", "folder"]
    columns = list(dict.fromkeys([*fixed_columns, *chain.from_iterable(rows)]))
    frame = pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(_COLUMNS, float))
    return frame.astype(dict.fromkeys(_COUNT_COLUMNS, "Int64"))


def cell_columns(cell: Cell, varied: list[str], resolved: dict[str, Any]) -> dict[str, Any]:
    """Return the columns that say which cell a row is.

    Args:
        cell: The cell.
        varied: The keys that get a column.
        resolved: The run's full settings, for the keys that the cell leaves at their defaults.
    """
    settings = {}
    for key in varied:
        value = cell.settings.get(key, resolved.get(key))
        settings[key] = format_setting(value) if value and isinstance(value, list | dict) else value
    return {
        "method": cell.method,
        "condition": point_name(cell.condition),
        **settings,
        "seed": cell.seed,
    }
