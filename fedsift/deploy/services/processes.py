"""Start and stop child processes that do not outlive their parent.

`start` runs a program. `fork` runs a function in a copy of this process, and works only on Linux.
"""

import ctypes
import os
import signal
import subprocess
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import FrameType
from typing import IO, NoReturn

import psutil

_PR_SET_PDEATHSIG = 1  # from <linux/prctl.h>
_STOP_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP")
    if hasattr(signal, name)  # Windows has no SIGHUP.
]


def start(
    command: list[str], environment: dict[str, str] | None = None, log: IO[bytes] | None = None
) -> psutil.Popen:
    """Start a program as a child process.

    Args:
        command: The program and its arguments. The program is sought beside this Python first,
            so that no virtual environment need be activated.
        environment: Variables to add to those of this process.
        log: The file for its output. By default, it shares this process's.
    """
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    return psutil.Popen(
        command,
        env={**os.environ, **(environment or {}), "PATH": search_path},
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,  # Ctrl-C is for the parent, which stops its children in good order.
        preexec_fn=partial(_die_with, os.getpid()) if sys.platform == "linux" else None,
    )


def fork(main: Callable[[], object], log: IO[bytes] | None = None) -> psutil.Process:
    """Call a function in a copy of this process, which then exits as a program would.

    The copy has everything that this process has imported or read, but none of its threads. So
    this process must not have computed with PyTorch, or used CUDA.

    Args:
        main: The function. It may end with `sys.exit`.
        log: The file for its output. By default, it shares this process's.
    """
    parent = os.getpid()
    _flush_output()  # Otherwise both processes would print what is pending.
    # Python warns of the idle threads that NumPy and Arrow start, which both libraries handle.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pid = os.fork()
    if pid == 0:
        _run_forked(main, parent, log)
    return psutil.Process(pid)


def exit_status(child: psutil.Process) -> int | None:
    """Return a child's exit status, or None while it runs. A negative status names a signal."""
    try:
        status = child.wait(0)
    except psutil.TimeoutExpired:
        return None
    return 1 if status is None else int(status)  # It is lost in a program that ignores SIGCHLD.


def stop(children: Iterable[psutil.Process], timeout: float) -> None:
    """Ask children to end. After ``timeout`` seconds, kill them and their descendants."""
    living = [child for child in children if exit_status(child) is None]
    family = _with_descendants(living)  # They are listed first, as an orphan cannot be traced.
    for child in living:
        with suppress(psutil.Error):
            child.terminate()
    psutil.wait_procs(living, timeout)
    for process in family:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(living)


def exit_on_signals() -> None:
    """Have SIGINT, SIGTERM and SIGHUP raise `SystemExit`, so that a call to `stop` is reached."""
    for stop_signal in _STOP_SIGNALS:
        signal.signal(stop_signal, _exit)


def _exit(signal_number: int, frame: FrameType | None) -> None:
    sys.exit(128 + signal_number)  # the status that a shell gives


def _with_descendants(children: list[psutil.Process]) -> list[psutil.Process]:
    """Return some of this process's children and their descendants, from one scan of the system."""
    family = {child.pid: child for child in children}
    for process in psutil.Process().children(recursive=True):  # Parents come first.
        with suppress(psutil.Error):
            if process.ppid() in family:
                family[process.pid] = process
    return list(family.values())


def _run_forked(main: Callable[[], object], parent: int, log: IO[bytes] | None) -> NoReturn:
    """Be the child of `fork`. It never returns, as none of the parent's clean-up may run here."""
    status = 1
    try:
        _detach(parent, log)
        _reseed_global_generators()
        main()
        status = 0
    except SystemExit as request:
        if isinstance(request.code, int | None):
            status = request.code or 0
        else:
            print(request.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            _flush_output()
        finally:
            os._exit(status)


def _detach(parent: int, log: IO[bytes] | None) -> None:
    """Give a forked child the signals, session and streams that `start` gives a program."""
    for stop_signal in _STOP_SIGNALS:
        signal.signal(stop_signal, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.setsid()
    _die_with(parent)

    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.stdout = os.fdopen(os.dup(1), "w", buffering=1, errors="backslashreplace")


def _reseed_global_generators() -> None:
    """Seed NumPy's and PyTorch's generators from the system, or all copies would draw alike.

    Python reseeds `random` itself. Keys, masks and privacy noise come straight from the system.
    """
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].seed()  # It does not start CUDA.


def _die_with(parent: int) -> None:
    """Have Linux end this new child when its parent ends, even if that is killed outright."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # It has ended already.
        os._exit(1)


def _flush_output() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
