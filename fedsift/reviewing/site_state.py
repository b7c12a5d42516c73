"""The one state of a site under review, from which every figure and every file is made.

It has three parts: the audit that the run stored, what was last learned, and the decisions. A state
never changes. A decision makes a new one, so any thread may read a state without a lock.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fedsift.auditing.stages.beliefs import Beliefs
from fedsift.auditing.stages.sampling import sample_weights
from fedsift.auditing.stages.verdicts import Verdicts, make_verdicts
from fedsift.core.arrays import Array, Indices, Mask
from fedsift.core.decisions import Decisions
from fedsift.core.evidence import NO_LABEL, Evidence, Labels
from fedsift.data.site_data import SiteData
from fedsift.store.audit_figures import site_totals
from fedsift.store.corrected_file import Changes, find_changes, is_applied
from fedsift.store.lesson_file import Lesson
from fedsift.store.review_file import StoredReview


@dataclass(frozen=True, eq=False)
class SiteState:
    """A site's n rows at one moment of a review.

    Attributes:
        stored: What the run left in review.safetensors.
        original: n × C, the labels as they came, before any decision.
        lesson: What was last learned, or what the run concluded.
        answers: n, the decisions, as in `Decisions.answers`.
        in_group: n, marks those that were made on a whole group at once.
    """

    stored: StoredReview
    original: Evidence
    lesson: Lesson
    answers: Labels
    in_group: Mask

    @classmethod
    def of_run(cls, stored: StoredReview) -> "SiteState":
        """Return the state in which the run left the site."""
        site = stored.site
        decisions = site.decisions or Decisions.none(site.evidence)
        beliefs = stored.grounds.beliefs
        verdicts = make_verdicts(beliefs, site.evidence, decisions, stored.seed, site.name)
        lesson = Lesson(
            beliefs, decisions.answers, verdicts.places, verdicts.chances, decisions.weights
        )
        original = decisions.undone(site.evidence)
        return cls(stored, original, lesson, decisions.answers, decisions.unread)

    # What follows from the state

    @cached_property
    def decisions(self) -> Decisions:
        """The decisions, with the weights of the sample that they form."""
        lesson = self.lesson
        decisions = Decisions(self.answers, self.original, lesson.weights, self.in_group)
        weights = sample_weights(lesson.weights, lesson.places, lesson.chances, decisions.read)
        return replace(decisions, weights=weights.astype(np.float64))

    @cached_property
    def site(self) -> SiteData:
        """The site's rows, with the decisions applied to their labels."""
        evidence = self.decisions.applied(self.original)
        return replace(self.stored.site, evidence=evidence, decisions=self.decisions)

    @cached_property
    def verdicts(self) -> Verdicts:
        """Each row's verdict. Its ``places`` count from 1 through the rows that are still waiting.

        A row whose decision was undone after a Learn is in no queue, and comes first.
        """
        waiting = np.flatnonzero(self.answers == NO_LABEL)
        in_queue_order = waiting[self.lesson.places[waiting].argsort(kind="stable")]
        queue_places = np.zeros(len(self.answers), np.int64)
        queue_places[in_queue_order] = np.arange(1, len(waiting) + 1)

        queue = (queue_places, self.lesson.chances)
        evidence = self.site.evidence
        verdicts = self._verdicts(self.lesson.beliefs, evidence, self.decisions, queue)
        run_beliefs = self.stored.grounds.beliefs
        if self.lesson.beliefs is run_beliefs:
            return verdicts
        # The estimate rests on the run's probabilities, so it follows from the decisions alone.
        return replace(verdicts, noise=run_beliefs.noise(evidence, self.decisions))

    def undecided_verdicts(self) -> Verdicts:
        """Return what the audit says of each row if it has no decision."""
        lesson = self.lesson
        return self._verdicts(lesson.beliefs, self.original, None, (lesson.places, lesson.chances))

    @cached_property
    def totals(self) -> dict[str, Any]:
        """The totals from which result.json's figures are made."""
        run_started_with = self.stored.site.decisions
        return site_totals(self.lesson.beliefs, self.verdicts, self.decisions, run_started_with)

    def changes(self, only_decisions: bool = False) -> Changes:
        """Return what the state changes in the user's own rows.

        Args:
            only_decisions: Whether to leave out the audit's own ``relabel`` and ``fill``.
        """
        accepted = is_applied(self.verdicts.action) & (not only_decisions)
        return find_changes(self.site, self.stored.classes, self.verdicts.suggested, accepted)

    def _verdicts(
        self,
        beliefs: Beliefs,
        evidence: Evidence,
        decisions: Decisions | None,
        queue: tuple[Labels, Array] | None = None,
    ) -> Verdicts:
        stored = self.stored
        return make_verdicts(beliefs, evidence, decisions, stored.seed, stored.site.name, queue)

    # The next state

    def decided(self, places: Indices, answers: Labels, in_group: Mask) -> "SiteState":
        """Return the state with these answers on the rows at these places."""
        all_answers = self.answers.copy()
        all_answers[places] = answers
        all_in_group = self.in_group.copy()
        all_in_group[places] = in_group
        return replace(self, answers=all_answers, in_group=all_in_group)

    def next_lesson(self, beliefs: Beliefs, learned_from: Labels) -> Lesson:
        """Return the lesson with these beliefs, and a new queue of the rows that wait now.

        Args:
            beliefs: What has been learned.
            learned_from: n, the answers when learning began. More may have come since.
        """
        drawn = self._verdicts(beliefs, self.site.evidence, self.decisions)
        # Once every decision has been undone, nothing is left of the samples.
        weights = self.decisions.weights * self.decisions.read.any()
        return Lesson(beliefs, learned_from, drawn.places, drawn.chances, weights)
