"""The report's charts, as inline SVG. Importing matplotlib would take longer than a short run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fedsift.reports.html import render

_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 16, 28, 44  # pixels around a panel's frame
_PADDING = 0.05  # between the frame and the outermost points, as a share of their range
_MOST_MARKS = 100  # points, from which they would hide their line
_MOST_LETTERS = 44  # of a title
_ACROSS = 3  # panels

_TEMPLATE = """\
<svg xmlns="http://www.w3.org/2000/svg" width="{{ width }}" height="{{ height }}" role="img"
     viewBox="0 0 {{ width }} {{ height }}" font-size="12" text-anchor="middle" fill="#1c2430">
<title>{{ title }}</title>
{% for panel in panels %}{% set x, y = panel.x, panel.y %}
{% set row, column = loop.index0 // across, loop.index0 % across %}
<g transform="translate({{ column * size[0] }} {{ row * size[1] }})">
{% for at, text in x.ticks() %}
<path d="M{{ at }} {{ y.start + 4 }}V{{ y.end }}" stroke="#dde"/>
<text x="{{ at }}" y="{{ y.start + 17 }}">{{ text }}</text>
{% endfor %}{% for at, text in y.ticks() %}
<path d="M{{ x.start - 4 }} {{ at }}H{{ x.end }}" stroke="#dde"/>
<text x="{{ x.start - 7 }}" y="{{ at }}" dy="4" text-anchor="end">{{ text }}</text>
{% endfor %}
<path d="M{{ x.start }} {{ y.start }}H{{ x.end }}V{{ y.end }}H{{ x.start }}z" fill="none"
      stroke="#556"/>
<text x="{{ x.middle }}" y="{{ y.end - 9 }}" font-size="14">{{ panel.title }}</text>
<text x="{{ x.middle }}" y="{{ y.start + 35 }}">{{ x.label }}</text>
<text transform="translate(20 {{ y.middle }}) rotate(-90)">{{ y.label }}</text>
{% for x1, y1, x2, y2 in panel.guides %}
<path d="M{{ x.at(x1) }} {{ y.at(y1) }}L{{ x.at(x2) }} {{ y.at(y2) }}" stroke="#99a"/>
{% endfor %}
<polyline fill="none" stroke="#1e5aaa" stroke-width="1.5" stroke-linejoin="round"
          points="{% for a, b in panel.points %}{{ x.at(a) }},{{ y.at(b) }} {% endfor %}"/>
{% for a, b in panel.points if panel.points|length <= most_marks %}
<circle cx="{{ x.at(a) }}" cy="{{ y.at(b) }}" r="2.5" fill="#1e5aaa"/>
{% endfor %}</g>
{% endfor %}</svg>"""

Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    """Places the values from ``low`` to ``high`` between the pixels ``start`` and ``end``."""

    low: float
    high: float
    start: int
    end: int
    label: str = ""
    whole: bool = False  # whether ticks stand only at whole numbers

    @classmethod
    def around(cls, values: Sequence[float], start: int, end: int, label: str = "") -> "Axis":
        low, high = min(values), max(values)
        whole, room = all(isinstance(value, int) for value in values), (high - low) * _PADDING
        if room <= 1e-6 * abs(high) + 1e-300:  # a flat line, as far as ticks could show
            room = abs(high) * _PADDING + 1e-300 if high else _PADDING
        return cls(low - room, high + room, start, end, label, whole)

    @property
    def middle(self) -> float:
        return (self.start + self.end) / 2

    def at(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        """Return the pixel and text of up to eight multiples of 1, 2 or 5 times a power of ten."""
        least = max((self.high - self.low) / 7, int(self.whole))
        power = 10.0 ** math.floor(math.log10(least))
        step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= least)
        multiples = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [(self.at(step * multiple), _tick_text(step * multiple)) for multiple in multiples]


@dataclass(frozen=True)
class _Panel:
    title: str
    x: Axis
    y: Axis
    points: Sequence[Point]
    guides: Sequence[tuple[float, float, float, float]] = ()  # grey lines, from x, y to x, y


def curves_svg(curves: Mapping[str, Mapping[int, float]]) -> str | None:
    """Draw a panel for each title, from its values by round. None means no finite value at all."""
    (width, height), panels = (size := (380, 250)), []
    for title, values in curves.items():
        if points := [(round, value) for round, value in values.items() if abs(value) < 1e300]:
            rounds, shown = zip(*points, strict=True)
            x = Axis.around(rounds, _LEFT, width - _RIGHT, "round")
            y = Axis.around(shown, height - _BOTTOM, _TOP)
            short = title if len(title) <= _MOST_LETTERS else f"{title[:_MOST_LETTERS]}…"
            panels.append(_Panel(short, x, y, points))
    return _svg("Metrics by round", panels, size) if panels else None


def calibration_svg(points: Sequence[Point], intervals: Sequence[Point]) -> str:
    """Draw pairs of a predicted and an observed share, with the latter's intervals."""
    width, height = size = 360, 350
    x = Axis.around([0.0, 1.0], _LEFT, width - _RIGHT, "predicted probability")
    y = Axis.around([0.0, 1.0], height - _BOTTOM, _TOP, "share that came true")
    bars = [(at, low, at, high) for (at, _), (low, high) in zip(points, intervals, strict=True)]
    return _svg("Calibration", [_Panel("", x, y, points, [(0, 0, 1, 1), *bars])], size)


def _svg(title: str, panels: list[_Panel], size: tuple[int, int]) -> str:
    across, down = min(len(panels), _ACROSS), math.ceil(len(panels) / _ACROSS)
    layout = {"size": size, "across": across, "width": across * size[0], "height": down * size[1]}
    return render(_TEMPLATE, title, panels=panels, most_marks=_MOST_MARKS, **layout)


def _tick_text(value: float) -> str:
    """A long number gets an exponent, so that it fits the margin."""
    text, (digits, exponent) = f"{value:.9g}", f"{value:.8e}".split("e")
    return text if len(text) <= 7 else min(text, f"{float(digits):.9g}e{int(exponent)}", key=len)
