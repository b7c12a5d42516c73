"""DPCLS across sites: a dissimilarity with one column for each candidate set, not for each row.

Most dissimilar pairs of rows span sites, so a site cannot hold D for them. It holds D between its
own rows and the federation's distinct sets. For each set, the sites share the number of rows c and
the sum T of their confidences. The other symbols are those of `dpcls`.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from fedsift.methods.dpcls.solver import Candidates, disjoint, penalty, project
from fedsift.methods.label_propagation import as_shares
from fedsift.methods.neighbours import Array, conjugate_gradients, laplacian

_STEP = 0.7
_ROWS = 1000  # AT is a sum over rows; past this many it is scaled down, or it would drown P
_TOLERANCE = 1e-4


def common_sets(candidates: Candidates) -> tuple[Candidates, NDArray[np.int64]]:
    """Return the distinct sets, commonest first, and the number of rows with each."""
    sets, rows = np.unique(candidates, axis=0, return_counts=True)
    order = np.argsort(-rows, kind="stable")
    return sets[order], rows[order]


def membership(candidates: Candidates, sets: Candidates) -> sparse.csr_array:
    """Return the sets × rows matrix that has a 1 where a row has exactly that set."""
    places = {held.tobytes(): place for place, held in enumerate(sets)}
    found = np.array([places.get(held.tobytes(), -1) for held in candidates], np.int64)
    rows = np.flatnonzero(found >= 0)
    ones = np.ones(len(rows), np.float32)
    return sparse.csr_array((ones, (found[rows], rows)), shape=(len(sets), len(candidates)))


@dataclass(frozen=True)
class SetDissimilarity:
    """One site's variables."""

    confidences: Array  # F, n × C
    bounded: Array  # A, n × sets
    multipliers: Array  # Φ, n × sets

    @classmethod
    def start(cls, candidates: Candidates, sets: int) -> Self:
        bounded, multipliers = (np.zeros((len(candidates), sets), np.float32) for _ in range(2))
        return cls(as_shares(candidates.astype(np.float32)), bounded, multipliers)

    def step(
        self,
        passes: int,
        fitted: Array,
        candidates: Candidates,
        weights: sparse.csr_array,
        sets: Candidates,
        totals: Array,
        alpha: float = 0.01,
        beta: float = 0.001,
    ) -> "SetDissimilarity":
        """Make one pass. ``fitted`` is P, ``weights`` the neighbour graph and ``totals`` T."""
        mu = penalty(passes)
        push = self.bounded @ totals * (_ROWS / max(_ROWS, float(totals.sum())))
        target = project(fitted - alpha * push, candidates)
        confidences = (1 - _STEP) * self.confidences + _STEP * target
        if not (alpha and len(sets)):
            return replace(self, confidences=confidences)
        system = 2 * beta / mu * laplacian(weights) + sparse.eye_array(len(candidates))
        right = self.bounded - self.multipliers / mu
        smooth = conjugate_gradients(system.astype(np.float32), right, _TOLERANCE, self.bounded)
        # Rows of F sum to 1, so a row of T sums to its set's c.
        similarity = confidences @ as_shares(totals).T
        bounded = smooth + (self.multipliers - alpha * similarity) / mu
        bounded = bounded.clip(disjoint(candidates, sets), 1)
        return SetDissimilarity(confidences, bounded, self.multipliers + mu * (smooth - bounded))
