"""Have the sites agree on an encoder, and make their features with it."""

from dataclasses import replace

from fedsift.config.schema import Config
from fedsift.data.arrays import FEATURELESS
from fedsift.data.encoders import Encoder, ImageEncoder, TableEncoder
from fedsift.data.evidence import single_labels
from fedsift.data.tables import Indices
from fedsift.errors import InputError
from fedsift.models.frozen import Frozen, Progress
from fedsift.schema.agreement import Ask, agree
from fedsift.schema.pictures import Sizes, common_shape
from fedsift.schema.summaries import Question, Summary
from fedsift.schema.survey import summarise
from fedsift.sim.pool import Pool


def simulated_encoder(
    pool: Pool, members: dict[str, Indices], frozen: Frozen | None, notes: list[str]
) -> Encoder:
    if not (cells := pool.cells):
        return pool.encoder
    if cells.image:
        shape = common_shape(sizes_at(pool, rows) for rows in members.values())
        return ImageEncoder(column=cells.image, shape=shape)

    def ask(question: Question) -> list[Summary]:
        """Each site sees only its own rows, and its answer passes through JSON, as on a wire."""
        answers = (summary_at(pool, rows, question) for rows in members.values())
        return [Summary.model_validate_json(answer.model_dump_json()) for answer in answers]

    return table_encoder(ask, cells.columns, cells.keep, pool.graph is not None, frozen, notes)


def summary_at(pool: Pool, rows: Indices, question: Question) -> Summary:
    """Answer for the site that holds these rows."""
    assert pool.cells
    rows = rows[rows < pool.trained]
    labels = single_labels(pool.evidence[rows])
    return summarise(pool.cells.table.take(rows), labels, pool.classes, question)


def sizes_at(pool: Pool, rows: Indices) -> Sizes:
    assert pool.cells
    assert pool.cells.shapes is not None
    return Sizes.of(pool.cells.shapes[rows[rows < pool.trained]])


def table_encoder(
    ask: Ask,
    columns: list[str],
    keep: list[str],
    graph: bool,
    frozen: Frozen | None,
    notes: list[str],
) -> TableEncoder:
    if frozen and frozen.for_images:
        raise InputError(f"model.backbone={frozen.name} is for images, but no column holds any.")
    if graph and not columns and not frozen:
        notes.append(FEATURELESS)
        return TableEncoder(columns=[])
    encoder = agree(ask, columns, keep, frozen.width if frozen else None, notes)
    if frozen and not encoder.passes():
        raise InputError(
            f"model.backbone={frozen.name} is for text, but no column holds free text."
        )
    return encoder


def through_frozen(encoder: Encoder, frozen: Frozen | None, config: Config) -> Encoder:
    """Suit a frozen encoder to the images, and have it stand for their pixels."""
    if not (frozen and isinstance(encoder, ImageEncoder)):
        return encoder
    if not frozen.for_images:
        raise InputError(f"model.backbone={frozen.name} is for text, but the data is images.")
    frozen.suit(min(encoder.shape[1:]), config.model.resolution)
    return encoder.model_copy(update={"size": frozen.width})


def encoded(
    pool: Pool,
    members: dict[str, Indices],
    encoder: Encoder,
    frozen: Frozen | None,
    progress: Progress = lambda done, total: None,
) -> Pool:
    """Return the pool with this encoder, and its features."""
    cells = pool.cells
    if not isinstance(encoder, TableEncoder | ImageEncoder) or not (cells or frozen):
        return pool
    if frozen:
        frozen.report_to(progress, (len(pool.rows) + len(pool.test_labels)) * encoder.passes())

    features = encoder.allocate(len(pool.rows))
    if cells:
        for rows in members.values():
            features[rows] = encoder.encode(cells.table.take(rows), frozen)
        test = encoder.encode(cells.test, frozen)
        cells.table.parsed.clear()
    else:
        assert isinstance(encoder, ImageEncoder)
        for rows in members.values():
            features[rows] = encoder.encode_pictures(list(pool.features[rows]), frozen)
        test = encoder.encode_pictures(list(pool.test_features), frozen)
    return replace(pool, encoder=encoder, features=features, test_features=test)
