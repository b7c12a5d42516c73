"""One site, as a strategy's `Role` sees it."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fedsift.data import evidence
from fedsift.data.site_data import SiteData
from fedsift.methods.audit import audit
from fedsift.models.network import State, infer, state_of
from fedsift.seeds import generator
from fedsift.store.audit_file import write_audit
from fedsift.store.site_folder import SiteFolder

if TYPE_CHECKING:
    from fedsift.client.node import Visit


class Site:
    """A site for the length of one request.

    Whatever it must keep goes to its folder, because the next request may reach another worker.
    """

    def __init__(self, data: SiteData, folder: SiteFolder, visit: Visit) -> None:
        self.name = data.name
        self._data = data
        self._folder = folder
        self._visit = visit

    @cached_property
    def state(self) -> State:
        """What `remember` has stored."""
        return self._folder.load_state()

    def remember(self, tensors: State) -> None:
        self.state.update(tensors)
        self._folder.save_state(self.state)

    @cached_property
    def given(self) -> Tensor:
        """The given labels, which never change; ``NO_LABEL`` for a row without a single one."""
        return torch.from_numpy(evidence.single_labels(self._data.evidence))

    @property
    def labels(self) -> Tensor:
        """The labels that training uses: the given ones, until `relabel` replaces them."""
        return self.state.get("labels", self.given)

    def relabel(self, labels: Tensor) -> None:
        self.remember({"labels": labels.clone()})

    @property
    def memberships(self) -> Tensor:
        """n × C weights from the current labels, and from the evidence where there is none."""
        labels, given = self.labels.numpy(), self._data.evidence
        single = (labels != evidence.NO_LABEL)[:, None]
        current = np.where(single, evidence.from_labels(labels, given.shape[1]), given)
        return torch.from_numpy(evidence.memberships(current))

    @property
    def initial_weights(self) -> State:
        return self._visit.node.initial_weights

    def outputs(self, weights: State) -> Tensor:
        """Return a network's outputs for every row."""
        return infer(self._visit.node.network_with(weights), self._rows)

    def train(self, weights: State) -> tuple[State, dict[str, Any]]:
        """Run the trainer from these weights. Return the new ones, and its rows and loss."""
        node = self._visit.node
        network = node.network_with(weights)
        rng = generator(node.config.seed, "train", self.name, self._visit.request.round)
        figures = self._visit.trainer.fit(network, self._rows, self.memberships, rng)
        return state_of(network), figures

    def audit(
        self, scores: Tensor, counts: list[int] | None, has_priors: bool, proven: bool
    ) -> dict[str, Any]:
        """Write audit.csv, and return totals. The arguments are those of `methods.audit.audit`."""
        verdicts = audit(scores, torch.tensor(self._data.evidence), counts, has_priors, proven)
        write_audit(self._folder.audit_path, self._data, self._visit.node.card.classes, verdicts)
        return verdicts.totals()

    @cached_property
    def _rows(self) -> Tensor:
        # Rows from Ray's object store are read-only, which tensors do not allow.
        return torch.from_numpy(np.require(self._data.features, requirements="W"))
