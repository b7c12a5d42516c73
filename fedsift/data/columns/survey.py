"""A site's side: summarise its own columns."""

import re
from collections import Counter
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from fedsift.core.evidence import NO_LABEL, Labels
from fedsift.core.wide_sum import DIGITS, to_digits
from fedsift.data.cells import Values, categories, folded
from fedsift.data.columns import summaries
from fedsift.data.columns.dates import day_order, days, is_order_open, look_like_dates
from fedsift.data.columns.encoders import Profile
from fedsift.data.columns.summaries import (
    COMMON_ROWS,
    CellCounts,
    ColumnStats,
    NumberSums,
    powers,
)
from fedsift.data.columns.words import BUCKETS, count_words, hashed_pieces, hashed_words
from fedsift.data.tables import Indices, Table

Texts = NDArray[np.object_]

_LARGEST_EXACT = 2**53  # past which floats no longer tell whole numbers apart

# Features take these values too, without being copies of the label.
_PLAIN_WORDS = {
    *("yes", "true", "false", "none", "other", "low", "medium", "high", "good", "bad", "normal"),
    *("positive", "negative", "neutral", "small", "large", "mild", "moderate", "severe"),
}


def summarise(
    table: Table, labels: Labels, classes: list[str], question: summaries.Question
) -> summaries.Summary:
    """Summarise one site's rows, given their single labels."""
    stats, sums, values, words = list[ColumnStats](), [], list[int](), []
    labelled, sizes = labels != NO_LABEL, question.sizes
    for name, kind in question.measure.items():
        found = ColumnStats()
        if kind == "text":
            words.append(_count_words(table.cells(name), question.all_words))
        elif kind == "category":
            common = _common(text := table.each(categories, name))
            values += [common.get(value, 0) for value in question.values[name]]
            found = _by_value(pd.factorize(text[labelled])[0], labels[labelled])
            found = _by_spelling(found, text[labelled], labels[labelled], classes)
        else:
            day_first = name in question.day_first
            numbers = (
                days(table.cells(name), day_first) if kind == "date" else table.numbers(name)[0]
            )
            found, wide = _measure(numbers, labels, len(classes))
            sums.append(to_digits(wide))
        stats.append(found)

    def stacked(rows: list[Any], *shape: int) -> torch.Tensor:
        return torch.from_numpy(np.array(rows, np.float32).reshape(len(rows), *shape))

    return summaries.Summary(
        rows=stacked([len(table), labelled.sum()]),
        cells=stacked([_count_cells(table, n) for n in question.look], len(CellCounts._fields)),
        profiles=stacked([profile(table, n, True) for n in question.look], len(Profile._fields)),
        stats=stacked(stats, len(ColumnStats._fields)),
        sums=stacked(sums, len(NumberSums._fields), DIGITS),
        values=stacked(values),
        words=stacked(words, 3, sizes.buckets),
    )


def profile(table: Table, name: str, coarse: bool) -> Profile:
    """What leaves a site is ``coarse``, so that it adds no equation on a few numbers."""
    if table.is_nested(name):
        return Profile(len(table), *[0] * 6)
    values, is_text = table.numbers(name)
    count, logs = int(np.isfinite(values).sum()), np.log(np.abs(values[np.abs(values) > 0]))
    sized = len(logs) * (len(logs) >= COMMON_ROWS or not coarse)
    mean, deviation = np.round([logs.mean(), logs.std()], 1) if sized else (0, 0)
    sums = sized * mean, sized * (mean**2 + deviation**2), sized * deviation**2
    return Profile(len(table), count + int(is_text.sum()), count, sized, *sums)


def common_categories(table: Table, columns: list[str]) -> summaries.Categories:
    """They are in the alphabet's order, which says nothing of their counts."""
    return summaries.Categories({n: sorted(_common(table.each(categories, n))) for n in columns})


def _common(text: Texts) -> dict[str, int]:
    counts = {value: n for value, n in Counter(text).items() if value and n >= COMMON_ROWS}
    return dict(Counter(dict(sorted(counts.items()))).most_common(summaries.MAX_CATEGORIES))


def _count_words(cells: pd.Series, all_words: bool) -> list[Values]:
    rows = (hashed_words(cells, BUCKETS) if all_words else hashed_pieces(cells)).sum(0)
    rows = rows * (rows >= COMMON_ROWS) if all_words else rows
    return [rows, rows > 0, rows == 1]


def _count_cells(table: Table, name: str) -> CellCounts:
    if table.is_nested(name):
        return CellCounts()
    values, is_text = table.numbers(name)
    more: dict[str, Any] = {}
    if is_text.any() or (np.abs(values) >= _LARGEST_EXACT).any():
        counts = np.array([*Counter(filter(None, table.each(categories, name))).values()], int)
    else:
        counts = np.unique(values[np.isfinite(values)], return_counts=True)[1]
    if is_text.any():
        more = {"text": int(is_text.sum()), "words": int(table.each(count_words, name).sum())}
        more |= {"image_names": table.names_images(name)}
        dated = table.each(look_like_dates, name).any()
        if dated and (dates := int(np.isfinite(days(cells := table.cells(name))).sum())):
            more |= {"dates": dates, "day_order": day_order(cells)}
            more |= {"open_order": is_order_open(cells)}
    return CellCounts(
        varied=len(counts) > summaries.FEW_VALUES,
        filled=int(counts.sum()),
        distinct=len(counts),
        repeated=int(counts[counts > 1].sum()),
        common=int(counts[counts >= COMMON_ROWS].sum()),
        numbers=int(np.isfinite(values).sum()),
        fractions=int((values % 1 > 0).sum()),
        **more,
    )


def _measure(values: Values, labels: Labels, classes: int) -> tuple[ColumnStats, NumberSums]:
    known, labelled = values[np.isfinite(values)], labels != NO_LABEL
    if (np.abs(known) > summaries.LARGEST_VALUE).any():
        return ColumnStats(too_large=1), NumberSums._make([Fraction()] * len(NumberSums._fields))
    digits = np.log10(np.abs(known).clip(min=1)).astype(int) + 1
    stats = _by_code(values[labelled], labels[labelled], classes)._replace(
        negative=bool((known < 0).any()),
        fractional=(known != known.round()).any(),
        unordered=bool((known[1:] <= known[:-1]).any()),
        uneven=(digits < 7).any() or (digits != digits[:1]).any(),
        exact=len(known) * (len(known) >= COMMON_ROWS),
        rounded=len(known) * (len(known) < COMMON_ROWS),
    )
    both = labelled & np.isfinite(values)
    rest = len(known) * (len(known) - 1) // 2, *_spread(values[both], labels[both])
    return stats, NumberSums(*powers(known), *powers(np.arcsinh(known)), *map(Fraction, rest))


def _mixed(groups: Indices, labels: Labels) -> float:
    """Return how many rows are expected to differ in label from another row of their group."""
    classes = labels.max() + 1
    pairs, counts = np.unique(groups * classes + labels, return_counts=True)
    sizes = np.bincount(groups)[pairs // classes]
    return float((counts * (sizes - counts) / (sizes - 1)).sum())


def _by_value(groups: Indices, labels: Labels) -> ColumnStats:
    shared = np.bincount(groups)[groups] > 1
    if not shared.any():
        return ColumnStats()
    groups, labels = groups[shared], labels[shared]
    return ColumnStats(len(groups), _mixed(groups, labels), _mixed(groups * 0, labels))


def _by_code(values: Values, labels: Labels, classes: int) -> ColumnStats:
    """Few distinct numbers are compared as codes. Of many, only their being there is."""
    groups, distinct = pd.factorize(values, use_na_sentinel=False)
    few = len(distinct) <= max(summaries.FEW_VALUES, 3 * classes)
    return _by_value(groups if few else np.isfinite(values).astype(np.int64), labels)


def _spread(values: Values, labels: Labels) -> tuple[float, float]:
    """Return the sum of squares within classes, and its value by chance."""
    counts = np.bincount(labels)
    if (free := len(values) - np.count_nonzero(counts)) < COMMON_ROWS:
        return 0, 0
    means = np.bincount(labels, values) / counts.clip(min=1)
    return float(np.square(values - means[labels]).sum()), float(free * values.var(ddof=1))


def _by_spelling(
    stats: ColumnStats, text: Texts, labels: Labels, classes: list[str]
) -> ColumnStats:
    places = {
        word: place
        for place, word in enumerate(map(folded, classes))
        if len(word) > 2 and not word.isdecimal() and word not in _PLAIN_WORDS
    }
    if not places or not len(text):
        return stats
    words = "|".join(map(re.escape, sorted(places, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![^\W\d_])(?:{words})(?![^\W\d_])")
    codes, distinct = pd.factorize(text)
    found = [places[match[0]] if (match := pattern.search(v)) else NO_LABEL for v in distinct]
    spelled = np.array(found)[codes]
    spelled, labels = spelled[spelled != NO_LABEL], labels[spelled != NO_LABEL]
    by_name, by_label = (np.bincount(part, minlength=len(classes)) for part in (spelled, labels))
    chance = len(labels) - float(by_name @ by_label) / max(1, len(labels))
    wrong = float((spelled != labels).sum())
    return stats._replace(spelling=len(labels), misspelled=wrong, misspelled_by_chance=chance)
