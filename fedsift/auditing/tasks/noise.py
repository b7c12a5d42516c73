"""The two exchanges of `stages.assessment`, for either source of scores."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedsift.auditing.stages.assessment import Summary, Survey, Tallies, smoothed_shares
from fedsift.auditing.stages.bounds import Mask
from fedsift.auditing.stages.judged_site import JudgedSite
from fedsift.auditing.stages.scores import Scores
from fedsift.auditing.tasks.site_regression import (
    FITTED,
    OWN_PART,
    PARTS,
    Setup,
    SiteRegression,
)
from fedsift.client.context import AuditContext
from fedsift.client.shared_model import AnyModel, SharedModel
from fedsift.core.arrays import Array
from fedsift.core.evidence import NO_LABEL
from fedsift.core.lazy_rows import as_rows
from fedsift.core.site import Site
from fedsift.core.task import task
from fedsift.models.networks.network import infer

EXTERNAL_SCORES = "external scores"
"""In a site's state, under fedcova-plus: n × C calibrated logits that favour no class."""

_LEAST_SHARE = 1e-9  # keeps the logarithm of a propagated probability finite


def judged_by_regression(
    context: AuditContext, setup: Setup, fitted: Array | None = None
) -> JudgedSite:
    """Return all of a site's rows with their leave-one-out scores, by default the stored ones."""
    site = context.site.unreviewed()
    if fitted is None:
        fitted = site.state[FITTED].numpy()
    labels = site.given.numpy()
    labels = np.where(setup.label_shares[labels] > 0, labels, NO_LABEL)
    summed_rows = len(labels) if setup.all_rows else len(labels) - context.held
    scores = Scores.from_regression(fitted, setup.label_shares)
    return JudgedSite(scores, labels, summed_rows, site.groups)


def judged_by_model(context: AuditContext, model: SharedModel, counts: list[int]) -> JudgedSite:
    """Return them with the external classifier's scores, if there are any, or with the model's."""
    if not has_external_scores(context):
        return scored_by_model(context, model, counts)
    judged = _with_labels(context, stored_external_scores(context.site))
    return replace(judged, errs_among_held=True)


def has_external_scores(context: AuditContext) -> bool:
    """On a graph they are passed over, as the trainer's scores also know a node's neighbours."""
    return EXTERNAL_SCORES in context.site.state and not context.site.graph


def stored_external_scores(site: Site) -> Scores:
    logits = site.state[EXTERNAL_SCORES].numpy()
    return Scores.from_discriminant(logits, trained_on=np.ones(logits.shape[1]))


def scored_by_model(context: AuditContext, model: SharedModel, counts: list[int]) -> JudgedSite:
    """Return them with the scores that predict. ``counts`` are the labels that it trained on."""
    logits, _ = model_logits(context, model)
    trained_on = smoothed_shares(np.array(counts)) if model.has_priors else None
    return _with_labels(context, Scores.from_model(logits.numpy(), trained_on))


def _with_labels(context: AuditContext, scores: Scores) -> JudgedSite:
    site = context.site.unreviewed()
    return JudgedSite(scores, site.given.numpy(), len(scores), site.groups)


def all_features(context: AuditContext, model: SharedModel) -> Tensor:
    """Return `SharedModel.features` of the training rows, and then of the held-out ones."""
    features = model.features(context.training)
    if not context.held:
        return features
    network = context.training.network(model.weights_at(context.training))
    held_rows = as_rows(context.site.features[-context.held :])
    return torch.cat([features, infer(network, held_rows, "features")])


def model_logits(context: AuditContext, model: SharedModel) -> tuple[Tensor, Mask]:
    """Return the final model's n × C logits for all rows, and those that rest on no evidence."""

    def make() -> tuple[Tensor, Mask]:
        training = context.training
        is_unreached = np.zeros(len(context.site.evidence), bool)
        shares = training.trainer.predict(training.site, model.outputs_at(training).probabilities)
        if shares is None:
            logits = model.scores(training)
        else:  # the trainer has spread labels along a graph
            unreached = shares.sum(1) == 0
            is_unreached[: len(shares)] = unreached
            if unreached.any():
                shares = np.where(unreached[:, None], model.probabilities(training), shares)
            logits = torch.tensor(shares + _LEAST_SHARE).log()
        if context.held:
            held_rows = as_rows(context.site.features[-context.held :])
            logits = torch.cat([logits, model.classify(training, held_rows)])
        return logits, is_unreached

    return context.site.cached("final logits", make, context.site.round)


@dataclass(frozen=True)
class Blend:
    setup: Setup
    weights: Array  # of the shared and the averaged regression
    largest_site: str | None  # the one that has most of the labels
    reweighted: Array | None  # new weights for the shared regression, if the sites are unequal


@task
def judge_survey(context: AuditContext, request: Blend) -> Survey:
    """Store the blended outputs, which are the judge's scores from here on, and survey them."""
    setup = request.setup
    regression = SiteRegression(setup, context)
    shared, averaged = regression.stored(PARTS)
    if request.reweighted is not None:
        shared = regression.shared_outputs(request.reweighted)
    outputs = request.weights[0] * shared + request.weights[1] * averaged
    if context.site.name == request.largest_site:  # the others' few rows let little be sent
        outputs = regression.with_own(outputs)
    regression.store(FITTED, regression.as_fitted(outputs))
    context.site.forget(PARTS, OWN_PART)

    shares = smoothed_shares(setup.features.rows * setup.label_shares)
    return judged_by_regression(context, setup).survey(shares, setup.features.rows)


@dataclass(frozen=True)
class RegressionSummary:
    setup: Setup
    summary: Summary


@task
def judge_tallies(context: AuditContext, request: RegressionSummary) -> Tallies:
    return judged_by_regression(context, request.setup).tallies(request.summary)


@dataclass(frozen=True)
class TrainedModel:
    model: AnyModel
    counts: list[int]  # the federation's given labels, by class
    summary: Summary | None = None  # of the survey, once that is done


@task
def model_survey(context: AuditContext, request: TrainedModel) -> Survey:
    site = judged_by_model(context, request.model, request.counts)
    return site.survey(smoothed_shares(np.array(request.counts)), sum(request.counts))


@task
def model_tallies(context: AuditContext, request: TrainedModel) -> Tallies:
    assert request.summary
    return judged_by_model(context, request.model, request.counts).tallies(request.summary)
