"""What a person has decided about rows."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedsift.core.evidence import NO_LABEL, Evidence, Labels, from_labels, single_labels

UNSURE, DROPPED = -2, -3


@dataclass(frozen=True)
class Decisions:
    answers: Labels  # a class, ``UNSURE``, ``DROPPED``, or ``NO_LABEL`` for a row that waits
    before: Evidence  # of the answered rows, as it came
    weights: NDArray[np.float64]  # see `sampling.sample_weights`

    @classmethod
    def none(cls, evidence: Evidence) -> Self:
        return cls(np.full(len(evidence), NO_LABEL), evidence, np.zeros(len(evidence)))

    def __getitem__(self, rows: Any) -> "Decisions":
        return Decisions(self.answers[rows], self.before[rows], self.weights[rows])

    @property
    def fixed(self) -> NDArray[np.bool_]:
        """Mark the rows that have been given a class."""
        return np.asarray(self.answers >= 0)

    @property
    def dropped(self) -> NDArray[np.bool_]:
        return np.asarray(self.answers == DROPPED)

    @property
    def checked(self) -> NDArray[np.bool_]:
        """Mark the fixed rows that came with a single label, which was thus right or wrong."""
        return np.asarray(self.fixed & (single_labels(self.before) != NO_LABEL))

    def applied(self, evidence: Evidence) -> Evidence:
        """Return the evidence with the decided classes. A dropped row has no label."""
        decided = from_labels(self.answers.clip(min=NO_LABEL), evidence.shape[1])
        return np.where((self.fixed | self.dropped)[:, None], decided, evidence)

    def undone(self, evidence: Evidence) -> Evidence:
        """Return the evidence as it was before any decision."""
        return np.where((self.fixed | self.dropped)[:, None], self.before, evidence)
