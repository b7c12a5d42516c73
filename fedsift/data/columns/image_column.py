"""Find a table's column of images, and the rows in which it can be read."""

import hashlib
import logging
from functools import partial

import numpy as np

from fedsift.core.errors import InputError, some
from fedsift.core.notes import add_note
from fedsift.data.array_types import Values
from fedsift.data.images.decoding import Decoded, Picture, decode, map_in_threads
from fedsift.data.tables import Table

MAX_SIDE = 224
_MAX_NAMES_IN_NOTE = 100
_MAX_DESCRIPTIONS = 200_000
_MAX_CACHED_BYTES = 2**29  # of decoded pixels, for one table
_PIXELS = "pixels"  # in `Table.cache`

log = logging.getLogger(__name__)

_descriptions: dict[bytes, tuple[float, ...]] = {}  # by digest


def find_image_column(table: Table, columns: list[str]) -> str | None:
    """Return the column that holds or names images, if any. It is then the only feature."""
    with_images = [name for name in columns if table.holds_images(name)]
    if not with_images:
        return None
    if len(with_images) > 1:
        raise InputError(
            f"{table.source}: {some(with_images)} all hold images. data.drop all but one."
        )
    column = with_images[0]
    others = [name for name in columns if name != column]
    if others and not table.parts[0].is_folder:
        add_note(f"The images in {column!r} are the only feature. Left out: {some(others)}.")
    return column


def readable_rows(table: Table, column: str) -> tuple[Table, Values]:
    """Return the rows whose image can be read, and each one's `Decoded.description`.

    Small images' pixels stay with the table, so that `pictures_at` need not decode them again.

    Raises:
        InputError: If no image can be read.
    """
    max_bytes = _MAX_CACHED_BYTES / max(len(table), 1)
    decoded = map_in_threads(partial(_decoded, max_bytes=max_bytes), table.pictures(column))
    by_row = zip(table.positions.tolist(), decoded, strict=True)
    table.cache[_PIXELS, column] = {row: image.pixels for row, image in by_row if image}
    is_readable = np.array([image is not None for image in decoded])
    if not is_readable.all():
        _report_unreadable(table, column, np.flatnonzero(~is_readable).tolist())
    return table.take(is_readable), np.array([image.description for image in decoded if image])


def _report_unreadable(table: Table, column: str, rows: list[int]) -> None:
    cells = table.cells(column)
    places = []
    with_file_names = []
    for row in rows[:_MAX_NAMES_IN_NOTE]:
        place = table.place(row)
        places.append(place)
        with_file_names.append(f"{cells[row]} ({place})" if isinstance(cells[row], str) else place)

    message = f"{len(rows):,} image(s) cannot be read"
    if len(rows) == len(table):
        raise InputError(
            f"{table.source}: all {message}, such as {with_file_names[0]}. "
            f"The column {column!r} was taken to hold images."
        )
    # A file's name may say whose image it is, so only the log has it.
    log.warning("Skipped, as %s: %s.", message, "; ".join(with_file_names))
    add_note(f"Skipped, as {message}: {'; '.join(places)}.")


def pictures_at(table: Table, column: str, shape: tuple[int, ...]) -> list[Picture]:
    """Return a column's images: as pixels, where `readable_rows` has cached them in that shape."""
    cached = table.cache.get((_PIXELS, column), {})
    pictures = []
    for row, picture in zip(table.positions.tolist(), table.pictures(column), strict=True):
        pixels = cached.pop(row, None)
        if picture is None:
            continue
        fits = pixels is not None and pixels.shape == shape
        pictures.append(pixels if fits else picture)
    return pictures


def _decoded(picture: Picture | None, max_bytes: float) -> Decoded | None:
    """Decode an image, or return only its description if these bytes were decoded before.

    A sweep reads the same table for each cell, and decoding would take most of its time.
    """
    if not isinstance(picture, bytes) or len(_descriptions) >= _MAX_DESCRIPTIONS:
        return decode(picture, MAX_SIDE, max_bytes)
    digest = hashlib.sha256(picture).digest()
    if digest in _descriptions:
        return Decoded(_descriptions[digest])
    decoded = decode(picture, MAX_SIDE, max_bytes)
    if decoded:
        _descriptions[digest] = decoded.description
    return decoded
