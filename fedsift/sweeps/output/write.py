"""Write a sweep's results.csv, tables, figures and report.html."""

import warnings
from collections.abc import Mapping
from pathlib import Path

from fedsift.core.errors import InputError
from fedsift.store.csv_text import to_csv
from fedsift.store.files import write_atomically
from fedsift.store.migrations import migrate_result
from fedsift.store.result_file import read_metrics, read_result
from fedsift.sweeps.folder import SweepFolder
from fedsift.sweeps.output.latex import LATEX_NOTE, as_latex, figure_as_latex
from fedsift.sweeps.output.markdown import as_markdown
from fedsift.sweeps.output.record import OutputRecord
from fedsift.sweeps.output.report import DrawnFigure, render_page
from fedsift.sweeps.output.results import Results
from fedsift.sweeps.output.tables.choice import all_tables


def rebuild(path: str, metric: str | None = None) -> Path:
    """Rebuild the outputs of a sweep, or the report of a single run. Return the report's path.

    Args:
        path: The folder of the sweep or the run.
        metric: A metric whose tables and figures to add to the sweep's own.
    """
    folder = SweepFolder(Path(path).expanduser().absolute())
    if folder.manifest.exists():
        with folder.writing():  # or this could overwrite the tables of a shard that ends meanwhile
            layout = folder.layout()
            folder.write_trials(layout)
            results = Results(folder, layout, [metric] if metric else [])
            write_outputs(results, redraw=True, first_metric=metric)
    elif metric:
        raise InputError("--metric is for a sweep. A run's report has all its metrics.")
    else:
        from fedsift.reports.run_page.page import render_report

        result = migrate_result(read_result(folder.path, path))
        page = render_report(result, read_metrics(folder.path), folder.path)
        write_atomically(folder.report, page, shared=True)
    return folder.report


def write_outputs(results: Results, redraw: bool, first_metric: str | None = None) -> None:
    """Write results.csv, the tables, the figures and the report.

    Args:
        results: The sweep's runs.
        redraw: Whether to draw the figures and the report even if they are up to date.
        first_metric: One of the results' extra metrics, whose tables are to come first.

    Raises:
        InputError: No run has a metric that is asked for. If the sweep file asks for it, all else
            is written first.
    """
    if first_metric:
        results.check_metric(first_metric)
    folder = results.folder
    tables = all_tables(results, first_metric)
    latex = {f"tables/{table.name}.tex": as_latex(table) for table in tables}
    _update(
        folder,
        {
            "results.csv": to_csv(results.csv_rows),
            "tables.md": "\n".join(map(as_markdown, tables)),
            "tables.tex": "\n".join([LATEX_NOTE, *latex.values()]),
            **{path: LATEX_NOTE + text for path, text in latex.items()},
        },
    )

    if redraw or not _is_drawn(results):
        figures, figure_files = _draw(results)
        _update(folder, figure_files)
        record = OutputRecord(results.extra_metrics, [*latex, *figure_files])
        record.save(folder, earlier=results.record)
        write_atomically(folder.report, render_page(results, tables, figures), shared=True)
    if not first_metric:
        results.check_named_metrics()


def _update(folder: SweepFolder, files: Mapping[str, str | bytes]) -> None:
    """Write the files that have changed. The report is then out of date, and is removed first."""
    for name, content in files.items():
        path = folder.path / name
        encoded = content.encode() if isinstance(content, str) else content
        if not path.exists() or path.read_bytes() != encoded:
            folder.report.unlink(missing_ok=True)
            write_atomically(path, encoded, shared=True)


def _is_drawn(results: Results) -> bool:
    """Say whether the report and all that it links to exist. They are then up to date."""
    folder = results.folder
    paths = [folder.report, *(folder.path / name for name in results.record.files)]
    return all(path.exists() for path in paths)


def _draw(results: Results) -> tuple[list[DrawnFigure], dict[str, str | bytes]]:
    """Draw the figures. Return them for the report, and their files by path."""
    from matplotlib import rc_context  # slow to import

    from fedsift.sweeps.output.figures.choice import all_charts
    from fedsift.sweeps.output.figures.panels import STYLE, as_pdf, as_svg

    figures = []
    files: dict[str, str | bytes] = {}
    with rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts may have it
        for chart in all_charts(results):
            svg = as_svg(chart.figure)
            inches = chart.figure.get_figwidth()
            figures.append(DrawnFigure(chart.name, chart.title, chart.caption, svg, inches))
            files[f"figures/{chart.name}.svg"] = svg
            files[f"figures/{chart.name}.pdf"] = as_pdf(chart.figure)
            files[f"figures/{chart.name}.tex"] = figure_as_latex(chart.name, chart.caption, inches)
    return figures, files
