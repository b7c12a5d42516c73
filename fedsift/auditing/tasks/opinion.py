"""What a site believes of its rows at the end of a run, by the kernel judge or by the model."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from fedsift.auditing.stages import calibration, noise
from fedsift.auditing.stages.assessment import Assessment, smoothed_shares
from fedsift.auditing.stages.beliefs import Beliefs
from fedsift.auditing.stages.bounds import Mask
from fedsift.auditing.stages.copies import conflicting_copies
from fedsift.auditing.stages.features import FeaturePlan
from fedsift.auditing.stages.feedback import LocalTeachers, fit_correction
from fedsift.auditing.stages.judged_site import JudgedSite, assess_alone
from fedsift.auditing.tasks.judge import Judge
from fedsift.auditing.tasks.noise import (
    all_features,
    has_external_scores,
    judged_by_model,
    judged_by_regression,
    model_logits,
    scored_by_model,
)
from fedsift.auditing.tasks.site_regression import FITTED, has_many_images, judged_inputs
from fedsift.auditing.tasks.teaching import judged_rows, teaching_rows
from fedsift.client.context import AuditContext
from fedsift.client.shared_model import SharedModel
from fedsift.core.arrays import Array
from fedsift.core.decisions import Decisions
from fedsift.core.evidence import NO_LABEL, single_labels

_FOREIGN = 6  # a row's mean squared standard score, among the labelled rows
_LEAST_VARIANCE = 0.05  # of an input's usual one

# Limits of time and memory.
_MATCHED_ROWS = 2000
_BLOCK_ROWS = 4096


@dataclass(frozen=True)
class Opinion:
    """A judge's view of a site's n rows.

    Attributes:
        beliefs: The rows that they keep are those that rest on no evidence.
        fitted: n × C, roughly probabilities, without the rows' labels.
        seen: n, the decided rows whose decisions the judge has been fitted to.
        temperature: That at which the model's logits are calibrated here.
        inputs: n × d, which describe the rows for a review in place of the kernel judge's.
    """

    beliefs: Beliefs
    fitted: Array
    seen: Mask
    temperature: float
    inputs: Array | None = None


def of_model(context: AuditContext, judge: Judge, model: SharedModel, counts: list[int]) -> Opinion:
    """Judge by the trained model, which has seen the labels and the decisions."""
    site = context.site.unreviewed()
    _, is_unreached = model_logits(context, model)
    judged = judged_by_model(context, model, counts)
    assessment = judge.assessment or assess_alone(judged, smoothed_shares(np.array(counts)))
    beliefs = Beliefs.of(judged, assessment, site.evidence)

    decisions = context.site.decisions or Decisions.none(site.evidence)
    beliefs = replace(beliefs, posterior=_forgetting(beliefs.posterior, decisions))
    beliefs = replace(beliefs, kept=is_unreached)
    if site.features.ndim == 2 and not site.graph:
        conflicting = conflicting_copies(site.features, site.given.numpy())
        beliefs = replace(beliefs, conflicting=conflicting)
    temperature = judged.scores.unit / assessment.summary.sharpness
    fitted = softmax(judged.scores.values * assessment.summary.sharpness, axis=1)
    if has_external_scores(context):  # that temperature is not the network's
        by_model = scored_by_model(context, model, counts)
        temperature = _matching_temperature(by_model, judged, assessment, beliefs, is_taught=False)
    inputs = _image_inputs(context, model, fitted) if context.reviewable else None
    return Opinion(beliefs, fitted, decisions.fixed, temperature, inputs)


def _image_inputs(context: AuditContext, model: SharedModel, fitted: Array) -> Array | None:
    """Describe images by the network's features, or very many by their probabilities."""
    if context.site.features.ndim <= 2:
        return None
    return fitted if has_many_images(context.site) else all_features(context, model).numpy()


def of_kernel_judge(
    context: AuditContext, judge: Judge, model: SharedModel, counts: list[int]
) -> Opinion:
    """Judge by the leave-one-out scores, as decisions have corrected them."""
    assert judge.setup
    site = context.site.unreviewed()
    labels = site.given.numpy()
    inputs = judged_inputs(site)
    judged = judged_by_regression(context, judge.setup)
    assessment = judge.assessment or assess_alone(
        judged, smoothed_shares(len(labels) * judge.setup.label_shares)
    )
    beliefs = Beliefs.of(judged, assessment, site.evidence)
    by_model = scored_by_model(context, model, counts)

    is_open = labels == NO_LABEL
    is_blind = np.full(len(labels), not assessment.summary.learned)
    if context.training.trainer.infers_labels:  # then the model knows more of the open rows
        inferred = _inferred_classes(by_model, site.evidence)
        posterior = np.where(is_open[:, None], inferred, beliefs.posterior)
        beliefs = replace(beliefs, posterior=posterior)
        is_blind = model_logits(context, model)[1]
    if not site.graph:
        beliefs = replace(beliefs, conflicting=conflicting_copies(inputs, labels))
        if judge.assessment and is_open.any():
            is_blind = is_blind | _foreign(inputs, judge.setup.features)
    beliefs = replace(beliefs, kept=is_open & is_blind)

    decisions = context.site.decisions or Decisions.none(site.evidence)
    fitted = site.state[FITTED].numpy()
    rows = judged_rows(context.site, judge, fitted, beliefs.posterior)
    rows = rows.with_decisions(decisions, teaching_rows(context, judge))
    correction = judge.correction
    if not judge.assessment and decisions.checked.any():  # differential privacy lets no sum leave
        correction = fit_correction(LocalTeachers([rows]))
    beliefs = beliefs.taught(rows, correction)

    temperature = _matching_temperature(by_model, judged, assessment, beliefs, correction.rows > 0)
    return Opinion(beliefs, fitted, decisions.fixed & ~decisions.checked, temperature)


def _inferred_classes(by_model: JudgedSite, evidence: Array) -> Array:
    """Return the model's n × C probabilities, within each row's candidates."""
    allowed = evidence | ~evidence.any(1, keepdims=True)
    return noise.posterior(np.exp(by_model.scores.log_probabilities()), allowed)


def _matching_temperature(
    by_model: JudgedSite,
    judged: JudgedSite,
    assessment: Assessment,
    beliefs: Beliefs,
    is_taught: bool,
) -> float:
    """Return the temperature at which the model is as sure as the judge, which saw no label."""
    sample = slice(None, None, 1 + len(judged.labels) // _MATCHED_ROWS)
    targets = beliefs.posterior[sample]
    if not is_taught:
        own, _ = judged.noise_models(assessment)
        targets = own.prior(judged.scores[sample])
    logits = by_model.scores[sample].log_probabilities()
    best = calibration.TEMPERATURES[calibration.temperature_losses(logits, targets).argmin()]
    return float(best * by_model.scores.usual_temperature)


def _foreign(inputs: Array, plan: FeaturePlan) -> Mask:
    """Mark the rows that are unlike all labelled ones, such as those of another form."""
    weights = 1 / (plan.variances + _LEAST_VARIANCE * plan.variances.mean() + 1e-12)
    blocks = np.array_split(inputs, 1 + len(inputs) // _BLOCK_ROWS)
    distances = np.concatenate([np.square(block - plan.mean) @ weights for block in blocks])
    return np.asarray(distances > _FOREIGN * len(weights))


def _forgetting(posterior: Array, decisions: Decisions) -> Array:
    """Give each checked row the undecided ones' mean suspicion, as the model has its answer."""
    labels = single_labels(decisions.before)
    others = np.flatnonzero((labels != NO_LABEL) & ~decisions.fixed)
    if not (decisions.checked.any() and len(others)):
        return posterior
    right = posterior[others, labels[others]].mean()
    usual = np.where(decisions.before, right, (1 - right) / (posterior.shape[1] - 1))
    return np.where(decisions.checked[:, None], usual, posterior)
