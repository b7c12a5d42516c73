"""checkpoint.safetensors: the server's state after a round, as nested plain values and arrays."""

import json
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedsift.errors import InputError, StoreError
from fedsift.models.network import State
from fedsift.store.tensor_file import load_tensors, save_tensors

FORMAT = "1"


def save_checkpoint(path: Path, state: dict[str, Any]) -> None:
    """A dataclass in it comes back as a dict of its fields."""
    tensors: State = {}
    text = json.dumps(_packed(state, tensors))
    save_tensors(path, FORMAT, tensors, state=text)


def load_checkpoint(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        tensors, texts = load_tensors(path, FORMAT)
        return dict(_unpacked(json.loads(texts["state"]), tensors))
    except (KeyError, StoreError, ValueError) as error:
        raise InputError(f"Cannot resume from {path.name}: {error}") from None


def _packed(value: Any, tensors: State) -> Any:
    """Return JSON in which all but plain values are a pair: a kind, and its content."""
    if isinstance(value, torch.Tensor | np.ndarray):
        array = torch.as_tensor(value).detach()
        tensors[name := str(len(tensors))] = array.cpu().contiguous().clone()
        return ["array" if isinstance(value, np.ndarray) else "tensor", name]
    if isinstance(value, dict) or is_dataclass(value):
        items = (value if isinstance(value, dict) else vars(value)).items()
        return ["dict", [[_packed(key, tensors), _packed(item, tensors)] for key, item in items]]
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return [kind.__name__, [_packed(item, tensors) for item in value]]
    return value.item() if isinstance(value, np.generic) else value


def _unpacked(value: Any, tensors: State) -> Any:
    if not isinstance(value, list):
        return value
    kind, content = value
    if kind in ("tensor", "array"):
        return tensors[content] if kind == "tensor" else tensors[content].numpy()
    if kind == "dict":
        return {_unpacked(key, tensors): _unpacked(item, tensors) for key, item in content}
    return {"list": list, "tuple": tuple, "set": set}[kind](_unpacked(c, tensors) for c in content)
