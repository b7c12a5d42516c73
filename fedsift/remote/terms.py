"""What the server tells deployed sites about their run, and the documents that they answer with."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from fedsift.data.traits import Count
from fedsift.models.card import ModelCard
from fedsift.sim.pool import Agreed

REFUSED = "it refuses: "  # starts the reason of a site whose data or rules do not fit the run


class Terms(BaseModel):
    """They grow while the run is opened. Every order carries them, so a site may restart."""

    run: str  # the name of its folder, at the server and at each site
    id: str
    given: dict[str, Any]  # the settings by which sites read their data
    agreed: Agreed = Agreed()
    settings: dict[str, Any] = {}  # the same, once they have been suited to the data
    card: ModelCard | None = None


class Document(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Matrix(Document):
    """A site's .mat or .npz file."""

    width: int = Field(ge=1)
    classes: list[str] = Field(min_length=2)


class Columns(Document):
    """The parts that a site's columns play, and how often each label occurs."""

    features: list[str]
    keep: list[str]
    unused: list[str] = Field(min_length=1)
    image: str | None
    labels: dict[str, Count]


class Marks(Document):
    """How the final model and the audit did at a site: see `sim.scoring`."""

    confusion: list[list[Count]]
    labels: dict[str, tuple[float, Count]] = {}
    audit: dict[str, tuple[float, Count]] = {}
