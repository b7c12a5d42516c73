"""Stage 3: the tasks that carry the two sums of `stages.assessment`, a survey and then tallies.

There is one pair for the kernel judge, and one for the trained model as the judge.
"""

from dataclasses import dataclass

import numpy as np

from fedsift.auditing.stages.assessment import Summary, Survey, Tallies, smoothed_shares
from fedsift.auditing.tasks.scores import judged_by_model, judged_by_regression
from fedsift.auditing.tasks.site_regression import (
    BOTH_OUTPUTS,
    FITTED,
    LOCAL_CHANGES,
    Setup,
    SiteRegression,
)
from fedsift.client.context import AuditContext
from fedsift.client.shared_model import AnyModel
from fedsift.core.arrays import Array
from fedsift.core.task import task

# With the kernel judge.


@dataclass(frozen=True)
class Blend:
    """How to combine the regressions' outputs into the kernel judge's scores.

    Attributes:
        setup: The features and the labels' shares.
        weights: Two factors, on the outputs of the shared and of the averaged regression.
        largest_site: The site that has more than half of the labels, if any has.
        reweighted: D × C, new weights for the shared regression, if the sites differ in their
            reliability.
    """

    setup: Setup
    weights: Array
    largest_site: str | None
    reweighted: Array | None


@task
def judge_survey(context: AuditContext, request: Blend) -> Survey:
    """Finish stage 2 by storing the blended outputs, and survey the labels by them."""
    _store_fitted(context, request)
    setup = request.setup
    total_rows = setup.features.rows
    label_shares = smoothed_shares(total_rows * setup.label_shares)
    return judged_by_regression(context, setup).survey(label_shares, total_rows)


def _store_fitted(context: AuditContext, blend: Blend) -> None:
    """Store the blended outputs as `FITTED`. They are the judge's scores from here on."""
    regression = SiteRegression(blend.setup, context)
    shared, averaged = regression.stored(BOTH_OUTPUTS)
    if blend.reweighted is not None:
        shared = regression.shared_outputs(blend.reweighted)
    outputs = blend.weights[0] * shared + blend.weights[1] * averaged
    if context.site.name == blend.largest_site:
        # The other sites' few rows hide only narrow sums, but this site has rows for many features.
        outputs = regression.blend_with_local(outputs)
    regression.store(FITTED, regression.as_fitted(outputs))
    context.site.forget(BOTH_OUTPUTS, LOCAL_CHANGES)


@dataclass(frozen=True)
class TalliesRequest:
    """The regressions' setup, and the summary of all sites' surveys."""

    setup: Setup
    summary: Summary


@task
def judge_tallies(context: AuditContext, request: TalliesRequest) -> Tallies:
    """Count the labels that the kernel judge disputes, by level and zone."""
    return judged_by_regression(context, request.setup).tallies(request.summary)


# With the trained model as the judge.


@dataclass(frozen=True)
class ModelJudgeRequest:
    """Asks for a survey or for tallies by the trained model.

    Attributes:
        model: The trained model.
        counts: C, the given labels of all sites, by class.
        summary: The summary of all sites' surveys. Only `model_tallies` needs it.
    """

    model: AnyModel
    counts: list[int]
    summary: Summary | None = None


@task
def model_survey(context: AuditContext, request: ModelJudgeRequest) -> Survey:
    """Survey the labels by the trained model's scores."""
    judged = judged_by_model(context, request.model, request.counts)
    return judged.survey(smoothed_shares(np.array(request.counts)), sum(request.counts))


@task
def model_tallies(context: AuditContext, request: ModelJudgeRequest) -> Tallies:
    """Count the labels that the trained model disputes, by level and zone."""
    assert request.summary
    return judged_by_model(context, request.model, request.counts).tallies(request.summary)
