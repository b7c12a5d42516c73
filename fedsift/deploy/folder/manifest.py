"""deployment.toml, the manifest: which services a folder starts, and where their files are.

A deployment's folder has one with the server and the sites on that machine. Each site's folder has
another with that site alone. Relative paths start from the manifest's folder.
"""

import os
from pathlib import Path
from typing import Any, Self

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedsift.config.sources import read_toml
from fedsift.core.errors import InputError
from fedsift.store.files import write_atomically

FILE_NAME = "deployment.toml"
FORMAT = 1
PORT = 9092  # the gate's, by default
LOOPBACK = ("127.0.0.1", "localhost")


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", str_min_length=1)


class SiteEntry(_StrictModel):
    """A site that runs on this machine.

    Attributes:
        name: The name under which the server has registered its key.
        folder: The folder that has its keys/, and gets its runs/.
        data: Its table, or its folder of files.
        require: Settings without which it takes part in no run. See `deploy.run.rules`.
        allow: The only ``package.module:name`` references that a run may have it import.
        gpu: Whether its container asks Docker for the machine's NVIDIA GPUs.
    """

    name: str
    folder: str
    data: str
    require: dict[str, Any] = {}
    allow: list[str] = []
    gpu: bool = False


class ServerEntry(_StrictModel):
    """The server, if it runs on this machine.

    Attributes:
        folder: The folder that has its keys/ and run.toml, and gets its runs/.
        files: The paths that it reads, by the key of their setting, such as ``data.test``.
        gpu: Whether the SuperLink's container, in which the model is scored, asks for the GPUs.
    """

    folder: str
    files: dict[str, str] = {}
    gpu: bool = False


class Manifest(_StrictModel):
    """The content of a deployment.toml.

    Attributes:
        host: The name or address at which sites reach the gate.
        port: The port at which they do.
        server: None in a site's own manifest.
        sites: The sites that run on this machine.
        demo: Whether this is the demo, which has no keys, and whose sites make their own data.
    """

    host: str = LOOPBACK[0]
    port: int = Field(PORT, gt=0, lt=2**16)
    server: ServerEntry | None = None
    sites: list[SiteEntry] = []
    demo: bool = False

    def write(self, folder: Path) -> None:
        """Write the manifest into a folder, readable by other users."""
        content = {"format": FORMAT} | self.model_dump(exclude_none=True, exclude={"demo"})
        write_atomically(folder / FILE_NAME, tomli_w.dumps(content), shared=True)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read a folder's manifest. Raise `InputError` if it is missing, invalid or empty."""
        path = folder / FILE_NAME
        # `Path.is_file` would raise for a name that is too long, or a folder that cannot be read.
        if not os.path.isfile(path):  # noqa: PTH113
            raise InputError(f"{folder} has no {FILE_NAME}. `fedsift deploy init` writes one.")
        try:
            manifest = cls.model_validate(read_toml(path, FORMAT))
        except ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(map(str, problem["loc"]))
            raise InputError(f"{path}: {key}: {problem['msg']}.") from None
        if not (manifest.server or manifest.sites):
            raise InputError(f"{path} names neither a server nor a site.")
        return manifest
