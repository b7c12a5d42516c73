"""What tables and figures call a sweep's methods, conditions and metrics."""

from collections.abc import Iterable, Sequence
from typing import Any

from fedsift.config.schema import IN_MEMORY
from fedsift.sweeps.cells import Condition, format_setting, method_name, short_key
from fedsift.sweeps.metrics import METRICS, describe
from fedsift.sweeps.output.results import Results
from fedsift.sweeps.output.selection import Method

_AXIS_TITLES = {"noise.sites": "Share of noisy sites ρ", "noise.rate": "Noise rate τ"}
MAX_LISTED = 8  # values in a caption; of more, it gives the range or the count


class Wording:
    """Names a sweep's methods, conditions and metrics, with the sweep file's ``names``."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self._names = results.presentation.names
        runs = results.finished(results.layout.cells)
        self._scored_on = either(run.scored_on for run in runs)

    def name(self, name: str) -> str:
        """Return what is shown for a name."""
        return self._names.get(name, name)

    def method(self, method: Method, of_audit: bool = False) -> str:
        """Name a method, or with ``of_audit`` the audit that followed it."""
        if method.name in self._names:
            name = self._names[method.name]
        else:
            parts = [self.name(method.variant), *self.heading(method.point)]
            name = ", ".join(filter(None, parts)) or self._unnamed(method)
        return f"audit after {name}" if of_audit else name

    def heading(self, condition: Condition) -> tuple[str, ...]:
        """Name each value of a condition, as in ``("symmetric", "τ=0.4")``."""
        return tuple(self._key_with_value(key, value) for key, value in condition.items())

    def value(self, key: str, value: Any) -> str:
        """Name a value where its key is known, as on an axis."""
        text = format_setting(value).removeprefix(IN_MEMORY)
        default = self.name(text) if isinstance(value, str) else text
        return self._names.get(f"{key}={text}", default)

    def symbol(self, key: str) -> str:
        """Name a key of the grid briefly, as before an equals sign."""
        return self._names.get(key, short_key(key))

    def axis(self, key: str) -> str:
        """Name a key of the grid for an axis."""
        return self._names.get(key, _AXIS_TITLES.get(key, key))

    def metric(self, name: str, with_unit: bool = True) -> str:
        """Name a metric. Accuracy is called test or validation accuracy, to tell them apart."""
        metric = describe(name)
        title = metric.title
        if name == "accuracy" and self._scored_on:
            title = f"{self._scored_on} accuracy".capitalize()
        title = self._names.get(name, title)
        return f"{title} ({metric.unit})" if metric.unit and with_unit else title

    def metrics(self, names: Sequence[str], with_units: bool) -> str:
        """Name metrics in a sentence, as in "Time (s) and traffic (MB)"."""
        first, *others = (self.metric(name, with_units) for name in names)
        titles = [
            title if name in self._names or name not in METRICS else lower_case(title)
            for name, title in zip(names[1:], others, strict=True)
        ]
        return listed([first, *titles], "and")

    def repetitions(self) -> str:
        """Count the repetitions, as in "3 seeds", "10 splits" or "one seed"."""
        count = len(self._results.seeds)
        word = self._results.layout.repetition
        return f"{count} {word}s" if count > 1 else f"one {word}"

    def meanings(self, metrics: Sequence[str]) -> list[str]:
        """Return the sentences that explain these metrics."""
        explanations = [
            f"{self.metric(name, with_unit=False)}: {describe(name).meaning}."
            for name in metrics
            if describe(name).meaning
        ]
        if any(describe(name).of_audit for name in metrics):
            explanations.append(
                "This scores the audit that fedsift runs after training, not a method's own work."
            )
        return explanations

    def missing_runs(self, methods: Sequence[Method], conditions: Sequence[Condition]) -> str:
        """Return the sentence for a figure whose means lack some runs. It is empty if none does."""
        cells = {
            cell.id: cell
            for method in methods
            for condition in conditions
            for cell in method.cells_under(condition)
        }
        missing = len(cells) - len(self._results.finished(list(cells.values())))
        if not missing:
            return ""
        return (
            f"The means leave out {missing:,} of the {len(cells):,} runs, "
            "for having failed or not having run yet."
        )

    def _unnamed(self, method: Method) -> str:
        """Name a method that has no variant, and whose keys have all been made conditions."""
        first, *others = {method_name(cell.settings) for cell in method.cells()}
        return "all" if others else self.name(first)

    def _key_with_value(self, key: str, value: Any) -> str:
        """Name a value where its key is not known. Text, or a value in ``names``, needs no key."""
        is_named = f"{key}={format_setting(value)}" in self._names
        if is_named or (isinstance(value, str) and value):
            return self.value(key, value)
        return f"{self.symbol(key)}={format_setting(value)}"


def sentences(parts: Iterable[str]) -> str:
    """Join the sentences of a caption, and end each with a full stop."""
    stripped = filter(None, (part.strip() for part in parts))
    return " ".join(part if part.endswith((".", "?", "!")) else f"{part}." for part in stripped)


def lower_case(title: str) -> str:
    """Return a title for the middle of a sentence. An abbreviation keeps its capitals."""
    return title if title[:2].isupper() else title[:1].lower() + title[1:]


def either(names: Iterable[str | None]) -> str:
    """Join the distinct names with "or"."""
    return listed(names, "or")


def listed(names: Iterable[str | None], conjunction: str) -> str:
    """Join the distinct names, as in "iid, shards or quantity"."""
    distinct = [name for name in dict.fromkeys(names) if name]
    if len(distinct) > MAX_LISTED:
        distinct[MAX_LISTED - 1 :] = [f"{len(distinct) - MAX_LISTED + 1} others"]
    if len(distinct) > 2:
        return f"{', '.join(distinct[:-1])} {conjunction} {distinct[-1]}"
    return f" {conjunction} ".join(distinct)
