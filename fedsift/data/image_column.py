"""Find a table's column of images, and the rows in which it can be read."""

import hashlib
import logging

import numpy as np

from fedsift.core.errors import InputError, some
from fedsift.data.cells import Values
from fedsift.data.images import Picture, describe
from fedsift.data.tables import Table

MAX_SIDE = 224
_NAMED = 100
_REMEMBERED = 200_000

log = logging.getLogger(__name__)

_shapes: dict[bytes, tuple[float, ...] | None] = {}  # by digest


def image_column(table: Table, columns: list[str], notes: list[str]) -> str | None:
    """Return the column that holds or names images. It is then the only feature."""
    found = [name for name in columns if table.holds_images(name)]
    if len(found) > 1:
        raise InputError(f"{table.source}: {some(found)} all hold images. data.drop all but one.")
    if found and not table.parts[0].is_folder and (others := [n for n in columns if n != found[0]]):
        notes.append(f"The images in {found[0]!r} are the only feature. Left out: {some(others)}.")
    return found[0] if found else None


def readable(table: Table, column: str, notes: list[str]) -> tuple[Table, Values]:
    """Return the rows whose image can be read, and what `describe` says of each."""
    shapes = [_shape(picture) for picture in table.pictures(column)]
    good = np.array([shape is not None for shape in shapes])
    if not good.all():
        cells, bad = table.cells(column), np.flatnonzero(~good).tolist()
        at = {row: table.place(row) for row in bad[:_NAMED]}
        named = [f"{cells[n]} ({at[n]})" if isinstance(cells[n], str) else at[n] for n in at]
        message = f"{len(bad):,} image(s) cannot be read"
        if not good.any():
            raise InputError(f"{table.source}: all {message}, such as {named[0]}.")
        # A file's name may say whose image it is, so only the log has it.
        log.warning("Skipped, as %s: %s.", message, "; ".join(named))
        notes.append(f"Skipped, as {message}: {'; '.join(at.values())}.")
    return table.take(good), np.array([shape for shape in shapes if shape])


def _shape(picture: Picture | None) -> tuple[float, ...] | None:
    """A sweep reads the same table for each cell, and decoding would take most of its time."""
    if not isinstance(picture, bytes) or len(_shapes) >= _REMEMBERED:
        return describe(picture, MAX_SIDE)
    if (digest := hashlib.sha256(picture).digest()) not in _shapes:
        _shapes[digest] = describe(picture, MAX_SIDE)
    return _shapes[digest]
