"""The tables of a sweep: methods down, conditions across, and mean ± deviation over the seeds."""

from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd

from fedsift.sweeps.cells import label
from fedsift.sweeps.results import Results, direction, is_share
from fedsift.sweeps.significance import holm, interval, p_value

_MOST_COLUMNS = 6  # of conditions; more would not fit a page
_CELL = 12  # characters


@dataclass(frozen=True)
class ResultTable:
    title: str
    header: list[str]
    rows: list[list[str]]
    best: set[tuple[int, int]]  # by row and column


@dataclass(frozen=True)
class _Entries:
    """What a table says of each method and condition, and how."""

    values: pd.DataFrame  # a column for each seed
    text: Callable[[str, str], str]
    meaning: str
    direction: int = 0  # 1 if the highest mean is best, and −1 if the lowest is


def all_tables(results: Results) -> list[ResultTable]:
    metric, baseline = results.layout.metric, results.layout.baseline
    main, (values, digits) = main_tables(results), _scaled(results, metric)
    paired = values.sub(values.loc[baseline], level=1).drop(baseline, level=0)
    name = "Accuracy" if metric == "accuracy" else metric
    versus = f"{name} minus that of {baseline} with the same seed" + ", in points" * is_share(
        metric
    )
    others = {
        "Audit AUROC in percent": results.by_seed("audit.auroc"),
        "Labels that are right after the audit, in percent": 1
        - results.by_seed("labels.wrong_after"),
        "Filled labels that are right, in percent": results.by_seed("labels.filled_right"),
    }
    tables = [*main, *_tables(results, versus, _spreads(paired, f"+{digits}"))]
    for title, shares in others.items():
        tables += _tables(results, title, _spreads(100 * shares, "z.1f", 1))
    if len(results.seeds) > 1:
        tables += _tables(results, _title(results), _intervals(values, digits))
        tables += _tables(results, versus, _tests(paired, digits))
    return tables + _versions(results)


def main_tables(results: Results) -> list[ResultTable]:
    """Each has the cost of a run beside it, as the mean over the whole sweep."""
    results.check_metric()
    metric = results.layout.metric
    tables = _tables(
        results, _title(results), _spreads(*_scaled(results, metric), direction(metric))
    )
    costs = results.costs().map(lambda cost: "–" if pd.isna(cost) else f"{cost:,.1f}")
    for table in tables:
        table.header.extend(["seconds", "MB"])
        for row in table.rows:
            row.extend(costs.loc[row[0]])
    return tables


def _title(results: Results) -> str:
    metric = results.layout.metric
    name = results.accuracy_name.capitalize() if metric == "accuracy" else metric
    return name + " in percent" * is_share(metric)


def _scaled(results: Results, metric: str) -> tuple[pd.DataFrame, str]:
    """Return a metric, and the format of its numbers."""
    values = results.by_seed(metric)
    return (100 * values, "z.1f") if is_share(metric) else (values, "z.4g")


def _spreads(values: pd.DataFrame, digits: str, direction: int = 0) -> _Entries:
    def text(method: str, condition: str) -> str:
        own = values.loc[method, condition]
        deviation = f" ± {own.std():{digits.lstrip('+')}}" if own.count() > 1 else ""
        return f"{own.mean():{digits}}{deviation}"

    seeds = values.shape[1]
    meaning = f"mean ± standard deviation over {seeds} seeds" if seeds > 1 else "one seed"
    return _Entries(values, text, meaning, direction)


def _intervals(values: pd.DataFrame, digits: str) -> _Entries:
    def text(method: str, condition: str) -> str:
        if (own := values.loc[method, condition].dropna()).size < 2:
            return "–"
        return "{:{digits}} to {:{digits}}".format(*interval(own.to_numpy()), digits=digits)

    return _Entries(
        values, text, "95% confidence interval of the mean over the seeds, by Student's t"
    )


def _tests(differences: pd.DataFrame, digits: str) -> _Entries:
    chances = pd.Series(
        holm([p_value(row.dropna().to_numpy()) for _, row in differences.iterrows()]),
        differences.index,
    )
    bounds = _intervals(differences, f"+{digits}")

    def text(method: str, condition: str) -> str:
        if pd.isna(p := chances[method, condition]):
            return bounds.text(method, condition)
        return f"{bounds.text(method, condition)}, p " + ("< 0.001" if p < 0.001 else f"= {p:.3f}")

    adjusted = f"with Holm's correction for {chances.count()} comparisons"
    meaning = f"95% confidence interval, and p of the paired t-test {adjusted}"
    return _Entries(differences, text, meaning)


def _versions(results: Results) -> list[ResultTable]:
    rows = [
        [package, version, f"{cells:,}"]
        for package, found in results.versions.items()
        for version, cells in found.items()
    ]
    mixed = " They differ between cells." * (len(rows) > len(results.versions))
    title = f"Software versions.{mixed}"
    return [ResultTable(title, ["package", "version", "cells"], rows, set())] if rows else []


def _tables(results: Results, title: str, entries: _Entries) -> list[ResultTable]:
    """Return one table for each group of conditions, or none if no run has the metric."""
    if not (values := entries.values).notna().any(axis=None):
        return []
    methods = list(values.index.unique(0))
    rivals = [method for method in methods if method not in results.references]
    means = entries.direction * values.mean(axis=1)

    def text(method: str, condition: str) -> str:
        """An entry that lacks some seeds says how many it has."""
        count = values.loc[method, condition].count()
        short = f" (n={count})" * int(count < values.shape[1])
        return entries.text(method, condition) + short if count else "–"

    tables = []
    for shared, columns in _groups(results):
        rows = [[method, *(text(method, condition) for condition in columns)] for method in methods]
        best = set()
        for place, condition in enumerate(columns, 1):
            if (
                entries.direction
                and len(rivals) > 1
                and (own := means[:, condition][rivals]).count()
            ):
                shown = {m: rows[methods.index(m)][place].split()[0] for m in rivals}
                best |= {
                    (methods.index(m), place) for m in rivals if shown[m] == shown[own.idxmax()]
                }
        heading = f"{title} ({shared})" if shared else title
        header = ["method", *columns.values()]
        tables.append(ResultTable(f"{heading}: {entries.meaning}.", header, rows, best))
    return tables


def _groups(results: Results) -> list[tuple[str, dict[str, str]]]:
    """Split the conditions by their first keys, until each group fits a page.

    Return what each group shares, and the heading of each of its conditions.
    """
    items = {name: list(condition.items()) for name, condition in results.conditions.items()}
    for depth in range(max(len(next(iter(items.values()))), 1)):
        groups: dict[str, dict[str, str]] = {}
        for name, pairs in items.items():
            shared, own = label(dict(pairs[:depth])), label(dict(pairs[depth:]))
            groups.setdefault(shared, {})[name] = own or "mean"
        widths = [sum(max(len(h), _CELL) for h in group.values()) for group in groups.values()]
        if max(widths) <= _MOST_COLUMNS * _CELL:
            break
    return [
        (shared, dict(list(group.items())[start : start + _MOST_COLUMNS]))
        for shared, group in groups.items()
        for start in range(0, len(group), _MOST_COLUMNS)
    ]
