"""Images that stay in the Python object which they came in: a Dataset, or an array of floats.

A table's cell holds only a small preview of such an image. Training reads the image itself through
`read_items`, so that it keeps its exact values and any random transform.
"""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedsift.core.errors import InputError
from fedsift.data.images.decoding import encode_image, open_picture, resized_pixels
from fedsift.data.images.given_tensors import as_images, to_numpy
from fedsift.data.images.transforms import seeded_reading

ITEMS = "fedsift items"  # the key of a frame's `Items` in its ``attrs``

_PREVIEW_SIDE = 64  # in pixels


@dataclass(eq=False)
class Items:
    """The images of one Dataset or array.

    Attributes:
        rows: ``rows[n]`` is an image, or a tuple or a dict that holds one.
        key: The image's index or key in that tuple or dict, or None.
        shape: Channels × height × width of the first image.
        floats: The lowest and highest value, or None if the images are bytes.
        as_bytes: Whether the frame's cells hold the whole images, and training takes those.
        scale: The factor that turns the floats into bytes, if they may be pixels.
    """

    rows: Any
    key: str | int | None
    shape: tuple[int, int, int]
    floats: tuple[float, float] | None
    as_bytes: bool = False
    scale: int | None = None

    def __deepcopy__(self, memo: object) -> Self:
        """Share the images, as pandas deep-copies a frame's ``attrs`` at every operation."""
        return self

    def image(self, number: int) -> NDArray[Any]:
        """Return one image, as channels × height × width bytes or float32."""
        item = self.rows[int(number)]
        return row_as_array(item if self.key is None else item[self.key])


def read_items(
    parts: Sequence[Items], numbers: NDArray[np.int64], shape: Any, floats: bool, normalised: bool
) -> Any:
    """Return some of the images as `LazyRows`, in the form that a model takes.

    Args:
        parts: The Datasets or arrays.
        numbers: The images to return, counted through all the parts.
        shape: The model's channels × height × width.
        floats: Whether the model takes floats, rather than bytes.
        normalised: Whether it was trained on floats outside the range from 0 to 1.

    Raises:
        InputError: The images cannot be brought to that form.
    """
    from fedsift.core.lazy_rows import LazyRows  # which loads torch

    for part in parts:
        if part.floats and floats and part.shape != shape:
            raise InputError(
                f"Images of floats are not resized: expected {shape}, not {part.shape}."
            )
        low, high = part.floats or (0, 1)
        may_be_pixels = part.scale or 0 <= low <= high <= 1
        if (normalised and not part.floats) or (not floats and not may_be_pixels):
            expected = "floats on a scale of their own" if normalised else "bytes, or from 0 to 1"
            raise InputError(f"The images must be like those of training: {expected}.")
    has_dataset = not all(isinstance(part.rows, np.ndarray) for part in parts)
    dtype = np.dtype(np.float32 if floats else np.uint8)
    return LazyRows(_ItemReader(parts, shape, floats), numbers, shape, dtype, random=has_dataset)


def float_range(parts: Sequence[Items]) -> tuple[float, float] | None:
    """Return the lowest and highest value in all images of floats, or None if there are none."""
    ranges = np.array([part.floats for part in parts if part.floats])
    if not len(ranges):
        return None
    return float(ranges.min()), float(ranges.max())


def row_as_array(row: Any) -> NDArray[Any]:
    """Convert a Dataset's input to a vector, or to channels × height × width bytes or float32."""
    array = to_numpy(open_picture(row) if isinstance(row, Image.Image) else row)
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"Expected an image or a vector, not {array.dtype} of shape {array.shape}."
        )
    if array.ndim < 2:
        return array
    image: NDArray[Any] = as_images(array[None])[0]
    return image


def make_preview(image: NDArray[Any], number: int) -> bytes:
    """Return a small PNG of an image. Its ``number`` names it if a value is not finite."""
    if not np.isfinite(image).all():
        raise InputError(f"Image {number} holds NaN or an infinite value.")
    preview = open_picture(image)
    preview.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
    return encode_image(preview)


def image_digest(image: NDArray[Any]) -> bytes:
    """Return the SHA-256 of an image's values."""
    return hashlib.sha256(np.ascontiguousarray(image).data).digest()


def distinct_previews(previews: list[bytes], digests: list[bytes]) -> list[bytes]:
    """Append an image's digest to its preview, if a different image has the same preview.

    Equal cells would make the rows count as copies. A PNG file may have bytes after its end.
    """
    pairs = list(zip(previews, digests, strict=True))
    image_counts = Counter(preview for preview, _ in set(pairs))
    return [preview + digest if image_counts[preview] > 1 else preview for preview, digest in pairs]


@dataclass(frozen=True, eq=False)
class _ItemReader:
    """Reads a batch for `LazyRows`. The images' numbers count through all the parts."""

    parts: Sequence[Items]
    shape: tuple[int, int, int]
    floats: bool

    def __call__(self, numbers: NDArray[np.int64], rng: np.random.Generator | None) -> NDArray[Any]:
        images = np.empty((len(numbers), *self.shape), np.float32 if self.floats else np.uint8)
        starts = np.cumsum([0, *(len(part.rows) for part in self.parts)])
        part_numbers = np.searchsorted(starts, numbers, side="right") - 1
        with seeded_reading(numbers, rng):
            for position, part_number in enumerate(part_numbers):
                part = self.parts[part_number]
                image = part.image(numbers[position] - starts[part_number])
                if part.scale and not self.floats:
                    image = np.rint(image * part.scale).astype(np.uint8)
                images[position] = self._fit_to_model(image)
        return images

    def _fit_to_model(self, image: NDArray[Any]) -> NDArray[Any]:
        """Resize and scale an image. Floats for a model that takes floats stay as they are."""
        if self.floats and image.dtype != np.uint8:
            return image
        image = resized_pixels(image, self.shape)
        return image / np.float32(255) if self.floats else image
