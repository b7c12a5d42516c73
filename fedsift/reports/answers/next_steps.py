"""Answer what to do after a run. A site's page shares some of the steps."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fedsift.core.notes import is_fault
from fedsift.reports.answers.answer import Answer, Step
from fedsift.reports.answers.findings import (
    MAX_NAMES,
    Finding,
    SiteFinding,
    SiteResult,
    first_to_review,
    site_names,
)
from fedsift.reports.answers.model import Quality, is_before_review
from fedsift.reports.commands import NEW_ROWS, Commands
from fedsift.reports.wording.noise import (
    SAMPLE_ROWS,
    UNKNOWN_NOISE,
    Noise,
    action_words,
    lower_bound,
)
from fedsift.reports.wording.phrases import short_name

SAMPLE_ADVICE = (
    f"The first {SAMPLE_ROWS} rows that the review offers at a site give a rough measure of its "
    "wrong labels."
)

_ACTIONS = "review", "relabel", "fill"
_OWN_FILE = f"Put your file in place of {NEW_ROWS}."


def next_answer(
    result: dict[str, Any], findings: Sequence[SiteFinding], quality: Quality, commands: Commands
) -> Answer:
    """Return the steps to take, with the most urgent first.

    Args:
        result: The content of result.json.
        findings: From `site_findings`.
        quality: The verdict on the model, from `model_answer`.
        commands: Those of the run's folder.
    """
    faults = [note for note in result["notes"] if is_fault(note)]
    oddities = [
        note for note in result["notes"] if note.startswith("Check ") and not is_fault(note)
    ]
    steps = [
        *_note_steps("Mend the files first, and run again.", faults),
        _label_step(result, findings, commands),
        *_note_steps("Worth a look, though the files may be right.", oddities),
    ]
    if is_before_review(result) and result["decisions"]["total"]:
        steps.append(train_again_step(commands))
    steps += _model_steps(result, quality, commands)
    steps += _own_model_steps(findings)
    return Answer("next", "What to do next", steps=steps)


def action_totals(sites: Sequence[Mapping[str, Any]]) -> dict[str, int]:
    """Return the numbers of rows with each action, over some of result.json's sites."""
    return {action: sum(site.get(action, 0) for site in sites) for action in _ACTIONS}


def review_words(is_clean: bool, has_decisions: bool) -> str:
    """Return the first sentence of the step on labels."""
    if is_clean:
        return "The labels look clean, so a review is optional."
    return "Go on reviewing the labels." if has_decisions else "Review the labels."


def unmarked_words(noise: Noise, sites: Sequence[Mapping[str, Any]]) -> str:
    """Say so if a review shows that under half of these sites' wrong labels are marked."""
    if noise["basis"] != "reviewed":
        return ""
    fewest_wrong = noise["low"] * sum(sum(site.get("counts", ())) for site in sites)
    totals = action_totals(sites)
    if totals["review"] + totals["relabel"] >= fewest_wrong / 2:
        return ""
    return "Most wrong labels are not marked yet. Press Learn on the review page to find more."


def train_again_step(commands: Commands) -> Step:
    """Return the step that starts a run with the decisions in a run's folder."""
    return Step("Train again, so that the model learns from new decisions.", commands.train_again())


def model_step(quality: Quality, commands: Commands | None, precaution: str = "") -> Step | None:
    """Advise for or against using the model.

    Args:
        quality: The verdict on it.
        commands: Those of the folder that has the model, if ``fedsift predict`` can use it.
        precaution: What to do before relying on a model with weaknesses.
    """
    warnings = {
        Quality.NOT_LEARNED: (
            "Do not rely on the model. Other columns, more rows or better labels may help."
        ),
        Quality.REPEATS_MISTAKES: "Do not rely on this model. It needs better labels first.",
    }
    if quality in warnings:
        return Step(warnings[quality])
    caution = f"Before you rely on the model, {precaution}." if precaution else ""
    if quality is Quality.BEATS_GUESSING and commands:
        return Step(f"Use the model on new rows. {_OWN_FILE}", commands.predict())
    if quality is Quality.MISSES_A_CLASS and commands:
        return Step(f"{caution} Then use it on new rows. {_OWN_FILE}", commands.predict())
    return Step(caution) if caution else None


def may_have_own_rule(noise: Noise) -> bool:
    """Say whether a site's labels may be right by a rule of its own, as no review refutes them.

    Only then is a model that was adapted to those labels worth having.
    """
    return not (noise["basis"] == "reviewed" and lower_bound(noise))


def does_better_alone(site: SiteResult) -> bool | None:
    """Say whether a site's own model beats the shared one, or None if neither clearly wins.

    Where a class is rare, the site has compared Brier scores, and those decide.
    """
    gain = site.get("brier_gain") or site.get("gain")
    if gain is None or gain["low"] <= 0 <= gain["high"]:
        return None
    return bool(gain["high"] < 0)


def _note_steps(advice: str, notes: list[str]) -> Iterator[Step]:
    """Yield one step with the advice and the first of some notes, if there are any."""
    if notes:
        more = f" The notes have {len(notes) - 1:,} more like this." if len(notes) > 1 else ""
        yield Step(f"{advice} {notes[0]}{more}")


def _label_step(
    result: dict[str, Any], findings: Sequence[SiteFinding], commands: Commands
) -> Step:
    sentences = [_label_advice(result, findings)]
    marked = action_words(action_totals(result["sites"]))
    if marked:
        in_all = "In all, " if len(findings) > 1 else ""
        sentences.append(f"{in_all}{marked}.")
    if not result.get("reviewable"):
        sentences.append("Each site's page, audit.html, lists its most doubtful rows.")
        return Step(" ".join(sentences))

    sentences.append(_sample_advice(result, findings))
    sentences.append(unmarked_words(result.get("noise", UNKNOWN_NOISE), result["sites"]))
    is_deployed = "folder" not in result["sites"][0]
    if is_deployed:
        sentences.append("The rows stay at the sites, so each runs this in its own folder:")
        command = commands.at_site().review()
    else:
        command = commands.review()
    return Step(" ".join(filter(None, sentences)), command)


def _label_advice(result: dict[str, Any], findings: Sequence[SiteFinding]) -> str:
    """Say whether to review, and where to start."""
    if "privacy" in result:
        return "Have each site review its labels."
    kinds = {each.finding for each in findings} - {Finding.NO_FIGURES}
    has_proven_errors = lower_bound(result.get("noise", UNKNOWN_NOISE))
    is_clean = kinds == {Finding.CLEAN} and not has_proven_errors
    advice = review_words(is_clean, bool(result.get("decisions", {}).get("total")))
    first = first_to_review(findings)[:MAX_NAMES]
    if not first:
        return advice
    order = ", then ".join(short_name(each.name) for each in first)
    return f"{advice} Start at {order}."


def _sample_advice(result: dict[str, Any], findings: Sequence[SiteFinding]) -> str:
    """Say that a few decisions measure a site's share, unless all have been measured."""
    unmeasured = [each for each in findings if each.noise["basis"] == "visible"]
    has_labels = any(each.finding is not Finding.NO_FIGURES for each in unmeasured)
    return SAMPLE_ADVICE if has_labels or "privacy" in result else ""


def _model_steps(result: dict[str, Any], quality: Quality, commands: Commands) -> Iterator[Step]:
    precaution = ""
    if quality in (Quality.NO_BETTER, Quality.MISSES_A_CLASS):
        threshold = ", and choose a threshold" if result.get("thresholds") else ""
        precaution = f"see its errors in the report{threshold}"
    elif quality in (Quality.UNCLEAR, Quality.NOT_SCORED):
        precaution = "test it on more rows with known classes"
    step = model_step(quality, commands if result.get("reviewable") else None, precaution)
    if step:
        yield step


def _own_model_steps(findings: Sequence[SiteFinding]) -> Iterator[Step]:
    """Point to the pages of the sites that another model than the shared one suits better."""
    better_alone = [each for each in findings if does_better_alone(each.site)]
    if better_alone:
        yield Step(
            f"At {site_names(better_alone)}, a model trained on that site's rows only fits its "
            "labels better than the shared one. See the site's page."
        )
    adapted = [
        each for each in findings if each.site.get("adapted") and may_have_own_rule(each.noise)
    ]
    if adapted:
        yield Step(
            f"If a review shows that the labels at {site_names(adapted)} are right, use the model "
            "that was adapted to them. See the site's page."
        )
