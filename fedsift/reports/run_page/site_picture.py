"""Draw each site's share of wrong labels, with what is sure and what is only estimated.

The picture is made of HTML boxes, so its text keeps its size at any width. Solid, striped and empty
fills tell its parts apart without colour. The first sites have a named bar each. If there are more,
a strip has a thin column for every site.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import quote

from markupsafe import Markup

from fedsift.reports.answers.findings import SiteFinding
from fedsift.reports.markup.html import fragment
from fedsift.reports.wording.noise import Noise, share_words
from fedsift.reports.wording.phrases import percentage

_MAX_BARS = 10
_BARS_ABOVE_STRIP = 5
_MIN_SCALE = 0.2  # A tighter scale would make a few errors look many.

# The parts of a bar from the back to the front, each with its key in a `Noise` and its legend.
_LAYERS = {
    "possible": ("high", "possibly wrong"),
    "estimated": ("estimate", "estimated"),
    "sure": ("low", "surely wrong"),
}

_TEMPLATE = """\
<style>
.shares { margin-top: .8rem; container-type: inline-size; font-size: .87rem }
.shares figcaption { color: var(--ink); font-size: inherit; font-weight: 600 }
.shares ul { display: grid; grid-template-columns: fit-content(26%) 1fr auto; gap: .25rem .6rem;
             margin: .3rem 0 0; padding: 0; max-width: none; list-style: none }
.shares ul li { display: grid; grid-column: 1 / -1; grid-template-columns: subgrid; margin: 0;
                align-items: center }
.shares .name { overflow: hidden; white-space: nowrap; text-overflow: ellipsis }
.shares .track { position: relative; height: 1rem; border-left: 1px solid var(--muted) }
.shares .track > *, .shares .strip > * { position: absolute; inset: 0 }
.shares .sure { background: var(--bad) }
.shares .estimated { background: repeating-linear-gradient(135deg, var(--bad) 0 1.5px,
                     var(--bad-soft) 1.5px 5px) }
.shares .possible { background: var(--paper); box-shadow: inset 0 0 0 1px var(--bad) }
.shares .strip .possible { background: var(--line); box-shadow: none }
.shares .unknown { background: radial-gradient(var(--muted) .7px, transparent 1px)
                   0 50% / 6px 6px }
.shares .track .unknown, .shares .track .doubt { inset: calc(50% - 1.5px) 0 }
.shares .doubt { background: var(--warn) }
.shares .strip .unknown, .shares .strip .doubt { opacity: .45 }
.shares .track .doubt::after, .shares .key .doubt::after {
  content: ""; box-sizing: border-box; position: absolute;
  right: -.3rem; top: calc(50% - .3rem); width: .6rem; height: .6rem;
  border: 2px solid var(--warn); background: var(--paper); rotate: 45deg }
.shares .scale { display: flex; justify-content: space-between; color: var(--muted);
                 font-size: .8rem }
.shares ul .scale { grid-column: 2; border-top: 1px solid var(--line) }
.shares .strip { position: relative; height: 3.5rem; border: solid var(--muted);
                 border-width: 0 0 1px 1px }
.shares .key { display: flex; flex-wrap: wrap; gap: 0 1rem; font-size: .8rem; color: var(--muted) }
.shares .key i { display: inline-block; width: 1.2rem; height: .7rem; margin-right: .35rem }
.shares .key .doubt { position: relative; width: .9rem; height: 3px; margin: 0 .65rem .2rem 0 }
.shares .key .unknown { height: 3px; margin-bottom: .2rem }
@container (max-width: 460px) {
  .shares ul { grid-template-columns: minmax(0, 1fr) auto; row-gap: .35rem }
  .shares ul li { row-gap: 0 }
  .shares ul .track, .shares ul .scale { grid-area: 2 / 1 / auto / -1 }
}
</style>
<figure class="shares"><figcaption>Share of {{ subject }}
{{- ", at the first %d sites" % bars|length if outlines }}</figcaption>
<ul>{% for each in bars %}
<li><span class="name" title="{{ each.name }}">
{%- if each.link %}<a href="{{ each.link }}">{{ each.name }}</a>
{%- else %}{{ each.name }}{% endif -%}
</span><span class="track" aria-hidden="true">
{%- if not each.has_estimate %}<span class="unknown"></span>
{% if each.doubted_share %}
<span class="doubt" style="width: {{ (each.doubted_share / top)|percent }}"></span>{% endif %}
{% else %}{% for layer, (key, _) in layers.items() if each.noise.get(key) %}
<span class="{{ layer }}" style="width: {{ (each.noise[key] / top)|percent }}"></span>
{% endfor %}{% endif %}</span> <span>{{ each.words() }}</span></li>
{% endfor %}
<li aria-hidden="true"><span class="scale"><span>0%</span><span>{{ top_words }}</span></span></li>
</ul>
{% if outlines %}
<div class="scale" style="margin-top: .6rem"><span>{{ top_words }}</span>
<a href="#sites">All {{ site_count|grouped }} sites, side by side in the same order</a></div>
<div class="strip" role="img"
     aria-label="The shares at all {{ site_count|grouped }} sites, which the table of sites lists">
{% for layer, outline in outlines.items() %}
<span class="{{ layer }}" style="clip-path: polygon({{ outline }})"></span>
{% endfor %}</div>{% endif %}
<p class="key" aria-hidden="true">{% for layer, words in legend.items() %}
<span><i class="{{ layer }}"></i>{{ words }}</span>{% endfor %}</p></figure>
"""


class _Bar(NamedTuple):
    """A site in the picture.

    Attributes:
        name: Its name.
        noise: Its share of wrong labels.
        doubted_share: The share of its labels in doubt, which is drawn if the audit cannot tell.
        link: The address of its page, if it has one.
    """

    name: str
    noise: Noise
    doubted_share: float
    link: str

    @property
    def has_estimate(self) -> bool:
        """Whether the audit can tell the site's share of wrong labels."""
        return self.noise["estimate"] is not None

    def words(self) -> str:
        """Return what the bar shows, as text."""
        if not self.has_estimate:
            in_doubt = percentage(self.doubted_share) if self.doubted_share else "none"
            return f"cannot tell; {in_doubt} in doubt"
        return share_words(self.noise)

    def length(self) -> float:
        """Return the largest share that the bar shows."""
        if not self.has_estimate:
            return self.doubted_share
        return float(self.noise.get("high") or self.noise["estimate"])


def page_link(finding: SiteFinding) -> str:
    """Return the address of a site's page, or "" if the page is on the site's own machine."""
    folder = finding.site.get("folder")
    return f"{quote(folder)}/audit.html" if folder else ""


def site_picture(findings: Sequence[SiteFinding]) -> Markup:
    """Draw the sites that have figures, in the order of `site_findings`."""
    bars = [
        _Bar(each.name, each.noise, each.doubted_share, page_link(each))
        for each in findings
        if each.has_figures
    ]
    if not bars:
        return Markup()
    longest = max(each.length() for each in bars)
    top = max(math.ceil(longest * 10) / 10, _MIN_SCALE)  # the share at the end of the scale
    has_estimates = any(each.has_estimate for each in bars)
    has_strip = len(bars) > _MAX_BARS
    named = bars[:_BARS_ABOVE_STRIP] if has_strip else bars

    heights = _layer_heights(bars, top)
    legend = {layer: words for layer, (_, words) in reversed(_LAYERS.items()) if layer in heights}
    if "unknown" in heights:
        legend["unknown"] = "cannot tell"
    if "doubt" in heights:
        legend["doubt"] = "in doubt: wrong, or just hard"
    return fragment(
        _TEMPLATE,
        subject="wrong labels" if has_estimates else "labels in doubt",
        bars=named,
        layers=_LAYERS,
        top=top,
        top_words=f"{top:.0%}",
        site_count=len(bars),
        outlines={layer: _outline(values) for layer, values in heights.items() if has_strip},
        legend=legend,
    )


def _layer_heights(bars: Sequence[_Bar], top: float) -> dict[str, list[float]]:
    """Return each site's height in each layer of the strip, without the layers that no site has.

    A height runs from 0 to 1, which stands for the share ``top``.
    """
    heights = {
        layer: [(bar.noise.get(key) or 0) / top for bar in bars]
        for layer, (key, _) in _LAYERS.items()
    }
    heights["unknown"] = [0 if bar.has_estimate else 1 for bar in bars]
    heights["doubt"] = [0 if bar.has_estimate else bar.doubted_share / top for bar in bars]
    return {layer: values for layer, values in heights.items() if any(values)}


def _outline(heights: Sequence[float]) -> str:
    """Return the corners of a CSS polygon around equally wide columns, of heights from 0 to 1."""
    corners = []
    previous = 0.0
    for place, height in enumerate([*heights, 0.0]):
        height = round(height, 2)
        if height != previous:
            x = place / len(heights)
            corners += [f"{x:.2%} {1 - previous:.0%}", f"{x:.2%} {1 - height:.0%}"]
        previous = height
    return ",".join(corners) or "0 0"
