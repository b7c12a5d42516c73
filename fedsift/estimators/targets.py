"""Read an estimator's ``y``, with the marks for no label that files have."""

from typing import Any

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionDtype
from scipy import sparse

from fedsift.config.schema import DataSettings
from fedsift.core.arrays import Array, Mask
from fedsift.core.errors import InputError
from fedsift.core.evidence import Evidence
from fedsift.data.cells import as_written
from fedsift.data.labels.classes import looks_like_a_quantity, quantity_error
from fedsift.data.labels.label_marks import is_mark, negative_marks


def dense(matrix: Any) -> Array:
    """Return a NumPy array, also for a sparse matrix."""
    return np.asarray(matrix.toarray() if sparse.issparse(matrix) else matrix)


def as_targets(y: Any) -> Array:
    """Return ``y`` as an array, in which a masked or a nullable integer is still missing."""
    if np.ma.isMaskedArray(y) or isinstance(getattr(y, "dtype", None), ExtensionDtype):
        return np.array(y.tolist(), object)
    return dense(y)


def is_matrix(y: Array) -> bool:
    """Say whether ``y`` has a column for each class, rather than a label for each row."""
    return y.ndim == 2 and y.shape[1] > 1


def candidate_sets(y: Array) -> Evidence:
    """Return the evidence in an n × C matrix of 0 and 1. A row of zeros has no label."""
    if not np.isin(y, (0, 1)).all():
        raise InputError("A matrix y must mark each row's candidates with 1, and others with 0.")
    return np.asarray((y == 1) | ~y.any(1, keepdims=True))


def unlabelled_rows(y: Array, data: DataSettings) -> tuple[Mask, dict[str, int]]:
    """Find the entries of a vector that are missing, or a mark such as -1, -100 or ``NA``.

    Returns:
        Which entries those are, and the number of rows with each mark.
    """
    names = as_written(pd.Series(y.tolist(), dtype=object))
    counts = names[names != ""].value_counts()
    marks = [name for name in counts.index if is_mark(name, data)]
    marks += negative_marks(list(counts.index.drop(marks)), data, from_arrays=True)
    return np.asarray(names.isin(["", *marks])), counts[marks].to_dict()


def refuse_quantity(labels: Array) -> None:
    """Raise an `InputError` if numbers look like a count. Text is taken for classes' names."""
    if labels.dtype.kind not in "iuf":
        return
    counts = as_written(pd.Series(labels)).value_counts().to_dict()
    if looks_like_a_quantity(counts):
        raise quantity_error("y", len(counts), "give y as text, or as a pandas Categorical")
