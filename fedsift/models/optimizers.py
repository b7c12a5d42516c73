"""The optimiser and its step size, for whoever takes the steps: a site or the server.

The steps are torch's own functions. Its ``Optimizer`` classes would import its compiler, which
costs every process 1.2 to 1.8 s, and would add a quarter to the training of a small site.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

if TYPE_CHECKING:
    from fedsift.config.schema import Config


class Optimizer(ABC):
    def __init__(
        self, network: nn.Module, rate: float, momentum: float = 0.9, decay: float = 0.0
    ) -> None:
        self.rate, self._momentum, self._decay = rate, momentum, decay
        self._weights: list[Tensor] = list(network.parameters())
        self.state: list[dict[str, Tensor]] = [{} for _ in self._weights]

    @torch.no_grad()
    def step(self) -> None:
        """Move the weights that have a gradient, and clear it."""
        moving = [
            (weight, weight.grad, state)
            for weight, state in zip(self._weights, self.state, strict=True)
            if weight.grad is not None
        ]
        if moving:
            self._move(*map(list, zip(*moving, strict=True)))
        for weight in self._weights:
            weight.grad = None

    @abstractmethod
    def _move(
        self, weights: list[Tensor], gradients: list[Tensor], state: list[dict[str, Tensor]]
    ) -> None: ...


class Sgd(Optimizer):
    def _move(
        self, weights: list[Tensor], gradients: list[Tensor], state: list[dict[str, Tensor]]
    ) -> None:
        # The fused step refuses a mix of weights that have moved before and that have not.
        for weight, each in zip(weights, state, strict=True):
            if self._momentum and not each:
                each["velocity"] = torch.zeros_like(weight)
        sgd(
            weights,
            gradients,
            [each.get("velocity") for each in state],
            lr=self.rate,
            momentum=self._momentum,
            weight_decay=self._decay,
            dampening=0.0,
            nesterov=False,
            maximize=False,
            fused=True,
        )


class Adam(Optimizer):
    def _move(
        self, weights: list[Tensor], gradients: list[Tensor], state: list[dict[str, Tensor]]
    ) -> None:
        for weight, each in zip(weights, state, strict=True):
            if not each:
                each["mean"], each["square"] = torch.zeros_like(weight), torch.zeros_like(weight)
                each["steps"] = weight.new_zeros((), dtype=torch.float32)
        adam(
            weights,
            gradients,
            exp_avgs=[each["mean"] for each in state],
            exp_avg_sqs=[each["square"] for each in state],
            max_exp_avg_sqs=[],
            state_steps=[each["steps"] for each in state],
            lr=self.rate,
            beta1=self._momentum,
            beta2=0.999,
            eps=1e-8,
            weight_decay=self._decay,
            amsgrad=False,
            fused=True,
            maximize=False,
        )


def learning_rate(config: Config, round: int) -> float:
    rate = config.trainer.learning_rate
    if config.trainer.schedule == "cosine":
        rate *= (1 + math.cos(math.pi * (round - 1) / config.rounds)) / 2
    return rate


def optimizer_for(network: nn.Module, config: Config, round: int) -> Optimizer:
    settings = config.trainer
    kind = Adam if settings.optimizer == "adam" else Sgd
    return kind(network, learning_rate(config, round), settings.momentum, settings.weight_decay)
