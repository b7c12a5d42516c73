"""A run that is ready to train, and the interfaces of its scorer and its progress display."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

from fedsift.client import transcript
from fedsift.config.schema import Config
from fedsift.core.stats import SiteStats
from fedsift.core.tensors import Tensors
from fedsift.evaluation.metrics.relabels import Measured
from fedsift.messages import Call, Reply
from fedsift.models.inference.site_offsets import SiteOffsets
from fedsift.models.networks.pretrained import StartingWeights
from fedsift.models.spec import ModelSpec
from fedsift.store.claim import claim_run_folder
from fedsift.store.run_folder import RunFolder
from fedsift.store.site_folder import SiteFolder
from fedsift.store.start_file import Start


class RunScorer(Protocol):
    """Scores a run against the test rows and any true labels. Strategies never get it.

    A simulation uses `evaluation.scoring.Scorer`, and a deployment the `DeployedScorer` in
    `deploy.run.scoring`.

    In its methods, ``state`` is the model's tensors, ``folder_of`` returns a site's folder, and
    ``versions`` says which of each site's stored states to read.
    """

    def accuracy(self, state: Tensors) -> dict[str, float | None]:
        """Return the model's scores on the test rows, under their names in metrics.jsonl."""

    def site_accuracies(self, state: Tensors, sites: Mapping[str, SiteStats]) -> dict[str, float]:
        """Return the model's accuracy at each of these sites for which it can be told."""

    def memorised(self, state: Tensors, site: str | None = None) -> Measured:
        """Return the share of wrong labels that the model predicts, at all sites or at one."""

    def method_figures(
        self,
        versions: dict[str, int],
        site_suspicions: Mapping[str, float],
        folder_of: Callable[[str], SiteFolder],
    ) -> dict[str, Any]:
        """Return a round's ``labels`` and ``suspicion``, if the true labels are known."""

    def relabel_precision(
        self, versions: dict[str, int], folder_of: Callable[[str], SiteFolder]
    ) -> float | None:
        """Return the share of the changes that the sites propose that are right, if known."""

    def final(
        self,
        state: Tensors,
        temperature: float,
        site_offsets: SiteOffsets,
        sites: Mapping[str, SiteStats],
        folder_of: Callable[[str], SiteFolder],
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Score the finished model. Return result.json's overall figures, and each site's."""


class Watcher:
    """Receives a run's progress. This base class ignores it, and subclasses display it.

    Attributes:
        on_round: The user's callback, which gets each round's line of metrics.jsonl.
    """

    on_round: Callable[[dict[str, Any]], object] | None = None

    def features_made(self, done: int, total: int) -> None:
        """Receive the progress of a frozen encoder."""

    def run_started(self, job: "Job") -> None:
        """Receive the job, once it has passed every check."""

    def round_ended(self, metrics: dict[str, Any]) -> None:
        """Receive one line of metrics.jsonl."""

    def run_ended(self, result: dict[str, Any]) -> None:
        """Receive the content of result.json."""


@dataclass
class Job:
    """Everything that the server needs to train. Use it inside `hold`.

    Attributes:
        config: The settings, with every default resolved.
        spec: The network, the classes, and how rows are encoded.
        sites: Each site's totals, by name.
        scorer: Scores the model after each round.
        start: The run's id, notes and digests of the data.
        out: The path of the run folder.
        watcher: Receives the progress.
        started: When the command began, by `time.monotonic`.
        absentees: In a simulation, returns the sites that miss a round, each with the reason.
        opening: In a simulation, the messages so far, which go into the sites' transcripts.
        weights: The network's starting weights. `hold` sets it.
        folder: The run folder. `hold` sets it.
        checkpoint: The checkpoint to resume from, or None. `hold` sets it.
    """

    config: Config
    spec: ModelSpec
    sites: dict[str, SiteStats]
    scorer: RunScorer
    start: Start
    out: Path
    watcher: Watcher
    started: float
    absentees: Callable[[int], dict[str, str]] = lambda round: {}
    opening: Sequence[tuple[Call, Reply]] = ()

    @contextmanager
    def hold(self, resume: bool) -> Iterator[Self]:
        """Lock the run folder. A resumed run takes its ``start`` and ``checkpoint`` from there."""
        # Bad weights are the last input that can be refused, and nothing has been written yet.
        self.weights = StartingWeights.of(self.spec.architecture, self.config)
        with claim_run_folder(self.out, self.config, self.start, resume) as start:
            self.start = start
            local_sites = [] if self.config.data.is_deployed() else list(self.sites)
            self.folder = RunFolder(self.out, local_sites)
            self.checkpoint = self.folder.read_checkpoint()
            self.watcher.run_started(self)
            yield self

    def record(self, call: Call, reply: Reply) -> None:
        """Add a call and its reply to the transcript of each simulated site that it was for."""
        for site in call.sites:
            transcript.record(self.folder.site(site).path, call, reply)

    @property
    def rounds_done(self) -> int:
        """The number of rounds that had been completed before this process resumed the run."""
        if not self.checkpoint:
            return 0
        return int(self.checkpoint["metrics"].count("\n"))

    @property
    def finished(self) -> bool:
        """Whether the run has written its result.json."""
        return (self.out / "result.json").exists()
