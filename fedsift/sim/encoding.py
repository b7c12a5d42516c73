"""Have the simulated sites agree on an encoder, and make their features with it."""

from collections import Counter
from dataclasses import replace

from fedsift.config.schema import Config
from fedsift.data.arrays import FEATURELESS
from fedsift.data.encoders import ImageEncoder, TableEncoder
from fedsift.data.evidence import single_labels
from fedsift.data.tables import Indices
from fedsift.errors import InputError
from fedsift.models.frozen import Frozen, Progress
from fedsift.schema.agreement import agree
from fedsift.schema.summaries import Question, Summary
from fedsift.schema.survey import summarise
from fedsift.sim.pool import Cells, Pool


def encoded(
    pool: Pool,
    members: dict[str, Indices],
    config: Config,
    frozen: Frozen | None,
    progress: Progress,
    notes: list[str],
) -> Pool:
    """Return the pool with its encoder and features."""
    cells, encoder = pool.cells, pool.encoder
    training = {name: rows[rows < pool.trained] for name, rows in members.items()}
    if cells and not cells.image:
        encoder = _agree_on_columns(pool, cells, training, frozen, notes)
    elif cells and cells.image:
        encoder = ImageEncoder(column=cells.image, shape=_agree_on_shape(cells, training))
    if frozen and isinstance(encoder, ImageEncoder):
        if not frozen.for_images:
            raise InputError(f"model.backbone={frozen.name} is for text, but the data is images.")
        frozen.suit(min(encoder.shape[1:]), config.model.resolution)
        encoder = encoder.model_copy(update={"size": frozen.width})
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


def _agree_on_columns(
    pool: Pool, cells: Cells, training: dict[str, Indices], frozen: Frozen | None, notes: list[str]
) -> TableEncoder:
    if frozen and frozen.for_images:
        raise InputError(f"model.backbone={frozen.name} is for images, but no column holds any.")
    if pool.graph and not cells.columns and not frozen:
        notes.append(FEATURELESS)
        return TableEncoder(columns=[])
    labels = single_labels(pool.evidence)

    def ask(question: Question) -> list[Summary]:
        """Each site sees only its own rows, and its answer passes through JSON, as on a wire."""
        answers = (
            summarise(cells.table.take(rows), labels[rows], pool.classes, question)
            for rows in training.values()
        )
        return [Summary.model_validate_json(answer.model_dump_json()) for answer in answers]

    encoder = agree(ask, cells.columns, cells.keep, frozen.width if frozen else None, notes)
    if frozen and not encoder.passes():
        raise InputError(
            f"model.backbone={frozen.name} is for text, but no column holds free text."
        )
    return encoder


def _agree_on_shape(cells: Cells, training: dict[str, Indices]) -> tuple[int, int, int]:
    """Each site names its commonest size, and whether it has any image in colour."""
    assert cells.shapes is not None
    votes: Counter[tuple[int, int]] = Counter()
    channels = 1
    for rows in training.values():
        shapes = cells.shapes[rows]
        size, count = Counter(map(tuple, shapes[:, 1:].tolist())).most_common(1)[0]
        votes[size] += count
        channels = max(channels, int(shapes[:, 0].max()))
    return channels, *votes.most_common(1)[0][0]
