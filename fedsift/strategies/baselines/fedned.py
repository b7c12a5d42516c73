"""FedNed (Lu et al., AAAI 2024): the networks of extremely noisy sites teach what not to predict.

The server tries the sites' networks on 128 unlabelled public images, from another data set.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor
from torch.nn.functional import dropout, interpolate, one_hot

from fedsift.config.schema import Config
from fedsift.config.strategies import FedNedSettings
from fedsift.data.built_in import load_built_in
from fedsift.data.traits import Traits
from fedsift.errors import InputError
from fedsift.messages.courier import Courier
from fedsift.messages.records import Answer
from fedsift.methods.averaging import apply_mean_change, weighted_change
from fedsift.methods.losses import row_losses
from fedsift.models.card import ModelCard
from fedsift.models.device import seeded
from fedsift.models.network import Network, State, infer, state_of, under
from fedsift.models.optimizers import Adam
from fedsift.seeds import generator
from fedsift.strategies.aggregator import Aggregator, changes_in, weighted_mean
from fedsift.strategies.fedavg import FedAvgRole

if TYPE_CHECKING:
    from fedsift.client.site import Site
    from fedsift.client.trainers.base import Batch

_PUBLIC_ROWS = 128
_DROPOUT_PASSES = 10


def public_rows(config: Config, shape: tuple[int, ...]) -> Tensor:
    """Return the server's rows, in the shape of the sites'. None of them comes from a site."""
    name, rng = cast(FedNedSettings, config.strategy).public, generator(config.seed, "public")
    if len(shape) == 1:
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


class FedNedRole(FedAvgRole):
    tasks = (*FedAvgRole.tasks, "imitate")

    def imitate(self, site: Site) -> Answer:
        """Train a second network, on the shared model's confident predictions."""
        scores = self.scores(site).to(self.config.device)
        confidence, predicted = scores.softmax(1).max(1)
        sure = confidence > cast(FedNedSettings, self.config.strategy).threshold
        labels = one_hot(predicted, scores.shape[1])

        def loss(network: Network, batch: Batch) -> Tensor:
            losses = row_losses(network(batch.rows), labels[batch.indices])
            return (losses * sure[batch.indices]).mean()

        trained, figures = site.train(self.weights, loss)
        change = weighted_change(self.weights, trained, figures["rows"])
        return Answer(under("network", change), figures)


class FedNed(Aggregator):
    """Leave the most uncertain networks out of the average, and steer away from what they say."""

    role = FedNedRole
    memory = ("extreme",)

    def __init__(self, config: Config, card: ModelCard, courier: Courier) -> None:
        super().__init__(config, card, courier)
        self.settings = cast(FedNedSettings, config.strategy)
        self.extreme: set[str] = set()  # the sites that have been found extremely noisy
        self.public = public_rows(config, card.architecture.shape).to(config.device)

    @classmethod
    def check(cls, config: Config, traits: Traits) -> None:
        public_rows(config, traits.shape)

    def combined(self, round: int, changes: dict[str, State], rows: dict[str, int]) -> State:
        if round <= self.settings.warm_up * self.config.rounds:
            return weighted_mean(changes, rows)
        bad = {site: change for site, change in changes.items() if site in self.extreme}
        if bad:
            request = replace(self.train_request(round, self.sent), task="imitate")
            changes = changes | changes_in(self.courier.exchange(request, list(bad)))[0]
        with seeded(generator(self.config.seed, "uncertainty", round=round), self.config.device):
            entropy = {s: uncertainty(self._moved(c), self.public) for s, c in changes.items()}
        limit = self.settings.uncertainty * sum(entropy.values()) / len(entropy)
        extreme = {s: changes[s] for s in changes if entropy[s] > max(limit, min(entropy.values()))}
        self.extreme |= extreme.keys()
        mean = weighted_mean(changes, {s: rows[s] for s in changes if s not in extreme})
        return self._distilled(mean, list((extreme | bad).values()))

    def _distilled(self, change: State, bad: list[State]) -> State:
        if not bad:
            return change
        teachers = torch.stack([infer(self._moved(each), self.public) for each in bad])
        student = self._moved(change).eval()
        optimizer = Adam(student, self.settings.server_rate)
        for _ in range(self.settings.distil_steps):
            negative_distillation(student(self.public), teachers.to(self.public)).backward()
            optimizer.step()
        return weighted_change(self.sent, state_of(student), 1)

    def _moved(self, change: State) -> Network:
        self.network.load_state_dict(apply_mean_change(self.sent, change, 1))
        return self.network
