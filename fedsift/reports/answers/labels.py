"""Answer which sites have a problem, and how sure that is."""

from collections.abc import Sequence
from typing import Any

from fedsift.core.errors import counted
from fedsift.reports.answers.answer import Answer
from fedsift.reports.answers.doubts import Doubts
from fedsift.reports.answers.findings import (
    MAX_NAMES,
    Finding,
    SiteFinding,
    first_to_review,
    site_names,
)
from fedsift.reports.wording.noise import (
    UNKNOWN_NOISE,
    certainty_headline,
    certainty_words,
    decision_words,
    lower_bound,
    unmeasured_words,
)
from fedsift.reports.wording.phrases import percentage

_PROVEN = (Finding.WORSE, Finding.WRONG)

_SENTENCES = {
    Finding.WORSE: "At {sites}, clearly more labels are wrong than at the cleaner sites.",
    Finding.WRONG: "At {sites}, some labels are surely wrong.",
    Finding.DOUBTED: (
        "At {sites}, the audit doubts far more labels than elsewhere. They may be wrong, or the "
        "cases may be harder."
    ),
    Finding.UNPROVEN: "At {sites}, no label is proven wrong.",
    Finding.UNKNOWN: "At {sites}, the audit cannot tell.",
    Finding.CLEAN: "At {sites}, the labels look clean.",
    Finding.NO_FIGURES: "The audit has no figures from {sites}.",
}
_NO_SINGLE_LABELS = "At {sites}, no row has exactly one label to check."


def problem_answer(result: dict[str, Any], findings: Sequence[SiteFinding]) -> Answer:
    """Say which sites have wrong labels. ``findings`` is from `site_findings`."""
    question = "Which sites have a problem?"
    if "privacy" in result:
        text = (
            "This run used differential privacy, which limits what anyone can learn about the "
            "sites' rows. So each site's figures stay on its own page, audit.html."
        )
        return Answer("problem", question, "Only each site can see that.", text)
    if not any(each.has_figures for each in findings):
        text = "The audit counts wrong labels only among rows that have exactly one label."
        return Answer("problem", question, "There are no labels to count.", text)
    headline, tone = _problem_headline(result, findings)
    return Answer("problem", question, headline, _problem_text(result, findings), tone)


def certainty_answer(result: dict[str, Any], findings: Sequence[SiteFinding]) -> Answer:
    """Say how much is sure of the share of wrong labels over all sites."""
    question = "How sure is that?"
    if "privacy" in result:
        return Answer("certainty", question, text="Each site's page says how sure its figure is.")
    if not any(each.has_figures for each in findings):
        return Answer("certainty", question, text="Nothing is claimed about wrong labels.")

    noise = result.get("noise", UNKNOWN_NOISE)
    headline = certainty_headline(noise)
    sentences = [certainty_words(noise)]
    has_site_estimates = any(each.noise["estimate"] is not None for each in findings)
    if noise["estimate"] is None and has_site_estimates:
        headline = "There are figures for single sites, but none for all together."
        sentences = ["An estimate can err either way, and a review can check it."]
    elif len(findings) > 1 and noise["estimate"] is not None:
        sentences.insert(0, _scope_words(findings))
    if result.get("decisions", {}).get("total"):
        sentences.append(f"A person has decided on {decision_words(result['decisions'])}.")
        sentences.append(unmeasured_words(noise))
    return Answer("certainty", question, headline, " ".join(filter(None, sentences)))


def _scope_words(findings: Sequence[SiteFinding]) -> str:
    """Say which of several sites the overall share is of."""
    included = [each for each in findings if each.has_figures]
    if len(included) == 1:
        return f"That is only for {site_names(included)}."
    sites = "all sites" if len(included) == len(findings) else f"{len(included):,} of the sites"
    if any(each.noise["estimate"] is None for each in included):
        return f"That is for {sites} together, with a rough guess where the audit cannot tell."
    return f"That is for {sites} together."


def _problem_headline(result: dict[str, Any], findings: Sequence[SiteFinding]) -> tuple[str, str]:
    """Return the answer in a sentence, and its tone."""
    total = len(findings)
    standouts = first_to_review(findings)
    proven = [each for each in findings if each.finding in _PROVEN]
    tone = "bad" if proven else "warn"
    can_name_standouts = 0 < len(standouts) <= MAX_NAMES and len(standouts) < total
    if can_name_standouts:
        names = site_names(standouts)
        is_one = len(standouts) == 1
        if list(standouts) == proven:
            return f"{names} {'has' if is_one else 'have'} a problem.", tone
        other_sites = findings[len(standouts) :]
        has_proof_elsewhere = any(each.finding in _PROVEN for each in other_sites)
        if is_one or not has_proof_elsewhere:
            return f"{names} {'stands' if is_one else 'stand'} out.", tone
    if proven:
        return f"{_proven_words(len(proven), total)}.", tone
    if standouts:
        return f"{len(standouts):,} of the {total:,} sites stand out.", tone
    if lower_bound(result.get("noise", UNKNOWN_NOISE)):
        return "Some labels are wrong, but it is not clear where.", "warn"
    if all(each.finding in (Finding.CLEAN, Finding.NO_FIGURES) for each in findings):
        return "None: the labels look clean.", "good"
    if any(each.finding is Finding.UNKNOWN for each in findings):
        return "The audit cannot tell yet.", "warn"
    highest = percentage(findings[0].noise["estimate"])
    return f"Nothing is proven. The highest estimate is {highest}.", ""


def _proven_words(proven: int, total: int) -> str:
    """Say how many of the sites surely have wrong labels."""
    if total == 1:
        return "The only site has wrong labels"
    if proven == total:
        all_sites = "Both sites" if total == 2 else f"All {total:,} sites"
        return f"{all_sites} have wrong labels"
    verb = "has" if proven == 1 else "have"
    return f"At least {proven:,} of the {total:,} sites {verb} wrong labels"


def _problem_text(result: dict[str, Any], findings: Sequence[SiteFinding]) -> str:
    """Return a sentence for each kind of finding, in the order of the sites."""
    groups: dict[Finding, list[SiteFinding]] = {}
    for each in findings:
        groups.setdefault(each.finding, []).append(each)
    has_standouts = bool(first_to_review(findings))

    sentences: list[str] = []
    if len(groups) > 1 or has_standouts:  # otherwise the headline has said it all
        for finding, group in groups.items():
            is_first_group = not sentences
            # Naming a few sites of a large group would single them out, so it is only counted,
            # unless it starts with the sites that do stand out.
            is_named = len(group) <= MAX_NAMES or (has_standouts and is_first_group)
            noun = "site" if is_first_group else "other site"
            sites = site_names(group) if is_named else counted(len(group), noun)
            sentence = _SENTENCES[finding]
            if finding is Finding.NO_FIGURES and all("counts" in each.site for each in group):
                sentence = _NO_SINGLE_LABELS
            sentences.append(sentence.format(sites=sites))
    elif Finding.UNKNOWN in groups:
        sentences.append(_doubt_words(result, findings))
    if len(findings) > 1 and not has_standouts:
        sentences.append("No site is known to be worse than another.")
    return " ".join(sentences)


def _doubt_words(result: dict[str, Any], findings: Sequence[SiteFinding]) -> str:
    """Say how many labels are in doubt, for a run in which no site has an estimate."""
    doubts = Doubts.pooled([Doubts.of(each.site) for each in findings])
    if result.get("model_learned") is False and not doubts.doubted:
        return "The model has found no pattern against which to check the labels."
    labels = counted(doubts.labelled, "label")
    return f"It doubts {doubts.doubted:,} of {labels}, but others may be wrong too."
