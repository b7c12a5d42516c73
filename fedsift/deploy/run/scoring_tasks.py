"""A deployed site scores the finished model on its own rows. `scoring` adds up what it sends.

The site keeps the model that it is sent to score, so that `handover` need not send it again.
"""

from dataclasses import dataclass, field, replace
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from fedsift.core.result_fields import NON_NEGATIVE, Count, Number, Shape, Share
from fedsift.core.task import task
from fedsift.core.tensors import Tensors
from fedsift.deploy.run.protocol import ScoringContext, Temperature
from fedsift.evaluation.method_work import MethodTracker, WrongRows
from fedsift.evaluation.metrics.model_figures import COARSE_BINS
from fedsift.evaluation.metrics.relabels import (
    Measured,
)
from fedsift.evaluation.outcomes import audit_figures, label_figures
from fedsift.evaluation.scoring import (
    FinalModel,
    Scorer,
    accuracies,
    confusion,
)

BrierScore = Annotated[Number, Field(ge=0, le=2)]
Margin = Annotated[Number, Field(ge=0)]
SiteScoresFields = tuple[Count, BrierScore, Share | None, Share, Count]
PairedBrierFields = tuple[Count, BrierScore, BrierScore, Margin, Share | None, Share | None]


@dataclass(frozen=True)
class EvalRequest:
    """The finished model, for a site to keep and to score.

    Attributes:
        model: Its tensors.
        temperature: That of its softmax.
        with_offsets: The sites for which it has offsets. Each has fitted its own, and still has
            them, so that none need be sent another's.
        outputs: Its number of classes, which fixes the shape of the curves.
    """

    model: Tensors
    temperature: Temperature
    with_offsets: list[str]
    outputs: int


@dataclass(frozen=True)
class EvalResult:
    """The site's test rows by label and prediction, and rounded scores; more with true labels.

    Attributes:
        confusion: (C + 1) × (C + 1) counts, as `evaluation.scoring.confusion` gives them.
        labels: With true labels, the shares of wrong or missing labels, each with its row count.
        audit: With true labels, how well the audit ranks the wrong ones, in the same form.
        method: With true labels, how right the method's labels and suspicions are, and the share
            of wrong labels that the model predicts, in the same form.
        alone: A `Paired`, which compares the shared model with the site's own by accuracy.
        scores: A `SiteScores`, if the site has enough test rows.
        alone_brier: A `PairedBrier`, which makes that comparison by the Brier score.
    """

    confusion: list[list[Count]]
    labels: dict[str, tuple[Number, Count]] = field(default_factory=dict)
    audit: dict[str, tuple[Number, Count]] = field(default_factory=dict)
    method: dict[str, tuple[Number, Count]] = field(default_factory=dict)
    alone: tuple[Count, Count, Count, Count] | None = None
    scores: SiteScoresFields | None = None
    alone_brier: PairedBrierFields | None = None


@dataclass(frozen=True, kw_only=True)
class EvalResultWithCurves(EvalResult):
    """As `score`, and for each class by itself, its test rows in 32 ranges of probability."""

    counts: Annotated[Tensor, Shape("outputs", 2, COARSE_BINS), NON_NEGATIVE]


@task
def score(context: ScoringContext, request: EvalRequest) -> EvalResult:
    """Score the model on the site's test rows, and the site's audit against any true labels."""
    model = _keep_model(context, request)
    return _evaluate(context, context.scorer(), model)


@task
def score_curves(context: ScoringContext, request: EvalRequest) -> EvalResultWithCurves:
    """Do `score`, and count the test rows by their probabilities, for ROC-AUC and calibration."""
    model = _keep_model(context, request)
    scorer = context.scorer()
    result = _evaluate(context, scorer, model)
    counts = torch.from_numpy(scorer.by_probability(model, COARSE_BINS)).double()
    return EvalResultWithCurves(**vars(result), counts=counts)


def _keep_model(context: ScoringContext, request: EvalRequest) -> FinalModel:
    """Store the model in the site's folder, and return it as a `Scorer` takes it."""
    run = context.run
    offsets = run.offsets() if run.site in request.with_offsets else None
    run.write_model(request.model, request.temperature, offsets)
    return FinalModel(request.model, request.temperature, {run.site: offsets} if offsets else {})


def _evaluate(context: ScoringContext, scorer: Scorer, model: FinalModel) -> EvalResult:
    """Return the site's scores, and add those on its test rows to its own result.json."""
    site = context.run.site
    predicted, test_labels = scorer.predictions(model, context.folder_of)
    counts = confusion(predicted, test_labels, len(context.run.spec.classes))
    test_figures = {"confusion": counts[:-1, :-1].tolist(), "scored_rows": len(test_labels)}
    context.run.add_figures(accuracies(predicted, test_labels) | test_figures)

    scores = scorer.site_scores(model).get(site)
    alone, alone_brier = scorer.compare_with_local(context.folder_of, site)
    result = EvalResult(counts.tolist(), alone=alone, scores=scores, alone_brier=alone_brier)
    if not scorer.truths:
        return result
    outcome = scorer.outcome(context.folder_of, site)
    method = _method_figures(context, scorer, model.state)
    return replace(
        result, labels=label_figures(outcome), audit=audit_figures(outcome), method=method
    )


def _method_figures(context: ScoringContext, scorer: Scorer, model: Tensors) -> dict[str, Measured]:
    """Score the method's work at a site that knows its true labels."""
    folder = context.folder_of(context.run.site)
    figures = MethodTracker(scorer.truths).figures({}, lambda *_: folder.load_state())
    share, rows = scorer.memorised_at_end(model, WrongRows.all(scorer.truths), context.folder_of)
    # The server chooses the model, so a share of very few rows would answer questions about each.
    if rows >= scorer.config.privacy.least_rows:
        figures["memorised"] = share, rows
    return figures
