"""Run the update of a review's files in a thread, soon after each change."""

import sys
import threading
import time
from collections.abc import Callable

from fedsift.store.files import paced_writes

_GIVE_WAY_SECONDS = 0.03  # enough for a request of the page
_SWITCH_SECONDS = 0.0002  # how long Python lets a thread wait for another; by default 5 ms
_RETRY_SECONDS = 2  # after a failure, such as a spreadsheet's lock on audit.csv


class BackgroundUpdates:
    """Calls a function after each `request`. Requests that come while it is busy share one call.

    After a call it rests for as long as the call took. So a small site's files follow each decision
    at once, and a large site's take half of a processor at most.

    Python runs one thread at a time, so making a large file would slow the page's requests. The
    thread therefore stands still for a moment after each `give_way`.

    Args:
        update: The function. If it raises, it is called again. It must report its own errors.
    """

    def __init__(self, update: Callable[[], None]) -> None:
        self._update = update
        self._requested = threading.Event()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._quiet_until = 0.0
        self._usual_switch_seconds = sys.getswitchinterval()

    def start(self) -> None:
        """Start the thread."""
        self._stopping.clear()
        sys.setswitchinterval(_SWITCH_SECONDS)
        self._thread = threading.Thread(target=self._run, name="fedsift-review-files", daemon=True)
        self._thread.start()

    def request(self) -> None:
        """Ask for a call. Before `start`, it is only noted."""
        self._requested.set()

    def give_way(self) -> None:
        """Let the caller's work go first."""
        self._quiet_until = time.monotonic() + _GIVE_WAY_SECONDS

    def stop(self) -> None:
        """Wait for any call that has begun, and end the thread."""
        self._stopping.set()
        self._requested.set()
        if self._thread:
            self._thread.join()
        sys.setswitchinterval(self._usual_switch_seconds)

    def _pause(self) -> None:
        self._stopping.wait(max(self._quiet_until - time.monotonic(), 0))

    def _run(self) -> None:
        while not self._stopping.is_set():
            self._requested.wait()
            self._pause()
            self._requested.clear()
            if self._stopping.is_set():
                return
            started = time.monotonic()
            min_rest_seconds = 0
            try:
                with paced_writes(self._pause):
                    self._update()
            except Exception:
                self._requested.set()
                min_rest_seconds = _RETRY_SECONDS
            self._stopping.wait(max(time.monotonic() - started, min_rest_seconds))
