"""The description from which every process builds the same network."""

from dataclasses import dataclass

import torch

from fedsift.config.kinds import Head, Scaling
from fedsift.core.errors import Refusal
from fedsift.models.networks import heads


@dataclass(frozen=True)
class Architecture:
    """All that is needed to build a network. model.json stores these fields.

    The last four concern only an external network: a user's or a library's.

    Attributes:
        name: ``model.name``.
        shape: The shape of one row: (features,) or (channels, height, width).
        hidden: The width of the hidden layers.
        dim: The number of features that a covariance classifier is given.
        head: Whether the network gives class scores (``linear``), or features (``covariance``).
        classes: The number of classes.
        pooled: Whether it has a `heads.PooledHead`, for class activation maps.
        twin: Whether a second network trains beside it, as in co-teaching.
        pretrained: Whether the backbone starts from pretrained weights.
        dropout: The dropout rate of a shallow or piecewise head.
        scaling: How a shallow head scales each row.
        sparsity: The weight of the L1 penalty on a piecewise head's first layer.
        skip: Whether a piecewise head adds a fixed linear layer to its output.
        pieces: Where a piecewise head cuts its numbers.
        normalised: Whether images arrive already normalised.
        value_range: The minimum and maximum of images that arrive as floats.
        seed: The seed to build from, as the network may hold random values that are not stored.
        as_given: Whether rows are the user's own tensors, whose bytes must not be scaled as pixels.
        dtype: The type of the rows that the network takes, by PyTorch's name.
        fixed: The shapes of the tensors that training leaves alone, by name.
            `models.training.trial` finds them.
    """

    name: str
    shape: tuple[int, ...]
    hidden: int
    dim: int
    head: Head
    classes: int
    pooled: bool = False
    twin: bool = False
    pretrained: bool = False
    dropout: float = 0.0
    scaling: Scaling = "none"
    sparsity: float | None = None
    skip: bool = False
    pieces: heads.Pieces | None = None
    normalised: bool = False
    value_range: tuple[float, float] | None = None
    seed: int = 0
    as_given: bool = False
    dtype: str = "float32"
    fixed: dict[str, tuple[int, ...]] | None = None

    @property
    def row_dtype(self) -> torch.dtype:
        """The PyTorch type that ``dtype`` names."""
        dtype = getattr(torch, self.dtype, None)
        if not isinstance(dtype, torch.dtype):
            raise Refusal("the network's rows are of an unknown type.")
        return dtype

    @property
    def outputs(self) -> int:
        """The number of values that the network gives for a row: features, or class scores."""
        return self.dim if self.head == "covariance" else self.classes
