"""The server's side: from the sites' summaries to one encoder."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Protocol

import numpy as np

from fedsift.core.errors import InputError, some
from fedsift.core.notes import add_note, add_notes
from fedsift.data.cells import YES_NO, Values
from fedsift.data.columns import encoders, summaries
from fedsift.data.columns.encoders import Profile
from fedsift.data.columns.leakage import gives_label_away, is_counter, is_named_identifier
from fedsift.data.columns.matrices import sizes_differ
from fedsift.data.columns.summaries import (
    CellCounts,
    ColumnStats,
    Kind,
    NumberSums,
    Question,
)
from fedsift.data.columns.vectors import parts
from fedsift.data.layout import UNNAMED

_IDENTIFIER = "identifiers"
_LEAK = "they give the label away"
_BLANK = "empty, constant or nested"
_RARE = f"no value has {summaries.COMMON_ROWS} rows at any site"
_LOST_IMAGES = "they name images that are neither beside the table nor in the working directory"
_WORD_VALUES = 2**26  # bounds rows × buckets
_LEAST_BUCKETS, _MOST_BUCKETS = 32, 4096
_SHOWN = 30


class Sites(Protocol):
    """Each method is one exchange with every site."""

    def summary(self, question: Question) -> summaries.Summary:
        """Return the total."""

    def categories(self, columns: list[str]) -> dict[str, list[str]]:
        """Return those that are common at some site."""


@dataclass(frozen=True)
class Choices:
    keep: Collection[str] = ()  # the columns to use even if they look like identifiers or leaks
    embedded: int | None = None  # the width of a frozen text encoder
    all_words: bool = False  # see ``data.words``
    least_rows: int = 3  # of a bucket of words
    grouped: bool = False  # whether ``data.group`` is set
    vectors: Mapping[str, int] = field(default_factory=dict)  # see `TableEncoder`
    scale: str = "auto"  # ``data.scale``
    dates: str | None = None  # ``data.dates``


def agree(sites: Sites, columns: list[str], choices: Choices) -> encoders.TableEncoder:
    """Return the encoder. Notes say what is left out, and why."""
    first = sites.summary(Question(look=columns))
    vectors = {name: parts(name, length) for name, length in choices.vectors.items()}
    keep = {*choices.keep, *chain(*vectors.values())}
    totals = dict(zip(columns, map(CellCounts._make, first.cells.long().tolist()), strict=True))
    if choices.dates == "day-first":
        totals = {name: t._replace(day_order=t.day_order or 1) for name, t in totals.items()}
    profiles = dict(zip(columns, map(Profile._make, first.profiles.tolist()), strict=True))
    rows, labelled = first.rows.long().tolist()
    left = {n: reason for n in columns if (reason := _unusable(n, totals[n], n in keep))}
    if "lead_time" in columns and (lost := [n for n in left if left[n] == _LOST_IMAGES]):
        raise InputError(
            f"The images that {lost[0]!r} names were not found. Copy Label Studio's upload folder "
            "beside its export, or leave that column out with data.drop."
        )
    kinds = {name: _kind(totals[name]) for name in columns if name not in left}
    day_first = [name for name in kinds if kinds[name] == "date" and totals[name].day_order > 0]
    question = Question(measure=kinds, day_first=day_first, all_words=choices.all_words)
    if categorical := question.of_kind("category"):
        question.values = sites.categories(categorical)
    if choices.embedded:  # no word need be counted
        question.measure = {name: kind for name, kind in kinds.items() if kind != "text"}

    second = sites.summary(question)
    stats = dict(zip(question.measure, map(ColumnStats._make, second.stats.tolist()), strict=True))
    sums = dict(zip(question.of_kind("number", "date"), second.number_sums(), strict=True))
    words = dict(zip(question.of_kind("text"), second.words.numpy(), strict=True))
    counts = iter(second.values.long().tolist())
    fitted: dict[str, encoders.AnyColumn] = {}
    for name, kind in kinds.items():
        column: encoders.AnyColumn | str
        if kind == "category":
            column = _categories(
                name, {value: next(counts) for value in question.values[name]}, rows
            )
        elif kind == "text" and choices.embedded:
            column = encoders.EmbeddedColumn(name=name, size=choices.embedded)
        elif kind == "text":
            column = _words(name, words[name], totals[name].filled, rows, choices)
        else:
            column = _numbers(name, totals[name], stats[name], sums[name], rows)
        if (
            kind == "number"
            and name not in keep
            and is_counter(totals[name], stats[name], sums[name])
        ):
            left[name] = _IDENTIFIER
        elif isinstance(column, str):
            left[name] = column
        else:
            fitted[name] = column
    unsure = [name for name in fitted if name in stats and name not in keep]
    leaks = [name for name in unsure if gives_label_away(stats[name], sums.get(name), labelled)]
    if 2 * len(leaks) <= len(fitted) or len(leaks) < min(3, len(fitted)):
        left |= dict.fromkeys(leaks, _LEAK)
    else:  # the classes are simply far apart
        add_note(f"Kept, though each decides the label alone: {some(leaks)}.")

    used = {name: kinds[name] for name in fitted if name not in left}
    remarks = _left_out(left, columns)
    if not used:
        raise InputError(" ".join(["No column is left to learn from.", *remarks]))
    add_notes(_inferred(used, totals, vectors, choices) + remarks)
    for name in used:
        if getattr(fitted[name], "merged", None):
            add_note(f"In {name!r}, the spellings of yes and no are read as two categories.")
    for names in vectors.values():
        sizes = np.array([(p.rows, p.sized, p.logs) for p in map(profiles.__getitem__, names)]).T
        if choices.scale == "common" or (choices.scale == "auto" and not sizes_differ(*sizes)):
            fitted |= _on_one_scale([n for n in names if n in used], stats, sums, rows)
    identifiers = [name for name in left if left[name] == _IDENTIFIER and not choices.grouped]
    for name in [name for name in identifiers if 2 * totals[name].repeated > totals[name].filled]:
        add_note(
            f"The identifier {name!r} repeats. If its rows belong together, set data.group={name}, "
            "or they will vouch for each other's labels and flatter the test accuracy."
        )
    about: Any = {"vectors": choices.vectors, "profiles": profiles}
    return encoders.TableEncoder(columns=[fitted[name] for name in used], **about)


def number_columns(sites: Sites, names: list[str]) -> list[encoders.NumberColumn]:
    """Return how to scale each column of a matrix, as that of a table would be."""
    total = sites.summary(Question(measure=dict.fromkeys(names, "number")))
    stats, columns = map(ColumnStats._make, total.stats.tolist()), []
    for name, own, sums in zip(names, stats, total.number_sums(), strict=True):
        column = _numbers(name, CellCounts(filled=1, numbers=1), own, sums, rows=0)
        if not isinstance(column, encoders.NumberColumn):  # a constant keeps its place
            mean = sums.moments(own)[0]
            column = encoders.NumberColumn(name=name, mean=mean, scale=1, marks_missing=False)
        columns.append(column)
    return columns


def _on_one_scale(
    names: list[str], stats: dict[str, ColumnStats], sums: dict[str, NumberSums], rows: int
) -> dict[str, encoders.NumberColumn]:
    """Centre a vector's parts, and scale them alike. The first marks a missing vector."""
    moments = {name: sums[name].moments(stats[name]) for name in names}
    scale = math.sqrt(sum(variance for _, variance in moments.values()) / max(len(names), 1)) or 1
    marked = [name for name in names[:1] if stats[name].exact + stats[name].rounded < rows]
    return {
        name: encoders.NumberColumn(name=name, mean=mean, scale=scale, marks_missing=name in marked)
        for name, (mean, _) in moments.items()
    }


def _kind(total: CellCounts) -> Kind:
    common = total.common / total.filled
    if total.numbers >= (total.numbers + total.text) * (0.9 if common > 0.8 else 0.5):
        return "number"
    if total.dates >= 0.8 * total.filled:
        return "date"
    wordy = total.words >= total.filled * (5 if common >= 0.5 else 2.5)
    return "text" if wordy or total.repeated < 0.3 * total.filled else "category"


def _unusable(name: str, total: CellCounts, keep: bool) -> str | None:
    if not total.filled:
        return _BLANK
    if keep:
        return None
    if total.image_names:
        return _LOST_IMAGES
    short = _kind(total) == "text" and total.words < 2.5 * total.filled
    return _IDENTIFIER if short or is_named_identifier(name, total) else None


# Each of these returns how to encode a column, or why it cannot be.


def _categories(name: str, counts: dict[str, int], rows: int) -> encoders.AnyColumn | str:
    if not counts or [*counts.values()] == [rows]:
        return _BLANK if counts else _RARE
    merged = {}
    if len(counts) > 2 and counts.keys() <= YES_NO.keys():
        merged = {word: YES_NO[word] for word in counts}
        counts = {m: sum(counts[w] for w in counts if merged[w] == m) for m in ("no", "yes")}
    common = sorted(counts, key=lambda value: (-counts[value], value))[: summaries.MAX_CATEGORIES]
    rows_of = [counts[value] for value in sorted(common)]
    return encoders.CategoryColumn(name=name, values=sorted(common), counts=rows_of, merged=merged)


def _numbers(
    name: str, total: CellCounts, stats: ColumnStats, sums: NumberSums, rows: int
) -> encoders.AnyColumn | str:
    if stats.too_large:
        raise InputError(f"The numbers in {name!r} are too large to scale.")
    (mean, variance), incomplete = sums.moments(stats), stats.exact + stats.rounded < rows
    if not variance and not incomplete:
        return _BLANK
    # A long tail, as of incomes, would leave most rows with nearly the same score.
    skewed = (kind := _kind(total)) == "number" and variance > mean**2 and variance > 100
    if logarithmic := skewed and not stats.negative:
        mean, variance = sums.moments(stats, logarithmic)
    scale = math.sqrt(variance) or 1.0
    score: Any = {"name": name, "mean": mean, "scale": scale, "marks_missing": incomplete}
    if kind == "number":
        return encoders.NumberColumn(**score, logarithmic=logarithmic)
    periods = [365.2425, 7.0] + ([1.0] if stats.fractional else [])
    return encoders.DateColumn(**score, day_first=total.day_order > 0, periods=periods)


def _words(
    name: str, totals: Values, filled: int, rows: int, choices: Choices
) -> encoders.AnyColumn:
    """Weigh each bucket by its inverse document frequency, and keep as many as suit the rows."""

    def rarities(counts: Values) -> Any:
        return np.log1p(filled / (counts + summaries.COMMON_ROWS)).round(3).tolist()

    (counts, sites, with_one), most = totals, max(_LEAST_BUCKETS, _WORD_VALUES // rows)
    if choices.all_words:
        width = 2 ** int(math.log2(max(_LEAST_BUCKETS, min(2 * filled, most, len(counts)))))
        return encoders.WordsColumn(name=name, weights=rarities(counts.reshape(-1, width).sum(0)))
    # Of two sites, one could take its own rows from a bucket's sums, and be left with a single row.
    common = np.flatnonzero((counts >= choices.least_rows) & ((sites > 2) | (with_one == 0)))
    if not len(common):  # so few buckets are each shared by many rows
        return encoders.WordsColumn(name=name, weights=[1] * _LEAST_BUCKETS)
    words_first = np.lexsort((-counts[common], common >= len(counts) // 2))
    kept = np.sort(common[words_first[: min(most, _MOST_BUCKETS)]])
    weights = rarities(counts[kept])
    return encoders.CommonWordsColumn(name=name, weights=weights, buckets=kept.tolist())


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


def _inferred(
    used: dict[str, Kind],
    totals: dict[str, CellCounts],
    vectors: dict[str, list[str]],
    choices: Choices,
) -> list[str]:
    titles = {"number": "numbers", "category": "categories", "date": "dates", "text": "free text"}
    plain = [name for name in used if name.rpartition("[")[0] not in vectors]
    groups = {title: [n for n in plain if used[n] == kind] for kind, title in titles.items()}
    groups["vectors"] = [f"{name} ({len(names):,} numbers)" for name, names in vectors.items()]
    read = "; ".join(f"{title}: {some(names, 6)}" for title, names in groups.items() if names)
    notes = [f"Read as {read}."]
    for name, kind in used.items():
        total = totals[name]
        if other := {"number": total.text, "date": total.filled - total.dates}.get(kind):
            notes.append(f"In {name!r}, {other:,} cell(s) are not {titles[kind]}: read as missing.")
        if kind == "date" and total.open_order and not choices.dates:
            first = "day" if total.day_order > 0 else "month"
            notes.append(f"In {name!r}, dates that could be either have the {first} first.")
            notes[-1] += "" if total.day_order else " data.dates=day-first reads them otherwise."
    return notes
