"""What the server asks of the sites to open a run, in the order in which it asks."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from fedsift.client.dataset import DataContext
from fedsift.client.trainers.choice import trainer_for
from fedsift.core.errors import Refusal
from fedsift.core.evidence import single_labels
from fedsift.core.notes import add_notes
from fedsift.core.stats import SiteStats
from fedsift.core.task import Count, task
from fedsift.data.columns.comparison import Oddities, compare, site_notes, units_of
from fedsift.data.columns.encoders import TableEncoder
from fedsift.data.columns.matrices import ColumnSizes
from fedsift.data.columns.summaries import Categories, ImageSizes, Question, Summary
from fedsift.data.columns.survey import common_categories, summarise
from fedsift.data.dataset import DataSchema, Dataset, LabelledRows
from fedsift.data.images.items import range_of
from fedsift.data.labels.classes import count_labels
from fedsift.data.layout import Header
from fedsift.data.tables import Indices, Table
from fedsift.server.pieces import histograms


@task
def header(context: DataContext, request: None) -> Header:
    """Read the site's table, and name its columns."""
    table = context.dataset.read()
    assert isinstance(table, Table)
    return table.header


@dataclass(frozen=True)
class Columns:
    """The part that each column plays, and each label's count unless they look unlike classes."""

    features: list[str]
    keep: list[str]
    unused: Annotated[list[str], Field(min_length=1)]
    image: str | None
    labels: dict[str, Count]
    marks: dict[str, Count]  # the spellings that are taken for no label
    vectors: dict[str, Count]


@task
def columns(context: DataContext, schema: DataSchema) -> Columns:
    """Lay out the site's table, and count its labels."""
    source = context.dataset.laid_out(schema)
    labels = count_labels(source.labels, source.roles["data.label"])
    parts = source.columns, source.keep, list(source.roles.values()), source.image
    return Columns(*parts, labels, source.marks, source.vectors)


@dataclass(frozen=True)
class ArrayLayout:
    """The shape of a row in its .mat or .npz file, and the names of its classes."""

    shape: Annotated[list[Annotated[Count, Field(ge=1)]], Field(min_length=1, max_length=3)]
    classes: Annotated[list[str], Field(min_length=2)]


@task
def array_layout(context: DataContext, request: None) -> ArrayLayout:
    """Read the site's arrays, and describe them."""
    arrays = context.dataset.read()
    assert isinstance(arrays, LabelledRows)
    return ArrayLayout(list(arrays.features.shape[1:]), arrays.classes)


@dataclass(frozen=True)
class Survey:
    """A question about some columns, and the schema by which the rows are read."""

    agreed: DataSchema
    question: Question

    def cells_at(self, context: DataContext) -> tuple[Dataset, Table, Indices]:
        """Return the site's rows, the cells of those that train, and their places."""
        rows, own = context.training_rows(self.agreed)
        table = rows.cells.table.take(own) if rows.cells else Table.of_matrix(rows.features[own])
        features = rows.cells.columns if rows.cells else table.columns
        if not {*self.question.look, *self.question.measure} <= set(features):
            raise Refusal("it is asked about a column that is no feature.")
        return rows, table, own


@task
def summary(context: DataContext, survey: Survey) -> Summary:
    """Summarise some columns of the site's training rows."""
    rows, table, own = survey.cells_at(context)
    return summarise(table, single_labels(rows.evidence[own]), rows.classes, survey.question)


@task
def categories(context: DataContext, survey: Survey) -> Categories:
    """Name the common categories in some columns of the site's training rows."""
    return common_categories(survey.cells_at(context)[1], survey.question.look)


@task
def oddities(context: DataContext, schema: DataSchema) -> Oddities:
    """Compare the site's training rows with the totals of all sites."""
    assert isinstance(schema.encoder, TableEncoder)
    agreed = schema.model_copy(update={"encoder": None})  # no row is to be encoded yet
    rows, table, _ = Survey(agreed, Question(look=[*schema.encoder.profiles])).cells_at(context)
    if rows.sites is None and not context.dataset.site:  # random shares differ by chance alone
        return Oddities({}, {}, units_of(table, schema.encoder, inside=True))
    found = compare(table, schema.encoder, inside=True)
    if context.dataset.site:  # a deployed site's own log says it too
        notes, _ = site_notes({context.site: Oddities(found.clear, {}, {})})
        add_notes(notes)
    return Oddities({}, {}, found.units) if rows.sites is None else found


@dataclass(frozen=True)
class Matrix:
    """The schema by which a matrix is read, and its number of columns."""

    agreed: DataSchema
    width: int


@task
def column_sizes(context: DataContext, request: Matrix) -> ColumnSizes:
    """Measure the size of the values in each column of the site's matrix."""
    rows, own = context.training_rows(request.agreed)
    if rows.features.ndim != 2:
        raise Refusal("it holds no matrix.")
    return ColumnSizes.of(rows.features[own])


@task
def image_sizes(context: DataContext, schema: DataSchema) -> ImageSizes:
    """Describe the sizes and pixel ranges of the site's training images."""
    rows, own = context.training_rows(schema)
    assert rows.cells
    assert rows.cells.shapes is not None
    sizes, items = ImageSizes.of(rows.cells.shapes[own]), rows.cells.table.items
    if not all(each.as_bytes for each in items):
        return sizes.model_copy(update={"own": items[0].shape, "floats": range_of(items)})
    return sizes


@task
def site_stats(context: DataContext, schema: DataSchema) -> SiteStats:
    """Encode the site's rows, and report its totals."""
    site = context.site_data(schema)
    return site.stats(trainer_for(context.dataset.config, site))


OPENING_TASKS = (
    *(header, columns, array_layout, summary, categories),
    *(oddities, column_sizes, image_sizes, site_stats, histograms),
)
