"""What must be known, beside its tensors, to use a model."""

from typing import Literal, Self

from pydantic import BaseModel, FiniteFloat, model_validator

from fedsift.config.kinds import Pooling
from fedsift.config.schema import DataSettings
from fedsift.data.columns.encoders import Encoder
from fedsift.models.networks.network import Architecture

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
    site_offsets: dict[str, list[FiniteFloat]] = {}  # by site, C numbers added to those logits
    site_column: str | None = None  # the column that named the run's sites
    files_are_sites: bool = False  # whether each file or data frame was a site, of its name
    label_type: Literal["text", "integer", "floating", "boolean"] = "text"  # in a frame or array
    conventions: dict[str, str] = {}  # those of `CONVENTIONS` that were set
    model_sha256: str | None = None  # of model.safetensors; older runs have it in result.json alone

    @model_validator(mode="after")
    def _check_offsets(self) -> Self:
        for site, offsets in self.site_offsets.items():
            if len(offsets) != len(self.classes):
                raise ValueError(f"site_offsets of {site!r} needs one number for each class")
        return self

    @property
    def names_sites(self) -> bool:
        """Whether a row can name its site. None can where a simulation shared out the rows."""
        return self.site_column is not None or self.files_are_sites

    @property
    def reading(self) -> DataSettings:
        """The keys by which new files are read."""
        return DataSettings.model_validate(self.conventions)
