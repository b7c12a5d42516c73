"""audit.html: a site's own page. It shows rows, so it stays at the site."""

import base64

import numpy as np

from fedsift.data.images import Picture, encoded, open_picture
from fedsift.data.labels import given_names
from fedsift.data.site_data import SiteData
from fedsift.data.tables import Indices
from fedsift.methods.audit import Verdicts
from fedsift.store import html
from fedsift.store.html import Markup, tag

MOST_ROWS = 50
MOST_COLUMNS = 30
_THUMBNAIL = 96
_MOST_LETTERS = 400


def render_site_page(site: SiteData, classes: list[str], verdicts: Verdicts) -> str:
    totals = verdicts.totals()
    figures = [["Rows", f"{len(site.rows):,}"]]
    if verdicts.noise is not None:
        figures.append(["Estimated share of wrong labels", html.bar(totals["estimated_noise"])])
    figures += [[f"To {name}", f"{totals[name]:,}"] for name in ("relabel", "review", "fill")]
    content = [html.table([], figures)]
    if verdicts.confusions():
        caption = "The commonest mistakes, as estimates."
        table = _confusions(classes, verdicts)
        content.append(html.section("confusions", "Confused classes", caption, table))
    suspects = np.argsort(-verdicts.suspicion, kind="stable")[:MOST_ROWS]
    caption = "The most suspect labels first. audit.csv has every row."
    if site.sheet:
        caption += (
            " Write keep, accept or a class into its decision column, and give the file to the "
            "next run as data.decisions."
        )
    content.append(
        html.section("suspects", "Suspects", caption, _suspects(site, classes, verdicts, suspects))
    )
    return html.page(f"Label audit: {site.name}", *content)


def _confusions(classes: list[str], verdicts: Verdicts) -> Markup:
    shares = verdicts.joint / verdicts.joint.sum(1, keepdims=True).clip(min=1)
    rows = [
        [classes[true], classes[given], f"{count:,}", html.bar(shares[true, given])]
        for true, given, count in verdicts.confusions()
    ]
    return html.table(["probably", "labelled", "rows", "share of the class"], rows)


def _suspects(site: SiteData, classes: list[str], verdicts: Verdicts, shown: Indices) -> Markup:
    columns: list[tuple[str, list[str]]] = [("row", [str(row) for row in site.rows[shown]])]
    if site.files is not None and len(set(site.files)) > 1:
        columns.append(("file", site.files[shown].tolist()))
    cells = site.sheet.take(shown).to_pydict() if site.sheet else {}
    pictures: list[Picture | None] = list(site.features[shown]) if site.features.ndim == 4 else []
    if (sheet := site.sheet) and sheet.image:
        pictures = [sheet.paths[p] for p in shown] if sheet.paths else cells.pop(sheet.image)
    if pictures:
        thumbnails = [_thumbnail(picture) for picture in pictures]
        if site.features.ndim == 4:  # a cluster's worker may have these pixels, but not the file
            pixels = zip(thumbnails, site.features[shown], strict=True)
            thumbnails = [found or _thumbnail(own) for found, own in pixels]
        columns.append(("image", thumbnails))
    columns += [
        ("given", given_names(site.evidence[shown], classes).tolist()),
        ("suggested", [classes[number] for number in verdicts.suggested[shown]]),
        ("suspicion", [html.bar(share) for share in verdicts.suspicion[shown]]),
        ("action", verdicts.action[shown].tolist()),
    ]
    others = [name for name in cells if sheet and name != sheet.label][:MOST_COLUMNS]
    columns += [(name, [_cell(cell) for cell in cells[name]]) for name in others]
    header, values = zip(*columns, strict=True)
    return html.table(header, zip(*values, strict=True), "rows")


def _cell(cell: object) -> str:
    if cell is None:
        return ""
    text = f"{cell:.6g}" if isinstance(cell, float) and not cell.is_integer() else str(cell)
    text = text if len(text) <= _MOST_LETTERS else f"{text[:_MOST_LETTERS]}…"
    return tag("span", text, class_="long") if len(text) > 50 else text


def _thumbnail(picture: Picture | None) -> str:
    try:
        assert picture is not None  # rows without one were skipped
        image = open_picture(picture, _THUMBNAIL)
    except OSError:  # its file has gone since it was read
        return ""
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    kind = "png" if max(image.size) < _THUMBNAIL else "jpeg"
    content = base64.b64encode(encoded(image, kind)).decode()
    return tag("img", src=f"data:image/{kind};base64,{content}", alt="")
