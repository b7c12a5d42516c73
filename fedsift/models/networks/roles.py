"""A network's tensors by identity and role, and the form in which they travel.

Strategies, masks, noise and checkpoints see only *weights*: each tensor once, whatever number of
names it has, as dense and finite numbers in at least single precision. `Layout` converts between
those and the network's own ``state_dict``, so no other code needs to know what a network holds.
"""

from collections.abc import Collection, Iterable, Mapping
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn

from fedsift.core.tensors import Tensors, bytes_of

# Travels in place of an infinity or NaN that a tensor starts with, such as a running maximum's.
# It is as good as zero in a sum, and unlike zero it is not a value that training arrives at.
_UNSET = 2.0**-30


class Role(Enum):
    """What training does to a tensor, which decides whether the sites share it."""

    TRAINED = "a parameter that the optimiser moves"
    STATISTIC = "anything else that training writes to, such as BatchNorm's running mean"
    FROZEN = "a parameter that training leaves alone"
    CONSTANT = "a buffer that training leaves alone"


def is_storable(value: object) -> bool:
    """Say whether an entry of a ``state_dict`` is a tensor with plain values."""
    return isinstance(value, Tensor) and not (nn.parameter.is_lazy(value) or value.is_quantized)


def widened(tensor: Tensor) -> Tensor:
    """Return the tensor dense, real and in at least single precision. Most are so already.

    A complex tensor gains a last dimension of two. Integers and booleans keep their type.
    """
    if tensor.dtype == torch.float32 and tensor.layout == torch.strided:
        return tensor
    tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if tensor.is_floating_point() and tensor.itemsize < torch.float32.itemsize:
        return tensor.float()
    return tensor


def same_bits(first: Tensor, second: Tensor) -> bool:
    """Say whether two tensors are identical. Unlike in `torch.equal`, NaN equals itself."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    return torch.equal(bytes_of(first), bytes_of(second))


class Layout:
    """The names, types and roles of a network's tensors.

    Args:
        network: The network as it was built, before any training.
        fixed: The names of the tensors that training leaves alone, which `models.training.trial`
            finds. Without a trial, those are the parameters that need no gradient.

    Attributes:
        roles: Each tensor's role, under the first of its names, in the ``state_dict``'s order.
        shared: The names of the trained tensors and the statistics, which travel in each round.
        fixed: The names of the frozen and constant tensors, which do not.
        is_plain: Whether the shared weights are the whole ``state_dict``, with no conversion.
    """

    def __init__(self, network: nn.Module, fixed: Collection[str] | None = None) -> None:
        # A subclass's `named_parameters` may leave the frozen ones out.
        parameters = dict(nn.Module.named_parameters(network))
        parameter_ids = {id(parameter) for parameter in parameters.values()}
        if fixed is None:
            fixed = {name for name, parameter in parameters.items() if not parameter.requires_grad}
        self.roles: dict[str, Role] = {}
        self.is_plain = True
        self._first_names: dict[str, str] = {}  # from every name of a tensor to its first
        self._dtypes: dict[str, torch.dtype] = {}
        self._not_finite: Tensors = {}  # the starting values of shared tensors with inf or NaN

        names_by_id: dict[int, str] = {}
        state = network.state_dict(keep_vars=True)
        for name, tensor in state.items():
            if not is_storable(tensor):
                continue
            first_name = names_by_id.setdefault(id(tensor), name)
            self._first_names[name] = first_name
            if first_name == name:
                self._add(name, tensor, id(tensor) in parameter_ids, name in fixed)
            else:  # a tied tensor
                self.is_plain = False
        self.shared = self.named(Role.TRAINED, Role.STATISTIC)
        self.fixed = self.named(Role.FROZEN, Role.CONSTANT)

    def _add(self, name: str, tensor: Tensor, is_parameter: bool, is_fixed: bool) -> None:
        """Record a tensor's role, and what it takes to restore the tensor from its weight."""
        self.roles[name] = _role(tensor, is_parameter, is_fixed)
        self._dtypes[name] = tensor.dtype
        start = widened(tensor.detach())
        if not is_fixed and not start.sum().isfinite():
            self._not_finite[name] = start.clone()
        if is_fixed or name in self._not_finite or start.dtype != tensor.dtype:
            self.is_plain = False

    def named(self, *roles: Role) -> list[str]:
        """Return the names of the tensors that have any of these roles."""
        return [name for name, role in self.roles.items() if role in roles]

    def parameters_in(self, weights: Mapping[str, Tensor]) -> list[str]:
        """Return the names of those weights that an optimiser on the server keeps a state for.

        A stored checkpoint may have frozen parameters among its weights, and a state for each.
        """
        return [name for name in self.named(Role.TRAINED, Role.FROZEN) if name in weights]

    def to_weights(self, state: Mapping[str, Any], names: Iterable[str]) -> Tensors:
        """Return these tensors of a ``state_dict`` as weights. They may share its memory."""
        weights = {name: widened(state[name]) for name in names}
        for name in self._not_finite.keys() & weights.keys():
            weight = weights[name]
            started_unset = ~self._not_finite[name].isfinite().to(weight.device)
            weights[name] = weight.masked_fill(started_unset & ~weight.isfinite(), _UNSET)
        return weights

    def to_state(self, weights: Mapping[str, Tensor]) -> Tensors:
        """Undo `to_weights`: return every tensor in its own type, under each of its names."""
        tensors = {name: self._restored(name, weights[name]) for name in self.roles}
        return {name: tensors[first] for name, first in self._first_names.items()}

    def _restored(self, name: str, weight: Tensor) -> Tensor:
        dtype = self._dtypes[name]
        if name in self._not_finite:
            start = self._not_finite[name].to(weight)
            weight = torch.where(weight == _UNSET, start, weight)
        if dtype.is_complex:
            weight = torch.view_as_complex(weight.contiguous())
        return weight if weight.dtype == dtype else weight.to(dtype)


def _role(tensor: Tensor, is_parameter: bool, is_fixed: bool) -> Role:
    if is_fixed:
        return Role.FROZEN if is_parameter else Role.CONSTANT
    return Role.TRAINED if is_parameter and tensor.requires_grad else Role.STATISTIC


def complete_state(network: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Add to a state what a file of dense tensors cannot hold, as a hook of ``load_state_dict``.

    A sparse buffer becomes sparse again. An entry that is no tensor stays as it was built.
    """
    for name, value in network.state_dict(prefix=prefix, keep_vars=True).items():
        if not is_storable(value):
            state[name] = value
        elif value.layout != torch.strided and name in state:
            state[name] = state[name].to_sparse(layout=value.layout)


def unsaved_buffers(network: nn.Module) -> Tensors:
    """Return the buffers that were registered with ``persistent=False``."""
    saved = network.state_dict(keep_vars=True)
    return {name: buffer for name, buffer in network.named_buffers() if name not in saved}
