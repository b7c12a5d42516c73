"""What only a deployment's server and sites say to each other."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from fedsift.core.task import NON_NEGATIVE, Count, Number, Shape, Share, task
from fedsift.core.tensors import Tensors
from fedsift.evaluation.metrics.model_figures import COARSE_BINS
from fedsift.evaluation.outcomes import audit_figures, label_figures, wrong_among_trained
from fedsift.evaluation.scoring import FinalModel, confusion
from fedsift.models.spec import ModelSpec
from fedsift.sim.dataset import NoisyDataset
from fedsift.store.site_folder import SiteFolder

REFUSED = "it refuses: "  # starts the reason of a site whose data or rules do not fit the run

BrierScore = Annotated[Number, Field(ge=0, le=2)]
Margin = Annotated[Number, Field(ge=0)]
SiteScoresFields = tuple[Count, BrierScore, Share | None, Share, Count]
PairedBrierFields = tuple[Count, BrierScore, BrierScore, Margin, Share | None, Share | None]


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
    """Its test rows by label and prediction, and rounded scores; more with true labels."""

    confusion: list[list[Count]]
    labels: dict[str, tuple[Number, Count]] = field(default_factory=dict)
    audit: dict[str, tuple[Number, Count]] = field(default_factory=dict)
    alone: tuple[Count, Count, Count, Count] | None = None  # a `Paired`
    scores: SiteScoresFields | None = None
    alone_brier: PairedBrierFields | None = None


@task
def score(context: ScoringContext, request: EvalRequest) -> EvalResult:
    scorer, folder = context.dataset.scorer(context.spec), context.folder
    (site,) = scorer.site_names
    model = request.final_model()
    predictions = scorer.predictions(model, lambda site: folder)
    counts = confusion(*predictions, len(context.spec.classes)).tolist()
    scores = scorer.site_scores(model).get(site)
    alone, alone_brier = scorer.alone(lambda site: folder, site)
    result = EvalResult(counts, alone=alone, scores=scores, alone_brier=alone_brier)
    if not scorer.truths:
        return result
    outcome = scorer.outcome(lambda site: folder, site)
    wrong, rows = wrong_among_trained(scorer.truths[site], folder.load_state())
    labels = label_figures(outcome) | {"wrong_in_training": (wrong / max(rows, 1), rows)}
    return replace(result, labels=labels, audit=audit_figures(outcome))


@dataclass(frozen=True)
class CurvesRequest(EvalRequest):
    outputs: int


@dataclass(frozen=True)
class Curves:
    """For each class by itself, its test rows in 32 ranges of probability."""

    counts: Annotated[Tensor, Shape("outputs", 2, COARSE_BINS), NON_NEGATIVE]


@task
def score_curves(context: ScoringContext, request: CurvesRequest) -> Curves:
    scorer = context.dataset.scorer(context.spec)
    counts = scorer.by_probability(request.final_model(), COARSE_BINS)
    return Curves(torch.from_numpy(counts).double())
