"""PTA: propagation, then training adaptively (Dong et al., WWW 2021).

Labels are diffused over the graph, and a plain network is trained on the result. It weights each
soft label y by f^γ, where f is its own probability for that class and γ grows with the epochs.
"""

import math
from typing import Literal

import numpy as np
from scipy import sparse
from torch import Tensor

from fedsift.methods.neighbours import Array

Form = Literal["adaptive", "static", "dynamic"]

PACE = 100  # ε, in epochs


class Diffusion:
    """Personalised PageRank under Â = D^(−½)(A + I)D^(−½).

    The nodes may be part of a larger graph. ``leak`` (n) is the weight of each one's edges to
    the rest, and a step's ``inflow`` is Σ_j A_ij · scale_j · y_j over the far ends j.
    """

    def __init__(
        self, weights: sparse.csr_array, teleport: float = 0.1, leak: Array | float = 0.0
    ) -> None:
        self.teleport = teleport
        self.scale = ((weights.sum(1) + leak + 1) ** -0.5)[:, None]
        looped = weights + sparse.eye_array(weights.shape[0])
        self.matrix = sparse.csr_array(looped * self.scale * self.scale.T)

    def step(
        self, values: Array, start: Array, clamp: bool = False, inflow: Array | None = None
    ) -> Array:
        """Return the next n × C values. ``clamp`` resets the rows that started with a label."""
        moved = self.matrix @ values
        if inflow is not None:
            moved += self.scale * inflow
        if clamp:
            moved = np.where(start.any(1, keepdims=True), start, moved)
        return np.asarray((1 - self.teleport) * moved + self.teleport * start)

    def run(self, start: Array, steps: int = 10, clamp: bool = False) -> Array:
        values = start
        for _ in range(steps):
            values = self.step(values, start, clamp)
        return values


def exponent(form: Form, epoch: int) -> float:
    """Return γ, for epochs counted from 0."""
    return {"adaptive": math.log1p(epoch / PACE), "static": 0.0, "dynamic": 1.0}[form]


def adaptive_loss(logits: Tensor, soft: Tensor, gamma: float) -> Tensor:
    """Return the mean over rows of −Σ_j y_j · stopgrad(f_j)^γ · log f_j."""
    logs = logits.log_softmax(1)
    return -(soft * (gamma * logs.detach()).exp() * logs).sum(1).mean()
