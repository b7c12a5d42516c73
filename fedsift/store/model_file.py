"""model.safetensors and model.json: a run's model, or a site's adapted one."""

import hashlib
from pathlib import Path

import safetensors.torch

from fedsift.core.tensors import Tensors
from fedsift.models.spec import ModelSpec
from fedsift.store.files import write_atomically


def write_model(folder: Path, state: Tensors, spec: ModelSpec) -> str:
    """Return the SHA-256 of model.safetensors."""
    content = safetensors.torch.save({name: t.contiguous() for name, t in state.items()})
    write_atomically(folder / "model.safetensors", content)
    digest = hashlib.sha256(content).hexdigest()
    stored = spec.model_copy(update={"model_sha256": digest})
    write_atomically(folder / "model.json", stored.model_dump_json(indent=2) + "\n")
    return digest
