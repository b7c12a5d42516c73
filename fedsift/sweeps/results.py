"""A sweep's runs as one table."""

from collections import Counter, defaultdict
from itertools import chain
from statistics import fmean
from typing import Any

import pandas as pd

from fedsift.config.registry import STRATEGIES
from fedsift.config.sources import gather
from fedsift.core.errors import InputError, nearest
from fedsift.store.result_file import read_metrics
from fedsift.sweeps.cells import Cell, Layout, label, shown
from fedsift.sweeps.folder import SweepFolder

_METRICS = (
    *("accuracy", "balanced_accuracy", "accuracy_last_five"),
    *("labels.wrong_before", "labels.wrong_after", "labels.wrong_in_training"),
    "labels.filled_right",
    *("audit.auroc", "audit.average_precision", "rounds_trained"),
    *("seconds.total", "seconds.rounds", "bytes.up", "bytes.down"),
)
_FACTS = ("scored_on", "model_sha256")
_OF_EVERY_ROUND = {"round", "sites", "rows", "seconds", "accuracy", "balanced_accuracy"}
_SHARES = ("accuracy", "balanced_accuracy", "labels.", "audit.", "roc_auc", "noise.")
_LOWER_IS_BETTER = ("loss", "labels.wrong_", "seconds.", "bytes.")
_HIGHER_IS_BETTER = ("accuracy", "balanced_accuracy", "labels.filled_right", "audit.", "roc_auc")


def is_share(metric: str) -> bool:
    return _is_among(metric, _SHARES)


def direction(metric: str) -> int:
    """Return 1 if higher is better, −1 if lower is, and 0 if only the metric's author knows."""
    return _is_among(metric, _HIGHER_IS_BETTER) - _is_among(metric, _LOWER_IS_BETTER)


def _is_among(metric: str, names: tuple[str, ...]) -> bool:
    groups = tuple(name for name in names if name.endswith((".", "_")))
    return (
        metric in names
        or metric.startswith(groups)
        or (metric == _METRICS[2] and "accuracy" in names)
    )


class Results:
    """``runs`` is results.csv: a row for each cell that has finished or failed."""

    def __init__(self, folder: SweepFolder, layout: Layout) -> None:
        self.folder = folder
        self.layout = layout
        self.methods = list(dict.fromkeys(cell.method for cell in layout.cells))
        self.conditions = {label(cell.condition): cell.condition for cell in layout.cells}
        self.seeds = list(dict.fromkeys(cell.seed for cell in layout.cells))
        self.references: set[str] = set()  # methods that are lines to compare with, not rivals
        self.failures: list[tuple[Cell, str]] = []
        self.curves: dict[tuple[str, str], list[list[float | None]]] = {}  # a list for each seed
        self.versions: dict[str, Counter[str]] = defaultdict(Counter)  # by package, the cells
        self._known: dict[str, None] = dict.fromkeys(_METRICS)  # what could be the main metric
        rows = [row for cell in layout.cells if (row := self._row(cell))]
        columns = ["method", "condition", *layout.varied, "seed", *_METRICS, *_FACTS]
        columns = list(dict.fromkeys([*columns, "error", "folder", *chain(*rows)]))
        runs = pd.DataFrame(rows, columns=columns)
        counts = dict.fromkeys(["rounds_trained", "bytes.up", "bytes.down"], "Int64")
        self.runs = runs.astype(dict.fromkeys(_METRICS, float)).astype(counts)

    @property
    def accuracy_name(self) -> str:
        """As in "test accuracy", so that a sweep for tuning does not pass for a final one."""
        return f"{' or '.join(sorted(set(self.runs['scored_on'].dropna())))} accuracy"

    def check_metric(self) -> None:
        """A method's own metrics are known only once it has run."""
        if (metric := self.layout.metric) not in self._known and self.curves:
            raise InputError(
                f"metric: no run has {metric!r}. {nearest(metric, self._known)} The runs are kept."
            )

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

    def _row(self, cell: Cell) -> dict[str, Any] | None:
        path, varied = self.folder.cell(cell), self.layout.varied
        where = {"folder": path.relative_to(self.folder.path).as_posix()}
        if not (result := self.folder.result(cell)):
            if not (error := self.folder.error(cell)):
                return None
            self.failures.append((cell, error))
            return place_of(cell, varied, {}) | {"error": error} | where
        if (line := STRATEGIES.built_in.get(result["strategy"])) and line.reference:
            self.references.add(cell.method)
        lines = read_metrics(path)
        curve = [line.get("accuracy") for line in lines]
        self.curves.setdefault((cell.method, label(cell.condition)), []).append(curve)
        last = [accuracy for accuracy in curve[-5:] if accuracy is not None]
        metrics = result | {"rounds_trained": result["rounds"]}
        metrics["accuracy_last_five"] = fmean(last) if last else None
        for group, own in result.items():
            metrics |= {f"{group}.{n}": v for n, v in own.items()} if isinstance(own, dict) else {}
        latest = {n: v for line in lines for n, v in line.items() if type(v) in (int, float)}
        taken = {"method", "condition", "seed", "error", "folder", *_METRICS, *_FACTS}
        own = {"last_" * (n in taken) + n: v for n, v in latest.items() if n not in _OF_EVERY_ROUND}
        numbers = {n: v for n, v in metrics.items() if type(v) in (int, float)} | own
        self._known |= dict.fromkeys(numbers)
        own |= {name: numbers[name] for name in numbers.keys() & {self.layout.metric}}
        for package, version in result.get("versions", {"software": "not recorded"}).items():
            self.versions[package][version] += 1
        kept = {name: metrics.get(name) for name in (*_METRICS, *_FACTS)}
        return own | place_of(cell, varied, gather(path / "config.toml")) | kept | where


def place_of(cell: Cell, varied: list[str], resolved: dict[str, Any]) -> dict[str, Any]:
    """Return the columns that say which cell a row is. A key that it left open is ``resolved``."""
    values = {key: cell.settings.get(key, resolved.get(key)) for key in varied}
    keys = {k: shown(v) if v and isinstance(v, list | dict) else v for k, v in values.items()}
    return {"method": cell.method, "condition": label(cell.condition), **keys, "seed": cell.seed}
