"""Evidence: one type for every imperfect label.

It is an n × C matrix of booleans. A row has one True for a given (perhaps wrong) label, several
for a candidate set, and is all True when it has no label. With three classes::

    [False, True,  False]   labelled as class 1
    [True,  True,  False]   class 0 or class 1
    [True,  True,  True ]   unlabelled

Throughout fedsift, n is a number of rows, C the number of classes, and d a number of features.
"""

import numpy as np
from numpy.typing import NDArray

Evidence = NDArray[np.bool_]
Labels = NDArray[np.int64]
"""For each row, a class from 0 to C − 1, or ``NO_LABEL``."""

NO_LABEL = -1


def from_labels(labels: Labels, classes: int) -> Evidence:
    """Return the n × C evidence for n labels, some of which may be ``NO_LABEL``."""
    one_hot = labels[:, None] == np.arange(classes)
    is_unlabelled = labels[:, None] == NO_LABEL
    return np.asarray(one_hot | is_unlabelled)


def single_labels(evidence: Evidence) -> Labels:
    """Return each row's class where the evidence names exactly one, else ``NO_LABEL``."""
    return np.where(evidence.sum(1) == 1, evidence.argmax(1), NO_LABEL)


def class_counts(evidence: Evidence) -> NDArray[np.int64]:
    """Return the number of rows of each class, counting only those with a single label."""
    return np.asarray(evidence[evidence.sum(1) == 1].sum(0))


def is_informative(evidence: Evidence) -> NDArray[np.bool_]:
    """Mark the rows with a label or a candidate set. An empty set counts as no label."""
    return np.asarray(evidence.any(1) & ~evidence.all(1))


def is_ambiguous(evidence: Evidence) -> NDArray[np.bool_]:
    """Mark the rows that have a candidate set."""
    return np.asarray(is_informative(evidence) & (evidence.sum(1) > 1))


def memberships(evidence: Evidence) -> NDArray[np.float32]:
    """Return n × C weights: 1 / k for each of a row's k candidates, and 0 if it has no label."""
    candidates = (evidence & is_informative(evidence)[:, None]).astype(np.float32)
    return np.asarray(candidates / candidates.sum(1, keepdims=True).clip(min=1))
