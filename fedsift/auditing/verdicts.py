"""The audit: whose word counts for which row, which labels are exempt, and the sites' totals."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedsift.auditing.judge import JudgeError, JudgeFitter
from fedsift.auditing.probabilities import Judge
from fedsift.auditing.site_judge import FITTED
from fedsift.client.context import AuditContext
from fedsift.client.trainers.exchanges import propagate
from fedsift.client.training import AnyModel, SharedModel
from fedsift.config.schema import Config
from fedsift.core.errors import some
from fedsift.core.evidence import NO_LABEL, class_counts
from fedsift.core.federation import Federation
from fedsift.core.stats import label_counts
from fedsift.core.strategy import Outcome
from fedsift.core.task import ClassCounts, ClassIndex, Count, Number, RowCount, Share, task
from fedsift.methods.audit import CONFUSIONS, believe, decide, too_doubtful, unverifiable
from fedsift.methods.calibration import matching_temperature
from fedsift.methods.noise_model import fit_noise_model, is_proven
from fedsift.models.spec import ModelSpec

_LEAST_SHARE = 1e-9  # keeps the logarithm of a propagated probability finite
_MATCHED_ROWS = 2000
_UNPROVEN = (
    "No site agrees well with the model, so its suggestions are marked review, not relabel, "
    "and the noise is probably overestimated. More rounds or another model may help."
)


@dataclass(frozen=True)
class AuditRequest:
    model: AnyModel
    counts: list[int] | None  # the federation's given labels by class; None for a site alone
    proven: bool | None = True  # whether some site vouches for the model; None if only this can
    judge: Judge | None = None
    shares: list[float] | None = None  # under privacy, the noisy sum of the sites' class shares


@dataclass(frozen=True, kw_only=True)
class AuditTotals:
    """Its figures in result.json, and the softmax temperature that suits its rows."""

    rows: RowCount
    counts: ClassCounts
    relabel: RowCount
    review: RowCount
    fill: RowCount
    estimated_noise: Share | None = None
    confusions: Annotated[list[tuple[ClassIndex, ClassIndex, Count]], Field(max_length=CONFUSIONS)]
    no_evidence: RowCount | None = None
    agreement: Number | None = None
    temperature: Annotated[Number, Field(gt=0)] | None = None


@task
def audit(context: AuditContext, request: AuditRequest) -> AuditTotals:
    site, model, judge, counts = context.site, request.model, request.judge, request.counts
    proven = request.proven
    if judge and (site.name in judge.missed or FITTED not in site.state):
        judge, proven = None, None
    evidence, labels = torch.tensor(site.evidence), site.given
    single = labels != NO_LABEL
    scores, blind = _model_scores(context, model)
    if site.graph:  # a node's class depends on its neighbours, so only its site can predict it
        site.store({"predicted": scores.argmax(1)})
    totals = class_counts(site.evidence) if counts is None else counts
    noise = fit_noise_model(scores, labels, torch.tensor(totals) if model.has_priors else None)
    posterior, temperature = believe(noise, scores, evidence), noise.temperature
    proven = is_proven([noise.agreement]) if proven is None else proven

    if judge:
        believed, unlabelled = judge.probabilities(site, site.state[FITTED].numpy())
        # A trainer that infers labels knows more of the rows that have no single one.
        inferred = context.training.trainer.infers_labels
        by_judge = judge.known_classes()[labels].where(single, not inferred)
        posterior = torch.where(by_judge[:, None], believed, posterior)
        blind &= ~by_judge
        step = 1 + len(labels) // _MATCHED_ROWS
        temperature = matching_temperature(scores[::step].numpy(), unlabelled[::step].numpy())
    if site.fixed is not None:
        posterior = evidence.double().where(torch.tensor(site.fixed)[:, None], posterior)
    kept = unverifiable(labels, counts, context.held) | blind | (single & (not proven))
    if judge:
        kept |= too_doubtful(posterior, labels.where(~kept, NO_LABEL))

    context.verdicts = decide(posterior, evidence, kept)
    figures = context.verdicts.totals()
    if single.any():
        figures |= {"agreement": noise.agreement, "temperature": temperature}
    return AuditTotals(**figures, no_evidence=int(blind.sum()) or None)


@task
def audit_privately(context: AuditContext, request: AuditRequest) -> None:
    """Estimate the counts from the shares, as if every site were as large as this one."""
    own = torch.from_numpy(class_counts(context.training.site.evidence))
    counts = (torch.tensor(request.shares) * own.sum()).round().long().maximum(own).tolist()
    audit.run(context, AuditRequest(request.model, counts, proven=None, judge=request.judge))


def _model_scores(context: AuditContext, model: SharedModel) -> tuple[Tensor, Tensor]:
    """Return the model's scores for all rows, and mark those that rest on no evidence."""
    training, blind = context.training, torch.zeros(len(context.site.evidence), dtype=torch.bool)
    shares = training.trainer.predict(training.site, model.outputs_at(training).probabilities)
    if shares is None:
        scores = model.scores(training)
    else:
        blind[: len(shares)] = torch.tensor(unreached := shares.sum(1) == 0)
        if unreached.any():
            shares = np.where(unreached[:, None], model.probabilities(training), shares)
        scores = torch.tensor(shares + _LEAST_SHARE).log()
    if context.held:
        held = torch.tensor(context.site.features[-context.held :])
        scores = torch.cat([scores, model.classify(training, held)])
    return scores, blind


def audit_sites(
    federation: Federation, config: Config, spec: ModelSpec, outcome: Outcome
) -> tuple[dict[str, Any], list[str]]:
    """Have the sites write their audits. Return each one's `AuditTotals`, and any notes."""
    propagate(federation, outcome.shared)
    if outcome.class_shares is not None:
        judge = outcome.judge if config.audit.judge == "kernel" else None
        private = AuditRequest(outcome.shared, None, judge=judge, shares=outcome.class_shares)
        if not federation.gather(audit_privately, private):
            federation.fail("audit")
        return {}, []
    request, notes = AuditRequest(outcome.shared, label_counts(federation.sites)), []
    if outcome.model is None:  # each site has a model of its own
        request = AuditRequest(outcome.shared, counts=None, proven=None)
    if config.audit.judge == "kernel":
        try:
            judge = outcome.judge or JudgeFitter(federation, spec, config.seed, all_rows=True).fit()
            request = replace(request, judge=judge)
        except JudgeError as reason:
            notes.append(f"The model judged the labels, as the kernel judge cannot: {reason}.")
    if request.judge and (missed := request.judge.missed):
        notes.append(
            f"The model judged the labels at {some(missed)}, for missing the kernel judge."
        )
    totals = federation.gather(audit, request) or federation.fail("audit")
    proven = request.judge or is_proven(site.agreement or 0 for site in totals.values())
    if not proven and any(site.relabel for site in totals.values()):
        # This is rare, so asking again here is cheaper than asking twice in every run.
        request = replace(request, proven=False)
        totals = federation.gather(audit, request) or federation.fail("audit")
        notes.append(_UNPROVEN)
    return totals, notes
