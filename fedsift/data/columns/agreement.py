"""The server's side of the agreement on columns: from the sites' summaries to one encoder."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Protocol

import numpy as np

from fedsift.core.errors import InputError, some
from fedsift.core.notes import add_note, add_notes
from fedsift.data.array_types import Values
from fedsift.data.cells import YES_NO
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
from fedsift.data.columns.vectors import part_names
from fedsift.data.layout import UNNAMED

# The reasons to leave a column out. Each completes the sentence "Left out, as ...".
_IDENTIFIER = "identifiers"
_LEAK = "they give the label away"
_BLANK = "empty, constant or nested"
_RARE = f"no value has {summaries.COMMON_ROWS} rows at any site"
_LOST_IMAGES = "they name images that are neither beside the table nor in the working directory"

_MAX_WORD_CELLS = 2**26  # rows × buckets
_MIN_BUCKETS = 32
_MAX_BUCKETS = 4096
_MAX_NAMES_IN_NOTE = 30
_WORDS_IN_TEXT = 2.5  # the mean number of words in a cell, from which a column is free text
_DAYS_IN_YEAR = 365.2425
_KIND_TITLES = {"number": "numbers", "category": "categories", "date": "dates", "text": "free text"}

_ColumnOrReason = encoders.AnyColumn | str
"""How to encode a column, or the reason to leave it out."""


class ColumnQueries(Protocol):
    """The sites, as `agree` sees them. Each method is one exchange with every site."""

    def summary(self, question: Question) -> summaries.ColumnSummary:
        """Return the sum of the sites' answers."""

    def categories(self, columns: list[str]) -> dict[str, list[str]]:
        """Return, by column, the categories that are common at some site."""


@dataclass(frozen=True)
class Choices:
    """The user's settings that bear on how columns are read."""

    keep: Collection[str] = ()  # the columns to use even if they look like identifiers or leaks
    embedded: int | None = None  # the width of a frozen text encoder
    all_words: bool = False  # see ``data.words``
    least_rows: int = 3  # the minimum for a bucket of words to be used
    grouped: bool = False  # whether ``data.group`` is set
    vectors: Mapping[str, int] = field(default_factory=dict)  # see `TableEncoder`
    scale: str = "auto"  # ``data.scale``
    dates: str | None = None  # ``data.dates``


@dataclass(frozen=True)
class _Counts:
    """The totals of the first exchange, from which each column's kind follows."""

    rows: int
    labelled_rows: int
    cells: dict[str, CellCounts]
    profiles: dict[str, Profile]


@dataclass(frozen=True)
class _Measurements:
    """The totals of the second exchange, by column. Each has the kinds that it applies to."""

    stats: dict[str, ColumnStats]
    sums: dict[str, NumberSums]
    words: dict[str, Values]  # 3 × buckets, as in `ColumnSummary.words`
    categories: dict[str, dict[str, int]]  # the rows of each common value


def agree(sites: ColumnQueries, columns: list[str], choices: Choices) -> encoders.TableEncoder:
    """Return the encoder for all sites' tables. Notes say what is left out, and why.

    The sites first count their cells, which settles each column's kind. They then measure each
    column as that kind, which gives its scale, its categories or its words.

    Raises:
        InputError: If no column is usable, or one cannot be encoded.
    """
    vectors = {name: part_names(name, length) for name, length in choices.vectors.items()}
    always_used = {*choices.keep, *chain(*vectors.values())}

    counts = _count(sites, columns, choices)
    left_out = _unusable_columns(counts.cells, always_used)
    kinds = {name: _kind(counts.cells[name]) for name in columns if name not in left_out}

    measured = _measure(sites, kinds, counts, choices)
    fitted: dict[str, encoders.AnyColumn] = {}
    for name, kind in kinds.items():
        column = _fit(name, kind, counts, measured, choices)
        if name not in always_used and _is_serial_number(name, kind, counts, measured):
            left_out[name] = _IDENTIFIER
        elif isinstance(column, str):
            left_out[name] = column
        else:
            fitted[name] = column
    for name in _leaks(fitted, always_used, measured, counts.labelled_rows):
        left_out[name] = _LEAK
        del fitted[name]

    left_out_notes = _left_out_notes(left_out, columns)
    if not fitted:
        raise InputError(" ".join(["No column is left to learn from.", *left_out_notes]))
    used_kinds = {name: kinds[name] for name in fitted}
    add_note(_kinds_note(used_kinds, vectors))
    add_notes(_reading_notes(used_kinds, counts.cells, choices))
    add_notes(left_out_notes)
    for name, column in fitted.items():
        if isinstance(column, encoders.CategoryColumn) and column.merged:
            add_note(f"In {name!r}, the spellings of yes and no are read as two categories.")
    if not choices.grouped:
        _note_repeated_identifiers(left_out, counts.cells)

    for parts in vectors.values():
        if _shares_one_scale([counts.profiles[name] for name in parts], choices.scale):
            used_parts = [name for name in parts if name in fitted]
            fitted.update(_on_one_scale(used_parts, measured, counts.rows))
    return encoders.TableEncoder(
        columns=list(fitted.values()), vectors=dict(choices.vectors), profiles=counts.profiles
    )


def number_columns(sites: ColumnQueries, names: list[str]) -> list[encoders.NumberColumn]:
    """Return how to scale each column of a matrix, as that of a table would be."""
    total = sites.summary(Question(measure=dict.fromkeys(names, "number")))
    all_stats = map(ColumnStats._make, total.stats.tolist())
    only_numbers = CellCounts(filled=1, numbers=1)
    columns = []
    for name, stats, sums in zip(names, all_stats, total.number_sums(), strict=True):
        column = _fit_numbers(name, only_numbers, stats, sums, rows=0)
        if not isinstance(column, encoders.NumberColumn):  # a constant keeps its place
            mean, _ = sums.moments(stats)
            column = encoders.NumberColumn(name=name, mean=mean, scale=1, marks_missing=False)
        columns.append(column)
    return columns


# The first exchange: each column's kind


def _count(sites: ColumnQueries, columns: list[str], choices: Choices) -> _Counts:
    total = sites.summary(Question(look=columns))
    cells = dict(zip(columns, map(CellCounts._make, total.cells.long().tolist()), strict=True))
    if choices.dates == "day-first":
        for name, counts in cells.items():
            cells[name] = counts._replace(day_order=counts.day_order or 1)
    profiles = dict(zip(columns, map(Profile._make, total.profiles.tolist()), strict=True))
    rows, labelled_rows = total.rows.long().tolist()
    return _Counts(rows, labelled_rows, cells, profiles)


def _unusable_columns(cells: dict[str, CellCounts], always_used: Collection[str]) -> dict[str, str]:
    """Return the columns that their counts alone rule out, each with its reason."""
    reasons = {}
    for name, counts in cells.items():
        reason = _why_unusable(name, counts, name in always_used)
        if reason:
            reasons[name] = reason

    lost_images = [name for name, reason in reasons.items() if reason == _LOST_IMAGES]
    is_from_label_studio = "lead_time" in cells
    if lost_images and is_from_label_studio:
        raise InputError(
            f"The images that {lost_images[0]!r} names were not found. Copy Label Studio's upload "
            "folder beside its export, or leave that column out with data.drop."
        )
    return reasons


def _kind(cells: CellCounts) -> Kind:
    """Infer a column's kind. Values that recur often speak for categories."""
    common_share = cells.common / cells.filled
    min_number_share = 0.9 if common_share > 0.8 else 0.5
    if cells.numbers >= (cells.numbers + cells.text) * min_number_share:
        return "number"
    if cells.dates >= 0.8 * cells.filled:
        return "date"
    min_words = 2 * _WORDS_IN_TEXT if common_share >= 0.5 else _WORDS_IN_TEXT
    is_wordy = cells.words >= cells.filled * min_words
    rarely_repeats = cells.repeated < 0.3 * cells.filled
    return "text" if is_wordy or rarely_repeats else "category"


def _why_unusable(name: str, cells: CellCounts, always_used: bool) -> str | None:
    if not cells.filled:
        return _BLANK
    if always_used:
        return None
    if cells.image_names:
        return _LOST_IMAGES
    is_short_text = _kind(cells) == "text" and cells.words < _WORDS_IN_TEXT * cells.filled
    if is_short_text or is_named_identifier(name, cells):
        return _IDENTIFIER
    return None


# The second exchange: how to encode each column


def _measure(
    sites: ColumnQueries, kinds: dict[str, Kind], counts: _Counts, choices: Choices
) -> _Measurements:
    dates = [name for name, kind in kinds.items() if kind == "date"]
    day_first = [name for name in dates if counts.cells[name].day_order > 0]
    question = Question(measure=kinds, day_first=day_first, all_words=choices.all_words)
    categorical = question.of_kind("category")
    if categorical:
        question.values = sites.categories(categorical)
    if choices.embedded:  # no word need be counted
        question.measure = {name: kind for name, kind in kinds.items() if kind != "text"}

    total = sites.summary(question)
    value_rows = iter(total.values.long().tolist())  # column after column
    categories = {}
    for name in categorical:
        categories[name] = {value: next(value_rows) for value in question.values[name]}
    stats = map(ColumnStats._make, total.stats.tolist())
    return _Measurements(
        stats=dict(zip(question.measure, stats, strict=True)),
        sums=dict(zip(question.of_kind("number", "date"), total.number_sums(), strict=True)),
        words=dict(zip(question.of_kind("text"), total.words.numpy(), strict=True)),
        categories=categories,
    )


def _fit(
    name: str, kind: Kind, counts: _Counts, measured: _Measurements, choices: Choices
) -> _ColumnOrReason:
    cells = counts.cells[name]
    if kind == "category":
        return _fit_categories(name, measured.categories[name], counts.rows)
    if kind == "text" and choices.embedded:
        return encoders.EmbeddedColumn(name=name, size=choices.embedded)
    if kind == "text":
        return _fit_words(name, measured.words[name], cells.filled, counts.rows, choices)
    return _fit_numbers(name, cells, measured.stats[name], measured.sums[name], counts.rows)


def _is_serial_number(name: str, kind: Kind, counts: _Counts, measured: _Measurements) -> bool:
    if kind != "number":
        return False
    return is_counter(counts.cells[name], measured.stats[name], measured.sums[name])


def _fit_categories(name: str, counts: dict[str, int], rows: int) -> _ColumnOrReason:
    if not counts:
        return _RARE
    if list(counts.values()) == [rows]:
        return _BLANK

    merged = {}
    if len(counts) > 2 and counts.keys() <= YES_NO.keys():
        merged = {word: YES_NO[word] for word in counts}
        merged_counts = {"no": 0, "yes": 0}
        for word, meaning in merged.items():
            merged_counts[meaning] += counts[word]
        counts = merged_counts

    commonest_first = sorted(counts, key=lambda value: (-counts[value], value))
    values = sorted(commonest_first[: summaries.MAX_CATEGORIES])
    value_rows = [counts[value] for value in values]
    return encoders.CategoryColumn(name=name, values=values, counts=value_rows, merged=merged)


def _fit_numbers(
    name: str, cells: CellCounts, stats: ColumnStats, sums: NumberSums, rows: int
) -> _ColumnOrReason:
    """Fit a column of numbers, or of dates, which are measured in days."""
    if stats.too_large:
        raise InputError(f"The numbers in {name!r} are too large to scale.")
    mean, variance = sums.moments(stats)
    has_missing = stats.number_count < rows
    if not variance and not has_missing:
        return _BLANK

    if _kind(cells) != "number":
        periods = [_DAYS_IN_YEAR, 7.0]
        if stats.fractional:  # the dates have times of day
            periods.append(1.0)
        return encoders.DateColumn(
            name=name,
            mean=mean,
            scale=math.sqrt(variance) or 1.0,
            marks_missing=has_missing,
            day_first=cells.day_order > 0,
            periods=periods,
        )

    # A long tail, as of incomes, would leave most rows with nearly the same score.
    is_skewed = variance > mean**2 and variance > 100
    logarithmic = is_skewed and not stats.negative
    if logarithmic:
        mean, variance = sums.moments(stats, logarithmic=True)
    return encoders.NumberColumn(
        name=name,
        mean=mean,
        scale=math.sqrt(variance) or 1.0,
        marks_missing=has_missing,
        logarithmic=logarithmic,
    )


def _fit_words(
    name: str, totals: Values, filled: int, rows: int, choices: Choices
) -> encoders.AnyColumn:
    """Weigh each bucket by its inverse document frequency, and keep as many as suit the rows."""
    bucket_rows, sites_with_rows, sites_with_one_row = totals
    bucket_count = len(bucket_rows)
    affordable = max(_MIN_BUCKETS, _MAX_WORD_CELLS // rows)
    if choices.all_words:
        max_width = max(_MIN_BUCKETS, min(2 * filled, affordable, bucket_count))
        width = 2 ** int(math.log2(max_width))
        folded_rows = bucket_rows.reshape(-1, width).sum(0)
        return encoders.WordsColumn(name=name, weights=_inverse_frequencies(folded_rows, filled))

    # Of two sites, one could take its own rows from a bucket's sums, and be left with a single row.
    hides_single_rows = (sites_with_rows > 2) | (sites_with_one_row == 0)
    common = np.flatnonzero((bucket_rows >= choices.least_rows) & hides_single_rows)
    if not len(common):  # fall back on so few buckets that many rows share each
        return encoders.WordsColumn(name=name, weights=[1] * _MIN_BUCKETS)

    # Prefer whole words to pieces of words, and then the buckets with more rows.
    is_piece = common >= bucket_count // 2
    ranking = np.lexsort((-bucket_rows[common], is_piece))
    buckets = np.sort(common[ranking[: min(affordable, _MAX_BUCKETS)]])
    weights = _inverse_frequencies(bucket_rows[buckets], filled)
    return encoders.CommonWordsColumn(name=name, weights=weights, buckets=buckets.tolist())


def _inverse_frequencies(bucket_rows: Values, filled: int) -> list[float]:
    """Return each bucket's weight, given its rows and the column's number of ``filled`` cells."""
    rarity = filled / (bucket_rows + summaries.COMMON_ROWS)
    weights: list[float] = np.log1p(rarity).round(3).tolist()
    return weights


def _leaks(
    fitted: Collection[str], always_used: Collection[str], measured: _Measurements, labelled: int
) -> list[str]:
    """Return the columns to leave out because they give the label away.

    If most columns seem to, the classes are simply far apart, and none is left out.
    """
    checked = [name for name in fitted if name in measured.stats and name not in always_used]
    leaks = [
        name
        for name in checked
        if gives_label_away(measured.stats[name], measured.sums.get(name), labelled)
    ]
    if 2 * len(leaks) <= len(fitted) or len(leaks) < min(3, len(fitted)):
        return leaks
    add_note(f"Kept, though each decides the label alone: {some(leaks)}.")
    return []


def _shares_one_scale(parts: list[Profile], scale: str) -> bool:
    """Say whether a vector's parts are to be scaled alike, given ``data.scale``."""
    if scale != "auto":
        return scale == "common"
    rows, nonzero, logs = np.array([(part.rows, part.nonzero, part.logs) for part in parts]).T
    return not sizes_differ(rows, nonzero, logs)


def _on_one_scale(
    parts: list[str], measured: _Measurements, rows: int
) -> dict[str, encoders.NumberColumn]:
    """Centre a vector's parts, and scale them alike. The first marks a missing vector."""
    moments = {name: measured.sums[name].moments(measured.stats[name]) for name in parts}
    mean_variance = sum(variance for _, variance in moments.values()) / max(len(parts), 1)
    scale = math.sqrt(mean_variance) or 1
    columns = {}
    for name, (mean, _) in moments.items():
        marks_missing = name == parts[0] and measured.stats[name].number_count < rows
        columns[name] = encoders.NumberColumn(
            name=name, mean=mean, scale=scale, marks_missing=marks_missing
        )
    return columns


# Notes for the user


def _left_out_notes(left_out: dict[str, str], columns: list[str]) -> list[str]:
    notes = []
    for reason in (_IDENTIFIER, _LEAK, _LOST_IMAGES, _RARE, _BLANK):
        names = [name for name in columns if left_out.get(name) == reason]
        if reason == _BLANK:  # an empty column without a name is only a trailing separator
            names = [name for name in names if not name.startswith(UNNAMED)]
        if names:
            remedy = " data.keep would use them." if reason in (_IDENTIFIER, _LEAK) else ""
            notes.append(f"Left out, as {reason}: {some(names, _MAX_NAMES_IN_NOTE)}.{remedy}")
    return notes


def _kinds_note(kinds: dict[str, Kind], vectors: dict[str, list[str]]) -> str:
    """Say which columns are read as which kind."""
    outside_vectors = [name for name in kinds if name.rpartition("[")[0] not in vectors]
    groups = {}
    for kind, title in _KIND_TITLES.items():
        groups[title] = [name for name in outside_vectors if kinds[name] == kind]
    groups["vectors"] = [f"{name} ({len(parts):,} numbers)" for name, parts in vectors.items()]
    listing = "; ".join(f"{title}: {some(names, 6)}" for title, names in groups.items() if names)
    return f"Read as {listing}."


def _reading_notes(
    kinds: dict[str, Kind], cells: dict[str, CellCounts], choices: Choices
) -> list[str]:
    """Point out the cells that do not fit their column's kind, and dates of uncertain order."""
    notes = []
    for name, kind in kinds.items():
        counts = cells[name]
        misfits = 0
        if kind == "number":
            misfits = counts.text
        elif kind == "date":
            misfits = counts.filled - counts.dates
        if misfits:
            title = _KIND_TITLES[kind]
            notes.append(f"In {name!r}, {misfits:,} cell(s) are not {title}: read as missing.")

        if kind == "date" and counts.open_order and not choices.dates:
            first = "day" if counts.day_order > 0 else "month"
            note = f"In {name!r}, dates that could be either have the {first} first."
            if not counts.day_order:
                note += " data.dates=day-first reads them otherwise."
            notes.append(note)
    return notes


def _note_repeated_identifiers(left_out: dict[str, str], cells: dict[str, CellCounts]) -> None:
    for name, reason in left_out.items():
        if reason == _IDENTIFIER and 2 * cells[name].repeated > cells[name].filled:
            add_note(
                f"The identifier {name!r} repeats. If its rows belong together, set "
                f"data.group={name}, or they will vouch for each other's labels and flatter the "
                "test accuracy."
            )
