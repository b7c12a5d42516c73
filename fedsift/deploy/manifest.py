"""deployment.toml: which services a folder starts, and where their files are."""

import os
from pathlib import Path
from typing import Any, Self

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedsift.config.sources import read_toml
from fedsift.core.errors import InputError
from fedsift.store.files import write_atomically

FILE = "deployment.toml"
FORMAT = 1
PORT = 9092
LOOPBACK = ("127.0.0.1", "localhost")


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", str_min_length=1)


class SiteEntry(_Entry):
    """Paths start from the manifest's folder."""

    name: str
    folder: str  # has keys/, and gets runs/
    data: str
    require: dict[str, Any] = {}  # settings without which it takes part in no run
    allow: list[str] = []  # the only package.module:name that a run may have it import


class ServerEntry(_Entry):
    folder: str  # has keys/ and run.toml, and gets runs/
    files: dict[str, str] = {}  # by key, those that the server reads, such as data.test


class Manifest(_Entry):
    host: str = LOOPBACK[0]  # at which sites reach the gate
    port: int = Field(PORT, gt=0, lt=2**16)
    server: ServerEntry | None = None
    sites: list[SiteEntry] = []  # those that run here
    demo: bool = False  # without keys, and with data that its sites make for themselves

    def write(self, folder: Path) -> None:
        content = {"format": FORMAT} | self.model_dump(exclude_none=True, exclude={"demo"})
        write_atomically(folder / FILE, tomli_w.dumps(content), shared=True)

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not os.path.isfile(folder / FILE):  # noqa: PTH113
            raise InputError(f"{folder} has no {FILE}. `fedsift deploy init` writes one.")
        try:
            manifest = cls.model_validate(read_toml(folder / FILE, FORMAT))
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"]))
            raise InputError(f"{folder / FILE}: {key}: {first['msg']}.") from None
        if not (manifest.server or manifest.sites):
            raise InputError(f"{folder / FILE} names neither a server nor a site.")
        return manifest
