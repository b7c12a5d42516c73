"""What the server needs for a run, and the two outsiders that it talks to."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from fedsift.config.schema import Config
from fedsift.data.traits import Member
from fedsift.models.card import ModelCard
from fedsift.models.network import State
from fedsift.store.run_folder import RunFolder
from fedsift.store.site_folder import SiteFolder


class Scorer(Protocol):
    """Holds the test rows and any true labels. Strategies never get it."""

    def accuracy(self, state: State) -> dict[str, float | None]: ...

    def final(
        self, state: State, folder_of: Callable[[str], SiteFolder]
    ) -> tuple[dict[str, Any], dict[str, Any]]: ...


class Watcher:
    """Is told of a run's progress. This one shows nothing."""

    def features_made(self, done: int, total: int) -> None:
        """Take how far a frozen encoder has come."""

    def run_started(self, job: Job) -> None:
        """Take a job that has passed every check."""

    def round_ended(self, metrics: dict[str, Any]) -> None:
        """Take one line of metrics.jsonl."""

    def run_ended(self, result: dict[str, Any]) -> None:
        """Take the content of result.json."""


@dataclass(frozen=True)
class Job:
    config: Config
    card: ModelCard
    members: dict[str, Member]
    weights: State  # to start from
    folder: RunFolder
    scorer: Scorer
    notes: list[str]
    watcher: Watcher
    started: float  # by `time.monotonic`
    checkpoint: dict[str, Any] | None = None  # to go on from
    absentees: Callable[[int], dict[str, str]] = lambda round: {}  # a simulation's, and why

    @property
    def rounds_done(self) -> int:
        """Before this process took the run up."""
        return self.checkpoint["metrics"].count("\n") if self.checkpoint else 0

    @property
    def finished(self) -> bool:
        return (self.folder.path / "result.json").exists()
