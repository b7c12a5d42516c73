"""What .mat and .npz files have in common: named arrays of features, labels and splits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from fedsift.core.arrays import Mask
from fedsift.core.errors import InputError, nearest, some
from fedsift.core.evidence import Evidence
from fedsift.data.array_types import Features, allocate
from fedsift.data.dataset import Split
from fedsift.data.labels.coding import MAX_CLASSES

Subset = NDArray[Any]
"""Some rows as a file stores them: a mask of booleans, or row numbers as floats."""


@dataclass(frozen=True)
class NamedArrays:
    """A file's arrays, each of which is read when it is asked for.

    A method that finds an array unfit for its purpose raises an `InputError` that names it.

    Attributes:
        path: The file, for messages.
        names: The names of its arrays.
        read: Returns the dense or sparse array that has one of those names.
    """

    path: Path
    names: list[str]
    read: Callable[[str], Any]

    # Finding an array

    def find(self, spellings: Sequence[str]) -> str | None:
        """Return the name of the first of these arrays that the file has, ignoring case."""
        by_folded_name = {name.casefold(): name for name in self.names}
        for spelling in spellings:
            if spelling in self.names:
                return spelling
            if spelling.casefold() in by_folded_name:
                return by_folded_name[spelling.casefold()]
        return None

    def require(self, spellings: Sequence[str], what: str) -> str:
        """Return what `find` does, or refuse the file for having no ``what``, such as labels."""
        name = self.find(spellings)
        if not name:
            raise InputError(
                f"{self.path} has no {what}: expected {some(spellings)}, but it holds "
                f"{some(self.names, 20) or 'nothing'}."
            )
        return name

    def named(self, wanted: str, key: str) -> str:
        """Return the name of the array that the user asked for with the setting ``key``."""
        name = self.find([wanted])
        if not name:
            raise InputError(f"{key}: {self.path} has no {wanted!r}. {nearest(wanted, self.names)}")
        return name

    # Features and labels

    def matrix(self, name: str) -> Any:
        """Return a dense or sparse matrix of numbers. A vector becomes a column."""
        values = self.read(name)
        if not _holds_numbers(values) or values.ndim not in (1, 2) or 0 in values.shape:
            raise self.fault(name, "is not a matrix of numbers")
        return values[:, None] if values.ndim == 1 else values

    def by_row(self, name: str, rows: int) -> Any:
        """Return a matrix, transposed if need be so that it has this many rows."""
        matrix = self.matrix(name)
        if rows not in matrix.shape:
            raise self.fault(name, f"has shape {matrix.shape}, but there are {rows:,} rows")
        return matrix if matrix.shape[0] == rows else matrix.T

    def features(self, name: str, rows: int) -> Features:
        """Return a matrix as rows × d features of dense, finite float32."""
        matrix = self.by_row(name, rows)
        features = allocate(rows, matrix.shape[1:], np.float32)
        with np.errstate(over="ignore"):  # what overflows is infinite, and is refused below
            if sparse.issparse(matrix):
                sparse.csr_array(matrix, dtype=np.float32).toarray(out=features)
            else:
                features[:] = matrix
        is_finite = np.isfinite(features).all(1)
        if not is_finite.all():
            raise self.fault(name, f"holds NaN or an infinite value in row {is_finite.argmin()}")
        return features

    def of_width(self, name: str, width: int) -> Features:
        """Return n × ``width`` features, for a model that takes this many."""
        shape = self.matrix(name).shape
        if width not in shape:
            raise self.fault(name, f"has shape {shape}, but the model takes {width} features")
        rows = shape[0] if shape[1] == width else shape[1]
        return self.features(name, rows)

    def indicators(self, name: str, rows: int) -> Evidence:
        """Return a rows × classes matrix of 0 and 1, or of −1 and 1, as evidence."""
        matrix = self.by_row(name, rows)
        self.check_classes(name, matrix.shape[1])
        dense = _dense(matrix)
        if not (np.isfinite(dense) & (np.abs(dense) <= 1)).all():
            raise self.fault(name, "should mark each row's classes with 1, and the rest with 0")
        is_unlabelled = (dense <= 0).all(1, keepdims=True)
        return np.asarray((dense > 0) | is_unlabelled)

    def check_classes(self, name: str, count: int) -> None:
        """Refuse an array of labels that has too few or too many classes."""
        if not 2 <= count <= MAX_CLASSES:
            raise self.fault(name, f"has {count:,} classes; 2 to {MAX_CLASSES:,} are needed")

    # Splits

    def splits(self, names: Sequence[str | None], rows: int, first: int) -> list[Split]:
        """Return the splits that the file stores, if any.

        Each array holds masks or row numbers: one subset for each split, or one for all splits.
        If the file has only training rows, the remaining rows are the test rows, and vice versa.

        Args:
            names: The arrays of training, test and, optionally, stopping rows. Any may be None.
            rows: The number of rows in the file.
            first: The number of the first row, unless one of the row numbers is 0.
        """
        subsets = {name: self._subsets(name, rows) for name in names if name}
        if not (names[0] or names[1]):
            return []
        for stored in subsets.values():
            if any(subset.dtype != bool and (subset == 0).any() for subset in stored):
                first = 0

        splits = []
        for number in range(max(map(len, subsets.values()))):
            sides = np.zeros((3, rows), bool)  # training, test and stopping
            for side, name in enumerate(names):
                if name:
                    subset = self._subset_of_split(name, subsets[name], number)
                    sides[side] = self._as_mask(name, subset, rows, first)
            if (sides.sum(0) > 1).any():
                raise InputError(f"{self.path}: in split {number}, {some(subsets)} share rows.")
            for side in (0, 1):
                if not names[side]:
                    sides[side] = ~sides.any(0)
            splits.append(Split(*map(np.flatnonzero, sides)))
        return splits

    def _subsets(self, name: str, rows: int) -> list[Subset]:
        """Return the vectors of a cell array, or those along the longer side of a matrix."""
        stored = self.read(name)
        if stored.dtype == object:  # MATLAB's cell array
            vectors = [_dense(cell).ravel() for cell in stored.ravel()]
        else:
            matrix = _dense(self.matrix(name))
            if matrix.shape[0] > matrix.shape[1]:
                matrix = matrix.T
            vectors = list(matrix)
        if not vectors or not all(map(_holds_numbers, vectors)):
            raise self.fault(name, "holds neither masks nor row numbers")
        are_masks = all(len(vector) == rows and np.isin(vector, (0, 1)).all() for vector in vectors)
        dtype = bool if are_masks else float
        return [vector.astype(dtype) for vector in vectors]

    def _subset_of_split(self, name: str, subsets: list[Subset], number: int) -> Subset:
        if len(subsets) == 1:
            return subsets[0]
        if number >= len(subsets):
            raise self.fault(name, f"has no split {number}, unlike its partner")
        return subsets[number]

    def _as_mask(self, name: str, subset: Subset, rows: int, first: int) -> Mask:
        if subset.dtype == bool:
            return subset
        if not np.isin(subset - first, np.arange(rows)).all():
            raise self.fault(name, f"names a row that is not among the {rows:,}")
        mask = np.zeros(rows, bool)
        mask[subset.astype(int) - first] = True
        return mask

    def fault(self, name: str, problem: str) -> InputError:
        """Return the refusal of an array. ``problem`` continues a sentence after its name."""
        return InputError(f"{self.path}: {name!r} {problem}.")


def _holds_numbers(array: Any) -> bool:
    return array.dtype.kind in "biuf"  # booleans, integers or floats


def _dense(matrix: Any) -> NDArray[Any]:
    return np.asarray(matrix.toarray() if sparse.issparse(matrix) else matrix)
