"""The network with the federation's moments, from which each site makes its external classifier."""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsift.client.context import TaskContext
from fedsift.client.training import SharedModel
from fedsift.core.evidence import NO_LABEL
from fedsift.core.seeds import generator
from fedsift.core.site import Site
from fedsift.core.tensors import Tensors, add_prefix
from fedsift.methods.fedcova.covariance import EMPTY_COUNT, IMPOSSIBLE_SCORE
from fedsift.methods.fedcova.discriminant import PooledMoments, discriminant, discriminant_scores
from fedsift.privacy import hiding
from fedsift.privacy.withholding import without_rare

# In a site's state, from its first correction on. Both are n × C.
POSTERIOR = "plus.posterior"  # the probabilities of each row's true class
LIKELIHOODS = "plus.likelihoods"  # those of its label, were it of each class


def class_weights(site: Site) -> Tensor:
    """Return n × C weights: a single label's posterior, and any other row's memberships."""
    if POSTERIOR not in site.state:
        return site.memberships
    return site.state[POSTERIOR].where((site.given != NO_LABEL)[:, None], site.memberships)


def probe_rows(site: Site, share: float) -> NDArray[np.bool_]:
    """Mark the single labels that never train: see `methods.fedcova.plus`.

    A group's rows are chosen together. A label that a person has decided is never chosen.
    """
    draws = generator(site.seed, "probe", site.name).random(len(site.evidence))
    if site.groups:
        draws = draws[site.groups.firsts]
    is_probe: NDArray[np.bool_] = (draws < share) & (site.given.numpy() != NO_LABEL)
    return is_probe if site.fixed is None else is_probe & ~site.fixed


@dataclass(frozen=True)
class ExternalModel(SharedModel):
    """The network, and in a correction the moments of its features.

    The *external classifier* blends the network's scores, by the class targets, with those of the
    other sites' discriminant. That needs no training, and follows features that averaging has moved
    off their targets. But it takes them to be Gaussian. So the labels choose the blend.

    Attributes:
        basis: d × k. If the rows are too few to hide sums over all d features, those are of k.
        moments: The federation's under this network, from `PooledMoments.to_arrays`.
        included: The sites whose rows are in them.
        class_shares: The federation's, which both classifiers favour.
        discriminant_share: The discriminant's in the blend.
    """

    basis: Tensor | None = None
    moments: Tensors = field(default_factory=dict)
    included: frozenset[str] = frozenset()
    class_shares: list[float] = field(default_factory=list)
    discriminant_share: float = 1
    is_adaptable = True

    def sent_moments(self, context: TaskContext) -> PooledMoments:
        """Return the site's part of the moments, without classes that are too rare to send.

        Two totals may differ in one row's class. The jitter, which only this site can repeat, keeps
        their difference from being that row's features.
        """
        weights = without_rare(class_weights(context.site), context.config.privacy.least_rows)
        features = self._narrowed(self.features(context))
        rng = hiding.private_generator(context.site.name, features.numpy(), weights.numpy())
        noise = torch.from_numpy(rng.standard_normal(tuple(features.shape), np.float32))
        spread = features.std(0, correction=0)
        jitter = torch.from_numpy(hiding.class_sum_jitter(weights.numpy()))[:, None]
        return PooledMoments.of(features + jitter * spread * noise, weights)

    def external_scores(self, context: TaskContext, features: Tensor) -> Tensor:
        """Return the external classifier's m × C scores of m × d features."""
        if not self.moments:  # in the ablation
            return self.scores_of(context, features)
        by_targets, by_discriminant = self.both_scores(context, features)
        return by_targets.lerp(by_discriminant, self.discriminant_share)

    def both_scores(self, context: TaskContext, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the m × C log-probabilities by the network, and by the other sites' discriminant.

        For a class that is in nobody's sums this time, the network's stand in.
        """
        others = PooledMoments.from_arrays(self.moments)
        if context.settings.external and context.site.name in self.included:
            others = others - self.sent_moments(context)
        site_features = self._narrowed(self.features(context))
        spare = PooledMoments.of(site_features, class_weights(context.site))
        shares = torch.tensor(self.class_shares)
        scores = discriminant_scores(self._narrowed(features), others, spare, shares)
        by_targets = self.scores_of(context, features).log_softmax(1)
        return by_targets, scores.log_softmax(1).where(scores > IMPOSSIBLE_SCORE / 2, by_targets)

    def with_blend_in(self, layer: str) -> Tensors:
        """Return the weights, with the same blend for all sites' moments in this last layer.

        Both classifiers are linear, so to blend their weights is to blend their scores. A
        discriminant that lacks a class is left out, as that class could never be predicted.
        """
        if not self.moments or (self.moments["counts"] <= EMPTY_COUNT).any():
            return self.weights
        moments = PooledMoments.from_arrays(self.moments)
        weight, bias = (tensor.float() for tensor in discriminant(moments, moments))
        if self.basis is not None:
            weight = weight @ self.basis.T
        weights = dict(self.weights)
        for name, fitted in add_prefix(layer, {"weight": weight, "bias": bias}).items():
            weights[name] = weights[name].lerp(fitted, self.discriminant_share)
        return weights

    def _narrowed(self, features: Tensor) -> Tensor:
        return features if self.basis is None else features @ self.basis
