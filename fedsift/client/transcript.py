"""A site's transcript: each message that it received and sent, as it travelled.

A message is a safetensors file of its arrays, whose metadata has all else as JSON, under
``message``. A call and its reply have the same name, and the names sort in order of time.
"""

import json
from pathlib import Path

import safetensors.torch

from fedsift.messages import Call, Reply
from fedsift.store.files import folder_names, write_durably

FORMAT = "1"
WAYS = ("received", "sent")


def record(folder: Path, call: Call, reply: Reply) -> None:
    number = 1 + sum(1 for _ in folder.glob("received/[0-9]*.safetensors"))
    name = f"{number:06}-{folder_names([call.task])[call.task]}.safetensors"
    for way, tensors, message in zip(
        WAYS, (call.tensors(), reply.tensors), (call, reply), strict=True
    ):
        rest = {key: v for key, v in vars(message).items() if key not in ("arrays", "tensors")}
        arrays = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
        texts = {"format": FORMAT, "message": json.dumps(rest)}
        write_durably(folder / way / name, safetensors.torch.save(arrays, texts))
