"""Stage 5, verdicts: from probabilities and bounds to an action on each row, and the queue."""

from dataclasses import astuple, dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedsift.auditing.stages import noise, thresholds
from fedsift.auditing.stages.assessment import Assessment, JudgedSite
from fedsift.auditing.stages.feedback import Correction, JudgedRows
from fedsift.auditing.stages.sampling import NEXT_DECISIONS, Estimate, Mask, NoiseBound, draw_queue
from fedsift.core.decisions import Decisions
from fedsift.core.evidence import NO_LABEL, Evidence, Labels, class_counts, single_labels
from fedsift.core.seeds import generator
from fedsift.core.site import Groups
from fedsift.core.tensors import Array

CONFUSIONS = 5  # how many pairs of classes a site reports

_COINCIDENCES = 0.1  # the most equal rows that chance may explain, for equal rows to be copies
_BLOCK_ROWS = 4096


@dataclass(frozen=True)
class Beliefs:
    """What is believed of each of a site's n rows, as if nobody had decided on that row.

    Attributes:
        posterior: n × C, the probabilities of the true class.
        relabels: n, the class to which the data shows it safe to change a row, or ``NO_LABEL``.
        kept: n, the rows that are never relabelled or filled.
        conflicting: n, from `conflicting_copies`.
        bound: What can be claimed of the site's noise.
        measures: Whether anything shows the probabilities to measure noise, and not only rank it.
        is_noisier: Whether the site clearly has more wrong labels than the cleaner ones.
        agreement: Cohen's κ between the judge and the labels.
    """

    posterior: Array
    relabels: Labels
    kept: Mask
    conflicting: Mask
    bound: NoiseBound = field(default_factory=NoiseBound)
    measures: bool = False
    is_noisier: bool = False
    agreement: float = 0

    @classmethod
    def of(cls, site: JudgedSite, assessment: Assessment, evidence: Evidence) -> Self:
        """Draw a site's conclusions. No row is kept or conflicting yet."""
        probabilities = site.probabilities(assessment, evidence)
        posterior = probabilities.posterior
        findings = site.findings(assessment, probabilities)
        if not assessment.summary.learned:
            posterior = _only_ranking(posterior, evidence)

        bound = NoiseBound(findings.wrong_share * len(site.distinct_rows), findings.ceiling)
        return cls(
            posterior=posterior,
            relabels=findings.relabels,
            kept=np.zeros(len(posterior), bool),
            conflicting=np.zeros(len(posterior), bool),
            bound=bound,
            measures=bound.can_tell or assessment.proven_share > 0,
            is_noisier=findings.is_noisier,
            agreement=findings.kappa,
        )

    def taught(self, rows: JudgedRows, correction: Correction) -> Self:
        """Return the beliefs after a correction. ``rows`` has this posterior.

        A relabel that was safe before stays while its class is still the likeliest, and new ones
        come only where the decided rows vouch for them. So right decisions do not spoil the table.
        """
        if not correction.rows:
            return self
        posterior = rows.corrected(correction)
        likeliest = posterior.argmax(1)
        is_safe = self.relabels == likeliest
        if correction.relabel_above is not None:
            is_safe |= posterior.max(1) >= correction.relabel_above
        relabels = np.where(is_safe, likeliest, NO_LABEL)
        return replace(self, posterior=posterior, relabels=relabels, measures=True)

    def noise(self, evidence: Evidence, decisions: Decisions) -> Estimate:
        """Estimate how many of the single labels are still wrong, given that decided evidence."""
        before = single_labels(decisions.undone(evidence))
        expected = 1 - self.posterior[np.arange(len(before)), before].clip(max=1)
        was_changed = decisions.fixed & (decisions.answers != before)
        found = np.where(decisions.fixed, was_changed, np.nan)
        is_single = single_labels(evidence) != NO_LABEL
        weights = decisions.weights * (before != NO_LABEL)
        estimate = Estimate.of(expected, found, is_single & ~decisions.fixed, weights)
        mended = (was_changed | decisions.dropped) & (before != NO_LABEL)
        return replace(estimate, rows=float(is_single.sum()), mended=float(mended.sum()))


@dataclass(frozen=True)
class Grounds:
    """What a site's verdicts rest on, from which a review gives new ones without a run.

    Attributes:
        rows: They have the posterior of ``beliefs``.
        seen: The decided rows that cannot teach, as the judge was fitted to their decisions.
        overall: What can be claimed of the noise at all sites together.
        site_count: How many those are.
    """

    beliefs: Beliefs
    rows: JudgedRows
    seen: Mask
    overall: NoiseBound = field(default_factory=NoiseBound)
    site_count: int = 0


@dataclass(frozen=True)
class Verdicts:
    """The audit of a site's n rows.

    Attributes:
        suggested: n, the likeliest classes.
        confidence: n, that the suggested class is the true one.
        suspicion: n, that the true class lies outside the evidence.
        action: n.
        places: n, in the review queue, from 1; 0 for a row that has been answered.
        chances: n, of being the queue's first.
        counts: C, the single labels.
        joint: C × C, their expected numbers by true class, then label.
        noise: Of the wrong ones among them.
        bound: As in `Beliefs`, and so is ``measures``.
    """

    suggested: NDArray[np.int64]
    confidence: NDArray[np.float64]
    suspicion: NDArray[np.float64]
    action: NDArray[np.str_]
    places: NDArray[np.int64]
    chances: Array
    counts: NDArray[np.int64]
    joint: NDArray[np.float64]
    noise: Estimate
    bound: NoiseBound
    measures: bool

    def noise_figures(self) -> dict[str, Any]:
        """Return ``noise`` as result.json has it."""
        return self.noise.share(self.bound)

    def confusions(self) -> list[tuple[int, int, int]]:
        """Return the commonest mistakes: the true class, the label, and about how many rows."""
        wrong = self.joint * ~np.eye(len(self.joint), dtype=bool)
        places = (-wrong).ravel().argsort(kind="stable")[:CONFUSIONS].tolist()
        pairs = (divmod(place, len(wrong)) for place in places)
        return [(*pair, round(wrong[pair])) for pair in pairs if round(wrong[pair]) > 1]

    def totals(self) -> dict[str, Any]:
        """Return what may leave the site."""
        actions = {name: int((self.action == name).sum()) for name in ("relabel", "review", "fill")}
        is_next = (self.places > 0) & (self.places <= NEXT_DECISIONS)
        return {
            "rows": len(self.action),
            "counts": self.counts.tolist(),
            **actions,
            "confusions": self.confusions() if self.measures else [],
            "next_finds": float(self.suspicion[is_next].sum()) if self.measures else None,
            "wrong": astuple(self.noise),
            "bound": astuple(self.bound),
        }


def decide(
    beliefs: Beliefs, evidence: Evidence, decisions: Decisions | None, seed: int, site: str
) -> Verdicts:
    """Give each row an action, and a place in the queue. ``evidence`` has the decisions."""
    decisions = decisions or Decisions.none(evidence)
    posterior = np.where(decisions.fixed[:, None], evidence, beliefs.posterior).astype(np.float64)
    suggested = posterior.argmax(1)
    confidence = posterior.max(1)
    labels = single_labels(evidence)
    is_single = labels != NO_LABEL
    suspicion = (posterior * ~evidence).sum(1).clip(max=1) * is_single

    waiting = decisions.answers == NO_LABEL
    may_change = waiting & ~beliefs.kept & ~beliefs.conflicting
    relabel = may_change & is_single & (suggested != labels) & (suggested == beliefs.relabels)
    fill = may_change & ~is_single & (confidence > thresholds.FILL_ABOVE)
    review = ~is_single | (suspicion > thresholds.REVIEW_ABOVE)
    review |= beliefs.conflicting & ~decisions.fixed
    actions = {"drop": decisions.dropped, "relabel": relabel, "fill": fill, "review": review}

    unmended = np.where(relabel | ~is_single, 1 - confidence, suspicion)
    rng = generator(seed, "queue", site, int(waiting.sum()))
    places, chances = draw_queue(posterior, unmended, waiting, rng)
    return Verdicts(
        suggested=suggested,
        confidence=confidence,
        suspicion=suspicion,
        action=np.select(list(actions.values()), list(actions), "keep"),
        places=places,
        chances=chances,
        counts=class_counts(evidence),
        joint=noise.sums_by_label(posterior[is_single], labels[is_single]),
        noise=beliefs.noise(evidence, decisions),
        bound=beliefs.bound,
        measures=beliefs.measures,
    )


def _only_ranking(posterior: Array, evidence: Evidence) -> Array:
    """Squeeze the high suspicions of single labels below `REVIEW_ABOVE`, and keep their order."""
    suspicion = (posterior * ~evidence).sum(1, keepdims=True).clip(min=1e-30)
    squeezed = np.minimum(suspicion, thresholds.REVIEW_ABOVE * (0.9 + 0.09 * suspicion))
    near_label = evidence + squeezed / suspicion * (posterior - evidence)
    return np.where(evidence.sum(1, keepdims=True) == 1, near_label, posterior)


def unverifiable(labels: Labels, counts: list[int] | None, held: int = 0) -> Mask:
    """Mark the rows given a class that hardly any other site holds. Their labels are kept.

    A site that is alone, or has no counts, can only vouch for itself. It does so for every class
    that is not rare.

    Args:
        labels: n, a site's.
        counts: The federation's given labels by class, without any site's held-out rows.
        held: How many of the last rows are held out here.
    """
    counted = labels[: len(labels) - held]
    classes = len(counts) if counts else labels.max() + 2
    here = np.bincount(counted[counted != NO_LABEL], minlength=classes)
    witnesses = here
    if counts is not None and (counts - here).any():
        witnesses = counts - here
    return np.asarray((labels != NO_LABEL) & (witnesses[labels] < thresholds.LEAST_WITNESSES))


def conflicting_copies(inputs: Array, labels: Labels) -> Mask:
    """Mark the copies of a row that have different labels. One is wrong, whatever the judge says.

    In a table of a few coarse columns, equal rows are different cases that happen to agree. Chance
    explains that where they are many, or where many other rows share either half of the row.

    Args:
        inputs: n × d.
        labels: n, of which ``NO_LABEL`` conflicts with nothing.
    """
    middle = inputs.shape[1] // 2
    left = _row_hashes(inputs[:, :middle])
    right = _row_hashes(inputs[:, middle:])
    groups, sizes = _equal(left * np.uint64(3) + right)

    is_labelled = labels != NO_LABEL
    labelled_in_group = np.bincount(groups, is_labelled)[groups]
    _, with_same_label = _equal(groups * (labels.max(initial=0) + 2) + labels)
    disagrees = is_labelled & (with_same_label < labelled_in_group)

    coincidences = (_equal(left)[1] - sizes) * (_equal(right)[1] - sizes) / len(labels)
    return np.asarray(disagrees & (coincidences < _COINCIDENCES) & (sizes <= Groups.MAX_COPIES))


def equal_rows(inputs: Array) -> Groups:
    """Group n × d rows with those that are equal to them."""
    return Groups(_equal(_row_hashes(inputs))[0], copies=False)[:]


def _row_hashes(inputs: Array) -> Array:
    """Return a number for each row, which is the same for equal rows."""
    factors = np.random.default_rng(inputs.shape[1]).integers(2**63, size=inputs.shape[1])
    odd_factors = 2 * factors.astype(np.uint64) + 1
    blocks = np.array_split(inputs, 1 + len(inputs) // _BLOCK_ROWS)
    return np.concatenate([b.astype(np.float32).view(np.uint32) @ odd_factors for b in blocks])


def _equal(keys: Array) -> tuple[Labels, Labels]:
    """Return, for each key, the number of its value and how many keys have that value."""
    _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    return groups, sizes[groups]
