"""The lists of rows on a site's page: its suspect labels, and its rows without a single label.

Each row stands beside its labels. On a narrow screen, the labels share one column.
"""

import html
from collections import Counter
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from markupsafe import Markup
from numpy.typing import NDArray

from fedsift.auditing.stages.thresholds import REVIEW_ABOVE
from fedsift.auditing.stages.verdicts import Verdicts
from fedsift.core.arrays import Array, Indices, Mask
from fedsift.core.errors import counted
from fedsift.core.evidence import NO_LABEL, single_labels
from fedsift.data.cells import BAR
from fedsift.data.labels.coding import given_names
from fedsift.data.site_data import SiteData
from fedsift.reports.markup.html import Section, breakable, fragment
from fedsift.reports.site_page.row_excerpts import Excerpts
from fedsift.reports.wording.cells import cell_text
from fedsift.reports.wording.noise import ACTION_NAMES

_MAX_SUSPECTS = 50
_MAX_EXAMPLES = 10  # of rows that are not suspects
_MAX_LABEL_LENGTH = 200

_ACTION_MEANINGS = {
    "relabel": "the audit is sure enough to take the suggested label.",
    "fill": "the suggested label is likelier than all others together.",
    "review": "a person should decide.",
}

_STYLE = Markup("""\
<style>
.listed { width: 100%; table-layout: fixed; overflow-wrap: anywhere; margin: .8rem 0 }
.listed thead th + th { width: 22% }
.listed thead th:last-child { width: 15% }
.listed:has(img) { max-width: 48rem }
.listed td { vertical-align: baseline; padding-block: .6rem }
.listed td + td { font-weight: 600 }
.listed small { display: block; font-weight: 400; color: var(--muted) }
.listed p { margin: .1rem 0; white-space: pre-line }
.listed ul { display: flex; flex-wrap: wrap; gap: 0 .9rem; margin: 0; padding: 0; max-width: none;
             list-style: none }
.listed li { unicode-bidi: plaintext }
.listed i { font: 400 .8rem system-ui, sans-serif; color: var(--muted); unicode-bidi: isolate }
.listed img { margin: .2rem 0 }
@media screen and (max-width: 600px) {
  .listed thead { display: none }
  .listed tr { display: grid; grid: auto auto 1fr / minmax(0, 4fr) minmax(0, 3fr); gap: .3rem .9rem;
               padding: .7rem 0; border-top: 1px solid var(--line) }
  .listed td { padding: 0; border: 0 }
  .listed td:first-child { grid-row: span 3 }
  .listed td::before { display: block; font-size: .8rem; font-weight: 400; color: var(--muted) }
  .listed td:nth-child(2)::before { content: "Given label" }
  .listed td:nth-child(3)::before { content: "Suggested label" }
  .listed td:nth-child(4)::before { content: var(--chance) }
}
</style>
""")

_LIST = """\
<p>{{ introduction }}</p>
{% for name, count, meaning, action in actions %}
<p class="small"><b>{{ name|capitalize }} ({{ count|grouped }}):</b> {{ meaning }}
In audit.csv, the action is <code>{{ action }}</code>.</p>
{% endfor %}
<table class="listed" style='--chance: "{{ last_heading }}"'>
<thead><tr>{% for name in ["Row", "Given label", "Suggested label", last_heading] %}
<th scope="col">{{ name }}</th>{% endfor %}</tr></thead>
{% for row, verdict in lines %}
<tr><td><small><b><bdi>{{ row.name }}</bdi></b>{% if row.source %} · {{ row.source }}{% endif -%}
</small>
{%- if row.image %}<img src="{{ row.image }}" alt="The image of {{ row.name }}">
{%- elif row.image is not none %}<small>The image can no longer be read.</small>{% endif %}
{% for name, text in row.texts %}<p dir="auto">
{%- if row.cells or row.texts[1:] %}<i dir="auto">{{ name }}</i> {% endif %}{{ text }}</p>
{%- endfor %}
{{ cell_list(row.cells) }}
<td>{% if verdict.given %}<bdi>{{ verdict.given }}</bdi>{% else %}<small>none</small>{% endif %}
<td>{% if verdict.suggested %}<bdi>{{ verdict.suggested }}</bdi>
{%- else %}<small>{{ verdict.remark }}</small>{% endif %}
<td>{{ verdict.chance }}<small>{{ verdict.action }}</small>
{% endfor %}</table>
{% if notes %}<p class="small muted">{{ notes|join(" ") }}</p>{% endif %}
"""


@dataclass(frozen=True)
class _RowVerdict:
    """What the audit says of a listed row, in words.

    Attributes:
        given: Its label, its candidates, or nothing.
        suggested: The likeliest class. It is empty if that is the given label.
        remark: Why the row is listed even so.
        chance: That a single label is wrong, or else that the suggestion is right. It is empty
            where the audit's probabilities only rank the rows.
        action: What the audit does with the row.
    """

    given: str
    suggested: str
    remark: str
    chance: str
    action: str


def row_sections(
    site: SiteData, classes: list[str], verdicts: Verdicts, is_clean: bool
) -> list[Section]:
    """Return those of the two lists that have rows. A clean site's suspects get a milder title."""
    is_undecided = _is_undecided(site)
    has_label = single_labels(site.evidence) != NO_LABEL
    suspects = _suspects_section(site, classes, verdicts, is_undecided & has_label, is_clean)
    unlabelled = _unlabelled_section(site, classes, verdicts, is_undecided & ~has_label)
    sections = [section for section in (suspects, unlabelled) if section]
    if sections:
        sections[0] = replace(sections[0], body=_STYLE + sections[0].body)
    return sections


def is_suspect(site: SiteData, verdicts: Verdicts) -> Mask:
    """Mark the undecided rows whose single label is corrected by the audit, or needs a look."""
    has_label = single_labels(site.evidence) != NO_LABEL
    return np.asarray(_is_undecided(site) & has_label & (verdicts.action != "keep"))


def _suspects_section(
    site: SiteData, classes: list[str], verdicts: Verdicts, is_open: Mask, is_clean: bool
) -> Section | None:
    """List the likeliest suspects among the ``is_open`` rows: undecided, with a single label.

    If there are none only because the audit can do no more than rank the labels, the top of that
    ranking is listed.
    """
    suspects = is_open & (verdicts.action != "keep")
    if suspects.any():
        title = "Worth a second look" if is_clean else "Suspect labels"
        places = _highest(verdicts.suspicion, suspects, _MAX_SUSPECTS)
        introduction = _introduce_suspects(verdicts, suspects, len(places))
    elif is_open.any() and not verdicts.measures:
        title = "The most doubtful labels"
        places = _highest(verdicts.suspicion, is_open, _MAX_EXAMPLES)
        introduction = (
            "No label stands out enough to be a suspect, though some may be wrong. "
            "These are the ones that the audit doubts most."
        )
    else:
        return None
    heading = "Chance that the label is wrong" if verdicts.measures else "Verdict"
    body = _row_list(site, classes, verdicts, places, suspects, introduction, heading)
    return Section("suspects", title, body)


def _unlabelled_section(
    site: SiteData, classes: list[str], verdicts: Verdicts, is_open: Mask
) -> Section | None:
    """List the surest suggestions for the ``is_open`` rows: undecided, without a single label."""
    if not is_open.any():
        return None
    places = _highest(verdicts.confidence, is_open, _MAX_EXAMPLES)
    sentences = [
        "These rows have no label, or several to choose from.",
        _extent(len(places), int(is_open.sum()), "such row", "with the surest suggestion"),
    ]
    heading = "Chance that the suggestion is right" if verdicts.measures else "Verdict"
    body = _row_list(site, classes, verdicts, places, is_open, " ".join(sentences), heading)
    return Section("unlabelled", "Rows without a single label", body)


def _is_undecided(site: SiteData) -> Mask:
    if site.decisions is None:
        return np.ones(len(site.evidence), bool)
    return np.asarray(site.decisions.answers == NO_LABEL)


def _highest(scores: Array, is_eligible: Mask, count: int) -> Indices:
    """Return the places of the eligible rows with the highest scores, the highest first."""
    places = np.flatnonzero(is_eligible)
    return places[np.argsort(-scores[places], kind="stable")[:count]]


def _introduce_suspects(verdicts: Verdicts, suspects: Mask, listed_count: int) -> str:
    suspect_count = int(suspects.sum())
    sentences = [
        _extent(listed_count, suspect_count, "suspect", "most likely to be wrong"),
        "A given label may still be right: an unusual row looks just like a wrong label.",
    ]
    if not verdicts.measures:
        sentences.append("The audit can rank these labels, but cannot give their chances.")
    return " ".join(sentences)


def _count_actions(actions: NDArray[np.str_]) -> list[tuple[str, int, str, str]]:
    """Return the name, count, meaning and word in audit.csv of each action that occurs."""
    counts = Counter(actions.tolist())
    return [
        (ACTION_NAMES[action], counts[action], meaning, action)
        for action, meaning in _ACTION_MEANINGS.items()
        if counts[action]
    ]


def _extent(listed_count: int, total: int, noun: str, order: str) -> str:
    """Say how many of the rows are listed, and where the others are."""
    if listed_count == total:
        return f"This site has {counted(total, noun)}, listed here."
    return (
        f"Of this site's {counted(total, noun)}, the {listed_count} {order} are listed here. "
        f"The other {counted(total - listed_count, 'is', 'are')} in audit.csv."
    )


def _row_list(
    site: SiteData,
    classes: list[str],
    verdicts: Verdicts,
    places: Indices,
    is_counted: Mask,
    introduction: str,
    last_heading: str,
) -> Markup:
    """List the rows at ``places``, after counting the actions on all that ``is_counted`` marks."""
    excerpts = Excerpts.of(site, places)
    row_verdicts = _row_verdicts(site, classes, verdicts, places)
    notes = ["Each row has its id from audit.csv."]
    if site.sheet:
        notes.append("Search for that id on the review page to decide the row.")
    if excerpts.has_row_numbers:
        notes.append("Rows are numbered from 0, without the header.")
    if excerpts.hidden_columns:
        hidden = counted(excerpts.hidden_columns, "more column")
        notes.append(f"The review page shows {hidden}.")
    return fragment(
        _LIST,
        introduction=introduction,
        actions=_count_actions(verdicts.action[is_counted]),
        last_heading=last_heading,
        lines=zip(excerpts.rows, row_verdicts, strict=True),
        cell_list=_cell_list,
        notes=notes,
    )


def _cell_list(cells: list[tuple[str, str]]) -> Markup:
    """List a row's cells with their columns' names. A template would be slower at this."""
    if not cells:
        return Markup()
    items = [f"<li><i>{html.escape(name)}</i> {html.escape(cell)}" for name, cell in cells]
    return Markup(f"<ul>{''.join(items)}</ul>")


def _row_verdicts(
    site: SiteData, classes: list[str], verdicts: Verdicts, places: Indices
) -> list[_RowVerdict]:
    evidence = site.evidence[places]
    labels = zip(single_labels(evidence).tolist(), given_names(evidence, classes), strict=True)
    row_verdicts = []
    for place, (label, given) in zip(places.tolist(), labels, strict=True):
        suggested = verdicts.suggested[place]
        suspicion = verdicts.suspicion[place]
        action = str(verdicts.action[place])
        chance = verdicts.confidence[place] if label == NO_LABEL else suspicion
        # A label that is hardly doubted needs a look only if a copy of its row has another.
        is_conflict = action == "review" and suspicion <= REVIEW_ABOVE
        verdict = _RowVerdict(
            given=_label_markup(given),
            suggested="" if suggested == label else _label_markup(classes[suggested]),
            remark="none, but a copy has another label" if is_conflict else "no better one found",
            chance=_chance_text(chance) if verdicts.measures else "",
            action="not a suspect" if action == "keep" else ACTION_NAMES[action],
        )
        row_verdicts.append(verdict)
    return row_verdicts


@lru_cache(maxsize=1024)  # rows and sites share their classes
def _label_markup(label: str) -> Markup:
    """Escape a label, and let lines break between its words as well as between its candidates."""
    return breakable(cell_text(label, _MAX_LABEL_LENGTH)).replace(BAR, Markup(f"{BAR}<wbr>"))


def _chance_text(probability: float) -> str:
    """Round a probability, but never to a certainty."""
    if probability > 0.99:
        return "over 99%"
    return "under 1%" if probability < 0.01 else f"{probability:.0%}"
