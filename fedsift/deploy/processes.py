"""Start and stop child processes that do not outlive their parent."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import IO

import psutil

_PR_SET_PDEATHSIG = 1  # from <linux/prctl.h>


def start(
    command: list[str], environment: Mapping[str, str] | None = None, log: IO[bytes] | None = None
) -> "subprocess.Popen[bytes]":
    """Start a child process.

    Args:
        command: The program and its arguments. The program is sought beside this Python first,
            so that no virtual environment need be activated.
        environment: Variables to add to those of this process.
        log: The file for its output. By default, it shares this process's.
    """
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    return subprocess.Popen(
        command,
        env={**os.environ, **(environment or {}), "PATH": search_path},
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,  # Ctrl-C is for the parent, which stops its children in good order.
        preexec_fn=_die_with_parent_hook(),
    )


def stop(children: Iterable["subprocess.Popen[bytes]"], timeout: float) -> None:
    """Ask children to end. After ``timeout`` seconds, kill them and their descendants."""
    living = [child for child in children if child.poll() is None]
    descendants: list[psutil.Process] = []
    for child in living:
        with suppress(psutil.Error):  # They are listed first, as an orphan cannot be traced.
            descendants += psutil.Process(child.pid).children(recursive=True)
        child.terminate()

    deadline = time.monotonic() + timeout
    for child in living:
        with suppress(subprocess.TimeoutExpired):
            child.wait(max(deadline - time.monotonic(), 0))
        child.kill()
        child.wait()
    for process in descendants:
        with suppress(psutil.Error):
            process.kill()


def exit_on_signals() -> None:
    """Have SIGINT, SIGTERM and SIGHUP raise `SystemExit`, so that a call to `stop` is reached."""
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):  # Windows has no SIGHUP.
            signal.signal(getattr(signal, name), _exit)


def _exit(signal_number: int, frame: FrameType | None) -> None:
    sys.exit(128 + signal_number)  # the status that a shell gives


def _die_with_parent_hook() -> Callable[[], object] | None:
    """Return what a new child runs so that Linux ends it even if its parent is killed outright."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
