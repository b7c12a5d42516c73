"""What must be known, beside its tensors, to use a model."""

from typing import Literal

from pydantic import BaseModel

from fedsift.data.encoders import Encoder
from fedsift.models.network import Architecture


class ModelCard(BaseModel):
    """The content of model.json."""

    format: Literal[1] = 1
    architecture: Architecture
    classes: list[str]
    encoder: Encoder
    temperature: float = 1.0  # softmax(scores / temperature) gives probabilities
