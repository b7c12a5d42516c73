"""A pretend CUDA device: tensors stay on the CPU, but carry a tag and must keep CUDA's rules.

The tag is on the storage, so views share it. Backward passes run unchecked, so what would make
them differ between runs is refused in the forward pass. It counts how often the host would wait
for a GPU.
"""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)

MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "is_set_to", "backward"}
MAY_MIX |= {"expand_as", "view_as", "reshape_as", "tensor_split", "_unsafe_view"}
PRODUCTS = {"matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "einsum", "linear", "addmm"}
# These add in any order unless PyTorch is told not to; the second kind in its backward pass.
ADDS = {"index_add", "index_add_", "scatter_add", "scatter_add_", "scatter_reduce", "index_put_"}
ADDS_BACKWARDS = {"index_select", "gather", "repeat_interleave", "take_along_dim", "conv2d"}
NEVER_REPEATS = {"histc", "grid_sample", "adaptive_max_pool2d", "adaptive_avg_pool2d"}
# The host must wait for these: they give it a value, or have a result whose shape depends on one.
WAITS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "equal", "nonzero"}
WAITS |= {"unique", "masked_select", "bincount", "linalg_cholesky", "cholesky_inverse"}


def _storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def on_cuda(tensor):
    return hasattr(_storage(tensor), "on_cuda")


def _tagged(result):
    for tensor in _tensors(result):
        _storage(tensor).on_cuda = True
    return result


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _is_cuda(value):
    return isinstance(value, str | torch.device) and str(value) in ("cuda", "cuda:0")


class PretendCuda(TorchFunctionMode):
    calls = 0  # that computed on the device
    waits = 0  # of the host, for all that the device had yet to do
    values_to_host = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            return self._attribute(func, func.__self__.__name__, args[0])
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._moved(name, *args, **kwargs)
        if name in ("device", "_parse_to"):
            return func(*args, **kwargs)
        tensors = _tensors((args, kwargs))
        there = any(map(on_cuda, tensors))
        if (wanted := kwargs.get("device")) is not None:  # a new tensor
            made = func(*args, **kwargs | {"device": CPU if _is_cuda(wanted) else wanted})
            if _is_cuda(wanted) and "generator" in kwargs:
                raise RuntimeError(f"{name}: a CPU generator cannot draw on cuda")
            if _is_cuda(wanted) != on_cuda(made) and name == "as_tensor":
                made = made.clone()
            return _tagged(made) if _is_cuda(wanted) else made
        if not there:
            return func(*args, **kwargs)
        self.calls += 1
        self.waits += name in WAITS or (name == "__getitem__" and _waits_to_index(args[1]))
        _check(name, args, kwargs, tensors)
        result = func(*args, **kwargs)
        return result if name in MAY_MIX and not on_cuda(args[0]) else _tagged(result)

    def _attribute(self, getter, name, tensor):
        if not on_cuda(tensor):
            return getter(tensor)
        known = {"device": CUDA, "is_cuda": True, "is_cpu": False}
        return known[name] if name in known else _tagged(getter(tensor))

    def _moved(self, name, tensor, *args, **kwargs):
        given = [*args, *kwargs.values()]
        places = [_is_cuda(v) for v in given if isinstance(v, str | torch.device)]
        places += [on_cuda(v) for v in given if isinstance(v, torch.Tensor)]
        there = {"cpu": False, "cuda": True}.get(name, [*places, on_cuda(tensor)][0])
        args, kwargs = tree_map(lambda v: CPU if _is_cuda(v) else v, (args, kwargs))
        moved = tensor if name in ("cpu", "cuda") else tensor.to(*args, **kwargs)
        if there != on_cuda(tensor):
            self.waits += not (there and kwargs.get("non_blocking"))
            self.values_to_host += 0 if there else tensor.numel()
        if moved is tensor and there != on_cuda(tensor):
            moved = tensor.clone()
        return _tagged(moved) if there else moved


def _waits_to_index(index):
    return any(t.dtype == torch.bool or (t.ndim and not on_cuda(t)) for t in _tensors(index))


def _check(name, args, kwargs, tensors):
    if name in ("numpy", "__array__"):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")
    if name in ("__getitem__", "__setitem__"):
        if not on_cuda(args[0]) and any(on_cuda(t) and t.ndim for t in _tensors(args[1])):
            raise RuntimeError("indices should be on cpu, as the indexed tensor is")
        picked = any(t.ndim for t in _tensors(args[1]))  # else it is a copy into a view
        tensors = _tensors([args[0], *args[2:]]) if picked else []
    if name not in MAY_MIX and any(map(on_cuda, tensors)):
        if any(t.ndim and not on_cuda(t) for t in tensors):
            raise RuntimeError(f"{name}: expected one device, but found cuda and cpu")
        if name.endswith("_") and name[0] != "_" and not on_cuda(tensors[0]):
            raise RuntimeError(f"{name}: the result is on cuda, and its place on cpu")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{name}: a CPU generator cannot draw on cuda")
    if name in PRODUCTS and not tensors[0].is_floating_point():
        raise RuntimeError(f"{name} is not implemented for integers on cuda")
    if name in PRODUCTS | {"conv2d"} and _allows_tf32(name):
        raise RuntimeError(f"{name} would round to TF32")
    backwards = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
    adds = name in ADDS or (backwards and name in ADDS_BACKWARDS)
    if adds and not torch.are_deterministic_algorithms_enabled():
        raise RuntimeError(f"{name} would not repeat on cuda")
    if backwards and name in NEVER_REPEATS and args[1] not in (1, (1, 1)):  # which is a mean
        raise RuntimeError(f"{name} cannot repeat on cuda")


def _allows_tf32(name):
    return (torch.backends.cudnn if name == "conv2d" else torch.backends.cuda.matmul).allow_tf32


@contextmanager
def pretend_cuda():
    """Threads and other processes see no tags."""
    import torch._dynamo  # torchvision imports it, and it would record the patched functions

    card = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_capability": lambda *_: (8, 0),
        "get_device_name": lambda *_: "a pretend device",
        "get_device_properties": lambda *_: SimpleNamespace(major=8, minor=0),
        "mem_get_info": lambda: (2**34, 2**34),
        "get_rng_state": lambda *_: None,
    }
    card |= dict.fromkeys(["_lazy_init", "manual_seed", "set_rng_state"], lambda *_: None)
    with pytest.MonkeyPatch.context() as patch, PretendCuda() as mode:
        for name, function in card.items():
            patch.setattr(torch.cuda, name, function)
        autocast = torch.autocast
        patch.setattr(torch, "autocast", lambda _, *a, **k: autocast("cpu", *a, **k))
        yield mode
