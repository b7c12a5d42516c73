"""report.html: one self-contained page, made of totals only."""

from typing import Any
from urllib.parse import quote

import numpy as np

from fedsift.store import html
from fedsift.store.charts import as_svg
from fedsift.store.html import Markup, tag
from fedsift.store.summary import confused, headline, noisiest_sites, site_table

MOST_SITES = 200
MOST_CLASSES = 40


def render_report(result: dict[str, Any], history: list[dict[str, Any]]) -> str:
    sites, classes = noisiest_sites(result)[:MOST_SITES], result["classes"]
    shown = f" The first {MOST_SITES} are shown." if len(result["sites"]) > MOST_SITES else ""
    pages = "Names link to their pages" if "folder" in sites[0] else "Their pages stay with them"
    caption = f"Noisiest first, with their commonest mistakes. {pages}.{shown}"
    content = [
        html.table([], headline(result)),
        html.section("noise", "Estimated noise by site", caption, _sites(sites)),
    ]
    counted = {site["name"]: site["counts"] for site in sites if "counts" in site}
    totals = np.sum([[0] * len(classes), *counted.values()], 0)
    common = np.sort(np.argsort(-totals, kind="stable")[:MOST_CLASSES])
    names = [classes[number] for number in common]
    shown = f" The {MOST_CLASSES} largest classes are shown." if len(classes) > MOST_CLASSES else ""
    if counted:
        counts = _heat("site", list(counted), names, np.array(list(counted.values()))[:, common])
        caption = f"Labels as given.{shown}"
        content.append(html.section("classes", "Sites and classes", caption, counts))
    if result["confusion"]:
        matrix = _heat("label", names, names, np.array(result["confusion"])[np.ix_(common, common)])
        rows = f"{result['scored_on'].capitalize()} rows"
        caption = f"{rows} by their label, down, and the model's prediction, across.{shown}"
        content.append(html.section("confusion", "Confusion matrix", caption, matrix))
    curves = _curves(history, result["scored_on"])
    content.append(html.section("curves", "Training", "After each round.", curves))
    if notes := [tag("li", note) for note in result["notes"]]:
        caption = "What was inferred, skipped or left out."
        content.append(html.section("notes", "Notes", caption, tag("ul", *notes)))
    return html.page("fedsift report", *content)


def _sites(sites: list[dict[str, Any]]) -> Markup:
    header, rows = site_table(sites)
    for site, row in zip(sites, rows, strict=True):
        if "folder" in site:
            row[0] = tag("a", row[0], href=quote(f"{site['folder']}/audit.html"))
        if "estimated_noise" in site:
            row[header.index("estimated noise")] = html.bar(site["estimated_noise"])
        row.append(tag("span", confused(site, 2), class_="wrapped"))
    return html.table([*header, "probably → labelled"], rows, "rows")


def _heat(corner: str, rows: list[str], columns: list[str], counts: np.ndarray) -> Markup:
    """Shade each count by its share of its row."""

    def cell(count: int, share: float) -> Markup:
        ink = "#fff" if share > 0.7 else "inherit" if count else "#99a"
        return tag(
            "span", f"{count:,}", style=f"background: rgb(30 90 170 / {share:.2f}); color: {ink}"
        )

    shares = np.sqrt(counts / counts.sum(1, keepdims=True).clip(min=1))
    lines = [[name, *map(cell, *line)] for name, *line in zip(rows, counts, shares, strict=True)]
    return html.table([corner, *columns], lines, "heat")


def _curves(history: list[dict[str, Any]], scored_on: str) -> Markup:
    from matplotlib.figure import Figure  # slow to import, and nodes have no use for it

    titles = {
        "accuracy": f"{scored_on} accuracy",
        "stopping_accuracy": "accuracy on the stopping nodes",
        "loss": "training loss",
    }
    curves = {
        title: points
        for key, title in titles.items()
        if (points := {line["round"]: line[key] for line in history if line.get(key) is not None})
    }
    if not curves:
        return tag("p", "Nothing was measured.")
    figure = Figure(figsize=(4.6 * len(curves), 3))
    # Margins that matplotlib works out by itself would double the time of drawing.
    figure.subplots_adjust(left=0.17 / len(curves), right=0.99, bottom=0.16, top=0.89)
    for place, (title, points) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(1, len(curves), place, xlabel="round", title=title)
        axes.plot(list(points), list(points.values()), marker=".")
        axes.locator_params("x", integer=True)
        axes.grid(alpha=0.3)
    return html.inline_svg(as_svg(figure))
