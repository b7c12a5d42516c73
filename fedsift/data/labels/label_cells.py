"""What a label cell says: one class, several, or none. Start at `read_labels`."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsift.config.schema import DataSettings
from fedsift.core.errors import InputError, some
from fedsift.core.evidence import Evidence
from fedsift.data.cells import BAR, Mask, as_numbers, as_written, folded
from fedsift.data.labels.coding import is_negative_code, label_key, refuse_line_breaks
from fedsift.data.labels.label_lists import unpacked_cells, unpacked_texts
from fedsift.data.labels.label_marks import is_mark, might_be_a_class
from fedsift.data.tables import Table

Names = list[list[str]]
"""For each distinct cell, the names that it lists."""

_INDICATORS = ({"0", "1"}, {"-1", "1"}, {"false", "true"})
_AGREEING = 1.25  # the variance of a row's sum, over that which independent entries would give
_VERDICTS = {"accept", "reject", "ignore", ""}


@dataclass(frozen=True)
class LabelColumn:
    """A column's labels, before the classes are known."""

    labels: pd.Series  # each row's names, with bars between them; empty for no label
    marks: Counter[str]  # by spelling, the rows with a mark for no label
    protected: Mask  # the cells that the audit must not overwrite in corrected.csv


def table_labels(table: Table, column: str, data: DataSettings) -> LabelColumn:
    """Read a table's column of labels, unless another column shows that they are not all there."""
    cells = table.cells(column)
    refuse_line_breaks(table, column)
    found = read_labels(cells, column, data)
    if data.label_kind == "auto":
        _refuse_records_beside(table, column, found.labels, data)
        _refuse_rejected(table, column, data)
    return found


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
    rows = np.bincount(codes)

    listed: Names = []
    marks = Counter[str]()
    protected = np.zeros(len(distinct), bool)
    for place, names in enumerate(_split(list(distinct), column, data)):
        own_marks = {name for name in names if is_mark(name, data)}
        marks.update(dict.fromkeys(own_marks, int(rows[place])))
        protected[place] = any(might_be_a_class(mark, data) for mark in own_marks)
        listed.append([name for name in names if name not in own_marks])

    listed = _read_vectors(listed, rows, column, data)
    if not data.candidates:  # they may be tags that are all true, or several people's answers
        protected |= np.array([len(names) > 1 for names in listed], bool)
    labels = np.array([BAR.join(names) for names in listed], object)
    return LabelColumn(pd.Series(labels[codes], dtype=object), marks, protected[codes])


def names_no_class(labels: pd.Series, evidence: Evidence) -> Mask:
    """Mark the rows whose one label is no class of the run, such as -1. It might be a real one."""
    unlabelled = np.flatnonzero(evidence.all(1))
    marked = np.zeros(len(labels), bool)
    marked[unlabelled] = [bool(name) and BAR not in name for name in labels.iloc[unlabelled]]
    return marked


def _split(cells: list[str], column: str, data: DataSettings) -> Names:
    lists: list[str | None] = [None] * len(cells)
    if data.label_kind == "auto":
        lists = unpacked_texts(cells, column)
    listed = []
    for cell, joined in zip(cells, lists, strict=True):
        if joined is None:
            joined = cell.replace(data.candidates or BAR, BAR)
        listed.append([name.strip() for name in joined.split(BAR) if name.strip()])
    return listed


def _read_vectors(listed: Names, rows: NDArray[np.int64], column: str, data: DataSettings) -> Names:
    """Where every cell is a list, tell lists of classes from indicators, scores and spans."""
    filled = [names for names in listed if names]
    if not filled or min(map(len, filled)) == 1:
        return listed
    rows = rows[[bool(names) for names in listed]]
    in_doubt = data.label_kind == "auto" and not data.candidates
    same_length = len(set(map(len, filled))) == 1
    keys = {name: label_key(name) for name in set().union(*filled)}

    if same_length and set(keys.values()) in _INDICATORS:
        ones = {name for name, key in keys.items() if key in ("1", "true")}
        if in_doubt and _are_votes(
            np.array([[n in ones for n in names] for names in filled]), rows
        ):
            raise _lists_error(column, "several people's answers of yes or no")
        return [[str(j) for j, name in enumerate(names) if name in ones] for names in listed]

    if in_doubt:
        parsed, _ = as_numbers(pd.Series(list(keys), dtype=object))
        values = dict(zip(keys, parsed, strict=True))
        if same_length and _are_shares(np.array([[values[n] for n in names] for names in filled])):
            raise _lists_error(column, "probabilities or counts of votes, one for each class")
        kinds = [
            {np.isnan(values[n]) for n in names if not is_negative_code(n)} for names in filled
        ]
        if all(len(own) == 2 for own in kinds):
            raise _lists_error(column, "names together with numbers, such as spans or scores")
    return listed


def _are_votes(ones: Mask, rows: NDArray[np.int64]) -> bool:
    """People agree, on yes as on no, whereas a row of one class is not of the others.

    Args:
        ones: Distinct cells × their length.
        rows: How many rows have each.
    """
    if ones.any(1).all() or not ones.all(1).any():
        return False
    covariance = np.cov(ones, rowvar=False, fweights=rows)
    return bool(covariance.sum() > _AGREEING * covariance.trace())


def _are_shares(values: NDArray[np.float64]) -> bool:
    """Say whether distinct cells × their length are fractions of 1, or all have one sum."""
    if len(values) <= 2 or not (values >= 0).all():
        return False
    sums = values.sum(1)
    return bool(values.max() <= 1 or np.allclose(sums, sums[0], rtol=0.02))


def _lists_error(column: str, content: str) -> InputError:
    return InputError(
        f"data.label: {column!r} seems to hold {content}. Give each row one class, or a list of "
        "classes. If these lists do mark each row's candidate classes, set data.candidates='|'."
    )


def _refuse_records_beside(
    table: Table, column: str, labels: pd.Series, data: DataSettings
) -> None:
    """Where only some rows' labels are JSON records, those are read as other columns."""
    fields = [name for name in table.columns if name.startswith(f"{column}.")]
    for field in fields:
        filled = as_written(table.cells(field).astype("string")) != ""
        if filled.any() and (labels[filled] == "").all() and not _is_settled(field, data):
            raise InputError(
                f"data.label: in {filled.sum():,} rows, {column!r} holds a record, which is read "
                f"as {some(map(repr, fields))}. Give each row one class, or a list of classes."
            )


def _refuse_rejected(table: Table, column: str, data: DataSettings) -> None:
    """Prodigy exports the label that it showed, and in ``answer`` whether a person accepted it."""
    if column == "answer" or "answer" not in table.columns or _is_settled("answer", data):
        return
    answers = table.cells("answer").astype("string").fillna("")
    rejected = int((answers == "reject").sum())
    if rejected and answers.isin(_VERDICTS).all():
        raise InputError(
            f"{table.source}: the column 'answer' says reject in {rejected:,} rows, so their "
            f"{column!r} is known to be wrong. Empty those labels and set data.drop=answer. If "
            "that column is an ordinary feature, set data.keep=answer."
        )


def _is_settled(column: str, data: DataSettings) -> bool:
    """Say whether the user has said what to do with a column."""
    return folded(column) in map(folded, (*data.drop, *data.keep, *data.named_columns()))
