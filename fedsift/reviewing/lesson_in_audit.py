"""Recover what was learned from audit.csv, where no learned.safetensors holds it.

Release 01157fd kept a Learn only as new cells in audit.csv. The file may also be older than
review.safetensors, if a run was resumed by a later release. Either way, the reviewer has worked by
that file's queue and suggestions, so they stay until the next Learn.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from fedsift.auditing.stages.beliefs import Beliefs
from fedsift.core.arrays import Array, Mask
from fedsift.core.evidence import NO_LABEL, Labels, single_labels
from fedsift.data.decisions.audit_cells import numbers_in
from fedsift.reviewing.site_state import SiteState
from fedsift.store.lesson_file import Lesson

_TINY = 1e-12


def lesson_in_audit(run: SiteState, cells: pd.DataFrame, answers: Labels) -> Lesson:
    """Return the lesson that audit.csv shows. It is the run's own, unless the queue is another.

    Args:
        run: The state in which the run left the site.
        cells: The cells of audit.csv, by place.
        answers: The decisions in it.
    """
    queue_places = numbers_in(cells, "ask").round().astype(np.int64)
    weights = numbers_in(cells, "weight")
    # An empty cell shows nothing, as a spreadsheet may have erased it.
    has_runs_queue = ((queue_places == run.lesson.places) | (queue_places == 0)).all()
    has_new_weights = ((weights > 0) & (run.lesson.weights == 0)).any()
    if has_runs_queue and not has_new_weights:
        return run.lesson
    is_queued = queue_places > 0
    return Lesson(
        beliefs=_beliefs_in(run, cells, (answers == NO_LABEL) & is_queued),
        answers=np.where(is_queued, NO_LABEL, answers),
        places=queue_places,
        chances=numbers_in(cells, "chance"),
        weights=weights,
    )


def _beliefs_in(run: SiteState, cells: pd.DataFrame, is_shown: Mask) -> Beliefs:
    """Return the run's beliefs, changed to give the file's verdicts on the rows that it shows."""
    beliefs = run.lesson.beliefs
    suggested = pd.Index(run.stored.classes).get_indexer(cells["suggested"])
    confidence = numbers_in(cells, "confidence").clip(max=1)
    rows = np.flatnonzero(is_shown & (suggested >= 0) & (confidence > 0))

    posterior = beliefs.posterior.astype(np.float64)
    posterior[rows] = _probabilities(
        beliefs.posterior[rows],
        suggested[rows],
        confidence[rows],
        single_labels(run.original)[rows],
        numbers_in(cells, "suspicion")[rows].clip(max=1),
    )
    relabels = beliefs.relabels.copy()
    relabels[rows] = np.where(cells["action"].to_numpy() == "relabel", suggested, NO_LABEL)[rows]
    was_taught = not np.allclose(posterior, beliefs.posterior, atol=1e-3)
    return replace(
        beliefs, posterior=posterior, relabels=relabels, measures=beliefs.measures or was_taught
    )


def _probabilities(
    by_run: Array, suggested: Labels, confidence: Array, labels: Labels, suspicion: Array
) -> Array:
    """Return m × C probabilities with this confidence and suspicion.

    The other classes share the rest as they do in the run's probabilities. Where that would make
    one of them the likeliest, they share it evenly.

    Args:
        by_run: m × C, the run's probabilities.
        suggested: m, the likeliest class in audit.csv.
        confidence: m, its probability.
        labels: m, the given label, or ``NO_LABEL``.
        suspicion: m, the probability that the label is wrong.
    """
    rows = np.arange(len(suggested))
    known = np.full(by_run.shape, np.nan)
    has_label = labels != NO_LABEL
    known[rows[has_label], labels[has_label]] = 1 - suspicion[has_label]
    known[rows, suggested] = confidence
    is_other = np.isnan(known)
    rest = (1 - np.nansum(known, axis=1, keepdims=True)).clip(min=0)

    def with_rest_shared_by(weights: Array) -> Array:
        weights = weights * is_other
        shares = weights / weights.sum(1, keepdims=True).clip(min=_TINY)
        return np.where(is_other, rest * shares, known)

    as_in_run = with_rest_shared_by(by_run + _TINY)
    keeps_suggestion = as_in_run.argmax(1) == suggested
    evenly = with_rest_shared_by(np.ones(by_run.shape))
    return np.where(keeps_suggestion[:, None], as_in_run, evenly)
