"""A network factory: it is told the shape of a row, and how many outputs to give."""

import math

from torch import nn


def two_layers(input_shape, outputs):
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(input_shape), 128),
        nn.BatchNorm1d(128),
        nn.ReLU(),
        nn.Linear(128, outputs),
    )
