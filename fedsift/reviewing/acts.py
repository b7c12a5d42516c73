"""Check a request to decide some rows, and split it among their sites."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fedsift.core.arrays import Indices, Mask
from fedsift.core.decisions import DROPPED
from fedsift.core.errors import InputError
from fedsift.core.evidence import NO_LABEL, Labels


@dataclass(frozen=True)
class Act:
    """New decisions on k of one site's rows. Indexing selects rows.

    Attributes:
        places: k, the rows.
        answers: k, their new decisions, as in `Decisions.answers`.
        was: k, the decisions that the reviewer saw, or None if they are not to be checked.
        in_group: k, whether each was decided with a whole group.
    """

    places: Indices
    answers: Labels
    was: Labels | None
    in_group: Mask

    def __getitem__(self, rows: Indices | Mask) -> "Act":
        was = None if self.was is None else self.was[rows]
        return Act(self.places[rows], self.answers[rows], was, self.in_group[rows])


def acts_by_site(
    sizes: Indices,
    class_count: int,
    keys: ArrayLike,
    answers: ArrayLike,
    was: ArrayLike | None,
    in_group: ArrayLike,
) -> dict[int, Act]:
    """Return the act at each site that has any of the rows, by the site's index.

    Args:
        sizes: The number of rows at each site.
        class_count: The number of classes.
        keys: The rows, as `Rows` numbers them.
        answers: Their new decisions: one for each row, or one for all.
        was: Likewise, the decisions that the reviewer saw, or None.
        in_group: Likewise, whether they were decided together.

    Raises:
        InputError: There is no such row or class, a row is named twice, or the lengths differ.
    """
    try:
        row_keys = np.asarray(keys, np.int64).ravel()
        new_answers = np.broadcast_to(np.asarray(answers, np.int64), row_keys.shape)
        old_answers = None
        if was is not None:
            old_answers = np.broadcast_to(np.asarray(was, np.int64), row_keys.shape)
        grouped = np.broadcast_to(np.asarray(in_group, bool), row_keys.shape)
    except (ValueError, OverflowError):
        raise InputError("Each row needs one decision, and both must be whole numbers.") from None

    ends = sizes.cumsum()
    if ((row_keys < 0) | (row_keys >= ends[-1])).any():
        raise InputError("There is no such row.")
    if ((new_answers < DROPPED) | (new_answers >= class_count)).any():
        raise InputError("There is no such class.")
    if len(np.unique(row_keys)) < len(row_keys):
        raise InputError("A row is named twice.")

    sites = ends.searchsorted(row_keys, side="right")
    places = row_keys - (ends - sizes)[sites]
    whole = Act(places, new_answers, old_answers, grouped & (new_answers != NO_LABEL))
    return {site: whole[sites == site] for site in np.unique(sites).tolist()}
