"""Step 1 of fedcova-plus, covariance aggregation: the sites sum their features z, and zzᵀ.

Σ zzᵀ over few rows would give those rows away, to the server or to a site that takes its own part
out. So if the rows are too few to hide sums over all d features, the features are first projected
onto fewer directions. Copies of a row at several sites do not hide it, so those are counted once,
before the first round.
"""

import math
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from fedsift.auditing.stages.assessment import smoothed_shares
from fedsift.client.context import TaskContext
from fedsift.client.shared_model import ModelRequest
from fedsift.config.schema import Config
from fedsift.core.arrays import Array
from fedsift.core.federation import Federation
from fedsift.core.result_fields import (
    Check,
    Like,
    Shape,
    Shapes,
    class_counts_fault,
    semidefinite_fault,
)
from fedsift.core.seeds import generator
from fedsift.core.stats import label_counts
from fedsift.core.task import task
from fedsift.core.tensors import Tensors
from fedsift.methods.fedcova.discriminant import PooledMoments, leading_basis
from fedsift.methods.triangles import unpack_triangles
from fedsift.models.spec import ModelSpec
from fedsift.privacy import hiding
from fedsift.privacy.limits import Limits
from fedsift.strategies.fedcova_plus.model import ExternalModel, LastLayer, model_in

# At a site.


@dataclass(frozen=True)
class RowSketch:
    """A sum of random signs over its rows, which tells how many sites hold a usual row."""

    sketch: Annotated[Array, Shape(1 + hiding.SKETCH_LENGTH)]


@task
def sketch_rows(context: TaskContext, request: ModelRequest) -> RowSketch:
    """Sketch the rows by their features, which are equal wherever a row has a copy."""
    return RowSketch(hiding.sketch(request.model.features(context).numpy()))


@dataclass(frozen=True, kw_only=True)
class SumsRequest(ModelRequest):
    """A request for `FeatureSums`, whose arrays are to have these ``shapes``."""

    shapes: Shapes


def _fault_in_moments(moments: Tensors, rows: float) -> str | None:
    """Return why these moments are impossible for a site with ``rows`` rows, or None if valid."""
    scatter = unpack_triangles(moments["triangle"])
    return class_counts_fault(moments["counts"], rows) or semidefinite_fault(scatter, rows)


@dataclass(frozen=True)
class FeatureSums:
    """For each class, its count and Σ z, by the rows' probable classes; over all, Σ zzᵀ."""

    moments: Annotated[Tensors, Like("shapes"), Check(_fault_in_moments)]


@task
def sum_features(context: TaskContext, request: SumsRequest) -> FeatureSums:
    """Sum the site's features under the shared network."""
    return FeatureSums(model_in(request).sent_moments(context).to_arrays())


# At the server.


def count_copies(federation: Federation, weights: Tensors) -> float:
    """Estimate how many sites hold a typical row. That is 1, unless sites label the same items."""
    sketches = federation.sum(sketch_rows, ModelRequest(model=ExternalModel(weights)))
    if sketches is None:
        federation.fail("count their rows")
    return hiding.copies_per_row(np.asarray(sketches.total.sketch))


@dataclass(frozen=True)
class CovarianceAggregator:
    """Sums the sites' features, in as many directions as their rows can hide.

    Attributes:
        federation: The way to the sites.
        config: The run's settings.
        spec: The description of the run's model.
        last_layer: The layer whose inputs are the features.
        copies: The result of `count_copies`.
    """

    federation: Federation
    config: Config
    spec: ModelSpec
    last_layer: LastLayer
    copies: float

    def aggregate(self, weights: Tensors, sites: list[str]) -> ExternalModel | None:
        """Return the network with these sites' total moments, or None if too few of them answer."""
        width = self._safe_width(sites)
        model = ExternalModel(weights, self._basis(weights, width))
        request = SumsRequest(model=model, shapes=self._shapes(width))
        summed = self.federation.sum(sum_features, request, sites)
        if summed is None:
            return None

        answered = list(summed.sites)
        if self._safe_width(answered) < width:
            # Some sites did not answer, and the others have too few rows to hide this total. So no
            # site may see it, and those that answered are asked again, in fewer directions.
            return self.aggregate(weights, answered)

        moments = summed.total.moments
        class_shares = self._class_shares(moments["counts"].numpy(), answered)
        return replace(
            model, moments=moments, included=frozenset(answered), class_shares=class_shares
        )

    def _safe_width(self, sites: list[str]) -> int:
        """Return the number of directions in which these sites' rows may be summed."""
        rows_with_sets = [self.federation.sites[site].ambiguous for site in sites]
        rows_by_site = self._labels_in_sums(sites).sum(1) + rows_with_sets
        distinct_rows = hiding.anonymity_set_size(rows_by_site.tolist()) / self.copies
        width = hiding.gram_width(distinct_rows, math.prod(self.spec.architecture.shape))
        return min(max(width, 1), self.last_layer.width)

    def _basis(self, weights: Tensors, width: int) -> Tensor | None:
        """Return the d × ``width`` directions to project onto, or None if all d are summed.

        The first are those of the last layer's weights, which tell the classes apart. The rest
        are random.
        """
        layer = self.last_layer
        if width >= layer.width:
            return None
        rng = generator(self.config.seed, "basis")
        random = torch.from_numpy(rng.standard_normal((layer.width, width))).float()
        leading = weights[f"{layer.name}.weight"] if layer.name else random.T
        return leading_basis(leading, width, random)

    def _shapes(self, width: int) -> Shapes:
        """Return the shapes of a site's moments in ``width`` directions."""
        no_features = torch.zeros(0, width)
        no_weights = torch.zeros(0, len(self.spec.classes))
        arrays = PooledMoments.of(no_features, no_weights).to_arrays()
        return {name: list(array.shape) for name, array in arrays.items()}

    def _class_shares(self, summed_counts: Array, included: list[str]) -> list[float]:
        """Return the C classes' shares. Labels that are not in the sums count as given."""
        given_counts = np.array(label_counts(self.federation.sites))
        left_out_counts = given_counts - self._labels_in_sums(included).sum(0)
        shares: list[float] = smoothed_shares(summed_counts + left_out_counts).tolist()
        return shares

    def _labels_in_sums(self, sites: list[str]) -> Array:
        """Count the given labels, sites × C, without the classes that are too rare to be sent."""
        counts = np.array([self.federation.sites[site].counts for site in sites])
        return np.asarray(counts * Limits.of(self.config).allows_sum(counts))
