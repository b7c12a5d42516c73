"""Find a table's column of images, and the rows in which it can be read."""

import hashlib
import logging
from functools import partial

import numpy as np

from fedsift.core.errors import InputError, some
from fedsift.core.notes import add_note
from fedsift.data.cells import Values
from fedsift.data.images.decoding import Decoded, Picture, decode, map_in_threads
from fedsift.data.tables import Table

MAX_SIDE = 224
_NAMED = 100
_REMEMBERED = 200_000
_KEPT_BYTES = 2**29  # of decoded pixels, for one table
_PIXELS = "pixels"  # in `Table.parsed`

log = logging.getLogger(__name__)

_descriptions: dict[bytes, tuple[float, ...]] = {}  # by digest


def image_column(table: Table, columns: list[str]) -> str | None:
    """Return the column that holds or names images. It is then the only feature."""
    found = [name for name in columns if table.holds_images(name)]
    if len(found) > 1:
        raise InputError(f"{table.source}: {some(found)} all hold images. data.drop all but one.")
    if found and not table.parts[0].is_folder and (others := [n for n in columns if n != found[0]]):
        add_note(f"The images in {found[0]!r} are the only feature. Left out: {some(others)}.")
    return found[0] if found else None


def readable(table: Table, column: str) -> tuple[Table, Values]:
    """Return the rows whose image can be read, and each one's `Decoded.description`.

    Small images' pixels stay with the table, so that `pictures_at` need not decode them again.
    """
    max_bytes = _KEPT_BYTES / max(len(table), 1)
    decoded = map_in_threads(partial(_decoded, max_bytes=max_bytes), table.pictures(column))
    by_row = zip(table.picked.tolist(), decoded, strict=True)
    table.parsed[_PIXELS, column] = {row: image.pixels for row, image in by_row if image}
    good = np.array([image is not None for image in decoded])
    if not good.all():
        cells, bad = table.cells(column), np.flatnonzero(~good).tolist()
        at = {row: table.place(row) for row in bad[:_NAMED]}
        named = [f"{cells[n]} ({at[n]})" if isinstance(cells[n], str) else at[n] for n in at]
        message = f"{len(bad):,} image(s) cannot be read"
        if not good.any():
            raise InputError(f"{table.source}: all {message}, such as {named[0]}.")
        # A file's name may say whose image it is, so only the log has it.
        log.warning("Skipped, as %s: %s.", message, "; ".join(named))
        add_note(f"Skipped, as {message}: {'; '.join(at.values())}.")
    return table.take(good), np.array([image.description for image in decoded if image])


def pictures_at(table: Table, column: str, shape: tuple[int, ...]) -> list[Picture]:
    """Return a column's images: as pixels, where `readable` has kept them in that shape."""
    kept = table.parsed.get((_PIXELS, column), {})
    pictures = []
    for row, picture in zip(table.picked.tolist(), table.pictures(column), strict=True):
        pixels = kept.pop(row, None)
        if picture is not None:
            pictures.append(pixels if pixels is not None and pixels.shape == shape else picture)
    return pictures


def _decoded(picture: Picture | None, max_bytes: float) -> Decoded | None:
    """A sweep reads the same table for each cell, and decoding would take most of its time."""
    if not isinstance(picture, bytes) or len(_descriptions) >= _REMEMBERED:
        return decode(picture, MAX_SIDE, max_bytes)
    digest = hashlib.sha256(picture).digest()
    if digest in _descriptions:
        return Decoded(_descriptions[digest])
    decoded = decode(picture, MAX_SIDE, max_bytes)
    if decoded:
        _descriptions[digest] = decoded.description
    return decoded
