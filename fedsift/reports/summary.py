"""A result in words, for the terminal and the report alike."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fedsift.core.errors import counted
from fedsift.reports.answers.answer import Answer
from fedsift.reports.answers.findings import SiteFinding
from fedsift.reports.answers.labels import certainty_answer, problem_answer
from fedsift.reports.answers.model import model_answer
from fedsift.reports.answers.next_steps import action_totals, next_answer
from fedsift.reports.commands import Commands
from fedsift.reports.wording.noise import Noise, action_words, noise_words
from fedsift.reports.wording.phrases import Lines
from fedsift.reports.wording.truth import method_lines, truth_lines


def four_answers(
    result: dict[str, Any], findings: Sequence[SiteFinding], commands: Commands
) -> list[Answer]:
    """Say which sites have a problem, how sure that is, how good the model is, and what to do.

    Args:
        result: The content of result.json.
        findings: From `site_findings`.
        commands: Those of the run's folder.
    """
    on_model, quality = model_answer(result)
    return [
        problem_answer(result, findings),
        certainty_answer(result, findings),
        on_model,
        next_answer(result, findings, quality, commands),
    ]


def headline(result: dict[str, Any]) -> Lines:
    """Return the run's figures for someone who compares runs, with any that need the truth."""
    return [*run_lines(result), *truth_lines(result), *method_lines(result)]


def run_lines(result: dict[str, Any]) -> Lines:
    """Return what was run, the model's scores, and the run's privacy."""
    rounds = f"{counted(result['rounds'], 'round')} of training, " if result["rounds"] else ""
    seconds = result["seconds"]["total"]
    lines = [
        ["Data", data_words(result)],
        ["Method", f"{result['strategy']}, {rounds}{seconds:.0f} s"],
    ]
    if result["accuracy"] is not None:
        scores = f"{result['accuracy']:.1%}"
        if result["balanced_accuracy"] is not None:
            scores += f" ({result['balanced_accuracy']:.1%} if all classes count equally)"
        lines.append([f"{result['scored_on'].capitalize()} accuracy", scores])
    accuracies = [site.get("site_accuracy") for site in result["sites"]]
    known = [accuracy for accuracy in accuracies if accuracy is not None]
    if len(known) > 1:
        lines.append(["Accuracy by site", f"from {min(known):.1%} to {max(known):.1%}"])
    if result.get("roc_auc") is not None:
        lines.append(["ROC-AUC", f"{result['roc_auc']:.3f} (1 tells all classes apart, 0.5 none)"])
    if result.get("label_sets"):
        lines.append(["Sets of labels", _sets_words(result)])
    privacy = _privacy_words(result.get("privacy_level", "open"), result.get("privacy"))
    return [*lines, ["Privacy", privacy]]


def data_words(result: dict[str, Any]) -> str:
    """Return "3 sites, 2,400 rows, 2 classes". Under differential privacy, no rows are counted."""
    sites = result["sites"]
    rows = sum(site["rows"] or 0 for site in sites)
    sizes = [counted(len(sites), "site")]
    if rows:
        sizes.append(counted(rows, "row"))
    sizes.append(counted(len(result["classes"]), "class", "classes"))
    return ", ".join(sizes)


def what_was_marked(sites: Iterable[Mapping[str, Any]]) -> str:
    """Say in a sentence what an audit did, from each site's totals of the actions."""
    marked = action_words(action_totals(list(sites)))
    return f"All the same, {marked}." if marked else "No row is flagged or filled."


def round_line(metrics: dict[str, Any], of: int | None = None) -> str:
    """Return a line of progress, from a line of metrics.jsonl and the total number of rounds."""
    words = [f"Round {metrics['round']}/{of}" if of else f"Round {metrics['round']}"]
    for key in ("loss", "accuracy", "stopping_accuracy"):
        if metrics.get(key):
            words.append(f"{key} {metrics[key]:.3f}")
    if "failed" in metrics:
        words.append(f"{counted(len(metrics['failed']), 'site')} failed")
    return "  ".join(words)


def check_lines(actions: list[str], notes: list[str], noise: Noise) -> list[str]:
    """Return what ``fedsift check`` says of the rows that have these actions."""
    marked = action_words(Counter(actions)) or "none needs a look"
    figures = [": ".join(noise_words(noise)), f"Of {counted(len(actions), 'row')}, {marked}."]
    return [f"Note: {note}" for note in notes] + figures


def _privacy_words(level: str, privacy: dict[str, object] | None) -> str:
    """Sum up a run's privacy, from the ``privacy_level`` and ``privacy`` of its result.json."""
    if level == "masked":
        sums = "what sites sent for training was masked, so the server could read only its total"
    else:
        sums = "the server could read what each site sent for training"
    if not privacy:
        return sums
    unit = privacy.get("unit", "site")
    return (
        f"differential privacy for each {unit}, with ε = {privacy['epsilon']:.3g} and "
        f"δ = {privacy['delta']:g} (smaller is more private); {sums}"
    )


def _sets_words(result: dict[str, Any]) -> str:
    """Say what was assumed of the rows with several labels, and which rows the scores are of."""
    words = f"{result['label_sets']:,} rows have several; exactly one of each was taken to be true"
    if result["accuracy"] is None:
        return words
    if result["test_labels"] == "true":
        return f"{words}. Accuracy is on the {result['scored_on']} rows' true labels"
    if result["scored_on"] == "validation":
        return f"{words}. On a validation row, any of its labels counts as right"
    return f"{words}. Accuracy is only on {result['scored_on']} rows with a single label"
