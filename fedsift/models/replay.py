"""Replay a backbone's training passes as CUDA graphs.

A step of ResNet-18 is some 400 kernels, and a fast GPU runs them sooner than Python can launch
them. A graph launches all those of a pass at once. They are the same kernels, so no bit changes.

A graph has fixed shapes and addresses. So each shape of batch has its own, and the weights must
change only in place, as they do under `Network.load` and the optimisers. All graphs of a backbone
share one pool of memory, so each forward pass must be followed by its one backward pass.
"""

import gc
from collections import Counter
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fedsift.core.tensors import joined, parted

EAGER_PASSES = 3  # of a shape, before it is recorded. They also let cuDNN choose its kernels.
MAX_RECORDINGS = 128


def _channels_last(gradient: Tensor) -> Tensor:
    """Its layout decides the kernels, and so must be the same with a graph and without."""
    return gradient.contiguous(memory_format=torch.channels_last)


class _Recording:
    """The graphs of both passes for one shape of batch, and the tensors that they use."""

    def __init__(self, backbone: nn.Module, rows: Tensor, gradient: Tensor, pool: Any) -> None:
        """Record the passes, which runs neither.

        Args:
            backbone: In training mode, and under the autocast that it is to run with.
            rows: A batch of this shape.
            gradient: The vector that is to receive the gradients of all weights.
            pool: The memory that the graphs share.
        """
        # These share the weights' memory, but not their place in autograd's graph.
        weights = {n: w.detach().requires_grad_() for n, w in backbone.named_parameters()}
        self.shapes = {name: weight.shape for name, weight in weights.items()}
        self.rows = rows.clone()
        self.gradient = gradient

        self.forward = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.forward, pool, capture_error_mode="thread_local"):
            maps = torch.func.functional_call(backbone, weights, (self.rows,))
        self.maps = maps.detach()
        self.maps_gradient = _channels_last(torch.zeros_like(self.maps))

        self.backward = torch.cuda.CUDAGraph()
        with (
            torch.autocast(rows.device.type, enabled=False),
            torch.cuda.graph(self.backward, pool, capture_error_mode="thread_local"),
        ):
            gradients = torch.autograd.grad(maps, list(weights.values()), self.maps_gradient)
            self.gradient.copy_(joined(gradients))


class _Replayed(torch.autograd.Function):
    """Returns copies, as the next replay overwrites a recording's tensors."""

    @staticmethod
    def forward(ctx: Any, recording: _Recording, rows: Tensor, *weights: Tensor) -> Tensor:
        ctx.recording = recording
        recording.rows.copy_(rows)
        recording.forward.replay()
        maps: Tensor = recording.maps.clone()
        return maps

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, maps_gradient: Tensor) -> tuple[Tensor | None, ...]:
        recording = ctx.recording
        recording.maps_gradient.copy_(maps_gradient)
        recording.backward.replay()
        gradients = parted(recording.gradient.clone(), recording.shapes)
        return None, None, *gradients.values()


class Replayer:
    """Runs one backbone, by its graphs for the shapes of batch that keep coming."""

    def __init__(self, backbone: nn.Module) -> None:
        gc.collect()  # to free an earlier run's graphs in the middle of a recording would spoil it
        self._weights = list(backbone.parameters())
        self._gradient = self._weights[0].new_zeros(sum(w.numel() for w in self._weights))
        self._pool = torch.cuda.graph_pool_handle()
        self._passes = Counter[torch.Size]()
        self._recordings: dict[torch.Size, _Recording] = {}

    def __call__(self, backbone: nn.Module, rows: Tensor) -> Tensor:
        """Return the backbone's feature maps for a batch of images."""
        shape = rows.shape
        self._passes[shape] += 1
        if self._passes[shape] == EAGER_PASSES + 1 and self._has_room():
            self._recordings[shape] = _Recording(backbone, rows, self._gradient, self._pool)
        if shape in self._recordings:
            return cast(Tensor, _Replayed.apply(self._recordings[shape], rows, *self._weights))
        maps = cast(Tensor, backbone(rows))
        maps.register_hook(_channels_last)
        return maps

    def _has_room(self) -> bool:
        """The pool is never freed, and may take as much again as the passes have taken so far."""
        free, whole = torch.cuda.mem_get_info()
        return free > whole / 2 and len(self._recordings) < MAX_RECORDINGS


_replayers = WeakKeyDictionary[nn.Module, Replayer]()


def replayer_of(backbone: nn.Module) -> Replayer:
    """Return a backbone's `Replayer`. It is kept apart, so that the backbone can be copied."""
    if backbone not in _replayers:
        _replayers[backbone] = Replayer(backbone)
    return _replayers[backbone]
