"""The tables that record how a sweep was run: what tuning tried and chose, and the software."""

from collections import Counter
from collections.abc import Callable
from statistics import fmean

from fedsift.sweeps.cells import Trial, Tuning, point_name
from fedsift.sweeps.metrics import describe
from fedsift.sweeps.output.experiment import Experiment
from fedsift.sweeps.output.results import Results
from fedsift.sweeps.output.selection import Selection
from fedsift.sweeps.output.tables.table import DASH, Entry, Heading, ResultTable
from fedsift.sweeps.output.wording import Wording, sentences


def tuning_tables(results: Results, wording: Wording) -> list[ResultTable]:
    """Return the values that tuning tried and chose, and each trial's score. Empty if untuned."""
    tuning = results.layout.tuning
    if not tuning or not tuning.trials:
        return []
    maker = _TuningTables(results, wording, tuning)
    return [maker.choices(), maker.scores()]


def version_tables(results: Results) -> list[ResultTable]:
    """Return the table of the packages' versions, or none if no cell has finished."""
    rows: list[Heading] = []
    entries = []
    for package, counts in results.versions.items():
        for version, count in counts.items():
            rows.append((package,))
            entries.append([Entry(version), Entry(f"{count:,}")])
    if not rows:
        return []
    caption = "Software versions."
    if len(rows) > len(results.versions):
        caption += " They differ between cells."
    return [ResultTable("versions", caption, "Package", rows, [("Version",), ("Cells",)], entries)]


class _TuningTables:
    """Arranges a sweep's trials with its methods down and its conditions across."""

    def __init__(self, results: Results, wording: Wording, tuning: Tuning) -> None:
        self._wording = wording
        self._tuning = tuning
        self._repetition = results.layout.repetition
        selection = Selection(results.layout)
        self._conditions = [point_name(condition) for condition in selection.conditions]
        self._headings = [
            wording.heading(selection.distinctive(condition)) for condition in selection.conditions
        ]
        self._setting = Experiment(results, wording, selection).describe(selection.conditions, [])
        self._method_names = {method.name: wording.method(method) for method in selection.methods}
        self._trials = _grouped(tuning.trials, lambda trial: trial.cell.method)

    def choices(self) -> ResultTable:
        """Return a row for each method and tuned key, with the values tried and those chosen."""
        rows: list[Heading] = []
        entries = []
        for method, trials in self._trials.items():
            winners = self._by_condition([trial for trial in trials if trial.chosen])
            for key in dict.fromkeys(key for trial in trials for key in trial.point):
                rows.append((self._method_names[method], self._wording.name(key)))
                tried = Entry(", ".join(self._count_values(trials, key)))
                entries.append([tried, *(self._choice(chosen, key) for chosen in winners)])

        columns = [("Tried",), *(("Chosen", *heading) for heading in self._headings)]
        subject = "The values that tuning tried, and those that it chose"
        if self._tuning.per_seed:
            subject += f". Where they differ, the number of {self._repetition}s is in brackets"
        caption = sentences([subject, self._protocol(), *self._setting])
        return ResultTable("tuning", caption, "Method", rows, columns, entries)

    def scores(self) -> ResultTable:
        """Return a row for each method and point, with its mean score on the validation rows."""
        rows: list[Heading] = []
        entries = []
        for method, trials in self._trials.items():
            for of_point in _grouped(trials, lambda trial: repr(trial.point)).values():
                point = ", ".join(self._wording.heading(of_point[0].point))
                rows.append((self._method_names[method], point))
                entries.append(list(map(self._score, self._by_condition(of_point))))

        columns = [heading or ("Score",) for heading in self._headings]
        unit = describe(self._tuning.metric).unit
        subject = "The mean score of each setting that tuning tried"
        subject += f" ({unit})" if unit else ""
        marks = ["Chosen settings are bold"]
        if self._tuning.per_seed:
            marks[0] += f", with the number of {self._repetition}s that chose them if not all did"
        if any("(n=" in entry.text for row in entries for entry in row):
            marks.append("Where some trials have no score, n is the number that have one")
        if any(Entry(DASH) in row for row in entries):
            marks.append("A dash: the trial failed, or has not run")
        caption = sentences([subject, self._protocol(), *self._setting, *marks])
        return ResultTable("tuning-scores", caption, "Method", rows, columns, entries)

    def _by_condition(self, trials: list[Trial]) -> list[list[Trial]]:
        grouped = _grouped(trials, lambda trial: point_name(trial.cell.condition))
        return [grouped.get(condition, []) for condition in self._conditions]

    def _count_values(self, trials: list[Trial], key: str) -> Counter[str]:
        values = [trial.point[key] for trial in trials if key in trial.point]
        return Counter(self._wording.value(key, value) for value in values)

    def _choice(self, chosen: list[Trial], key: str) -> Entry:
        counts = self._count_values(chosen, key)
        if len(counts) < 2:
            return Entry(next(iter(counts), DASH))
        return Entry(", ".join(f"{value} ({count})" for value, count in counts.most_common()))

    def _score(self, trials: list[Trial]) -> Entry:
        scores = [trial.score for trial in trials if trial.score is not None]
        if not scores:
            return Entry(DASH)
        metric = describe(self._tuning.metric)
        text = format(metric.scale * fmean(scores), ".1f" if metric.unit == "%" else "#.3g")
        if len(scores) < len(trials):
            text += f" (n={len(scores)})"
        wins = sum(trial.chosen for trial in trials)
        if 0 < wins < len(trials):
            text += f" ({wins} of {len(trials)})"
        return Entry(text, is_best=wins > 0)

    def _protocol(self) -> str:
        tuning = self._tuning
        metric = self._wording.name(tuning.metric)
        is_clean = tuning.trials[0].cell.settings.get("data.validation-labels") == "clean"
        labels = "true labels" if is_clean else "the sites' own labels"
        share = f"{100 * tuning.validation_fraction:g}%"
        rows = f"{share} of the training rows, held out with {labels}"
        if tuning.per_seed:
            return f"Each {self._repetition} chose for itself, by {metric} on {rows}"
        count = len({trial.cell.seed for trial in tuning.trials})
        runs = f"{count} runs" if count > 1 else "one run"
        return f"The choice is by {metric} on {rows}, over {runs} of each setting"


def _grouped(trials: list[Trial], key: Callable[[Trial], str]) -> dict[str, list[Trial]]:
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(key(trial), []).append(trial)
    return groups
