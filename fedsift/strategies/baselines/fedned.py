"""FedNed (Lu et al., AAAI 2024): the networks of extremely noisy sites teach what not to predict.

The server tries the sites' networks on 128 unlabelled public images, from another data set. Those
of high entropy are left out of the mean, which is then moved towards softmax(−their logits).
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import dropout, interpolate, one_hot

from fedsift.client.context import TaskContext
from fedsift.client.training import ModelRequest, Update, local_update
from fedsift.config.schema import Config
from fedsift.config.strategies import FedNedSettings
from fedsift.core.errors import InputError
from fedsift.core.seeds import generator
from fedsift.core.stats import DatasetInfo
from fedsift.core.task import task
from fedsift.core.tensors import Tensors
from fedsift.core.trainer import Batch
from fedsift.data.built_in.catalogue import load_built_in
from fedsift.methods.averaging import apply_mean_change, weighted_change
from fedsift.methods.losses import row_losses
from fedsift.models.device import seeded
from fedsift.models.networks.network import Network, infer, state_of
from fedsift.models.training.optimizers import Adam
from fedsift.strategies.aggregator import PerSite, changes_in, weighted_mean
from fedsift.strategies.fedavg import FedAvgState, train

_PUBLIC_ROWS = 128
_DROPOUT_PASSES = 10


def public_rows(config: Config, shape: tuple[int, ...]) -> Tensor:
    """Return the server's rows, in the shape of the sites'. None of them comes from a site."""
    name, rng = cast(FedNedSettings, config.strategy).public, generator(config.seed, "public")
    if len(shape) != 3:
        return torch.from_numpy(rng.standard_normal((_PUBLIC_ROWS, *shape))).float()
    if name == config.data.name:  # its rows are the sites' own, or their test rows
        return torch.from_numpy(rng.random((_PUBLIC_ROWS, *shape))).float()
    try:
        images = load_built_in(name, None, config.data.download).train[0]
    except InputError as error:
        raise InputError(f"strategy.public={name} is read as {error}") from None
    rows = torch.from_numpy(images[rng.permutation(len(images))[:_PUBLIC_ROWS]]) / 255
    if rows.shape[1] != shape[0]:
        rows = rows.mean(1, keepdim=True).expand(-1, shape[0], -1, -1)
    return interpolate(rows, shape[1:], mode="bilinear")


@torch.no_grad()
def uncertainty(network: Network, rows: Tensor) -> float:
    """Return the mean entropy of predictions that are averaged over draws of dropout."""
    features = infer(network, rows, "features").to(rows.device).expand(_DROPOUT_PASSES, -1, -1)
    probabilities = network.last_layer(dropout(features)).softmax(2).mean(0)
    return float(torch.special.entr(probabilities).sum(1).mean())


def negative_distillation(logits: Tensor, teachers: Tensor) -> Tensor:
    """Return the mean divergence from the reciprocals of k teachers' m × C probabilities."""
    return torch.kl_div(logits.log_softmax(1), (-teachers).softmax(2), 0).sum(2).mean()


@task
def imitate(context: TaskContext, request: ModelRequest) -> Update:
    """Train a second network, on the shared model's confident predictions."""
    scores = request.model.scores(context).to(context.config.device)
    confidence, predicted = scores.softmax(1).max(1)
    sure, labels = confidence > context.settings.threshold, one_hot(predicted, scores.shape[1])

    def loss(network: Network, batch: Batch) -> Tensor:
        losses = row_losses(network(batch.rows), labels[batch.indices])
        return torch.mean(losses * sure[batch.indices])

    return local_update(context, request, loss)


@dataclass(frozen=True, kw_only=True)
class FedNedState(FedAvgState):
    extreme: set[str] = field(default_factory=set)  # the sites that have been found extremely noisy


class FedNed(PerSite[FedNedState]):
    """Leave the most uncertain networks out of the average, and steer away from what they say."""

    settings: FedNedSettings
    tasks, state_type = (train, imitate), FedNedState

    @classmethod
    def check(cls, config: Config, info: DatasetInfo) -> None:
        public_rows(config, info.shape)

    def aggregate(self, state: FedNedState, number: int, update: Any) -> FedNedState:
        sent, public, (changes, rows) = state.weights, self._public, changes_in(update.updates)
        if number <= self.settings.warm_up * self.config.rounds:
            return replace(state, weights=apply_mean_change(sent, weighted_mean(changes, rows), 1))
        bad = {site: change for site, change in changes.items() if site in state.extreme}
        if bad:
            changes |= changes_in(self.federation.gather(imitate, self.request(state), [*bad]))[0]
        with seeded(generator(self.config.seed, "uncertainty", round=number), self.config.device):
            entropy = {s: uncertainty(self._moved(sent, changes[s]), public) for s in changes}
        limit = self.settings.uncertainty * sum(entropy.values()) / len(entropy)
        extreme = {s: changes[s] for s in changes if entropy[s] > max(limit, min(entropy.values()))}
        change = weighted_mean(changes, {s: rows[s] for s in changes if s not in extreme})
        if teachers := list((extreme | bad).values()):
            change = self._distilled(sent, change, teachers)
        weights = apply_mean_change(sent, change, 1)
        return replace(state, weights=weights, extreme=state.extreme | extreme.keys())

    def _distilled(self, sent: Tensors, change: Tensors, bad: list[Tensors]) -> Tensors:
        teachers = torch.stack([infer(self._moved(sent, each), self._public) for each in bad])
        student = self._moved(sent, change).eval()
        optimizer = Adam(student, self.settings.server_rate)
        for _ in range(self.settings.distil_steps):
            negative_distillation(student(self._public), teachers.to(self._public)).backward()
            optimizer.step()
        return weighted_change(sent, state_of(student, sent), 1)

    def _moved(self, sent: Tensors, change: Tensors) -> Network:
        return self._network.load(self.fixed | apply_mean_change(sent, change, 1))

    @cached_property
    def _network(self) -> Network:
        return Network(self.spec.architecture).to(self.config.device)

    @cached_property
    def _public(self) -> Tensor:
        architecture = self.spec.architecture
        if not architecture.as_given:
            return public_rows(self.config, architecture.shape).to(self.config.device)
        # No public set is like a user's own tensors.
        rng = generator(self.config.seed, "public")
        rows = torch.from_numpy(rng.standard_normal((_PUBLIC_ROWS, *architecture.shape))).float()
        if not architecture.row_dtype.is_floating_point:  # 0 and 1 are valid ids, as a rule
            rows = rows > 0
        return rows.to(self.config.device)
