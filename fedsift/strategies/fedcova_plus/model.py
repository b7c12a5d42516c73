"""The network with the federation's moments, from which each site makes its external classifier.

Below, a site has n training rows, there are C classes, and the network gives d features.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from fedsift.client.context import TaskContext
from fedsift.client.shared_model import ModelRequest, SharedModel
from fedsift.core.arrays import Mask
from fedsift.core.evidence import NO_LABEL
from fedsift.core.site import Site
from fedsift.core.tensors import Tensors, add_prefix
from fedsift.methods.fedcova.covariance import EMPTY_COUNT, IMPOSSIBLE_SCORE
from fedsift.methods.fedcova.discriminant import PooledMoments, discriminant, discriminant_scores
from fedsift.models.networks.network import Network
from fedsift.models.spec import ModelSpec
from fedsift.privacy import hiding
from fedsift.strategies.rows_aside import draw_rows_aside

# In a site's state, from its first correction on. Both are n × C.
POSTERIOR = "plus.posterior"  # q: the probabilities of each row's true class
LIKELIHOODS = "plus.likelihoods"  # T[c, ỹ]: the probability of its label, under each class c


def class_weights(site: Site) -> Tensor:
    """Return each row's weight on each class, n × C.

    For a row with a single label, that is its posterior, once there is one. Otherwise it is the
    row's `Site.memberships`.
    """
    if POSTERIOR not in site.state:
        return site.memberships
    has_single_label = site.given != NO_LABEL
    return site.state[POSTERIOR].where(has_single_label[:, None], site.memberships)


def probe_rows(site: Site, share: float) -> Mask:
    """Mark about this share of the single labels, which never train: see `methods.fedcova.plus`."""
    has_single_label: Mask = site.given.numpy() != NO_LABEL
    return has_single_label & draw_rows_aside(site, "probe", share)


@dataclass(frozen=True)
class LastLayer:
    """The linear layer that turns the network's features into class scores.

    Attributes:
        name: Its name in the network. None for a network that comes whole, such as a user's own,
            whose outputs then serve as the features.
        width: d, the number of features.
    """

    name: str | None
    width: int

    @classmethod
    def of(cls, spec: ModelSpec) -> Self:
        """Find the last layer of a run's network."""
        network = Network(spec.architecture)
        layer = network.last_layer
        if not isinstance(layer, nn.Linear):
            return cls(None, len(spec.classes))
        names = {module: str(name) for name, module in network.named_modules()}
        return cls(names[layer], layer.in_features)


@dataclass(frozen=True)
class ExternalModel(SharedModel):
    """The network, and in a correction the moments of its features.

    The *external classifier* blends two classifiers. One is the network, which scores features by
    their class targets. The other is a discriminant, fitted to the other sites' moments. That needs
    no training, and follows features that averaging has moved off their targets. But it takes them
    to be Gaussian, which they may not be. So the labels choose the blend.

    Attributes:
        basis: d × k, the directions onto which features are projected before they are summed. None
            if the rows are enough to hide sums over all d features.
        moments: The federation's moments under this network, from `PooledMoments.to_arrays`.
        included: The sites whose rows are in those moments.
        class_shares: The C classes' shares over all sites, which both classifiers take as priors.
        discriminant_share: The discriminant's share of the blend.
    """

    basis: Tensor | None = None
    moments: Tensors = field(default_factory=dict)
    included: frozenset[str] = frozenset()
    class_shares: list[float] = field(default_factory=list)
    discriminant_share: float = 1
    is_adaptable = True

    def sent_moments(self, context: TaskContext) -> PooledMoments:
        """Return the site's part of the moments, without classes that are too rare to send.

        If only one row changes its class between two corrections, the difference of their totals
        would be that row's features. So the features get random jitter first. It is seeded by the
        site's own data, so that this site, and no other, can draw it again to subtract its part.
        """
        weights = context.limits.without_rare_classes(class_weights(context.site))
        features = self._projected(self.features(context))
        rng = hiding.private_generator(context.site.name, features.numpy(), weights.numpy())
        noise = torch.from_numpy(rng.standard_normal(tuple(features.shape), np.float32))
        spread = features.std(0, correction=0)
        jitter = torch.from_numpy(hiding.class_sum_jitter(weights.numpy()))[:, None]
        return PooledMoments.of(features + jitter * spread * noise, weights)

    def external_scores(self, context: TaskContext, features: Tensor) -> Tensor:
        """Return the external classifier's m × C scores of m × d features."""
        if not self.moments:  # under strategy.covariances=false
            return self.scores_of(context, features)
        by_network, by_discriminant = self.both_scores(context, features)
        return by_network.lerp(by_discriminant, self.discriminant_share)

    def both_scores(self, context: TaskContext, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the m × C log-probabilities by the network, and by the other sites' discriminant.

        A class that no other site has sent is described by this site's rows. If it has none either,
        the network's log-probability stands in for the discriminant's.
        """
        moments = PooledMoments.from_arrays(self.moments)
        if context.settings.external and context.site.name in self.included:
            moments = moments - self.sent_moments(context)
        site_features = self._projected(self.features(context))
        site_moments = PooledMoments.of(site_features, class_weights(context.site))
        priors = torch.tensor(self.class_shares)
        scores = discriminant_scores(self._projected(features), moments, site_moments, priors)

        by_network = self.scores_of(context, features).log_softmax(1)
        is_described = scores > IMPOSSIBLE_SCORE / 2
        by_discriminant = scores.log_softmax(1).where(is_described, by_network)
        return by_network, by_discriminant

    def with_blend_in(self, layer: str) -> Tensors:
        """Return the weights, with the discriminant of all sites blended into the last ``layer``.

        Both classifiers are linear, so to blend their weights is to blend their scores. A
        discriminant that lacks a class is left out, as that class could never be predicted.
        """
        if not self.moments or (self.moments["counts"] <= EMPTY_COUNT).any():
            return self.weights
        moments = PooledMoments.from_arrays(self.moments)
        weight, bias = discriminant(moments, moments)
        weight = weight.float()
        if self.basis is not None:
            weight = weight @ self.basis.T

        weights = dict(self.weights)
        for name, fitted in add_prefix(layer, {"weight": weight, "bias": bias.float()}).items():
            weights[name] = weights[name].lerp(fitted, self.discriminant_share)
        return weights

    def _projected(self, features: Tensor) -> Tensor:
        """Project features onto the ``basis``, if there is one."""
        return features if self.basis is None else features @ self.basis


def model_in(request: ModelRequest) -> ExternalModel:
    """Return a request's model, with the type that it has under fedcova-plus."""
    assert isinstance(request.model, ExternalModel)
    return request.model
