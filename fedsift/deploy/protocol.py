"""What only a deployment's server and sites say to each other."""

from dataclasses import dataclass, field
from typing import Annotated, Any

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from fedsift.core.task import NON_NEGATIVE, Count, Number, Shape, task
from fedsift.core.tensors import Tensors
from fedsift.models.spec import ModelSpec
from fedsift.sim.dataset import NoisyDataset
from fedsift.sim.outcomes import audit_figures, label_figures
from fedsift.sim.scoring import FinalModel, confusion
from fedsift.store.site_folder import SiteFolder

BINS = 32  # of probability; finer ones would show single rows' outputs
REFUSED = "it refuses: "  # starts the reason of a site whose data or rules do not fit the run


class RunSpec(BaseModel):
    """Every call carries it, so a site may restart. Its aliases are its keys in opening.json."""

    model_config = ConfigDict(populate_by_name=True, serialize_by_alias=True)

    name: str = Field(alias="run")  # of its folder, at the server and at each site
    id: str = Field(pattern="^[0-9a-f]{8}$")
    given: dict[str, Any]  # the settings by which sites read their data
    # Once the run is open:
    settings: dict[str, Any] = {}  # the same, with the defaults that suit the data
    model: ModelSpec | None = Field(None, alias="card")


@dataclass(frozen=True)
class ScoringContext:
    """A site that has joined the run. It may know true labels, so no method's task gets it."""

    dataset: NoisyDataset
    spec: ModelSpec
    folder: SiteFolder


@task
def join(context: ScoringContext, request: None) -> None:
    """To make the context is to check the site's rules, and to hold its folder for the run."""


@dataclass(frozen=True)
class EvalRequest:
    model: Tensors
    temperature: float
    site_offsets: dict[str, list[float]]

    def final_model(self) -> FinalModel:
        return FinalModel(self.model, self.temperature, self.site_offsets)


@dataclass(frozen=True)
class EvalResult:
    """Its test rows by label and prediction; with true labels, those figures of result.json."""

    confusion: list[list[Count]]
    labels: dict[str, tuple[Number, Count]] = field(default_factory=dict)
    audit: dict[str, tuple[Number, Count]] = field(default_factory=dict)
    alone: tuple[Count, Count, Count, Count] | None = None  # a `Paired`


@task
def score(context: ScoringContext, request: EvalRequest) -> EvalResult:
    scorer, folder = context.dataset.scorer(context.spec), context.folder
    predictions = scorer.predictions(request.final_model(), lambda site: folder)
    counts = confusion(*predictions, len(context.spec.classes)).tolist()
    if not scorer.truths:
        return EvalResult(counts)
    outcome = scorer.outcome(lambda site: folder, *scorer.truths)
    alone = scorer.alone(lambda site: folder, *scorer.truths)
    return EvalResult(counts, label_figures(outcome), audit_figures(outcome), alone)


@dataclass(frozen=True)
class CurvesRequest(EvalRequest):
    outputs: int


@dataclass(frozen=True)
class Curves:
    """For each class by itself, its test rows in 32 ranges of probability."""

    counts: Annotated[Tensor, Shape("outputs", 2, BINS), NON_NEGATIVE]


@task
def score_curves(context: ScoringContext, request: CurvesRequest) -> Curves:
    scorer = context.dataset.scorer(context.spec)
    counts = scorer.by_probability(request.final_model(), BINS)
    return Curves(torch.from_numpy(counts).double())
