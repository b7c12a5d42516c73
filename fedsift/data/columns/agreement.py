"""The server's side: from the sites' summaries to one encoder."""

import math
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from fedsift.core.errors import InputError, some
from fedsift.data import encoders
from fedsift.data.columns import summaries
from fedsift.data.columns.leakage import gives_label_away, is_counter, is_named_identifier
from fedsift.data.columns.summaries import CellCounts, ColumnStats, Kind, Question, Summary
from fedsift.data.layout import UNNAMED
from fedsift.data.words import BUCKETS

Ask = Callable[[Question], list[Summary]]
"""One exchange with every site."""

_IDENTIFIER = "identifiers"
_LEAK = "they give the label away"
_BLANK = "empty, constant or nested"
_RARE = f"no value has {summaries.COMMON_ROWS} rows at any site"
_LOST_IMAGES = "they name images that are neither beside the table nor in the working directory"
_WORD_VALUES = 2**26  # bounds rows × buckets
_SHOWN = 30


def agree(
    ask: Ask, columns: list[str], keep: Collection[str], embedded: int | None, notes: list[str]
) -> encoders.TableEncoder:
    """Return the encoder, after two exchanges. What is left out, and why, goes into ``notes``.

    ``keep`` are used even if they look like identifiers or leaks. ``embedded`` is the width of
    a frozen text encoder.
    """
    first = ask(Question(look=columns))
    by_site = {name: [summary.looks[name] for summary in first] for name in columns}
    totals = {name: CellCounts.total(by_site[name]) for name in columns}
    rows, labelled = sum(s.rows for s in first), sum(s.labelled for s in first)
    reasons = {name: _unusable(name, totals[name], by_site[name], name in keep) for name in columns}
    left = {name: reason for name, reason in reasons.items() if reason}
    kinds = {name: _kind(totals[name]) for name in columns if name not in left}
    day_first = [name for name in kinds if kinds[name] == "date" and totals[name].day_order > 0]

    second = ask(Question(measure=kinds, day_first=day_first))
    stats = {name: [summary.measures[name] for summary in second] for name in kinds}
    fitted: dict[str, encoders.AnyColumn] = {}
    for name, kind in kinds.items():
        column = _fit(name, totals[name], stats[name], rows, embedded)
        if kind == "number" and name not in keep and is_counter(by_site[name], stats[name]):
            left[name] = _IDENTIFIER
        elif isinstance(column, str):
            left[name] = column
        else:
            fitted[name] = column
    leaks = [n for n in fitted if n not in keep and gives_label_away(stats[n], labelled)]
    if 2 * len(leaks) <= len(fitted) or len(leaks) < min(3, len(fitted)):
        left |= dict.fromkeys(leaks, _LEAK)
    else:  # the classes are simply far apart
        notes.append(f"Kept, though each decides the label alone: {some(leaks)}.")

    used = {name: kinds[name] for name in fitted if name not in left}
    remarks = _left_out(left, columns)
    if not used:
        raise InputError(" ".join(["No column is left to learn from.", *remarks]))
    notes += _inferred(used, totals) + remarks
    return encoders.TableEncoder(columns=[fitted[name] for name in used])


def _kind(total: CellCounts) -> Kind:
    common = total.common / total.filled
    if total.numbers >= (total.numbers + total.text) * (0.9 if common > 0.8 else 0.5):
        return "number"
    if total.dates >= 0.8 * total.filled:
        return "date"
    wordy = total.words >= total.filled * (5 if common >= 0.5 else 2.5)
    return "text" if wordy or total.repeated < 0.3 * total.filled else "category"


def _unusable(name: str, total: CellCounts, by_site: list[CellCounts], keep: bool) -> str | None:
    if not total.filled:
        return _BLANK
    if keep:
        return None
    if total.image_names:
        return _LOST_IMAGES
    short = _kind(total) == "text" and total.words < 2.5 * total.filled
    return _IDENTIFIER if short or is_named_identifier(name, total, by_site) else None


def _fit(
    name: str, total: CellCounts, stats: list[ColumnStats], rows: int, embedded: int | None
) -> encoders.AnyColumn | str:
    """Return how to encode a column, or why it cannot be."""
    counts = sum((Counter(site.counts) for site in stats), Counter[str]())
    if (kind := _kind(total)) == "text":
        if embedded:
            return encoders.EmbeddedColumn(name=name, size=embedded)
        return encoders.WordsColumn(name=name, weights=_rarities(counts, total.filled, rows))
    if kind == "category":
        if not counts or (len(counts) == 1 and counts.total() == rows):
            return _BLANK if counts else _RARE
        common = sorted(counts, key=lambda value: (-counts[value], value))[
            : summaries.MAX_CATEGORIES
        ]
        return encoders.CategoryColumn(name=name, values=sorted(common))
    moments = summaries.MeanVariance.total([site.moments for site in stats])
    if not 0 <= moments.variance < math.inf:
        raise InputError(f"The numbers in {name!r} are too large to scale.")
    incomplete = moments.count < rows
    if not moments.variance and not incomplete:
        return _BLANK
    # A long tail, as of incomes, would leave most rows with nearly the same score.
    skewed = kind == "number" and moments.variance > moments.mean**2 and moments.variance > 100
    if logarithmic := skewed and not any(site.negative for site in stats):
        moments = summaries.MeanVariance.total([site.log_moments for site in stats])
    scale = math.sqrt(moments.variance) or 1.0
    score: Any = {"name": name, "mean": moments.mean, "scale": scale, "marks_missing": incomplete}
    if kind == "number":
        return encoders.NumberColumn(**score, logarithmic=logarithmic)
    periods = [365.2425, 7.0] + ([] if all(site.whole for site in stats) else [1.0])
    return encoders.DateColumn(**score, day_first=total.day_order > 0, periods=periods)


def _rarities(counts: Counter[str], filled: int, rows: int) -> list[float]:
    """Return each bucket's inverse document frequency, for as many as suit the rows."""
    suited = max(32, min(2 * filled, _WORD_VALUES // rows, BUCKETS))
    frequencies = np.array([counts[str(bucket)] for bucket in range(BUCKETS)])
    folded = frequencies.reshape(-1, 2 ** int(math.log2(suited))).sum(0)
    weights: list[float] = np.log1p(filled / (folded + summaries.COMMON_ROWS)).round(3).tolist()
    return weights


def _left_out(left: dict[str, str], columns: list[str]) -> list[str]:
    remarks = []
    for reason in (_IDENTIFIER, _LEAK, _LOST_IMAGES, _RARE, _BLANK):
        names = [name for name in columns if left.get(name) == reason]
        if reason == _BLANK:  # an empty column without a name is only a trailing separator
            names = [name for name in names if not name.startswith(UNNAMED)]
        if names:
            undo = " data.keep would use them." if reason in (_IDENTIFIER, _LEAK) else ""
            remarks.append(f"Left out, as {reason}: {some(names, _SHOWN)}.{undo}")
    return remarks


def _inferred(used: dict[str, Kind], totals: dict[str, CellCounts]) -> list[str]:
    titles = {"number": "numbers", "category": "categories", "date": "dates", "text": "free text"}
    groups = {title: [n for n in used if used[n] == kind] for kind, title in titles.items()}
    read = "; ".join(f"{title}: {some(names, 6)}" for title, names in groups.items() if names)
    notes = [f"Read as {read}."]
    for name, kind in used.items():
        total = totals[name]
        if other := {"number": total.text, "date": total.filled - total.dates}.get(kind):
            notes.append(f"In {name!r}, {other:,} cell(s) are not {titles[kind]}: read as missing.")
        if kind == "date" and total.open_order:
            first = "day" if total.day_order > 0 else "month"
            notes.append(f"In {name!r}, dates that could be either have the {first} first.")
    return notes
