"""A figure's panels and legend, at the size of a paper's page, and saving it as PDF and SVG.

The margins are computed from the text's length. Matplotlib's layout engines would measure each
label instead, which takes several times as long as drawing.
"""

import io
import math
from collections.abc import Sequence
from textwrap import wrap
from typing import Any, NamedTuple

from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.cbook import is_math_text
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text

from fedsift.sweeps.output.text import shortened, to_matplotlib, to_plain

STYLE: Any = {
    "text.usetex": False,
    "text.parse_math": True,
    # STIX matches a paper's Times, and is embedded several times as fast as the default font.
    "font.family": ["STIXGeneral", "DejaVu Serif", "serif"],
    "mathtext.fontset": "stix",
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.titley": 1.0,  # which spares a search for a free place
    "axes.titlepad": 4,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-3, 5),
    "axes.formatter.useoffset": False,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    "grid.alpha": 0.3,
    "savefig.bbox": "standard",
}

# In inches.
_WIDTHS = {1: 3.3, 2: 5.5, 3: 6.5, 4: 6.8}  # of a figure, by its number of columns
_CHARACTER = 0.062
_LINE = 0.15
_GAP = 0.12
_X_TICKS = 0.18
_Y_TICKS = 0.39
_AXIS_LABEL = 0.22
_LEGEND_HANDLE = 0.7

_MAX_NAME = 40  # characters
_COLOURS = colormaps["tab10"](range(10))
_LINE_STYLES = ("-", "--", "-.", (0, (4, 1, 1, 1, 1, 1)))
_MARKERS = "osD^vP*X<>h"


class PanelLabels(NamedTuple):
    """The parts of a panel's title, and the names of its axes."""

    title: Sequence[str]
    x: str
    y: str


def line_style(position: int, is_reference: bool) -> dict[str, Any]:
    """Return the look of a method's line. Any two of 44 differ even in black and white."""
    marker = _MARKERS[position % len(_MARKERS)]
    if is_reference:
        return {"color": ("black", "grey")[position % 2], "linestyle": ":", "marker": marker}
    return {
        "color": _COLOURS[position % len(_COLOURS)],
        "linestyle": _LINE_STYLES[position % len(_LINE_STYLES)],
        "marker": marker,
    }


def make_panels(
    labels: Sequence[PanelLabels],
    *,
    columns: int | None = None,
    legend: Sequence[tuple[str, dict[str, Any]]] = (),
    row_names: Sequence[str] = (),
    has_slanted_ticks: bool = False,
) -> tuple[Figure, list[Axes]]:
    """Make a figure of panels. Neighbours whose axes have the same name show it only once.

    Args:
        labels: The labels of each panel.
        columns: How many panels stand side by side, up to four. By default it suits their number.
        legend: The name and the look of each line.
        row_names: Names for the y axis, from the top down. They stand left of each row of panels.
        has_slanted_ticks: Whether to leave room for slanted text below each panel.
    """
    columns = columns or _column_count(len(labels))
    labels = _without_repeats(labels, columns)
    names = [shortened(name, _MAX_NAME) for name in row_names]
    width = _WIDTHS[columns]
    y_room = _panel_height(width / columns - _Y_TICKS) + 2 * _GAP
    y_lines = [_wrapped_lines([each.y], y_room) for each in labels]
    if names:
        lefts = [_inches(names) + 2 * _GAP] + [_GAP] * (columns - 1)
        width = max(width, min(lefts[0] + 2 * columns, _WIDTHS[4]))
    else:
        lefts = [_left_margin(y_lines[start::columns]) for start in range(columns)]
    panel_width = (width - sum(lefts) - 2 * _GAP) / columns
    panel_height = 0.2 + 0.17 * len(names) if names else _panel_height(panel_width)

    titles = [_wrapped_lines(each.title, panel_width + 0.2) for each in labels]
    top = _GAP + _LINE * max(map(len, titles))
    ticks_height = _X_TICKS + 0.45 * has_slanted_ticks
    corners = []  # of each panel: the inches from the figure's left, and from its top
    height = 0.0
    for start in range(0, len(labels), columns):
        row = labels[start : start + columns]
        height += top + panel_height
        for column in range(len(row)):
            corners.append((sum(lefts[: column + 1]) + column * panel_width, height))
        height += ticks_height + _AXIS_LABEL * any(each.x for each in row)

    figure = Figure()
    if legend:
        height += _add_legend(figure, legend, width)
    figure.set_size_inches(width, height)
    panels = []
    for position, (left, bottom) in enumerate(corners):
        size = (panel_width / width, panel_height / height)
        axes = figure.add_axes((left / width, 1 - bottom / height, *size))
        axes.set_title("\n".join(map(to_matplotlib, titles[position])))
        axes.set_xlabel(to_matplotlib(labels[position].x), labelpad=2)
        axes.set_ylabel("\n".join(map(to_matplotlib, y_lines[position])), labelpad=4)
        axes.locator_params(nbins=5)
        if names:
            shown = names if position % columns == 0 else [""] * len(names)
            axes.set_yticks(range(len(names)), map(to_matplotlib, shown))
            axes.set_ylim(len(names) - 0.4, -0.6)
        panels.append(axes)
    return figure, panels


def as_svg(figure: Figure) -> str:
    """Return a figure as SVG, without the date and random ids that would differ each time.

    Its text stays text, in the browser's fonts. Maths needs matplotlib's own fonts, so a figure
    that has some is written with the outlines of its letters.
    """
    has_maths = any(is_math_text(text.get_text()) for text in figure.findobj(Text))
    file = io.StringIO()
    with rc_context({"svg.fonttype": "path" if has_maths else "none", "svg.hashsalt": "fedsift"}):
        omitted = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(file, format="svg", metadata=omitted)
    return file.getvalue().replace("'DejaVu Serif', serif", "'Times New Roman', Times, serif")


def as_pdf(figure: Figure) -> bytes:
    """Return a figure as PDF, without the date that would differ each time."""
    file = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}):  # publishers refuse the default, Type 3
        figure.savefig(file, format="pdf", metadata={"CreationDate": None})
    return file.getvalue()


def _without_repeats(labels: Sequence[PanelLabels], columns: int) -> list[PanelLabels]:
    """Drop each name of an axis that the panel below, or the one to the left, has too."""
    kept = []
    for position, (title, x, y) in enumerate(labels):
        below = position + columns
        repeats_x = below < len(labels) and labels[below].x == x
        repeats_y = position % columns > 0 and labels[position - 1].y == y
        kept.append(PanelLabels(title, "" if repeats_x else x, "" if repeats_y else y))
    return kept


def _panel_height(panel_width: float) -> float:
    return min(0.72 * panel_width, 1.7)


def _left_margin(y_lines: Sequence[Sequence[str]]) -> float:
    """Return the inches left of a column of panels, given the lines of each one's y label."""
    line_count = max(map(len, y_lines), default=0)
    if not line_count:
        return _Y_TICKS
    return _Y_TICKS + _AXIS_LABEL + _LINE * (line_count - 1)


def _add_legend(
    figure: Figure, legend: Sequence[tuple[str, dict[str, Any]]], width: float
) -> float:
    """Put a legend at the bottom of a figure of this width. Return its height."""
    names = [shortened(name, _MAX_NAME) for name, _ in legend]
    max_columns = max(int(width / (_inches(names) + _LEGEND_HANDLE)), 1)
    rows = math.ceil(len(legend) / max_columns)
    figure.legend(
        [Line2D([], [], **style) for _, style in legend],
        list(map(to_matplotlib, names)),
        loc="lower center",
        ncols=math.ceil(len(legend) / rows),
        frameon=False,
        handlelength=3,
        columnspacing=1.8,
        labelspacing=0.3,
        borderaxespad=0.1,
    )
    return _GAP + 0.18 * rows


def _column_count(panel_count: int) -> int:
    if panel_count in (1, 2, 3):
        return panel_count
    if panel_count == 4:
        return 2
    return 4 if panel_count == 8 or panel_count > 9 else 3


def _inches(texts: Sequence[str]) -> float:
    """Estimate the width of the longest text."""
    return _CHARACTER * max((len(to_plain(text)) for text in texts), default=0)


def _wrapped_lines(parts: Sequence[str], inches: float) -> list[str]:
    """Fill lines of this width with the parts of a title or a label. Maths is never broken."""
    limit = int(inches / _CHARACTER)
    lines: list[str] = []
    for part in parts:
        if lines and len(to_plain(f"{lines[-1]}, {part}")) <= limit:
            lines[-1] += f", {part}"
        elif part == to_plain(part):
            lines += wrap(part, limit, max_lines=3, placeholder="…")
        else:
            lines.append(part)
    return lines
