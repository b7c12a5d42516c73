"""Write what follows from a sweep's runs: results.csv, the tables, the figures and the report."""

import warnings
from dataclasses import replace
from pathlib import Path

from fedsift.core.errors import InputError
from fedsift.store.csv_text import to_csv
from fedsift.store.files import write_atomically
from fedsift.store.result_file import read_metrics, read_result
from fedsift.sweeps.folder import SweepFolder
from fedsift.sweeps.markup import as_latex, as_markdown
from fedsift.sweeps.page import FigureSection, render_page
from fedsift.sweeps.results import Results
from fedsift.sweeps.tables import all_tables

_CHARTS = ("metric", "accuracy", "heat", "curves", "audit", "cost")


def rebuild(named: str, metric: str | None = None) -> Path:
    """Rebuild the outputs of a sweep, or the report of a single run. Return the report's path."""
    folder = SweepFolder(Path(named).expanduser().absolute())
    if folder.manifest.exists():
        layout = folder.layout()
        write_outputs(Results(folder, replace(layout, metric=metric or layout.metric)), redraw=True)
    elif metric:
        raise InputError("--metric is for a sweep. A run's report has all its metrics.")
    else:
        from fedsift.reports.report import render_report

        result = read_result(folder.path, named)
        write_atomically(
            folder.report, render_report(result, read_metrics(folder.path)), shared=True
        )
    return folder.report


def write_outputs(results: Results, redraw: bool) -> None:
    """Figures take seconds, so without ``redraw`` those that are up to date are left."""
    folder = results.folder
    path, runs = folder.path / "results.csv", to_csv(results.runs).encode()
    if not path.exists() or path.read_bytes() != runs:
        folder.report.unlink(missing_ok=True)
        write_atomically(path, runs, shared=True)
    tables = all_tables(results)
    text = "\n".join(map(as_markdown, tables))
    if (path := folder.path / "tables.md").exists() and path.read_bytes() != text.encode():
        redraw = True
    write_atomically(path, text, shared=True)
    latex = ["% Needs \\usepackage{booktabs}.\n", *map(as_latex, tables)]
    write_atomically(folder.path / "tables.tex", "\n".join(latex), shared=True)
    if redraw or not (folder.report.exists() and (folder.path / "figures").exists()):
        write_atomically(folder.report, render_page(results, tables, _draw(results)), shared=True)


def _draw(results: Results) -> list[FigureSection]:
    """Write each figure as SVG and PDF. Return their sections of the page."""
    from matplotlib import rc_context  # slow to import

    from fedsift.sweeps.figure_files import as_pdf, as_svg
    from fedsift.sweeps.figures import MOST_METHODS, MOST_PANELS, STYLE, Charts

    sections, figures = [], results.folder.path / "figures"
    for name in _CHARTS:
        for suffix in ("svg", "pdf"):
            (figures / f"{name}.{suffix}").unlink(missing_ok=True)
    with rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts may have it
        for chart in Charts(results):
            write_atomically(figures / f"{chart.name}.pdf", as_pdf(chart.figure), shared=True)
            chart.figure.set_layout_engine("none")  # it is laid out now
            write_atomically(
                figures / f"{chart.name}.svg", svg := as_svg(chart.figure), shared=True
            )
            caption = chart.caption
            if len(results.methods) > MOST_METHODS or len(chart.figure.axes) == MOST_PANELS:
                caption += f" At most {MOST_METHODS} methods and {MOST_PANELS} panels are drawn."
            sections.append((chart.name, chart.title, caption, svg))
    return sections
