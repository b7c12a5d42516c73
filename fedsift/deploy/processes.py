"""Child processes that do not outlive their parent."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

_PR_SET_PDEATHSIG = 1


def start(
    command: list[str], environment: Mapping[str, str] | None = None, log: IO[bytes] | None = None
) -> "subprocess.Popen[bytes]":
    """Programs are sought beside this Python first, so that no environment need be activated."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
    return subprocess.Popen(
        command,
        env={**os.environ, **(environment or {}), "PATH": path},
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,  # Ctrl-C is for the parent, which stops them in good order
        # Linux ends the child even when its parent is killed outright.
        preexec_fn=prctl and (lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)),
    )


def stop(children: Iterable["subprocess.Popen[bytes]"], seconds: float) -> None:
    """Ask them to end. After so long, kill what remains of them and their descendants."""
    living = [child for child in children if child.poll() is None]
    family: list[psutil.Process] = []
    for child in living:
        with suppress(psutil.Error):
            family += psutil.Process(child.pid).children(recursive=True)
        child.terminate()
    deadline = time.monotonic() + seconds
    for child in living:
        with suppress(subprocess.TimeoutExpired):
            child.wait(max(deadline - time.monotonic(), 0))
        child.kill()
        child.wait()
    for process in family:
        with suppress(psutil.Error):
            process.kill()


def exit_on_signals() -> None:
    """Have a request to end unwind the stack, so that `stop` is reached."""
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if number := getattr(signal, name, None):
            signal.signal(number, lambda number, frame: sys.exit(128 + number))
