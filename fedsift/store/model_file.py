"""model.safetensors and model.json: a run's model, or a site's adapted one."""

import hashlib
from pathlib import Path

import safetensors.torch
import torch

from fedsift.core.tensors import Tensors
from fedsift.models.spec import ModelSpec
from fedsift.store.files import write_atomically


def write_model(folder: Path, state: Tensors, spec: ModelSpec) -> str:
    """Return the SHA-256 of model.safetensors."""
    # safetensors refuses views, and a tensor that stands under several names.
    apart = {name: t.clone(memory_format=torch.contiguous_format) for name, t in state.items()}
    content = safetensors.torch.save(apart)
    write_atomically(folder / "model.safetensors", content)
    digest = hashlib.sha256(content).hexdigest()
    stored = spec.model_copy(update={"model_sha256": digest})
    write_atomically(folder / "model.json", stored.model_dump_json(indent=2) + "\n")
    return digest
