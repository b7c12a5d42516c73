"""A table of metrics: methods down, conditions across, and a statistic over the seeds."""

import math
from dataclasses import replace

import numpy as np

from fedsift.sweeps.metrics import describe
from fedsift.sweeps.output.experiment import Experiment
from fedsift.sweeps.output.presentation import Published, TableSpec
from fedsift.sweeps.output.results import Results
from fedsift.sweeps.output.selection import Method, Selection
from fedsift.sweeps.output.statistics import (
    Values,
    decimals,
    holm,
    interval,
    p_value,
    present,
)
from fedsift.sweeps.output.tables.table import DASH, Entry, Heading, ResultTable
from fedsift.sweeps.output.wording import Wording, sentences

_FAILED = "failed"
_MAX_DECIMALS = 6  # beyond which a number is written with an exponent
_MAX_FIXED = 1e9  # likewise


class TableMaker:
    """Makes the table that one `TableSpec` describes."""

    def __init__(self, results: Results, wording: Wording, spec: TableSpec) -> None:
        self._results = results
        self._wording = wording
        self._spec = spec
        self._metrics = spec.metrics or [results.layout.metric]
        self._of_audit = describe(self._metrics[0]).of_audit
        self._selection: Selection = spec.select(results.layout)

        self._methods = self._selection.methods
        if spec.is_paired:
            baseline = self._selection.baseline
            self._methods = [method for method in self._methods if method is not baseline]
        # By metric, methods × conditions × seeds.
        self._values = {metric: self._read(metric) for metric in self._metrics}
        self._p_values = self._test() if spec.statistic == "test" else {}

    def table(self, name: str) -> ResultTable:
        """Return the table, under this name."""
        formats = {metric: self._number_format(metric) for metric in self._metrics}
        headings: list[Heading] = []
        columns: list[list[Entry]] = []
        for metric, position in self._column_order():
            heading = self._heading(metric, position)
            columns.append(self._column(metric, position, formats[metric]))
            if self._p_values:
                headings += [(*heading, "Δ"), (*heading, "p")]
                columns.append(list(map(_p_entry, self._p_values[metric][:, position])))
            else:
                headings.append(heading)

        rows: list[Heading] = [
            (self._wording.method(method, self._of_audit),) for method in self._methods
        ]
        entries = [list(row) for row in zip(*columns, strict=True)]
        corner = "" if self._of_audit else "Method"
        table = ResultTable(name, self._caption(entries), corner, rows, headings, entries)
        if self._spec.published:
            table = self._with_published(table, self._spec.published)
        return table.transposed() if self._spec.transpose else table

    def _column_order(self) -> list[tuple[str, int]]:
        """Return each column's metric, and the position of its condition."""
        positions = range(len(self._selection.conditions))
        if self._spec.group == "metrics":
            return [(metric, position) for metric in self._metrics for position in positions]
        return [(metric, position) for position in positions for metric in self._metrics]

    def _heading(self, metric: str, position: int) -> Heading:
        condition = self._selection.distinctive(self._selection.conditions[position])
        heading = self._wording.heading(condition)
        if heading and len(self._metrics) == 1:
            return heading
        title = self._wording.metric(metric, self._needs_units())
        return (title, *heading) if self._spec.group == "metrics" else (*heading, title)

    def _read(self, metric: str) -> Values:
        """Return methods × conditions × seeds values, minus the baseline's in a paired table."""

        def values_of(method: Method) -> Values:
            cells = map(method.cells_under, self._selection.conditions)
            return np.array([self._results.by_seed(each, metric) for each in cells])

        values = np.array([values_of(method) for method in self._methods])
        return values - values_of(self._selection.baseline) if self._spec.is_paired else values

    def _test(self) -> dict[str, Values]:
        """Return methods × conditions p values by metric, corrected over the whole table."""
        differences = np.array(list(self._values.values()))
        by_entry = differences.reshape(-1, differences.shape[-1])
        adjusted = holm([p_value(present(seeds)) for seeds in by_entry])
        return dict(zip(self._metrics, adjusted.reshape(differences.shape[:-1]), strict=True))

    def _number_format(self, metric: str) -> str:
        if self._spec.digits is not None:
            return f",.{self._spec.digits}f"
        if describe(metric).unit == "%":
            return ",.1f"
        values = self._values[metric]
        is_cost = describe(metric).unit in ("s", "MB")
        digits = decimals(values, max_digits=3 if is_cost else 4)
        if digits > _MAX_DECIMALS or (np.abs(present(values)) >= _MAX_FIXED).any():
            return ".2e"
        return f",.{digits}f"

    def _column(self, metric: str, position: int, number_format: str) -> list[Entry]:
        """Return the entries of one metric under one condition."""
        condition = self._selection.conditions[position]
        values = self._values[metric][:, position]
        best = self._best_rows(metric, position, number_format)
        entries = []
        for row, method in enumerate(self._methods):
            seeds = present(values[row])
            cells = method.cells_under(condition)
            if seeds.size:
                text = self._statistic(seeds, metric, number_format)
                if seeds.size < len(self._results.seeds):
                    text += f" (n={seeds.size})"
            elif any(map(self._results.has_failed, cells)) and not self._results.finished(cells):
                text = _FAILED
            else:
                text = DASH
            entries.append(Entry(text, is_best=row in best))
        return entries

    def _statistic(self, seeds: Values, metric: str, number_format: str) -> str:
        """Return an entry's text: the mean of its seeds' values, with any deviation or interval."""
        # With z, a negative number that rounds to zero loses its sign.
        signed_format = f"+z{number_format}" if self._spec.is_paired else f"z{number_format}"
        mean = format(seeds.mean(), signed_format)
        if self._is_rounded_away(seeds.mean(), metric, number_format):
            return format(seeds.mean(), ".1g")
        if seeds.size < 2:
            return mean
        if self._spec.statistic in ("mean", "test"):
            return f"{mean} ± {seeds.std(ddof=1):{number_format}}"

        lowest, highest = describe(metric).bounds
        if self._spec.is_paired:
            lowest, highest = lowest - highest, highest - lowest
        low, high = np.clip(interval(seeds), lowest, highest)
        return f"{mean} ({low:{signed_format}}, {high:{signed_format}})"

    def _is_rounded_away(self, mean: float, metric: str, number_format: str) -> bool:
        """Say whether the digits chosen for the table would print a small cost or count as zero."""
        is_amount = describe(metric).unit != "%" and not self._spec.is_paired
        zero = format(0, number_format)
        is_shown_as_zero = mean != 0 and format(abs(mean), number_format) == zero
        return is_amount and is_shown_as_zero and self._spec.digits is None

    def _best_rows(self, metric: str, position: int, number_format: str) -> list[int]:
        """Return the rows to print in bold: the best mean, and any that is printed the same.

        If all means are printed the same, none is bold. Nor is a mean over fewer seeds than a
        rival's, as the hard seeds may be those that failed.
        """
        direction = describe(metric).direction
        if self._spec.statistic != "mean" or self._of_audit or not direction:
            return []
        condition = self._selection.conditions[position]
        rivals = {}
        for row, method in enumerate(self._methods):
            seeds = present(self._values[metric][row, position])
            if seeds.size and not self._results.is_reference(method.cells_under(condition)):
                rivals[row] = seeds
        if not rivals:
            return []

        printed = {
            row: self._statistic(seeds, metric, number_format).partition(" ±")[0]
            for row, seeds in rivals.items()
        }
        best = max(rivals, key=lambda row: direction * rivals[row].mean())
        tied = [row for row in rivals if printed[row] == printed[best]]
        if len(tied) == len(rivals):
            return []
        seed_count = max(seeds.size for seeds in rivals.values())
        return [row for row in tied if rivals[row].size == seed_count]

    def _with_published(self, table: ResultTable, published: Published) -> ResultTable:
        def entry(figure: str) -> Entry:
            return Entry(figure or DASH, is_published=True)

        entries = []
        for method, row in zip(self._methods, table.entries, strict=True):
            figures = [column.get(method.name, "") for column in published.columns.values()]
            entries.append([*row, *map(entry, figures)])
        for figures in published.rows.values():
            blanks = [Entry("", is_published=True)] * len(published.columns)
            entries.append([*map(entry, figures), *blanks])

        rows = [(f"{self._wording.name(name)}†",) for name in published.rows]
        columns = [("Published†", self._wording.name(name)) for name in published.columns]
        note = f"† In italics: as published in {published.source}"
        return replace(
            table,
            caption=sentences([table.caption, note]),
            rows=table.rows + rows,
            columns=table.columns + columns,
            entries=entries,
        )

    def _needs_units(self) -> bool:
        """Say whether the headings must have units, as the caption cannot give one for all."""
        return len({describe(metric).unit for metric in self._metrics}) > 1

    def _caption(self, entries: list[list[Entry]]) -> str:
        wording = self._wording
        subject = wording.metrics(self._metrics, self._needs_units())
        unit = describe(self._metrics[0]).unit
        if unit and not self._needs_units():
            subject += f" ({unit})"
        if self._spec.is_paired:
            baseline = wording.method(self._selection.baseline, self._of_audit)
            repetition = self._results.layout.repetition
            subject += f", minus that of {baseline} with the same {repetition}"
        experiment = Experiment(self._results, wording, self._selection)
        return sentences(
            [
                self._spec.caption,
                f"{subject}: {self._statistic_meaning()}",
                *wording.meanings(self._metrics),
                *experiment.describe(self._selection.conditions, self._metrics),
                *self._marks([entry for row in entries for entry in row]),
            ]
        )

    def _statistic_meaning(self) -> str:
        repetitions = self._wording.repetitions()
        if len(self._results.seeds) == 1:
            return repetitions
        if self._spec.statistic in ("interval", "difference"):
            return (
                f"mean over {repetitions} and its 95% confidence interval by Student's t, "
                "cut to the possible values and not corrected for multiple comparisons"
            )
        meaning = f"mean ± standard deviation over {repetitions}"
        if self._p_values:
            count = sum(present(p_values).size for p_values in self._p_values.values())
            meaning += ", and p of the paired t-test"
            if count > 1:
                meaning += f" with Holm's correction for {count} comparisons"
        return meaning

    def _marks(self, entries: list[Entry]) -> list[str]:
        """Explain the marks that the entries have."""
        marks = []
        if any(entry.is_best for entry in entries):
            references = [
                self._wording.method(method)
                for method in self._methods
                if self._results.is_reference(method.cells())
            ]
            apart = f", apart from the reference {' and '.join(references)}" if references else ""
            marks.append(f"The best is bold{apart}")
        if any("(n=" in entry.text for entry in entries):
            repetitions = f"{self._results.layout.repetition}s"
            marks.append(f"Where an entry lacks some {repetitions}, n is the number that it has")
        if any(entry.text == DASH for entry in entries):
            subject = "the method or the baseline" if self._spec.is_paired else "the method"
            unfinished = len(self._results.csv_rows) < len(self._results.layout.cells)
            pending = ", or has not run yet" if unfinished else ""
            untested = "; for p, the differences have no spread" if self._p_values else ""
            marks.append(f"A dash: {subject} gives no such figure{pending}{untested}")
        return marks


def _p_entry(p: float) -> Entry:
    if math.isnan(p):
        return Entry(DASH)
    return Entry("<0.001" if p < 0.001 else f"{p:.3f}")
