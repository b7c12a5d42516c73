"""An encoder with class covariances, as the sites of FedCova are sent it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from fedsift.auditing.stages.scores import Scores
from fedsift.client.context import TaskContext
from fedsift.client.training import SharedModel
from fedsift.config.strategies import FedCovaSettings
from fedsift.core.evidence import NO_LABEL
from fedsift.core.lazy_rows import Rows
from fedsift.core.tensors import Array, Tensors, add_prefix
from fedsift.methods.fedcova.coding_rate import CodingRateLoss
from fedsift.methods.fedcova.covariance import EMPTY_COUNT, CovarianceClassifier, Moments
from fedsift.methods.triangles import unpack_triangles
from fedsift.privacy.withholding import without_rare
from fedsift.strategies.fedcova.corrector import classifier_for, scores_for


def sent_memberships(context: TaskContext) -> Tensor:
    """Return the site's n × C weights, without the classes that are too rare to send sums for."""
    return without_rare(context.site.memberships, context.config.privacy.least_rows)


@dataclass(frozen=True)
class CovarianceModel(SharedModel):
    """The encoder, with as much of the covariances as the task needs."""

    settings: FedCovaSettings
    anchors: Tensor | None = None  # the multiples of G_j in the loss, as triangles
    moments: Tensors = field(default_factory=dict)  # the federation's, from `Moments.to_arrays`
    included: frozenset[str] = frozenset()  # the sites whose rows are in them
    coarse: list[int] = field(default_factory=list)  # see `Moments.coarsely`
    has_priors = False  # even the Gaussian rule's count for little beside its distances

    def head_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._loss_on(outputs.device)(outputs, targets)

    def scores(self, context: TaskContext) -> Tensor:
        return self.scores_of(context, self.features(context))

    def scores_of(self, context: TaskContext, features: Tensor) -> Tensor:
        """Score single labels with the external classifier, to which they added nothing.

        Other rows get the whole federation's. Every site has some weight on its false candidates,
        so without this site, a class that it alone truly holds would be described by those.
        """
        site, settings, moments = context.site, self.settings, self._moments
        if (moments.counts <= EMPTY_COUNT).any():  # every site withholds some class, or lacks it
            moments = moments.filled_from(Moments.of(features, site.memberships, settings.means))
        scores, sent = torch.empty(len(features), len(moments.counts)), sent_memberships(context)
        # A site that withholds all its classes has nothing to take out, and needs no refit.
        external = (site.labels != NO_LABEL) & (site.name in self.included and bool(sent.any()))
        if external.any():
            others = moments.without(self.sent(features, sent))
            if external.all():
                return scores_for(settings, others, features)
            scores[external] = scores_for(settings, others, features[external])
        whole = self._whole if moments is self._moments else classifier_for(settings, moments)
        scores[~external] = whole(features[~external])
        return scores

    def sent(self, features: Tensor, memberships: Tensor) -> Moments:
        return Moments.coarsely(features, memberships, self.settings.means, self.coarse)

    def probabilities(self, context: TaskContext) -> Array:
        scores = Scores.from_model(self.scores(context).numpy(), None)
        return np.exp(scores.log_probabilities())

    def classify(self, context: TaskContext, rows: Rows) -> Tensor:
        scores: Tensor = self._whole(super().classify(context, rows))
        return scores

    @cached_property
    def _moments(self) -> Moments:
        return Moments.from_arrays(self.moments)

    @cached_property
    def _whole(self) -> CovarianceClassifier:
        return classifier_for(self.settings, self._moments)

    @cached_property
    def _loss_on(self) -> Callable[[torch.device], CodingRateLoss]:
        assert self.anchors is not None
        anchors = unpack_triangles(self.anchors)
        ridge = self.settings.ridge(anchors.shape[-1])
        return cache(lambda device: CodingRateLoss(anchors.to(device), ridge))


def covariance_model(weights: Tensors, classifier: CovarianceClassifier) -> Tensors:
    """Return the state of the `Model`: the encoder, and the classifier."""
    return add_prefix("network", weights) | add_prefix("classifier", classifier.state_dict())
