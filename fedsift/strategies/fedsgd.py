"""FedSGD (McMahan et al., AISTATS 2017): sites send gradients, and the server takes the step.

A round is one step on all rows, so sites cannot drift apart however much they differ. That suits
graphs, whose communities hold few classes each. The price is one exchange for each epoch.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

import torch

from fedsift.config.schema import Config
from fedsift.data.traits import Traits
from fedsift.errors import InputError
from fedsift.messages.courier import Courier
from fedsift.methods.averaging import apply_mean_change, weighted_change
from fedsift.models.backbones import BACKBONES
from fedsift.models.card import ModelCard
from fedsift.models.network import Network, State, state_of
from fedsift.models.optimizers import learning_rate, optimizer_for
from fedsift.strategies.fedavg import FedAvg, FedAvgRole

if TYPE_CHECKING:
    from fedsift.client.site import Site


class FedSgdRole(FedAvgRole):
    def update(self, site: Site) -> tuple[State, dict[str, Any]]:
        """Return the gradient for each parameter, and the change to each buffer."""
        network = site.network(self.weights)
        figures = site.fit(network, step=False)
        buffers = {name: buffer.cpu() for name, buffer in network.named_buffers()}
        update = weighted_change({n: self.weights[n] for n in buffers}, buffers, figures["rows"])
        for name, parameter in network.named_parameters():
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            update[name] = gradient.cpu() * figures["rows"]
        return update, figures


class FedSgd(FedAvg):
    """Average the sites' gradients, and take one step on the server."""

    role = FedSgdRole
    memory = ("optimizer.kept",)
    defaults: ClassVar[dict[str, dict[str, Any]]] = {
        name: {"rounds": 200, "trainer.optimizer": "adam", "trainer.learning-rate": 0.01}
        for name in BACKBONES
    }

    def __init__(self, config: Config, card: ModelCard, courier: Courier) -> None:
        super().__init__(config, card, courier)
        self._network = Network(card.architecture)
        self.optimizer = optimizer_for(self._network, config, round=1)

    @classmethod
    def check(cls, config: Config, traits: Traits) -> None:
        if config.trainer.epochs != 1:
            raise InputError("trainer.epochs must be 1 under fedsgd, where a round is one step.")

    def updated(self, round: int, summed: State, rows: int) -> State:
        buffers = {name: self.sent[name] for name, _ in self._network.named_buffers()}
        self._network.load_state_dict(self.sent | apply_mean_change(buffers, summed, rows))
        for name, parameter in self._network.named_parameters():
            parameter.grad = (summed[name] / rows).float()
        self.optimizer.rate = learning_rate(self.config, round)
        self.optimizer.step()
        return state_of(self._network)
