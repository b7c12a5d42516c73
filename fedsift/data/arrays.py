"""What .mat and .npz files have in common: named arrays of features, labels and splits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from fedsift.core.errors import InputError, nearest, some
from fedsift.core.evidence import Evidence
from fedsift.data.labels.coding import MAX_CLASSES
from fedsift.data.site_data import Features, allocate
from fedsift.data.tables import Indices

FEATURELESS = "The nodes have no features, so only the trainer labelprop can tell them apart."


@dataclass(frozen=True)
class Split:
    """The places of the rows that train, that are scored, and that decide when to stop."""

    train: Indices
    test: Indices
    stopping: Indices = field(default_factory=lambda: np.zeros(0, np.int64))


@dataclass(frozen=True)
class Arrays:
    """A file's arrays, each of which is read when it is asked for."""

    path: Path
    names: list[str]
    read: Callable[[str], Any]

    def find(self, spellings: Sequence[str]) -> str | None:
        """Return the name of the first of these arrays that the file has, in any case."""
        folded = {name.casefold(): name for name in self.names}
        found = (s if s in self.names else folded.get(s.casefold()) for s in spellings)
        return next(filter(None, found), None)

    def require(self, spellings: Sequence[str], what: str) -> str:
        if name := self.find(spellings):
            return name
        raise InputError(
            f"{self.path} has no {what}: expected {some(spellings)}, but it holds "
            f"{some(self.names, 20) or 'nothing'}."
        )

    def named(self, wanted: str, key: str) -> str:
        """Return the name of the array that a key means."""
        if name := self.find([wanted]):
            return name
        raise InputError(f"{key}: {self.path} has no {wanted!r}. {nearest(wanted, self.names)}")

    def matrix(self, name: str) -> Any:
        """Return a dense or sparse matrix of numbers. A vector becomes a column."""
        values = self.read(name)
        if values.dtype.kind not in "biuf" or values.ndim not in (1, 2) or 0 in values.shape:
            raise self.fault(name, "is not a matrix of numbers")
        return values[:, None] if values.ndim == 1 else values

    def by_row(self, name: str, rows: int) -> Any:
        """Return a matrix, transposed if need be so that it has this many rows."""
        matrix = self.matrix(name)
        if rows not in matrix.shape:
            raise self.fault(name, f"has shape {matrix.shape}, but there are {rows:,} rows")
        return matrix if matrix.shape[0] == rows else matrix.T

    def features(self, name: str, rows: int) -> Features:
        matrix = self.by_row(name, rows)
        features = allocate(rows, matrix.shape[1:], np.float32)
        with np.errstate(over="ignore"):
            if sparse.issparse(matrix):
                sparse.csr_array(matrix, dtype=np.float32).toarray(out=features)
            else:
                features[:] = matrix
        if not (finite := np.isfinite(features).all(1)).all():
            raise self.fault(name, f"holds NaN or an infinite value in row {finite.argmin()}")
        return features

    def of_width(self, name: str, width: int) -> Features:
        """Return features for a model that takes this many."""
        if width not in (shape := self.matrix(name).shape):
            raise self.fault(name, f"has shape {shape}, but the model takes {width} features")
        return self.features(name, shape[0] if shape[1] == width else shape[1])

    def indicators(self, name: str, rows: int) -> Evidence:
        """Return a rows × classes matrix of 0 and 1, or of −1 and 1, as evidence."""
        matrix = self.by_row(name, rows)
        self.check_classes(name, matrix.shape[1])
        dense = _dense(matrix)
        if not (np.isfinite(dense) & (np.abs(dense) <= 1)).all():
            raise self.fault(name, "should mark each row's classes with 1, and the rest with 0")
        return np.asarray((dense > 0) | (dense <= 0).all(1, keepdims=True))

    def splits(self, names: Sequence[str | None], rows: int, first: int) -> list[Split]:
        """Return the splits in the arrays of training, test and stopping rows; any may be None.

        They hold masks, or row numbers that count from ``first`` unless one of them is 0.
        """
        stored = {name: self._subsets(name, rows) for name in names if name}
        if not (names[0] or names[1]):
            return []
        numbered = [part for parts in stored.values() for part in parts if part.dtype != bool]
        first = 0 if any((part == 0).any() for part in numbered) else first
        splits = []
        for number in range(max(map(len, stored.values()))):
            marked = np.zeros((3, rows), bool)
            for place, name in enumerate(names):
                if name:
                    if len(parts := stored[name]) > 1 and number >= len(parts):
                        raise self.fault(name, f"has no split {number}, unlike its partner")
                    part = parts[number % len(parts)]
                    if part.dtype != bool and not np.isin(part - first, np.arange(rows)).all():
                        raise self.fault(name, f"names a row that is not among the {rows:,}")
                    marked[place, part if part.dtype == bool else part.astype(int) - first] = True
            if (marked.sum(0) > 1).any():
                raise InputError(f"{self.path}: in split {number}, {some(stored)} share rows.")
            marked[[not name for name in names[:2]] + [False]] = ~marked.any(0)
            splits.append(Split(*map(np.flatnonzero, marked)))
        return splits

    def _subsets(self, name: str, rows: int) -> list[NDArray[Any]]:
        if (stored := self.read(name)).dtype == object:  # a cell array
            parts = [_dense(part).ravel() for part in stored.ravel()]
        else:
            matrix = _dense(self.matrix(name))
            parts = list(matrix.T if matrix.shape[0] > matrix.shape[1] else matrix)
        if not parts or any(part.dtype.kind not in "biuf" for part in parts):
            raise self.fault(name, "holds neither masks nor row numbers")
        masks = all(len(part) == rows and np.isin(part, (0, 1)).all() for part in parts)
        return [part.astype(bool if masks else float) for part in parts]

    def check_classes(self, name: str, count: int) -> None:
        if not 2 <= count <= MAX_CLASSES:
            raise self.fault(name, f"has {count:,} classes; 2 to {MAX_CLASSES:,} are needed")

    def fault(self, name: str, problem: str) -> InputError:
        return InputError(f"{self.path}: {name!r} {problem}.")


def _dense(matrix: Any) -> NDArray[Any]:
    return np.asarray(matrix.toarray() if sparse.issparse(matrix) else matrix)
