"""The tables of a sweep: methods down, conditions across, and mean ± deviation over the seeds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import stdtr, stdtrit

from fedsift.sweeps.cells import label
from fedsift.sweeps.results import Results, direction, is_share

_MAX_COLUMNS = 6  # of conditions; more would not fit a page
_COLUMN_WIDTH = 12  # characters


@dataclass(frozen=True)
class ResultTable:
    """A table as text. ``best`` has the row and column of each entry to print in bold."""

    title: str
    header: list[str]
    rows: list[list[str]]
    best: set[tuple[int, int]]


@dataclass(frozen=True)
class _Entries:
    """What a table says of each method and condition.

    Attributes:
        values: A row for each method and condition, and a column for each seed.
        text: Formats the entry of a method and a condition.
        meaning: Says in the title what the entries are.
        direction: 1 if the highest mean is best, −1 if the lowest is, and 0 to mark none.
    """

    values: pd.DataFrame
    text: Callable[[str, str], str]
    meaning: str
    direction: int = 0


def all_tables(results: Results) -> list[ResultTable]:
    """Return the main metric, its gap to the baseline, the audit, the tests and the versions."""
    tables = main_tables(results)

    metric = results.layout.metric
    baseline = results.layout.baseline
    values, number_format = _main_metric(results)
    differences = values.sub(values.loc[baseline], level=1).drop(baseline, level=0)
    name = "Accuracy" if metric == "accuracy" else metric
    difference_title = f"{name} minus that of {baseline} with the same seed"
    if is_share(metric):
        difference_title += ", in points"
    tables += _tables(results, difference_title, _means(differences, f"+{number_format}"))

    right_after_audit = 1 - results.by_seed("labels.wrong_after")
    audit_shares = {
        "Audit AUROC in percent": results.by_seed("audit.auroc"),
        "Labels that are right after the audit, in percent": right_after_audit,
        "Filled labels that are right, in percent": results.by_seed("labels.filled_right"),
    }
    for title, shares in audit_shares.items():
        tables += _tables(results, title, _means(100 * shares, "z.1f", direction=1))

    if len(results.seeds) > 1:
        tables += _tables(results, _main_title(results), _intervals(values, number_format))
        tables += _tables(results, difference_title, _paired_tests(differences, number_format))
    return tables + _version_tables(results)


def main_tables(results: Results) -> list[ResultTable]:
    """Return the tables of the main metric, with each method's mean cost over the whole sweep."""
    results.check_metric()
    values, number_format = _main_metric(results)
    entries = _means(values, number_format, direction(results.layout.metric))
    tables = _tables(results, _main_title(results), entries)
    costs = results.costs().map(lambda cost: "–" if pd.isna(cost) else f"{cost:,.1f}")
    for table in tables:
        table.header.extend(["seconds", "MB"])
        for row in table.rows:
            row.extend(costs.loc[row[0]])
    return tables


def interval(values: NDArray[np.float64]) -> tuple[float, float]:
    """Return the 95% confidence interval of the mean of two or more values: mean ± t s / √n."""
    count = len(values)
    margin = stdtrit(count - 1, 0.975) * values.std(ddof=1) / math.sqrt(count)
    return float(values.mean() - margin), float(values.mean() + margin)


def p_value(differences: NDArray[np.float64]) -> float:
    """Return the p value of the two-sided paired t-test, or NaN unless the differences vary."""
    count = len(differences)
    if count < 2 or np.allclose(differences, differences[0], rtol=1e-9, atol=1e-12):
        return math.nan
    t = differences.mean() / differences.std(ddof=1) * math.sqrt(count)
    return float(2 * stdtr(count - 1, -abs(t)))


def holm(p_values: Sequence[float]) -> NDArray[np.float64]:
    """Adjust p values to bound the chance of any false finding among them (Holm, 1979).

    The smallest of m is multiplied by m, the next by m − 1, and so on, and none may fall below the
    one before it. A NaN is no test: it stays, and does not count.
    """
    adjusted = np.array(p_values, float)
    test_count = np.isfinite(adjusted).sum()
    order = adjusted.argsort()[:test_count]
    scaled = adjusted[order] * np.arange(test_count, 0, -1)
    adjusted[order] = np.maximum.accumulate(scaled).clip(max=1)
    return adjusted


def _main_title(results: Results) -> str:
    metric = results.layout.metric
    name = results.accuracy_name.capitalize() if metric == "accuracy" else metric
    return f"{name} in percent" if is_share(metric) else name


def _main_metric(results: Results) -> tuple[pd.DataFrame, str]:
    """Return the main metric by seed, in percent if it is a share, and its numbers' format."""
    values = results.by_seed(results.layout.metric)
    if is_share(results.layout.metric):
        return 100 * values, "z.1f"
    return values, "z.4g"


def _means(values: pd.DataFrame, number_format: str, direction: int = 0) -> _Entries:
    def text(method: str, condition: str) -> str:
        by_seed = values.loc[method, condition]
        mean = format(by_seed.mean(), number_format)
        if by_seed.count() < 2:
            return mean
        deviation = format(by_seed.std(), number_format.lstrip("+"))
        return f"{mean} ± {deviation}"

    seeds = values.shape[1]
    meaning = f"mean ± standard deviation over {seeds} seeds" if seeds > 1 else "one seed"
    return _Entries(values, text, meaning, direction)


def _intervals(values: pd.DataFrame, number_format: str) -> _Entries:
    def text(method: str, condition: str) -> str:
        by_seed = values.loc[method, condition].dropna()
        if by_seed.size < 2:
            return "–"
        low, high = interval(by_seed.to_numpy())
        return f"{low:{number_format}} to {high:{number_format}}"

    meaning = "95% confidence interval of the mean over the seeds, by Student's t"
    return _Entries(values, text, meaning)


def _paired_tests(differences: pd.DataFrame, number_format: str) -> _Entries:
    unadjusted = [p_value(row.dropna().to_numpy()) for _, row in differences.iterrows()]
    p_values = pd.Series(holm(unadjusted), differences.index)
    intervals = _intervals(differences, f"+{number_format}")

    def text(method: str, condition: str) -> str:
        bounds = intervals.text(method, condition)
        p = p_values[method, condition]
        if pd.isna(p):
            return bounds
        if p < 0.001:
            return f"{bounds}, p < 0.001"
        return f"{bounds}, p = {p:.3f}"

    adjusted = f"with Holm's correction for {p_values.count()} comparisons"
    meaning = f"95% confidence interval, and p of the paired t-test {adjusted}"
    return _Entries(differences, text, meaning)


def _version_tables(results: Results) -> list[ResultTable]:
    rows = []
    for package, counts in results.versions.items():
        rows += [[package, version, f"{count:,}"] for version, count in counts.items()]
    if not rows:
        return []
    title = "Software versions."
    if len(rows) > len(results.versions):
        title += " They differ between cells."
    return [ResultTable(title, ["package", "version", "cells"], rows, set())]


def _tables(results: Results, title: str, entries: _Entries) -> list[ResultTable]:
    """Return one table for each group of conditions, or none if no run has the metric."""
    if not entries.values.notna().any(axis=None):
        return []
    methods = list(entries.values.index.unique(0))
    rivals = [method for method in methods if method not in results.references]
    scores = entries.direction * entries.values.mean(axis=1)  # higher is better
    tables = []
    for shared, headings in _column_groups(results):
        rows = [[method] for method in methods]
        best = set()
        for column, condition in enumerate(headings, 1):
            texts = {method: _entry_text(entries, method, condition) for method in methods}
            for row, text in zip(rows, texts.values(), strict=True):
                row.append(text)
            if entries.direction and len(rivals) > 1:
                for method in _winners(scores[:, condition][rivals], texts):
                    best.add((methods.index(method), column))
        heading = f"{title} ({shared})" if shared else title
        header = ["method", *headings.values()]
        tables.append(ResultTable(f"{heading}: {entries.meaning}.", header, rows, best))
    return tables


def _entry_text(entries: _Entries, method: str, condition: str) -> str:
    """Format an entry. One that lacks some seeds says how many it has."""
    count = entries.values.loc[method, condition].count()
    if not count:
        return "–"
    text = entries.text(method, condition)
    return f"{text} (n={count})" if count < entries.values.shape[1] else text


def _winners(scores: pd.Series, texts: dict[str, str]) -> list[str]:
    """Return the method with the highest score, and any whose mean is printed the same."""
    if not scores.count():
        return []
    best_mean = texts[scores.idxmax()].split()[0]
    return [method for method in scores.index if texts[method].split()[0] == best_mean]


def _column_groups(results: Results) -> list[tuple[str, dict[str, str]]]:
    """Split the conditions by their first keys, until each group fits a page.

    Returns:
        For each group, the label of what it shares, and the heading of each of its conditions.
    """
    key_count = len(next(iter(results.conditions.values())))
    for shared_keys in range(max(key_count, 1)):
        groups: dict[str, dict[str, str]] = {}
        for name, condition in results.conditions.items():
            items = list(condition.items())
            shared = label(dict(items[:shared_keys]))
            heading = label(dict(items[shared_keys:]))
            groups.setdefault(shared, {})[name] = heading or "mean"
        if all(map(_fits_page, groups.values())):
            break
    pages = []
    for shared, headings in groups.items():
        columns = list(headings.items())
        for start in range(0, len(columns), _MAX_COLUMNS):
            pages.append((shared, dict(columns[start : start + _MAX_COLUMNS])))
    return pages


def _fits_page(headings: dict[str, str]) -> bool:
    width = sum(max(len(heading), _COLUMN_WIDTH) for heading in headings.values())
    return width <= _MAX_COLUMNS * _COLUMN_WIDTH
