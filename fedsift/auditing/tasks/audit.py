"""Stage 5: the audit's last task, in which each site gives its verdicts and sends their totals.

The task leaves the verdicts in its context, and the node then writes them to the site's audit.csv.
As this is also a run's last task, it calibrates the trained model and scores it on held-out rows.
"""

from dataclasses import astuple, dataclass, replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from scipy.special import softmax

from fedsift.auditing.stages.beliefs import Beliefs, Grounds, unverifiable
from fedsift.auditing.stages.bounds import NoiseBound
from fedsift.auditing.stages.calibration import site_offsets
from fedsift.auditing.stages.sampling import Estimate
from fedsift.auditing.stages.verdicts import MAX_CONFUSIONS, make_verdicts
from fedsift.auditing.tasks.alone import compare_alone
from fedsift.auditing.tasks.judge import Judge
from fedsift.auditing.tasks.opinion import Opinion, by_kernel_judge, by_model
from fedsift.auditing.tasks.scores import model_logits
from fedsift.auditing.tasks.site_regression import FITTED, LEVERAGES, TARGETS
from fedsift.auditing.tasks.teaching import judged_rows
from fedsift.client.context import AuditContext
from fedsift.client.shared_model import AnyModel
from fedsift.core.arrays import Array
from fedsift.core.decisions import Decisions
from fedsift.core.evidence import NO_LABEL, Labels, class_counts, single_labels
from fedsift.core.result_fields import (
    BY_CLASS,
    ClassCounts,
    ClassIndex,
    Count,
    Number,
    RowCount,
    Share,
)
from fedsift.core.site import Site
from fedsift.core.task import task
from fedsift.store.audit_figures import site_totals

LABEL_LIKELIHOODS = "likelihoods"
"""In a site's state, if sift trained on them: n × C, each training label's probability by class."""

Amount = Annotated[Number, Field(ge=0)]
EstimateSums = tuple[Amount, Amount, Amount, Number, Amount, Amount, Amount, Amount, Amount, Amount]
"""The fields of an `Estimate`."""
PairedCounts = tuple[RowCount, RowCount, RowCount, RowCount]
"""The fields of a `Paired`."""
DecisionCount = Literal["total", "kept", "changed", "dropped", "unsure", "since_run"]


@dataclass(frozen=True)
class AuditRequest:
    """Asks for a site's verdicts.

    Attributes:
        model: The trained model.
        judge: None for a site that audits alone, by the model.
        counts: C, the given labels of all sites, by class. None for a site that audits alone.
        shares: C, for `audit_privately`: the noisy sum of the sites' class shares.
        calibrated: Whether the model needs no temperature.
        with_offsets: Whether to fit the model to how common each class is at the site.
        overall: What can be claimed of all sites' noise, for a review to show.
    """

    model: AnyModel
    judge: Judge | None = None
    counts: list[int] | None = None
    shares: list[float] | None = None
    calibrated: bool = False
    with_offsets: bool = False
    overall: NoiseBound | None = None


@dataclass(frozen=True, kw_only=True)
class AuditTotals:
    """Counts of its verdicts, its noise figures, and the model's calibration at the site.

    Attributes:
        rows: The number of audited rows.
        counts: C, the single labels by class.
        relabel: The number of rows with the action "relabel".
        review: The number with "review".
        fill: The number with "fill".
        confusions: The most common mistakes, each as true class, label and expected rows.
        next_finds: The expected number of wrong labels at the head of the review queue.
        no_evidence: The number of rows whose probabilities rest on no evidence, if there are any.
        agreement: Cohen's κ between the judge and the labels.
        temperature: The one at which the model is calibrated at this site.
        offsets: C, which adapt the model's logits to this site: see `site_offsets`.
        wrong: The fields of the `Estimate` of how many single labels are wrong.
        bound: The fields of the site's `NoiseBound`.
        noisier: Whether it clearly has more wrong labels than the cleaner sites, also after
            decisions have mended some.
        decisions: The number of decisions of each kind, if there are any.
        right: With decisions, the estimate of how many held-out rows the model predicts correctly.
        alone: The held-out rows, by whether the shared model and a local one are right.
        adapted: Whether the site has written an adapted model.
    """

    rows: RowCount
    counts: ClassCounts
    relabel: RowCount
    review: RowCount
    fill: RowCount
    confusions: Annotated[
        list[tuple[ClassIndex, ClassIndex, Count]], Field(max_length=MAX_CONFUSIONS)
    ]
    next_finds: Amount | None = None
    no_evidence: RowCount | None = None
    agreement: Number | None = None
    temperature: Annotated[Number, Field(gt=0)] | None = None
    offsets: Annotated[list[Annotated[Number, Field(ge=-50, le=50)]], BY_CLASS] | None = None
    wrong: EstimateSums
    bound: tuple[Amount, Share | None]
    noisier: bool
    decisions: dict[DecisionCount, RowCount] | None = None
    right: EstimateSums | None = None
    alone: PairedCounts | None = None
    adapted: bool = False


@task
def audit(context: AuditContext, request: AuditRequest) -> AuditTotals:
    """Give each of the site's rows a verdict, and return their totals."""
    site = context.site
    judge = _usable_judge(site, request.judge)
    counts = request.counts or class_counts(site.evidence).tolist()
    if judge.setup:
        opinion = by_kernel_judge(context, judge, request.model, counts)
        site.forget(LEVERAGES, TARGETS)
    else:
        opinion = by_model(context, judge, request.model, counts)

    is_unverifiable = unverifiable(site.given.numpy(), request.counts, context.held)
    beliefs = replace(opinion.beliefs, kept=opinion.beliefs.kept | is_unverifiable)
    verdicts = make_verdicts(beliefs, site.evidence, site.decisions, site.seed, site.name)
    context.verdicts = verdicts
    if context.reviewable:
        context.grounds = _review_grounds(site, judge, opinion, beliefs, request.overall)

    figures = site_totals(beliefs, verdicts, site.decisions, run_started_with=site.decisions)
    figures |= _model_figures(context, request, opinion)
    figures["no_evidence"] = int(opinion.beliefs.kept.sum()) or None
    if (site.given != NO_LABEL).any():
        figures["agreement"] = beliefs.agreement
        figures["temperature"] = opinion.temperature
    context.totals = figures
    return AuditTotals(**figures)


@task
def audit_privately(context: AuditContext, request: AuditRequest) -> None:
    """Do `audit`, but send nothing. It is for runs in which no exact figure may leave a site.

    All sites' label counts are estimated from the shares, as if each were as large as this one.
    """
    site_counts = class_counts(context.training.site.evidence)
    estimated_counts = (np.array(request.shares) * site_counts.sum()).round().astype(int)
    counts = np.maximum(estimated_counts, site_counts).tolist()
    audit.run(context, AuditRequest(request.model, request.judge, counts))


def _usable_judge(site: Site, judge: Judge | None) -> Judge:
    """Return the run's judge if this site took part in it, and else one for auditing alone."""
    if judge is None or site.name in judge.missed:
        return Judge()
    if judge.setup and FITTED not in site.state:
        return Judge()
    return judge


def _review_grounds(
    site: Site, judge: Judge, opinion: Opinion, beliefs: Beliefs, overall: NoiseBound | None
) -> Grounds:
    """Collect what a review needs, to update the verdicts without another run."""
    rows = judged_rows(site, judge, opinion.fitted, beliefs.posterior, opinion.inputs)
    site_count = judge.assessment.site_count if judge.assessment else 0
    return Grounds(beliefs, rows, opinion.seen, overall or NoiseBound(), site_count)


def _is_at_chance(judge: Judge | None) -> bool:
    """Say whether the judge was assessed on all sites' rows, and did no better than chance."""
    return bool(judge and judge.assessment and not judge.assessment.summary.learned)


def _model_figures(
    context: AuditContext, request: AuditRequest, opinion: Opinion
) -> dict[str, Any]:
    """Calibrate the model for this site, and score it. Return those fields of `AuditTotals`."""
    site = context.site
    logits, _ = model_logits(context, request.model)
    if site.graph:  # a node's class depends on its neighbours, so only its site can predict it
        site.store({"predicted": logits.argmax(1)})
    context.temperature = 1 if request.calibrated else opinion.temperature
    calibrated_logits = logits.numpy() / context.temperature

    figures: dict[str, Any] = {}
    if request.with_offsets and LABEL_LIKELIHOODS in site.state:
        likelihoods = site.state[LABEL_LIKELIHOODS].numpy()
        labelled = np.flatnonzero(likelihoods.any(1))
        offsets = site_offsets(calibrated_logits[labelled], likelihoods[labelled]).round(4)
        figures["offsets"] = offsets.tolist()
        calibrated_logits = calibrated_logits + offsets
    if not context.held:
        return figures

    held = slice(-context.held, None)
    if site.decisions:
        predicted = calibrated_logits[held].argmax(1)
        posterior = opinion.beliefs.posterior[held]
        figures["right"] = astuple(_correct_predictions(predicted, posterior, site.decisions[held]))

    settings = context.training.config.audit
    # Without all_rows, the only held-out rows here are the decided ones, which are no fair sample.
    if settings.alone and settings.all_rows and request.counts:
        compare_alone(context, request.model, softmax(calibrated_logits[held], axis=1))
    if context.alone and context.alone.learned and _is_at_chance(request.judge):
        # One of many sites passes the test by luck. All their rows together have shown nothing.
        context.alone = context.alone._replace(learned=None)
    if context.alone:
        figures["alone"] = tuple(context.alone.shared)
        figures["adapted"] = bool(context.adapted)
    return figures


def _correct_predictions(predicted: Labels, posterior: Array, decisions: Decisions) -> Estimate:
    """Estimate how many of m predictions are the true class, whatever their labels say.

    A decided row counts as right or wrong, and any other by its m × C ``posterior``.
    """
    is_scored = (single_labels(decisions.before) != NO_LABEL) & ~decisions.dropped
    is_checked = decisions.fixed & decisions.read
    outcomes = np.where(is_checked, decisions.answers == predicted, np.nan)[is_scored]
    probabilities = posterior[np.arange(len(predicted)), predicted][is_scored]
    is_undecided = np.isnan(outcomes)
    estimate = Estimate.of(probabilities, outcomes, is_undecided, decisions.weights[is_scored])
    return replace(estimate, expected=estimate.expected + float(np.nansum(outcomes)))
