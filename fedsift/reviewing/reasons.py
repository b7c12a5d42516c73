"""Evidence for one class or another that a reviewer can check: similar rows, and shared signs.

A *sign* is something that a row has or lacks: a word, a category, or a range of a number. All of
this comes from the other rows of the same site. It is not the judge's own computation.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from fedsift.core.arrays import FloatArray, Indices
from fedsift.data.cells import as_categories, as_numbers, folded, has_decimal_commas
from fedsift.data.columns.words import WORD
from fedsift.reports.wording.cells import cell_text

MAX_SHOWN = 5  # similar rows, and signs

_MAX_NUMBER_LENGTH = 24
_QUINTILE_EDGES = np.linspace(0, 1, 6)
_MIN_Z_SCORE = 2  # A sign is shown if the two classes differ by more standard errors than this.


def similar_rows(inputs: FloatArray, place: int) -> Indices:
    """Return the places of the rows nearest to one row of n × d ``inputs``, nearest first.

    A row of zeros, such as a text without any known word, is like no other row. By distance alone,
    it would be a neighbour of most texts.
    """
    squared_norms = np.einsum("nd,nd->n", inputs, inputs)
    is_comparable = (squared_norms > 0) & (squared_norms[place] > 0)
    is_comparable[place] = False
    # These are the squared distances, less the row's own squared norm, which changes no order.
    distances = squared_norms - 2 * (inputs @ inputs[place])
    distances[~is_comparable] = np.inf
    count = min(MAX_SHOWN, int(is_comparable.sum()))
    nearest = np.sort(distances.argpartition(count)[:count])
    return np.asarray(nearest[distances[nearest].argsort(kind="stable")])


@dataclass(frozen=True)
class Sign:
    """A sign that a row has, and how common it is in each of two classes.

    Attributes:
        column: The name of its column.
        value: The word, category or range, as it is shown.
        shares: For each of the two classes, the share of its other rows that have the sign.
    """

    column: str
    value: str
    shares: list[float]


class SignIndex:
    """Which of a site's rows have which signs.

    Args:
        cells: The site's rows, as the user gave them.
        kinds: The kind of each column that is a feature, as in `StoredReview.columns`.
    """

    def __init__(self, cells: pa.Table, kinds: dict[str, str]) -> None:
        self._names: list[tuple[str, str]] = []  # each sign's column and value
        blocks = [sparse.csr_array((len(cells), 0))]
        for column, signs in _signs_by_column(cells, kinds):
            codes, distinct = pd.factorize(signs)
            entries = (np.ones(len(codes)), (signs.index, codes))
            blocks.append(sparse.csr_array(entries, (len(cells), len(distinct))))
            self._names += [(column, value) for value in distinct]
        # Rows × signs, of 0 and 1. A word that a row repeats counts once.
        self._has_sign = sparse.hstack(blocks, format="csr").sign()

    def most_distinctive(self, place: int, weights: FloatArray) -> list[Sign]:
        """Return those of a row's signs that best tell two classes apart, the best first.

        Signs are ranked by the two-proportion z-score |p₁ − p₂| / √(p (1 − p) (1/n₁ + 1/n₂)). Here
        n₁ and n₂ are the classes' sizes, p₁ and p₂ their shares of rows with the sign, and p is
        the share in both together, with one row added that has the sign and one that lacks it.

        Args:
            place: The row, which is left out of all counts.
            weights: n × 2, how much each row belongs to each of the two classes.
        """
        row_signs = self._has_sign[[place]].indices
        weights = weights.astype(np.float64)
        weights[place] = 0

        counts = self._has_sign[:, row_signs].T @ weights
        class_sizes = weights.sum(0) + 1e-9
        shares = counts / class_sizes
        pooled_shares = (counts.sum(1) + 1) / (class_sizes.sum() + 2)
        standard_errors = np.sqrt(pooled_shares * (1 - pooled_shares) * (1 / class_sizes).sum())
        z_scores = np.abs(shares[:, 0] - shares[:, 1]) / standard_errors

        signs = []
        for index in (-z_scores).argsort(kind="stable")[:MAX_SHOWN]:
            if z_scores[index] > _MIN_Z_SCORE:
                column, value = self._names[int(row_signs[index])]
                signs.append(Sign(column, value, shares[index].tolist()))
        return signs


def _signs_by_column(cells: pa.Table, kinds: dict[str, str]) -> Iterator[tuple[str, pd.Series]]:
    """Yield each feature's name and its signs, indexed by their rows. Dates have no signs."""
    kinds = {folded(name): kind for name, kind in kinds.items()}
    for name in cells.column_names:
        kind = kinds.get(folded(name))
        if kind in (None, "date"):
            continue
        column = cells[name].to_pandas()
        if kind == "number":
            values = as_numbers(column, bool(has_decimal_commas(column)))[0]
            yield name, _quintile_names(pd.Series(values))
        elif kind == "category":
            yield name, as_categories(column).replace("", "empty")
        else:
            words = as_categories(column).map(re.compile(WORD).findall).explode().dropna()
            yield name, "“" + words + "”"


def _quintile_names(values: pd.Series) -> pd.Series:
    """Name each number by the range of its quintile, or by itself if the column has few values."""
    as_text = partial(cell_text, max_length=_MAX_NUMBER_LENGTH)
    if values.nunique() <= len(_QUINTILE_EDGES):
        names = values.map({value: as_text(value) for value in values.dropna().unique()})
    else:
        inner_edges = values.quantile(_QUINTILE_EDGES[1:-1])
        quintile_of_row = pd.Series(np.searchsorted(inner_edges, values))
        quintiles = values.groupby(quintile_of_row)
        low = quintiles.min().map(as_text)
        high = quintiles.max().map(as_text)
        names = quintile_of_row.map(low.where(low == high, low + " to " + high))
    return names.where(values.notna(), "empty")
