"""Open a run: the sites agree on their columns, classes and encoder, and report their totals.

A deployment and a simulation do this alike. They differ in ``connect``, which returns the sites
for what has been agreed so far. A simulation has none until the classes are known, as it may share
the rows by their labels, so at first all its files answer as one site.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from fedsift.client.dataset import DataContext, LocalDataset
from fedsift.client.trainers.choice import named_trainer, trainer_for
from fedsift.config.schema import Config
from fedsift.core.errors import InputError, Refusal
from fedsift.core.evidence import single_labels
from fedsift.core.federation import Federation, LocalFederation
from fedsift.core.stats import DatasetInfo, SiteStats
from fedsift.core.task import Count, Q, R, Task, task
from fedsift.data.arrays import FEATURELESS
from fedsift.data.built_in import DATA_SETS
from fedsift.data.columns.agreement import Choices, agree
from fedsift.data.columns.summaries import Categories, Question, Sizes, Summary, common_shape
from fedsift.data.columns.survey import common_categories, summarise
from fedsift.data.dataset import DataSchema, Dataset
from fedsift.data.encoders import ImageEncoder, MatrixEncoder, TableEncoder, row_shape
from fedsift.data.labels import count_labels, find_classes, in_order
from fedsift.data.layout import Header, common_layout
from fedsift.data.tables import Indices, Table
from fedsift.models.frozen import Frozen
from fedsift.models.spec import ModelSpec
from fedsift.server.defaults import architecture_for, resolve_defaults

Connect = Callable[[DataSchema], Federation]
Stats = dict[str, SiteStats]
Resolved = tuple[Config, ModelSpec, Stats]


@task
def header(context: DataContext, request: None) -> Header:
    return context.dataset.table.header


@dataclass(frozen=True)
class Columns:
    """The part that each column plays, and each label's count unless they look unlike classes."""

    features: list[str]
    keep: list[str]
    unused: Annotated[list[str], Field(min_length=1)]
    image: str | None
    labels: dict[str, Count]


@task
def columns(context: DataContext, schema: DataSchema) -> Columns:
    source = context.dataset.given(schema).source
    labels = count_labels(source.labels, source.roles["data.label"])
    return Columns(source.columns, source.keep, list(source.roles.values()), source.image, labels)


@dataclass(frozen=True)
class ArrayLayout:
    """The shape of a row in its .mat or .npz file, and the names of its classes."""

    shape: Annotated[list[Annotated[Count, Field(ge=1)]], Field(min_length=1, max_length=3)]
    classes: Annotated[list[str], Field(min_length=2)]


@task
def array_layout(context: DataContext, request: None) -> ArrayLayout:
    dataset = context.dataset
    arrays = dataset.rows if dataset.config.data.name else dataset.arrays
    return ArrayLayout(list(arrays.features.shape[1:]), arrays.classes)


@dataclass(frozen=True)
class Survey:
    agreed: DataSchema
    question: Question

    def cells_at(self, context: DataContext) -> tuple[Dataset, Table, Indices]:
        """Return the site's rows, the cells of those that train, and their places."""
        rows, cells, own = context.training_rows(self.agreed)
        if not {*self.question.look, *self.question.measure} <= set(cells.columns):
            raise Refusal("it is asked about a column that is no feature.")
        return rows, cells.table.take(own), own


@task
def summary(context: DataContext, survey: Survey) -> Summary:
    rows, table, own = survey.cells_at(context)
    return summarise(table, single_labels(rows.evidence[own]), rows.classes, survey.question)


@task
def categories(context: DataContext, survey: Survey) -> Categories:
    return common_categories(survey.cells_at(context)[1], survey.question.look)


@task
def image_sizes(context: DataContext, schema: DataSchema) -> Sizes:
    _, cells, own = context.training_rows(schema)
    assert cells.shapes is not None
    return Sizes.of(cells.shapes[own])


@task
def site_stats(context: DataContext, schema: DataSchema) -> SiteStats:
    site = context.dataset.given(schema).sites[context.site]
    return site.stats(trainer_for(context.dataset.config, site))


OPENING_TASKS = (header, columns, array_layout, summary, categories, image_sizes, site_stats)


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
        summed = self.federation.sum(summary, Survey(self.schema, question))
        return (summed or self.federation.fail("start")).total

    def categories(self, columns: list[str]) -> dict[str, list[str]]:
        sites = ask_all(self.federation, categories, Survey(self.schema, Question(look=columns)))
        found = [own.common for own in sites.values()]
        return {name: sorted({v for own in found for v in own.get(name, ())}) for name in columns}


@dataclass(frozen=True)
class Opening:
    config: Config
    connect: Connect
    frozen: Frozen | None
    notes: list[str]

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
        return schema, ask_all(self.connect(schema), site_stats, schema)

    def resolve(self, schema: DataSchema, sites: Stats, decided: dict[str, Any]) -> Resolved:
        """Return the config with every default, the model, and what the server may know."""
        assert schema.encoder
        data, frozen = self.config.data, self.frozen
        mirrors = DATA_SETS[data.name].mirrors if data.name else True
        words = isinstance(schema.encoder, TableEncoder) and schema.encoder.is_words()
        info = DatasetInfo(row_shape(schema.encoder), data.is_graph(), mirrors, sites, words)
        config = resolve_defaults(self.config, info, decided, self.notes)
        network, backbone = architecture_for(config, info), frozen.spec if frozen else None
        spec = ModelSpec(architecture=network, backbone=backbone, graph=info.graph, **dict(schema))
        if config.privacy.epsilon:  # no total
            zeros = [0] * len(schema.classes)
            sites = {name: SiteStats(trainer=s.trainer, counts=zeros) for name, s in sites.items()}
        return config, spec, sites

    def _on_arrays(self) -> DataSchema:
        layouts = ask_all(self.connect(DataSchema()), array_layout, None)
        shape = _common({site: own.shape for site, own in layouts.items()}, "features")
        first, *others = (own.classes for own in layouts.values())
        classes = first if all(o == first for o in others) else in_order(set(first).union(*others))
        if self.config.data.name:
            return DataSchema(classes=classes, encoder=ImageEncoder(column="image", shape=shape))
        return DataSchema(classes=classes, encoder=MatrixEncoder(width=shape[0]))

    def _on_tables(self) -> DataSchema:
        headers = ask_all(sites := self.connect(DataSchema()), header, None)
        layout = common_layout(headers, self.config.data.named_columns(), self.notes)
        found = ask_all(sites, columns, DataSchema(layout=layout))
        parts = {site: (c.features, c.keep, c.unused, c.image) for site, c in found.items()}
        features, keep, unused, image = _common(parts, "features, label or images")
        labels = sum((Counter(own.labels) for own in found.values()), Counter[str]())
        classes = find_classes(labels, unused[0], self.notes)
        schema = DataSchema(layout=layout, unused=unused, classes=classes)
        if image:
            sizes = ask_all(self.connect(schema), image_sizes, schema).values()
            encoder: Any = ImageEncoder(column=image, shape=common_shape(sizes))
        else:
            encoder = self._on_columns(schema, features, keep)
        return schema.model_copy(update={"encoder": encoder})

    def _on_columns(self, schema: DataSchema, features: list[str], keep: list[str]) -> TableEncoder:
        federation, frozen = self.connect(schema), self.frozen
        if frozen and frozen.for_images:
            raise InputError(
                f"model.backbone={frozen.name} is for images, but no column holds any."
            )
        if self.config.data.is_graph() and not features and not frozen:
            self.notes.append(FEATURELESS)
            return TableEncoder(columns=[])

        all_words, least = self.config.data.words == "all", self.config.privacy.least_rows
        grouped = bool(self.config.data.group)
        choices = Choices(keep, frozen.width if frozen else None, all_words, least, grouped)
        encoder = agree(_Surveyed(federation, schema), features, choices, self.notes)
        if frozen and not encoder.passes():
            raise InputError(
                f"model.backbone={frozen.name} is for text, but no column holds free text."
            )
        return encoder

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
            schema, stats = Opening(config, lambda _: public, self.frozen, self.notes).agree()
        except InputError as error:
            raise InputError(f"privacy.public is read as {error}") from None
        return schema, stats["public"]


def _common(by_site: Mapping[str, Any], what: str) -> Any:
    (first, value), *others = by_site.items()
    for site, other in others:
        if other != value:
            raise InputError(f"{site} and {first} differ in their {what}.")
    return value
