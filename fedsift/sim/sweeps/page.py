"""A sweep's report.html."""

from fedsift.sim.sweeps.markup import as_html
from fedsift.sim.sweeps.results import Results
from fedsift.sim.sweeps.tables import ResultTable
from fedsift.store import html
from fedsift.store.html import Markup, tag


def render_page(results: Results, tables: list[ResultTable], figures: list[Markup]) -> str:
    content = [_summary(results)]
    if results.failures:
        rows = [[cell.name, _wrapped(error)] for cell, error in results.failures]
        caption = "Each has a traceback in error.txt, in its folder."
        content += [html.section("failed", "Failed cells", caption, html.table([], rows, "rows"))]
    if tables:
        caption = "The best mean of each column is bold. Reference lines do not compete."
        content += [html.section("tables", "Tables", caption, *map(as_html, tables))]
    return html.page("fedsift sweep", *content, *figures)


def figure_section(name: str, title: str, caption: str, svg: str) -> Markup:
    links = [tag("a", kind.upper(), href=f"figures/{name}.{kind}") for kind in ("svg", "pdf")]
    return html.section(name, title, caption, html.inline_svg(svg), tag("p", _joined(links)))


def _summary(results: Results) -> Markup:
    layout, failed = results.layout, len(results.failures)
    counts = {"done": len(results.runs) - failed, "failed": failed}
    counts["not run yet"] = len(layout.cells) - len(results.runs)
    files = [tag("a", name, href=name) for name in ("results.csv", "tables.md", "tables.tex")]
    fixed = [f"{k}={v}" for k, v in layout.cells[0].settings.items() if k not in layout.varied]
    lines = [
        ["Cells", ", ".join(f"{count:,} {state}" for state, count in counts.items() if count)],
        ["Seeds", ", ".join(map(str, results.seeds))],
        ["Settings", _wrapped(" ".join(fixed))],
        ["Files", _joined(files)],
    ]
    return html.table([], lines)


def _joined(links: list[Markup]) -> Markup:
    return Markup(" · ".join(links))


def _wrapped(text: str) -> Markup:
    return tag("span", text, class_="wrapped")
