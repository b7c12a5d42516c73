"""One site, as a strategy's `Role` and a trainer see it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from fedsift.data import evidence
from fedsift.data.site_data import SiteData
from fedsift.methods.audit import Verdicts
from fedsift.methods.neighbours import Array
from fedsift.models.device import seeded, where_it_fits
from fedsift.models.network import Network, State, infer, state_of
from fedsift.seeds import generator
from fedsift.store.site_folder import SiteFolder

if TYPE_CHECKING:
    from fedsift.client.node import Visit
    from fedsift.client.trainers.base import Loss
    from fedsift.strategies.base import Role

T = TypeVar("T")

_NEGLIGIBLE = 1e-12  # a weight whose square root and its gradient float32 can still hold


def _shared(array: Array) -> Tensor:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that it is read-only
        return torch.from_numpy(array)


class Site:
    """A site for the length of one request.

    Whatever it must keep goes to its folder, because the next request may reach another worker.
    """

    def __init__(
        self, data: SiteData, folder: SiteFolder, visit: Visit, versions: Sequence[int]
    ) -> None:
        """``versions`` are those of its state that the server needs; it goes on from the first."""
        self.whole = data  # with the rows that are only audited; all else here is without them
        data = data.training()
        self.name = data.name
        self.fixed = data.fixed
        self.graph = data.graph
        self.evidence = data.training_evidence()
        self.trainer = visit.trainer(data.name)
        self._data = data
        self._folder = folder
        self._visit = visit
        self._versions = versions
        self._changed = False

    @cached_property
    def state(self) -> State:
        """What `remember` has stored."""
        return self._folder.load_state(self._versions[0])

    def remember(self, tensors: State) -> None:
        self.state.update(tensors)
        self._changed = True

    def save(self, version: int) -> bool:
        """Write the state if it has changed, once the request has been served. Say if it had."""
        if self._changed:
            self._folder.save_state(self.state, version, self._versions)
        return self._changed

    def resident(self, key: str, make: Callable[[], T], version: object = None) -> T:
        """Return a value that follows from the data alone, or from it and ``version``.

        It stays in the node's memory, and any other node would make the same.
        """
        kept = self._visit.node.resident.setdefault(self.name, {})
        if key not in kept or kept[key][0] != version:
            kept[key] = version, make()
        value: T = kept[key][1]
        return value

    @property
    def rows(self) -> Tensor:
        """Never write to them: under Ray, all workers of a machine share their memory."""
        return self.resident("rows", lambda: _shared(self._data.features))

    @property
    def placed_rows(self) -> Tensor:
        """The rows on the device. They stay on a GPU while it has room to spare."""
        return self.resident("placed", lambda: where_it_fits(self.rows, self.trainer.device))

    def flat_rows(self) -> Array:
        """Return the rows as n × d numbers."""
        flat = self._data.features.reshape(len(self.evidence), -1)
        return flat / np.float32(255) if flat.dtype == np.uint8 else flat

    @property
    def given(self) -> Tensor:
        """The given labels, which never change; ``NO_LABEL`` for a row without a single one."""
        return self.resident(
            "given", lambda: torch.from_numpy(evidence.single_labels(self.evidence))
        )

    @property
    def labels(self) -> Tensor:
        """The labels that training uses: the given ones, until `relabel` replaces them."""
        return self.state.get("labels", self.given)

    def relabel(self, labels: Tensor) -> None:
        self.remember({"labels": labels.clone()})

    def hard_memberships(self) -> Array:
        """Return n × C weights from the current labels, and from the evidence where it has none."""
        if "labels" not in self.state:
            return evidence.memberships(self.evidence)
        labels = self.labels.numpy()
        single = (labels != evidence.NO_LABEL)[:, None]
        current = evidence.from_labels(labels, self.evidence.shape[1])
        return evidence.memberships(np.where(single, current, self.evidence))

    @property
    def memberships(self) -> Tensor:
        """The same, with the trainer's soft labels for the rows without a single label."""
        hard = torch.from_numpy(self.hard_memberships())
        if "soft" not in self.state:
            return hard
        return hard.where((self.labels != evidence.NO_LABEL)[:, None], self.state["soft"])

    def infer_labels(self, role: Role) -> None:
        """Have the trainer bring its soft labels up to date."""
        if (inferred := self.trainer.soft_labels(self, role)) is not None:
            soft = torch.from_numpy(np.where(inferred > _NEGLIGIBLE, inferred, 0)).float()
            if "soft" not in self.state or not soft.equal(self.state["soft"]):
                self.remember({"soft": soft.contiguous()})

    @property
    def initial_weights(self) -> State:
        return self._visit.node.initial_weights

    def network(self, weights: State) -> Network:
        """Return the node's network, holding these weights until the next call."""
        return self._visit.node.network_with(weights)

    def outputs(self, weights: State) -> Tensor:
        """Return a network's outputs for every row."""
        return self.trainer.outputs(self.network(weights), self)

    def embeddings(self, weights: State) -> Tensor:
        return infer(self.network(weights), self.placed_rows, "embedding")

    def train(self, weights: State, loss: Loss | None = None) -> tuple[State, dict[str, Any]]:
        """Run the trainer from these weights. Return the new ones, and its rows and loss."""
        network = self.network(weights)
        figures = self.fit(network, loss)
        return state_of(network), figures

    def fit(self, network: Network, loss: Loss | None = None, step: bool = True) -> dict[str, Any]:
        """Run `Trainer.fit` with this round's random draws, on the trainer's loss or another."""
        with seeded(self.rng("dropout"), self.trainer.device):
            return self.trainer.fit(network, self, self.rng(), loss or self.trainer.loss, step)

    def rng(self, purpose: str = "train") -> np.random.Generator:
        """Return the site's generator for this round, from its start."""
        seed, round = self._visit.node.config.seed, self._visit.request.round
        return generator(seed, purpose, self.name, round)

    def stopping_figures(self, weights: State) -> dict[str, float]:
        """Score these weights on the labels that are set aside to decide when to stop, if any."""
        held = self._data.stopping
        if held is None or not (held := held & evidence.is_informative(self._data.evidence)).any():
            return {}
        opinion = self.outputs(weights).softmax(1).numpy()
        predicted = self.trainer.predict(self, lambda: opinion)
        shares = (opinion if predicted is None else predicted)[held]
        allowed = self._data.evidence[held]
        return {
            "stopping_rows": len(shares),
            "stopping_right": int(allowed[np.arange(len(shares)), shares.argmax(1)].sum()),
            "stopping_loss": float(-np.log((shares * allowed).sum(1) + _NEGLIGIBLE).sum()),
        }

    def publish(self, verdicts: Verdicts) -> None:
        """Write the site's audit, its page and its corrected table."""
        self._folder.write_verdicts(self.whole, self._visit.node.card.classes, verdicts)
