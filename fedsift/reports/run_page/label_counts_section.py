"""The report's section on how many labels of each class each site has.

With few classes or few sites, it is one grid. With many of both, a grid would have up to a million
cells, so there is a row for each class and a row for each site instead.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from markupsafe import Markup
from numpy.typing import NDArray

from fedsift.core.errors import counted
from fedsift.reports.markup.count_grid import MAX_COLUMNS, count_grid
from fedsift.reports.markup.html import Section, fragment

_OPEN_ROWS = 10  # the others are one click away

_TEMPLATE = """<p>How many rows have each label, as it was given. {{ extremes }}
{% if grid %}A stronger shade is a larger share of that site's labels.</p>{{ grid }}
{% else %}The count for every site and class is under <code>counts</code> in result.json.</p>
<style>#classes td:last-child { overflow-wrap: anywhere }</style>
<div class="panels">{% for summary in summaries %}<div>{{ summary }}</div>{% endfor %}</div>
{% endif %}"""

_SUMMARY = """<h3>{{ title }}</h3>
{% macro part(rows, label) %}{% call table("", header, label) %}
{% for name, total, cell_count, largest in rows %}
<tr><th scope="row">{{ name }}</th><td class="number">{{ total|grouped }}</td>
{{- "" }}<td class="number">{{ cell_count|grouped }}</td><td>{{ largest }}</td></tr>
{% endfor %}{% endcall %}{% endmacro %}
{{ part(rows[:open_rows], title) }}
<details><summary>Show the remaining {{ (rows|length - open_rows)|grouped }}</summary>
{{ part(rows[open_rows:], title ~ ", continued") }}</details>"""


def label_counts_section(result: dict[str, Any]) -> Section | None:
    """Return the section, from result.json. There is none if the counts stayed at the sites."""
    counts_by_site = {site["name"]: site["counts"] for site in result["sites"] if "counts" in site}
    counts = np.array(list(counts_by_site.values()), np.int64)
    if not counts.any():
        return None
    sites = list(counts_by_site)
    classes = result["classes"]
    label = "Labels by site and class"
    grid = None
    summaries = []
    if len(classes) <= MAX_COLUMNS:
        grid = count_grid("Site", sites, classes, counts, label=label)
    elif len(sites) <= MAX_COLUMNS:
        order = _largest_first(counts.sum(0))
        names = [classes[number] for number in order]
        grid = count_grid("Class", names, sites, counts.T[order], label=label, total_axis=0)
    else:
        by_class = ["Class", "Rows", "Sites", "Site with the most"]
        by_site = ["Site", "Rows", "Classes", "Commonest class"]
        summaries = [
            _summary("Classes, the largest first", by_class, classes, sites, counts.T),
            _summary("Sites, the largest first", by_site, sites, classes, counts),
        ]
    extremes = _extremes_words(classes, counts.sum(0))
    body = fragment(_TEMPLATE, extremes=extremes, grid=grid, summaries=summaries)
    return Section("classes", "Labels by site and class", body)


def _summary(
    title: str,
    header: list[str],
    row_names: Sequence[str],
    column_names: Sequence[str],
    counts: NDArray[np.int64],
) -> Markup:
    """Sum up each row of a grid that is too large to show.

    Args:
        title: The table's heading.
        header: Four headings: for a row's name, its total, its number of cells that are not 0, and
            its largest cell.
        row_names: m names.
        column_names: n names.
        counts: m × n.
    """
    rows = []
    for number in _largest_first(counts.sum(1)):
        row = counts[number]
        largest = f"{column_names[row.argmax()]} ({row.max():,})" if row.any() else "–"
        rows.append((row_names[number], int(row.sum()), np.count_nonzero(row), largest))
    return fragment(_SUMMARY, title=title, header=header, rows=rows, open_rows=_OPEN_ROWS)


def _extremes_words(classes: list[str], totals: NDArray[np.int64]) -> str:
    largest = counted(int(totals.max()), "row")
    if totals.min() == totals.max():
        return f"Over all sites, each class has {largest}."
    return (
        f"Over all sites, the commonest is “{classes[totals.argmax()]}”, with {largest}, and the "
        f"rarest is “{classes[totals.argmin()]}”, with {totals.min():,}."
    )


def _largest_first(totals: NDArray[np.int64]) -> list[int]:
    return list(np.argsort(-totals, kind="stable").tolist())
