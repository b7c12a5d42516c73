"""What the server asks of the sites to open a run, in the order in which it asks."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from fedsift.client.dataset import DataContext
from fedsift.client.trainers.choice import trainer_for
from fedsift.core.arrays import Indices
from fedsift.core.errors import Refusal
from fedsift.core.evidence import single_labels
from fedsift.core.notes import add_notes
from fedsift.core.result_fields import Count
from fedsift.core.stats import SiteStats
from fedsift.core.task import task
from fedsift.data.columns.comparison import Oddities, compare, site_notes, units_of
from fedsift.data.columns.encoders import TableEncoder
from fedsift.data.columns.matrices import ColumnSizes
from fedsift.data.columns.summaries import Categories, ColumnSummary, ImageSizes, Question
from fedsift.data.columns.survey import common_categories, summarise
from fedsift.data.dataset import DataSchema, Dataset, LabelledRows
from fedsift.data.images.items import float_range
from fedsift.data.labels.classes import count_labels
from fedsift.data.layout import Header
from fedsift.data.tables import Table
from fedsift.server.pieces import histograms


@task
def header(context: DataContext, request: None) -> Header:
    """Read the site's table, and name its columns."""
    table = context.dataset.read()
    assert isinstance(table, Table)
    return table.header


@dataclass(frozen=True)
class Columns:
    """The part that each column plays, and each label's count unless they look unlike classes.

    Attributes:
        features: The columns that may become features.
        keep: The columns to use even if they look like identifiers or leaks.
        unused: The columns with another role, such as the site's. The label's comes first.
        image: The column that holds or names images, if any.
        labels: The number of rows with each label.
        marks: The number of rows with each spelling that is taken for no label.
        vectors: The length of the vectors in each column that holds them.
    """

    features: list[str]
    keep: list[str]
    unused: Annotated[list[str], Field(min_length=1)]
    image: str | None
    labels: dict[str, Count]
    marks: dict[str, Count]
    vectors: dict[str, Count]


@task
def columns(context: DataContext, schema: DataSchema) -> Columns:
    """Lay out the site's table, and count its labels."""
    source = context.dataset.laid_out(schema)
    labels = count_labels(source.labels, source.roles["data.label"])
    return Columns(
        features=source.columns,
        keep=source.keep,
        unused=list(source.roles.values()),
        image=source.image,
        labels=labels,
        marks=source.marks,
        vectors=source.vectors,
    )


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
class ColumnRequest:
    """A question about some columns, and the schema by which the rows are read."""

    agreed: DataSchema
    question: Question

    def cells_at(self, context: DataContext) -> tuple[Dataset, Table, Indices]:
        """Return the dataset, the cells of the site's training rows, and their places in it.

        Raises:
            Refusal: The question names a column that is no feature, such as the label's.
        """
        dataset, places = context.training_rows(self.agreed)
        if dataset.cells:
            table = dataset.cells.table.take(places)
            features = dataset.cells.columns
        else:
            table = Table.of_matrix(dataset.features[places])
            features = table.columns
        asked_columns = {*self.question.look, *self.question.measure}
        if not asked_columns <= set(features):
            raise Refusal("it is asked about a column that is no feature.")
        return dataset, table, places


@task
def summary(context: DataContext, survey: ColumnRequest) -> ColumnSummary:
    """Summarise some columns of the site's training rows."""
    dataset, table, places = survey.cells_at(context)
    labels = single_labels(dataset.evidence[places])
    return summarise(table, labels, dataset.classes, survey.question)


@task
def categories(context: DataContext, survey: ColumnRequest) -> Categories:
    """Name the common categories in some columns of the site's training rows."""
    _, table, _ = survey.cells_at(context)
    return common_categories(table, survey.question.look)


@task
def oddities(context: DataContext, schema: DataSchema) -> Oddities:
    """Compare the site's training rows with the totals of all sites."""
    encoder = schema.encoder
    assert isinstance(encoder, TableEncoder)
    without_encoder = schema.model_copy(update={"encoder": None})  # no row is to be encoded yet
    survey = ColumnRequest(without_encoder, Question(look=list(encoder.profiles)))
    dataset, table, _ = survey.cells_at(context)

    is_deployed = bool(context.dataset.site)
    data_names_sites = dataset.sites is not None
    if not (data_names_sites or is_deployed):  # random shares differ by chance alone
        return Oddities({}, {}, units_of(table, encoder, inside=True))

    comparison = compare(table, encoder, inside=True)
    if is_deployed:  # the site's own log says it too
        notes, _ = site_notes({context.site: Oddities(comparison.clear, {}, {})})
        add_notes(notes)
    if not data_names_sites:
        return Oddities({}, {}, comparison.units)
    return comparison


@dataclass(frozen=True)
class Matrix:
    """The schema by which a matrix is read, and its number of columns."""

    agreed: DataSchema
    width: int


@task
def column_sizes(context: DataContext, request: Matrix) -> ColumnSizes:
    """Measure the size of the values in each column of the site's matrix."""
    dataset, places = context.training_rows(request.agreed)
    if dataset.features.ndim != 2:
        raise Refusal("it holds no matrix.")
    return ColumnSizes.of(dataset.features[places])


@task
def image_sizes(context: DataContext, schema: DataSchema) -> ImageSizes:
    """Describe the sizes and pixel ranges of the site's training images."""
    dataset, places = context.training_rows(schema)
    assert dataset.cells
    assert dataset.cells.shapes is not None
    sizes = ImageSizes.of(dataset.cells.shapes[places])
    items = dataset.cells.table.items
    if all(source.as_bytes for source in items):
        return sizes
    return sizes.model_copy(update={"own": items[0].shape, "floats": float_range(items)})


@task
def site_stats(context: DataContext, schema: DataSchema) -> SiteStats:
    """Encode the site's rows, and report its totals."""
    site = context.site_data(schema)
    return site.stats(trainer_for(context.dataset.config, site))


OPENING_TASKS = (
    header,
    columns,
    array_layout,
    summary,
    categories,
    oddities,
    column_sizes,
    image_sizes,
    site_stats,
    histograms,
)
