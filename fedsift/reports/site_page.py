"""Render a site's audit.html. The page shows rows, so it stays at the site."""

import base64
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsift.auditing.stages.thresholds import REVIEW_ABOVE
from fedsift.auditing.stages.verdicts import Verdicts
from fedsift.data.images.decoding import Picture, encode_image, open_picture
from fedsift.data.labels.coding import given_names
from fedsift.data.site_data import SiteData
from fedsift.evaluation.metrics.paired import Alone, Paired, PairedBrier
from fedsift.reports.html import render
from fedsift.reports.next_steps import site_next_step
from fedsift.reports.noise_wording import is_clean, noise_words

_MAX_ROWS = 50
_MAX_COLUMNS = 30
_MAX_CELL_LENGTH = 400
_MIN_LISTED_SUSPICION = 0.1
_THUMBNAIL_PIXELS = 96

_DIFFERENCE = "against the shared model, with a 95% interval"
_ADAPTED = "Shared, then adapted here"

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
{% for paragraph in privacy %}<p>{{ paragraph }}</p>
{% endfor %}</section>
{% endblock %}"""


def render_site_page(
    site: SiteData, classes: list[str], verdicts: Verdicts, left: list[str], alone: Alone | None
) -> str:
    """Return a site's page.

    Args:
        site: The site's rows.
        classes: The names of the classes.
        verdicts: The audit of those rows.
        left: The paragraphs that say what left the site.
        alone: The comparison of the shared model with a local one, if the site has made it.
    """
    totals = verdicts.totals()
    noise = verdicts.noise_figures()
    clean = is_clean(totals, noise)
    if clean:
        min_suspicion = REVIEW_ABOVE
    elif verdicts.measures:
        min_suspicion = _MIN_LISTED_SUSPICION
    else:
        min_suspicion = -1  # the suspicions only rank the rows, so no threshold applies
    header, rows = _suspects_table(site, classes, verdicts, min_suspicion)
    return render(
        _TEMPLATE,
        f"Label audit: {site.name}",
        next_step=site_next_step(totals, noise),
        totals=totals,
        noise=noise_words(noise),
        clean=clean,
        classes=classes,
        shares=verdicts.joint / verdicts.joint.sum(1, keepdims=True).clip(min=1),
        alone=alone,
        comparison=comparison_table(alone) if alone else None,
        header=header,
        rows=rows,
        has_sheet=bool(site.sheet),
        privacy=left,
    )


def _suspects_table(
    site: SiteData, classes: list[str], verdicts: Verdicts, min_suspicion: float
) -> tuple[list[str], list[Any]]:
    """Return the header and the rows of the most suspect labels.

    A row is a pair: the audit's cells with their columns' names, and the text of the user's cells.
    """
    listed = np.argsort(-verdicts.suspicion, kind="stable")[:_MAX_ROWS]
    listed = listed[verdicts.suspicion[listed] > min_suspicion]
    if not len(listed):
        return [], []
    sheet = site.sheet
    user_columns = sheet.take(listed).to_pydict() if sheet else {}

    pictures: list[Picture | None] = []
    if sheet and sheet.image and sheet.paths:
        pictures = [sheet.paths[position] for position in listed]
    elif sheet and sheet.image:
        pictures = user_columns.pop(sheet.image)
    elif site.features.ndim == 4:
        pictures = list(site.features[listed])

    columns = {"row": site.rows[listed].tolist()}
    if site.files is not None and (site.files != site.files[0]).any():
        columns["file"] = site.files[listed].tolist()
    if pictures:
        columns["image"] = _thumbnails(site, listed, pictures)
    columns["given"] = given_names(site.evidence[listed], classes).tolist()
    columns["suggested"] = [classes[number] for number in verdicts.suggested[listed]]
    columns["suspicion"] = verdicts.suspicion[listed].tolist()
    columns["action"] = verdicts.action[listed].tolist()

    user_names = [name for name in user_columns if sheet and name != sheet.label][:_MAX_COLUMNS]
    rows = []
    for position, values in enumerate(zip(*columns.values(), strict=True)):
        audit_cells = zip(columns, values, strict=True)
        user_cells = [cell_text(user_columns[name][position]) for name in user_names]
        rows.append((audit_cells, user_cells))
    return [*columns, *user_names], rows


def cell_text(cell: object, max_length: int = _MAX_CELL_LENGTH) -> str:
    """Return a cell of the user's table as short text."""
    if cell is None:
        return ""
    if not isinstance(cell, float):
        text = str(cell)
    elif cell.is_integer():
        text = str(cell).removesuffix(".0")
    else:
        text = f"{cell:.6g}"
    return text if len(text) <= max_length else f"{text[:max_length]}…"


def _thumbnails(site: SiteData, listed: NDArray[Any], pictures: list[Picture | None]) -> list[str]:
    urls = [_thumbnail(picture) for picture in pictures]
    if site.features.ndim != 4:
        return urls
    # A cluster's worker may have an image's pixels, but not its file.
    images = site.features[listed]
    return [url or _thumbnail(pixels) for url, pixels in zip(urls, images, strict=True)]


def _thumbnail(picture: Picture | None) -> str:
    """Return a small copy of a picture as a data URL, or an empty string if its file is gone."""
    try:
        assert picture is not None  # rows without one were skipped
        image = open_picture(picture, _THUMBNAIL_PIXELS)
    except OSError:  # its file has gone since it was read
        return ""
    image.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    kind = "png" if max(image.size) < _THUMBNAIL_PIXELS else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(encode_image(image, kind)).decode()}"


def comparison_table(alone: Alone) -> list[list[str]]:
    """Return the table under "Did federating help?": a header, and a row for each model."""
    site_model = f"This site alone: {alone.model}"
    if alone.brier:
        return _by_brier_score(site_model, alone.brier, alone.adapted_brier)
    return _by_accuracy(site_model, alone.shared, alone.adapted)


def _by_accuracy(site_model: str, shared: Paired, adapted: Paired | None) -> list[list[str]]:
    shared_accuracy, site_accuracy = shared.accuracies
    rows = [
        ["model", "accuracy", _DIFFERENCE],
        ["Shared", f"{shared_accuracy:.1%}", ""],
        [site_model, f"{site_accuracy:.1%}", _percentage_points(_negated(shared.lead))],
    ]
    if adapted:
        rows.append([_ADAPTED, f"{adapted.accuracies[0]:.1%}", _percentage_points(adapted.lead)])
    return rows


def _by_brier_score(
    site_model: str, shared: PairedBrier, adapted: PairedBrier | None
) -> list[list[str]]:
    """Compare by Brier score. The better model has the lower score, so a negative difference."""
    rows = [
        ["model", "ROC-AUC", "Brier score", _DIFFERENCE],
        ["Shared", _auc(shared.first_auc), f"{shared.first:.4f}", ""],
        [
            site_model,
            _auc(shared.second_auc),
            f"{shared.second:.4f}",
            _brier_difference(shared.lead),
        ],
    ]
    if adapted:
        difference = _brier_difference(_negated(adapted.lead))
        rows.append([_ADAPTED, _auc(adapted.first_auc), f"{adapted.first:.4f}", difference])
    return rows


def _negated(lead: dict[str, float]) -> dict[str, float]:
    # Subtracting from 0 never gives a negative zero.
    return {"estimate": 0 - lead["estimate"], "low": 0 - lead["high"], "high": 0 - lead["low"]}


def _percentage_points(lead: dict[str, float]) -> str:
    points = {name: 100 * share for name, share in lead.items()}
    return "{estimate:+.1f} points ({low:+.1f} to {high:+.1f})".format(**points)


def _brier_difference(lead: dict[str, float]) -> str:
    return "{estimate:+.4f} ({low:+.4f} to {high:+.4f})".format(**lead)


def _auc(value: float | None) -> str:
    return "–" if value is None else f"{value:.3f}"
