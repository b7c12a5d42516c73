"""A sweep's report.html: the main table, the figures, the other tables, and links to the cells."""

from typing import NamedTuple

from fedsift.reports.markup.html import render
from fedsift.sweeps.output.results import Results
from fedsift.sweeps.output.selection import Selection
from fedsift.sweeps.output.tables.table import ResultTable
from fedsift.sweeps.output.text import to_html
from fedsift.sweeps.output.wording import Wording

# A figure is drawn for paper, in black on white, with text of at least 8 points. That is 11 pixels
# at 100 pixels to the inch, so it is never shown smaller. On a dark page its lightness is inverted.
_TEMPLATE = """{% extends "layout" %}
{% block subtitle %}
<p class="muted">Cells: <a href="#cells">{{ counts }}</a>.
{{ results.layout.repetition|capitalize }}s: {{ results.seeds|join(", ") }}.
Files: <a href="results.csv">results.csv</a> · <a href="tables.md">tables.md</a> ·
<a href="tables.tex">tables.tex</a></p>
{% endblock %}
{% block content %}
<style>
.results th, .results td { text-align: right; white-space: nowrap }
.results .name { text-align: left; min-width: 0; font-weight: 500 }
.results .group { text-align: center; border: 0; padding: 0 .4rem }
.results .group div { border-bottom: 1px solid var(--muted); padding: .25rem .3rem }
.results .section > * { border-top: 2px solid var(--muted) }
#tables { margin-top: 1rem }
figure + figure { margin-top: 2rem }
figcaption { max-width: 48rem }
figure svg { display: block; max-width: none; background: #fff;
             width: clamp(var(--inches) * 100px, 100%, var(--inches) * 140px) }
@media screen and (prefers-color-scheme: dark) {
  figure svg { filter: invert(1) hue-rotate(180deg); mix-blend-mode: screen }
}
@media print { figure svg { max-width: 100% } }
</style>
{% macro result_table(each) %}
<div id="table-{{ each.name }}"><h3>{{ each.name }}</h3>
{% for block in each.blocks() %}{% set names = block.row_names() %}
<div class="wide"><table class="results" aria-label="{{ each.name }}"><thead>
{% for line in block.header() %}{% set is_last = loop.last %}
<tr><th class="{{ 'name' if is_last else 'group' }}" colspan="{{ names[0]|length }}">
  {{- text(block.corner) if is_last }}</th>
{% for span in line %}{% if is_last %}<th scope="col">{{ text(span.text) }}</th>{% else %}
<th class="group" colspan="{{ span.width }}">
  {%- if span.text %}<div>{{ text(span.text) }}</div>{% endif %}</th>{% endif %}{% endfor %}</tr>
{% endfor %}</thead>
{% for entries in block.entries %}
<tr{% if block.starts_section(loop.index0) %} class="section"{% endif %}>
{% for name in names[loop.index0] %}<th class="name" scope="row">{{ text(name) }}</th>{% endfor %}
{% for entry in entries %}<td>
  {%- if entry.is_best %}<strong>{{ text(entry.text) }}</strong>
  {%- elif entry.is_published %}<em>{{ text(entry.text) }}</em>
  {%- else %}{{ text(entry.text) }}{% endif %}</td>{% endfor %}</tr>
{% endfor %}</table></div>{% endfor %}
<p class="small muted">{{ text(each.caption) }} <a href="tables/{{ each.name }}.tex">LaTeX</a></p>
</div>
{% endmacro %}
<nav aria-label="Tables and figures" class="small">
{% for kind, parts in [("table", tables), ("figure", figures)] if parts %}
<div>{{ kind|capitalize }}s: {% for each in parts %}
<a href="#{{ kind }}-{{ each.name }}">{{ each.name }}</a>{{ " · " if not loop.last }}
{% endfor %}</div>{% endfor %}</nav>
{% for where, reason in results.left_out.items() %}
<p class="callout warn">{{ where }} is left out: {{ reason }}</p>
{% endfor %}
{% if results.failures %}<section id="failed"><h2>Failed cells</h2>
<details{{ " open" if results.failures|length <= 5 }}>
<summary>{{ results.failures|length }} failed. Each name leads to a traceback.</summary>
{% call table("rows", ["Cell", "Error"], "Failed cells") %}{% for cell, error in results.failures %}
<tr><td><a href="cells/{{ cell.id }}/error.txt">{{ cell.name }}</a></td>
<td><span class="wrapped">{{ error }}</span></td></tr>
{% endfor %}{% endcall %}</details></section>{% endif %}
{% if tables %}<section id="tables"><h2>Result</h2>
{{ result_table(tables[0]) }}</section>{% endif %}
{% if figures %}<section id="figures"><h2>Figures</h2>{% for each in figures %}
<figure id="figure-{{ each.name }}" style="--inches: {{ each.inches }}">
<h3 id="title-{{ each.name }}">{{ text(each.title) }}</h3>
<div role="img" aria-labelledby="title-{{ each.name }}">{{ svg(each.svg) }}</div>
<figcaption>{{ text(each.caption) }}
<a href="figures/{{ each.name }}.pdf">PDF</a> · <a href="figures/{{ each.name }}.svg">SVG</a> ·
<a href="figures/{{ each.name }}.tex">LaTeX</a></figcaption></figure>
{% endfor %}</section>{% endif %}
{% if tables[1:] %}<section id="more-tables"><h2>More tables</h2>
{% for each in tables[1:] %}{{ result_table(each) }}{% endfor %}</section>{% endif %}
<section id="cells"><h2>Cells</h2>
{% if fixed %}<p>All have these settings: <code>{{ fixed|join(" ") }}</code></p>{% endif %}
<p>Each number leads to the report of that run.</p>
{% set header = ["Method", "Condition", results.layout.repetition|capitalize ~ "s"] %}
{% call table("rows", header, "Cells") %}{% for method, condition, links in cells %}
<tr><td>{{ text(method) }}</td><td>{{ text(condition) }}</td><td>{% for name, path in links %}
{% if path %}<a href="{{ path }}">{{ name }}</a>{% else %}{{ name }}{% endif %}
{{- " · " if not loop.last }}{% endfor %}</td></tr>
{% endfor %}{% endcall %}</section>
{% endblock %}"""


class DrawnFigure(NamedTuple):
    """A figure as the page shows it. ``inches`` is its width."""

    name: str
    title: str
    caption: str
    svg: str
    inches: float


def render_page(results: Results, tables: list[ResultTable], figures: list[DrawnFigure]) -> str:
    """Return a sweep's report.html."""
    layout = results.layout
    counts = {
        "done": len(results.csv_rows) - len(results.failures),
        "failed": len(results.failures),
        "not run yet": len(layout.cells) - len(results.csv_rows),
    }
    settings = layout.cells[0].settings
    return render(
        _TEMPLATE,
        "fedsift sweep",
        counts=", ".join(f"{count:,} {state}" for state, count in counts.items() if count),
        fixed=[f"{key}={value}" for key, value in settings.items() if key not in layout.varied],
        results=results,
        tables=tables,
        figures=figures,
        cells=_cell_links(results),
        text=to_html,
    )


def _cell_links(results: Results) -> list[tuple[str, str, list[tuple[str, str | None]]]]:
    """Return each method and condition with a link for each seed: its text, and its path if any."""
    wording = Wording(results)
    rows = []
    for method in Selection(results.layout).methods:
        for condition in method.conditions:
            links: list[tuple[str, str | None]] = []
            for cell in method.cells_under(condition):
                if results.finished([cell]):
                    links.append((str(cell.seed), f"cells/{cell.id}/report.html"))
                elif results.has_failed(cell):
                    links.append((f"{cell.seed} (failed)", f"cells/{cell.id}/error.txt"))
                else:
                    links.append((f"{cell.seed} (not run)", None))
            rows.append((wording.method(method), ", ".join(wording.heading(condition)), links))
    return rows
