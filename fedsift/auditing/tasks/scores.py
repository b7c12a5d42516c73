"""Stage 2 at a site: each row's class scores, from whichever judge the run has.

There are three sources: the kernel judge's regressions, the trained model, and under fedcova-plus
the *external* classifier, which is that of all other sites. Each gives a `JudgedSite`, which is all
that stage 3 needs. It has all of the site's n rows, with their labels as they were before any
decision.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedsift.auditing.stages.assessment import smoothed_shares
from fedsift.auditing.stages.judged_site import JudgedSite
from fedsift.auditing.stages.scores import Scores
from fedsift.auditing.tasks.site_regression import FITTED, Setup
from fedsift.client.context import AuditContext
from fedsift.client.shared_model import SharedModel
from fedsift.core.arrays import Array, Mask
from fedsift.core.evidence import NO_LABEL
from fedsift.core.lazy_rows import Rows, as_rows
from fedsift.core.site import Site
from fedsift.models.networks.network import infer

EXTERNAL_SCORES = "external scores"
"""In a site's state, under fedcova-plus: n × C calibrated logits that favour no class."""

_PROBABILITY_FLOOR = 1e-9  # keeps the logarithm of a propagated probability finite


def judged_by_regression(
    context: AuditContext, setup: Setup, fitted: Array | None = None
) -> JudgedSite:
    """Return the site's rows with the kernel judge's scores.

    A label of a class that the regressions have not seen counts as no label.

    Args:
        context: The task's context.
        setup: That of the regressions.
        fitted: n × C leave-one-out outputs, to use in place of the stored `FITTED`.
    """
    site = context.site.unreviewed()
    if fitted is None:
        fitted = site.state[FITTED].numpy()
    labels = site.given.numpy()
    labels = np.where(setup.label_shares[labels] > 0, labels, NO_LABEL)
    summed_rows = len(labels) if setup.all_rows else len(labels) - context.held
    scores = Scores.from_regression(fitted, setup.label_shares)
    return JudgedSite(scores, labels, summed_rows, site.groups)


def judged_by_model(context: AuditContext, model: SharedModel, counts: list[int]) -> JudgedSite:
    """Return the rows with the external classifier's scores if any, and else `scored_by_model`."""
    if not has_external_scores(context):
        return scored_by_model(context, model, counts)
    judged = _with_labels(context, stored_external_scores(context.site))
    return replace(judged, errs_within_site_classes=True)


def scored_by_model(context: AuditContext, model: SharedModel, counts: list[int]) -> JudgedSite:
    """Return the rows with the scores by which the model predicts.

    Args:
        context: The task's context.
        model: The trained model.
        counts: C, the labels that it trained on, by class.
    """
    logits, _ = model_logits(context, model)
    trained_on = smoothed_shares(np.array(counts)) if model.has_priors else None
    return _with_labels(context, Scores.from_model(logits.numpy(), trained_on))


def has_external_scores(context: AuditContext) -> bool:
    """Say whether the site has scores of an external classifier, and should use them.

    On a graph they are passed over, as the trainer's scores also know a node's neighbours.
    """
    return EXTERNAL_SCORES in context.site.state and not context.site.graph


def stored_external_scores(site: Site) -> Scores:
    """Return the site's `EXTERNAL_SCORES`, on the audit's scale."""
    logits = site.state[EXTERNAL_SCORES].numpy()
    return Scores.from_discriminant(logits, trained_on=np.ones(logits.shape[1]))


def model_logits(context: AuditContext, model: SharedModel) -> tuple[Tensor, Mask]:
    """Apply the final model to the training rows and the held-out ones. The result is cached.

    Returns:
        The n × C logits, and a mask of the *unreached* rows. Those are the nodes to which no label
        has spread along the graph, so that their logits rest on no evidence.
    """
    site = context.site
    return site.cached("final logits", lambda: _compute_logits(context, model), site.round)


def all_features(context: AuditContext, model: SharedModel) -> Tensor:
    """Return `SharedModel.features` of the training rows, and then of the held-out ones."""
    features = model.features(context.training)
    if not context.held:
        return features
    network = context.training.network(model.weights_at(context.training))
    return torch.cat([features, infer(network, _held_out_rows(context), "features")])


def _compute_logits(context: AuditContext, model: SharedModel) -> tuple[Tensor, Mask]:
    training = context.training
    is_unreached = np.zeros(len(context.site.evidence), bool)
    propagated = training.trainer.predict(training.site, model.outputs_at(training).probabilities)
    if propagated is None:
        logits = model.scores(training)
    else:  # the trainer has spread labels along a graph
        is_empty = propagated.sum(1) == 0
        is_unreached[: len(propagated)] = is_empty
        if is_empty.any():
            propagated = np.where(is_empty[:, None], model.probabilities(training), propagated)
        logits = torch.tensor(propagated + _PROBABILITY_FLOOR).log()
    if context.held:
        logits = torch.cat([logits, model.classify(training, _held_out_rows(context))])
    return logits, is_unreached


def _held_out_rows(context: AuditContext) -> Rows:
    return as_rows(context.site.features[-context.held :])


def _with_labels(context: AuditContext, scores: Scores) -> JudgedSite:
    site = context.site.unreviewed()
    return JudgedSite(scores, site.given.numpy(), len(scores), site.groups)
