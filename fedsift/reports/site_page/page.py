"""Render a site's audit.html. The page shows rows, so it stays at the site.

It is written for the site's data manager, who at a deployed site sees no other page. It begins with
`answers`, and each later section has a module of its own.
"""

from pathlib import Path

from markupsafe import Markup

from fedsift.auditing.stages.verdicts import Verdicts
from fedsift.core.errors import counted
from fedsift.data.site_data import SiteData
from fedsift.evaluation.metrics.paired import Alone
from fedsift.reports.markup.html import render
from fedsift.reports.markup.lead import lead
from fedsift.reports.markup.stylesheet import SITE_STYLESHEET
from fedsift.reports.site_page.answers import SiteCommands, SiteFigures, site_answers
from fedsift.reports.site_page.comparison import comparison_section
from fedsift.reports.site_page.confusions import confusions_section
from fedsift.reports.site_page.disclosure import disclosure_section
from fedsift.reports.site_page.label_dots import label_dots
from fedsift.reports.site_page.suspects import is_suspect, row_sections

_TEMPLATE = """\
{% extends "layout" %}{% block subtitle %}
<p class="muted">A check of the labels in this site's {{ rows }}.
This page holds rows of your data, so keep it at the site.</p>
{% endblock %}{% block content %}{{ lead }}{{ contents(sections) }}
{% for section in sections %}{{ section }}{% endfor %}{% endblock %}"""


def render_site_page(
    site: SiteData,
    classes: list[str],
    verdicts: Verdicts,
    left: list[str],
    alone: Alone | None,
    folder: Path,
) -> str:
    """Return a site's page.

    Args:
        site: The site's rows, with any decisions on them.
        classes: The names of the classes.
        verdicts: The audit of those rows.
        left: The paragraphs that say what left the site.
        alone: The comparison of the shared model with the site's own, if the site has made it.
        folder: The site's folder, which the page's commands name.
    """
    decisions = site.decisions.counts() if site.decisions else None
    figures = SiteFigures(
        totals=verdicts.totals(),
        noise=verdicts.noise_figures(),
        decisions=decisions if decisions and decisions["total"] else None,
        suspects=int(is_suspect(site, verdicts).sum()),
        alone=alone,
        is_reviewable=bool(site.sheet),
    )
    commands = SiteCommands.for_folder(folder)
    picture = label_dots(figures.noise, figures.doubted_share) if figures.labels else Markup()
    sections = [
        *row_sections(site, classes, verdicts, figures.is_clean),
        confusions_section(figures.totals["confusions"], verdicts.joint, classes),
        comparison_section(alone),
        disclosure_section(tuple(left)),
    ]
    return render(
        _TEMPLATE,
        f"Label audit: {site.name}",
        stylesheet=Markup(SITE_STYLESHEET),
        rows=counted(figures.totals["rows"], "row"),
        lead=lead(site_answers(figures, commands), picture, commands.site.where),
        sections=[section for section in sections if section],
    )
