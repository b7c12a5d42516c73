"""The sentences of a caption that describe the experiment: its data, sites, noise and tuning."""

from collections.abc import Iterable, Sequence
from pathlib import PurePath
from statistics import fmean, stdev
from typing import Any

from fedsift.config.schema import IN_MEMORY
from fedsift.sweeps.cells import Condition
from fedsift.sweeps.metrics import MODEL_SCORES
from fedsift.sweeps.output.results import FinishedRun, Results
from fedsift.sweeps.output.selection import Selection
from fedsift.sweeps.output.wording import MAX_LISTED, Wording, either, listed

_KEY_MEANINGS = {
    "noise.sites": "the share of noisy sites",
    "noise.rate": "their mean noise rate",
}
_PARTITIONS = {"iid": "IID", "dirichlet": "Dirichlet", "bernoulli-dirichlet": "Bernoulli–Dirichlet"}
# A caption states these keys in words, so they are not repeated as KEY=VALUE.
_STATED_KEYS = ("data.name", "data.path", "sites.count", "sites.partition", "noise.kind")
_LABEL_FAULTS = {
    "labels.wrong_before": "wrong labels",
    "labels.missing": "rows without a label",
    "labels.ambiguous": "rows with candidate labels",
}

_RunsByMethod = list[list[FinishedRun]]


class Experiment:
    """Describes the runs behind one table or figure.

    Args:
        results: The sweep's runs.
        wording: The names of its parts.
        selection: The methods and the conditions of the table or figure.
    """

    def __init__(self, results: Results, wording: Wording, selection: Selection) -> None:
        self._results = results
        self._wording = wording
        self._selection = selection

    def describe(self, conditions: Sequence[Condition], metrics: Sequence[str]) -> list[str]:
        """Return the sentences that say on what the runs were trained and scored.

        Args:
            conditions: Those of the selection's conditions that are shown, in the order shown.
            metrics: The metrics that are shown.
        """
        by_condition = [self._competing_runs(condition) for condition in conditions]
        runs = [run for by_method in by_condition for of_method in by_method for run in of_method]
        if not runs:
            return []
        shared = self._selection.shared
        other_keys = {key: value for key, value in shared.items() if key not in _STATED_KEYS}
        facts = [self._data(runs), self._sites(runs), self._noise(runs), _rounds(runs)]
        facts += self._wording.heading(other_keys)
        return [
            f"Setting: {'; '.join(filter(None, facts))}.",
            *self._symbols(),
            *_label_faults(by_condition),
            *_scored_rows(runs, metrics),
            *self._tuned(),
        ]

    def _competing_runs(self, condition: Condition) -> _RunsByMethod:
        """Leave out the references, which may pool the rows, unless there is nothing else."""
        cells = [method.cells_under(condition) for method in self._selection.methods]
        finished = [runs for runs in map(self._results.finished, cells) if runs]
        return [runs for runs in finished if not runs[0].is_reference] or finished

    def _data(self, runs: list[FinishedRun]) -> str:
        names = either(self._wording.name(_data_name(run.settings)) for run in runs)
        return f"{names}, {_span(sum(run.site_rows) for run in runs)} training rows"

    def _sites(self, runs: list[FinishedRun]) -> str:
        counts = sorted({len(run.site_rows) for run in runs})
        if counts == [1]:
            return "one site"
        federated = [run.settings for run in runs if len(run.site_rows) > 1]
        partitions = either(map(self._partition, federated))
        return f"{either(f'{count:,}' for count in counts)} sites, {partitions}"

    def _partition(self, settings: dict[str, Any]) -> str:
        partition = settings.get("sites.partition", "files")
        if partition == "files" or not isinstance(partition, str):
            return "as the data gives them"
        if partition.startswith(IN_MEMORY):
            return "a given partition"
        name = _PARTITIONS.get(partition, PurePath(partition).name)
        text = f"{self._results.presentation.names.get(partition, name)} partition"
        if partition.endswith("dirichlet") and "sites.alpha" in settings:
            text += f" (α={settings['sites.alpha']:g})"
        return text

    def _noise(self, runs: list[FinishedRun]) -> str:
        kinds = either(self._noise_kind(run.settings) for run in runs)
        return f"added noise: {kinds}" if kinds else "no added noise"

    def _noise_kind(self, settings: dict[str, Any]) -> str:
        """Name what one run adds, as in "flip+pairs+open-set". It is empty for no noise."""
        further = [name for name in ("open-set", "edges") if settings.get(f"noise.{name}")]
        kinds = dict.fromkeys([*_label_noise_kinds(settings), *further])
        return "+".join(self._wording.name(kind) for kind in kinds if kind != "none")

    def _tuned(self) -> list[str]:
        """Say which of the methods were tuned, and among how many settings."""
        tuning = self._results.layout.tuning
        if not tuning:
            return []
        points: dict[str, set[str]] = {}
        for trial in tuning.trials:
            points.setdefault(trial.cell.method, set()).add(repr(trial.point))
        budgets = {}
        for method in self._selection.methods:
            for cell in method.cells():
                if cell.method in points:
                    budgets[self._wording.method(method)] = len(points[cell.method])
        if not budgets:
            return []
        tuned = "Each method is"
        if len(budgets) < len(self._selection.methods):
            tuned = f"Only {listed(budgets, 'and')} {'are' if len(budgets) > 1 else 'is'}"
        return [f"{tuned} tuned on validation rows, among {_span(budgets.values())} settings."]

    def _symbols(self) -> list[str]:
        """Explain the symbols for the noise, where the conditions have them."""
        keys = [key for key in _KEY_MEANINGS if key in self._selection.conditions[0]]
        meanings = _KEY_MEANINGS
        if keys == ["noise.rate"]:
            meanings = {"noise.rate": "the mean noise rate of the noisy sites"}
        clauses = [f"{self._wording.symbol(key)} is {meanings[key]}" for key in keys]
        return [f"{', and '.join(clauses)}."] if clauses else []


def _data_name(settings: dict[str, Any]) -> str:
    """Name a data set, or its files without their folders."""
    paths = settings.get("data.path")
    if "data.name" in settings or not paths:  # a built-in set's path is only its folder
        return str(settings.get("data.name", "the data"))
    if not isinstance(paths, list):
        paths = [paths]
    if str(paths[0]).startswith(IN_MEMORY):
        return "data passed from Python"
    first = PurePath(str(paths[0]))
    if len(paths) > 1 or "*" in first.name:
        return f"the files of {first.parent.name or 'the data'}"
    return first.name


def _label_noise_kinds(settings: dict[str, Any]) -> list[str]:
    """Return the kinds of label noise that a run's sites get: none, if every rate is zero."""
    if "noise.rates" not in settings:
        has_no_rate = settings.get("noise.rate") == 0 and "noise.range" not in settings
        if has_no_rate or settings.get("noise.sites") == 0:
            return []
    kinds = settings.get("noise.kinds") or {}
    if isinstance(kinds, dict):  # by site, for the sites that differ from noise.kind
        return [settings.get("noise.kind", "none"), *kinds.values()]
    return list(kinds)


def _rounds(runs: list[FinishedRun]) -> str:
    max_rounds = max(int(run.metrics["rounds"]) for run in runs)
    if max_rounds < 2:
        return ""
    is_equal = all(run.metrics["rounds"] == max_rounds for run in runs)
    return f"{max_rounds:,} rounds" if is_equal else f"up to {max_rounds:,} rounds"


def _label_faults(by_condition: list[_RunsByMethod]) -> list[str]:
    """State the true shares of wrong, missing and ambiguous labels, as means over the seeds."""
    stated = []
    for metric, fault in _LABEL_FAULTS.items():
        shares = [_shares_by_method(by_method, metric) for by_method in by_condition]
        means = [fmean(seeds) for by_method in shares for seeds in by_method]
        if not any(means):
            continue
        texts = list(map(_share_text, shares))
        subject = f"True share of {fault}"
        ending = " by method" if any(" to " in text for text in texts) else ""
        if len(set(texts)) == 1:
            stated.append(f"{subject}: {texts[0]}{ending}.")
        elif len(texts) <= MAX_LISTED:
            joined = ", ".join(texts)
            stated.append(f"{subject}, in the order of the conditions: {joined}{ending}.")
        else:
            stated.append(f"{subject}: {_share_range(means)}.")
    return stated


def _shares_by_method(by_method: _RunsByMethod, metric: str) -> list[list[float]]:
    """Return each method's values of a metric by seed. A variant may set noise of its own."""
    known = [[run.metrics[metric] for run in runs if metric in run.metrics] for runs in by_method]
    return [seeds for seeds in known if seeds]


def _share_text(by_method: list[list[float]]) -> str:
    """Give the methods' common share, with any spread over the seeds, or the range of means."""
    if not by_method:
        return "–"
    means = _share_range(list(map(fmean, by_method)))
    seeds = by_method[0]
    is_common = all(other == seeds for other in by_method)
    deviation = f"{stdev(seeds):.1%}" if is_common and len(seeds) > 1 else "0.0%"
    return means if deviation == "0.0%" else f"{means} ± {deviation}"


def _share_range(shares: list[float]) -> str:
    ends = [f"{share:.1%}" for share in (min(shares), max(shares))]
    return " to ".join(dict.fromkeys(ends))


def _scored_rows(runs: list[FinishedRun], metrics: Sequence[str]) -> list[str]:
    stated = []
    scored_on = either(run.scored_on for run in runs)
    if scored_on and any(name in MODEL_SCORES for name in metrics):
        is_true = all(run.scored_on_true_labels for run in runs)
        caveat = "" if is_true else ", against labels that may be wrong"
        stated.append(f"Models are scored on the {scored_on} rows{caveat}.")
    if any(name.startswith(("labels.", "suspicion.", "audit.")) for name in metrics):
        stated.append("Labels are scored on the training rows.")
    return stated


def _span(counts: Iterable[int]) -> str:
    """Give the range of some counts, as in "800 to 1,000", or their one value."""
    ordered = sorted(counts)
    if ordered[0] == ordered[-1]:
        return f"{ordered[0]:,}"
    return f"{ordered[0]:,} to {ordered[-1]:,}"
