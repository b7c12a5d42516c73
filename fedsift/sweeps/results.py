"""Read a sweep's finished runs into one table."""

from collections import Counter, defaultdict
from itertools import chain
from statistics import fmean
from typing import Any

import pandas as pd

from fedsift.config.registry import STRATEGIES
from fedsift.config.sources import gather
from fedsift.core.errors import InputError, nearest
from fedsift.store.result_file import read_metrics
from fedsift.sweeps.cells import Cell, SweepLayout, format_setting, label
from fedsift.sweeps.folder import SweepFolder

# The columns of results.csv that every sweep has. A dot leads into a table of result.json.
_METRICS = (
    "accuracy",
    "balanced_accuracy",
    "accuracy_last_five",
    "labels.wrong_before",
    "labels.wrong_after",
    "labels.wrong_in_training",
    "labels.filled_right",
    "audit.auroc",
    "audit.average_precision",
    "rounds_trained",
    "seconds.total",
    "seconds.rounds",
    "bytes.up",
    "bytes.down",
)
_FACTS = ("scored_on", "model_sha256")
_RESERVED_COLUMNS = {"method", "condition", "seed", "error", "folder", *_METRICS, *_FACTS}
_STANDARD_ROUND_KEYS = {"round", "sites", "rows", "seconds", "accuracy", "balanced_accuracy"}

# Kinds of metric. A name that ends in a dot or an underscore stands for all that start with it.
_SHARES = ("accuracy", "balanced_accuracy", "labels.", "audit.", "roc_auc", "noise.")
_LOWER_IS_BETTER = ("loss", "labels.wrong_", "seconds.", "bytes.")
_HIGHER_IS_BETTER = ("accuracy", "balanced_accuracy", "labels.filled_right", "audit.", "roc_auc")


def is_share(metric: str) -> bool:
    """Say whether a metric lies between 0 and 1, and is shown in percent."""
    return _is_among(metric, _SHARES)


def direction(metric: str) -> int:
    """Return 1 if higher is better, −1 if lower is, and 0 if only the metric's author knows."""
    return _is_among(metric, _HIGHER_IS_BETTER) - _is_among(metric, _LOWER_IS_BETTER)


def _is_among(metric: str, names: tuple[str, ...]) -> bool:
    if metric == "accuracy_last_five":
        metric = "accuracy"
    prefixes = tuple(name for name in names if name.endswith((".", "_")))
    return metric in names or metric.startswith(prefixes)


class Results:
    """The results of a sweep's cells, as far as they have run.

    Attributes:
        runs: The rows of results.csv, one for each cell that has finished or failed.
        methods: The names of the tables' rows.
        conditions: The tables' columns, by their labels.
        seeds: The seeds, in the sweep's order.
        references: The methods that are there to be compared with, and do not compete.
        failures: Each failed cell, with its message.
        curves: By method and condition, the accuracy in each round, as a list for each seed.
        versions: By package, how many cells ran with each version.
    """

    def __init__(self, folder: SweepFolder, layout: SweepLayout) -> None:
        self.folder = folder
        self.layout = layout
        self.methods = list(dict.fromkeys(cell.method for cell in layout.cells))
        self.conditions = {label(cell.condition): cell.condition for cell in layout.cells}
        self.seeds = list(dict.fromkeys(cell.seed for cell in layout.cells))
        self.references: set[str] = set()
        self.failures: list[tuple[Cell, str]] = []
        self.curves: dict[tuple[str, str], list[list[float | None]]] = {}
        self.versions: dict[str, Counter[str]] = defaultdict(Counter)
        self._known_metrics: dict[str, None] = dict.fromkeys(_METRICS)  # an ordered set
        rows = list(filter(None, map(self._read_cell, layout.cells)))
        columns = ["method", "condition", *layout.varied, "seed", *_METRICS, *_FACTS]
        columns = list(dict.fromkeys([*columns, "error", "folder", *chain(*rows)]))
        runs = pd.DataFrame(rows, columns=columns)
        counts = dict.fromkeys(["rounds_trained", "bytes.up", "bytes.down"], "Int64")
        self.runs = runs.astype(dict.fromkeys(_METRICS, float)).astype(counts)

    @property
    def accuracy_name(self) -> str:
        """The name of the accuracy, such as "validation accuracy", by the rows that were scored.

        It keeps a sweep for tuning from passing for a final one.
        """
        scored_on = sorted(set(self.runs["scored_on"].dropna()))
        return f"{' or '.join(scored_on)} accuracy"

    def check_metric(self) -> None:
        """Refuse a main metric that no run has. A method's own are known only once it has run."""
        metric = self.layout.metric
        if metric not in self._known_metrics and self.curves:
            hint = nearest(metric, self._known_metrics)
            raise InputError(f"metric: no run has {metric!r}. {hint} The runs are kept.")

    def by_seed(self, metric: str) -> pd.DataFrame:
        """Return a metric with a row for each method and condition, and a column for each seed."""
        rows = pd.MultiIndex.from_product([self.methods, list(self.conditions)])
        runs = self.runs.set_index(["method", "condition", "seed"])
        values = runs.reindex(columns=[metric])[metric].astype(float)
        return values.unstack().reindex(index=rows, columns=self.seeds).astype(float)

    def costs(self) -> pd.DataFrame:
        """Return each method's mean ``seconds`` for a run, and its ``megabytes`` up and down."""
        megabytes = (self.runs["bytes.up"] + self.runs["bytes.down"]).astype(float) / 1e6
        costs = pd.DataFrame({"seconds": self.runs["seconds.total"], "megabytes": megabytes})
        return costs.groupby(self.runs["method"]).mean().reindex(self.methods)

    def _read_cell(self, cell: Cell) -> dict[str, Any] | None:
        """Return a cell's row, or None if it has not run. Record what else its folder tells."""
        path = self.folder.cell(cell)
        location = {"folder": path.relative_to(self.folder.path).as_posix()}
        result = self.folder.result(cell)
        if result:
            metrics = self._read_metrics(cell, result)
            columns = cell_columns(cell, self.layout.varied, gather(path / "config.toml"))
            standard = {name: metrics.pop(name) for name in (*_METRICS, *_FACTS)}
            return metrics | columns | standard | location
        error = self.folder.error(cell)
        if not error:
            return None
        self.failures.append((cell, error))
        return cell_columns(cell, self.layout.varied, {}) | {"error": error} | location

    def _read_metrics(self, cell: Cell, result: dict[str, Any]) -> dict[str, Any]:
        """Return a finished cell's standard metrics, its method's own, and the sweep's main one."""
        strategy = STRATEGIES.built_in.get(result["strategy"])
        if strategy and strategy.reference:
            self.references.add(cell.method)
        for package, version in result.get("versions", {"software": "not recorded"}).items():
            self.versions[package][version] += 1
        history = read_metrics(self.folder.cell(cell))
        curve = [line.get("accuracy") for line in history]
        self.curves.setdefault((cell.method, label(cell.condition)), []).append(curve)

        flat = _flat_result(result, curve)
        metrics = _method_metrics(history)
        numbers = {name: value for name, value in flat.items() if _is_number(value)} | metrics
        self._known_metrics.update(dict.fromkeys(numbers))
        if self.layout.metric in numbers:
            metrics[self.layout.metric] = numbers[self.layout.metric]
        return metrics | {name: flat.get(name) for name in (*_METRICS, *_FACTS)}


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
        "condition": label(cell.condition),
        **settings,
        "seed": cell.seed,
    }


def _flat_result(result: dict[str, Any], curve: list[float | None]) -> dict[str, Any]:
    """Return result.json with dotted keys, and the metrics that are derived from it."""
    last_five = [accuracy for accuracy in curve[-5:] if accuracy is not None]
    flat = dict(result)
    flat["rounds_trained"] = result["rounds"]
    flat["accuracy_last_five"] = fmean(last_five) if last_five else None
    for group, table in result.items():
        if isinstance(table, dict):
            flat.update({f"{group}.{name}": value for name, value in table.items()})
    return flat


def _method_metrics(history: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the last value of each number that the method has logged in metrics.jsonl."""
    metrics = {}
    for line in history:
        for name, value in line.items():
            if _is_number(value) and name not in _STANDARD_ROUND_KEYS:
                column = f"last_{name}" if name in _RESERVED_COLUMNS else name
                metrics[column] = value
    return metrics


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)  # and not bool
