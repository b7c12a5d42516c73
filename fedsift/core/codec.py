"""Typed values as JSON and named tensors, for messages and checkpoints. Nothing is pickled."""

from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, TypeAdapter

from fedsift.core.tensors import Tensors

T = TypeVar("T")
_CONTAINERS: dict[str, Any] = {"$tuple": tuple, "$set": set, "$dict": dict}


def pack(value: Any, tensors: Tensors, path: str = "") -> Any:
    """Return a value as JSON. Its arrays go into ``tensors``, named by their fields and keys."""
    if isinstance(value, torch.Tensor | np.ndarray):
        while path in tensors:  # keys may hold dots
            path += "~"
        tensors[path] = tensor = torch.as_tensor(value).detach().cpu().contiguous()
        if tensor.dtype == torch.bfloat16:  # which NumPy lacks, and so a message
            tensors[path] = tensor.float()
            return {"$bfloat16": path}
        return {"$array" if isinstance(value, np.ndarray) else "$tensor": path}
    if isinstance(value, BaseModel):
        value = value.model_dump(mode="json")
    elif is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}

    def packed(key: object, item: Any) -> Any:
        return pack(item, tensors, f"{path}.{key}" if path else str(key))

    if isinstance(value, dict):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: packed(key, item) for key, item in value.items()}
        return {"$dict": [[packed(key, key), packed(key, item)] for key, item in value.items()]}
    if isinstance(value, list | tuple | set | frozenset):
        items = [packed(*pair) for pair in enumerate(value)]
        kind = "$tuple" if isinstance(value, tuple) else "$set"
        return items if isinstance(value, list) else {kind: items}
    return value.item() if isinstance(value, np.generic) else value


def unpack(value: Any, tensors: Tensors) -> Any:
    """Undo `pack`. A dataclass comes back as a dict of its fields, for `parse`."""
    if isinstance(value, list):
        return [unpack(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    kind, content = next(iter(value.items()), ("", ""))
    if kind in ("$tensor", "$array"):
        return tensors[content] if kind == "$tensor" else tensors[content].numpy()
    if kind == "$bfloat16":
        return tensors[content].bfloat16()
    if kind in _CONTAINERS:
        return _CONTAINERS[kind](unpack(content, tensors))
    return {key: unpack(item, tensors) for key, item in value.items()}


def parse(kind: type[T], value: Any, **context: Any) -> T:
    """Check an unpacked value against its type, and build the dataclasses in it."""
    parsed: T = _adapter(kind).validate_python([value], context=context)[0]  # type: ignore[arg-type]
    return parsed


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    """A dataclass takes pydantic's settings only from what is around it, here a list."""
    return TypeAdapter(list[kind], config=ConfigDict(arbitrary_types_allowed=True))
