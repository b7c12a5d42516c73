"""What stages 2 to 4 conclude about a site's rows, as the last task needs it for its verdicts.

There is one function for each judge: `by_kernel_judge` and `by_model`. Both apply the totals of
stage 3 to the site's scores. They then mark the rows that no verdict may change, and find the
temperature that calibrates the trained model.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from fedsift.auditing.stages import calibration, noise
from fedsift.auditing.stages.assessment import Assessment, smoothed_shares
from fedsift.auditing.stages.beliefs import Beliefs
from fedsift.auditing.stages.copies import conflicting_copies
from fedsift.auditing.stages.features import FeaturePlan
from fedsift.auditing.stages.feedback import LocalTeachers, fit_correction
from fedsift.auditing.stages.judged_site import JudgedSite, assess_alone
from fedsift.auditing.stages.scores import Scores
from fedsift.auditing.tasks.inputs import has_many_images, judged_inputs
from fedsift.auditing.tasks.judge import Judge
from fedsift.auditing.tasks.scores import (
    all_features,
    has_external_scores,
    judged_by_model,
    judged_by_regression,
    model_logits,
    scored_by_model,
)
from fedsift.auditing.tasks.site_regression import FITTED
from fedsift.auditing.tasks.teaching import judged_rows, teaching_mask
from fedsift.client.context import AuditContext
from fedsift.client.shared_model import SharedModel
from fedsift.core.arrays import Array, Mask
from fedsift.core.decisions import Decisions
from fedsift.core.evidence import NO_LABEL, Evidence, single_labels

# A row is an outlier if its mean squared standard score, among the labelled rows, is above this.
_OUTLIER_DISTANCE = 6
_VARIANCE_FLOOR = 0.05  # added to each input's variance, as a share of their mean

# Limits of time and memory.
_MAX_CALIBRATION_ROWS = 2000
_BLOCK_ROWS = 4096


@dataclass(frozen=True)
class Opinion:
    """A judge's view of a site's n rows.

    Attributes:
        beliefs: What the verdicts follow from. Its ``kept`` marks the rows whose probabilities rest
            on no evidence.
        fitted: n × C, the judge's outputs before the labels are taken into account. They are
            roughly probabilities.
        seen: n, marks the decided rows whose decisions the judge has been fitted to.
        temperature: The one at which the trained model's logits are calibrated at this site.
        inputs: n × d, which describe the rows for a review. None stands for the kernel judge's.
    """

    beliefs: Beliefs
    fitted: Array
    seen: Mask
    temperature: float
    inputs: Array | None = None


def by_kernel_judge(
    context: AuditContext, judge: Judge, model: SharedModel, counts: list[int]
) -> Opinion:
    """Judge the rows by their leave-one-out scores, as decisions have corrected them.

    Args:
        context: The task's context.
        judge: The kernel judge. If it has no assessment, the site assesses itself.
        model: The trained model, which is to be calibrated.
        counts: C, the labels that the model trained on, by class.
    """
    assert judge.setup
    site = context.site.unreviewed()
    labels = site.given.numpy()
    inputs = judged_inputs(site)

    # Stage 3: probabilities and bounds.
    judged = judged_by_regression(context, judge.setup)
    assessment = judge.assessment
    if assessment is None:
        assessment = assess_alone(judged, smoothed_shares(len(labels) * judge.setup.label_shares))
    beliefs = Beliefs.of(judged, assessment, site.evidence)
    if not site.graph:
        beliefs = replace(beliefs, conflicting=conflicting_copies(inputs, labels))

    # A row without a single label is filled only where there is evidence on it.
    model_scores = scored_by_model(context, model, counts).scores
    is_unlabelled = labels == NO_LABEL
    if context.training.trainer.infers_labels:  # then the model knows more of those rows
        inferred = _within_candidates(model_scores, site.evidence)
        posterior = np.where(is_unlabelled[:, None], inferred, beliefs.posterior)
        beliefs = replace(beliefs, posterior=posterior)
        _, lacks_evidence = model_logits(context, model)
    else:
        lacks_evidence = np.full(len(labels), not assessment.summary.learned)
    if not site.graph and judge.assessment and is_unlabelled.any():
        lacks_evidence = lacks_evidence | _outliers(inputs, judge.setup.features)
    beliefs = replace(beliefs, kept=is_unlabelled & lacks_evidence)

    # Stage 4: the correction. If no sum may leave the site, only its own decisions teach it.
    decisions = context.site.decisions or Decisions.none(site.evidence)
    fitted = site.state[FITTED].numpy()
    rows = judged_rows(context.site, judge, fitted, beliefs.posterior)
    rows = rows.with_decisions(decisions, teaching_mask(context, judge))
    correction = judge.correction
    if not judge.assessment and decisions.checked.any():
        correction = fit_correction(LocalTeachers([rows]))
    beliefs = beliefs.taught(rows, correction)

    corrected = beliefs.posterior if correction.rows else None
    temperature = _matching_temperature(model_scores, judged, assessment, corrected)
    # The regressions saw the labels from before any decision, unless a row then had none.
    seen = decisions.fixed & ~decisions.checked
    return Opinion(beliefs, fitted, seen, temperature)


def by_model(context: AuditContext, judge: Judge, model: SharedModel, counts: list[int]) -> Opinion:
    """Judge the rows by the trained model, which has seen the labels and the decisions.

    Args:
        context: The task's context.
        judge: Has the assessment by that model. If it has none, the site assesses itself.
        model: The trained model.
        counts: C, the labels that the model trained on, by class.
    """
    site = context.site.unreviewed()
    _, is_unreached = model_logits(context, model)
    judged = judged_by_model(context, model, counts)
    assessment = judge.assessment or assess_alone(judged, smoothed_shares(np.array(counts)))
    beliefs = Beliefs.of(judged, assessment, site.evidence)

    decisions = context.site.decisions or Decisions.none(site.evidence)
    posterior = _without_answers(beliefs.posterior, decisions)
    beliefs = replace(beliefs, posterior=posterior, kept=is_unreached)
    if site.features.ndim == 2 and not site.graph:
        conflicting = conflicting_copies(site.features, site.given.numpy())
        beliefs = replace(beliefs, conflicting=conflicting)

    sharpness = assessment.summary.sharpness
    fitted = softmax(judged.scores.values * sharpness, axis=1)
    if has_external_scores(context):  # the sharpness is then that classifier's, not the network's
        model_scores = scored_by_model(context, model, counts).scores
        temperature = _matching_temperature(model_scores, judged, assessment)
    else:
        temperature = judged.scores.unit / sharpness
    inputs = _review_inputs(context, model, fitted)
    return Opinion(beliefs, fitted, decisions.fixed, temperature, inputs)


def _within_candidates(scores: Scores, evidence: Evidence) -> Array:
    """Return the n × C probabilities of these scores, restricted to each row's candidates."""
    allowed = evidence | ~evidence.any(1, keepdims=True)
    return noise.posterior(np.exp(scores.log_probabilities()), allowed)


def _outliers(inputs: Array, plan: FeaturePlan) -> Mask:
    """Mark the rows that are unlike all labelled ones, such as those from another kind of form."""
    weights = 1 / (plan.variances + _VARIANCE_FLOOR * plan.variances.mean() + 1e-12)
    blocks = np.array_split(inputs, 1 + len(inputs) // _BLOCK_ROWS)
    distances = np.concatenate([np.square(block - plan.mean) @ weights for block in blocks])
    return np.asarray(distances > _OUTLIER_DISTANCE * len(weights))


def _matching_temperature(
    model_scores: Scores, judged: JudgedSite, assessment: Assessment, corrected: Array | None = None
) -> float:
    """Return the temperature at which the trained model is as sure as the judge.

    The model has seen the labels, and would seem too right by them. So its targets are the judge's
    probabilities without the labels, or the n × C ``corrected`` ones if decisions have taught it.
    """
    sample = slice(None, None, 1 + len(judged.labels) // _MAX_CALIBRATION_ROWS)
    if corrected is None:
        targets = judged.site_noise_model(assessment.summary).prior(judged.scores[sample])
    else:
        targets = corrected[sample]
    losses = calibration.temperature_losses(model_scores[sample].log_probabilities(), targets)
    return float(calibration.TEMPERATURES[losses.argmin()] * model_scores.usual_temperature)


def _without_answers(posterior: Array, decisions: Decisions) -> Array:
    """Give each checked row the mean suspicion of the undecided rows.

    The model has trained on that row's answer, and `Beliefs` must be as if nobody had given it.
    """
    labels = single_labels(decisions.before)
    undecided = np.flatnonzero((labels != NO_LABEL) & ~decisions.fixed)
    if not (decisions.checked.any() and len(undecided)):
        return posterior
    on_label = posterior[undecided, labels[undecided]].mean()
    on_other_class = (1 - on_label) / (posterior.shape[1] - 1)
    usual_posterior = np.where(decisions.before, on_label, on_other_class)
    return np.where(decisions.checked[:, None], usual_posterior, posterior)


def _review_inputs(context: AuditContext, model: SharedModel, fitted: Array) -> Array | None:
    """Describe images for a review by the network's features, or very many by their ``fitted``."""
    has_images = context.site.features.ndim > 2
    if not (context.reviewable and has_images):
        return None
    if has_many_images(context.site):
        return fitted
    return all_features(context, model).numpy()
