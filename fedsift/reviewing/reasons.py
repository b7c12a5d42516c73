"""What speaks for one class or another, among the other rows of a site.

These are things that a reviewer can check. They are not the judge's own computation.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from fedsift.data.cells import categories, folded, has_decimal_commas, numbers
from fedsift.data.columns.words import WORD
from fedsift.data.tables import Indices
from fedsift.methods.neighbours import Array

SHOWN = 5

_BANDS = np.linspace(0, 1, 6)  # a number is known by its fifth of the column
_CLEAR = 2  # standard errors between two classes' shares


def similar_rows(inputs: Array, place: int) -> Indices:
    """Return the places of the nearest other rows, nearest first."""
    distances = np.einsum("nd,nd->n", inputs, inputs) - 2 * inputs @ inputs[place]
    distances[place] = np.inf
    return np.asarray(distances.argsort(kind="stable")[: min(SHOWN, len(inputs) - 1)])


@dataclass(frozen=True)
class Sign:
    column: str
    value: str
    shares: list[float]  # of the two classes' other rows that have it


class Signs:
    """Each row's words, categories and bands of numbers."""

    def __init__(self, cells: pa.Table, kinds: dict[str, str]) -> None:
        """``kinds`` is that of `StoredReview.columns`."""
        self._names: list[tuple[str, str]] = []
        blocks = [sparse.csr_array((len(cells), 0))]
        for column, values in _values(cells, {folded(name): k for name, k in kinds.items()}):
            codes, distinct = pd.factorize(values)
            shape = len(cells), len(distinct)
            blocks.append(sparse.csr_array((np.ones(len(codes)), (values.index, codes)), shape))
            self._names += [(column, value) for value in distinct]
        self._marks = sparse.hstack(blocks, format="csr").sign()

    def telling(self, place: int, weights: Array) -> list[Sign]:
        """Return the row's signs that best tell two classes apart; n × 2 ``weights`` are theirs."""
        own, weights = self._marks[[place]].indices, weights.astype(np.float64)
        weights[place] = 0
        counts, totals = self._marks[:, own].T @ weights, weights.sum(0) + 1e-9
        shares, pooled = counts / totals, (counts.sum(1) + 1) / (totals.sum() + 2)
        errors = np.sqrt(pooled * (1 - pooled) * (1 / totals).sum())
        gaps = np.abs(shares[:, 0] - shares[:, 1]) / errors
        best = [at for at in (-gaps).argsort(kind="stable")[:SHOWN] if gaps[at] > _CLEAR]
        return [Sign(*self._names[int(own[at])], shares[at].tolist()) for at in best]


def _values(cells: pa.Table, kinds: dict[str, str]) -> Iterator[tuple[str, pd.Series]]:
    """Yield each column's signs, indexed by their rows."""
    for name in cells.column_names:
        if (kind := kinds.get(folded(name))) in (None, "date"):
            continue
        column = cells[name].to_pandas()
        if kind == "number":
            yield name, _bands(pd.Series(numbers(column, bool(has_decimal_commas(column)))[0]))
        elif kind == "category":
            yield name, categories(column).replace("", "empty")
        else:
            yield (
                name,
                "“" + categories(column).map(re.compile(WORD).findall).explode().dropna() + "”",
            )


def _bands(values: pd.Series) -> pd.Series:
    if values.nunique() <= len(_BANDS):
        return values.map("{:.6g}".format).where(values.notna(), "empty")
    bands = values.groupby(np.searchsorted(values.quantile(_BANDS[1:-1]), values))
    low, high = (bands.transform(end).map("{:.6g}".format) for end in ("min", "max"))
    return low.where(low == high, low + " to " + high).where(values.notna(), "empty")
