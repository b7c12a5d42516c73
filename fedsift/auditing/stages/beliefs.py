"""Stage 5, verdicts: what the earlier stages conclude about a site's rows, in one object.

`Beliefs.of` collects the results of stage 3, and `Beliefs.taught` applies the correction of stage
4. `verdicts` then turns beliefs into actions.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy.special import bdtr

from fedsift.auditing.stages import thresholds
from fedsift.auditing.stages.assessment import Assessment
from fedsift.auditing.stages.bounds import NoiseBound
from fedsift.auditing.stages.feedback import Correction, JudgedRows
from fedsift.auditing.stages.judged_site import JudgedSite
from fedsift.auditing.stages.sampling import Estimate
from fedsift.core.arrays import Array, Mask
from fedsift.core.decisions import Decisions
from fedsift.core.evidence import NO_LABEL, Evidence, Labels, single_labels


@dataclass(frozen=True)
class Beliefs:
    """What the audit believes of each of a site's n rows, as if nobody had decided on that row.

    Attributes:
        posterior: n × C, the probabilities of the true class.
        relabels: n, the class to which the data shows it safe to change a row, or ``NO_LABEL``.
        kept: n, marks the rows that must not be relabelled or filled, such as `unverifiable` ones.
            Their action may still be "review", and need not be "keep".
        conflicting: n, marks the rows that have a copy with another label: see `copies`.
        bound: What can be claimed of the site's noise.
        measures: Whether a bound or decisions back the probabilities. If not, they only rank the
            labels, and no counts that are derived from them are reported.
        is_noisier: Whether the site clearly has more wrong labels than the cleaner sites.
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
        """Collect a site's probabilities and bounds. The caller sets `kept` and `conflicting`."""
        probabilities = site.probabilities(assessment, evidence)
        posterior = probabilities.posterior
        findings = site.findings(assessment, probabilities)
        if not assessment.summary.learned:  # a judge at chance may rank labels, but flags none
            posterior = _cap_suspicions(posterior, evidence)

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
        """Return the beliefs after a correction that was learned from decisions.

        A few decisions can mislead a correction, so it changes the corrected table only where the
        decided rows bear it out. It adds a relabel from the confidence at which they show its
        relabels to be precise. It overrules the audit's own relabels, or its choice of fills, only
        if that clearly does more good than harm on the site's decided rows. Until then, each row
        that it would overrule keeps its probabilities.

        Args:
            rows: The same rows, made with this `posterior`.
            correction: From `feedback.fit_correction`.
        """
        if not correction.rows:
            return self
        posterior = rows.corrected(correction)
        likeliest = posterior.argmax(1)
        is_safe = self.relabels == likeliest
        if correction.relabel_above is not None:
            is_safe = is_safe | (posterior.max(1) >= correction.relabel_above)
        relabels = np.where(is_safe, likeliest, NO_LABEL)
        taught = replace(self, posterior=posterior, relabels=relabels, measures=True)

        # Undo what it overrules, for relabels and for fills, unless the decided rows bear it out.
        before = self._corrected_labels(rows.labels)
        after = taught._corrected_labels(rows.labels)
        is_unlabelled = rows.labels == NO_LABEL
        is_relabelled = ~is_unlabelled & (before != rows.labels)
        is_restored = np.zeros(len(before), bool)
        for kind in (is_relabelled, is_unlabelled):
            overruled = kind & (after != before)
            if not _is_clearly_better(after[overruled], before[overruled], rows.decided[overruled]):
                is_restored |= overruled
        return replace(
            taught,
            posterior=np.where(is_restored[:, None], self.posterior, posterior),
            relabels=np.where(is_restored, self.relabels, relabels),
        )

    def _corrected_labels(self, labels: Labels) -> Labels:
        """Return n given labels as they would be after all relabels and fills."""
        likeliest = self.posterior.argmax(1)
        is_likely = self.posterior.max(1) > thresholds.FILL_ABOVE
        is_changed = np.where(labels == NO_LABEL, is_likely, likeliest == self.relabels)
        return np.where(is_changed, likeliest, labels)

    def noise(self, evidence: Evidence, decisions: Decisions) -> Estimate:
        """Estimate how many single labels are still wrong. ``evidence`` includes the decisions.

        A review calls this on the run's own beliefs, and never on `taught` ones. So its estimate
        follows from the site's decisions alone, and is not fitted to the sample that tests it.

        A decision on a group was not read row by row, so it checks no label. A label that it keeps
        is as if skipped. One that it changes is presumed right if it overrules the audit, and else
        as likely to be right as the audit thinks. The interval allows for both to be mistaken.
        """
        posterior = self.posterior
        rows = np.arange(len(evidence))
        original_labels = single_labels(decisions.undone(evidence))
        had_label = original_labels != NO_LABEL
        has_label = single_labels(evidence) != NO_LABEL
        suspicion = 1 - posterior[rows, original_labels].clip(max=1).astype(np.float64)

        # A row's outcome is 1 if its label was wrong, 0 if it was right, and NaN if nobody knows.
        is_changed = decisions.fixed & (decisions.answers != original_labels)
        is_checked = decisions.fixed & decisions.read
        is_settled = is_changed | is_checked
        is_presumed = is_changed & ~decisions.read  # changed as part of a group
        is_accepted = is_presumed & (decisions.answers == posterior.argmax(1))  # as suggested
        outcomes = np.select([is_accepted, is_settled], [suspicion, is_changed], np.nan)
        estimate = Estimate.of(
            probabilities=suspicion[had_label],
            outcomes=outcomes[had_label],
            waiting=(has_label & ~is_settled)[had_label],
            weights=decisions.weights[had_label],
            presumed=is_presumed[had_label],
        )

        # A label that was changed unread may still be wrong, as probably as the audit thinks.
        answer_doubts = 1 - posterior[rows, decisions.answers.clip(min=0)].clip(max=1)
        wrongly_accepted = float(answer_doubts[is_accepted].sum())
        return replace(
            estimate,
            rows=float(has_label.sum()),
            expected=estimate.expected + wrongly_accepted,
            below=estimate.below + wrongly_accepted,
            above=estimate.above + float(answer_doubts[is_presumed].sum()),
            mended=float(((is_changed | decisions.dropped) & had_label).sum()),
            checked=float(is_checked.sum()),
        )


@dataclass(frozen=True)
class Grounds:
    """All that a site's verdicts rest on. It is stored, so a review can update them without a run.

    Attributes:
        beliefs: What the run concluded.
        rows: The inputs of a new correction, with the posterior of ``beliefs``.
        seen: n, marks the decided rows that a correction must not learn from, as the judge was
            already fitted to their decisions.
        overall: What can be claimed of the noise at all sites together.
        site_count: The number of those sites.
    """

    beliefs: Beliefs
    rows: JudgedRows
    seen: Mask
    overall: NoiseBound = field(default_factory=NoiseBound)
    site_count: int = 0


def unverifiable(labels: Labels, counts: list[int] | None, held: int = 0) -> Mask:
    """Mark the rows whose label is a class that other sites hardly hold, and so cannot check.

    If there are no counts, or no other site has labels, the site's own rows stand in for the other
    sites'. Then only the classes that are rare at this site are marked.

    Args:
        labels: n, one site's given labels.
        counts: C, the given labels of all sites by class, without any site's held-out rows.
        held: How many of this site's last rows are held out.
    """
    training_labels = labels[: len(labels) - held]
    # Without counts, one more entry keeps the index ``NO_LABEL`` valid at a site without labels.
    classes = len(counts) if counts else labels.max() + 2
    site_counts = np.bincount(training_labels[training_labels != NO_LABEL], minlength=classes)
    verifying_counts = site_counts
    if counts is not None and (counts - site_counts).any():
        verifying_counts = counts - site_counts
    is_rare = verifying_counts[labels] < thresholds.MIN_ROWS_TO_VERIFY
    return np.asarray((labels != NO_LABEL) & is_rare)


def _is_clearly_better(new: Labels, old: Labels, decided: Labels) -> bool:
    """Say whether new labels beat old ones on the decided rows, by the sign test.

    A right label is better than ``NO_LABEL``, which is better than a wrong one.
    """

    def scores(labels: Labels) -> Labels:
        return np.select([labels == NO_LABEL, labels == decided], [0, 1], -1)

    gains = (scores(new) - scores(old))[decided != NO_LABEL]
    wins = np.count_nonzero(gains > 0)
    losses = np.count_nonzero(gains < 0)
    return bool(bdtr(losses, wins + losses, 0.5) < 1 - thresholds.CONFIDENCE)


def _cap_suspicions(posterior: Array, evidence: Evidence) -> Array:
    """Move posteriors towards their single labels, until no suspicion reaches `REVIEW_ABOVE`."""
    suspicion = (posterior * ~evidence).sum(1, keepdims=True).clip(min=1e-30)
    # The cap rises slightly with the suspicion, so that the labels keep their order.
    capped = np.minimum(suspicion, thresholds.REVIEW_ABOVE * (0.9 + 0.09 * suspicion))
    near_label = evidence + capped / suspicion * (posterior - evidence)
    return np.where(evidence.sum(1, keepdims=True) == 1, near_label, posterior)
