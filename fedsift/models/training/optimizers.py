"""The optimiser and its step size, for whoever takes the steps: a site or the server.

SGD and Adam are torch's own functions. Its ``Optimizer`` classes would import its compiler, which
costs every process 1.2 to 1.8 s, and would add a quarter to the training of a small site.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm
from torch.optim.adam import adam
from torch.optim.sgd import sgd
from typing_extensions import override

if TYPE_CHECKING:
    from fedsift.config.schema import Config

WeightState = dict[str, Tensor]
"""What an optimiser remembers of one weight. Checkpoints store these keys."""

_sgd = partial(sgd, dampening=0.0, nesterov=False, maximize=False)
_adam = partial(adam, beta2=0.999, eps=1e-8, amsgrad=False, maximize=False)

_NEWTON_SCHULZ = 3.4445, -4.775, 2.0315  # Jordan's, which make small singular values grow fastest
_NEWTON_SCHULZ_STEPS = 5


def optimizer_for(
    network: nn.Module, config: "Config", round: int, stacked: bool = False
) -> "Optimizer":
    """Return a new optimiser with the run's settings for this round. ``stacked`` is for cohorts."""
    settings = config.trainer
    classes: dict[str, Callable[..., Optimizer]] = {"sgd": Sgd, "adam": Adam, "muon": Muon}
    optimizer = classes[settings.optimizer](
        network,
        lr=learning_rate(config, round),
        momentum=settings.momentum,
        decay=settings.weight_decay,
        max_gradient=settings.max_gradient,
        stacked=stacked,
    )
    if isinstance(optimizer, Muon) and config.precision == "mixed":
        optimizer.precision = torch.bfloat16
    return optimizer


def learning_rate(config: "Config", round: int) -> float:
    """Return the learning rate of a round, counted from 1, under ``trainer.schedule``."""
    settings = config.trainer
    rate = settings.learning_rate
    if settings.schedule == "cosine":
        rate *= (1 + math.cos(math.pi * (round - 1) / config.rounds)) / 2
    elif settings.schedule == "exponential":
        rate *= settings.rate_decay ** (round - 1)
    return rate


class Optimizer(ABC):
    """The part that all optimisers share: collecting, clipping and clearing the gradients.

    Args:
        network: Its parameters are trained.
        lr: The learning rate.
        momentum: For Adam, this is β₁.
        decay: The weight decay.
        max_gradient: The norm to which the whole gradient is clipped, if any.
        stacked: Whether the weights are a cohort's, with a first dimension for its sites.

    Attributes:
        state: One for each parameter, which is empty before that one's first step.
    """

    def __init__(
        self,
        network: nn.Module,
        lr: float,
        momentum: float = 0.9,
        decay: float = 0.0,
        max_gradient: float | None = None,
        stacked: bool = False,
    ) -> None:
        self._momentum = momentum
        self._max_gradient = max_gradient
        self._stacked = stacked
        self._weights = list(network.parameters())
        self.state: list[WeightState] = [{} for _ in self._weights]
        # In half precision a small step would be rounded away, and Adam would divide by zero. So
        # such a weight has a float32 master copy, which takes the steps. Any other is its own.
        self._masters = [_in_single_precision(weight) for weight in self._weights]
        fused = all(_suits_fused_step(master) for master in self._masters)
        self._options: dict[str, Any] = {"lr": lr, "weight_decay": decay, "fused": fused}

    @torch.no_grad()
    def step(self) -> None:
        """Update the weights that have a gradient, and clear it."""
        masters = []
        grads = []
        states = []
        for weight, master, state in zip(self._weights, self._masters, self.state, strict=True):
            grad = weight.grad
            if grad is None:
                continue
            if grad.is_sparse or master is not weight:
                grad = grad.to_dense().to(master.dtype)
            masters.append(master)
            grads.append(grad)
            states.append(state)

        if masters:
            if self._max_gradient:
                self._clip(grads, self._max_gradient)
            self._update(masters, grads, states)

        for weight, master in zip(self._weights, self._masters, strict=True):
            weight.grad = None
            if master is not weight:
                weight.copy_(master)

    def _clip(self, grads: list[Tensor], max_norm: float) -> None:
        """Clip as `clip_grad_norm_` does, but faster, and separately for each site of a cohort."""
        site_count = len(grads[0]) if self._stacked else 1
        norms = torch.stack([vector_norm(grad.reshape(site_count, -1), dim=1) for grad in grads], 1)
        factors = (max_norm / (vector_norm(norms, dim=1) + 1e-6)).clamp_(max=1)
        needs_scaling = factors.is_cuda or factors.min() < 1  # to look would wait for a GPU
        if not needs_scaling:
            return
        for grad in grads:
            if self._stacked:
                grad.mul_(factors.view(-1, *[1] * (grad.ndim - 1)))
            else:
                grad.mul_(factors[0])

    @abstractmethod
    def _update(
        self, weights: list[Tensor], grads: list[Tensor], states: list[WeightState]
    ) -> None:
        """Update these weights and their states in place."""


def _in_single_precision(weight: Tensor) -> Tensor:
    return weight if weight.itemsize >= torch.float32.itemsize else weight.detach().float()


def _suits_fused_step(weight: Tensor) -> bool:
    """Say whether the fused kernels can step a weight. They take only contiguous real numbers."""
    return weight.is_floating_point() and weight.is_contiguous()


class Sgd(Optimizer):
    """Stochastic gradient descent with momentum, as in `torch.optim.SGD`."""

    @override
    def _update(
        self, weights: list[Tensor], grads: list[Tensor], states: list[WeightState]
    ) -> None:
        # The fused step refuses a mix of weights that have moved before and that have not.
        for weight, state in zip(weights, states, strict=True):
            if self._momentum and not state:
                state["velocity"] = torch.zeros_like(weight)
        velocities = [state.get("velocity") for state in states]
        _sgd(weights, grads, velocities, momentum=self._momentum, **self._options)


class Adam(Optimizer):
    """Adam, as in `torch.optim.Adam`: weight decay is added to the gradient."""

    @override
    def _update(
        self, weights: list[Tensor], grads: list[Tensor], states: list[WeightState]
    ) -> None:
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state["mean"] = torch.zeros_like(weight)
                state["square"] = torch.zeros_like(weight)
                state["steps"] = weight.new_zeros((), dtype=torch.float32)
        means = [state["mean"] for state in states]
        squares = [state["square"] for state in states]
        steps = [state["steps"] for state in states]
        _adam(weights, grads, means, squares, [], steps, beta1=self._momentum, **self._options)


class Muon(Optimizer):
    """Nesterov's momentum, with each hidden layer's step made orthogonal (Jordan et al., 2024).

    All directions of a layer then move equally fast, which pays where there are few steps. Vectors
    and classifiers take the plain step. Unlike ``torch.optim.Muon``, this takes convolutions, as
    matrices with a row for each output channel.

    Attributes:
        precision: The type in which steps are made orthogonal.
    """

    precision = torch.float32

    @override
    def _update(
        self, weights: list[Tensor], grads: list[Tensor], states: list[WeightState]
    ) -> None:
        rate = self._options["lr"]
        # The classifier is the last matrix, and a twin network's has the same shape.
        matrix_shapes = [weight.shape for weight in self._masters if _is_matrix(weight)]
        for weight, grad, state in zip(weights, grads, states, strict=True):
            if not state:
                state["velocity"] = torch.zeros_like(weight)
            velocity = state["velocity"].mul_(self._momentum).add_(grad)
            step = grad.add(velocity, alpha=self._momentum)
            if _is_matrix(weight) and weight.shape != matrix_shapes[-1]:
                step = orthogonalised(step.flatten(1).to(self.precision)).view_as(weight)
            weight.mul_(1 - rate * self._options["weight_decay"]).sub_(step, alpha=rate)


def _is_matrix(weight: Tensor) -> bool:
    """Say whether a weight is a real matrix. A layer with one output, such as a gate, is not."""
    return weight.ndim > 1 and len(weight) > 1 and weight.is_floating_point()


def orthogonalised(matrix: Tensor) -> Tensor:
    """Return UVᵀ of the matrix's singular value decomposition, roughly.

    Newton–Schulz steps X ← aX + b(XXᵀ)X + c(XXᵀ)²X take the singular values to between 0.7 and 1.2.
    A tall matrix is scaled up, so that its rows have unit length as those of a wide one do.
    """
    rows, columns = matrix.shape
    if rows > columns:
        return orthogonalised(matrix.T).T.contiguous() * math.sqrt(rows / columns)
    a, b, c = _NEWTON_SCHULZ
    matrix = matrix / vector_norm(matrix).clamp(min=1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(gram.addmm(gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix
