"""Read the labels in an .npz or .mat file, or in a graph from Python, by the rules for tables."""

from collections import Counter

import numpy as np
import pandas as pd
from scipy import sparse

from fedsift.config.schema import DataSettings
from fedsift.core.evidence import Evidence
from fedsift.data.array_types import Values
from fedsift.data.labels.classes import find_classes
from fedsift.data.labels.coding import candidate_names, read_evidence
from fedsift.data.labels.label_cells import read_labels
from fedsift.data.named_arrays import NamedArrays

_MAX_EXACT_INTEGER = 2**53  # in a float64


def read_array_labels(
    file: NamedArrays, name: str, rows: int, data: DataSettings
) -> tuple[list[str], Evidence]:
    """Return the names of the classes, and the rows × classes evidence.

    Args:
        file: The arrays.
        name: The array of labels. It is a vector of names or numbers, or a matrix that marks each
            row's classes.
        rows: How many rows the file has.
        data: The settings by which labels are read.
    """
    stored = file.read(name)
    is_text_vector = stored.dtype.kind in "US" and stored.size == rows
    if is_text_vector:
        if stored.dtype.kind == "S":
            stored = np.char.decode(stored, errors="replace")
        cells = pd.Series(stored.ravel(), dtype=object)
    elif file.by_row(name, rows).shape[1] > 1:
        evidence = file.indicators(name, rows)
        return [str(number) for number in range(evidence.shape[1])], evidence
    else:
        cells = pd.Series(read_class_numbers(file, name, rows))

    column = read_labels(cells, name, data)
    counts = Counter(filter(None, candidate_names(column.labels)))
    classes = find_classes(counts, column.marks, name, data)
    file.check_classes(name, len(classes))
    return classes, read_evidence(column.labels, classes)


def read_class_numbers(file: NamedArrays, name: str, rows: int) -> Values:
    """Return a vector of class numbers as floats, keeping any NaN.

    If the only classes are -1 and 1, they become 0 and 1.
    """
    vector = file.by_row(name, rows)
    if sparse.issparse(vector):
        vector = vector.toarray()
    values = np.ravel(vector).astype(float)
    present = values[~np.isnan(values)]
    if (present != present.round()).any() or (np.abs(present) > _MAX_EXACT_INTEGER).any():
        raise file.fault(name, "should hold one whole number for each row, not a measurement")
    if set(np.unique(values)) == {-1, 1}:
        return np.asarray(values.clip(min=0))
    return np.asarray(values)
