"""FedAvg and FedCova in the forms that `privacy.site_level` can protect.

Each of the K sites counts the same, as its number of rows is secret (McMahan et al., ICLR 2018):

    w ← w + (Σ_k clip(w_k − w) + noise) / K

All else that the server keeps follows from such noisy sums. No noise is added here: a field's
`Clipped` mark gives its share of the budget, and the federation does the rest.
"""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor
from typing_extensions import override

from fedsift.client.context import TaskContext
from fedsift.client.shared_model import ModelRequest, SharedModel
from fedsift.client.training import infer_labels
from fedsift.config.schema import Config
from fedsift.core.federation import Summed
from fedsift.core.result_fields import Clipped, Like, Shape
from fedsift.core.stats import DatasetInfo
from fedsift.core.strategy import Metrics, State, Strategy, TrainingOutcome
from fedsift.core.task import Task, task
from fedsift.core.tensors import Tensors
from fedsift.methods.averaging import apply_mean_change, weighted_change
from fedsift.methods.fedcova.covariance import Moments
from fedsift.privacy.gaussian import denoised_covariances
from fedsift.strategies.fedavg import FedAvg
from fedsift.strategies.fedcova.algorithm import Covariances, classifier_for
from fedsift.strategies.fedcova.model import (
    CovarianceModel,
    anchors_to_send,
    model_state,
    sent_memberships,
)
from fedsift.strategies.fedcova.strategy import FedCova
from fedsift.strategies.participants import sample_sites

# Noise could make these negative:
_MIN_VARIANCE = 0.01  # of a normalising layer
_MIN_CLASS_SHARE = 0.01


@dataclass(frozen=True)
class ClippedUpdate:
    """Its clipped change to the network, and each class's share of its rows."""

    change: Annotated[Tensors, Like("model.weights"), Clipped(0.98, length=None)]
    shares: Annotated[Tensor, Shape("classes"), Clipped(0.02)]


@task
def train(context: TaskContext, request: ModelRequest) -> ClippedUpdate:
    """Train the shared network. The change is not weighted by the site's rows."""
    infer_labels(context, request.model)
    weights = request.model.weights
    trained, _, _ = context.train(weights)
    change = weighted_change(weights, weights | _floating_point(trained), 1)
    counts = context.site.memberships.sum(0)
    return ClippedUpdate(change, counts / counts.sum().clamp(min=1))


@dataclass(frozen=True, kw_only=True)
class ScattersRequest(ModelRequest):
    """A request to train, and to sum zzᵀ over each class's ``dim`` features."""

    dim: int


@dataclass(frozen=True)
class ClippedScatters:
    """As under fedavg, and each class's Σ zzᵀ, which together have length 1."""

    change: Annotated[Tensors, Like("model.weights"), Clipped(0.7, length=None)]
    shares: Annotated[Tensor, Shape("classes"), Clipped(0.02)]
    scatters: Annotated[Tensor, Shape("classes", "dim", "dim"), Clipped(0.28, fill=True)]


@task
def train_covariances(context: TaskContext, request: ScattersRequest) -> ClippedScatters:
    """Train the encoder, and sum the class covariances under the encoder as it arrived."""
    update = train.run(context, request)
    features = context.outputs(request.model.weights)
    moments = Moments.of(features, sent_memberships(context))
    return ClippedScatters(update.change, update.shares, moments.scatters)


@dataclass(frozen=True, kw_only=True)
class PrivateState(State):
    """The noisy figures that the server keeps beside the weights.

    Attributes:
        shares: C, the sites' class shares, summed over the sites and averaged over the releases.
        releases: The number of noisy sums so far.
        scatters: Under FedCova, C × d × d, the moving average of the noisy Σ zzᵀ.
        variance: The variance of the noise in each entry of ``scatters``.
    """

    shares: Tensor
    releases: int = 0
    scatters: Tensor | None = None
    variance: float = 0.0


class PrivateFedAvg(Strategy[PrivateState]):
    """Average the sites' clipped changes, with equal weights."""

    config: Config
    tasks: ClassVar[tuple[Task[Any, Any], ...]] = (train,)
    state_type = PrivateState
    model_type: ClassVar[type[SharedModel]] = SharedModel
    model_defaults = FedAvg.model_defaults

    @classmethod
    @override
    def defaults(cls, config: Config, info: DatasetInfo) -> dict[str, Any]:
        return {"rounds": 20, "trainer.epochs": 5}

    @override
    def init(self, weights: Tensors) -> PrivateState:
        return PrivateState(weights=weights, shares=torch.zeros(len(self.spec.classes)))

    @override
    def round(self, state: PrivateState, number: int) -> tuple[PrivateState, Metrics]:
        (training_task,) = self.tasks
        sites = sample_sites(self.config, sorted(self.federation.sites), number)
        noisy = self.federation.sum(training_task, self.request(state), sites)
        if noisy is None:
            return state, {"sites": 0}

        moved = apply_mean_change(_floating_point(state.weights), noisy.total.change, len(sites))
        weights = state.weights | moved
        _keep_variances_positive(weights)
        state = self.update_averages(replace(state, weights=weights), noisy)
        return state, {"sites": len(noisy.sites)}

    @override
    def finish(self, state: PrivateState) -> TrainingOutcome:
        shared = self.request(replace(state, done=True)).model
        return TrainingOutcome(self.model(state), shared, class_shares=state.shares.tolist())

    def request(self, state: PrivateState) -> ModelRequest:
        """Return what the sites are sent. If the state is ``done``, the model is the audit's."""
        return ModelRequest(model=SharedModel(state.weights))

    def update_averages(self, state: PrivateState, noisy: Summed[Any]) -> PrivateState:
        """Return the state with a round's noisy sums taken in, other than the network's change."""
        releases = state.releases + 1
        shares = state.shares.lerp(noisy.total.shares.float(), 1 / releases)
        return replace(state, shares=shares, releases=releases)


class PrivateFedCova(PrivateFedAvg):
    """FedCova's loss and classifier, on covariances that are estimated from noisy sums.

    It differs from `fedcova.algorithm` in two steps. In step 2, one round's sum is too noisy for a
    classifier, so the moving average serves as both Σ_j and G_j, after denoising. Step 3 is left
    out, as the corrector would rank the sites.
    """

    tasks = (train_covariances,)
    model_type = CovarianceModel
    model_defaults = FedCova.model_defaults

    @classmethod
    @override
    def defaults(cls, config: Config, info: DatasetInfo) -> dict[str, Any]:
        dim = min(max(len(info.counts), 16), 128)
        defaults = {"strategy.corrector": False, "model.dim": dim, "privacy.clip": 0.3}
        return super().defaults(config, info) | defaults

    @override
    def request(self, state: PrivateState) -> ModelRequest:
        covariances = self._denoised(state)
        anchors = None if state.done else anchors_to_send(self.settings, covariances.anchors)
        moments = covariances.moments.to_arrays()
        model = CovarianceModel(state.weights, self.settings, anchors, moments)
        return ScattersRequest(model=model, dim=self.spec.architecture.dim)

    @override
    def update_averages(self, state: PrivateState, noisy: Summed[Any]) -> PrivateState:
        momentum = self.settings.anchor_momentum
        latest = noisy.total.scatters.float()
        previous = torch.zeros_like(latest) if state.scatters is None else state.scatters
        scatters = previous.lerp(latest, 1 - momentum)
        variance = momentum**2 * state.variance + ((1 - momentum) * noisy.noise["scatters"]) ** 2
        state = replace(state, scatters=scatters, variance=variance)
        return super().update_averages(state, noisy)

    @override
    def model(self, state: PrivateState) -> Tensors:
        classifier = classifier_for(self.settings, self._denoised(state).moments)
        return model_state(state.weights, classifier)

    def _denoised(self, state: PrivateState) -> Covariances:
        """Return the estimate of the covariances, which is zero before the first release."""
        classes = len(state.shares)
        if state.scatters is None:
            dim = self.spec.architecture.dim
            counts = state.shares
            covariances = torch.zeros(classes, dim, dim)
        else:
            counts = state.shares.clamp(min=_MIN_CLASS_SHARE)
            covariances = denoised_covariances(state.scatters, math.sqrt(state.variance))
        no_means = torch.zeros(classes, 0)
        moments = Moments(counts, no_means, covariances * counts[:, None, None])
        return Covariances(moments, anchors=covariances)


PRIVATE: dict[str, type[Strategy[Any]]] = {"fedavg": PrivateFedAvg, "fedcova": PrivateFedCova}


def _floating_point(weights: Tensors) -> Tensors:
    """Leave out counters and flags. They would use up the clipped length, and noise ruins them."""
    return {name: tensor for name, tensor in weights.items() if tensor.is_floating_point()}


def _keep_variances_positive(weights: Tensors) -> None:
    """Raise, in place, each running variance that noise has pushed below `_MIN_VARIANCE`."""
    for name, tensor in weights.items():
        layer, _, statistic = name.rpartition(".")
        if statistic == "running_var":
            tensor.clamp_(min=_MIN_VARIANCE)
        elif statistic == "running_square":  # the variance is square / weight − mean²
            weight = weights[f"{layer}.running_weight"].clamp_(min=_MIN_VARIANCE)
            mean = weights[f"{layer}.running_mean"] / weight
            tensor.clamp_(min=weight * (mean**2 + _MIN_VARIANCE))
