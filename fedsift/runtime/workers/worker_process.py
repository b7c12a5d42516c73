"""A worker process on this machine: the two ways to start one, and the loop that it runs.

`fork_worker` is instant, but safe only in a process that fedsift owns. `Spawner` starts a new
interpreter through `subprocess`. Unlike `multiprocessing`, that does not import the caller's script
again, and also works in a daemonic process.
"""

import ctypes
import gc
import json
import mmap
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

import cloudpickle
import psutil

from fedsift.core.errors import RunError
from fedsift.core.optional import is_installed

Handler = Callable[[Any], Any]
"""Takes a message, and returns the reply."""

# Constants of Linux and glibc.
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_HEADER_BYTES = 8
_ALIGNMENT = 64  # of shared arrays, in bytes
_EXIT_SECONDS = 10
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
_BOOTSTRAP = """
import json, sys
arguments = json.loads(sys.argv.pop())
sys.path[:] = arguments.pop("path")
from fedsift.runtime.workers.worker_process import serve_spawned
serve_spawned(**arguments)
"""


class StartError(RunError):
    """A worker could not be started."""


@dataclass(frozen=True)
class WorkerProcess:
    """The parent's handle on a worker.

    The worker's first message is None when it is ready, or else a `StartError`.
    """

    process: psutil.Process
    connection: socket.socket

    def end(self) -> str:
        """Kill the worker. Return how it ended, as in ``"by signal 9"``."""
        status = None  # it stays unknown in a program that ignores SIGCHLD
        with suppress(psutil.Error):
            self.process.kill()
            status = self.process.wait(_EXIT_SECONDS)
        self.connection.close()
        if status is None:
            return "for an unknown reason"
        return f"by signal {-status}" if status < 0 else f"with status {status}"


def send(connection: socket.socket, message: Any) -> None:
    """Send a message. The socket's timeout bounds each pause, and not the whole transfer."""
    content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    for part in (len(content).to_bytes(_HEADER_BYTES), content):
        remaining = memoryview(part)
        while remaining:
            count = connection.send(remaining)
            remaining = remaining[count:]


def receive(connection: socket.socket) -> Any:
    """Return the next message. Only a parent and its own child hold the socket's two ends."""
    size = int.from_bytes(_read(connection, _HEADER_BYTES))
    return pickle.loads(_read(connection, size))


def _read(connection: socket.socket, size: int) -> bytearray:
    content = bytearray(size)
    remaining = memoryview(content)
    while remaining:
        count = connection.recv_into(remaining)
        if count == 0:
            raise ConnectionResetError("the other process has ended")
        remaining = remaining[count:]
    return content


def fork_worker(handler: Handler, scratch: str) -> WorkerProcess:
    """Start a copy of this process, which keeps its temporary files in the folder ``scratch``."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)  # return to the system the memory that reading the data has freed
    parent_end, child_end = socket.socketpair()
    # Python warns of the progress display's thread, whose locks `_prepare_process` avoids.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pid = os.fork()
    if pid == 0:
        parent_end.close()
        _serve(child_end, lambda: handler, scratch)
    child_end.close()
    return WorkerProcess(psutil.Process(pid), parent_end)


def can_spawn(on_gpu: bool) -> bool:
    """Say whether a `Spawner` can provide the workers.

    Windows cannot hand a worker its socket, and only Ray assigns GPUs to workers.
    """
    return os.name == "posix" and not on_gpu


def parallel_engine(may_spawn: bool) -> Literal["spawn", "ray", "local"]:
    """Return the quickest engine that works without forking, for a run or a sweep."""
    if may_spawn:
        return "spawn"
    if is_installed("ray"):
        return "ray"
    return "local"


class Spawner:
    """Starts workers as new interpreters, which share one copy of their arrays.

    The arrays lie in a file without a name, so no row stays on disk if the run is killed. After
    them come the pickle, a JSON list of where each of those lies, and the position of that list.
    """

    def __init__(self, make_handler: Callable[[], Handler]) -> None:
        """Pickle ``make_handler`` with all that it holds. Each worker calls it once.

        Raises:
            StartError: It cannot be pickled or stored.
        """
        self._file = tempfile.TemporaryFile(prefix="fedsift-")  # noqa: SIM115  (see `close`)
        self._spans: list[tuple[int, int]] = []
        try:
            pickled = cloudpickle.dumps(
                make_handler, protocol=5, buffer_callback=lambda array: self._append(array.raw())
            )
            self._append(pickled)
            index_start = self._file.tell()
            self._file.write(json.dumps(self._spans).encode())
            self._file.write(index_start.to_bytes(_HEADER_BYTES))
            self._file.flush()
        except Exception as error:  # whatever a user's object raises, or a full disk
            self.close()
            raise StartError(f"The work cannot be sent to other processes: {error}.") from error

    def __call__(self, scratch: str) -> WorkerProcess:
        """Start a worker, which keeps its temporary files in the folder ``scratch``."""
        parent_end, child_end = socket.socketpair()
        arguments = {
            "path": [os.fspath(folder) for folder in sys.path],
            "socket_number": child_end.fileno(),
            "file_number": self._file.fileno(),
            "scratch": scratch,
        }
        with child_end:
            try:
                process = psutil.Popen(
                    [sys.executable, "-P", "-c", _BOOTSTRAP, json.dumps(arguments)],
                    stdin=subprocess.DEVNULL,
                    env=os.environ | _ONE_THREAD,
                    pass_fds=[child_end.fileno(), self._file.fileno()],
                    start_new_session=True,  # Ctrl-C is for the parent, which ends the worker
                )
            except OSError as error:
                parent_end.close()
                raise StartError(f"A worker cannot start: {error}.") from error
        return WorkerProcess(process, parent_end)

    def close(self) -> None:
        """Release the shared file. No worker can be started afterwards."""
        with suppress(OSError):  # it flushes what a full disk has refused
            self._file.close()

    def _append(self, content: bytes | memoryview) -> None:
        """Write a part of the file at the next aligned position, and record where it lies."""
        padding = -self._file.tell() % _ALIGNMENT
        self._file.write(bytes(padding))
        start = self._file.tell()
        self._file.write(content)
        self._spans.append((start, self._file.tell()))


def serve_spawned(socket_number: int, file_number: int, scratch: str) -> NoReturn:
    """Load the handler from a `Spawner`'s file, and answer messages. This is a worker's main."""

    def load_handler() -> Handler:
        content = memoryview(mmap.mmap(file_number, 0, access=mmap.ACCESS_COPY))
        index_start = int.from_bytes(content[-_HEADER_BYTES:])
        spans = json.loads(bytes(content[index_start:-_HEADER_BYTES]))
        *arrays, pickled = (content[start:end] for start, end in spans)
        gc.disable()  # it would take a third of the imports' time, and find nothing
        make_handler = pickle.loads(pickled, buffers=arrays)
        handler: Handler = make_handler()
        gc.enable()
        return handler

    _serve(socket.socket(fileno=socket_number), load_handler, scratch)


def _serve(
    connection: socket.socket, load_handler: Callable[[], Handler], scratch: str
) -> NoReturn:
    """Answer messages until the parent has gone. None of a forked parent's clean-up may run."""
    try:
        _prepare_process(scratch)
        connection.settimeout(None)
        try:
            handler = load_handler()
        except Exception as error:
            send(connection, StartError(f"A worker cannot start: {error!r}."))
            raise
        gc.freeze()  # a collection would write to the shared pages, and so copy them
        send(connection, None)
        while True:
            message = receive(connection)
            try:
                send(connection, handler(message))
            except Exception:
                send(connection, RunError(f"A worker failed: {traceback.format_exc()}"))
    finally:
        os._exit(1)


def _prepare_process(scratch: str) -> None:
    """Set up a new worker's temporary folder, signals, memory allocator and output."""
    tempfile.tempdir = scratch  # a worker is killed, so it cleans nothing up
    for request in (signal.SIGINT, signal.SIGTERM):  # the parent hears it too, and ends the worker
        signal.signal(request, signal.SIG_IGN)
    libc = ctypes.CDLL(None)
    if sys.platform == "linux":
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Else glibc returns each step's tensors to the system, and faults them in again.
    if hasattr(libc, "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**27)
    # The progress display's thread may have held the lock of the old streams.
    sys.stdout = os.fdopen(os.dup(1), "w", buffering=1)
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
