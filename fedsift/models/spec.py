"""What must be known, beside its tensors, to use a model."""

from typing import Literal, Self

from pydantic import BaseModel, FiniteFloat, model_validator

from fedsift.config.kinds import Pooling
from fedsift.config.schema import DataSettings
from fedsift.data.columns.encoders import Encoder
from fedsift.models.networks.architecture import Architecture

CONVENTIONS = {"encoding", "decimal", "label"}
"""The keys under ``data`` that a model remembers, so as to read new files as it read its own."""


class BackboneSpec(BaseModel):
    """The frozen encoder that made a model's features.

    Attributes:
        name: Its name on Hugging Face, or its folder.
        revision: Its revision on Hugging Face.
        sha256: The hash of its weights.
        resolution: The side of the images that it is given; None for text.
        pooling: How its outputs become one vector. A stored model that names none used ``plain``.
        settings_sha256: The hash of its settings and tokenizer, where that was recorded.
    """

    name: str
    revision: str | None
    sha256: str
    resolution: int | None
    pooling: Pooling = "plain"
    settings_sha256: str | None = None


class ModelSpec(BaseModel):
    """The content of model.json.

    Attributes:
        format: The version of this file's format.
        architecture: How to build the network.
        classes: The C names, in the order of the scores.
        encoder: How to turn a user's rows into numbers.
        backbone: The frozen encoder that comes before the network, if any.
        layout: The training file's columns, by which a file without a header is read.
        unused: The label and site columns among them, which such a file may lack.
        graph: Whether the model was trained with edges.
        temperature: The probabilities are softmax(scores / temperature).
        site_offsets: For each site, C numbers that are added to those logits.
        site: In a deployed site's copy, that site. Every new row is taken to be its own.
        absent_columns: In that copy, those of the ``layout`` that the site's own files lack.
        site_column: The column that named the run's sites.
        files_are_sites: Whether each file or data frame was a site, which took its name.
        label_type: The type that the labels had in a data frame or array.
        conventions: The values of those `CONVENTIONS` that were set.
        model_sha256: The hash of model.safetensors. If None, only result.json has it.
    """

    format: Literal[1] = 1
    architecture: Architecture
    classes: list[str]
    encoder: Encoder
    backbone: BackboneSpec | None = None
    layout: list[str] = []
    unused: list[str] = []
    graph: bool = False
    temperature: float = 1.0
    site_offsets: dict[str, list[FiniteFloat]] = {}
    site: str | None = None
    absent_columns: list[str] = []
    site_column: str | None = None
    files_are_sites: bool = False
    label_type: Literal["text", "integer", "floating", "boolean"] = "text"
    conventions: dict[str, str] = {}
    model_sha256: str | None = None

    @model_validator(mode="after")
    def _check_offsets(self) -> Self:
        for site, offsets in self.site_offsets.items():
            if len(offsets) != len(self.classes):
                raise ValueError(f"site_offsets of {site!r} needs one number for each class")
        return self

    @property
    def names_sites(self) -> bool:
        """Whether a new row can name its site. It cannot if a simulation made the sites up."""
        return self.site_column is not None or self.files_are_sites

    @property
    def reading(self) -> DataSettings:
        """The settings with which new files are read."""
        return DataSettings.model_validate(self.conventions)
