"""One shared ridge regression in closed form, as DPCLS needs it: W = (ΦᵀΦ + λI)⁻¹ ΦᵀF.

Sites send ΦᵀΦ once. In each round they improve their confidences F and send the change in ΦᵀF,
so a site that sits out leaves its last part in place. A lone site that runs the exact solver
fits the regression itself, in one round.

Under masks, Φ is no wider than the rows can hide, and the first sums have jitter.
"""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, cast

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedsift.client.context import TaskContext
from fedsift.client.trainers.exchanges import init_trainers
from fedsift.client.training import ModelRequest, SharedModel, Trained, infer_labels, statistics_at
from fedsift.config.schema import Config
from fedsift.config.trainers import DpclsSettings
from fedsift.core.errors import InputError, RunError
from fedsift.core.evidence import is_informative
from fedsift.core.federation import Summed
from fedsift.core.stats import DatasetInfo
from fedsift.core.strategy import Metrics, State, Strategy, TrainingOutcome
from fedsift.core.task import SEMIDEFINITE, Like, Number, RowCount, Shape, task
from fedsift.core.tensors import Array, Tensors
from fedsift.core.trainer import TrainerInputs
from fedsift.methods.ridge import RidgeSolver, free_intercept, solve_wide, with_intercept
from fedsift.models.networks.backbones import BACKBONES
from fedsift.models.networks.heads import Fourier
from fedsift.privacy import hiding
from fedsift.privacy.limits import Limits
from fedsift.strategies.participants import able_sites, sample, training_metrics

MAX_FEATURES = 8192  # their Gram matrix is 256 MiB
_LEAST_FEATURES, _USUAL_FEATURES = 32, BACKBONES["fourier"].hidden
_WEIGHT, _BIAS, _SIGMA = "head.first.weight", "head.first.bias", "head.sigma"


@dataclass(frozen=True)
class RidgeModel(SharedModel):
    """``weights`` need only W and σ. The rest of the network follows from the seed."""

    def weights_at(self, context: TaskContext) -> Tensors:
        return context.initial_weights | self.weights

    def probabilities(self, context: TaskContext) -> Array:
        """Return P = ΦW, which is fitted to probabilities but is not one itself."""
        fitted = np.zeros(context.site.evidence.shape, np.float32)
        solution = torch.vstack([self.weights[_WEIGHT].T, self.weights[_BIAS]]).numpy()
        fitted[is_informative(context.site.evidence)] = _features(context, self) @ solution
        return fitted


def _features(context: TaskContext, model: SharedModel) -> Array:
    """Return Φ, with a column of ones, for the rows that have a label or a candidate set."""

    def make() -> Array:
        head = context.network(model.weights_at(context)).head
        rows = context.site.flat_rows()[is_informative(context.site.evidence)]
        if not isinstance(head, Fourier):
            return with_intercept(rows)
        features = np.ones((len(rows), head.first.in_features + 1), np.float32)
        for start in range(0, len(rows), 256):
            block = torch.from_numpy(rows[start : start + 256]).to(context.config.device)
            features[start : start + 256, :-1] = head.features(block).cpu().numpy()
        return features

    return context.site.cached("features", make)


def _targets(context: TaskContext) -> Array:
    """Return F for the same rows."""
    return context.site.memberships.numpy()[is_informative(context.site.evidence)]


@dataclass(frozen=True, kw_only=True)
class RidgeRequest(ModelRequest):
    width: int  # of Φ, or for `row_sums` of a row
    jitter: float = 0  # see `hiding.jitter`


@dataclass(frozen=True)
class RowSums:
    """For the RBF kernel's width: the sum of its rows, their number, and the sum of all squares."""

    sums: Annotated[Tensor, Shape("width")]
    rows: RowCount
    squares: Annotated[Number, Field(ge=0)]


@task
def row_sums(context: TaskContext, request: RidgeRequest) -> RowSums:
    rows = context.site.flat_rows()
    rows = rows if context.limits.allows_sum(len(rows)) else rows[:0]
    squares = float(np.einsum("ij,ij->", rows, rows, dtype=np.float64))
    return RowSums(torch.from_numpy(rows.sum(0, dtype=np.float64)), len(rows), squares)


@dataclass(frozen=True)
class Gram:
    """ΦᵀΦ and ΦᵀF. **Under `open`, these can give the rows away.**"""

    gram: Annotated[Tensor, Shape("width", "width"), SEMIDEFINITE]
    moments: Annotated[Tensor, Shape("width", "classes")]


@task
def gram(context: TaskContext, request: RidgeRequest) -> Gram:
    features, targets = _features(context, request.model), _targets(context)
    if request.jitter and len(features):
        rng = hiding.private_generator("ridge", context.site.features, context.site.evidence)
        sizes = request.jitter * np.sqrt(np.square(features[:, :-1]).mean())
        targets = targets + request.jitter * rng.standard_normal(targets.shape)
        features = features + sizes * rng.standard_normal(features.shape)
    sums = features.T @ features, features.T @ targets
    return Gram(*map(torch.from_numpy, sums))


@dataclass(frozen=True, kw_only=True)
class RidgeUpdate(Trained):
    """The change in ΦᵀF; from a lone site with the exact solver, W itself."""

    moments: Annotated[Tensor, Shape("width", "classes")]
    statistics: Annotated[Tensors, Like("trainer.totals")]


@task
def train(context: TaskContext, request: RidgeRequest) -> RidgeUpdate:
    settings, model, before = context.trainer.settings, request.model, _targets(context)
    infer_labels(context, model)
    features, targets = _features(context, model), _targets(context)
    if settings.exact:
        sent = solve_wide(features[:, :-1], targets, settings.ridge).astype(np.float32)
        fitted = features @ sent
    else:
        sent = features.T @ (targets - before)
        fitted = model.probabilities(context)[is_informative(context.site.evidence)]
    rows, loss = len(targets), float(np.square(fitted - targets).sum(1).mean())
    moments, statistics = torch.from_numpy(sent), statistics_at(context, request)
    return RidgeUpdate(rows=rows, loss=loss * rows, moments=moments, statistics=statistics)


@dataclass(frozen=True, kw_only=True)
class RidgeState(State):
    trainer: TrainerInputs
    included: list[str]  # the sites whose rows are in ΦᵀΦ
    moments: Tensor | None = None  # ΦᵀF; None under the exact solver


class Ridge(Strategy[RidgeState]):
    """Fit one regression in closed form from the sites' sums. It runs dpcls."""

    config: Config
    tasks, state_type, model_type = (train, row_sums, gram), RidgeState, RidgeModel

    @classmethod
    def why_open(cls, config: Config, info: DatasetInfo | None) -> str:
        if not info:
            return "may need more features than the rows can hide"
        linear = cast(DpclsSettings, config.trainer).kernel == "linear"
        needed = math.prod(info.shape) if linear else config.model.hidden or _LEAST_FEATURES
        most = _hidden_features(info)
        return f"needs {needed:,} features, and the rows can hide {most:,}" if needed > most else ""

    @classmethod
    def defaults(cls, config: Config, info: DatasetInfo) -> dict[str, Any]:
        if not Limits.of(config).must_hide_rows:
            return {}
        return {"model.hidden": min(_hidden_features(info), _USUAL_FEATURES)}

    @classmethod
    def check(cls, config: Config, info: DatasetInfo) -> None:
        settings, model = cast(DpclsSettings, config.trainer), config.model
        wanted = "linear" if settings.kernel == "linear" else "fourier"
        if model.name != wanted or model.scaling != "none":
            raise InputError(
                f"ridge with trainer.kernel={settings.kernel} needs model.name={wanted}, "
                "without model.scaling. For another model, use fedavg or fedcova."
            )
        if settings.exact and len(info.rows) > 1:
            raise InputError(
                "trainer.exact: under ridge, the exact solver needs a single site. Use the "
                "cross-site form, trainer.exact=false, or run it at each site under fedavg."
            )
        features = math.prod(info.shape) if wanted == "linear" else model.hidden or 0
        if features > MAX_FEATURES and not settings.exact:
            key = "trainer.kernel=linear" if wanted == "linear" else "model.hidden"
            raise InputError(f"{key}: ridge takes {MAX_FEATURES:,} features, not {features:,}.")

    def init(self, weights: Tensors) -> RidgeState:
        if _SIGMA in weights:
            weights = weights | {_SIGMA: self._sigma()}
        trainer = init_trainers(self.federation, self.config)
        state = RidgeState(weights=weights, trainer=trainer, included=list(self.federation.sites))
        if cast(DpclsSettings, self.config.trainer).exact:
            return state
        summed = self._factor(state)
        return self._fitted(replace(state, included=list(summed.sites)), summed.total.moments)

    def resume(self, state: RidgeState) -> None:
        if state.moments is not None and len(self._factor(state).sites) < len(state.included):
            raise RunError(f"To resume, ridge needs every site. {self.federation.last_failure()}")

    def round(self, state: RidgeState, number: int) -> tuple[RidgeState, Metrics]:
        able = sorted(set(able_sites(self.federation)) & set(state.included))
        request = replace(_request(state.weights, _WEIGHT, _BIAS, _SIGMA), trainer=state.trainer)
        update = self.federation.sum(train, request, sample(self.config, able, number))
        if update and state.moments is None:
            state = replace(state, weights=_with(state.weights, update.total.moments), done=True)
        elif update and state.moments is not None:
            state = self._fitted(state, state.moments + update.total.moments)
            state = replace(state, trainer=state.trainer.after(update.total.statistics))
        return state, training_metrics(update)

    def finish(self, state: RidgeState) -> TrainingOutcome:
        network, notes = self.spec.architecture, []
        narrow = network.name == "fourier" and network.hidden < _USUAL_FEATURES
        if narrow and Limits.of(self.config).must_hide_rows:
            notes.append(
                f"ridge has {network.hidden:,} features, so that the rows hide each other. With "
                "privacy.level=open it has more, which is more accurate but gives rows away. "
                "trainer.kernel=linear may do better too."
            )
        return replace(super().finish(state), notes=notes)

    def _sigma(self) -> Tensor:
        """Return the root mean square distance between rows, which follows from sums."""
        request = RidgeRequest(model=RidgeModel({}), width=math.prod(self.spec.architecture.shape))
        summed = self.federation.sum(row_sums, request) or self.federation.fail("sum their rows")
        sums, rows, squares = vars(summed.total).values()
        variance = rows and squares / rows - float((sums / rows).square().sum())
        return torch.tensor(math.sqrt(2 * variance) if variance > 0 else 1.0)

    def _factor(self, state: RidgeState) -> Summed[Gram]:
        """Sum and factor ΦᵀΦ. It is too large for checkpoints, so a resumed run asks again."""
        self.federation.wait_for(state.included)
        request = _request(state.weights, _SIGMA)
        if Limits.of(self.config).must_hide_rows:
            hidden = hiding.anonymity_set_size(
                [site.labelled for site in self.federation.sites.values()]
            )
            inputs = math.prod(self.spec.architecture.shape)
            request = replace(request, jitter=hiding.jitter(request.width, inputs, hidden))
        summed = self.federation.sum(gram, request, state.included)
        summed = summed or self.federation.fail("sum their features")
        penalty = cast(DpclsSettings, self.config.trainer).ridge
        matrix = summed.total.gram.numpy()
        self._solver = RidgeSolver.of_gram(matrix, free_intercept(len(matrix), penalty))
        return summed

    def _fitted(self, state: RidgeState, moments: Tensor) -> RidgeState:
        solution = torch.from_numpy(self._solver.solve(moments.numpy()))
        return replace(state, moments=moments, weights=_with(state.weights, solution))


def _hidden_features(info: DatasetInfo) -> int:
    """The changes in ΦᵀF are sums over the rows with a candidate set alone, if there are any."""
    sites = info.sites.values()
    hidden = [
        hiding.anonymity_set_size([getattr(s, n) for s in sites]) for n in ("ambiguous", "labelled")
    ]
    values = sum(s.nonzero for s in sites) / sum(s.rows + s.held for s in sites)
    return hiding.gram_width(min(filter(None, hidden), default=0), values or math.prod(info.shape))


def _request(weights: Tensors, *names: str) -> RidgeRequest:
    model = RidgeModel({name: weights[name] for name in names if name in weights})
    return RidgeRequest(model=model, width=weights[_WEIGHT].shape[1] + 1)


def _with(weights: Tensors, solution: Tensor) -> Tensors:
    return weights | {_WEIGHT: solution[:-1].T.float().contiguous(), _BIAS: solution[-1].float()}
