"""checkpoint.safetensors: the server's state after a round.

It holds ``state``, the fields of the strategy's `State`; ``ledger``, those of the federation's
`Ledger`; and ``metrics``, the text of metrics.jsonl. A tensor is named by the fields that lead to
it. To rename or remove a field, raise the format and add a migration.
"""

import json
from pathlib import Path
from typing import Any

from fedsift.core.codec import pack, unpack
from fedsift.core.errors import InputError, StoreError
from fedsift.core.tensors import Tensors
from fedsift.store.migrations import checkpoint_from_1
from fedsift.store.tensor_file import load_tensors, save_tensors

FORMAT = "2"


def save_checkpoint(path: Path, content: dict[str, Any]) -> None:
    tensors: Tensors = {}
    text = json.dumps(pack(content, tensors))
    save_tensors(path, FORMAT, tensors, content=text)


def load_checkpoint(path: Path) -> dict[str, Any] | None:
    """A dataclass comes back as a dict of its fields."""
    if not path.exists():
        return None
    try:
        tensors, texts = load_tensors(path, "1", FORMAT)
        if texts["format"] == "1":
            return checkpoint_from_1(json.loads(texts["state"]), tensors)
        return dict(unpack(json.loads(texts["content"]), tensors))
    except (KeyError, StoreError, ValueError) as error:
        advice = "Restore that file, or remove it to start again from the first round."
        raise InputError(f"Cannot resume: {str(error).rstrip('.')}. {advice}") from None
