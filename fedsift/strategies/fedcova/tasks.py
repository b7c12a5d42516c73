"""What a site does under FedCova: it sums its class covariances, trains, and proposes labels.

`train` runs in every round, `propose_labels` in a correction, and `class_moments` once at the end.

Each task also has a form for a *cohort*, a group of small simulated sites that a node computes in
one pass. Those forms are at the end of the file, and are only there for speed.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import torch
from torch import Tensor

from fedsift.client.cohorts import cohort_outputs, train_cohort
from fedsift.client.context import TaskContext
from fedsift.client.shared_model import ModelRequest, SharedModel
from fedsift.client.training import Update, infer_labels, local_update
from fedsift.core.result_fields import (
    Check,
    Like,
    Shapes,
    class_counts_fault,
    rounding_slack,
    semidefinite_fault,
)
from fedsift.core.site import PROPOSED
from fedsift.core.task import task
from fedsift.core.tensors import Tensors
from fedsift.methods.fedcova import covariance
from fedsift.methods.triangles import unpack_triangles
from fedsift.models.networks.network import infer
from fedsift.strategies.fedcova.corrector import Disagreement, propose
from fedsift.strategies.fedcova.model import CovarianceModel, sent_memberships


@dataclass(frozen=True, kw_only=True)
class MomentsRequest(ModelRequest):
    """A request for the sums by class.

    Attributes:
        shapes: The shapes of those sums.
        adopting: The sites that are to adopt their proposed labels first.
        sample: The maximum number of a class's rows to sum over; None for all.
    """

    shapes: Shapes
    adopting: list[str]
    sample: int | None = None

    @cached_property
    def adopting_set(self) -> set[str]:
        """The ``adopting`` sites, for a fast look-up on a node with many sites."""
        return set(self.adopting)


@dataclass(frozen=True, kw_only=True)
class ProposalRequest(ModelRequest):
    """A request to propose labels. ``counts`` are the given labels of all sites, by class."""

    counts: list[int]


def _fault_in_moments(moments: Tensors, rows: float) -> str | None:
    """Return why these moments are impossible for a site with ``rows`` rows, or None if valid.

    Features have unit length, so the trace of a class's Σ zzᵀ is its count at most.
    """
    counts = moments["counts"]
    fault = class_counts_fault(counts, rows)
    if fault:
        return fault
    scatters = unpack_triangles(moments["triangles"])
    traces = scatters.diagonal(dim1=1, dim2=2).sum(1)
    if (traces > counts + rounding_slack(counts)).any():
        return "is too large for its counts"
    return semidefinite_fault(scatters, rows)


@dataclass(frozen=True, kw_only=True)
class ClassMoments:
    """For each class, its count and the lower triangle of Σ zzᵀ; with strategy.means, also Σ z."""

    moments: Annotated[Tensors, Like("shapes"), Check(_fault_in_moments)]


@dataclass(frozen=True, kw_only=True)
class CovarianceUpdate(Update, ClassMoments):
    """The change to the encoder times the rows that trained; the moments of `class_moments`."""


@task
def train(context: TaskContext, request: MomentsRequest) -> CovarianceUpdate:
    """Sum the class covariances under the encoder that has just arrived, and then train it."""
    _adopt_labels_if_chosen(context, request)
    infer_labels(context, request.model)
    moments = _training_moments(context, request)
    update = local_update(context, request)
    return CovarianceUpdate(moments=moments, **vars(update))


@task
def propose_labels(context: TaskContext, request: ProposalRequest) -> Disagreement:
    """Judge the labels by the external classifier, and store new ones in case they are wanted."""
    features = _training_features(context, request.model)
    return _store_proposal(context, request, features)


@task
def class_moments(context: TaskContext, request: MomentsRequest) -> ClassMoments:
    """Sum the moments for the final model and the audit: over all rows, without augmentation."""
    _adopt_labels_if_chosen(context, request)
    model = _model_in(request)
    moments = model.site_moments(model.features(context), sent_memberships(context))
    return ClassMoments(moments=moments.to_arrays())


def _model_in(request: ModelRequest) -> CovarianceModel:
    assert isinstance(request.model, CovarianceModel)
    return request.model


def _adopt_labels_if_chosen(context: TaskContext, request: MomentsRequest) -> None:
    if context.site.name in request.adopting_set:
        context.site.relabel(context.site.state[PROPOSED])


def _training_moments(context: TaskContext, request: MomentsRequest) -> Tensors:
    """Return a round's moments: over augmented rows, and over a sample if the request has one."""
    model = _model_in(request)
    memberships = _sampled_memberships(context, request)
    is_summed = memberships.any(1)
    if request.sample and is_summed.any() and not is_summed.all():  # encode only the sample
        features = _training_features(context, model, is_summed)
        memberships = memberships[is_summed]
    else:
        features = _training_features(context, model)
    return model.site_moments(features, memberships).to_arrays()


def _sampled_memberships(context: TaskContext, request: MomentsRequest) -> Tensor:
    """Return the rows' n × C weights in the sums, which may be those of a sample."""
    memberships = sent_memberships(context)
    if not request.sample or memberships.numpy().sum(0).max() <= request.sample:
        return memberships
    return covariance.subsample_memberships(memberships, request.sample, context.site.rng("sample"))


def _training_features(
    context: TaskContext, model: SharedModel, chosen: Tensor | None = None
) -> Tensor:
    """Return the features of all rows, or of those that are marked in ``chosen``.

    Images are augmented, as in the authors' code. Each task of a round gets the same draw, so
    that the corrector takes out of the total just what the site has put in.
    """
    device = context.config.device
    weights = model.weights_on(device)
    rows = context.site.rows_on(device)
    if chosen is not None:
        rows = rows[chosen]
    if context.config.trainer.augment != "none":
        return context.augmented_outputs(weights, rows)
    if chosen is None:
        return context.outputs(weights)
    return infer(context.network(weights), rows)


def _store_proposal(
    context: TaskContext, request: ProposalRequest, features: Tensor
) -> Disagreement:
    """Judge the labels by the rows' n × d features, and keep any new ones in the site's state."""
    site = context.site
    scores = _model_in(request).scores_of(context, features)
    fixed = None if site.fixed is None else torch.tensor(site.fixed)
    proposed, disagreement, suspicions = propose(
        context.settings, scores, site.labels, site.given, request.counts, fixed
    )
    if suspicions is not None:
        site.suspect(suspicions)
    if disagreement.changes:  # a site without any is never chosen
        site.store({PROPOSED: proposed.clone()})
    return disagreement


# The forms for cohorts. Each site's result holds the whole cohort's arrays: see `Task.for_cohorts`.


@train.for_cohorts
def _train_together(contexts: list[TaskContext], request: MomentsRequest) -> list[CovarianceUpdate]:
    def losses(features: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
        return request.model.head_loss(features, targets * shares[..., None])

    moments = _cohort_moments(contexts, request)
    updates = train_cohort(contexts, request.model.weights, losses)
    return [CovarianceUpdate(moments=moments, **update) for update in updates]


@propose_labels.for_cohorts
def _propose_together(contexts: list[TaskContext], request: ProposalRequest) -> list[Disagreement]:
    features_by_site = cohort_outputs(contexts, request.model.weights)
    return [
        _store_proposal(context, request, features)
        for context, features in zip(contexts, features_by_site, strict=True)
    ]


@class_moments.for_cohorts
def _moments_together(contexts: list[TaskContext], request: MomentsRequest) -> list[ClassMoments]:
    return [ClassMoments(moments=_cohort_moments(contexts, request))] * len(contexts)


def _cohort_moments(contexts: list[TaskContext], request: MomentsRequest) -> Tensors:
    """Return the sum of the cohort's moments, once each chosen site has adopted its new labels."""
    for context in contexts:
        _adopt_labels_if_chosen(context, request)
    model = _model_in(request)
    features = cohort_outputs(contexts, model.weights)
    memberships = [_sampled_memberships(context, request) for context in contexts]
    if not model.coarse:
        return model.site_moments(torch.cat(features), torch.cat(memberships)).to_arrays()

    # A coarse class is described by each site's own mean, so the rows cannot be pooled.
    by_site = [
        model.site_moments(site_features, site_memberships).to_arrays()
        for site_features, site_memberships in zip(features, memberships, strict=True)
    ]
    return {name: torch.stack([site[name] for site in by_site]).sum(0) for name in by_site[0]}
