"""The process beside the SuperLink that forks a ServerApp for each submitted run.

It imports the app while the SuperLink starts, or has inherited it from ``fedsift deploy up``. So a
run begins at once, and still has a process of its own.
"""

import sys
import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import httpx
import psutil

from fedsift.deploy.services import processes
from fedsift.deploy.services.launcher import preload
from fedsift.runtime.internals.superexec import NO_SUPEREXEC, RunQueue, run_server_app

_IDLE_POLL_SECONDS = 0.2
_BUSY_POLL_SECONDS = 1  # during a run, whose messages need the SuperLink's time


def start_executor(link: str, authority_file: Path | None) -> list[str]:
    """Start the executor for the SuperLink that this process is about to run, if it can fork.

    Args:
        link: The address at which this machine reaches the SuperLink, as HOST:PORT.
        authority_file: The server's ca.pem, or None for a SuperLink without TLS.

    Returns:
        The options that the SuperLink needs. Without them, it starts Flower's own SuperExec.
    """
    if sys.platform != "linux":
        return []
    authority = authority_file.read_bytes() if authority_file else None
    processes.fork(partial(_serve_runs, link, authority))
    return [NO_SUPEREXEC]


def _serve_runs(link: str, authority: bytes | None) -> None:
    """Fork a ServerApp for each run. They all end with this process, and that with its parent."""
    preload(["fedsift.apps"])
    server_apps: list[psutil.Process] = []
    with closing(RunQueue(link, authority)) as runs:
        while True:
            with suppress(httpx.HTTPError):  # The SuperLink is still starting.
                token = runs.claim()
                if token:
                    run = partial(run_server_app, link, authority, token)
                    server_apps.append(processes.fork(run))
            server_apps = [app for app in server_apps if processes.exit_status(app) is None]
            time.sleep(_BUSY_POLL_SECONDS if server_apps else _IDLE_POLL_SECONDS)
