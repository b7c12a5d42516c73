"""The final model's classifier: a blend of the class targets and the federation's discriminant.

Averaging the sites' networks moves the features off their targets, the more so the fewer classes a
site holds. The discriminant describes the features as they are, but as if they were Gaussian.
Which matters more depends on the data, so the sites' labels decide.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor
from torch.nn.functional import linear

from fedsift.client.context import TaskContext
from fedsift.client.training import ModelRequest
from fedsift.core.evidence import is_informative
from fedsift.core.federation import Federation
from fedsift.core.task import NON_NEGATIVE, Shape, task
from fedsift.core.tensors import Tensors, add_prefix
from fedsift.methods.fedcova.covariance import EMPTY
from fedsift.methods.fedcova.discriminant import PooledMoments, discriminant
from fedsift.strategies.fedcova_plus.model import ExternalModel

_SHARES = 0, 1 / 8, 1 / 4, 1 / 2, 1  # of the discriminant, whose scores are the larger


@dataclass(frozen=True, kw_only=True)
class Discriminant(ModelRequest):
    weight: Tensor  # C × d
    bias: Tensor  # C


@dataclass(frozen=True)
class Agreement:
    """For each of five blends of two classifiers, the number of its labels that it predicts."""

    rows: Annotated[Tensor, Shape(len(_SHARES)), NON_NEGATIVE]


@task
def compare_classifiers(context: TaskContext, request: Discriminant) -> Agreement:
    is_labelled = is_informative(context.site.evidence)
    evidence = torch.from_numpy(context.site.evidence[is_labelled])
    features = request.model.features(context)[torch.from_numpy(is_labelled)]
    by_targets = request.model.scores_of(context, features)
    by_discriminant = linear(features, request.weight, request.bias)
    predictions = [by_targets.lerp(by_discriminant, share).argmax(1) for share in _SHARES]
    return Agreement(evidence.gather(1, torch.stack(predictions, 1)).sum(0))


def with_best_classifier(federation: Federation, model: ExternalModel, layer: str) -> Tensors:
    """Return the model's weights, with the blend that predicts most labels in its last ``layer``.

    A discriminant that lacks a class is left out, as that class could never be predicted.
    """
    if not model.moments or (model.moments["counts"] <= EMPTY).any():
        return model.weights
    moments = PooledMoments.from_arrays(model.moments)
    weight, bias = (tensor.float() for tensor in discriminant(moments, moments))
    if model.basis is not None:
        weight = weight @ model.basis.T
    request = Discriminant(model=ExternalModel(model.weights), weight=weight, bias=bias)
    agreement = federation.sum(compare_classifiers, request)
    if not agreement:
        return model.weights
    share = _SHARES[int(agreement.total.rows.argmax())]
    fitted = add_prefix(layer, {"weight": weight, "bias": bias})
    return model.weights | {name: model.weights[name].lerp(fitted[name], share) for name in fitted}
