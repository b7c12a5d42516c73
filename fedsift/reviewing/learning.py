"""Learn from the sites' decisions, and say what that has changed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fedsift.auditing.stages.beliefs import Beliefs
from fedsift.auditing.stages.feedback import LocalTeachers, fit_correction
from fedsift.core.arrays import Indices, Mask
from fedsift.reviewing.rows import Rows
from fedsift.reviewing.site_state import SiteState

OnProgress = Callable[[float, str], object]
"""A callback that gets the share of the work that is done, from 0 to 1, and the next step."""


@dataclass(frozen=True)
class Learned:
    """What a Learn has changed. All counts of rows are of those without a decision.

    Attributes:
        decisions: How many decisions it learned from. It is 0 if they were too few.
        suggestions_changed: How many rows have another suggested class.
        relabel_before: How many rows had the action ``relabel``.
        relabel_after: How many have it now.
        fill_before: How many had the action ``fill``.
        fill_after: How many have it now.
        review_before: How many had the action ``review``.
        review_after: How many have it now.
        changed_rows: The keys of the rows that have another suggestion or action.
    """

    decisions: int
    suggestions_changed: int
    relabel_before: int
    relabel_after: int
    fill_before: int
    fill_after: int
    review_before: int
    review_after: int
    changed_rows: Indices

    @classmethod
    def between(cls, before: Rows, after: Rows, is_waiting: Mask, decisions: int) -> Self:
        """Compare the waiting rows before and after a Learn from so many decisions."""
        has_new_suggestion = is_waiting & (before.suggested != after.suggested)
        has_new_action = is_waiting & (before.action != after.action)

        def count(rows: Rows, action: str) -> int:
            return int((is_waiting & (rows.action == action)).sum())

        return cls(
            decisions=decisions,
            suggestions_changed=int(has_new_suggestion.sum()),
            relabel_before=count(before, "relabel"),
            relabel_after=count(after, "relabel"),
            fill_before=count(before, "fill"),
            fill_after=count(after, "fill"),
            review_before=count(before, "review"),
            review_after=count(after, "review"),
            changed_rows=np.flatnonzero(has_new_suggestion | has_new_action),
        )


def learn_beliefs(
    learners: Sequence[SiteState], teachers: Sequence[SiteState], progress: OnProgress
) -> tuple[list[Beliefs], int]:
    """Correct the run's beliefs by the decisions. What was learned before plays no part.

    Args:
        learners: The sites whose beliefs are wanted.
        teachers: The sites whose decisions count. They include the learners.
        progress: Gets the shares from 0.1 to 0.6. The rest of a Learn is the caller's work.

    Returns:
        Each learner's beliefs, and the number of decisions that were learned from.
    """
    progress(0.1, "Learning from the decisions")
    total_rows = sum(len(state.answers) for state in teachers)
    rows_by_state = {}
    for state in teachers:
        grounds = state.stored.grounds
        rows = replace(grounds.rows, part=len(state.answers) / total_rows)
        # A decision that the judge was fitted to cannot also correct it.
        rows_by_state[state] = rows.with_decisions(state.decisions, ~grounds.seen)
    correction = fit_correction(LocalTeachers(list(rows_by_state.values())))

    beliefs = []
    for index, state in enumerate(learners):
        progress(0.4 + 0.2 * index / len(learners), "Updating the suggestions")
        beliefs.append(state.stored.grounds.beliefs.taught(rows_by_state[state], correction))
    return beliefs, correction.rows
