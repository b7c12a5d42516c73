"""What must be known, beside its tensors, to use a model."""

from typing import Literal

from pydantic import BaseModel

from fedsift.config.kinds import Pooling
from fedsift.config.schema import DataSettings
from fedsift.data.encoders import Encoder
from fedsift.models.network import Architecture

CONVENTIONS = {"encoding", "decimal", "label"}  # keys under ``data``


class BackboneSpec(BaseModel):
    """Which frozen encoder made the features."""

    name: str  # on Hugging Face, or a folder
    revision: str | None  # on Hugging Face
    sha256: str  # of its weights
    resolution: int | None  # None for text
    pooling: Pooling = "plain"  # the only one that the first release had
    settings_sha256: str | None = None  # of its settings and tokenizer, where that was recorded


class ModelSpec(BaseModel):
    """The content of model.json."""

    format: Literal[1] = 1
    architecture: Architecture
    classes: list[str]
    encoder: Encoder
    backbone: BackboneSpec | None = None
    layout: list[str] = []  # the training file's columns, by which a file without a header is read
    unused: list[str] = []  # its label's and site's columns, which such a file may lack
    graph: bool = False  # whether it was trained with edges
    temperature: float = 1.0  # softmax(scores / temperature) gives probabilities
    label_type: Literal["text", "integer", "floating", "boolean"] = "text"  # in a frame or array
    conventions: dict[str, str] = {}  # those of `CONVENTIONS` that were set
    model_sha256: str | None = None  # of model.safetensors; older runs have it in result.json alone

    @property
    def reading(self) -> DataSettings:
        """The keys by which new files are read."""
        return DataSettings.model_validate(self.conventions)
