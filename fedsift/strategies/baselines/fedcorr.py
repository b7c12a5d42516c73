"""FedCorr (Xu et al., CVPR 2022): find the noisy sites, relabel them, then train as usual.

1. For T₁ rounds, the sites train one after another, with mixup and a pull β μ_k ‖w_k − w‖², μ_k
   being a site's estimated noise. A mixture on their summed intrinsic dimensions marks the noisy
   ones, which relabel their rows of largest loss.
2. FedAvg on the sites with μ_k ≤ κ. Then the others relabel all rows that the model is sure of.
3. FedAvg on all sites.
"""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import torch
from torch import Tensor

from fedsift.client.context import TaskContext
from fedsift.client.training import ModelRequest, Trained
from fedsift.config.strategies import FedCorrSettings
from fedsift.core.evidence import NO_LABEL
from fedsift.core.federation import add_up
from fedsift.core.seeds import generator
from fedsift.core.stats import DatasetInfo
from fedsift.core.strategy import Metrics
from fedsift.core.task import Like, Number, Share, task
from fedsift.core.tensors import Tensors
from fedsift.core.trainer import Batch
from fedsift.methods.averaging import apply_mean_change, weighted_change
from fedsift.methods.losses import mixup_loss, row_losses, squared_distance
from fedsift.methods.mixture import upper_component
from fedsift.models.networks.network import Network
from fedsift.strategies.fedavg import FedAvg, FedAvgState, train
from fedsift.strategies.participants import sample, training_metrics

_NEIGHBOURS = 20
_MEASURED_ROWS = 4000  # distances are taken between all pairs of these


def intrinsic_dimension(points: Tensor) -> float:
    """Return the mean over the points of −1 / mean log(r_i / r_k), r_i being the i-th distance."""
    points = points[:: 1 + (len(points) - 1) // _MEASURED_ROWS].double()
    if (count := min(_NEIGHBOURS, len(points) - 1)) < 2:
        return 0.0
    radii = torch.cdist(points, points).topk(count + 1, largest=False).values[:, 1:]
    logs = (radii / (radii[:, -1:] + 1e-6) + 1e-6).log().mean(1)  # equal points have no log
    return float((-1 / logs.clamp(max=-1e-3)).mean())


@dataclass(frozen=True, kw_only=True)
class TurnRequest(ModelRequest):
    noise: float  # μ_k


@dataclass(frozen=True, kw_only=True)
class Turn(Trained):
    """Its own network, which the next site gets, and the intrinsic dimension of its predictions."""

    change: Annotated[Tensors, Like("model.weights")]
    dimension: Number


@task
def train_in_turn(context: TaskContext, request: TurnRequest) -> Turn:
    settings, weights = context.settings, request.model.weights
    pull: float = settings.proximal * request.noise

    def loss(network: Network, batch: Batch) -> Tensor:
        mixed = mixup_loss(network, batch.rows, batch.targets, settings.mixup, batch.rng)
        return mixed + pull * squared_distance(network, weights) if pull else mixed

    trained, rows, summed = context.train(weights, loss)
    logits, targets = context.outputs(trained), context.site.memberships
    context.site.store({"losses": row_losses(logits, targets).where(targets.any(1), 0)})
    change, dimension = weighted_change(weights, trained, 1), intrinsic_dimension(logits.softmax(1))
    return Turn(rows=rows, loss=summed, change=change, dimension=dimension)


@dataclass(frozen=True)
class NoiseEstimate:
    """The share of its rows whose loss is in the upper part of a mixture."""

    noise: Share


@task
def estimate_noise(context: TaskContext, request: ModelRequest) -> NoiseEstimate:
    """Also relabel the rows with the largest losses."""
    single = (context.site.labels != NO_LABEL).nonzero().flatten()
    losses = context.site.state["losses"][single]
    noisy = int(upper_component(losses.numpy()).sum())
    worst = losses.argsort(descending=True, stable=True)
    _relabel(context, request, single[worst[: int(context.settings.correct_rows * noisy)]])
    return NoiseEstimate(noisy / max(len(single), 1))


@task
def relabel(context: TaskContext, request: ModelRequest) -> None:
    _relabel(context, request, (context.site.labels != NO_LABEL).nonzero().flatten())


def _relabel(context: TaskContext, request: ModelRequest, rows: Tensor) -> None:
    site, (confidence, predicted) = context.site, request.model.scores(context).softmax(1).max(1)
    chosen = torch.zeros(len(predicted), dtype=torch.bool).index_fill(0, rows, True)
    chosen &= confidence > context.settings.threshold
    if site.fixed is not None:
        chosen &= ~torch.tensor(site.fixed)
    site.relabel(predicted.where(chosen, site.labels))


@dataclass(frozen=True, kw_only=True)
class FedCorrState(FedAvgState):
    dimensions: dict[str, float] = field(default_factory=dict)  # summed over the passes
    noise: dict[str, float] = field(default_factory=dict)  # μ_k of the sites that are marked noisy


class FedCorr(FedAvg[FedCorrState]):
    """Find noisy sites by the dimension of their predictions, and relabel them from clean ones."""

    settings: FedCorrSettings
    tasks, state_type = (train, train_in_turn, estimate_noise, relabel), FedCorrState

    @classmethod
    def why_open(cls, config: Any, info: DatasetInfo | None) -> str:
        return "passes each site's network on to the next"

    def round(self, state: FedCorrState, number: int) -> tuple[FedCorrState, Metrics]:
        if number <= self._passes:
            return self._pass(state, number)
        if number == self._last_clean_round + 1 and state.noise:
            self.federation.gather(relabel, self.request(state), list(state.noise))
        return super().round(state, number)

    def participants(self, state: FedCorrState, number: int) -> list[str]:
        clean = [s for s in self.able if state.noise.get(s, 0) <= self.settings.clean_below]
        able = (clean or self.able) if number <= self._last_clean_round else self.able
        return sample(self.config, able, number)

    def _pass(self, state: FedCorrState, number: int) -> tuple[FedCorrState, Metrics]:
        dimensions, turns = dict(state.dimensions), dict[str, Turn]()
        for place in generator(self.config.seed, "pass", round=number).permutation(len(self.able)):
            noise = state.noise.get(site := self.able[place], 0)
            request = TurnRequest(**vars(self.request(state)), noise=noise)
            if summed := self.federation.sum(train_in_turn, request, [site]):
                turn = summed.total
                state = replace(state, weights=apply_mean_change(state.weights, turn.change, 1))
                dimensions[site] = dimensions.get(site, 0) + turn.dimension
                turns[site] = replace(turn, change={})
        upper = upper_component(list(dimensions.values()))
        noisy = [site for site, up in zip(dimensions, upper, strict=True) if up]
        found = self.federation.gather(estimate_noise, self.request(state), noisy) if noisy else {}
        state = replace(state, dimensions=dimensions, noise={s: f.noise for s, f in found.items()})
        return state, training_metrics(add_up(train_in_turn, turns)) | {"noisy_sites": len(found)}

    @property
    def _passes(self) -> int:
        return min(self.settings.passes, max(self.config.rounds // 3, 1))

    @property
    def _last_clean_round(self) -> int:
        return (self.config.rounds + self._passes + 1) // 2
