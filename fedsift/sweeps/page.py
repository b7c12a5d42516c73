"""A sweep's report.html."""

from fedsift.reports.html import render
from fedsift.sweeps.results import Results
from fedsift.sweeps.tables import ResultTable

FigureSection = tuple[str, str, str, str]
"""A figure's name, title, caption and SVG."""

_TEMPLATE = """{% extends "layout" %}{% block content %}
{% call table() %}
<tr><td>Cells</td><td>{{ cells }}</td></tr>
<tr><td>Seeds</td><td>{{ results.seeds|join(", ") }}</td></tr>
<tr><td>Settings</td><td><span class="wrapped">{{ fixed|join(" ") }}</span></td></tr>
<tr><td>Files</td><td><a href="results.csv">results.csv</a> · <a href="tables.md">tables.md</a> ·
<a href="tables.tex">tables.tex</a></td></tr>{% endcall %}
{% if results.failures %}<section id="failed"><h2>Failed cells</h2>
<p>Each has a traceback in error.txt, in its folder.</p>
{% call table("rows") %}{% for cell, error in results.failures %}
<tr><td>{{ cell.name }}</td><td><span class="wrapped">{{ error }}</span></td></tr>
{% endfor %}{% endcall %}</section>{% endif %}
{% if tables %}<section id="tables"><h2>Tables</h2>
<p>The best mean of each column is bold. Reference lines do not compete.</p>
{% for each in tables %}<div><p>{{ each.title }}</p>
{% call table("rows", each.header) %}{% for row in each.rows %}{% set down = loop.index0 %}
<tr>{% for text in row %}<td>
  {%- if (down, loop.index0) in each.best %}<strong>{{ text }}</strong>
  {%- else %}{{ text }}{% endif %}</td>{% endfor %}</tr>
{% endfor %}{% endcall %}</div>{% endfor %}</section>{% endif %}
{% for name, heading, caption, file in figures %}
<section id="{{ name }}"><h2>{{ heading }}</h2><p>{{ caption }}</p>{{ svg(file) }}
<p><a href="figures/{{ name }}.svg">SVG</a> · <a href="figures/{{ name }}.pdf">PDF</a></p></section>
{% endfor %}{% endblock %}"""


def render_page(results: Results, tables: list[ResultTable], figures: list[FigureSection]) -> str:
    layout, failed = results.layout, len(results.failures)
    counts = {"done": len(results.runs) - failed, "failed": failed}
    counts["not run yet"] = len(layout.cells) - len(results.runs)
    cells = ", ".join(f"{count:,} {state}" for state, count in counts.items() if count)
    fixed = [f"{k}={v}" for k, v in layout.cells[0].settings.items() if k not in layout.varied]
    values = {"results": results, "tables": tables, "figures": figures}
    return render(_TEMPLATE, "fedsift sweep", cells=cells, fixed=fixed, **values)
