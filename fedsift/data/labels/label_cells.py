"""What a label cell says: one class, several, or none. Start at `read_labels`."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsift.config.schema import DataSettings
from fedsift.core.arrays import Mask
from fedsift.core.errors import InputError, counted, some
from fedsift.core.evidence import Evidence
from fedsift.data.cells import BAR, as_numbers, as_written, folded
from fedsift.data.labels.coding import is_negative_code, label_key
from fedsift.data.labels.label_lists import unpacked_cells, unpacked_texts
from fedsift.data.labels.label_marks import is_mark, might_be_a_class
from fedsift.data.tables import Table, refuse_line_breaks

NameLists = list[list[str]]
"""For each distinct cell, the names that it lists."""

_INDICATOR_PAIRS = ({"0", "1"}, {"-1", "1"}, {"false", "true"})
# Entries are votes if the variance of their sum is this many times that of independent entries.
_MIN_VARIANCE_RATIO = 1.25
_PRODIGY_ANSWERS = {"accept", "reject", "ignore", ""}


@dataclass(frozen=True)
class LabelColumn:
    """A column's n labels, before the classes are known.

    Attributes:
        labels: Each row's names, with bars between them, or ``""`` for no label.
        marks: For each spelling that was taken for no label, the number of rows that have it.
        protected: Marks the cells that the audit must not overwrite in corrected.csv.
    """

    labels: pd.Series
    marks: Counter[str]
    protected: Mask


def table_labels(table: Table, column: str, data: DataSettings) -> LabelColumn:
    """Return `read_labels` of a table's column.

    Raises:
        InputError: As `read_labels` does, and if another column shows that labels are lacking here
            or were rejected.
    """
    refuse_line_breaks(table, column)
    label_column = read_labels(table.cells(column), column, data)
    if data.label_kind == "auto":
        _refuse_records_beside(table, column, label_column.labels, data)
        _refuse_rejected(table, column, data)
    return label_column


def read_labels(cells: pd.Series, column: str, data: DataSettings) -> LabelColumn:
    """Read cells of any type as labels.

    If all cells are lists of 0 and 1 of one length, the places of the ones are the classes.

    Args:
        cells: Names, numbers, or lists of those, as objects or as text.
        column: Its name, for messages.
        data: The keys ``missing``, ``candidates`` and ``label-kind``.

    Raises:
        InputError: If the cells hold something other than classes, such as records or scores.
    """
    codes, distinct = pd.factorize(as_written(unpacked_cells(cells, column)))
    row_counts = np.bincount(codes)

    name_lists: NameLists = []
    marks = Counter[str]()
    protected = np.zeros(len(distinct), bool)
    for index, names in enumerate(_split_cells(list(distinct), column, data)):
        cell_marks = {name for name in names if is_mark(name, data)}
        marks.update(dict.fromkeys(cell_marks, int(row_counts[index])))
        protected[index] = any(might_be_a_class(mark, data) for mark in cell_marks)
        name_lists.append([name for name in names if name not in cell_marks])

    name_lists = _read_vectors(name_lists, row_counts, column, data)
    if not data.candidates:  # lists may be tags that are all true, or several people's answers
        protected |= np.array([len(names) > 1 for names in name_lists], bool)
    labels = np.array([BAR.join(names) for names in name_lists], object)
    return LabelColumn(pd.Series(labels[codes], dtype=object), marks, protected[codes])


def names_no_class(labels: pd.Series, evidence: Evidence) -> Mask:
    """Mark the rows whose one label is no class of the run, such as -1. It might be a real one."""
    unlabelled = np.flatnonzero(evidence.all(1))
    marked = np.zeros(len(labels), bool)
    marked[unlabelled] = [bool(name) and BAR not in name for name in labels.iloc[unlabelled]]
    return marked


def label_type(cells: pd.Series) -> Any:
    """Say whether labels from Python are ``integer``, ``floating``, ``boolean`` or ``text``."""
    kind = pd.api.types.infer_dtype(np.asarray(cells.dropna(), object))
    return kind if kind in ("integer", "floating", "boolean") else "text"


def _split_cells(cells: list[str], column: str, data: DataSettings) -> NameLists:
    """Return the names that each cell lists: in brackets, or between bars or other separators."""
    unpacked: list[str | None] = [None] * len(cells)
    if data.label_kind == "auto":
        unpacked = unpacked_texts(cells, column)
    name_lists = []
    for cell, with_bars in zip(cells, unpacked, strict=True):
        if with_bars is None:
            with_bars = cell.replace(data.candidates or BAR, BAR)
        name_lists.append([name.strip() for name in with_bars.split(BAR) if name.strip()])
    return name_lists


def _read_vectors(
    name_lists: NameLists, row_counts: NDArray[np.int64], column: str, data: DataSettings
) -> NameLists:
    """Where every filled cell is a list, find out whether those are lists of classes.

    Vectors of indicators, such as ``0|1|1``, become the positions of their ones. Votes, scores and
    spans are refused, unless the user has said how to read the labels.

    Args:
        name_lists: The distinct cells.
        row_counts: How many rows have each.
        column: The column's name, for messages.
        data: The keys ``candidates`` and ``label-kind``.
    """
    filled = [names for names in name_lists if names]
    if not filled or min(map(len, filled)) == 1:
        return name_lists
    in_doubt = data.label_kind == "auto" and not data.candidates
    same_length = len(set(map(len, filled))) == 1
    keys = {name: label_key(name) for name in set().union(*filled)}

    if same_length and set(keys.values()) in _INDICATOR_PAIRS:
        ones = {name for name, key in keys.items() if key in ("1", "true")}
        if in_doubt:
            indicators = np.array([[name in ones for name in names] for names in filled])
            is_filled = [bool(names) for names in name_lists]
            if _are_votes(indicators, row_counts[is_filled]):
                raise _lists_error(column, "several people's answers of yes or no")
        return [
            [str(position) for position, name in enumerate(names) if name in ones]
            for names in name_lists
        ]

    if in_doubt:
        numbers, _ = as_numbers(pd.Series(list(keys), dtype=object))
        number_of = dict(zip(keys, numbers, strict=True))
        if same_length:
            vectors = np.array([[number_of[name] for name in names] for names in filled])
            if _are_shares(vectors):
                raise _lists_error(column, "probabilities or counts of votes, one for each class")
        if all(_mixes_words_and_numbers(names, number_of) for names in filled):
            raise _lists_error(column, "names together with numbers, such as spans or scores")
    return name_lists


def _are_votes(indicators: Mask, row_counts: NDArray[np.int64]) -> bool:
    """Say whether vectors of yes and no are several people's votes, and not sets of classes.

    People agree, on yes as on no, whereas a row of one class is not of the others. So votes are
    sometimes all no and sometimes all yes, and their entries are positively correlated.

    Args:
        indicators: Distinct cells × their length.
        row_counts: How many rows have each.
    """
    has_all_no = not indicators.any(1).all()
    has_all_yes = indicators.all(1).any()
    if not (has_all_no and has_all_yes):
        return False
    covariance = np.cov(indicators, rowvar=False, fweights=row_counts)
    return bool(covariance.sum() > _MIN_VARIANCE_RATIO * covariance.trace())


def _are_shares(vectors: NDArray[np.float64]) -> bool:
    """Say whether vectors, as distinct cells × their length, are fractions or all have one sum."""
    if len(vectors) <= 2 or not (vectors >= 0).all():
        return False
    sums = vectors.sum(1)
    return bool(vectors.max() <= 1 or np.allclose(sums, sums[0], rtol=0.02))


def _mixes_words_and_numbers(names: list[str], number_of: dict[str, float]) -> bool:
    """Say whether a list has both. Negative codes count as neither, as they may mean no label."""
    is_word = [np.isnan(number_of[name]) for name in names if not is_negative_code(name)]
    return any(is_word) and not all(is_word)


def _lists_error(column: str, content: str) -> InputError:
    return InputError(
        f"data.label: {column!r} seems to hold {content}. Give each row one class, or a list of "
        "classes. If these lists do mark each row's candidate classes, set data.candidates='|'."
    )


def _refuse_records_beside(
    table: Table, column: str, labels: pd.Series, data: DataSettings
) -> None:
    """Refuse a column in which some rows have JSON records, as those were read as other columns."""
    fields = [name for name in table.columns if name.startswith(f"{column}.")]
    for field in fields:
        filled = as_written(table.cells(field).astype("string")) != ""
        if filled.any() and (labels[filled] == "").all() and not _is_settled(field, data):
            rows = counted(int(filled.sum()), "row")
            raise InputError(
                f"data.label: in {rows}, {column!r} holds a record, which is read "
                f"as {some(map(repr, fields))}. Give each row one class, or a list of classes."
            )


def _refuse_rejected(table: Table, column: str, data: DataSettings) -> None:
    """Refuse labels that a person has rejected.

    Prodigy exports the label that it showed, and in ``answer`` whether the person accepted it.
    """
    if column == "answer" or "answer" not in table.columns or _is_settled("answer", data):
        return
    answers = table.cells("answer").astype("string").fillna("")
    rejected = int((answers == "reject").sum())
    if rejected and answers.isin(_PRODIGY_ANSWERS).all():
        raise InputError(
            f"{table.source}: the column 'answer' says reject in {counted(rejected, 'row')}, "
            f"so {column!r} is known to be wrong there. Empty those labels and set "
            "data.drop=answer. If that column is an ordinary feature, set data.keep=answer."
        )


def _is_settled(column: str, data: DataSettings) -> bool:
    """Say whether the user has said what to do with a column."""
    return folded(column) in map(folded, (*data.drop, *data.keep, *data.named_columns()))
