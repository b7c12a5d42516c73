"""The metrics that fedsift reports: what they are called, and how to read them from a run."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

HIGHER = 1
LOWER = -1

Curve = dict[int, float]
"""A metric's value by round."""


@dataclass(frozen=True)
class Metric:
    """How tables and figures show a metric.

    Attributes:
        title: Its name in a heading.
        direction: `HIGHER` or `LOWER`, whichever is better, or 0 if neither is known to be.
        unit: The unit in which it is shown. "%" marks a share, which is stored from 0 to 1.
        meaning: A sentence for captions, where the title does not say enough.
        of_audit: Whether it scores fedsift's audit, which follows every run, and not the method.
    """

    title: str
    direction: int = 0
    unit: str = ""
    meaning: str = ""
    of_audit: bool = False

    @property
    def scale(self) -> float:
        """The factor from the stored value to the one that is shown."""
        return {"%": 100, "MB": 1e-6}.get(self.unit, 1)

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest value that can be shown."""
        if self.unit == "%":
            return 0, 100
        if self.unit:
            return 0, float("inf")
        return -float("inf"), float("inf")


METRICS = {
    "accuracy": Metric("Accuracy", HIGHER, "%"),
    "balanced_accuracy": Metric("Balanced accuracy", HIGHER, "%"),
    "accuracy_last_five": Metric("Accuracy, last five rounds", HIGHER, "%"),
    "accuracy_best": Metric(
        "Accuracy, best round", HIGHER, "%", "optimistic, as that is chosen on the scored rows"
    ),
    "worst_site_accuracy": Metric(
        "Worst site's accuracy",
        HIGHER,
        "%",
        "for a site without enough rows to score, the classes' recalls weighted by its mix",
    ),
    "roc_auc": Metric("ROC-AUC", HIGHER, "%"),
    "loss": Metric("Training loss", LOWER),
    "labels.wrong_in_training": Metric(
        "Wrong training labels", LOWER, "%", "their share among those that the method trains on"
    ),
    "labels.memorised": Metric(
        "Memorised labels", LOWER, "%", "the share of wrong labels that the network predicts"
    ),
    "labels.relabelled": Metric(
        "Relabelled rows", 0, "%", "the share of rows whose label the method changed or filled"
    ),
    "labels.relabel_precision": Metric(
        "Relabel precision", HIGHER, "%", "the share of the method's relabels that are right"
    ),
    "labels.relabel_recall": Metric(
        "Relabel recall", HIGHER, "%", "the share of wrong labels that the method put right"
    ),
    "suspicion.row_auroc": Metric(
        "Row AUROC", HIGHER, "%", "how well the method's suspicions rank wrong labels first"
    ),
    "suspicion.site_auroc": Metric(
        "Site AUROC", HIGHER, "%", "how well the method's suspicions rank noisy sites first"
    ),
    "labels.wrong_before": Metric("Wrong labels given", 0, "%"),
    "labels.missing": Metric("Rows without a label", 0, "%"),
    "labels.ambiguous": Metric("Rows with candidate labels", 0, "%"),
    "labels.wrong_after": Metric("Wrong labels after the audit", LOWER, "%", of_audit=True),
    "labels.filled_right": Metric("Right among the audit's fills", HIGHER, "%", of_audit=True),
    "audit.auroc": Metric("Audit's AUROC", HIGHER, "%", of_audit=True),
    "audit.average_precision": Metric("Audit's average precision", HIGHER, "%", of_audit=True),
    "noise.estimate": Metric("Audit's estimate of the noise", 0, "%", of_audit=True),
    "noise.low": Metric("Audit's lower bound on the noise", 0, "%", of_audit=True),
    "noise.high": Metric("Audit's upper bound on the noise", 0, "%", of_audit=True),
    "rounds": Metric("Rounds"),
    "rounds_trained": Metric("Rounds"),
    "scored_rows": Metric("Scored rows"),
    "exchanges": Metric("Exchanges"),
    "seconds.total": Metric("Total time", LOWER, "s", "with the start and fedsift's audit"),
    "seconds.rounds": Metric("Training time", LOWER, "s"),
    "bytes.up": Metric("Traffic up", LOWER, "MB"),
    "bytes.down": Metric("Traffic down", LOWER, "MB"),
    "bytes.total": Metric(
        "Traffic", LOWER, "MB", "up and down for all sites, with fedsift's audit"
    ),
    "privacy.epsilon": Metric("Privacy budget ε"),
}
"""What result.json holds, or what is derived from a run. A dot leads into one of its tables."""

KNOWN_NAMES = (
    *METRICS,
    # The other numbers of result.json.
    *(f"accuracy_reviewed.{name}" for name in ("estimate", "low", "high", "rows")),
    *(
        f"decisions.{name}"
        for name in ("total", "kept", "changed", "dropped", "unsure", "since_run")
    ),
    "label_sets",
    "labels.memorised_rows",
    "privacy.delta",
    "privacy.noise_multiplier",
    # Those of each line of metrics.jsonl.
    "round",
    "rows",
    "seconds",
    "sites",
    # Those that only some built-in methods log.
    "correcting_sites",
    "noisy_sites",
    "orthogonality",
    "relabel_precision",
    "relabelled",
    "residual",
    "stopping_accuracy",
)
"""All metrics that a sweep of fedsift's own methods can name. A new method adds its own here."""

MODEL_SCORES = (
    "accuracy",
    "balanced_accuracy",
    "accuracy_last_five",
    "accuracy_best",
    "worst_site_accuracy",
    "roc_auc",
)
"""The metrics that score the model on the test rows, or on the validation rows."""

# Columns of results.csv that hold no metric. A logged number of such a name gets the prefix last_.
_RESERVED = {"method", "condition", "seed", "error", "folder", "scored_on", "model_sha256"}
_ROUND_FACTS = {"round", "sites", "rows", "seconds"}  # which have no meaningful last value


def describe(name: str) -> Metric:
    """Return how to show a metric. One that fedsift does not know is shown as it is."""
    if name.startswith("accuracy_reviewed.") and not name.endswith("rows"):
        return replace(METRICS["accuracy"], title=name)
    return METRICS.get(name, Metric(name))


def curves(history: list[dict[str, Any]]) -> dict[str, Curve]:
    """Return every number in the lines of a metrics.jsonl, by its dotted name and its round."""
    by_name: dict[str, Curve] = {}
    for position, line in enumerate(history, 1):
        for name, value in _with_total_bytes(dict(_numbers(line))).items():
            by_name.setdefault(name, {})[line.get("round", position)] = value
    return by_name


def last_values(by_round: dict[str, Curve]) -> dict[str, float]:
    """Return the last value of each metric of the rounds."""
    values = {}
    for name, curve in by_round.items():
        if name not in _ROUND_FACTS:
            column = f"last_{name}" if name in _RESERVED else name
            values[column] = curve[max(curve)]
    return values


def final_metrics(result: dict[str, Any], by_round: dict[str, Curve]) -> dict[str, float]:
    """Return every metric of a finished run, by its dotted name.

    Args:
        result: The run's result.json. Its figures take precedence, even one that is null.
        by_round: Its `curves`, which give the last values of further metrics.
    """
    reported = dict(dotted_items(result))
    metrics = {name: value for name, value in last_values(by_round).items() if name not in reported}
    metrics |= _with_total_bytes(dict(_numbers(result)))
    metrics["rounds_trained"] = result["rounds"]

    accuracies = by_round.get("accuracy", {})
    last_round = max(map(max, by_round.values()), default=0)
    last_five = [accuracy for number, accuracy in accuracies.items() if number > last_round - 5]
    if last_five:
        metrics["accuracy_last_five"] = fmean(last_five)
        metrics["accuracy_best"] = max(accuracies.values())
    return metrics


def dotted_items(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of nested tables with its dotted name, such as ``bytes.up``."""
    for name, value in table.items():
        if isinstance(value, dict):
            yield from dotted_items(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _numbers(table: dict[str, Any]) -> Iterator[tuple[str, float]]:
    for name, value in dotted_items(table):
        if type(value) in (int, float):  # and not bool
            yield name, value


def _with_total_bytes(numbers: dict[str, float]) -> dict[str, float]:
    if "bytes.up" in numbers and "bytes.down" in numbers:
        return numbers | {"bytes.total": numbers["bytes.up"] + numbers["bytes.down"]}
    return numbers
