"""Choose rows for the review page: those that pass its filters, and a decision for all of them.

A row's *key* is its index among all rows under review, as in `Review.rows`. The methods here
take time for every row, so the page calls them when a filter changes, and never for a decision.
"""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, NonNegativeInt

from fedsift.core.arrays import Indices, Mask
from fedsift.core.decisions import DROPPED, UNSURE
from fedsift.core.errors import InputError
from fedsift.core.evidence import NO_LABEL, Labels
from fedsift.reviewing.review import Review
from fedsift.reviewing.row_content import RowContent
from fedsift.reviewing.search import SearchIndex

GroupDecision = Literal["keep", "accept", "unsure", "drop"] | NonNegativeInt  # or a class

_MAX_LISTED_PAIRS = 30


class Filters(BaseModel):
    """Which rows the page goes through, and in what order. Classes and sites are given by index.

    Attributes:
        search: Words that the row's id or cells must all contain.
        given: The class that the row came with, ``none``, or ``several`` for a candidate set.
        suggested: The class that the audit suggests.
        site: The row's site.
        action: The audit's verdict, as in audit.csv, or ``learned`` for the rows whose verdict or
            suggestion the last Learn has changed.
        show: Whether to take the rows without a decision, those with one, or all.
        order: The review queue, the most suspect first, or site by site as in the user's files.
    """

    search: str = ""
    given: int | Literal["none", "several"] | None = None
    suggested: int | None = None
    site: int | None = None
    action: str | None = None
    show: Literal["undecided", "decided", "all"] = "undecided"
    order: Literal["queue", "suspicion", "source"] = "queue"


class Selector:
    """Applies the page's filters to a review.

    Args:
        review: The open review.
        contents: The user's own rows at each of its sites.

    Attributes:
        changed_by_learning: The keys of the rows that the last Learn on this page has changed.
    """

    def __init__(self, review: Review, contents: Sequence[RowContent]) -> None:
        self._review = review
        self._contents = contents
        self.changed_by_learning: Indices = np.zeros(0, np.int64)

    def sequence(self, filters: Filters, include: int | None = None) -> dict[str, Any]:
        """List the rows that pass the filters.

        A row whose id was searched for comes first, whether or not it is decided.

        Args:
            filters: The page's filters.
            include: The key of a row to list even if it does not pass, as it is on the screen.

        Returns:
            The rows' ``keys`` in order, those of them that are ``decided``, and the number of rows
            that are ``matching`` the filters.
        """
        passes = self._passing(filters)
        matching = int(passes.sum())
        if include is not None and 0 <= include < len(passes):
            passes[include] = True

        keys = self._ordered_keys(filters.order)
        if filters.search:
            other_filters = filters.model_copy(update={"search": "", "show": "all"})
            is_named = self._index.named(filters.search) & self._passing(other_filters)
            passes |= is_named
            keys = keys[np.argsort(~is_named[keys], kind="stable")]
        keys = keys[passes[keys]]
        decided = keys[self._review.answers[keys] != NO_LABEL]
        return {"keys": keys.tolist(), "decided": decided.tolist(), "matching": matching}

    def group_plan(self, filters: Filters, decision: GroupDecision) -> dict[str, Any]:
        """Work out what one decision would do to all rows that pass the filters. Nothing is saved.

        Returns:
            The ``rows``, their new ``answers`` and what each answer ``was``, which the page sends
            back to confirm them. The rest describes them: the counts of their ``outcomes``, the
            commonest ``pairs`` of a given label and another result, and how many rows are
            ``unlisted`` there, are ``skipped`` for lack of a label to keep, or have a decision that
            would be ``replaced``.
        """
        keys = np.flatnonzero(self._passing(filters))
        answers = self._group_answers(keys, decision)
        has_answer = answers != NO_LABEL
        keys = keys[has_answer]
        answers = answers[has_answer]
        was = self._review.answers[keys]
        is_kept = answers == self._review.rows.label[keys]

        result_names = dict(enumerate(self._review.classes)) | {
            UNSURE: "(unsure)",
            DROPPED: "(dropped)",
        }
        given_labels = self._review.rows.label_text[keys[~is_kept]]
        pair_counts = Counter(zip(given_labels, answers[~is_kept].tolist(), strict=True))
        commonest = pair_counts.most_common(_MAX_LISTED_PAIRS)
        pairs = [
            {"given": given or "(no label)", "result": result_names[answer], "count": count}
            for (given, answer), count in commonest
        ]
        return {
            "rows": keys.tolist(),
            "answers": answers.tolist(),
            "was": was.tolist(),
            "outcomes": {
                "changed": int(((answers >= 0) & ~is_kept).sum()),
                "kept": int(is_kept.sum()),
                "marked unsure": int((answers == UNSURE).sum()),
                "dropped": int((answers == DROPPED).sum()),
            },
            "pairs": pairs,
            "unlisted": pair_counts.total() - sum(count for _, count in commonest),
            "skipped": int((~has_answer).sum()),
            "replaced": int(((was != NO_LABEL) & (was != answers)).sum()),
        }

    @cached_property
    def _index(self) -> SearchIndex:
        return SearchIndex(self._contents)

    def _passing(self, filters: Filters) -> Mask:
        """Mark the rows that pass all filters, by key."""
        rows = self._review.rows
        passes = np.ones(len(rows.site), bool)
        if filters.show != "all":
            passes &= (self._review.answers != NO_LABEL) == (filters.show == "decided")
        if filters.site is not None:
            passes &= rows.site == filters.site
        if filters.suggested is not None:
            passes &= rows.suggested == filters.suggested
        if filters.action == "learned":
            passes &= np.isin(np.arange(len(passes)), self.changed_by_learning)
        elif filters.action is not None:
            passes &= rows.action == filters.action

        if filters.given == "none":
            passes &= rows.label_text == ""
        elif filters.given == "several":
            passes &= (rows.label == NO_LABEL) & (rows.label_text != "")
        elif filters.given is not None:
            passes &= rows.label == filters.given

        if filters.search:
            passes &= self._index.containing(filters.search)
        return passes

    def _ordered_keys(self, order: str) -> Indices:
        rows = self._review.rows
        if order == "suspicion":
            return np.argsort(-rows.suspicion, kind="stable")
        if order == "source":
            keys = [
                start + content.source_order
                for start, content in zip(rows.starts, self._contents, strict=True)
            ]
            return np.concatenate(keys)
        return rows.queue

    def _group_answers(self, keys: Indices, decision: GroupDecision) -> Labels:
        """Return each row's answer under a decision, or `NO_LABEL` if it has no label to keep."""
        match decision:
            case "keep":
                return self._review.rows.label[keys]
            case "accept":
                return self._review.rows.suggested[keys]
            case "unsure":
                return np.full(len(keys), UNSURE)
            case "drop":
                return np.full(len(keys), DROPPED)
        if decision >= len(self._review.classes):
            raise InputError(f"There is no class number {decision}.")
        return np.full(len(keys), decision)
