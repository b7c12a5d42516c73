"""Build the simulated sites from a config, and open their run."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import joblib
import numpy as np

from fedsift.client.dataset import DataContext
from fedsift.config.schema import Config, as_tuple
from fedsift.core.errors import InputError, some
from fedsift.core.evidence import NO_LABEL, is_informative
from fedsift.core.federation import Federation, LocalFederation
from fedsift.core.seeds import generator
from fedsift.core.stats import SiteStats
from fedsift.data.columns.encoders import TensorEncoder
from fedsift.data.dataset import DataSchema, Dataset
from fedsift.data.digests import data_digests
from fedsift.data.labels.coding import label_type
from fedsift.data.readers.python_objects import Frames
from fedsift.data.site_data import SiteData
from fedsift.data.tables import Table
from fedsift.evaluation.scoring import Scorer
from fedsift.models.device import choose_device
from fedsift.models.inference.frozen import Frozen, Progress
from fedsift.models.spec import ModelSpec
from fedsift.server.job import Job, Watcher
from fedsift.server.opening import Opening
from fedsift.sim.dataset import NoisyDataset
from fedsift.sim.own_network import tried_at_sites, with_tensors_as_given
from fedsift.sim.partitions import site_settings
from fedsift.sim.recorded_opening import Messages, recorded
from fedsift.store.start_file import Start


@dataclass(frozen=True)
class Simulation:
    config: Config
    spec: ModelSpec
    stats: dict[str, SiteStats]
    sites: dict[str, SiteData]  # those that hold rows
    scorer: Scorer  # alone in holding true labels
    notes: list[str]
    opening: Messages  # under privacy.transcript
    auto_device: bool  # whether the user left the device open
    from_python: bool  # whether data frames, arrays or a partition were given as objects

    @cached_property
    def digests(self) -> dict[str, str]:
        return data_digests(self.config.data, self.sites)

    def driver_config(self) -> Config:
        """Return the config with this process's device. ``config`` has that of the workers."""
        return self.config.model_copy(update={"device": self.scorer.config.device})

    def job(self, out: Path, watcher: Watcher, started: float) -> Job:
        """Hand the server all of it but the sites."""
        config, stats = self.config, self.stats
        start = Start(notes=self.notes, digests=self.digests)
        away = partial(absentees, config, stats)
        known = config, self.spec, stats, self.scorer, start
        return Job(*known, out, watcher, started, away, self.opening)


def simulate(
    config: Config,
    frames: Frames | None = None,
    progress: Progress = lambda done, total: None,
    read: tuple[Table, list[str]] | None = None,
    may_join: bool = True,
) -> Simulation:
    """Load and share out the data, and add noise. Bad input is refused here, before any start.

    ``read`` is ``data.path`` with its notes, if that has been read already. Without
    ``may_join``, ``ray.address`` does nothing.
    """
    if config.data.is_deployed():
        raise InputError("These settings are a deployment's, whose data is at its sites.")
    open_run = partial(_simulate, config, frames, progress, read, may_join)
    return with_tensors_as_given(open_run, config, frames)


def _simulate(
    config: Config,
    frames: Frames | None,
    progress: Progress,
    read: tuple[Table, list[str]] | None,
    may_join: bool,
    tensors: TensorEncoder | None,
    notes: list[str],
) -> Simulation:
    wanted, joins = config.device, may_join and config.ray.cluster() and config.engine != "local"
    cluster_gpus = joins and wanted == "cuda"  # this machine then needs none
    config = config.model_copy(update={"device": choose_device("auto" if cluster_gpus else wanted)})
    if joins and config.precision == "auto" and "cuda" in (wanted, config.device):
        config = config.model_copy(update={"precision": "full"})  # the GPUs there are unknown
    messages = Messages()
    dataset = NoisyDataset(config, Frozen.of(config, progress), notes, frames=frames)
    if read:
        dataset.table, notes[:0] = read

    def connect(schema: DataSchema) -> Federation:
        names: Iterable[str] = ["all files"]
        if dataset.given(schema).schema.classes:
            names = dataset.sites if schema.encoder else dataset.site_rows
        contexts = {name: DataContext(dataset, name) for name in names}
        if config.privacy.transcript and schema.classes:
            return recorded(contexts, config, messages)
        return LocalFederation(contexts)

    opening = Opening(config, connect, dataset.frozen, notes, tensors)
    schema, stats = opening.agree()
    _check_labels(dataset.sites.values(), dataset.rows, notes)
    decided = dataset.rows.settings | site_settings(config, dataset.rows, [])
    dataset.config, spec, stats = opening.resolve(schema, stats, decided)
    sites, test = dataset.sites.values(), dataset.encoded.test_features
    spec.architecture = tried_at_sites(spec, dataset.config, sites, test, notes)
    if frames and (cells := dataset.rows.cells) and as_tuple(config.data.path)[0] in frames:
        spec.label_type = label_type(cells.table.cells(cells.roles["data.label"]))
    scorer, config = dataset.scorer(spec), dataset.config
    if cluster_gpus and config.device == "cpu":
        config = config.model_copy(update={"device": "cuda"})
        scorer.threads = joblib.cpu_count()  # one would hold up the GPUs
    given = wanted == "auto", bool(frames)
    return Simulation(config, spec, stats, dataset.sites, scorer, notes, messages, *given)


def _check_labels(sites: Iterable[SiteData], dataset: Dataset, notes: list[str]) -> None:
    evidence = np.concatenate([site.training_evidence() for site in sites])
    informative = is_informative(evidence)
    if not informative.any():
        raise InputError("No training row has a label. Lower noise.rate or raise data.limit.")
    if unlabelled := int((~is_informative(dataset.evidence[: dataset.trained])).sum()):
        notes.append(f"{unlabelled:,} training rows have no label; the audit suggests one.")
    counts = evidence[informative].sum(0)
    for rows, words in enumerate(["no training row", "only one training row"]):
        if rare := [repr(dataset.classes[j]) for j in np.flatnonzero(counts == rows)]:
            notes.append(f"Classes with {words}: {some(rare)}.")
    tested = dataset.graph.test_labels if dataset.graph else dataset.test_labels
    if (tested == NO_LABEL).all():
        notes.append("There are no test rows, so accuracy is not measured.")


def absentees(config: Config, sites: Iterable[str], round: int) -> dict[str, str]:
    """Return the sites from which no answer comes in time, and why. Nobody waits for a delay."""
    settings, absent = config.sites, {}
    for site in sites if settings.dropout or settings.stragglers else ():
        rng = generator(config.seed, "faults", site, round)
        away, slow = rng.random(2) < (settings.dropout, settings.stragglers)
        if away:
            absent[site] = "it dropped out (simulated)"
        elif slow and (delay := rng.exponential(settings.delay)) > settings.timeout:
            absent[site] = f"it took {delay:.3g} s, and has {settings.timeout:g} (simulated)"
    return absent
