"""An encoder with class covariances, as FedCova sends it to the sites and as it is saved."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from fedsift.auditing.stages.scores import Scores
from fedsift.client.context import TaskContext
from fedsift.client.shared_model import SharedModel
from fedsift.config.strategies import FedCovaSettings
from fedsift.core.arrays import Array
from fedsift.core.evidence import NO_LABEL
from fedsift.core.lazy_rows import Rows
from fedsift.core.tensors import Tensors, add_prefix
from fedsift.methods.fedcova.coding_rate import CodingRateLoss
from fedsift.methods.fedcova.covariance import EMPTY_COUNT, CovarianceClassifier, Moments
from fedsift.methods.triangles import pack_triangles, unpack_triangles
from fedsift.strategies.fedcova.algorithm import classifier_for, covariance_loss, scores_for


@dataclass(frozen=True)
class CovarianceModel(SharedModel):
    """The encoder, with as much of the covariances as a task needs.

    Attributes:
        settings: FedCova's settings.
        anchors: For training, the result of `anchors_to_send`.
        moments: For classifying, the federation's moments, from `Moments.to_arrays`.
        included: The sites whose rows are in those moments.
        coarse: The classes that are described by their means only: see `withheld.coarse_classes`.
    """

    settings: FedCovaSettings
    anchors: Tensor | None = None
    moments: Tensors = field(default_factory=dict)
    included: frozenset[str] = frozenset()
    coarse: list[int] = field(default_factory=list)

    # The subspace rule has no class priors, and the Gaussian rule's are small beside its distances.
    has_priors = False

    @override
    def head_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._loss_on(outputs.device)(outputs, targets)

    @override
    def scores(self, context: TaskContext) -> Tensor:
        return self.scores_of(context, self.features(context))

    @override
    def scores_of(self, context: TaskContext, features: Tensor) -> Tensor:
        """Return the n × C class scores of the site's rows, given their n × d features.

        A row with a single label is scored by the external classifier, which leaves out this site's
        moments, so that a label cannot vouch for itself.

        A row with a candidate set, or with no label, is scored by the whole federation's
        classifier. Other sites put some weight on their false candidates. If only this site truly
        holds a class, the external classifier would describe it by those false candidates alone.
        """
        site = context.site
        moments = self._moments
        if (moments.counts <= EMPTY_COUNT).any():  # every site withholds some class, or lacks it
            local = Moments.of(features, site.memberships, self.settings.means)
            moments = moments.filled_from(local)

        # A site that withholds all its classes has nothing to take out, and needs no refit.
        memberships = sent_memberships(context)
        has_contributed = site.name in self.included and bool(memberships.any())
        is_external = (site.labels != NO_LABEL) & has_contributed
        scores = torch.empty(len(features), len(moments.counts))
        if is_external.any():
            of_other_sites = moments.without(self.site_moments(features, memberships))
            if is_external.all():
                return scores_for(self.settings, of_other_sites, features)
            scores[is_external] = scores_for(self.settings, of_other_sites, features[is_external])

        if moments is self._moments:
            classifier = self._classifier
        else:
            classifier = classifier_for(self.settings, moments)
        scores[~is_external] = classifier(features[~is_external])
        return scores

    @override
    def probabilities(self, context: TaskContext) -> Array:
        scores = Scores.from_model(self.scores(context).numpy(), None)
        return np.exp(scores.log_probabilities())

    @override
    def classify(self, context: TaskContext, rows: Rows) -> Tensor:
        features = super().classify(context, rows)  # the network ends in the features
        scores: Tensor = self._classifier(features)
        return scores

    def site_moments(self, features: Tensor, memberships: Tensor) -> Moments:
        """Return the moments that a site sends for n × d features and n × C class weights."""
        return Moments.with_coarse_classes(features, memberships, self.settings.means, self.coarse)

    @cached_property
    def _moments(self) -> Moments:
        return Moments.from_arrays(self.moments)

    @cached_property
    def _classifier(self) -> CovarianceClassifier:
        return classifier_for(self.settings, self._moments)

    @cached_property
    def _loss_on(self) -> Callable[[torch.device], CodingRateLoss]:
        """A function that gives the loss on a device, and builds it only once."""
        assert self.anchors is not None
        anchors = unpack_triangles(self.anchors)
        return cache(lambda device: covariance_loss(self.settings, anchors.to(device)))


def anchors_to_send(settings: FedCovaSettings, anchors: Tensor) -> Tensor:
    """Return the C × d × d anchors G, weighted as the loss takes them, as lower triangles."""
    return pack_triangles(settings.anchor * anchors)


def sent_memberships(context: TaskContext) -> Tensor:
    """Return the site's n × C class weights, without the classes that are too rare to send."""
    return context.limits.without_rare_classes(context.site.memberships)


def model_state(weights: Tensors, classifier: CovarianceClassifier) -> Tensors:
    """Return the state of the `Model` that predicts: the encoder, and the classifier."""
    return add_prefix("network", weights) | add_prefix("classifier", classifier.state_dict())
