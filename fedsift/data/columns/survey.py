"""A site's side: summarise its own columns."""

import re
from typing import Any

import numpy as np
import pandas as pd

from fedsift.core.evidence import NO_LABEL, Labels
from fedsift.data.cells import Values, categories, folded, is_nested
from fedsift.data.columns import summaries
from fedsift.data.columns.summaries import COMMON_ROWS, CellCounts, ColumnStats, LabelAssociation
from fedsift.data.dates import day_order, days, is_order_open
from fedsift.data.tables import Indices, Table
from fedsift.data.words import count_words, hashed_words

# Features take these values too, without being copies of the label.
_PLAIN_WORDS = {
    *("yes", "true", "false", "none", "other", "low", "medium", "high", "good", "bad", "normal"),
    *("positive", "negative", "neutral", "small", "large", "mild", "moderate", "severe"),
}
_MOST_CODES = 20  # distinct numbers that may still be codes, rather than quantities


def summarise(
    table: Table, labels: Labels, classes: list[str], question: summaries.Question
) -> summaries.Summary:
    """Summarise one site's rows, given their single labels."""
    counts = {name: _count_cells(table, name) for name in question.look}
    stats = {
        name: _measure(table, name, kind, name in question.day_first, labels, classes)
        for name, kind in question.measure.items()
    }
    labelled = int((labels != NO_LABEL).sum())
    return summaries.Summary(rows=len(table), labelled=labelled, looks=counts, measures=stats)


def _count_cells(table: Table, name: str) -> CellCounts:
    if is_nested(table.frame[name]):
        return CellCounts()
    values, is_text = table.numbers(name)
    more: dict[str, Any] = {}
    if is_text.any():
        cells = table.cells(name)
        text = categories(cells)
        counts = text[text != ""].value_counts().to_numpy()
        more = {"text": int(is_text.sum()), "words": count_words(text)}
        more |= {"image_names": table.names_images(name)}
        if dates := int(np.isfinite(days(cells)).sum()):
            more |= {"dates": dates, "day_order": day_order(cells)}
            more |= {"open_order": is_order_open(cells)}
    else:
        counts = np.unique(values[np.isfinite(values)], return_counts=True)[1]
    return CellCounts(
        filled=int(counts.sum()),
        distinct=len(counts),
        repeated=int(counts[counts > 1].sum()),
        common=int(counts[counts >= COMMON_ROWS].sum()),
        numbers=int(np.isfinite(values).sum()),
        fractions=int((values % 1 > 0).sum()),
        **more,
    )


def _measure(
    table: Table,
    name: str,
    kind: summaries.Kind,
    day_first: bool,
    labels: Labels,
    classes: list[str],
) -> ColumnStats:
    if kind == "text":
        buckets = hashed_words(table.cells(name)).sum(0).astype(int).tolist()
        return ColumnStats(counts={str(b): n for b, n in enumerate(buckets) if n >= COMMON_ROWS})
    labelled = labels != NO_LABEL
    if kind == "category":
        text = categories(table.cells(name))
        counts = text[text != ""].value_counts().sort_index()
        association = _by_value(pd.factorize(text[labelled])[0], labels[labelled])
        association = _by_spelling(association, text[labelled], labels[labelled], classes)
        common = counts[counts >= COMMON_ROWS].nlargest(summaries.MAX_CATEGORIES)
        return ColumnStats(counts=common.to_dict(), association=association)
    values = days(table.cells(name), day_first) if kind == "date" else table.numbers(name)[0]
    known = values[np.isfinite(values)]
    digits = np.log10(np.abs(known).clip(min=1)).astype(int) + 1
    return ColumnStats(
        moments=summaries.MeanVariance.of(known),
        log_moments=summaries.MeanVariance.of(np.arcsinh(known)),
        negative=bool((known < 0).any()),
        whole=bool((known == known.round()).all()),
        rising=bool((known[1:] > known[:-1]).all()),
        long=bool((digits >= 7).all() and (digits == digits[:1]).all()),
        association=_by_number(values[labelled], labels[labelled], len(classes)),
    )


def _mixed(groups: Indices, labels: Labels) -> float:
    """Return how many rows are expected to differ in label from another row of their group."""
    classes = labels.max() + 1
    pairs, counts = np.unique(groups * classes + labels, return_counts=True)
    sizes = np.bincount(groups)[pairs // classes]
    return float((counts * (sizes - counts) / (sizes - 1)).sum())


def _by_value(groups: Indices, labels: Labels) -> LabelAssociation:
    shared = np.bincount(groups)[groups] > 1
    if not shared.any():
        return LabelAssociation()
    groups, labels = groups[shared], labels[shared]
    mixed = _mixed(groups, labels), _mixed(groups * 0, labels)
    return LabelAssociation(grouped=len(groups), mixed=mixed)


def _by_number(values: Values, labels: Labels, classes: int) -> LabelAssociation:
    """Few distinct numbers are compared as codes. Of many, only their being there is."""
    groups, distinct = pd.factorize(values, use_na_sentinel=False)
    known = np.isfinite(values)
    few = len(distinct) <= max(_MOST_CODES, 3 * classes)
    association = _by_value(groups if few else known.astype(np.int64), labels)
    values, labels = values[known], labels[known]
    counts = np.bincount(labels)
    free = len(values) - np.count_nonzero(counts)
    if free < COMMON_ROWS or np.abs(values).max() > 1e99:
        return association
    means = np.bincount(labels, values) / counts.clip(min=1)
    within = float(np.square(values - means[labels]).sum())
    return association.model_copy(update={"spread": (within, free * float(values.var(ddof=1)))})


def _by_spelling(
    association: LabelAssociation, text: pd.Series, labels: Labels, classes: list[str]
) -> LabelAssociation:
    places = {
        word: place
        for place, word in enumerate(map(folded, classes))
        if len(word) > 2 and not word.isdecimal() and word not in _PLAIN_WORDS
    }
    if not places or not len(text):
        return association
    words = "|".join(map(re.escape, sorted(places, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![^\W\d_])(?:{words})(?![^\W\d_])")
    codes, distinct = pd.factorize(text)
    found = [places[match[0]] if (match := pattern.search(v)) else NO_LABEL for v in distinct]
    spelled = np.array(found)[codes]
    spelled, labels = spelled[spelled != NO_LABEL], labels[spelled != NO_LABEL]
    by_name, by_label = (np.bincount(part, minlength=len(classes)) for part in (spelled, labels))
    chance = len(labels) - float(by_name @ by_label) / max(1, len(labels))
    wrong = float((spelled != labels).sum())
    return association.model_copy(update={"spelling": len(labels), "misspelled": (wrong, chance)})
