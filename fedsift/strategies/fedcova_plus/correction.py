"""A site's steps of a correction: sum its features, try blends, survey, and judge its labels.

The noise model is the audit's own, from `auditing.stages`. It is fitted to the training rows alone.
"""

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from fedsift.auditing.stages import noise
from fedsift.auditing.stages.assessment import Summary, Survey, smoothed_shares
from fedsift.auditing.stages.beliefs import unverifiable
from fedsift.auditing.stages.calibration import site_offsets
from fedsift.auditing.stages.judged_site import JudgedSite
from fedsift.auditing.stages.scores import Scores
from fedsift.auditing.stages.thresholds import USUAL_SHARPNESS
from fedsift.auditing.tasks.scores import EXTERNAL_SCORES, all_features, stored_external_scores
from fedsift.client.context import AuditContext, TaskContext
from fedsift.client.training import ModelRequest
from fedsift.core.arrays import Array
from fedsift.core.evidence import NO_LABEL, is_informative
from fedsift.core.result_fields import (
    NON_NEGATIVE,
    ROUNDING,
    Check,
    Like,
    Shape,
    Shapes,
    semidefinite_fault,
)
from fedsift.core.site import Site
from fedsift.core.task import task
from fedsift.core.tensors import Tensors
from fedsift.methods.triangles import unpack_triangles
from fedsift.privacy import hiding
from fedsift.strategies.fedcova_plus.model import LIKELIHOODS, POSTERIOR, ExternalModel, probe_rows

# The blends that are tried. None is 0: the network has trained on the labels that choose the blend,
# so they flatter it.
DISCRIMINANT_SHARES = 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1
_SCORES_WEIGHT = "plus.scores-weight"  # in a site's state: that of all corrections in its mean


@dataclass(frozen=True)
class RowSketch:
    """A sum of random signs over its rows, which tells how many sites hold a usual row."""

    sketch: Annotated[Array, Shape(1 + hiding.SKETCH_LENGTH)]


@task
def sketch_rows(context: TaskContext, request: ModelRequest) -> RowSketch:
    return RowSketch(hiding.sketch(request.model.features(context).numpy()))


@dataclass(frozen=True, kw_only=True)
class SumsRequest(ModelRequest):
    shapes: Shapes


def _impossible(moments: Tensors, rows: float) -> str | None:
    counts = moments["counts"]
    if (counts < 0).any() or counts.sum() > rows + ROUNDING * (counts.sum() + 100):
        return "has a negative count, or more rows than the site"
    return semidefinite_fault(unpack_triangles(moments["triangle"]), rows)


@dataclass(frozen=True)
class FeatureSums:
    """For each class, its count and Σ z, by the rows' probable classes; over all, Σ zzᵀ."""

    moments: Annotated[Tensors, Like("shapes"), Check(_impossible)]


@task
def sum_features(context: TaskContext, request: SumsRequest) -> FeatureSums:
    assert isinstance(request.model, ExternalModel)
    return FeatureSums(request.model.sent_moments(context).to_arrays())


@dataclass(frozen=True)
class Agreement:
    """For each of five blends of two classifiers, the number of its labels that it predicts."""

    rows: Annotated[Tensor, Shape(len(DISCRIMINANT_SHARES)), NON_NEGATIVE]


@task
def try_blends(context: TaskContext, request: ModelRequest) -> Agreement:
    model = request.model
    assert isinstance(model, ExternalModel)
    by_targets, by_discriminant = model.both_scores(context, model.features(context))
    blends = [by_targets.lerp(by_discriminant, share) for share in DISCRIMINANT_SHARES]
    predictions = torch.stack(blends, dim=1).argmax(2)
    evidence = context.site.evidence
    allowed = torch.from_numpy(evidence & is_informative(evidence)[:, None])
    return Agreement(allowed.gather(1, predictions).sum(0))


@dataclass(frozen=True, kw_only=True)
class SurveyRequest(ModelRequest):
    counts: list[int]  # the federation's given labels, by class
    probe_share: float

    def scores(self, context: TaskContext, features: Tensor) -> Scores:
        assert isinstance(self.model, ExternalModel)
        logits = self.model.external_scores(context, features).numpy()
        return Scores.from_discriminant(logits, np.array(self.model.class_shares))


def _judged(site: Site, scores: Scores) -> JudgedSite:
    return JudgedSite(scores, site.given.numpy(), len(scores), site.groups, errs_among_held=True)


@dataclass(frozen=True)
class ProbedSurvey(Survey):
    """As in `model_survey`; and its labels and the disputed ones, apart for the probe rows."""

    disputes: Annotated[Array, Shape(2), NON_NEGATIVE]
    rows: Annotated[Array, Shape(2), NON_NEGATIVE]


@task
def survey_scores(context: TaskContext, request: SurveyRequest) -> ProbedSurvey:
    judged = _judged(context.site, request.scores(context, request.model.features(context)))
    survey = judged.survey(smoothed_shares(np.array(request.counts)), sum(request.counts))
    is_single = judged.labels != NO_LABEL
    is_disputed = is_single & (judged.scores.predicted() != judged.labels)
    is_probe = probe_rows(context.site, request.probe_share)
    disputes = np.bincount(is_probe[is_disputed], minlength=2)
    rows = np.bincount(is_probe[is_single], minlength=2)
    return ProbedSurvey(**vars(survey), disputes=disputes, rows=rows)


@dataclass(frozen=True, kw_only=True)
class CorrectionRequest(SurveyRequest):
    summary: Summary  # of the survey
    weight: float  # of this correction's scores, in the mean of all so far
    is_last: bool  # after the last round, only the audit needs the scores


@dataclass(frozen=True)
class Corrections:
    """The number of its labels whose likeliest class has changed."""

    changed: Annotated[Tensor, Shape(1), NON_NEGATIVE]


@task
def correct_labels(context: AuditContext, request: CorrectionRequest) -> Corrections:
    """Fit the site's noise matrix to its mean scores, and store what follows for each row."""
    _update_mean_scores(context, request)
    if request.is_last:
        return Corrections(torch.zeros(1))
    site = context.training.site
    scores = stored_external_scores(site)[: len(site.evidence)]
    # The mean is calibrated already, so it takes the sharpness that changes nothing.
    calibrated = replace(request.summary, sharpness=USUAL_SHARPNESS)
    model = _judged(site, scores).site_noise_model(calibrated)
    likelihoods = model.likelihoods(site.evidence)
    prior = _at_sites_mix(model.prior(scores), likelihoods, is_informative(site.evidence))

    # A label stands if no other site can check its class, or if a person has decided it.
    given = site.given.numpy()
    stands = unverifiable(given, request.counts)
    if site.fixed is not None:
        stands |= site.fixed
    likelihoods = np.where(stands[:, None], site.evidence, likelihoods)
    posterior = noise.posterior(prior, likelihoods)

    labels = torch.from_numpy(np.where(given != NO_LABEL, posterior.argmax(1), NO_LABEL))
    changed = (labels != site.labels).sum()
    site.relabel(labels)
    arrays = {POSTERIOR: posterior, LIKELIHOODS: likelihoods}
    site.store({name: torch.from_numpy(array).float() for name, array in arrays.items()})
    return Corrections(changed[None])


def _update_mean_scores(context: AuditContext, request: CorrectionRequest) -> None:
    """Calibrate the scores, and move the mean towards them. The audit also needs the held rows'."""
    scores = request.scores(context.training, all_features(context, request.model))
    logits = request.summary.sharpness * (scores.values - scores.baseline)
    latest = torch.from_numpy(logits).float()
    state = context.site.state
    mean = state.get(EXTERNAL_SCORES, latest)
    # A site may have missed corrections, so it keeps its own sum of their weights.
    total = state.get(_SCORES_WEIGHT, torch.zeros(1, dtype=torch.float64)) + request.weight
    share = request.weight / float(total) if context.training.settings.memory else 1
    context.site.store({EXTERNAL_SCORES: mean.lerp(latest, share), _SCORES_WEIGHT: total})


def _at_sites_mix(prior: Array, likelihoods: Array, is_labelled: Array) -> Array:
    """Fit the n × C prior to the classes that the site's rows seem to be of.

    The noise model learns that mix from the labels that it believes. A very noisy site has too few.
    """
    offsets = site_offsets(np.log(prior[is_labelled] + 1e-30), likelihoods[is_labelled])
    return noise.normalised(prior * np.exp(offsets))
