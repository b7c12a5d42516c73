"""The arguments that several of a deployment's commands take: paths, and the server's address."""

import os
import re
from pathlib import Path

from fedsift.core.errors import InputError
from fedsift.deploy.folder.manifest import PORT

AnyPath = str | os.PathLike[str]


def absolute(path: AnyPath) -> Path:
    """Return a user's path as an absolute one, with any ``~`` expanded."""
    return Path(path).expanduser().absolute()


def parse_address(address: str, default_port: int = PORT) -> tuple[str, int]:
    """Return the host and the port of ``HOST[:PORT]``. Raise `InputError` if it is invalid."""
    match = re.fullmatch(r"([A-Za-z0-9][A-Za-z0-9.-]*)(?::(\d{1,5}))?", address)
    if match:
        host = match[1]
        port = int(match[2] or default_port)
        if host != "0.0.0.0" and 0 < port < 2**16:
            return host, port
    raise InputError(f"--address: expected the HOST[:PORT] that sites dial, not {address!r}.")
