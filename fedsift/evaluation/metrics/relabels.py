"""Compare the labels that a method trains on with the given labels and the true ones.

A row's *training label* is the likeliest class of its target. A *relabel* is a training label that
is not the given label. That covers a replaced label, a soft label that has moved to another class,
a label that is filled in, and a choice among candidates.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedsift.core.arrays import Array
from fedsift.core.evidence import NO_LABEL, Labels

Measured = tuple[float, int]
"""A share, and the number of rows that it is measured on. On 0 rows, the share is 0."""

LABEL_FIGURES = ("wrong_in_training", "relabelled", "relabel_precision", "relabel_recall")


class LabelCounts(NamedTuple):
    """Counts of rows with a known true class. Those of several sites can be added.

    Attributes:
        trained: The rows with a training label.
        trained_wrong: Those whose training label is wrong.
        rows: The rows that could be relabelled.
        imperfect: Those whose given label is wrong, missing or a set of candidates.
        relabels: The rows that are relabelled.
        right_relabels: Those that are relabelled to their true class.
    """

    trained: int
    trained_wrong: int
    rows: int
    imperfect: int
    relabels: int
    right_relabels: int

    @classmethod
    def of(
        cls, true: Labels, given: Labels, training: Labels, hidden: NDArray[np.bool_] | None = None
    ) -> "LabelCounts":
        """Count n rows. Any of their three labels may be ``NO_LABEL``.

        Args:
            true: The true classes.
            given: The given single labels.
            training: The training labels.
            hidden: Marks the rows whose given labels are set aside, and so cannot be relabelled.
        """
        is_known = true != NO_LABEL
        is_trained = is_known & (training != NO_LABEL)
        is_counted = is_known if hidden is None else is_known & ~hidden
        is_relabel = is_counted & is_trained & (training != given)
        return cls(
            trained=int(np.count_nonzero(is_trained)),
            trained_wrong=int(np.count_nonzero(is_trained & (training != true))),
            rows=int(np.count_nonzero(is_counted)),
            imperfect=int(np.count_nonzero(is_counted & (given != true))),
            relabels=int(np.count_nonzero(is_relabel)),
            right_relabels=int(np.count_nonzero(is_relabel & (training == true))),
        )

    def figures(self) -> dict[str, Measured]:
        """Return the `LABEL_FIGURES`, by name."""
        return {
            "wrong_in_training": measured(self.trained_wrong, self.trained),
            "relabelled": measured(self.relabels, self.rows),
            "relabel_precision": measured(self.right_relabels, self.relabels),
            "relabel_recall": measured(self.right_relabels, self.imperfect),
        }


def likeliest_classes(targets: Array, given: Labels) -> Labels:
    """Return the class of highest weight in each of n × C targets.

    A tie goes to the row's given label if that is among the highest. Any other tie, and a row of
    zeros, gives ``NO_LABEL``.
    """
    rows = np.arange(len(targets))
    likeliest = targets.argmax(1)
    highest = targets[rows, likeliest]
    is_highest = (targets == highest[:, None]) & (highest[:, None] > 0)
    keeps_given = (given != NO_LABEL) & is_highest[rows, given]
    clear_choices = np.where(is_highest.sum(1) == 1, likeliest, NO_LABEL)
    return np.where(keeps_given, given, clear_choices)


def measured(count: float, rows: int) -> Measured:
    """Return ``count`` as a share of ``rows``."""
    return float(count / max(rows, 1)), int(rows)


def memorisation_figures(memorised: Measured) -> dict[str, float | None]:
    """Return what result.json says of the wrong labels that a model predicts."""
    _, rows = memorised
    return values_or_none({"memorised": memorised}) | {"memorised_rows": rows}


def pooled(shares: Iterable[Measured]) -> Measured:
    """Return the mean of shares from 0 to 1, weighted by their rows."""
    values, rows = np.array([(0, 0), *shares], float).T  # (0, 0) keeps the shape if there are none
    return measured(values.clip(0, 1) @ rows, rows.sum())


def values_or_none(figures: dict[str, Measured]) -> dict[str, float | None]:
    """Drop the row counts. A figure that was measured on no row becomes None."""
    return {name: value if rows else None for name, (value, rows) in figures.items()}
