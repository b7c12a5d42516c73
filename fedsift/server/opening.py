"""Open a run: the sites agree on their columns, classes and encoder, and report their totals.

A deployment and a simulation do this alike. They differ in ``connect``, which returns the sites
for what has been agreed so far. A simulation has none until the classes are known, as it may share
the rows by their labels, so at first all its files answer as one site.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from fedsift.client.dataset import DataContext, LocalDataset
from fedsift.client.trainers.choice import named_trainer
from fedsift.config.schema import Config
from fedsift.core.errors import InputError, some
from fedsift.core.federation import Federation, LocalFederation
from fedsift.core.stats import DatasetInfo, SiteStats
from fedsift.core.task import Q, R, Task
from fedsift.data.arrays import FEATURELESS
from fedsift.data.built_in.catalogue import DATA_SETS
from fedsift.data.columns.agreement import Choices, agree, number_columns
from fedsift.data.columns.comparison import label_notes, site_notes
from fedsift.data.columns.encoders import (
    ImageEncoder,
    MatrixEncoder,
    TableEncoder,
    TensorEncoder,
    row_shape,
)
from fedsift.data.columns.matrices import sizes_differ
from fedsift.data.columns.summaries import Question, Summary, common_shape
from fedsift.data.dataset import DataSchema
from fedsift.data.labels.classes import find_classes
from fedsift.data.labels.coding import in_order
from fedsift.data.layout import common_layout, matrix_columns
from fedsift.models.inference.frozen import Frozen
from fedsift.models.spec import CONVENTIONS, ModelSpec
from fedsift.server import opening_tasks as tasks
from fedsift.server.architecture import architecture_for
from fedsift.server.defaults import resolve_defaults
from fedsift.server.pieces import agree_on_pieces

Connect = Callable[[DataSchema], Federation]
Stats = dict[str, SiteStats]
Resolved = tuple[Config, ModelSpec, Stats]


def ask_all(federation: Federation, asked: Task[Q, R], request: Q) -> dict[str, R]:
    """Return every site's result, in the order of the federation's sites."""
    results = federation.gather(asked, request)
    if len(results) < len(federation.sites):
        federation.fail("start")
    return {site: results[site] for site in federation.sites}


@dataclass(frozen=True)
class _Surveyed:
    federation: Federation
    schema: DataSchema

    def summary(self, question: Question) -> Summary:
        summed = self.federation.sum(tasks.summary, tasks.Survey(self.schema, question))
        return (summed or self.federation.fail("start")).total

    def categories(self, columns: list[str]) -> dict[str, list[str]]:
        survey = tasks.Survey(self.schema, Question(look=columns))
        sites = ask_all(self.federation, tasks.categories, survey)
        found = [own.common for own in sites.values()]
        return {name: sorted({v for own in found for v in own.get(name, ())}) for name in columns}


@dataclass(frozen=True)
class Opening:
    config: Config
    connect: Connect
    frozen: Frozen | None
    notes: list[str]
    tensors: TensorEncoder | None = None  # if the rows are to reach the network as they came

    def agree(self) -> tuple[DataSchema, Stats]:
        """Return how every site reads its rows, and the totals by which defaults are chosen."""
        config = self.config
        if config.privacy.public:
            schema, typical = self._from_public_rows()
            trainers = {site: named_trainer(config, site) for site in self.connect(schema).sites}
            stats = {s: typical.model_copy(update={"trainer": t}) for s, t in trainers.items()}
            return schema, stats
        schema = self._on_tables() if config.data.is_table() else self._on_arrays()
        if self.frozen and isinstance(schema.encoder, ImageEncoder):  # it stands for the pixels
            self.frozen.suit_images(schema.encoder, config.model.resolution)
            encoder = schema.encoder.model_copy(update={"size": self.frozen.width})
            schema = schema.model_copy(update={"encoder": encoder})
        stats = ask_all(self.connect(schema), tasks.site_stats, schema)
        if config.data.is_table() and config.sites.partition in (None, "files"):
            sound = {
                site: s.counts for site, s in stats.items() if len(s.counts) == len(schema.classes)
            }
            self.notes.extend(label_notes(sound, schema.classes))
        if config.data.is_table():
            self.notes.extend(_sets_note(stats, config))
        return schema, stats

    def resolve(self, schema: DataSchema, sites: Stats, decided: dict[str, Any]) -> Resolved:
        """Return the config with every default, the model, and what the server may know."""
        assert schema.encoder
        data, frozen = self.config.data, self.frozen
        mirrors = DATA_SETS[data.name].mirrors if data.name else True
        info = DatasetInfo(row_shape(encoder := schema.encoder), data.is_graph(), mirrors, sites)
        if isinstance(encoder, TableEncoder):
            plain = not encoder.passes() and not (encoder.vectors and not encoder.numbers())
            numbers = tuple(encoder.numbers()) if plain else None
            info = replace(info, words=encoder.is_words(), numbers=numbers)
        elif isinstance(encoder, ImageEncoder):
            info = replace(info, floats=bool(encoder.floats), normalised=encoder.normalised)
        config = resolve_defaults(self.config, info, decided, self.notes)
        network, backbone = architecture_for(config, info), frozen.spec if frozen else None
        if isinstance(encoder, ImageEncoder):
            network = replace(network, value_range=encoder.floats)
        if network.name == "piecewise":
            asked = None if config.privacy.epsilon else self.connect(schema)
            network = replace(network, pieces=agree_on_pieces(asked, schema, info))
        spec = ModelSpec(architecture=network, backbone=backbone, graph=info.graph, **dict(schema))
        spec.conventions = data.model_dump(include=CONVENTIONS, exclude_none=True)
        spec.files_are_sites = data.is_deployed() or config.sites.partition == "files"
        if data.site:  # its column follows those of the label and of any true label
            spec.site_column = schema.unused[2 if data.true_label else 1]
        if config.privacy.epsilon:  # no total
            zeros = [0] * len(schema.classes)
            sites = {name: SiteStats(trainer=s.trainer, counts=zeros) for name, s in sites.items()}
        return config, spec, sites

    def _on_arrays(self) -> DataSchema:
        layouts = ask_all(self.connect(DataSchema()), tasks.array_layout, None)
        shape = _common({site: own.shape for site, own in layouts.items()}, "features")
        first, *others = (own.classes for own in layouts.values())
        classes = first if all(o == first for o in others) else in_order(set(first).union(*others))
        if self.config.data.name:
            return DataSchema(classes=classes, encoder=ImageEncoder(column="image", shape=shape))
        return DataSchema(
            classes=classes, encoder=self._on_matrix(DataSchema(classes=classes), shape[0])
        )

    def _on_matrix(self, schema: DataSchema, width: int) -> MatrixEncoder:
        scale, sites = self.config.data.scale, self.connect(schema)
        if scale == "auto":
            summed = sites.sum(tasks.column_sizes, tasks.Matrix(schema, width)) or sites.fail(
                "start"
            )
            if sizes_differ(*summed.total.sums.numpy()):
                scale = "columns"
                self.notes.append(
                    "The columns differ widely in size, so each is scaled as a table's would be. "
                    "data.scale=common keeps their sizes."
                )
        if scale != "columns":
            return MatrixEncoder(width=width)
        columns = number_columns(_Surveyed(sites, schema), matrix_columns(width))
        return MatrixEncoder(width=width, columns=columns)

    def _on_tables(self) -> DataSchema:
        headers = ask_all(sites := self.connect(DataSchema()), tasks.header, None)
        layout = common_layout(headers, self.config.data.named_columns(), self.notes)
        found = ask_all(sites, tasks.columns, DataSchema(layout=layout))
        parts = {
            site: (c.features, c.keep, c.unused, c.image, c.vectors) for site, c in found.items()
        }
        features, keep, unused, image, vectors = _common(parts, "features, label or images")
        labels = sum((Counter(own.labels) for own in found.values()), Counter[str]())
        marks = sum((Counter(own.marks) for own in found.values()), Counter[str]())
        classes = find_classes(labels, marks, unused[0], self.config.data, self.notes)
        schema = DataSchema(layout=layout, unused=unused, classes=classes)
        encoder: Any
        if self.tensors and image:
            encoder = self.tensors
        elif self.tensors and set(matrix_columns(self.tensors.shape[0])) <= set(features):
            encoder = self._on_vectors(schema, self.tensors, features)
        elif image:
            encoder = self._on_images(schema, image)
        else:
            encoder = self._on_columns(schema, features, keep, vectors)
        return schema.model_copy(update={"encoder": encoder})

    def _on_vectors(
        self, schema: DataSchema, tensors: TensorEncoder, features: list[str]
    ) -> TensorEncoder:
        """A data set's item may hold more than its tensor, such as an attention mask."""
        names = matrix_columns(tensors.shape[0])
        if others := sorted({name.partition("[")[0] for name in features} - set(names)):
            self.notes.append(f"The network gets one tensor for a row. Left out: {some(others)}.")
        columns = number_columns(_Surveyed(self.connect(schema), schema), names)
        return tensors.model_copy(update={"columns": columns})

    def _on_images(self, schema: DataSchema, column: str) -> ImageEncoder:
        data = self.config.data
        sizes = list(ask_all(self.connect(schema), tasks.image_sizes, schema).values())
        low, high = min(own.low for own in sizes), max(own.high for own in sizes)
        depth = (low, high) if low < high and data.scale != "none" else None
        shape, floats = sizes[0].own or common_shape(sizes), sizes[0].floats
        if side := data.image_size:
            shape = shape[0], side, side
        encoder = ImageEncoder(column=column, shape=shape, depth=depth, floats=floats)
        if self.frozen and encoder.normalised:
            raise InputError("model.backbone normalises images itself. Give them from 0 to 1.")
        return encoder.model_copy(update={"floats": None}) if self.frozen else encoder

    def _on_columns(
        self, schema: DataSchema, features: list[str], keep: list[str], vectors: dict[str, int]
    ) -> TableEncoder:
        federation, frozen = self.connect(schema), self.frozen
        if frozen and frozen.for_images:
            raise InputError(
                f"model.backbone={frozen.name} is for images, but no column holds any."
            )
        if self.config.data.is_graph() and not features and not frozen:
            self.notes.append(FEATURELESS)
            return TableEncoder(columns=[])

        data, least = self.config.data, self.config.privacy.least_rows
        words = frozen.width if frozen else None, data.words == "all", least
        choices = Choices(keep, *words, bool(data.group), vectors, data.scale, data.dates)
        encoder = agree(_Surveyed(federation, schema), features, choices, self.notes)
        if frozen and not encoder.passes():
            raise InputError(
                f"model.backbone={frozen.name} is for text, but no column holds free text."
            )
        agreed = schema.model_copy(update={"encoder": encoder})
        notes, units = site_notes(ask_all(federation, tasks.oddities, agreed))
        self.notes.extend(notes)
        return encoder.model_copy(update={"units": units})

    def _from_public_rows(self) -> tuple[DataSchema, SiteStats]:
        """Under differential privacy no site is asked. Public rows answer in their place."""
        whole = {"test_fraction": 0, "validation_fraction": 0, "limit": None, "decisions": None}
        public_rows = {"path": self.config.privacy.public, "words": "all"}  # the sites' may differ
        data = self.config.data.model_copy(update=whole | public_rows)
        privacy = self.config.privacy.model_copy(update={"public": None, "epsilon": None})
        config = self.config.model_copy(update={"data": data, "privacy": privacy})
        dataset = LocalDataset(config, self.frozen, self.notes, site="public")
        public = LocalFederation({"public": DataContext(dataset, "public")})
        try:
            schema, stats = replace(self, config=config, connect=lambda _: public).agree()
        except InputError as error:
            raise InputError(f"privacy.public is read as {error}") from None
        return schema, stats["public"]


def _sets_note(sites: Stats, config: Config) -> list[str]:
    """Say how lists of labels are read, unless the user has said that they are candidates."""
    rows = sum(site.sets for site in sites.values())
    if not rows or config.data.candidates:
        return []
    return [
        f"{rows:,} rows list several labels. Exactly one of each list is taken to be true, which "
        "does not suit tags that are all true. corrected.csv keeps the lists. If they are "
        "candidates, set data.candidates='|' to have the probable one written there."
    ]


def _common(by_site: Mapping[str, Any], what: str) -> Any:
    (first, value), *others = by_site.items()
    for site, other in others:
        if other != value:
            raise InputError(f"{site} and {first} differ in their {what}.")
    return value
