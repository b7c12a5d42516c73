"""Tensors and text in one file, which carries the version of its format."""

from pathlib import Path

import safetensors.torch
import torch

from fedsift.core.errors import StoreError
from fedsift.core.tensors import Tensors
from fedsift.store.files import write_durably


def save_tensors(path: Path, format: str, tensors: Tensors, **texts: str) -> None:
    """They are copied, as safetensors takes no views."""
    apart = {n: t.clone(memory_format=torch.contiguous_format) for n, t in tensors.items()}
    write_durably(path, safetensors.torch.save(apart, {"format": format} | texts))


def load_tensors(path: Path, *formats: str) -> tuple[Tensors, dict[str, str]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            texts = file.metadata() or {}
            if (found := texts.get("format")) not in formats:
                latest = formats[-1]
                raise StoreError(f"{path} has format {found}; this fedsift reads format {latest}.")
            return {name: file.get_tensor(name) for name in file.keys()}, texts  # noqa: SIM118
    except (OSError, safetensors.SafetensorError) as error:
        raise StoreError(f"{path} is missing or damaged ({error}).") from None
