"""Evidence: one type for every imperfect label.

It is an n × C matrix of booleans. A row has one True for a given (perhaps wrong) label, several
for a candidate set, and is all True when it has no label.
"""

import numpy as np
from numpy.typing import NDArray

Evidence = NDArray[np.bool_]
Labels = NDArray[np.int64]

NO_LABEL = -1


def from_labels(labels: Labels, classes: int) -> Evidence:
    """Return the evidence for class numbers, some of which may be ``NO_LABEL``."""
    return np.asarray((labels[:, None] == np.arange(classes)) | (labels[:, None] == NO_LABEL))


def single_labels(evidence: Evidence) -> Labels:
    """Return each row's class where the evidence names exactly one, else ``NO_LABEL``."""
    return np.where(evidence.sum(1) == 1, evidence.argmax(1), NO_LABEL)


def class_counts(evidence: Evidence) -> NDArray[np.int64]:
    """Count the single labels, by class."""
    return np.asarray(evidence[evidence.sum(1) == 1].sum(0))


def is_informative(evidence: Evidence) -> NDArray[np.bool_]:
    """Mark the rows that rule something out. An empty set says as little as a full one."""
    return np.asarray(evidence.any(1) & ~evidence.all(1))


def is_ambiguous(evidence: Evidence) -> NDArray[np.bool_]:
    """Mark the rows that have a candidate set."""
    return np.asarray(is_informative(evidence) & (evidence.sum(1) > 1))


def memberships(evidence: Evidence) -> NDArray[np.float32]:
    """Share each row equally among its candidates. A row without a label gets zeros."""
    kept = (evidence & is_informative(evidence)[:, None]).astype(np.float32)
    return np.asarray(kept / kept.sum(1, keepdims=True).clip(min=1))
