"""What a site does under FedCova: it sums its class covariances, trains, and proposes labels."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import torch
from torch import Tensor

from fedsift.client.cohorts import cohort_outputs, train_cohort
from fedsift.client.context import TaskContext
from fedsift.client.training import ModelRequest, SharedModel, Update, infer_labels, local_update
from fedsift.core.site import PROPOSED
from fedsift.core.task import ROUNDING, Check, Like, Shapes, indefinite, task
from fedsift.core.tensors import Tensors
from fedsift.methods.fedcova import covariance
from fedsift.methods.triangles import unpack_triangles
from fedsift.models.networks.network import infer
from fedsift.strategies.fedcova.corrector import Disagreement, propose
from fedsift.strategies.fedcova.model import CovarianceModel, sent_memberships


@dataclass(frozen=True, kw_only=True)
class MomentsRequest(ModelRequest):
    shapes: Shapes
    adopting: list[str]  # the sites that are to adopt their proposed labels first
    sample: int | None = None  # the most rows of a class to sum over

    @cached_property
    def adopting_set(self) -> set[str]:
        return set(self.adopting)


def _impossible(moments: Tensors, rows: float) -> str | None:
    """Features have unit length, so a class's Σ zzᵀ has a trace of its count at most."""
    counts, scatters = moments["counts"], unpack_triangles(moments["triangles"])
    slack = ROUNDING * (counts.sum() + 100)
    if (counts < 0).any() or counts.sum() > rows + slack:
        return "has a negative count, or more rows than the site"
    if (scatters.diagonal(dim1=1, dim2=2).sum(1) > counts + slack).any():
        return "is too large for its counts"
    return indefinite(scatters, rows)


@dataclass(frozen=True, kw_only=True)
class ClassMoments:
    """For each class, its count and the lower triangle of Σ zzᵀ; with strategy.means, also Σ z."""

    moments: Annotated[Tensors, Like("shapes"), Check(_impossible)]


@dataclass(frozen=True, kw_only=True)
class CovarianceUpdate(Update, ClassMoments):
    """The change to the encoder times the rows that trained; the moments of `class_moments`."""


def _adopt_if_told(context: TaskContext, request: MomentsRequest) -> None:
    if context.site.name in request.adopting_set:
        context.site.relabel(context.site.state[PROPOSED])


def _summed_weights(context: TaskContext, request: MomentsRequest) -> Tensor:
    """Return the rows' n × C weights in the sums, which may be those of a sample."""
    sent = sent_memberships(context)
    if not request.sample or sent.numpy().sum(0).max() <= request.sample:
        return sent
    return covariance.subsample_memberships(sent, request.sample, context.site.rng("sample"))


def _training_features(
    context: TaskContext, model: SharedModel, chosen: Tensor | None = None
) -> Tensor:
    """Return the features of all rows, or of those that a mask has ``chosen``.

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
    return context.outputs(weights) if chosen is None else infer(context.network(weights), rows)


def _training_moments(context: TaskContext, request: MomentsRequest) -> Tensors:
    model = request.model
    assert isinstance(model, CovarianceModel)
    sent = _summed_weights(context, request)
    chosen = sent.any(1)
    if request.sample and chosen.any() and not chosen.all():
        return model.sent(_training_features(context, model, chosen), sent[chosen]).to_arrays()
    return model.sent(_training_features(context, model), sent).to_arrays()


def _cohort_moments(contexts: list[TaskContext], request: MomentsRequest) -> Tensors:
    for context in contexts:
        _adopt_if_told(context, request)
    model = request.model
    assert isinstance(model, CovarianceModel)
    features = cohort_outputs(contexts, model.weights)
    sent = [_summed_weights(context, request) for context in contexts]
    if not model.coarse:
        return model.sent(torch.cat(features), torch.cat(sent)).to_arrays()
    by_site = [model.sent(*pair).to_arrays() for pair in zip(features, sent, strict=True)]
    return {name: torch.stack([site[name] for site in by_site]).sum(0) for name in by_site[0]}


@task
def train(context: TaskContext, request: MomentsRequest) -> CovarianceUpdate:
    """Sum the class covariances under the encoder that has just arrived, and then train it."""
    _adopt_if_told(context, request)
    infer_labels(context, request.model)
    moments = _training_moments(context, request)
    return CovarianceUpdate(moments=moments, **vars(local_update(context, request)))


@train.for_cohorts
def _train_together(contexts: list[TaskContext], request: MomentsRequest) -> list[CovarianceUpdate]:
    def losses(features: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
        return request.model.head_loss(features, targets * shares[..., None])

    moments = _cohort_moments(contexts, request)
    trained = train_cohort(contexts, request.model.weights, losses)
    return [CovarianceUpdate(moments=moments, **own) for own in trained]


@task
def class_moments(context: TaskContext, request: MomentsRequest) -> ClassMoments:
    """Sum over the rows as they are, since the final model and the audit take them so."""
    _adopt_if_told(context, request)
    model = request.model
    assert isinstance(model, CovarianceModel)
    moments = model.sent(model.features(context), sent_memberships(context))
    return ClassMoments(moments=moments.to_arrays())


@class_moments.for_cohorts
def _describe_together(contexts: list[TaskContext], request: MomentsRequest) -> list[ClassMoments]:
    return [ClassMoments(moments=_cohort_moments(contexts, request))] * len(contexts)


@dataclass(frozen=True, kw_only=True)
class CorrectionRequest(ModelRequest):
    counts: list[int]  # the federation's given labels, by class


def _proposal(context: TaskContext, request: CorrectionRequest, features: Tensor) -> Disagreement:
    assert isinstance(request.model, CovarianceModel)
    site, scores = context.site, request.model.scores_of(context, features)
    fixed = None if site.fixed is None else torch.tensor(site.fixed)
    proposed, answer = propose(
        context.settings, scores, site.labels, site.given, request.counts, fixed
    )
    if answer.changes:  # no other site is told to adopt them
        site.store({PROPOSED: proposed.clone()})
    return answer


@task
def propose_labels(context: TaskContext, request: CorrectionRequest) -> Disagreement:
    """Judge the labels by the external classifier, and store new ones in case they are wanted."""
    return _proposal(context, request, _training_features(context, request.model))


@propose_labels.for_cohorts
def _propose_together(
    contexts: list[TaskContext], request: CorrectionRequest
) -> list[Disagreement]:
    features = cohort_outputs(contexts, request.model.weights)
    return [_proposal(c, request, own) for c, own in zip(contexts, features, strict=True)]
