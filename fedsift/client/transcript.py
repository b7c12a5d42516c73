"""A site's transcript: each message that it received and sent, as it travelled.

A message is a safetensors file of its arrays, whose metadata has all else as JSON, under
``message``. Calls go into received/ and replies into sent/. A call and its reply have the same
file name, and the names sort in order of time.
"""

import json
from pathlib import Path

import safetensors.torch

from fedsift.core.tensors import Tensors
from fedsift.messages import Call, Reply
from fedsift.store.files import folder_names, write_durably

FORMAT = "1"


def record(folder: Path, call: Call, reply: Reply) -> None:
    """Add a call and its reply to the transcript in a site's folder. Both are on disk on return."""
    earlier_calls = sum(1 for _ in folder.glob("received/[0-9]*.safetensors"))
    # The server chose the task's name, so it is made safe for a file name.
    task_name = folder_names([call.task])[call.task]
    file_name = f"{earlier_calls + 1:06}-{task_name}.safetensors"
    _write_message(folder / "received" / file_name, call, call.tensors())
    _write_message(folder / "sent" / file_name, reply, reply.tensors)


def _write_message(path: Path, message: Call | Reply, tensors: Tensors) -> None:
    fields = {
        key: value for key, value in vars(message).items() if key not in ("arrays", "tensors")
    }
    metadata = {"format": FORMAT, "message": json.dumps(fields)}
    # safetensors refuses tensors that share memory.
    copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    write_durably(path, safetensors.torch.save(copies, metadata))
