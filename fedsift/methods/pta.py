"""PTA: propagation, then training adaptively (Dong et al., WWW 2021).

A decoupled graph network amounts to propagating labels and then training an MLP on them. PTA does
that directly. A is the adjacency matrix, and the diagonal D holds the degrees of A + I.

1. Propagate the given labels y₀ into soft labels y, by ``trainer.steps`` steps of `Diffusion`.
   After each step, a labelled node is reset to its label (``clamp``):

       y ← (1 − a) Ây + a y₀        Â = D^(−½)(A + I)D^(−½), with the teleport probability a

2. Train a plain network, whose softmax output is f, on `adaptive_loss`. It weights each soft label
   by how much the network has come to believe it:

       −Σ_j y_j · stopgrad(f_j)^γ · log f_j        γ = ln(1 + epoch / ε)

3. Predict by the same diffusion, applied to f, and without that reset.
"""

import math
from typing import Literal

import numpy as np
from scipy import sparse
from torch import Tensor

from fedsift.core.arrays import FloatArray

Form = Literal["adaptive", "static", "dynamic"]

_EPSILON = 100  # ε, in epochs


class Diffusion:
    """Personalised PageRank on a graph, whose nodes may be part of a larger graph.

    Args:
        weights: n × n, A.
        teleport: a, the share of the starting values that each step restores.
        leak: n, the weight of each node's edges to the rest of the larger graph.

    Attributes:
        scale: n × 1, the diagonal of D^(−½).
        matrix: n × n, Â.
    """

    def __init__(
        self, weights: sparse.csr_array, teleport: float = 0.1, leak: FloatArray | float = 0.0
    ) -> None:
        self.teleport = teleport
        degrees = weights.sum(1) + leak + 1
        self.scale = (degrees**-0.5)[:, None]
        with_self_loops = weights + sparse.eye_array(weights.shape[0])
        self.matrix = sparse.csr_array(with_self_loops * self.scale * self.scale.T)

    def run(self, start: FloatArray, steps: int = 10, clamp: bool = False) -> FloatArray:
        """Return the n × C values after this many calls of `step`, with no inflow."""
        values = start
        for _ in range(steps):
            values = self.step(values, start, clamp)
        return values

    def step(
        self,
        values: FloatArray,
        start: FloatArray,
        clamp: bool = False,
        inflow: FloatArray | None = None,
    ) -> FloatArray:
        """Return (1 − a) Ây + a y₀.

        Args:
            values: n × C, y.
            start: n × C, y₀.
            clamp: Whether to reset Ây to y₀ in the rows that started with a label.
            inflow: n × C, Σ_j A_ij · scale_j · y_j over the neighbours j outside this graph.
        """
        propagated = self.matrix @ values
        if inflow is not None:
            propagated += self.scale * inflow
        if clamp:
            is_labelled = start.any(1, keepdims=True)
            propagated = np.where(is_labelled, start, propagated)
        return np.asarray((1 - self.teleport) * propagated + self.teleport * start)


def adaptive_loss(logits: Tensor, soft: Tensor, gamma: float) -> Tensor:
    """Return the mean over rows of −Σ_j y_j · stopgrad(f_j)^γ · log f_j.

    Args:
        logits: m × C, whose softmax is f.
        soft: m × C, the propagated labels y.
        gamma: γ, from `weight_exponent`.
    """
    log_probabilities = logits.log_softmax(1)
    label_weights = (gamma * log_probabilities.detach()).exp()  # f^γ
    return -(soft * label_weights * log_probabilities).sum(1).mean()


def weight_exponent(form: Form, epoch: int) -> float:
    """Return γ for an epoch, counted from 0.

    The paper calls the static form PTS, the dynamic form PTD, and the adaptive form PTA.
    """
    if form == "static":
        return 0.0
    if form == "dynamic":
        return 1.0
    return math.log1p(epoch / _EPSILON)
