"""The Python forms of ``fedsift deploy init`` and ``up``."""

import os
from collections import deque
from collections.abc import Sequence
from typing import Any

from fedsift.core.errors import BAD_INPUT_STATUS, InputError, RunError
from fedsift.deploy.folder.arguments import AnyPath, absolute
from fedsift.deploy.folder.manifest import Manifest
from fedsift.deploy.services import processes
from fedsift.deploy.setup.creation import create
from fedsift.store.migrations import migrate_result
from fedsift.store.result_file import read_result

_LINES_KEPT = 20  # of the command's output, for an error's message
_STOP_SECONDS = 10


def init(
    *words: AnyPath,
    out: AnyPath,
    label: str | None = None,
    remote: Sequence[str] = (),
    address: str | None = None,
) -> None:
    """Write a deployment's folder: keys, compose files, and a folder for each site.

    Args:
        words: A table or a folder of images for each site on this machine, mixed with
            ``"key=value"`` settings and TOML files.
        out: The folder to write, which must be new or empty.
        label: The column to train on.
        remote: The names of the sites on other machines.
        address: The ``HOST[:PORT]`` at which sites reach this machine. By default, loopback.

    Raises:
        InputError: A setting or a file is wrong. Nothing has been written.
    """
    names = [remote] if isinstance(remote, str) else remote
    create([os.fspath(word) for word in words], label, names, address, absolute(out))


def up(
    folder: AnyPath, *settings: str, run: str = "main", resume: bool = False, progress: bool = False
) -> dict[str, Any] | None:
    """Run a folder's services until the run has ended, or a site's until it is interrupted.

    The command runs as a child process. So its services inherit nothing from the calling program.

    Args:
        folder: The deployment's folder at the server, or a site's folder.
        settings: ``"key=value"`` words, which win over run.toml.
        run: The name of the run's folder, under each runs/.
        resume: Go on from that run's last checkpoint.
        progress: Print what the command prints.

    Returns:
        At the server, the content of result.json, with the run folder's path under ``"out"``.

    Raises:
        InputError: A setting or a file is wrong, or a site has refused the run.
        RunError: The run could not go on.
    """
    folder = absolute(folder)
    server = Manifest.read(folder).server
    arguments = [str(folder), *settings, f"--run={run}"]
    if resume:
        arguments.append("--resume")

    status, output = _run_command(["fedsift", "deploy", "up", *arguments], progress)
    if status:
        _, _, message = output.rpartition("Error: ")
        error_type = InputError if status == BAD_INPUT_STATUS else RunError
        raise error_type(message.strip())
    if not server:
        return None
    out = folder / server.folder / "runs" / run
    return migrate_result(read_result(out, out)) | {"out": str(out)}


def _run_command(command: list[str], echo: bool) -> tuple[int, str]:
    """Run a command to its end, and return its exit status and the last lines of its output."""
    last_lines: deque[str] = deque(maxlen=_LINES_KEPT)
    read_end, write_end = os.pipe()
    with os.fdopen(read_end, errors="replace") as output:
        with os.fdopen(write_end, "wb") as log:
            child = processes.start(command, log=log)
        try:
            for line in output:
                last_lines.append(line)
                if echo:
                    print(line, end="")
            return child.wait(), "".join(last_lines)
        finally:
            processes.stop([child], _STOP_SECONDS)
