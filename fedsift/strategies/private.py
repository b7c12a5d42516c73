"""FedAvg and FedCova in the forms that `privacy.site_level` can protect (McMahan et al., ICLR 2018).

Every site counts the same, as its rows are a secret too: w ← w + (Σ_k clip(w_k − w) + noise) / K.
All else that the server keeps follows from such noisy sums.
"""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor

from fedsift.client.context import TaskContext
from fedsift.client.training import ModelRequest, SharedModel, infer_labels
from fedsift.config.schema import Config
from fedsift.core.federation import Summed
from fedsift.core.stats import DatasetInfo
from fedsift.core.strategy import Metrics, Outcome, State, Strategy
from fedsift.core.task import Clipped, Like, Shape, Task, task
from fedsift.core.tensors import Tensors
from fedsift.methods.averaging import apply_mean_change, weighted_change
from fedsift.methods.fedcova.covariance import Moments
from fedsift.methods.triangles import pack_triangles
from fedsift.privacy.gaussian import denoised_covariances
from fedsift.strategies.fedavg import FedAvg
from fedsift.strategies.fedcova.corrector import classifier_for
from fedsift.strategies.fedcova.model import CovarianceModel, covariance_model, sent_memberships
from fedsift.strategies.fedcova.strategy import FedCova
from fedsift.strategies.participants import sample

_LEAST_VARIANCE = 0.01  # of BatchNorm, which noise could make negative


@dataclass(frozen=True)
class ClippedUpdate:
    """Its clipped change to the network, and each class's share of its rows."""

    change: Annotated[Tensors, Like("model.weights"), Clipped(0.98, length=None)]
    shares: Annotated[Tensor, Shape("classes"), Clipped(0.02)]


def _real(weights: Tensors) -> Tensors:
    """Leave out counters and flags. They would use up the clipped length, and noise ruins them."""
    return {name: tensor for name, tensor in weights.items() if tensor.is_floating_point()}


@task
def train(context: TaskContext, request: ModelRequest) -> ClippedUpdate:
    infer_labels(context, request.model)
    trained, _, _ = context.train(weights := request.model.weights)
    change = weighted_change(weights, weights | _real(trained), 1)
    counts = context.site.memberships.sum(0)
    return ClippedUpdate(change, counts / counts.sum().clamp(min=1))


@dataclass(frozen=True, kw_only=True)
class ScattersRequest(ModelRequest):
    dim: int


@dataclass(frozen=True)
class ClippedScatters:
    """As under fedavg, and each class's Σ zzᵀ, which together have length 1."""

    change: Annotated[Tensors, Like("model.weights"), Clipped(0.7, length=None)]
    shares: Annotated[Tensor, Shape("classes"), Clipped(0.02)]
    scatters: Annotated[Tensor, Shape("classes", "dim", "dim"), Clipped(0.28, fill=True)]


@task
def train_covariances(context: TaskContext, request: ScattersRequest) -> ClippedScatters:
    update = train.run(context, request)
    moments = Moments.of(context.outputs(request.model.weights), sent_memberships(context))
    return ClippedScatters(update.change, update.shares, moments.scatters)


@dataclass(frozen=True, kw_only=True)
class PrivateState(State):
    shares: Tensor  # summed over the sites, and averaged over the releases
    releases: int = 0
    scatters: Tensor | None = None  # under fedcova, the moving average of their noisy sums
    variance: float = 0.0  # of the noise in it


class PrivateFedAvg(Strategy[PrivateState]):
    config: Config
    tasks: ClassVar[tuple[Task[Any, Any], ...]] = (train,)
    state_type, model_defaults = PrivateState, FedAvg.model_defaults
    model_type: ClassVar[type[SharedModel]] = SharedModel

    @classmethod
    def defaults(cls, config: Config, info: DatasetInfo) -> dict[str, Any]:
        return {"rounds": 20, "trainer.epochs": 5}

    def init(self, weights: Tensors) -> PrivateState:
        return PrivateState(weights=weights, shares=torch.zeros(len(self.spec.classes)))

    def round(self, state: PrivateState, number: int) -> tuple[PrivateState, Metrics]:
        sites = sample(self.config, sorted(self.federation.sites), number)
        if not (noisy := self.federation.sum(self.tasks[0], self.request(state), sites)):
            return state, {"sites": 0}
        moved = apply_mean_change(_real(state.weights), noisy.total.change, len(sites))
        weights = state.weights | moved
        for name in weights:
            layer, _, statistic = name.rpartition(".")
            if statistic == "running_var":
                weights[name].clamp_(min=_LEAST_VARIANCE)
            elif statistic == "running_square":
                weight = weights[f"{layer}.running_weight"].clamp_(min=_LEAST_VARIANCE)
                mean = weights[f"{layer}.running_mean"] / weight
                weights[name].clamp_(min=weight * (mean**2 + _LEAST_VARIANCE))
        return self.averaged(replace(state, weights=weights), noisy), {"sites": len(noisy.sites)}

    def request(self, state: PrivateState) -> ModelRequest:
        return ModelRequest(model=SharedModel(state.weights))

    def averaged(self, state: PrivateState, noisy: Summed[Any]) -> PrivateState:
        """Take in the noisy sums beside the network's."""
        shares = state.shares.lerp(noisy.total.shares.float(), 1 / (state.releases + 1))
        return replace(state, shares=shares, releases=state.releases + 1)

    def finish(self, state: PrivateState) -> Outcome:
        shared = self.request(replace(state, done=True)).model
        return Outcome(self.model(state), shared, [], state.shares.tolist())


class PrivateFedCova(PrivateFedAvg):
    """Without the corrector, which would rank the sites."""

    tasks, model_type = (train_covariances,), CovarianceModel
    model_defaults = FedCova.model_defaults

    @classmethod
    def defaults(cls, config: Config, info: DatasetInfo) -> dict[str, Any]:
        dim = min(max(len(info.counts), 16), 128)
        own = {"strategy.corrector": False, "model.dim": dim, "privacy.clip": 0.3}
        return super().defaults(config, info) | own

    def request(self, state: PrivateState) -> ModelRequest:
        covariances, moments = self._covariances(state)
        anchors = None if state.done else pack_triangles(self.settings.anchor * covariances)
        model = CovarianceModel(state.weights, self.settings, anchors, moments.to_arrays())
        return ScattersRequest(model=model, dim=self.spec.architecture.dim)

    def averaged(self, state: PrivateState, noisy: Summed[Any]) -> PrivateState:
        keep, latest = self.settings.anchor_momentum, noisy.total.scatters.float()
        before = torch.zeros_like(latest) if state.scatters is None else state.scatters
        variance = keep**2 * state.variance + ((1 - keep) * noisy.noise["scatters"]) ** 2
        state = replace(state, scatters=before.lerp(latest, 1 - keep), variance=variance)
        return super().averaged(state, noisy)

    def model(self, state: PrivateState) -> Tensors:
        classifier = classifier_for(self.settings, self._covariances(state)[1])
        return covariance_model(state.weights, classifier)

    def _covariances(self, state: PrivateState) -> tuple[Tensor, Moments]:
        classes, dim = len(state.shares), self.spec.architecture.dim
        counts, covariances = state.shares, torch.zeros(classes, dim, dim)
        if state.scatters is not None:
            counts = counts.clamp(min=0.01)
            covariances = denoised_covariances(state.scatters, math.sqrt(state.variance))
        scatters = covariances * counts[:, None, None]
        return covariances, Moments(counts, torch.zeros(classes, 0), scatters)


PRIVATE: dict[str, type[Strategy[Any]]] = {"fedavg": PrivateFedAvg, "fedcova": PrivateFedCova}
