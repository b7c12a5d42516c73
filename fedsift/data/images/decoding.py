"""Find and decode images, whatever their size, mode and rotation."""

import io
import logging
import math
import os
import re
import statistics
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import joblib
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fedsift.core.errors import InputError

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # others may run programs
_LARGE = 1024  # pixels a side; no encoder takes more
_BLOCK = 256  # images that a thread takes at once
_UNREADABLE = (OSError, SyntaxError, TypeError, ValueError, Image.DecompressionBombError)

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

Picture = bytes | str | NDArray[Any]
"""An encoded image, its file, or its channels × height × width pixels.

A file is no `Path`, as a million of those would take a gigabyte.
"""
Depth = tuple[float, float]
"""The values that become black and white, in images of over 8 bits."""


def list_images(folder: Path, top: bool = False) -> pd.DataFrame:
    """List the images under a folder. Each one's label is its own folder, and its site the next.

    An image that lies in ``folder`` itself has no label. One that lies deeper than most, inside a
    class's folder, is of that class. With ``top``, the outermost folders are the classes.
    """
    found = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        here = Path(parent)
        if here.resolve() in {above.resolve() for above in here.parents}:  # a link leads back up
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        inside = here.relative_to(folder).parts
        found += [
            (*inside, name)
            for name in files
            if name.lower().endswith(SUFFIXES) and not name.startswith(".")
        ]
    for path in found:
        if re.search("[\ud800-\udfff]", name := "/".join(path)):
            raise InputError(f"{folder}: the name {os.fsencode(name)!r} is not UTF-8. Rename it.")
    found.sort()
    levels = [path[:-1] for path in found]
    usual = 1 if top else statistics.mode([len(own) for own in levels if own] or [1])
    classes = {own[-1] for own in levels if len(own) == usual}
    levels = [own[:usual] if top or classes & {*own[usual - 1 : usual]} else own for own in levels]
    names = [("", "", *own)[:-3:-1] for own in levels]
    rows = [("/".join(path), *own) for path, own in zip(found, names, strict=True)]
    return pd.DataFrame(rows, columns=["image", "label", "site"], dtype=object)


def open_picture(
    picture: Picture | Image.Image, side: int | None = None, depth: Depth | None = None
) -> Image.Image:
    """Return the image upright, in grey or RGB. With ``side``, it may be reduced towards that."""
    return _flattened(_upright(picture, side), depth)


def _upright(picture: Picture | Image.Image, side: int | None) -> Image.Image:
    if isinstance(picture, Image.Image):
        return picture
    if isinstance(picture, np.ndarray):
        if picture.dtype != np.uint8:  # for display: from 0 to 1, or over its own range
            low, high = min(picture.min(), 0), max(picture.max(), 1)
            picture = np.rint((picture - low) * (255 / (high - low))).astype(np.uint8)
        return Image.fromarray(picture[:3].transpose(1, 2, 0) if len(picture) > 2 else picture[0])
    source: Any = io.BytesIO(picture) if isinstance(picture, bytes) else picture
    with warnings.catch_warnings(action="ignore"), Image.open(source, formats=_FORMATS) as stored:
        if side:
            stored.draft(None, (side, side))  # JPEG decodes faster so
        return ImageOps.exif_transpose(stored)


def _deep(image: Image.Image) -> NDArray[np.float32] | None:
    """Return the pixels of an image that has over 8 bits for each."""
    is_deep = image.mode == "F" or image.mode.startswith("I")
    return np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0) if is_deep else None


def _flattened(image: Image.Image, depth: Depth | None) -> Image.Image:
    if (deep := _deep(image)) is not None:  # converting would clip it to white
        full = 65_536 if image.mode.startswith("I;16") and deep.max() > 4095 else deep.max()
        low, high = depth or (0, full or 1)
        return Image.fromarray(((deep - low) * 256 / (high - low)).clip(0, 255).astype(np.uint8))
    mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert(mode)


class Decoded(NamedTuple):
    """What one decoding of an image gives.

    Attributes:
        description: The channels, the height and width within a limit, and the `Depth` or two
            zeros. The depth ends at powers of two, and ignores a few stray pixels.
        pixels: Channels × height × width, if they are small enough to keep, and have 8 bits.
    """

    description: tuple[float, ...]
    pixels: NDArray[np.uint8] | None = None


def decode(picture: Picture | None, side: int, max_bytes: float) -> Decoded | None:
    """Return None if the image cannot be read. Its description is of at most ``side`` pixels."""
    if picture is None or (isinstance(picture, str) and not os.path.isfile(picture)):  # noqa: PTH113
        return None
    try:
        image = _flattened(stored := _upright(picture, side), None)
    except _UNREADABLE:
        return None
    width, height = (max(1, round(n * min(1, side / max(image.size)))) for n in image.size)
    low, high = (0, 0) if (deep := _deep(stored)) is None else np.quantile(deep, [1e-4, 1 - 1e-4])
    below, above = (2.0 ** math.ceil(math.log2(end)) if end > 0 else 0 for end in (-low, high))
    channels = len(image.getbands())
    is_kept = deep is None and max(image.size) < side and channels * height * width <= max_bytes
    return Decoded(
        (channels, height, width, -below, above), _channels_first(image) if is_kept else None
    )


def on_all_cores(work: Callable[[T], R], images: Sequence[T]) -> list[R]:
    """Do this to each image, in threads. Pillow's codecs leave the interpreter to the others."""
    starts = range(0, len(images), _BLOCK)

    def block(start: int) -> list[R]:
        return [work(image) for image in images[start : start + _BLOCK]]

    # The threads' own `catch_warnings` may restore each other's filters. This one ends last.
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(joblib.cpu_count()) as pool:
        return list(chain.from_iterable(pool.map(block, starts)))


def pixels(
    picture: Picture, shape: tuple[int, int, int], depth: Depth | None = None
) -> NDArray[np.uint8]:
    """Return the image as channels × height × width bytes."""
    if isinstance(picture, np.ndarray) and picture.dtype == np.uint8 and picture.shape == shape:
        return picture
    channels, height, width = shape
    image = open_picture(picture, max(height, width), depth).convert("RGB" if channels > 1 else "L")
    return _channels_first(image.resize((width, height)))


@dataclass(frozen=True, eq=False)
class PictureReader:
    pictures: Sequence[Picture] | NDArray[Any]
    shape: tuple[int, int, int]
    depth: Depth | None

    def __call__(self, numbers: NDArray[np.int64], rng: object) -> NDArray[np.uint8]:
        images = np.empty((len(numbers), *self.shape), np.uint8)
        for place, number in enumerate(numbers):
            picture = self.pictures[number]
            try:
                images[place] = pixels(picture, self.shape, self.depth)
            except _UNREADABLE as error:
                # The message may become a note of the run, which must name no image.
                log.warning("The image %.200r cannot be read: %s", picture, error)
                raise InputError("An image can no longer be read. The log names it.") from None
        return images


def lazily(
    pictures: Sequence[Picture] | NDArray[Any],
    shape: tuple[int, int, int],
    depth: Depth | None = None,
) -> Any:
    """Return `LazyRows` of bytes."""
    from fedsift.core.lazy_rows import LazyRows  # which loads torch

    reader = PictureReader(pictures, shape, depth)
    return LazyRows(reader, np.arange(len(pictures)), shape, np.dtype(np.uint8))


def in_bytes(picture: Picture, depth: Depth) -> NDArray[np.uint8]:
    return _channels_first(open_picture(picture, _LARGE, depth))


def _channels_first(image: Image.Image) -> NDArray[np.uint8]:
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def encoded(image: Image.Image, format: str = "PNG") -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, format)
    return buffer.getvalue()
