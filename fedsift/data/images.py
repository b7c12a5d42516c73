"""Find and decode images, whatever their size, mode and rotation."""

import io
import os
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fedsift.core.errors import InputError

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # others may run programs
_UNREADABLE = (OSError, SyntaxError, TypeError, ValueError, Image.DecompressionBombError)

Picture = bytes | Path | NDArray[np.uint8]
"""An encoded image, its file, or its channels × height × width pixels."""


def list_images(folder: Path) -> pd.DataFrame:
    """List the images under a folder. Each one's label is its own folder, and its site the next.

    An image that lies in ``folder`` itself has no label.
    """
    found = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        here = Path(parent)
        if here.resolve() in {above.resolve() for above in here.parents}:  # a link leads back up
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        found += [
            (here / name).relative_to(folder)
            for name in files
            if name.lower().endswith(SUFFIXES) and not name.startswith(".")
        ]
    for path in found:
        if re.search("[\ud800-\udfff]", str(path)):
            raise InputError(f"{folder}: the name {os.fsencode(path)!r} is not UTF-8. Rename it.")
    rows = [(path.as_posix(), path.parent.name, path.parent.parent.name) for path in sorted(found)]
    return pd.DataFrame(rows, columns=["image", "label", "site"], dtype=object)


def open_picture(picture: Picture, side: int | None = None) -> Image.Image:
    """Return the image upright, in grey or RGB. With ``side``, it may be reduced towards that."""
    if isinstance(picture, np.ndarray):
        return Image.fromarray(picture[0] if len(picture) == 1 else picture.transpose(1, 2, 0))
    source: Any = io.BytesIO(picture) if isinstance(picture, bytes) else picture
    with warnings.catch_warnings(action="ignore"), Image.open(source, formats=_FORMATS) as stored:
        if side:
            stored.draft(None, (side, side))  # JPEG decodes faster so
        image = ImageOps.exif_transpose(stored)
    if image.mode == "F" or image.mode.startswith("I"):  # converting would clip it to white
        deep = np.nan_to_num(np.asarray(image, np.float32))
        full = 65_536 if image.mode.startswith("I;16") and deep.max() > 4095 else deep.max()
        return Image.fromarray((deep * 256 / (full or 1)).clip(0, 255).astype(np.uint8))
    mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert(mode)


def describe(picture: Picture | None, side: int) -> tuple[int, int, int] | None:
    """Return the channels, height and width within ``side`` pixels; None if it is unreadable."""
    if picture is None or (isinstance(picture, Path) and not os.path.isfile(picture)):  # noqa: PTH113
        return None
    try:
        image = open_picture(picture, side)
    except _UNREADABLE:
        return None
    width, height = (max(1, round(n * min(1, side / max(image.size)))) for n in image.size)
    return len(image.getbands()), height, width


def pixels(picture: Picture, shape: tuple[int, int, int]) -> NDArray[np.uint8]:
    """Return the image as channels × height × width bytes."""
    channels, height, width = shape
    image = open_picture(picture, max(height, width)).convert("L" if channels == 1 else "RGB")
    return np.atleast_3d(np.asarray(image.resize((width, height)))).transpose(2, 0, 1)


def encoded(image: Image.Image, format: str = "PNG") -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, format)
    return buffer.getvalue()
