"""Tell a stalled worker from a slow one.

A worker may serve many sites in one call, so no deadline fits its replies. But one that is stopped
or deadlocked uses no processor time, while a slow one does.
"""

import time
from contextlib import suppress

import psutil

POLL_SECONDS = 0.5

# sites.timeout may be tiny where it only defines simulated stragglers, and a disk may be busy.
MIN_STALL_SECONDS = 5


def stall_limit(timeout: float) -> float:
    """Return for how many seconds a worker may stall, given ``sites.timeout``."""
    return max(timeout, MIN_STALL_SECONDS)


class StallClock:
    """Counts for how long a process has used no processor time.

    It counts ticks and not elapsed time, so suspending the whole run is not taken for a stall.
    """

    def __init__(self, process: psutil.Process) -> None:
        self._process = process
        self._cpu_seconds = -1.0
        self.seconds = 0.0

    def tick(self) -> None:
        """Check the process's processor time. Call this every `POLL_SECONDS`."""
        cpu_seconds = self._cpu_seconds
        with suppress(psutil.Error):
            times = self._process.cpu_times()
            cpu_seconds = times.user + times.system
        if cpu_seconds == self._cpu_seconds:
            self.seconds += POLL_SECONDS
        else:
            self._cpu_seconds = cpu_seconds
            self.seconds = 0


def kill_if_stalled(pid: int, limit: float) -> None:
    """Watch a process until it makes progress. Kill it if it makes none for ``limit`` seconds."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        clock = StallClock(process)
        clock.tick()
        while clock.seconds < limit:
            time.sleep(POLL_SECONDS)
            clock.tick()
            if clock.seconds == 0:
                return
        process.kill()
