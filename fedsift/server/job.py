"""What the server needs for a run, and the two outsiders that it talks to."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from fedsift.config.schema import Config
from fedsift.core.stats import SiteStats
from fedsift.core.tensors import Tensors
from fedsift.models.pretrained import starting_weights
from fedsift.models.spec import ModelSpec
from fedsift.store.claim import Start, claimed
from fedsift.store.run_folder import RunFolder
from fedsift.store.site_folder import SiteFolder


class Scorer(Protocol):
    """Holds the test rows and any true labels. Strategies never get it."""

    def accuracy(self, state: Tensors) -> dict[str, float | None]: ...

    def final(
        self, state: Tensors, folder_of: Callable[[str], SiteFolder]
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
    spec: ModelSpec
    sites: dict[str, SiteStats]
    weights: Tensors  # to start from
    folder: RunFolder
    scorer: Scorer
    notes: list[str]
    watcher: Watcher
    started: float  # by `time.monotonic`
    checkpoint: dict[str, Any] | None  # to go on from
    absentees: Callable[[int], dict[str, str]]  # a simulation's, and why

    @property
    def rounds_done(self) -> int:
        """Before this process took the run up."""
        return self.checkpoint["metrics"].count("\n") if self.checkpoint else 0

    @property
    def finished(self) -> bool:
        return (self.folder.path / "result.json").exists()


@contextmanager
def open_job(
    config: Config,
    spec: ModelSpec,
    sites: dict[str, SiteStats],
    scorer: Scorer,
    start: Start,
    out: Path,
    watcher: Watcher,
    started: float,
    resume: bool,
    absentees: Callable[[int], dict[str, str]] = lambda round: {},
) -> Iterator[Job]:
    """Hold the run folder, for a run that has passed every other check."""
    weights = starting_weights(spec.architecture, config)  # the last thing that can be refused
    with claimed(out, config, start, resume) as start:
        folder = RunFolder(out, [] if config.data.is_deployed() else list(sites))
        own = weights, folder, scorer, start.notes, watcher, started, folder.read_checkpoint()
        watcher.run_started(job := Job(config, spec, sites, *own, absentees))
        yield job
