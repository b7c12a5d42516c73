"""The description from which every process builds the same network."""

from dataclasses import dataclass

import torch

from fedsift.config.kinds import Head, Scaling
from fedsift.core.errors import Refusal
from fedsift.models.networks import heads


@dataclass(frozen=True)
class Architecture:
    """All that is needed to build a model."""

    name: str
    shape: tuple[int, ...]  # of one row: (features,) or (channels, height, width)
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
    normalised: bool = False  # whether images come normalised
    value_range: tuple[float, float] | None = None  # of images that come as floats
    # For a network that comes whole:
    seed: int = 0  # from which it was built, as it may hold random values that are not stored
    as_given: bool = False  # whether rows are the user's own tensors, so that bytes are no pixels
    dtype: str = "float32"  # of the rows that it takes, by PyTorch's name
    # The shapes of the tensors that training leaves alone, by name. `models.training.trial` finds them.
    fixed: dict[str, tuple[int, ...]] | None = None

    @property
    def row_dtype(self) -> torch.dtype:
        dtype = getattr(torch, self.dtype, None)
        if not isinstance(dtype, torch.dtype):
            raise Refusal("the network's rows are of an unknown type.")
        return dtype

    @property
    def outputs(self) -> int:
        return self.dim if self.head == "covariance" else self.classes
