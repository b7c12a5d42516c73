"""The audit: each site gives its verdicts, and sends their totals."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from typing import Annotated

import numpy as np
import torch
from pydantic import Field

from fedsift.auditing.alone import compare_alone
from fedsift.auditing.beliefs import of_judge, of_model, with_unverifiable
from fedsift.auditing.judge import JudgeError, JudgeFitter
from fedsift.auditing.probabilities import Judge
from fedsift.auditing.site_judge import FITTED
from fedsift.auditing.teacher import judged_rows, taught
from fedsift.client.context import AuditContext
from fedsift.client.trainers.exchanges import propagate
from fedsift.client.training import AnyModel
from fedsift.config.schema import Config
from fedsift.core.decisions import Decisions
from fedsift.core.errors import some
from fedsift.core.evidence import NO_LABEL, Labels, class_counts, single_labels
from fedsift.core.federation import Federation
from fedsift.core.stats import label_counts
from fedsift.core.strategy import Outcome
from fedsift.core.task import ClassCounts, ClassIndex, Count, Number, RowCount, task
from fedsift.methods.audit import CONFUSIONS, Grounds, decide
from fedsift.methods.neighbours import Array
from fedsift.methods.noise_model import is_proven
from fedsift.methods.sampling import Estimate
from fedsift.methods.teaching import LEAST_DECISIONS
from fedsift.models.spec import ModelSpec
from fedsift.store.summary import what_was_marked

_UNPROVEN = (
    "No site agrees well with the model, so it may not have learned. So it only ranks the labels, "
    "and no noise is estimated. More rounds or another model may help."
)
_UNLEARNED = (
    "The columns predict nothing about the label that could be told from chance. So no noise "
    "is estimated."
)
_UNSURE = (
    "The judge expects to get over a third of the rows wrong, so its own errors would pass for "
    "wrong labels. So no noise is estimated, until a review measures it."
)
_UNSHARED = (
    "Under privacy.epsilon, decisions replace their labels in the noisy sums. Beyond that, each "
    "site's teach only its own audit."
)

Amount = Annotated[Number, Field(ge=0)]
EstimateSums = tuple[Amount, Amount, Amount, Number, Amount, Amount, Amount, Amount]
"""The fields of an `Estimate`."""
PairedCounts = tuple[RowCount, RowCount, RowCount, RowCount]


@dataclass(frozen=True)
class AuditRequest:
    model: AnyModel
    counts: list[int] | None  # the federation's given labels by class; None for a site alone
    proven: bool | None = True  # whether some site vouches for the model; None if only this can
    judge: Judge | None = None
    shares: list[float] | None = None  # under privacy, the noisy sum of the sites' class shares


@dataclass(frozen=True, kw_only=True)
class AuditTotals:
    """Its figures in result.json, the sums behind their intervals, and a softmax temperature."""

    rows: RowCount
    counts: ClassCounts
    relabel: RowCount
    review: RowCount
    fill: RowCount
    confusions: Annotated[list[tuple[ClassIndex, ClassIndex, Count]], Field(max_length=CONFUSIONS)]
    next_finds: Amount | None = None
    no_evidence: RowCount | None = None
    agreement: Number | None = None
    temperature: Annotated[Number, Field(gt=0)] | None = None
    learned: bool
    wrong: EstimateSums  # of its single labels
    right: EstimateSums | None = None  # of the predictions for its test rows, given decisions
    alone: PairedCounts | None = None  # its test rows, by whether the shared and its own model err
    adapted: bool = False  # whether it has written an adapted model


@task
def audit(context: AuditContext, request: AuditRequest) -> AuditTotals:
    site, judge, proven = context.site, request.judge, request.proven
    if judge and (site.name in judge.missed or FITTED not in site.state):
        judge, proven = None, None
    opinion = of_model(context, request.model, request.counts, proven)
    predicted = opinion.scores.argmax(1)
    if site.graph:  # a node's class depends on its neighbours, so only its site can predict it
        site.store({"predicted": predicted})
    opinion = of_judge(context, judge, opinion) if judge else opinion
    beliefs = with_unverifiable(context, opinion.beliefs, request.counts)

    context.verdicts = decide(beliefs, site.evidence, site.decisions, site.seed, site.name)
    if context.reviewable:
        rows = judged_rows(site, judge, opinion.fitted, beliefs.posterior)
        context.grounds = Grounds(beliefs, rows, opinion.seen)
    figures = context.verdicts.totals()
    if (site.given != NO_LABEL).any():
        figures |= {"agreement": opinion.agreement, "temperature": opinion.temperature}
    if site.decisions and context.held:
        held = slice(-context.held, None)
        rows_held = predicted.numpy()[held], beliefs.posterior[held], site.decisions[held]
        figures["right"] = astuple(_accuracy(*rows_held))
    settings = context.training.config.audit
    # Without all_rows, the only held rows are the decided ones, which are no fair sample.
    if context.held and settings.alone and settings.all_rows and request.counts:
        context.temperature = opinion.temperature
        held_scores = opinion.scores[-context.held :] / opinion.temperature
        compare_alone(context, request.model, held_scores.softmax(1).numpy())
    if context.alone:
        figures |= {"alone": tuple(context.alone.shared), "adapted": bool(context.adapted)}
    return AuditTotals(**figures, no_evidence=int(opinion.beliefs.kept.sum()) or None)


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
    own = torch.from_numpy(class_counts(context.training.site.evidence))
    counts = (torch.tensor(request.shares) * own.sum()).round().long().maximum(own).tolist()
    audit.run(context, AuditRequest(request.model, counts, proven=None, judge=request.judge))


def audit_sites(
    federation: Federation, config: Config, spec: ModelSpec, outcome: Outcome
) -> tuple[dict[str, AuditTotals], list[str]]:
    """Have the sites write their audits. Return each one's `AuditTotals`, and any notes."""
    propagate(federation, outcome.shared)
    if outcome.class_shares is not None:
        judge = outcome.judge if config.audit.judge == "kernel" else None
        private = AuditRequest(outcome.shared, None, judge=judge, shares=outcome.class_shares)
        if not federation.gather(audit_privately, private):
            federation.fail("audit")
        return {}, [_UNSHARED] * bool(config.data.decisions and judge)
    request, notes = AuditRequest(outcome.shared, label_counts(federation.sites)), []
    if outcome.model is None:  # each site has a model of its own
        request = AuditRequest(outcome.shared, counts=None, proven=None)
    if config.audit.judge == "kernel":
        try:
            if not (judge := outcome.judge):
                judge = JudgeFitter(federation, spec, config.seed, all_rows=True).fit()
                judge = taught(federation, judge) if config.data.decisions else judge
            request = replace(request, judge=judge)
        except JudgeError as reason:
            notes.append(f"The model judged the labels, as the kernel judge cannot: {reason}.")
    totals = federation.gather(audit, request) or federation.fail("audit")
    judged = request.judge and request.judge.knows_most(request.counts)
    proven = judged or is_proven(site.agreement or 0 for site in totals.values())
    unproven = not proven and outcome.model is not None
    if unproven:
        # This is rare, so asking again here is cheaper than asking twice in every run.
        request = replace(request, proven=False)
        totals = federation.gather(audit, request) or federation.fail("audit")
    marked = what_was_marked(vars(site) for site in totals.values())
    notes += _judge_notes(request.judge, config, marked)
    if unproven:
        return totals, [*notes, f"{_UNPROVEN} {marked}"]
    unlearned = [name for name, site in totals.items() if any(site.counts) and not site.learned]
    if unlearned and (not request.judge or request.judge.measures):
        notes.append(
            f"No noise is estimated at {some(unlearned)}, where the model agrees too little with "
            "the labels to have learned. More rounds or another model may help."
        )
    return totals, notes


def _judge_notes(judge: Judge | None, config: Config, marked: str) -> Iterator[str]:
    """``marked`` says what the audit did, as another opinion may have decided some rows."""
    if judge and judge.missed:
        yield f"The model judged the labels at {some(judge.missed)}, for missing the kernel judge."
    if judge and not judge.learned:
        yield f"{_UNLEARNED} {marked}"
    elif judge and judge.unsure and not judge.correction.rows:
        yield f"{_UNSURE} {marked}"
    if judge and (rows := judge.correction.rows):
        yield f"{rows:,} decisions taught the judge, and so the audit at every site."
    elif config.data.decisions:
        yield (
            "The decisions fixed only their own rows. To teach the kernel judge takes "
            f"{LEAST_DECISIONS} on labelled training rows, from sites that each have "
            f"{config.privacy.least_rows}."
        )
