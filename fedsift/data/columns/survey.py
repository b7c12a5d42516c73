"""A site's side of the agreement on columns: summarise its rows for the server."""

import re
from collections import Counter
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from fedsift.core.arrays import Indices
from fedsift.core.evidence import NO_LABEL, Labels
from fedsift.core.wide_sum import DIGITS, to_digits
from fedsift.data.array_types import Values
from fedsift.data.cells import as_categories, folded
from fedsift.data.columns import summaries
from fedsift.data.columns.dates import as_days, day_order, is_order_open, look_like_dates
from fedsift.data.columns.encoders import Profile
from fedsift.data.columns.summaries import (
    COMMON_ROWS,
    CellCounts,
    ColumnStats,
    NumberSums,
    power_sums,
)
from fedsift.data.columns.words import BUCKETS, count_words, hashed_pieces, hashed_words
from fedsift.data.tables import Table

Texts = NDArray[np.object_]

_LARGEST_EXACT = 2**53  # past which floats no longer tell whole numbers apart

# Features take these values too, without being copies of the label.
_PLAIN_WORDS = {
    *("yes", "true", "false", "none", "other", "low", "medium", "high", "good", "bad", "normal"),
    *("positive", "negative", "neutral", "small", "large", "mild", "moderate", "severe"),
}


def summarise(
    table: Table, labels: Labels, classes: list[str], question: summaries.Question
) -> summaries.ColumnSummary:
    """Answer the server's question about one site's columns.

    Args:
        table: The site's n training rows.
        labels: Their n single labels, or ``NO_LABEL``.
        classes: The classes' names.
        question: The columns to count or to measure.
    """
    labelled = labels != NO_LABEL
    stats = []
    sums = []
    value_rows: list[int] = []
    words = []
    for name, kind in question.measure.items():
        if kind == "text":
            words.append(_count_buckets(table.cells(name), question.all_words))
            stats.append(ColumnStats())
        elif kind == "category":
            text = table.map_cells(as_categories, name)
            common = _common_values(text)
            value_rows += [common.get(value, 0) for value in question.values[name]]
            stats.append(_measure_categories(text[labelled], labels[labelled], classes))
        else:
            if kind == "date":
                values = as_days(table.cells(name), day_first=name in question.day_first)
            else:
                values, _ = table.numbers(name)
            column_stats, column_sums = _measure_numbers(values, labels, len(classes))
            stats.append(column_stats)
            sums.append(to_digits(column_sums))

    cells = [_count_cells(table, name) for name in question.look]
    profiles = [profile(table, name, coarse=True) for name in question.look]
    return summaries.ColumnSummary(
        rows=_stacked([len(table), labelled.sum()]),
        cells=_stacked(cells, len(CellCounts._fields)),
        profiles=_stacked(profiles, len(Profile._fields)),
        stats=_stacked(stats, len(ColumnStats._fields)),
        sums=_stacked(sums, len(NumberSums._fields), DIGITS),
        values=_stacked(value_rows),
        words=_stacked(words, 3, question.sizes.buckets),
    )


def _stacked(items: list[Any], *item_shape: int) -> torch.Tensor:
    """Return the items as one tensor, which has the right shape even if there are none."""
    return torch.from_numpy(np.array(items, np.float32).reshape(len(items), *item_shape))


def profile(table: Table, name: str, coarse: bool) -> Profile:
    """Return the figures by which a column is compared with other rows.

    What leaves a site must be ``coarse``: it then says nothing of the sizes of fewer than
    `COMMON_ROWS` numbers, so that it adds no equation from which to solve for them.
    """
    if table.is_nested(name):
        return Profile(len(table), 0, 0, 0, 0, 0, 0)
    values, is_text = table.numbers(name)
    number_count = int(np.isfinite(values).sum())
    logs = np.log(np.abs(values[np.abs(values) > 0]))
    nonzero = 0 if coarse and len(logs) < COMMON_ROWS else len(logs)
    mean = deviation = 0
    if nonzero:
        mean, deviation = np.round([logs.mean(), logs.std()], 1)
    return Profile(
        rows=len(table),
        filled=number_count + int(is_text.sum()),
        numbers=number_count,
        nonzero=nonzero,
        logs=nonzero * mean,
        log_squares=nonzero * (mean**2 + deviation**2),
        log_spread=nonzero * deviation**2,
    )


def common_categories(table: Table, columns: list[str]) -> summaries.Categories:
    """Return each column's common values, in alphabetical order, which hides their counts."""
    common = {
        name: sorted(_common_values(table.map_cells(as_categories, name))) for name in columns
    }
    return summaries.Categories(common)


def _common_values(text: Texts) -> dict[str, int]:
    """Return the rows of the values that may be named. Ties for the last place go by name."""
    counts = {value: rows for value, rows in Counter(text).items() if value and rows >= COMMON_ROWS}
    commonest_first = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    return dict(commonest_first[: summaries.MAX_CATEGORIES])


def _count_buckets(cells: pd.Series, all_words: bool) -> list[Values]:
    """Return one column's part of `Summary.words`."""
    if all_words:
        rows = hashed_words(cells, BUCKETS).sum(0)
        rows = rows * (rows >= COMMON_ROWS)
    else:
        rows = hashed_pieces(cells).sum(0)
    return [rows, rows > 0, rows == 1]


def _count_cells(table: Table, name: str) -> CellCounts:
    if table.is_nested(name):
        return CellCounts()
    values, is_text = table.numbers(name)
    if is_text.any() or (np.abs(values) >= _LARGEST_EXACT).any():
        rows_by_value = Counter(filter(None, table.map_cells(as_categories, name)))
        value_rows = np.array(list(rows_by_value.values()), int)
    else:
        _, value_rows = np.unique(values[np.isfinite(values)], return_counts=True)
    counts = CellCounts(
        varied=len(value_rows) > summaries.FEW_VALUES,
        filled=int(value_rows.sum()),
        distinct=len(value_rows),
        repeated=int(value_rows[value_rows > 1].sum()),
        common=int(value_rows[value_rows >= COMMON_ROWS].sum()),
        numbers=int(np.isfinite(values).sum()),
        fractions=int((values % 1 > 0).sum()),
    )
    if not is_text.any():
        return counts

    counts = counts._replace(
        text=int(is_text.sum()),
        words=int(table.map_cells(count_words, name).sum()),
        image_names=table.names_images(name),
    )
    if not table.map_cells(look_like_dates, name).any():
        return counts
    cells = table.cells(name)
    dates = int(np.isfinite(as_days(cells)).sum())
    if not dates:
        return counts
    return counts._replace(dates=dates, day_order=day_order(cells), open_order=is_order_open(cells))


def _measure_numbers(
    values: Values, labels: Labels, class_count: int
) -> tuple[ColumnStats, NumberSums]:
    """Measure a column of numbers or days, in which NaN is a missing cell."""
    is_number = np.isfinite(values)
    numbers = values[is_number]
    count = len(numbers)
    if (np.abs(numbers) > summaries.MAX_VALUE).any():
        return ColumnStats(too_large=1), NumberSums._make([Fraction()] * len(NumberSums._fields))

    labelled = labels != NO_LABEL
    digits = np.log10(np.abs(numbers).clip(min=1)).astype(int) + 1
    stats = _mixing_by_number(values[labelled], labels[labelled], class_count)._replace(
        negative=bool((numbers < 0).any()),
        fractional=(numbers != numbers.round()).any(),
        unordered=bool((numbers[1:] <= numbers[:-1]).any()),
        uneven=(digits < 7).any() or (digits != digits[:1]).any(),
        exact=count if count >= COMMON_ROWS else 0,
        rounded=count if count < COMMON_ROWS else 0,
    )

    pairs = count * (count - 1) // 2
    has_both = labelled & is_number
    spread, spread_by_chance = _spread(values[has_both], labels[has_both])
    sums = [*power_sums(numbers), *power_sums(np.arcsinh(numbers))]
    sums += [Fraction(pairs), Fraction(spread), Fraction(spread_by_chance)]
    return stats, NumberSums._make(sums)


def _measure_categories(text: Texts, labels: Labels, classes: list[str]) -> ColumnStats:
    """Measure how closely the labelled rows' categories follow their labels."""
    groups, _ = pd.factorize(text)
    return _with_spelling(_mixing_by_group(groups, labels), text, labels, classes)


def _mixed_rows(groups: Indices, labels: Labels) -> float:
    """Return how many rows are expected to differ in label from another row of their group."""
    class_count = labels.max() + 1
    pairs, pair_rows = np.unique(groups * class_count + labels, return_counts=True)
    group_rows = np.bincount(groups)[pairs // class_count]
    return float((pair_rows * (group_rows - pair_rows) / (group_rows - 1)).sum())


def _mixing_by_group(groups: Indices, labels: Labels) -> ColumnStats:
    """Measure how mixed the labels are within groups, and how mixed they would be by chance."""
    has_company = np.bincount(groups)[groups] > 1
    if not has_company.any():
        return ColumnStats()
    groups = groups[has_company]
    labels = labels[has_company]
    return ColumnStats(
        grouped=len(groups),
        mixed=_mixed_rows(groups, labels),
        mixed_by_chance=_mixed_rows(np.zeros_like(groups), labels),
    )


def _mixing_by_number(values: Values, labels: Labels, class_count: int) -> ColumnStats:
    """Group the rows by their number, or, if there are many numbers, by whether they have one."""
    groups, distinct = pd.factorize(values, use_na_sentinel=False)
    if len(distinct) > max(summaries.FEW_VALUES, 3 * class_count):
        groups = np.isfinite(values).astype(np.int64)
    return _mixing_by_group(groups, labels)


def _spread(values: Values, labels: Labels) -> tuple[float, float]:
    """Return the sum of squares within classes, and its value by chance."""
    class_rows = np.bincount(labels)
    degrees_of_freedom = len(values) - np.count_nonzero(class_rows)
    if degrees_of_freedom < COMMON_ROWS:
        return 0, 0
    class_means = np.bincount(labels, values) / class_rows.clip(min=1)
    within_classes = np.square(values - class_means[labels]).sum()
    return float(within_classes), float(degrees_of_freedom * values.var(ddof=1))


def _with_spelling(
    stats: ColumnStats, text: Texts, labels: Labels, classes: list[str]
) -> ColumnStats:
    """Add how many cells have a class's name in them, and how often it is not the row's label."""
    class_of_word = {
        word: number
        for number, word in enumerate(map(folded, classes))
        if len(word) > 2 and not word.isdecimal() and word not in _PLAIN_WORDS
    }
    if not class_of_word or not len(text):
        return stats
    any_word = "|".join(map(re.escape, sorted(class_of_word, key=len, reverse=True)))
    between_non_letters = re.compile(rf"(?<![^\W\d_])(?:{any_word})(?![^\W\d_])")
    codes, distinct = pd.factorize(text)
    matches = map(between_non_letters.search, distinct)
    named = np.array([class_of_word[match[0]] if match else NO_LABEL for match in matches])[codes]

    names_a_class = named != NO_LABEL
    named = named[names_a_class]
    labels = labels[names_a_class]
    rows_by_name = np.bincount(named, minlength=len(classes))
    rows_by_label = np.bincount(labels, minlength=len(classes))
    agreeing_by_chance = float(rows_by_name @ rows_by_label) / max(1, len(labels))
    return stats._replace(
        spelling=len(labels),
        misspelled=float((named != labels).sum()),
        misspelled_by_chance=len(labels) - agreeing_by_chance,
    )
