"""Unlabelled public images, for a strategy whose server tries networks on data of its own."""

from typing import Any

from numpy.typing import NDArray

from fedsift.config.schema import Config
from fedsift.data.built_in.catalogue import load_built_in


def public_images(config: Config, name: str) -> NDArray[Any] | None:
    """Return the training images of a built-in data set, without their labels.

    Returns:
        n × channels × height × width bytes. None if it is the run's own data set, whose images are
        the sites' rows or their test rows.

    Raises:
        InputError: The name is unknown, or the data set cannot be had.
    """
    if name == config.data.name:
        return None
    images: NDArray[Any] = load_built_in(name, None, config.data.download).train[0]
    return images
