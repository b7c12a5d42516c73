"""The network with the federation's moments, from which each site makes its external classifier."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fedsift.client.context import TaskContext
from fedsift.client.training import SharedModel
from fedsift.core.evidence import NO_LABEL
from fedsift.core.site import Site
from fedsift.core.tensors import Tensors
from fedsift.methods.fedcova.discriminant import PooledMoments, discriminant_scores
from fedsift.methods.hiding import private_generator
from fedsift.methods.withholding import without_rare

# In a site's state, from its first correction on. Both are n × C.
POSTERIOR = "plus.posterior"  # the probabilities of each row's true class
LIKELIHOODS = "plus.likelihoods"  # those of its label, were it of each class


def class_weights(site: Site) -> Tensor:
    """Return n × C weights: a single label's posterior, and any other row's memberships."""
    if POSTERIOR not in site.state:
        return site.memberships
    return site.state[POSTERIOR].where((site.given != NO_LABEL)[:, None], site.memberships)


@dataclass(frozen=True)
class ExternalModel(SharedModel):
    """The network, and in a correction the moments of its features.

    Attributes:
        basis: d × k. If the rows are too few to hide sums over all d features, those are of k.
        jitter: The deviation of the noise on each row's features in the sums, by their spread.
        moments: The federation's under this network, from `PooledMoments.to_arrays`.
        included: The sites that are to take their own part out of them.
    """

    basis: Tensor | None = None
    jitter: float = 0
    moments: Tensors = field(default_factory=dict)
    included: frozenset[str] = frozenset()
    is_adaptable = True

    def sent_moments(self, context: TaskContext) -> PooledMoments:
        """Return the site's part of the moments, without classes that are too rare to send.

        Two totals may differ in one row's class. The jitter, which only this site can repeat, keeps
        their difference from being that row's features.
        """
        weights = without_rare(class_weights(context.site), context.config.privacy.least_rows)
        features = self._narrowed(self.features(context))
        rng = private_generator(context.site.name, features.numpy(), weights.numpy())
        noise = torch.from_numpy(rng.standard_normal(tuple(features.shape), np.float32))
        spread = features.std(0, correction=0)
        return PooledMoments.of(features + self.jitter * spread * noise, weights)

    def external_scores(self, context: TaskContext, features: Tensor) -> Tensor:
        """Return m × C scores of m × d features, by the moments less this site's own."""
        if not self.moments:  # in the ablation
            return self.scores_of(context, features)
        others = PooledMoments.from_arrays(self.moments)
        if context.site.name in self.included:
            others = others - self.sent_moments(context)
        spare = PooledMoments.of(
            self._narrowed(self.features(context)), class_weights(context.site)
        )
        return discriminant_scores(self._narrowed(features), others, spare)

    def _narrowed(self, features: Tensor) -> Tensor:
        return features if self.basis is None else features @ self.basis
