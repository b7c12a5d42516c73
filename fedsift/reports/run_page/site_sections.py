"""The report's sections by site: its labels, and how the model does there."""

from collections.abc import Sequence
from typing import Any

from markupsafe import Markup

from fedsift.auditing.stages.sampling import NEXT_DECISIONS
from fedsift.core.errors import counted
from fedsift.evaluation.metrics.model_figures import MIN_TEST_ROWS
from fedsift.reports.answers.findings import Finding, SiteFinding, SiteResult, first_to_review
from fedsift.reports.answers.model import has_own_models, is_before_review
from fedsift.reports.answers.next_steps import does_better_alone
from fedsift.reports.markup.html import Section, fragment
from fedsift.reports.run_page.site_picture import page_link
from fedsift.reports.run_page.site_table import Cell, sites_table
from fedsift.reports.wording.noise import share_words
from fedsift.reports.wording.phrases import short_name
from fedsift.reports.wording.scored_rows import has_given_labels

_EXPECTED_FINDS = f"Expected finds in {NEXT_DECISIONS} rows"
_FINDING_MEANINGS = {
    Finding.WORSE: "It has more wrong labels than the cleaner sites.",
    Finding.WRONG: "Some are surely wrong.",
    Finding.DOUBTED: "Far more labels are in doubt than elsewhere. The cases may just be harder.",
    Finding.UNPROVEN: "There is only an estimate.",
    Finding.UNKNOWN: "That does not mean clean.",
    Finding.CLEAN: "Hardly any labels look wrong.",
}
_LABEL_COLUMNS = {
    "Wrong labels": (
        "“About” is an estimate. “At least” and “between” hold with 95% confidence. Only rows with "
        "exactly one label count."
    ),
    "Needs a look": (
        "The label is doubtful or missing, and the audit has left it to a person. The column "
        "action in audit.csv says review."
    ),
    "Corrected by the audit": (
        "The audit is sure enough of another label to suggest it without a review. Your own files "
        "are never changed. The action is relabel."
    ),
    "Filled in": (
        "The row had no label or several, and the audit has suggested one. The action is fill."
    ),
    "Decided by a person": "These rows have been reviewed, so the audit no longer marks them.",
    _EXPECTED_FINDS: (
        f"How many wrong labels a reviewer can expect among the next {NEXT_DECISIONS} rows that "
        "the review offers."
    ),
    "Commonest mistake": "The likely class of some rows, and the label they got, as an estimate.",
}

_LABELS_TEMPLATE = """\
<p>{% if has_figures and site_count > 1 %}The sites are in the order of the picture above.
{% if not has_standouts %}None is known to be worse than another, so the order may be chance.
{% endif %}{% endif %}
{% if has_pages %}A name leads to the site's page, which shows its rows.
{% else %}Each site's page and rows stay on its own machine.{% endif %}</p>
{{ sites }}
{% if columns %}<div class="small">{{ facts(columns) }}</div>{% endif %}
"""

_MODEL_TEMPLATE = """\
<p>How often {{ model }} matches the label at each site{{ before }}.
A site with at least {{ min_rows }} {{ scored_on }} rows is scored on those. For any other, the
figure is worked out from its mix of classes.
{% if against_given %}Wrong labels count too, so a low figure may be their fault.
{% endif %}
{% if has_comparison %}The site's own model is one that learned from that site's rows only.
{% endif %}
{% if by_brier %}Where a class is rare, the better model is the one whose chances lie nearer the
labels, even if it matches fewer.{% endif %}</p>
{{ sites }}
{% if probabilities %}
<details><summary>For specialists: the model's probabilities at each site</summary>
<p>The model gives each class a probability. These figures judge those on each site's own
{{ scored_on }} rows.</p>
{{ probabilities }}<div class="small">{{ facts(columns) }}</div></details>{% endif %}
"""


def labels_section(findings: Sequence[SiteFinding]) -> Section:
    """Return the table of all sites, with what the audit has found and done at each."""
    rows = [_label_cells(each) for each in findings]
    for column in ("Corrected by the audit", "Filled in"):  # left out if they have only zeros
        if not any(row[column] for row in rows):
            for row in rows:
                row[column] = None
    body = fragment(
        _LABELS_TEMPLATE,
        site_count=len(rows),
        has_figures=any(each.has_figures for each in findings),
        has_standouts=bool(first_to_review(findings)),
        has_pages=bool(page_link(findings[0])),
        sites=sites_table("The labels at each site", rows),
        columns=_explained({"Finding": _finding_words(findings)} | _LABEL_COLUMNS, rows),
    )
    return Section("sites", "Labels by site", body)


def model_section(result: dict[str, Any], findings: Sequence[SiteFinding]) -> Section | None:
    """Return the model's scores at each site, or None if it was scored at none."""
    scored = [each for each in findings if _accuracy(each.site) is not None]
    if not scored:
        return None
    with_probabilities = [each for each in findings if each.site.get("calibration")]
    probability_rows = [_probability_cells(each) for each in with_probabilities]
    probabilities = None
    columns = []
    if probability_rows:
        probabilities = sites_table("The model's probabilities at each site", probability_rows)
        rarer_class = with_probabilities[0].site["calibration"]["class"]
        columns = _explained(_probability_columns(rarer_class), probability_rows)
    body = fragment(
        _MODEL_TEMPLATE,
        model="the site's own model" if has_own_models(result) else "the model",
        before=", as scored before the review" if is_before_review(result) else "",
        min_rows=MIN_TEST_ROWS,
        scored_on=result["scored_on"],
        against_given=has_given_labels(result),
        has_comparison=any(each.site.get("gain") for each in scored),
        by_brier=any("brier_gain" in each.site for each in scored),
        sites=sites_table("The model at each site", [_model_cells(each) for each in scored]),
        probabilities=probabilities,
        columns=columns,
    )
    return Section("model-by-site", "The model by site", body)


def _finding_words(findings: Sequence[SiteFinding]) -> str:
    """Explain the findings that occur."""
    kinds = {each.finding for each in findings}
    return " ".join(
        f"“{kind.value.capitalize()}”: {meaning}"
        for kind, meaning in _FINDING_MEANINGS.items()
        if kind in kinds
    )


def _explained(meanings: dict[str, str], rows: list[dict[str, Cell]]) -> list[tuple[str, str]]:
    """Return the names and meanings of those columns that the table shows."""
    return [
        (name, meaning)
        for name, meaning in meanings.items()
        if any(row[name] is not None for row in rows)
    ]


def _label_cells(finding: SiteFinding) -> dict[str, Cell]:
    site = finding.site
    name: str = finding.name
    if page_link(finding):
        name = Markup('<a href="{}">{}</a>').format(page_link(finding), name)
    tag = Markup('<span class="tag {}">{}</span>').format(
        finding.finding.tone, finding.finding.value
    )
    has_estimate = finding.has_figures and finding.noise["estimate"] is not None
    has_finds = has_estimate and "next_finds" in site
    return {
        "Site": name,
        "Finding": tag if finding.has_figures else None,
        "Wrong labels": share_words(finding.noise) if has_estimate else None,
        "Rows": site["rows"],
        "Needs a look": site.get("review"),
        "Corrected by the audit": site.get("relabel"),
        "Filled in": site.get("fill"),
        "Decided by a person": site.get("decisions", {}).get("total"),
        _EXPECTED_FINDS: round(site["next_finds"]) if has_finds else None,
        "Commonest mistake": _commonest_mistake(site),
    }


def _commonest_mistake(site: SiteResult) -> str | None:
    if not site.get("confusions"):
        return None
    pair = site["confusions"][0]
    given = short_name(pair["given"])
    probable = short_name(pair["probably"])
    words = f"“{probable}” labelled “{given}” ({counted(pair['rows'], 'row')})"
    return Markup('<span class="wrapped">{}</span>').format(words)


def _accuracy(site: SiteResult) -> float | None:
    """Return the model's accuracy at a site. Earlier releases have only ``accuracy``."""
    accuracy: float | None = site.get("site_accuracy", site.get("accuracy"))
    return accuracy


def _model_cells(finding: SiteFinding) -> dict[str, Cell]:
    site = finding.site
    comparison = None
    if site.get("gain"):
        winners = {True: "Its own model", False: "The shared model", None: "No clear difference"}
        scores = (
            f"shared {site['accuracy']:.0%}, own {site['accuracy_alone']:.0%}, "
            f"on {counted(site['test_rows'], 'row')}"
        )
        cell = Markup('<span class="wrapped">{} <span class="muted">({})</span></span>')
        comparison = cell.format(winners[does_better_alone(site)], scores)
    return {
        "Site": finding.name,
        "Matches the label": fragment("{{ bar(share) }}", share=_accuracy(site)),
        "Which model is better": comparison,
    }


def _probability_columns(rarer_class: str | None) -> dict[str, str]:
    """Explain the columns of `_probability_cells`. Only a run of two classes has a rarer one."""
    if rarer_class is None:
        predicted = "How often the model expects to be right."
        observed = "How often it is right"
    else:
        predicted = f"The mean risk of {rarer_class}, by the model."
        observed = f"The share of rows that are labelled {rarer_class}"
    return {
        "Ranking": (
            "How often a row of a class gets a higher probability for it than a row of another "
            "class does. 1 is perfect, and 0.5 is chance. Also called ROC-AUC."
        ),
        "Error": (
            "The mean squared gap between the probabilities and the labels. 0 is perfect. Also "
            "called the Brier score."
        ),
        "Predicted": predicted,
        "Observed": f"{observed}, with a range that holds with 95% confidence.",
    }


def _probability_cells(finding: SiteFinding) -> dict[str, Cell]:
    site = finding.site
    calibration = site["calibration"]
    interval = f"{calibration['low']:.0%} to {calibration['high']:.0%}"

    def score(key: str) -> str | None:
        return None if site.get(key) is None else f"{site[key]:.3f}"

    return {
        "Site": finding.name,
        "Ranking": score("roc_auc"),
        "Ranking, own model": score("roc_auc_alone"),
        "Error": score("brier"),
        "Error, own model": score("brier_alone"),
        "Predicted": f"{calibration['predicted']:.1%}",
        "Observed": f"{calibration['observed']:.1%} ({interval})",
    }
