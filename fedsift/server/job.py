"""What the server needs for a run, and the two outsiders that it talks to."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

from fedsift.client import transcript
from fedsift.config.schema import Config
from fedsift.core.stats import SiteStats
from fedsift.core.tensors import Tensors
from fedsift.messages import Call, Reply
from fedsift.models.inference.site_offsets import SiteOffsets
from fedsift.models.networks.pretrained import StartingWeights
from fedsift.models.spec import ModelSpec
from fedsift.store.claim import Start, claimed
from fedsift.store.run_folder import RunFolder
from fedsift.store.site_folder import SiteFolder


class Scorer(Protocol):
    """Holds the test rows and any true labels. Strategies never get it."""

    def accuracy(self, state: Tensors) -> dict[str, float | None]: ...

    def relabel_precision(
        self, versions: dict[str, int], folder_of: Callable[[str], SiteFolder]
    ) -> float | None: ...

    def wrong_in_training(
        self, versions: dict[str, int], folder_of: Callable[[str], SiteFolder]
    ) -> float | None: ...

    def final(
        self,
        state: Tensors,
        temperature: float,
        site_offsets: SiteOffsets,
        folder_of: Callable[[str], SiteFolder],
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Score the finished model. Return result.json's overall figures, and each site's."""


class Watcher:
    """Is told of a run's progress. This one shows nothing."""

    on_round: Callable[[dict[str, Any]], object] | None = None  # the user's

    def features_made(self, done: int, total: int) -> None:
        """Take how far a frozen encoder has come."""

    def run_started(self, job: "Job") -> None:
        """Take a job that has passed every check."""

    def round_ended(self, metrics: dict[str, Any]) -> None:
        """Take one line of metrics.jsonl."""

    def run_ended(self, result: dict[str, Any]) -> None:
        """Take the content of result.json."""


@dataclass
class Job:
    """A run that has been opened. Use it inside `hold`."""

    config: Config
    spec: ModelSpec
    sites: dict[str, SiteStats]
    scorer: Scorer
    start: Start
    out: Path
    watcher: Watcher
    started: float  # by `time.monotonic`
    absentees: Callable[[int], dict[str, str]] = lambda round: {}  # a simulation's, and why
    opening: Sequence[tuple[Call, Reply]] = ()  # a simulation's messages so far, for its transcript

    @contextmanager
    def hold(self, resume: bool) -> Iterator[Self]:
        """Hold the run folder. A resumed run takes its ``start`` and ``checkpoint`` from there."""
        self.weights = StartingWeights.of(self.spec.architecture, self.config)  # the last refusal
        with claimed(self.out, self.config, self.start, resume) as self.start:
            inside = [] if self.config.data.is_deployed() else list(self.sites)
            self.folder = RunFolder(self.out, inside)
            self.checkpoint = self.folder.read_checkpoint()
            self.watcher.run_started(self)
            yield self

    def record(self, call: Call, reply: Reply) -> None:
        """Add a message to a simulated site's transcript."""
        for site in call.sites:
            transcript.record(self.folder.site(site).path, call, reply)

    @property
    def rounds_done(self) -> int:
        """Before this process took the run up."""
        return int(self.checkpoint["metrics"].count("\n")) if self.checkpoint else 0

    @property
    def finished(self) -> bool:
        return (self.out / "result.json").exists()
