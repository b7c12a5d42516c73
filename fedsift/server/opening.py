"""Open a run: agree on how the sites read their rows, choose the defaults, and fix the model.

Simulations and deployments both open their runs with `open_run`. They differ only in the `Sites`
that they give it: `sim.simulation` has those of this process, and `deploy.run.server` those on
other machines.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

from fedsift.client.dataset import DataContext, LocalDataset
from fedsift.client.trainers.choice import named_trainer
from fedsift.config.schema import Config
from fedsift.core.errors import InputError
from fedsift.core.federation import Federation, LocalFederation
from fedsift.core.notes import add_note, add_notes
from fedsift.core.stats import DatasetInfo, SiteStats
from fedsift.data.built_in.catalogue import DATA_SETS
from fedsift.data.columns.comparison import label_notes
from fedsift.data.columns.encoders import ImageEncoder, TableEncoder, TensorEncoder, row_shape
from fedsift.data.dataset import DataSchema
from fedsift.models.inference.frozen import FrozenEncoder
from fedsift.models.networks.architecture import Architecture
from fedsift.models.spec import CONVENTIONS, ModelSpec
from fedsift.server import opening_tasks as tasks
from fedsift.server.agreement import Connect, agree_on_schema, ask_all
from fedsift.server.architecture import architecture_for
from fedsift.server.defaults import resolve_defaults
from fedsift.server.pieces import agree_on_pieces

Stats = dict[str, SiteStats]


class Sites(ABC):
    """The sites of a run that is being opened."""

    @abstractmethod
    def connect(self, schema: DataSchema) -> Federation:
        """Return the sites to ask, given what has been agreed so far."""

    @abstractmethod
    def check(self, schema: DataSchema, stats: Stats) -> None:
        """Refuse the run if the sites have nothing to train on."""

    def settings_from_data(self, schema: DataSchema) -> dict[str, Any]:
        """Return the keys that were decided as the data was read and shared out."""
        return {}

    @abstractmethod
    def try_network(self, schema: DataSchema, spec: ModelSpec, config: Config) -> Architecture:
        """Return the architecture with what a trial of a user's own network has found."""


@dataclass(frozen=True)
class OpenedRun:
    """All that is fixed before the first round.

    Attributes:
        config: The settings, with every default.
        spec: The model, and how rows are read for it.
        stats: What the server may know of each site.
    """

    config: Config
    spec: ModelSpec
    stats: Stats


def open_run(
    config: Config, sites: Sites, frozen: FrozenEncoder | None, tensors: TensorEncoder | None = None
) -> OpenedRun:
    """Ask the sites about their data, and settle all that depends on it.

    Args:
        config: The settings as the user gave them.
        sites: The sites of a simulation or of a deployment.
        frozen: The network of ``model.backbone``, if there is one.
        tensors: The encoder to use if the rows are to reach the network as they came.

    Raises:
        InputError: The data cannot be trained on with these settings.
    """
    if config.privacy.public:
        schema, stats = _survey_public_rows(config, sites.connect, frozen, tensors)
    else:
        schema, stats = _survey(config, sites.connect, frozen, tensors)
    sites.check(schema, stats)

    info = _dataset_info(config, schema, stats)
    resolved = resolve_defaults(config, info, sites.settings_from_data(schema))

    architecture = _architecture(resolved, schema, info, sites.connect)
    spec = _model_spec(config, resolved, schema, architecture, frozen)
    spec.architecture = sites.try_network(schema, spec, resolved)

    if resolved.privacy.epsilon:  # the server may know no total
        zeros = [0] * len(schema.classes)
        stats = {
            name: SiteStats(trainer=site.trainer, counts=zeros) for name, site in stats.items()
        }
    return OpenedRun(resolved, spec, stats)


def _survey(
    config: Config, connect: Connect, frozen: FrozenEncoder | None, tensors: TensorEncoder | None
) -> tuple[DataSchema, Stats]:
    """Return how every site reads its rows, and the totals by which defaults are chosen."""
    schema = agree_on_schema(config, connect, frozen, tensors)
    stats = ask_all(connect(schema), tasks.site_stats, schema)
    if config.data.is_table():
        if config.sites.partition in (None, "files"):
            _note_label_differences(stats, schema.classes)
        if not config.data.candidates:
            _note_label_lists(stats)
    return schema, stats


def _survey_public_rows(
    config: Config, connect: Connect, frozen: FrozenEncoder | None, tensors: TensorEncoder | None
) -> tuple[DataSchema, Stats]:
    """Survey ``privacy.public``, as differential privacy forbids asking the sites."""
    data = config.data.model_copy(
        update={
            "path": config.privacy.public,
            "words": "all",  # as the sites' words may differ from the public ones
            "test_fraction": 0,
            "validation_fraction": 0,
            "limit": None,
            "decisions": None,
        }
    )
    privacy = config.privacy.model_copy(update={"public": None, "epsilon": None})
    public_config = config.model_copy(update={"data": data, "privacy": privacy})
    dataset = LocalDataset(public_config, frozen, site="public")
    public = LocalFederation({"public": DataContext(dataset, "public")})
    try:
        schema, public_stats = _survey(public_config, lambda schema: public, frozen, tensors)
    except InputError as error:
        raise InputError(f"privacy.public is read as {error}") from None

    stats = {
        site: public_stats["public"].model_copy(update={"trainer": named_trainer(config, site)})
        for site in connect(schema).sites
    }
    return schema, stats


def _note_label_differences(stats: Stats, classes: list[str]) -> None:
    # A deployed site may send any number of counts. `Sites.check` refuses that later.
    counts = {name: site.counts for name, site in stats.items() if len(site.counts) == len(classes)}
    add_notes(label_notes(counts, classes))


def _note_label_lists(stats: Stats) -> None:
    rows = sum(site.sets for site in stats.values())
    if rows:
        add_note(
            f"{rows:,} rows list several labels. Exactly one of each list is taken to be true, "
            "which does not suit tags that are all true. corrected.csv keeps the lists. If they "
            "are candidates, set data.candidates='|' to have the probable one written there."
        )


def _dataset_info(config: Config, schema: DataSchema, stats: Stats) -> DatasetInfo:
    """Collect the facts about the data on which defaults depend."""
    data = config.data
    encoder = schema.encoder
    assert encoder
    mirrors = DATA_SETS[data.name].mirrors if data.name else True
    info = DatasetInfo(row_shape(encoder), data.is_graph(), mirrors, stats)
    if isinstance(encoder, TableEncoder):
        is_embedding = encoder.passes() or (encoder.vectors and not encoder.numbers())
        numbers = None if is_embedding else tuple(encoder.numbers())
        return replace(info, words=encoder.is_words(), numbers=numbers)
    if isinstance(encoder, ImageEncoder):
        return replace(info, floats=bool(encoder.floats), normalised=encoder.normalised)
    return info


def _architecture(
    config: Config, schema: DataSchema, info: DatasetInfo, connect: Connect
) -> Architecture:
    architecture = architecture_for(config, info)
    if isinstance(schema.encoder, ImageEncoder):
        architecture = replace(architecture, value_range=schema.encoder.floats)
    if architecture.name == "piecewise":
        federation = None if config.privacy.epsilon else connect(schema)
        architecture = replace(architecture, pieces=agree_on_pieces(federation, schema, info))
    return architecture


def _model_spec(
    config: Config,
    resolved: Config,
    schema: DataSchema,
    architecture: Architecture,
    frozen: FrozenEncoder | None,
) -> ModelSpec:
    """Describe the model. ``config`` is as the user gave it, and ``resolved`` has the defaults."""
    data = config.data
    backbone = frozen.spec if frozen else None
    spec = ModelSpec(
        architecture=architecture, backbone=backbone, graph=data.is_graph(), **dict(schema)
    )
    spec.conventions = data.model_dump(include=CONVENTIONS, exclude_none=True)
    spec.files_are_sites = data.is_deployed() or resolved.sites.partition == "files"
    if data.site:  # its column follows those of the label and of any true label
        spec.site_column = schema.unused[2 if data.true_label else 1]
    return spec
