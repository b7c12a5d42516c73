"""runs/.progress.json, at the server and at each site: how far the latest run is.

`deploy.run.recording` writes it, and ``fedsift deploy status`` reads it. No run depends on it, so a
file that cannot be written or read is no error. This module loads no PyTorch.
"""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Literal, Self

from pydantic import AwareDatetime, BaseModel, Field

from fedsift.core.errors import StoreError, some
from fedsift.store.files import write_unsynced

HEARTBEAT_SECONDS = 5  # between the server's writes, for as long as its run is alive

Stage = Literal["opening", "training", "auditing", "finished", "stopped", "failed"]

_FILE = ".progress.json"
_MAX_SILENCE = timedelta(seconds=12 * HEARTBEAT_SECONDS)  # of a server whose run is alive
_now = partial(datetime.now, UTC)


class RunProgress(BaseModel, frozen=True):
    """The latest run, as one machine last saw it.

    Attributes:
        run: The name of the run's folder.
        stage: What the run is doing, or how it has ended.
        round: The round in training, or the last one that began. It is 0 before the first.
        rounds: The most rounds that the run may take, or 0 while that is not known.
        reason: Why the run has failed, on one line.
        attempt: Tells this run from an earlier one of the same name.
        sites: At the server, the names of the run's sites.
        awaited: At the server, the sites that must connect before an opened run goes on.
        awaited_until: When it stops waiting for those.
        since: When the stage or the round began.
        updated: When the file was last written.
    """

    format: Literal[1] = 1
    run: str
    stage: Stage
    round: int = 0
    rounds: int = 0
    reason: str = ""
    attempt: str = ""
    sites: list[str] = []
    awaited: list[str] = []
    awaited_until: AwareDatetime = Field(default_factory=_now)
    since: AwareDatetime = Field(default_factory=_now)
    updated: AwareDatetime = Field(default_factory=_now)

    @property
    def has_ended(self) -> bool:
        """Whether the run has finished, stopped or failed."""
        return self.stage in ("finished", "stopped", "failed")

    @property
    def is_alive(self) -> bool:
        """At the server, whether the run is going on. One that was killed only falls silent."""
        return not self.has_ended and _now() - self.updated <= _MAX_SILENCE

    def describe_wait(self) -> str:
        """Return a sentence on the sites that the run is waiting for, or "" if there are none."""
        if not self.awaited:
            return ""
        end = f"{self.awaited_until.astimezone():%H:%M %Z}"
        return f"The run waits for {some(self.awaited)} to connect, until {end} at the latest."

    @classmethod
    def read(cls, runs: Path) -> Self | None:
        """Return the progress in a runs/ folder, or None if it has none that can be read."""
        try:
            return cls.model_validate_json((runs / _FILE).read_bytes())
        except (OSError, ValueError):
            return None

    def write(self, runs: Path) -> None:
        """Store this in a runs/ folder. If the run is where it was, ``since`` keeps its value."""
        times = {"updated": _now()}
        stored = self.read(runs)
        if stored and stored._position == self._position:
            times["since"] = stored.since
        with suppress(StoreError):
            write_unsynced(runs / _FILE, self.model_copy(update=times).model_dump_json())

    @property
    def _position(self) -> tuple[str, Stage, int]:
        return self.attempt, self.stage, self.round
