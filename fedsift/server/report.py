"""report.html: one self-contained page, made of totals only."""

import io
from html import escape
from typing import Any

from fedsift.store.summary import headline, noisiest_sites, site_table

MOST_SITES = 200

_CURVES = {
    "accuracy": "test accuracy",
    "stopping_accuracy": "accuracy on the stopping nodes",
    "loss": "training loss",
}

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse }
th, td { padding: .2rem .8rem; border-bottom: 1px solid #ddd; text-align: right }
th:first-child, td:first-child, .headline td { text-align: left }
svg { max-width: 100%; height: auto }
"""


def render_report(result: dict[str, Any], history: list[dict[str, Any]]) -> str:
    header, rows = site_table(noisiest_sites(result)[:MOST_SITES])
    notes = "".join(f"<li>{escape(note)}</li>" for note in result["notes"])
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>fedsift report</title>
<style>{_STYLE}</style>
<h1>fedsift report</h1>
<table class="headline">{"".join(_row(row, "td") for row in headline(result))}</table>
<ul>{notes}</ul>
<h2>Training</h2>
{_curves(history)}
<h2>Sites, noisiest first ({len(rows)} of {len(result["sites"])})</h2>
<table>{_row(header, "th")}{"".join(_row(row, "td") for row in rows)}</table>
</html>
"""


def _row(cells: list[str], tag: str) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"


def _curves(history: list[dict[str, Any]]) -> str:
    from matplotlib.figure import Figure  # slow to import, and nodes have no use for it

    curves = {
        title: points
        for key, title in _CURVES.items()
        if (points := {line["round"]: line[key] for line in history if line.get(key) is not None})
    }
    figure = Figure(figsize=(4.6 * len(curves), 3), layout="constrained")
    for place, (title, points) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(1, len(curves), place, xlabel="round", title=title)
        axes.plot(list(points), list(points.values()), marker=".")
        axes.locator_params("x", integer=True)
        axes.grid(alpha=0.3)
    svg = io.StringIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return svg.getvalue()[svg.getvalue().index("<svg") :]
