"""The optimiser and its step size, for whoever takes the steps: a site or the server."""

import math

import torch
from torch import nn

from fedsift.config.schema import Config


def learning_rate(config: Config, round: int) -> float:
    rate = config.trainer.learning_rate
    if config.trainer.schedule == "cosine":
        rate *= (1 + math.cos(math.pi * (round - 1) / config.rounds)) / 2
    return rate


def optimizer_for(network: nn.Module, config: Config, round: int) -> torch.optim.Optimizer:
    rate = learning_rate(config, round)
    momentum, decay = config.trainer.momentum, config.trainer.weight_decay
    if config.trainer.optimizer == "adam":
        return torch.optim.Adam(network.parameters(), rate, (momentum, 0.999), weight_decay=decay)
    return torch.optim.SGD(network.parameters(), rate, momentum, weight_decay=decay)
