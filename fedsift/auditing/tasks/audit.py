"""The audit's last exchange: each site gives its verdicts, and sends their totals."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from scipy.special import softmax

from fedsift.auditing.stages.beliefs import Grounds, unverifiable
from fedsift.auditing.stages.bounds import NoiseBound
from fedsift.auditing.stages.calibration import site_offsets
from fedsift.auditing.stages.feedback import MIN_DECISIONS
from fedsift.auditing.stages.sampling import Estimate
from fedsift.auditing.stages.verdicts import MAX_CONFUSIONS, make_verdicts
from fedsift.auditing.tasks import opinion as opinions
from fedsift.auditing.tasks.alone import compare_alone
from fedsift.auditing.tasks.judge import Judge, JudgeError, fit_judge, judge_by_model
from fedsift.auditing.tasks.noise import model_logits
from fedsift.auditing.tasks.site_regression import FITTED, LEVERAGES, TARGETS
from fedsift.auditing.tasks.teaching import judged_rows, teach
from fedsift.client.context import AuditContext
from fedsift.client.shared_model import AnyModel
from fedsift.client.trainers.exchanges import propagate
from fedsift.config.schema import Config
from fedsift.core.arrays import Array
from fedsift.core.decisions import Decisions
from fedsift.core.errors import some
from fedsift.core.evidence import NO_LABEL, Labels, class_counts, single_labels
from fedsift.core.federation import Federation
from fedsift.core.result_fields import (
    BY_CLASS,
    ClassCounts,
    ClassIndex,
    Count,
    Number,
    RowCount,
    Share,
)
from fedsift.core.stats import label_counts
from fedsift.core.strategy import TrainingOutcome
from fedsift.core.task import task
from fedsift.models.spec import ModelSpec
from fedsift.reports.summary import what_was_marked

LABEL_LIKELIHOODS = "likelihoods"
"""In a site's state: n × C for its training rows, if a calibrated model was trained on those."""

_KNOWN_SHARE = 0.95  # of the labels: if fewer are of classes that it knows, the judge is not used

_UNLEARNED_MODEL = (
    "The model agrees with the labels no better than chance, so it only ranks them. More rounds "
    "or another model may help."
)
_UNLEARNED_COLUMNS = "The columns predict nothing about the label that could be told from chance."
_UNSHARED = (
    "Under privacy.epsilon, decisions replace their labels in the noisy sums. Beyond that, each "
    "site's teach only its own audit."
)

Amount = Annotated[Number, Field(ge=0)]
EstimateSums = tuple[Amount, Amount, Amount, Number, Amount, Amount, Amount, Amount, Amount]
"""The fields of an `Estimate`."""
PairedCounts = tuple[RowCount, RowCount, RowCount, RowCount]


@dataclass(frozen=True)
class AuditRequest:
    """Asks for a site's verdicts.

    Attributes:
        judge: None for a site that audits alone, by the model.
        counts: The federation's given labels by class; None for a site alone.
        shares: Under differential privacy, the noisy sum of the sites' class shares.
        calibrated: Whether the model needs no temperature.
        with_offsets: Whether to fit the model to the site's own risks.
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
    """Its figures in result.json, the sums behind their intervals; a temperature and offsets."""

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
    wrong: EstimateSums  # of its single labels
    bound: tuple[Amount, Share | None]  # the fields of a `NoiseBound`
    noisier: bool
    right: EstimateSums | None = None  # of the predictions for its test rows, given decisions
    alone: PairedCounts | None = None  # its test rows, by whether the shared and its own model err
    adapted: bool = False  # whether it has written an adapted model


@task
def audit(context: AuditContext, request: AuditRequest) -> AuditTotals:
    site = context.site
    judge = request.judge or Judge()
    if site.name in judge.missed or (judge.setup and FITTED not in site.state):
        judge = Judge()
    counts = request.counts or class_counts(site.evidence).tolist()
    if judge.setup:
        opinion = opinions.of_kernel_judge(context, judge, request.model, counts)
        site.forget(LEVERAGES, TARGETS)
    else:
        opinion = opinions.of_model(context, judge, request.model, counts)

    is_unverifiable = unverifiable(site.given.numpy(), request.counts, context.held)
    beliefs = replace(opinion.beliefs, kept=opinion.beliefs.kept | is_unverifiable)
    verdicts = make_verdicts(beliefs, site.evidence, site.decisions, site.seed, site.name)
    context.verdicts = verdicts
    if context.reviewable:
        rows = judged_rows(site, judge, opinion.fitted, beliefs.posterior, opinion.inputs)
        site_count = judge.assessment.site_count if judge.assessment else 0
        overall = request.overall or NoiseBound()
        context.grounds = Grounds(beliefs, rows, opinion.seen, overall, site_count)

    figures = verdicts.totals() | _model_figures(context, request, opinion)
    figures["no_evidence"] = int(opinion.beliefs.kept.sum()) or None
    figures["noisier"] = beliefs.is_noisier and beliefs.bound.wrong_rows > verdicts.noise.mended
    if (site.given != NO_LABEL).any():
        figures |= {"agreement": beliefs.agreement, "temperature": opinion.temperature}
    return AuditTotals(**figures)


def _model_figures(
    context: AuditContext, request: AuditRequest, opinion: opinions.Opinion
) -> dict[str, Any]:
    """Fit the model to this site, and score it on the held-out rows."""
    site = context.site
    logits, _ = model_logits(context, request.model)
    predicted = logits.argmax(1)
    if site.graph:  # a node's class depends on its neighbours, so only its site can predict it
        site.store({"predicted": predicted})
    context.temperature = 1 if request.calibrated else opinion.temperature
    calibrated = logits.numpy() / context.temperature

    figures: dict[str, Any] = {}
    if request.with_offsets and LABEL_LIKELIHOODS in site.state:
        likelihoods = site.state[LABEL_LIKELIHOODS].numpy()
        labelled = np.flatnonzero(likelihoods.any(1))
        offsets = site_offsets(calibrated[labelled], likelihoods[labelled]).round(4)
        figures["offsets"] = offsets.tolist()
        calibrated = calibrated + offsets
    if not context.held:
        return figures

    held = slice(-context.held, None)
    if site.decisions:
        posterior = opinion.beliefs.posterior[held]
        accuracy = _accuracy(calibrated[held].argmax(1), posterior, site.decisions[held])
        figures["right"] = astuple(accuracy)
    settings = context.training.config.audit
    # Without all_rows, the only held rows are the decided ones, which are no fair sample.
    if settings.alone and settings.all_rows and request.counts:
        compare_alone(context, request.model, softmax(calibrated[held], axis=1))
    if context.alone:
        figures |= {"alone": tuple(context.alone.shared), "adapted": bool(context.adapted)}
    return figures


def _accuracy(predicted: Labels, posterior: Array, decisions: Decisions) -> Estimate:
    """Estimate how many of these predictions are the true class, whatever their labels say."""
    scored = (single_labels(decisions.before) != NO_LABEL) & ~decisions.dropped
    right = np.where(decisions.fixed, decisions.answers == predicted, np.nan)[scored]
    expected = posterior[np.arange(len(predicted)), predicted][scored]
    estimate = Estimate.of(expected, right, np.isnan(right), decisions.weights[scored])
    return replace(estimate, expected=estimate.expected + float(np.nansum(right)))


@task
def audit_privately(context: AuditContext, request: AuditRequest) -> None:
    """Estimate the counts from the shares, as if every site were as large as this one."""
    own_counts = class_counts(context.training.site.evidence)
    estimated = (np.array(request.shares) * own_counts.sum()).round().astype(int)
    counts = np.maximum(estimated, own_counts).tolist()
    audit.run(context, AuditRequest(request.model, request.judge, counts))


@dataclass(frozen=True)
class Audits:
    """What the server has of an audit.

    Attributes:
        totals: By site; none under differential privacy.
        bound: What can be claimed of the noise at all of those sites together.
    """

    totals: dict[str, AuditTotals]
    bound: NoiseBound
    notes: list[str]


def audit_sites(
    federation: Federation, config: Config, spec: ModelSpec, outcome: TrainingOutcome
) -> Audits:
    """Fit a judge, unless the strategy has, and have the sites write their audits."""
    propagate(federation, outcome.shared)
    if outcome.class_shares is not None:  # under differential privacy
        uses_kernel = config.audit.judge == "kernel" and outcome.judge
        judge = outcome.judge if uses_kernel else None
        request = AuditRequest(outcome.shared, judge, shares=outcome.class_shares)
        if not federation.gather(audit_privately, request):
            federation.fail("audit")
        return Audits(
            {}, NoiseBound(), [_UNSHARED] if config.data.decisions and uses_kernel else []
        )

    notes: list[str] = []
    request = AuditRequest(outcome.shared)
    if outcome.model is not None:  # otherwise each site has a model of its own
        judge = _judge_for(federation, config, spec, outcome, notes)
        assert judge.assessment
        counts = label_counts(federation.sites)
        is_cross_validated = judge.setup is not None
        request = AuditRequest(
            outcome.shared,
            judge,
            counts=counts,
            calibrated=outcome.calibrated,
            with_offsets=outcome.calibrated and spec.names_sites,
            overall=judge.assessment.overall_bound(is_cross_validated),
        )
    totals = federation.gather(audit, request) or federation.fail("audit")

    overall = NoiseBound()
    if request.overall and len(totals) == len(federation.sites):
        overall = request.overall
    bound = overall.with_sites(NoiseBound(*site.bound) for site in totals.values())
    marked = what_was_marked(vars(site) for site in totals.values())
    return Audits(totals, bound, [*notes, *_judge_notes(request.judge or Judge(), config, marked)])


def _judge_for(
    federation: Federation,
    config: Config,
    spec: ModelSpec,
    outcome: TrainingOutcome,
    notes: list[str],
) -> Judge:
    """Return the kernel judge, if it is wanted and able, and else the model."""
    if config.audit.judge == "kernel":
        try:
            judge: Judge | None = outcome.judge
            if not judge:
                judge = fit_judge(federation, spec, config.seed, all_rows=True).judge
                judge = teach(federation, judge) if config.data.decisions else judge
            assert judge.setup
            counts = np.array(label_counts(federation.sites))
            if counts @ (judge.setup.label_shares > 0) < _KNOWN_SHARE * counts.sum():
                raise JudgeError("many labels are of classes that are too rare at every site")
            return judge
        except JudgeError as reason:
            notes.append(f"The model judged the labels, as the kernel judge cannot: {reason}.")
    try:
        return judge_by_model(federation, outcome.shared)
    except JudgeError:
        federation.fail("audit")


def _judge_notes(judge: Judge, config: Config, marked: str) -> Iterator[str]:
    """``marked`` says what the audit did all the same."""
    if judge.missed and judge.setup:
        yield f"The model judged the labels at {some(judge.missed)}, for missing the kernel judge."
    if judge.assessment and not judge.assessment.summary.learned:
        yield f"{_UNLEARNED_COLUMNS if judge.setup else _UNLEARNED_MODEL} {marked}"
    taught_by = judge.correction.rows
    if taught_by:
        yield f"{taught_by:,} decisions taught the judge, and so the audit at every site."
    elif config.data.decisions and not judge.setup:
        yield (
            "The decisions fixed only their own rows, on which the model that judges has trained. "
            "With audit.judge=kernel, they also teach the audit at every site."
        )
    elif config.data.decisions:
        yield (
            "The decisions fixed only their own rows. To teach the kernel judge takes "
            f"{MIN_DECISIONS} on labelled training rows, from sites that each have "
            f"{config.privacy.least_rows}."
        )
