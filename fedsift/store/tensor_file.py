"""Tensors and text in one file, which carries the version of its format, and a checksum."""

import json
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from fedsift.core.errors import StoreError
from fedsift.core.tensors import Tensors, sha256_of
from fedsift.store.files import write_durably

# A tensor, as safetensors writes texts in a random order. The first release's files have none.
_CHECKSUM = "$sha256"


def save_tensors(path: Path, format: str, tensors: Tensors, **texts: str) -> None:
    """They are copied, as safetensors takes no views."""
    apart = {n: t.detach().clone(memory_format=torch.contiguous_format) for n, t in tensors.items()}
    texts = {"format": format} | texts
    write_durably(path, safetensors.torch.save(apart | {_CHECKSUM: _checksum(apart, texts)}, texts))


def load_tensors(path: Path, *formats: str) -> tuple[Tensors, dict[str, str]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            texts = file.metadata() or {}
            if (found := texts.get("format")) not in formats:
                latest = formats[-1]
                raise StoreError(f"{path} has format {found}; this fedsift reads format {latest}.")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, safetensors.SafetensorError) as error:
        raise StoreError(f"{path} is missing or damaged ({error}).") from None
    stored = tensors.pop(_CHECKSUM, None)
    if stored is not None and not stored.equal(_checksum(tensors, texts)):
        raise StoreError(f"{path} is damaged: its content does not match its checksum.")
    return tensors, texts


def _checksum(tensors: Tensors, texts: dict[str, str]) -> Tensor:
    digest = sha256_of(tensors, prefix=json.dumps(texts, sort_keys=True).encode())
    return torch.tensor(list(digest), dtype=torch.uint8)
