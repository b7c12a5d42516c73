"""The section for a researcher: the audit and the method, each scored against the true labels."""

from collections.abc import Sequence
from typing import Any

from fedsift.reports.answers.findings import SiteFinding
from fedsift.reports.answers.model import is_before_review
from fedsift.reports.markup.html import Section, fragment
from fedsift.reports.run_page.site_table import Cell, sites_table
from fedsift.reports.wording.noise import share_words
from fedsift.reports.wording.truth import method_lines, truth_lines

_TEMPLATE = """\
<p>The true labels of this data are known, so the run itself can be checked.
{{- " These figures are from before the review." if before_review }}
AUROC scores a ranking: it is how often a wrong label is ranked as more doubtful than a right one.
1 is perfect, and 0.5 is chance.</p>
<h3>The data and the audit</h3>
{{ facts(audit) }}
{% if sites %}{{ sites }}{% endif %}
{% if method %}<h3>The method's own work</h3>
<p>What the training method, {{ strategy }}, did with the labels. It owes nothing to the final
audit.</p>
{{ facts(method) }}{% endif %}
"""

_SUSPICIONS_TEMPLATE = """\
<details><summary>The method's own suspicion of each site</summary>
<p>A higher figure is more suspect, on the method's own scale. It owes nothing to the audit.</p>
{{ sites }}</details>
"""


def truth_section(result: dict[str, Any], findings: Sequence[SiteFinding]) -> Section | None:
    """Return the figures that need the true labels, or None if those are not known."""
    audit = truth_lines(result)
    if not audit:
        return None
    rows = [_cells(each) for each in findings if each.site.get("wrong_before") is not None]
    body = fragment(
        _TEMPLATE,
        before_review=is_before_review(result),
        audit=audit,
        sites=sites_table("The truth at each site", rows) if rows else None,
        strategy=result["strategy"],
        method=method_lines(result),
    )
    return Section("truth", "Against the true labels", body)


def site_suspicions(findings: Sequence[SiteFinding]) -> str:
    """Return a folded table of the method's suspicions of the sites, or "" if it has none."""
    rows: list[dict[str, Cell]] = [
        {"Site": each.name, "Suspicion": f"{each.site['suspicion']:.3f}"}
        for each in findings
        if each.site.get("suspicion") is not None
    ]
    if not rows:
        return ""
    return fragment(_SUSPICIONS_TEMPLATE, sites=sites_table("The method's suspicions", rows))


def _cells(finding: SiteFinding) -> dict[str, Cell]:
    site = finding.site
    wrong_after = site.get("wrong_after")
    return {
        "Site": finding.name,
        "Truly wrong": f"{site['wrong_before']:.1%}",
        "The audit says": share_words(finding.noise) if finding.has_figures else None,
        "Wrong after its corrections": None if wrong_after is None else f"{wrong_after:.1%}",
    }
