"""audit.html: a site's own page. It shows rows, so it stays at the site."""

import base64

import numpy as np

from fedsift.auditing.stages.thresholds import REVIEW_ABOVE
from fedsift.auditing.stages.verdicts import Verdicts
from fedsift.data.images.decoding import Picture, encoded, open_picture
from fedsift.data.labels.coding import given_names
from fedsift.data.site_data import SiteData
from fedsift.evaluation.metrics.paired import Alone
from fedsift.reports.alone_section import comparison_table
from fedsift.reports.html import render
from fedsift.reports.next_steps import site_next_step
from fedsift.reports.noise_wording import is_clean, noise_words

MOST_ROWS = 50
MOST_COLUMNS = 30
_DOUBTFUL = 0.1  # the suspicion from which a row is listed
_THUMBNAIL = 96
_MOST_LETTERS = 400

_TEMPLATE = """{% extends "layout" %}{% block content %}
<p id="next" class="lead">{{ next_step }}
{%- if clean and rows %} Give the {{ rows|length }} row(s) below a second look.{% endif %}</p>
{% call table() %}
<tr><td>Rows</td><td>{{ totals["rows"]|grouped }}</td></tr>
<tr><td>{{ noise[0] }}</td><td>{{ noise[1] }}</td></tr>
{% for action in ["relabel", "review", "fill"] %}
<tr><td>To {{ action }}</td><td>{{ totals[action]|grouped }}</td></tr>
{% endfor %}{% endcall %}
{% if totals["confusions"] %}
<section id="confusions"><h2>Confused classes</h2><p>The commonest mistakes, as estimates.</p>
{% call table(header=["probably", "labelled", "rows", "share of the class"]) %}
{% for actual, given, count in totals["confusions"] %}
<tr><td>{{ classes[actual] }}</td><td>{{ classes[given] }}</td><td>{{ count|grouped }}</td>
<td>{{ bar(shares[actual, given]) }}</td></tr>
{% endfor %}{% endcall %}</section>{% endif %}
<section id="alone"><h2>Did federating help?</h2>
{% if alone %}
<p>{% if alone.lead.low > 0 %}Yes: the shared model does better here than this site's own.
{%- elif alone.lead.high < 0 %}No: this site's own model does better here. Its columns or its labels
may mean something else than at the other sites.
{%- else %}These test rows cannot tell the shared model from this site's own.{% endif %}
{% if alone.brier %} A class is rare here, so accuracy says little. The models are compared by their
Brier scores, of which the lower is better.{% endif %}</p>
{% call table(header=comparison[0]) %}{% for cells in comparison[1:] %}
<tr>{% for cell in cells %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}{% endcall %}
<p>On this site's {{ alone.shared|sum|grouped }} test rows, against their labels, wrong ones
included. A model that has learned this site's mistakes gains by that.
{%- if alone.adapted_wins %} <b>The adapted model wins, and is in this folder:</b> give the folder
to fedsift predict or fedsift export, in place of the run's.{% endif %}</p>
{% else %}<p>The shared model was not compared with one of this site's own. That needs audit.alone,
audit.all-rows, and five labelled test rows at this site. With data.test, no site has any.</p>
{% endif %}</section>
{% if rows %}<section id="suspects"><h2>{{ "Worth a second look" if clean else "Suspects" }}</h2>
<p>The most suspect labels first. audit.csv has every row.
{%- if has_sheet %} To decide on them, use fedsift review, or sort that file by its ask column and
write keep, accept or a class under decision. The next run takes it as data.decisions.
{%- endif %}</p>
{% call table("rows", header) %}{% for cells, extras in rows %}
<tr>{% for name, cell in cells %}<td>
  {%- if name == "suspicion" %}{{ bar(cell) }}
  {%- elif name == "image" and cell %}<img src="{{ cell }}" alt="">
  {%- else %}{{ cell }}{% endif %}</td>{% endfor %}
{% for text in extras %}<td>
  {%- if text|length > 50 %}<span class="long">{{ text }}</span>
  {%- else %}{{ text }}{% endif %}</td>{% endfor %}</tr>
{% endfor %}{% endcall %}</section>{% endif %}
<section id="privacy"><h2>What left this site</h2>
{% for paragraph in left %}<p>{{ paragraph }}</p>
{% endfor %}</section>
{% endblock %}"""


def render_site_page(
    site: SiteData, classes: list[str], verdicts: Verdicts, left: list[str], alone: Alone | None
) -> str:
    shares = verdicts.joint / verdicts.joint.sum(1, keepdims=True).clip(min=1)
    totals, noise = verdicts.totals(), verdicts.noise_figures()
    clean = is_clean(totals, noise)
    summary = {
        "next_step": site_next_step(totals, noise),
        "totals": totals,
        "noise": noise_words(noise),
        "clean": clean,
        "classes": classes,
        "shares": shares,
        "alone": alone,
        "comparison": comparison_table(alone) if alone else None,
        "left": left,
    }
    least = REVIEW_ABOVE if clean else _DOUBTFUL if verdicts.measures else -1
    suspects = _suspects(site, classes, verdicts, least) | {"has_sheet": bool(site.sheet)}
    return render(_TEMPLATE, f"Label audit: {site.name}", **summary, **suspects)


def _suspects(
    site: SiteData, classes: list[str], verdicts: Verdicts, least: float
) -> dict[str, object]:
    """Return the table's header and rows. A row has the audit's cells, then the user's own."""
    shown = np.argsort(-verdicts.suspicion, kind="stable")[:MOST_ROWS]
    if not len(shown := shown[verdicts.suspicion[shown] > least]):
        return {"rows": []}
    columns = {"row": site.rows[shown].tolist()}
    if site.files is not None and (site.files != site.files[0]).any():
        columns["file"] = site.files[shown].tolist()
    cells = site.sheet.take(shown).to_pydict() if site.sheet else {}
    pictures: list[Picture | None] = list(site.features[shown]) if site.features.ndim == 4 else []
    if (sheet := site.sheet) and sheet.image:
        pictures = [sheet.paths[p] for p in shown] if sheet.paths else cells.pop(sheet.image)
    if pictures:
        columns["image"] = [_thumbnail(picture) for picture in pictures]
        if site.features.ndim == 4:  # a cluster's worker may have these pixels, but not the file
            pixels = zip(columns["image"], site.features[shown], strict=True)
            columns["image"] = [found or _thumbnail(own) for found, own in pixels]
    columns["given"] = given_names(site.evidence[shown], classes).tolist()
    columns["suggested"] = [classes[number] for number in verdicts.suggested[shown]]
    columns["suspicion"] = verdicts.suspicion[shown].tolist()
    columns["action"] = verdicts.action[shown].tolist()
    others = [name for name in cells if sheet and name != sheet.label][:MOST_COLUMNS]
    rows = [
        (zip(columns, values, strict=True), [cell_text(cells[name][place]) for name in others])
        for place, values in enumerate(zip(*columns.values(), strict=True))
    ]
    return {"header": [*columns, *others], "rows": rows}


def cell_text(cell: object, most: int = _MOST_LETTERS) -> str:
    if cell is None:
        return ""
    rounded = isinstance(cell, float) and not cell.is_integer()
    text = f"{cell:.6g}" if rounded else str(cell).removesuffix(".0" * isinstance(cell, float))
    return text if len(text) <= most else f"{text[:most]}…"


def _thumbnail(picture: Picture | None) -> str:
    """Return a data URL."""
    try:
        assert picture is not None  # rows without one were skipped
        image = open_picture(picture, _THUMBNAIL)
    except OSError:  # its file has gone since it was read
        return ""
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    kind = "png" if max(image.size) < _THUMBNAIL else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(encoded(image, kind)).decode()}"
