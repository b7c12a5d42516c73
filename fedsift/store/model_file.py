"""model.safetensors and model.json: a run's shared model, or one that a site has adapted."""

import hashlib
from pathlib import Path

import safetensors.torch
import torch

from fedsift.core.tensors import Tensors
from fedsift.models.spec import ModelSpec
from fedsift.store.files import write_atomically


def write_model(folder: Path, state: Tensors, spec: ModelSpec) -> str:
    """Write a model's tensors and its description. Return the SHA-256 of model.safetensors."""
    # safetensors refuses views, and a tensor that stands under several names.
    copies = {
        name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in state.items()
    }
    content = safetensors.torch.save(copies)
    write_atomically(folder / "model.safetensors", content)
    digest = hashlib.sha256(content).hexdigest()
    stored = spec.model_copy(update={"model_sha256": digest})
    write_atomically(folder / "model.json", stored.model_dump_json(indent=2) + "\n")
    return digest
