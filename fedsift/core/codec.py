"""Serialise typed values as JSON plus named tensors, for messages and checkpoints.

The sender calls `pack`. The receiver calls `unpack`, and then `parse` with the type that it
expects. Nothing is pickled, so neither a peer nor a file can make the receiver run code.

What JSON lacks is written as an object with one key that starts with ``$``. For example,
``{"shape": (2, 3), "bias": tensor}`` becomes
``{"shape": {"$tuple": [2, 3]}, "bias": {"$tensor": "bias"}}`` and one tensor, named ``bias``.
"""

from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, TypeAdapter

from fedsift.core.arrays import Array
from fedsift.core.tensors import Tensors

T = TypeVar("T")
_CONTAINERS: dict[str, Any] = {"$tuple": tuple, "$set": set, "$dict": dict}


def pack(value: Any, tensors: Tensors, path: str = "") -> Any:
    """Return a value in a form that JSON can hold, and add its arrays to ``tensors``.

    Args:
        value: An array, a tensor, a plain value, or a dataclass, pydantic model or container of
            those.
        tensors: Receives each array, named by the dotted path of fields and keys that leads to it.
        path: The path of ``value`` itself.
    """
    if isinstance(value, torch.Tensor | np.ndarray):
        return _pack_array(value, tensors, path)
    if isinstance(value, BaseModel):
        value = value.model_dump(mode="json")
    elif is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}

    def pack_item(key: object, item: Any) -> Any:
        return pack(item, tensors, f"{path}.{key}" if path else str(key))

    if isinstance(value, dict):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: pack_item(key, item) for key, item in value.items()}
        pairs = [[pack_item(key, key), pack_item(key, item)] for key, item in value.items()]
        return {"$dict": pairs}
    if isinstance(value, list | tuple | set | frozenset):
        items = [pack_item(index, item) for index, item in enumerate(value)]
        if isinstance(value, list):
            return items
        tag = "$tuple" if isinstance(value, tuple) else "$set"
        return {tag: items}
    if isinstance(value, np.generic):
        return value.item()
    return value


def unpack(value: Any, tensors: Tensors) -> Any:
    """Undo `pack`. A dataclass comes back as a dict of its fields, ready for `parse`."""
    if isinstance(value, list):
        return [unpack(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    tag, content = next(iter(value.items()), ("", ""))
    if tag == "$tensor":
        return tensors[content]
    if tag == "$array":
        return tensors[content].numpy()
    if tag == "$bfloat16":
        return tensors[content].bfloat16()
    if tag in _CONTAINERS:
        return _CONTAINERS[tag](unpack(content, tensors))
    return {key: unpack(item, tensors) for key, item in value.items()}


def parse(kind: type[T], value: Any, **context: Any) -> T:
    """Validate an unpacked value against a type, and build the dataclasses in it.

    Args:
        kind: The expected type.
        value: A result of `unpack`.
        **context: Passed to the type's validators, as pydantic's ``info.context``.

    Raises:
        pydantic.ValidationError: The value does not fit the type.
    """
    adapter = _list_adapter(kind)  # type: ignore[arg-type]
    parsed: T = adapter.validate_python([value], context=context)[0]
    return parsed


def _pack_array(array: torch.Tensor | Array, tensors: Tensors, name: str) -> dict[str, str]:
    """Add an array to ``tensors``, and return the reference that stands for it in the JSON."""
    while name in tensors:  # keys may hold dots, so two paths can give the same name
        name += "~"
    tensor = torch.as_tensor(array).detach().cpu().contiguous()
    if tensor.dtype == torch.bfloat16:  # messages hold NumPy arrays, which lack this type
        tensors[name] = tensor.float()
        return {"$bfloat16": name}
    tensors[name] = tensor
    tag = "$array" if isinstance(array, np.ndarray) else "$tensor"
    return {tag: name}


@cache
def _list_adapter(kind: Any) -> TypeAdapter[Any]:
    """Return a validator for ``list[kind]``.

    Pydantic accepts no settings for a bare dataclass, but passes on those of a list around it.
    """
    return TypeAdapter(list[kind], config=ConfigDict(arbitrary_types_allowed=True))
