"""Write a sweep's results.csv, tables, figures, report.html and TensorBoard logs."""

import shutil
import warnings
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fedsift.core.errors import InputError
from fedsift.reports.html import render
from fedsift.store.board import open_board
from fedsift.store.csv_text import to_csv
from fedsift.store.files import folder_names, write_atomically
from fedsift.store.migrations import migrate_result
from fedsift.store.result_file import read_metrics, read_result
from fedsift.sweeps.cells import Cell, SweepLayout, label
from fedsift.sweeps.folder import SweepFolder
from fedsift.sweeps.markup import as_latex, as_markdown
from fedsift.sweeps.results import Results
from fedsift.sweeps.tables import ResultTable, all_tables

_CHARTS = ("metric", "accuracy", "heat", "curves", "audit", "cost")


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


class _FigureSection(NamedTuple):
    name: str
    title: str
    caption: str
    svg: str


def rebuild(path: str, metric: str | None = None) -> Path:
    """Rebuild the outputs of a sweep, or the report of a single run. Return the report's path."""
    folder = SweepFolder(Path(path).expanduser().absolute())
    if folder.manifest.exists():
        layout = folder.layout()
        write_outputs(Results(folder, replace(layout, metric=metric or layout.metric)), redraw=True)
    elif metric:
        raise InputError("--metric is for a sweep. A run's report has all its metrics.")
    else:
        from fedsift.reports.report import render_report

        result = migrate_result(read_result(folder.path, path))
        page = render_report(result, read_metrics(folder.path))
        write_atomically(folder.report, page, shared=True)
    return folder.report


def write_outputs(results: Results, redraw: bool) -> None:
    """Write results.csv, the tables, the figures and the report.

    Figures take seconds. So without ``redraw``, they and the report stay if they are up to date.
    """
    folder = results.folder
    csv_path = folder.path / "results.csv"
    csv = to_csv(results.runs).encode()
    if not csv_path.exists() or csv_path.read_bytes() != csv:
        folder.report.unlink(missing_ok=True)
        write_atomically(csv_path, csv, shared=True)

    tables = all_tables(results)
    markdown_path = folder.path / "tables.md"
    markdown = "\n".join(map(as_markdown, tables))
    tables_changed = markdown_path.exists() and markdown_path.read_bytes() != markdown.encode()
    write_atomically(markdown_path, markdown, shared=True)
    latex = ["% Needs \\usepackage{booktabs}.\n", *map(as_latex, tables)]
    write_atomically(folder.path / "tables.tex", "\n".join(latex), shared=True)

    is_drawn = folder.report.exists() and (folder.path / "figures").exists()
    if redraw or tables_changed or not is_drawn:
        page = _render_page(results, tables, _draw(results))
        write_atomically(folder.report, page, shared=True)


def log_to_board(folder: SweepFolder, layout: SweepLayout, only: Cell | None = None) -> None:
    """Log the finished cells' curves under tensorboard/METHOD/CONDITION/.

    If ``only`` is given, just that cell is logged. Otherwise the logs of cells that have left the
    sweep are removed too.
    """
    root = folder.path / "tensorboard"
    names = {name for cell in layout.cells for name in (cell.method, _condition_slug(cell))}
    safe_names = folder_names(sorted(names))
    cells = {}
    for cell in layout.cells:
        parent = root / safe_names[cell.method] / safe_names[_condition_slug(cell)]
        cells[parent / f"seed-{cell.seed}-{cell.id}"] = cell
    if only is None:
        for stale in set(root.glob("*/*/seed-*")) - cells.keys():
            shutil.rmtree(stale)
    for path, cell in cells.items():
        if only in (None, cell) and not path.exists() and folder.result(cell):
            with open_board(path) as board:
                for line in read_metrics(folder.cell(cell)):
                    board(line)


def _condition_slug(cell: Cell) -> str:
    return label(cell.condition).replace("=", "-").replace(",", "") or "all"


def _draw(results: Results) -> list[_FigureSection]:
    """Write each figure as SVG and PDF. Return their sections of the page."""
    from matplotlib import rc_context  # slow to import

    from fedsift.sweeps.figures import MAX_METHODS, MAX_PANELS, STYLE, Charts, as_pdf, as_svg

    folder = results.folder.path / "figures"
    for name in _CHARTS:
        for suffix in ("svg", "pdf"):
            (folder / f"{name}.{suffix}").unlink(missing_ok=True)
    sections = []
    with rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts may have it
        for chart in Charts(results):
            write_atomically(folder / f"{chart.name}.pdf", as_pdf(chart.figure), shared=True)
            chart.figure.set_layout_engine("none")  # saving the PDF has laid it out
            svg = as_svg(chart.figure)
            write_atomically(folder / f"{chart.name}.svg", svg, shared=True)
            caption = chart.caption
            if len(results.methods) > MAX_METHODS or len(chart.figure.axes) == MAX_PANELS:
                caption += f" At most {MAX_METHODS} methods and {MAX_PANELS} panels are drawn."
            sections.append(_FigureSection(chart.name, chart.title, caption, svg))
    return sections


def _render_page(results: Results, tables: list[ResultTable], figures: list[_FigureSection]) -> str:
    layout = results.layout
    counts = {
        "done": len(results.runs) - len(results.failures),
        "failed": len(results.failures),
        "not run yet": len(layout.cells) - len(results.runs),
    }
    cells = ", ".join(f"{count:,} {state}" for state, count in counts.items() if count)
    settings = layout.cells[0].settings
    fixed = [f"{key}={value}" for key, value in settings.items() if key not in layout.varied]
    return render(
        _TEMPLATE,
        "fedsift sweep",
        cells=cells,
        fixed=fixed,
        results=results,
        tables=tables,
        figures=figures,
    )
