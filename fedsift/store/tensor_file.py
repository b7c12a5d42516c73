"""A safetensors file with a format version and a checksum, for checkpoints, states and reviews."""

import json
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from fedsift.core.errors import StoreError
from fedsift.core.tensors import Tensors, sha256_of
from fedsift.store.files import write_durably

# The checksum is stored as a tensor. As metadata it would make equal files differ, since
# safetensors writes several entries of metadata in a random order.
_CHECKSUM = "$sha256"


def save_tensors(path: Path, format: str, tensors: Tensors, **texts: str) -> None:
    """Write tensors durably, with ``format`` and ``texts`` as the file's metadata."""
    # safetensors refuses views.
    copies = {
        name: tensor.detach().clone(memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    metadata = {"format": format} | texts
    checksum = _checksum(copies, metadata)
    write_durably(path, safetensors.torch.save(copies | {_CHECKSUM: checksum}, metadata))


def load_tensors(path: Path, *formats: str) -> tuple[Tensors, dict[str, str]]:
    """Return a file's tensors and its metadata.

    Args:
        path: The file.
        *formats: The formats that the caller can read, with the current one last.

    Raises:
        StoreError: The file is missing or damaged, or has another format.
    """
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            stored_format = metadata.get("format")
            if stored_format not in formats:
                raise StoreError(
                    f"{path} has format {stored_format}; this fedsift reads format {formats[-1]}."
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, safetensors.SafetensorError) as error:
        raise StoreError(f"{path} is missing or damaged ({error}).") from None

    checksum = tensors.pop(_CHECKSUM, None)  # files of format 1 may lack it
    if checksum is not None and not checksum.equal(_checksum(tensors, metadata)):
        raise StoreError(f"{path} is damaged: its content does not match its checksum.")
    return tensors, metadata


def _checksum(tensors: Tensors, metadata: dict[str, str]) -> Tensor:
    digest = sha256_of(tensors, prefix=json.dumps(metadata, sort_keys=True).encode())
    return torch.tensor(list(digest), dtype=torch.uint8)
