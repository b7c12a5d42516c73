"""Workers that are copies of this process, so they import nothing and share its memory."""

import ctypes
import gc
import logging
import os
import signal
import sys
import tempfile
import traceback
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NoReturn

from fedsift.core.errors import RunError

_PR_SET_PDEATHSIG, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = 1, -1, -3  # Linux's and glibc's

log = logging.getLogger(__name__)

Handle = Callable[[Any], Any]


@dataclass
class _Job:
    message: Any
    reply: Any = None


@dataclass
class _Copy:
    process: int
    pipe: Connection
    # It is sent only the first. With two in the pipe, each side could wait for the other to read.
    jobs: deque[_Job] = field(default_factory=deque)


class ForkPool:
    """A number of places. The work of a copy that dies goes to the others."""

    def __init__(self) -> None:
        self._copies: dict[int, _Copy] = {}
        self._scratch = tempfile.TemporaryDirectory(prefix="fedsift-")  # a copy cleans nothing up

    def start(self, handle: Handle, count: int) -> None:
        if hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
            libc.malloc_trim(0)  # glibc keeps what reading has freed
        for place in range(count):
            ours, theirs = Pipe()
            # Python warns of other threads' locks. The copy needs none: see `_serve`.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                process = os.fork()
            if not process:
                ours.close()
                tempfile.tempdir = self._scratch.name
                _serve(theirs, handle)
            theirs.close()
            self._copies[place] = _Copy(process, ours)

    def present(self) -> list[int]:
        return list(self._copies)

    def call(self, place: int, message: Any) -> Callable[[], Any]:
        """Queue a message at a place, or at another if it is empty. Return what waits for it."""
        self._queue(place, job := _Job(message))

        def reply() -> Any:
            while job.reply is None:
                busy = {copy.pipe: place for place, copy in self._copies.items() if copy.jobs}
                self._receive(busy[wait(list(busy))[0]])  # type: ignore[index]
            if isinstance(job.reply, RunError):
                raise job.reply
            return job.reply

        return reply

    def close(self) -> None:
        for place in self.present():
            self._end(place)
        self._scratch.cleanup()

    def _queue(self, place: int, job: _Job) -> None:
        place = place if place in self._copies else min(self._copies)
        (jobs := self._copies[place].jobs).append(job)
        if len(jobs) == 1:
            self._send(place)

    def _send(self, place: int) -> None:
        copy = self._copies[place]
        try:
            copy.pipe.send(copy.jobs[0].message)
        except OSError:
            self._lose(place)

    def _receive(self, place: int) -> None:
        copy = self._copies[place]
        try:
            copy.jobs[0].reply = copy.pipe.recv()
        except (EOFError, OSError):
            self._lose(place)
            return
        copy.jobs.popleft()
        if copy.jobs:
            self._send(place)

    def _lose(self, place: int) -> None:
        jobs, cause = self._copies[place].jobs, self._end(place)
        if not self._copies:
            raise RunError(f"Every worker has died, the last {cause}. Fewer take less memory.")
        log.warning("A worker died %s. The others serve its sites.", cause)
        for job in jobs:
            self._queue(place, job)

    def _end(self, place: int) -> str:
        """Return how the copy ended."""
        copy = self._copies.pop(place)
        os.kill(copy.process, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(copy.process, 0)[1])
        copy.pipe.close()
        return f"by signal {-status}" if status < 0 else f"with status {status}"


def _serve(pipe: Connection, handle: Handle) -> NoReturn:
    """Answer messages. Nothing of the parent's may run here: no clean-up, and no display."""
    try:
        gc.freeze()  # a collection would write to the shared pages, and so copy them
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears Ctrl-C too, and ends it
        libc = ctypes.CDLL(None)
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # Else glibc returns each step's tensors to the system, and faults them in again.
        if hasattr(libc, "mallopt"):
            libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
            libc.mallopt(_M_TRIM_THRESHOLD, 2**27)
        # The progress display's thread may have held the lock of the old streams.
        sys.stdout, sys.stderr = (os.fdopen(os.dup(number), "w", 1) for number in (1, 2))
        while True:
            message = pipe.recv()
            try:
                pipe.send(handle(message))
            except Exception:
                pipe.send(RunError(f"A worker failed: {traceback.format_exc()}"))
    finally:
        os._exit(1)
