"""Build the simulated sites from a config, and open their run."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import joblib
import numpy as np
from typing_extensions import override

from fedsift.client.dataset import DataContext
from fedsift.client.node import answer
from fedsift.config.schema import Config, as_tuple
from fedsift.core.errors import InputError, some
from fedsift.core.evidence import NO_LABEL, is_informative
from fedsift.core.federation import Federation, LocalFederation
from fedsift.core.notes import add_note, add_notes, collect_notes, notes_so_far
from fedsift.core.seeds import generator
from fedsift.core.stats import SiteStats
from fedsift.data.columns.encoders import TensorEncoder
from fedsift.data.dataset import DataSchema, Dataset
from fedsift.data.digests import data_digests
from fedsift.data.labels.label_cells import label_type
from fedsift.data.readers.python_objects import Frames
from fedsift.data.site_data import SiteData
from fedsift.data.tables import Table
from fedsift.evaluation.scoring import Scorer
from fedsift.messages import Call, Reply
from fedsift.models.device import choose_device
from fedsift.models.inference.frozen import FrozenEncoder, Progress
from fedsift.models.networks.architecture import Architecture
from fedsift.models.spec import ModelSpec
from fedsift.privacy.masks import serve_simulated
from fedsift.runtime.federation import GridFederation
from fedsift.runtime.transport import Transport
from fedsift.server.job import Job, Watcher
from fedsift.server.opening import Sites, Stats, open_run
from fedsift.server.opening_tasks import OPENING_TASKS
from fedsift.sim.dataset import NoisyDataset, schema_of
from fedsift.sim.partitions import site_settings
from fedsift.sim.user_network import try_at_sites, with_tensors_as_given
from fedsift.store.start_file import Start

Messages = list[tuple[Call, Reply]]


@dataclass(frozen=True)
class Simulation:
    """A simulated run that has been opened, and is ready to train.

    Attributes:
        config: The settings, with every default.
        spec: The model, and how rows are read for it.
        stats: What the server may know of each site.
        sites: The sites that hold rows.
        scorer: The only part that holds true labels.
        notes: What was inferred, skipped or left out so far.
        opening: Under ``privacy.transcript``, the messages by which the run was opened.
        auto_device: Whether the user left the device open.
        from_python: Whether data frames, arrays or a partition were given as objects.
    """

    config: Config
    spec: ModelSpec
    stats: dict[str, SiteStats]
    sites: dict[str, SiteData]
    scorer: Scorer
    notes: list[str]
    opening: Messages
    auto_device: bool
    from_python: bool

    @cached_property
    def digests(self) -> dict[str, str]:
        """Hashes of the data, by which a resumed run sees whether it has changed."""
        return data_digests(self.config.data, self.sites)

    def driver_config(self) -> Config:
        """Return the config with this process's device. ``config`` has that of the workers."""
        return self.config.model_copy(update={"device": self.scorer.config.device})

    def job(self, out: Path, watcher: Watcher, started: float) -> Job:
        """Return what the server needs: all but the sites' rows."""
        return Job(
            self.config,
            self.spec,
            self.stats,
            self.scorer,
            Start(notes=self.notes, digests=self.digests),
            out,
            watcher,
            started,
            absentees=partial(absentees, self.config, self.stats),
            opening=self.opening,
        )


def simulate(
    config: Config,
    frames: Frames | None = None,
    progress: Progress = lambda done, total: None,
    read: tuple[Table, list[str]] | None = None,
    may_join: bool = True,
) -> Simulation:
    """Load and share out the data, add noise, and open the run.

    Args:
        config: The settings as the user gave them.
        frames: The objects that the user gave from Python, which settings refer to by name.
        progress: Receives the progress of a frozen encoder.
        read: ``data.path`` and the notes on reading it, if it has been read already.
        may_join: False to ignore ``ray.address``.

    Raises:
        InputError: A setting or a file is wrong. No folder or worker exists yet.
    """
    if config.data.is_deployed():
        raise InputError("These settings are a deployment's, whose data is at its sites.")
    table, reading_notes = read or (None, [])

    def attempt(tensors: TensorEncoder | None, first_notes: Sequence[str]) -> Simulation:
        with collect_notes():  # so that the notes of a failed attempt are dropped with it
            add_notes([*reading_notes, *first_notes])
            return _simulate(config, frames, progress, table, may_join, tensors)

    return with_tensors_as_given(attempt, config, frames)


def _simulate(
    config: Config,
    frames: Frames | None,
    progress: Progress,
    table: Table | None,
    may_join: bool,
    tensors: TensorEncoder | None,
) -> Simulation:
    """Open the run once.

    ``tensors`` is the encoder that leaves the user's tensors as they came, or None to scale them.
    The other arguments are those of `simulate`.
    """
    wanted_device = config.device
    joins_cluster = may_join and config.ray.cluster() and config.engine != "local"
    uses_cluster_gpus = joins_cluster and wanted_device == "cuda"  # this machine then needs none
    device = choose_device("auto" if uses_cluster_gpus else wanted_device)
    config = config.model_copy(update={"device": device})
    if joins_cluster and config.precision == "auto" and "cuda" in (wanted_device, device):
        config = config.model_copy(update={"precision": "full"})  # the GPUs there are unknown

    dataset = NoisyDataset(config, FrozenEncoder.of(config, progress), frames=frames, table=table)
    sites = _SimulatedSites(dataset)
    opened = open_run(config, sites, dataset.frozen, tensors)

    spec = opened.spec
    schema = schema_of(spec)
    cells = dataset.split(schema).cells
    if frames and cells and as_tuple(config.data.path)[0] in frames:
        # Predictions get the type that the labels had in the user's data frame or array.
        spec.label_type = label_type(cells.table.cells(cells.roles["data.label"]))
    config = opened.config
    scorer = dataset.scorer(spec, config)
    if uses_cluster_gpus and config.device == "cpu":
        config = config.model_copy(update={"device": "cuda"})
        scorer.threads = joblib.cpu_count()  # scoring on one thread would hold up the GPUs
    return Simulation(
        config,
        spec,
        opened.stats,
        dataset.sites(schema),
        scorer,
        notes=notes_so_far(),
        opening=sites.messages,
        auto_device=wanted_device == "auto",
        from_python=bool(frames),
    )


@dataclass(frozen=True)
class _SimulatedSites(Sites):
    """Sites in this process, so that bad input ends a run before any worker starts.

    Attributes:
        dataset: The rows of all sites.
        messages: Under ``privacy.transcript``, each call and reply, until a run folder exists.
    """

    dataset: NoisyDataset
    messages: Messages = field(default_factory=list)

    @override
    def connect(self, schema: DataSchema) -> Federation:
        dataset = self.dataset
        if not schema.classes:
            # The rows may be shared out by their labels, so there are no sites yet.
            return LocalFederation({"all files": DataContext(dataset, "all files")})
        names = dataset.sites(schema) if schema.encoder else dataset.site_rows(schema)
        contexts = {name: DataContext(dataset, name) for name in names}
        config = dataset.config
        if not config.privacy.transcript:
            # Plain calls save packing each result, and masks that would only cancel.
            return LocalFederation(contexts)
        transport = _RecordingTransport(contexts, config.seed, self.messages)
        return GridFederation.before_stats(transport, contexts, 1, config.privacy)

    @override
    def check(self, schema: DataSchema, stats: Stats) -> None:
        _check_labels(self.dataset.sites(schema).values(), self.dataset.split(schema))

    @override
    def settings_from_data(self, schema: DataSchema) -> dict[str, Any]:
        rows = self.dataset.split(schema)
        return rows.settings | site_settings(self.dataset.config, rows)

    @override
    def try_network(self, schema: DataSchema, spec: ModelSpec, config: Config) -> Architecture:
        sites = self.dataset.sites(schema).values()
        return try_at_sites(spec, config, sites, self.dataset.encoded(schema).test_features)


class _RecordingTransport(Transport):
    """Calls the sites in this process with a deployment's messages, and keeps those."""

    def __init__(self, contexts: Mapping[str, DataContext], seed: int, messages: Messages) -> None:
        self.run = ""
        self.public_keys = {}
        self.deployed = ()
        self._contexts = contexts
        self._seed = seed
        self._messages = messages

    @override
    def hosts(
        self, sites: Collection[str], min_sites: int, seconds: float = math.inf
    ) -> dict[str, list[int]]:
        return {site: [0] for site in sites}

    @override
    def call(
        self, calls: Sequence[tuple[int, Call]], meanwhile: Callable[[], None] = lambda: None
    ) -> Iterator[Reply]:
        for _, call in calls:
            reply = serve_simulated(self._seed, self._serve, call)
            self._messages.append((call, reply))
            yield reply

    def _serve(self, call: Call) -> Reply:
        (task,) = (task for task in OPENING_TASKS if task.name == call.task)
        (site,) = call.sites
        return answer(task, self._contexts[site], call)


def _check_labels(sites: Iterable[SiteData], dataset: Dataset) -> None:
    """Refuse a run without any label. Note missing labels, rare classes and a lack of test rows."""
    evidence = np.concatenate([site.training_evidence() for site in sites])
    informative = is_informative(evidence)
    if not informative.any():
        raise InputError("No training row has a label. Lower noise.rate or raise data.limit.")
    is_unlabelled = ~is_informative(dataset.evidence[: dataset.trained])
    if dataset.graph:  # its test nodes are among the sites' rows, with their labels hidden
        is_unlabelled &= dataset.graph.test_labels[: dataset.trained] == NO_LABEL
    unlabelled = int(is_unlabelled.sum())
    if unlabelled:
        add_note(f"{unlabelled:,} training rows have no label; the audit suggests one.")
    counts = evidence[informative].sum(0)
    for count, description in [(0, "no training row"), (1, "only one training row")]:
        rare = [repr(dataset.classes[number]) for number in np.flatnonzero(counts == count)]
        if rare:
            add_note(f"Classes with {description}: {some(rare)}.")
    if dataset.validation:
        has_test_rows = is_informative(dataset.validation.evidence).any()
    else:
        test_labels = dataset.graph.test_labels if dataset.graph else dataset.test_labels
        has_test_rows = (test_labels != NO_LABEL).any()
    if not has_test_rows:
        add_note("There are no test rows, so accuracy is not measured.")


def absentees(config: Config, sites: Iterable[str], round: int) -> dict[str, str]:
    """Draw the sites that miss a round, each with its reason. No delay is really waited for."""
    settings = config.sites
    if not (settings.dropout or settings.stragglers):
        return {}
    absent = {}
    for site in sites:
        rng = generator(config.seed, "faults", site, round)
        drops_out, is_slow = rng.random(2) < (settings.dropout, settings.stragglers)
        if drops_out:
            absent[site] = "it dropped out (simulated)"
        elif is_slow:
            delay = rng.exponential(settings.delay)
            if delay > settings.timeout:
                absent[site] = f"it took {delay:.3g} s, and has {settings.timeout:g} (simulated)"
    return absent
