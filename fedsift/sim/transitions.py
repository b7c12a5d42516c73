"""The C × C matrix of the noise that depends on the true class alone."""

from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedsift.config.schema import NoiseSettings
from fedsift.core.errors import InputError, nearest, some
from fedsift.core.notes import discard_notes
from fedsift.data.cells import as_numbers, folded, has_decimal_commas, tidy
from fedsift.data.paths import one_file
from fedsift.data.readers.array_table import read_npy
from fedsift.data.readers.delimited import read_cells
from fedsift.data.readers.sheet_layout import without_blank_rows
from fedsift.data.readers.text_file import read_utf8

Matrix = NDArray[np.float64]

_ROUNDING = 0.011  # of a row's sum, as published matrices have few digits


def transition_matrix(noise: NoiseSettings, classes: list[str]) -> Matrix | None:
    """Return each true class's chances of every label, for a row that the noise hits."""
    same = np.eye(len(classes))
    if noise.kind == "flip":
        return (1 - same) / (len(classes) - 1)
    if noise.kind == "pairs":
        return same[_targets(noise.pairs, classes)]
    if not noise.matrix:
        return None
    rows = _read(noise.matrix, classes) if isinstance(noise.matrix, str) else noise.matrix
    if len(rows) != len(classes) or any(np.shape(row) != (len(classes),) for row in rows):
        raise InputError(
            f"noise.matrix needs a row and a column for each of {len(classes)} classes: "
            f"{some(classes)}. It has {len(rows)} rows, the first of {np.size(rows[:1])} numbers."
        )
    matrix = np.array(rows, float)
    for name, row in zip(classes, matrix, strict=True):
        if not ((row >= 0).all() and abs(row.sum() - 1) < _ROUNDING):
            raise InputError(
                f"noise.matrix: each row must hold chances that add up to 1, but that of the true "
                f"class {name!r} is {some(f'{chance:g}' for chance in row)}."
            )
    return np.asarray(matrix / matrix.sum(1, keepdims=True))


def _targets(pairs: dict[str, str] | None, classes: list[str]) -> list[int]:
    if not pairs:
        return [*range(1, len(classes)), 0]
    for name in sorted({*pairs, *pairs.values()} - set(classes)):
        raise InputError(f"noise.pairs: no class is called {name!r}. {nearest(name, classes)}")
    return [classes.index(pairs.get(name, name)) for name in classes]


def _read(name: str, classes: list[str]) -> Matrix:
    """A first row or column beyond the C × C numbers must name the classes, in any order."""
    if (path := one_file(name, "noise.matrix")).suffix.lower() == ".npy":
        cells = pd.DataFrame(np.atleast_2d(read_npy(path)).tolist())
    else:
        with discard_notes():
            cells = without_blank_rows(read_cells(path, read_utf8(path, None)))
        cells = cells.loc[:, (cells.apply(tidy) != "").any()]
    down, across = (int(size == len(classes) + 1) for size in cells.shape)
    rows = _order(cells.iloc[down:, 0], classes, path) if across else None
    columns = _order(cells.iloc[0, across:], classes, path) if down else None
    body = cells.iloc[down:, across:]
    flat = pd.Series(body.to_numpy(object).ravel(), dtype=str)
    matrix = as_numbers(flat, bool(has_decimal_commas(flat)))[0].reshape(body.shape)
    if (order := rows or columns) and matrix.shape == (len(classes), len(classes)):
        return np.asarray(matrix[order][:, columns or order])
    return matrix


def _order(cells: pd.Series, classes: list[str], path: Path) -> list[int]:
    names = tidy(cells).map(folded).tolist()
    for known in (list(map(folded, classes)), [str(number) for number in range(len(classes))]):
        if sorted(names) == sorted(known):
            return [names.index(name) for name in known]
    raise InputError(
        f"noise.matrix: {path} has a row or column more than the {len(classes)} classes, and "
        f"{some(tidy(cells))} are not their names: {some(classes)}."
    )
