"""The tables of a sweep: methods down, conditions across, and mean ± deviation over the seeds."""

from dataclasses import dataclass

import pandas as pd

from fedsift.sim.sweeps.cells import label
from fedsift.sim.sweeps.results import Results

_MOST_COLUMNS = 6  # of conditions; more would not fit a page
_CELL = 12  # characters


@dataclass(frozen=True)
class ResultTable:
    title: str
    header: list[str]
    rows: list[list[str]]
    best: set[tuple[int, int]]  # by row and column


def all_tables(results: Results) -> list[ResultTable]:
    accuracy, baseline = results.by_seed("accuracy"), results.layout.baseline
    paired = accuracy.sub(accuracy.loc[baseline], level=1).drop(baseline, level=0)
    versus = f"Accuracy minus that of {baseline} with the same seed, in points"
    right = 1 - results.by_seed("labels.wrong_after")
    filled = results.by_seed("labels.filled_right")
    return [
        *accuracy_tables(results),
        *_tables(results, versus, paired, "+"),
        *_tables(results, "Audit AUROC in percent", results.by_seed("audit.auroc")),
        *_tables(results, "Labels that are right after the audit, in percent", right),
        *_tables(results, "Filled labels that are right, in percent", filled),
    ]


def accuracy_tables(results: Results) -> list[ResultTable]:
    """Each has the cost of a run beside it, as the mean over the whole sweep."""
    title = f"{results.accuracy_name.capitalize()} in percent"
    tables = _tables(results, title, results.by_seed("accuracy"))
    costs = results.costs().map(lambda cost: "–" if pd.isna(cost) else f"{cost:,.1f}")
    for table in tables:
        table.header.extend(["seconds", "MB"])
        for row in table.rows:
            row.extend(costs.loc[row[0]])
    return tables


def _tables(
    results: Results, title: str, shares: pd.DataFrame, sign: str = ""
) -> list[ResultTable]:
    """Return one table for each group of conditions, or none if no run has the metric."""
    if not shares.notna().any(axis=None):
        return []
    methods, seeds = list(shares.index.unique(0)), len(results.seeds)
    rivals = [method for method in methods if method not in results.references]
    means = shares.mean(axis=1).round(3)
    over = f"mean ± standard deviation over {seeds} seeds" if seeds > 1 else "one seed"
    tables = []
    for shared, columns in _groups(results):
        rows = [[m, *(_spread(100 * shares.loc[m, c], sign) for c in columns)] for m in methods]
        best = {
            (methods.index(method), place)
            for place, condition in enumerate(columns, 1)
            for method in rivals
            if len(rivals) > 1 and not sign
            if means[method, condition] == means[:, condition][rivals].max()
        }
        heading = f"{title} ({shared}): {over}." if shared else f"{title}: {over}."
        tables.append(ResultTable(heading, ["method", *columns.values()], rows, best))
    return tables


def _spread(values: pd.Series, sign: str) -> str:
    """A cell that lacks some seeds says how many it has."""
    if not (count := values.count()):
        return "–"
    deviation = f" ± {values.std():.1f}" if count > 1 else ""
    return f"{values.mean():{sign}z.1f}{deviation}" + (f" (n={count})" * int(count < len(values)))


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
