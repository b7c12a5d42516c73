"""What a site believes of its rows at the end of a run: whose word counts for which row."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedsift.auditing.probabilities import Judge
from fedsift.auditing.site_judge import FITTED, judged_inputs
from fedsift.auditing.teacher import judged_rows, teaching_rows
from fedsift.client.context import AuditContext
from fedsift.client.training import SharedModel
from fedsift.core.decisions import Decisions
from fedsift.core.evidence import NO_LABEL, class_counts, single_labels
from fedsift.core.lazy_rows import as_rows
from fedsift.methods.audit import Beliefs, believe, only_ranking, unverifiable
from fedsift.methods.calibration import matching_temperature
from fedsift.methods.neighbours import Array
from fedsift.methods.noise_model import fit_noise_model, is_proven
from fedsift.methods.sampling import Mask
from fedsift.methods.teaching import fit_together

_LEAST_SHARE = 1e-9  # keeps the logarithm of a propagated probability finite
_MATCHED_ROWS = 2000
_MOST_UNJUDGED = 0.2  # of the labels, left to an unproven model, for the noise to be estimated


@dataclass(frozen=True)
class Opinion:
    beliefs: Beliefs  # of all rows, with those kept that rest on no evidence
    fitted: Array  # n × C, roughly probabilities, without the rows' labels
    seen: Mask  # the decided rows whose decisions it has been fitted to
    scores: Tensor  # n × C, the model's
    temperature: float  # for those
    agreement: float


def of_model(
    context: AuditContext, model: SharedModel, counts: list[int] | None, proven: bool | None
) -> Opinion:
    """``proven`` says whether some site vouches for the model, and is None if only this can."""
    site = context.site.unreviewed()
    scores, blind = _model_scores(context, model)
    totals = class_counts(context.site.evidence) if counts is None else counts
    noise = fit_noise_model(scores, site.given, torch.tensor(totals) if model.has_priors else None)
    posterior = believe(noise, scores, torch.tensor(site.evidence)).numpy()
    if proven is False or noise.is_guessing:
        proven, posterior = False, only_ranking(posterior, site.evidence)
    proven = is_proven([noise.agreement]) if proven is None else proven
    decisions = context.site.decisions or Decisions.none(site.evidence)
    beliefs = Beliefs(_forgetting(posterior, decisions), posterior * proven, blind, proven)
    fitted = (scores / noise.temperature).softmax(1).numpy()
    return Opinion(beliefs, fitted, decisions.fixed, scores, noise.temperature, noise.agreement)


def of_judge(context: AuditContext, judge: Judge, by_model: Opinion) -> Opinion:
    """The model keeps the rows of which the kernel judge knows nothing, or less."""
    site, model = context.site.unreviewed(), by_model.beliefs
    believed, matched, assured = judge.probabilities(site, fitted := site.state[FITTED].numpy())
    if model.learned and not is_proven([by_model.agreement]):  # no other site can vouch for it
        ranking = only_ranking(model.posterior, site.evidence)
        model = Beliefs(ranking, 0 * ranking, model.kept, learned=False)
    single, inferred = (site.given != NO_LABEL).numpy(), context.training.trainer.infers_labels
    judged = np.where(single, judge.known_classes()[site.given], not inferred)
    unlike = False if site.graph else judge.foreign(judged_inputs(site))
    blind = np.where(judged, not judge.learned and ~single, model.kept) | (~single & unlike)
    pairs = (believed, model.posterior), (assured, model.assured)
    posterior, assured = (np.where(judged[:, None], *pair) for pair in pairs)
    by_guess = not model.learned and (single & ~judged).sum() > _MOST_UNJUDGED * single.sum()
    beliefs = Beliefs(posterior, assured, blind, judge.measures and not by_guess)

    decisions = context.site.decisions or Decisions.none(site.evidence)
    rows, correction = judged_rows(context.site, judge, fitted, posterior), judge.correction
    rows = rows.with_decisions(decisions, teaching_rows(context, judge))
    if not judge.features and decisions.checked.any():  # differential privacy lets no sum leave
        correction = fit_together([rows])
    if correction.rows:
        matched = (beliefs := beliefs.taught(rows, correction)).posterior
    step = 1 + len(single) // _MATCHED_ROWS
    temperature = matching_temperature(by_model.scores[::step].numpy(), matched[::step])
    seen = decisions.fixed & ~decisions.checked
    return replace(by_model, beliefs=beliefs, fitted=fitted, seen=seen, temperature=temperature)


def with_unverifiable(context: AuditContext, beliefs: Beliefs, counts: list[int] | None) -> Beliefs:
    lone = unverifiable(context.site.given, counts, context.held).numpy()
    return replace(beliefs, kept=beliefs.kept | lone)


def _model_scores(context: AuditContext, model: SharedModel) -> tuple[Tensor, Mask]:
    """Return the model's scores for all rows, and mark those that rest on no evidence."""
    training, blind = context.training, np.zeros(len(context.site.evidence), bool)
    shares = training.trainer.predict(training.site, model.outputs_at(training).probabilities)
    if shares is None:
        scores = model.scores(training)
    else:
        blind[: len(shares)] = unreached = shares.sum(1) == 0
        if unreached.any():
            shares = np.where(unreached[:, None], model.probabilities(training), shares)
        scores = torch.tensor(shares + _LEAST_SHARE).log()
    if context.held:
        held = as_rows(context.site.features[-context.held :])
        scores = torch.cat([scores, model.classify(training, held)])
    return scores, blind


def _forgetting(posterior: Array, decisions: Decisions) -> Array:
    """Give each checked row the undecided ones' mean suspicion, as the model has its answer."""
    labels, checked = single_labels(decisions.before), decisions.checked
    others = np.flatnonzero((labels != NO_LABEL) & ~decisions.fixed)
    if not (checked.any() and len(others)):
        return posterior
    right = posterior[others, labels[others]].mean()
    usual = np.where(decisions.before, right, (1 - right) / (posterior.shape[1] - 1))
    return np.where(checked[:, None], usual, posterior)
