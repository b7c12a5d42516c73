"""What the kernel judge asks of the sites, in the order in which it asks."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from fedsift.auditing.features import FeatureSpec
from fedsift.auditing.probabilities import Judge, sample
from fedsift.auditing.site_judge import FITTED, PARTS, WORKING, SiteJudge, Weights
from fedsift.client.context import AuditContext
from fedsift.core.evidence import NO_LABEL
from fedsift.core.task import NON_NEGATIVE, SEMIDEFINITE, RowCount, Shape, task
from fedsift.methods import calibration, hiding
from fedsift.methods.calibration import ODDS
from fedsift.methods.covariance import packed
from fedsift.methods.leave_one_out import Regression, products
from fedsift.methods.neighbours import Array

_WEIGHED_ROWS = 1000
_HEAVIEST = 2  # residuals with more weight would overshoot


@dataclass(frozen=True)
class Asked:
    features: FeatureSpec


@dataclass(frozen=True)
class InputSums:
    """For each input, its sum, squares and values; the labels by class; a sketch; the groups."""

    sums: Annotated[Tensor, Shape("features.inputs")]
    squares: Annotated[Tensor, Shape("features.inputs"), NON_NEGATIVE]
    counts: Annotated[Tensor, Shape("classes"), NON_NEGATIVE]
    nonzero: Annotated[Tensor, Shape("features.inputs"), NON_NEGATIVE]
    sketch: Annotated[Tensor, Shape(1 + hiding.SKETCH)]
    groups: Annotated[Tensor, Shape(1), NON_NEGATIVE]
    rows: RowCount


@task
def judge_inputs(context: AuditContext, request: Asked) -> InputSums:
    local = SiteJudge(request.features, context)
    rows, counts = local.inputs[local.rows], local.site.evidence[local.rows].sum(0)
    sums = rows.sum(0, dtype=np.float64), np.einsum("ij,ij->j", rows, rows, dtype=np.float64)
    arrays = *sums, counts, np.count_nonzero(rows, 0), hiding.sketch(rows)
    total, squares, labels, nonzero, sketch = map(torch.tensor, arrays)
    groups = torch.tensor([len(np.unique(local.groups(local.rows)))])
    return InputSums(total, squares, labels, nonzero, sketch, groups, len(rows))


@dataclass(frozen=True)
class Moments:
    moments: Annotated[Tensor, Shape("features.narrow.width", "classes")]
    weights: Annotated[Tensor, Shape("features.wide.width", "classes")]


@dataclass(frozen=True)
class GramSums(Moments):
    """Σ φφᵀ and Σ φyᵀ of narrow features, and its own regression's weights, all with jitter."""

    gram: Annotated[Tensor, Shape("features.triangle")]


@task
def judge_gram(context: AuditContext, request: Asked) -> GramSums:
    gram = (local := SiteJudge(request.features, context)).gram()
    targets = local.jittered(local.given_targets(), "labels")
    moments, weights = map(torch.from_numpy, (local.moments(targets), local.own_weights(targets)))
    return GramSums(moments, weights, packed(torch.from_numpy(gram)))


@dataclass(frozen=True)
class Trial(Asked):
    regression: Regression
    weights: Weights


@dataclass(frozen=True)
class Products:
    """The inner products of the two regressions' outputs and the labels."""

    products: Annotated[Tensor, Shape(3, 3), SEMIDEFINITE]


@task
def judge_errors(context: AuditContext, request: Trial) -> Products:
    local = SiteJudge(request.features, context)
    local.store_leverages(request.regression)
    local.store_parts(request.weights)
    inner = products(local.stored(PARTS)[:, local.rows], local.given_targets()[local.rows])
    return Products(torch.from_numpy(inner))


@dataclass(frozen=True)
class Blend(Asked):
    shares: Array  # of the two regressions
    weights: Weights | None = None  # new ones, with the sites' reliability


@dataclass(frozen=True)
class Weighted(Moments):
    """Σ φyᵀ and its own weights again, times its reliability w; its rows times w and times w²."""

    powers: Annotated[Tensor, Shape(2), NON_NEGATIVE]


@task
def judge_weights(context: AuditContext, request: Blend) -> Weighted:
    """To weigh the rows exactly would take a second Σ φφᵀ, and the two would show single sites'.

    Weighing their residuals comes close: it is one Newton step towards that regression.
    """
    local, shares = SiteJudge(request.features, context), request.features.label_shares
    rows = sample(local.site, labels := Judge(shares).judged_labels(local.site), _WEIGHED_ROWS)
    fitted = shares + local.blended(request.shares)[rows]
    weight = min(calibration.reliability(fitted, labels[rows], shares), _HEAVIEST)
    powers = len(local.rows) * np.array([weight, weight**2])
    targets, shared = local.jittered(local.given_targets(), "weights"), local.stored(PARTS)[0]
    moments = local.moments(shared + weight * (targets - shared))
    return Weighted(*map(torch.from_numpy, (moments, local.own_weights(weight * targets), powers)))


@dataclass(frozen=True)
class NoiseStep:
    judge: Judge  # with the noise models to try
    share: float  # of the labels to try them on
    all_rows: bool
    blend: Blend | None = None  # in the first step

    @property
    def models(self) -> int:
        """How many noise models are to be tried."""
        return len(self.judge.noise)


@dataclass(frozen=True)
class NoiseSums:
    """For each noise model that is tried, sums of probabilities: see `calibration.EStepStats`."""

    likelihoods: Annotated[Tensor, Shape("models", len(ODDS))]
    pairs: Annotated[Tensor, Shape("models", "classes", "classes"), NON_NEGATIVE]
    expected: Annotated[Tensor, Shape("models", "classes"), NON_NEGATIVE]
    unsure: Annotated[Tensor, Shape("models"), NON_NEGATIVE]


@task
def judge_noise(context: AuditContext, step: NoiseStep) -> NoiseSums:
    """Run one E-step of the noise model. The first call also stores the fitted values."""
    site = (context.site if step.all_rows else context.training.site).unreviewed()
    if step.blend:
        local = SiteJudge(spec := step.blend.features, context)
        if step.blend.weights:
            local.store_parts(step.blend.weights)
        fitted = local.blended(step.blend.shares)
        if site.name == spec.largest:  # the others' few rows let little be sent
            fitted = local.as_steep(local.with_own(fitted), fitted)
        local.store_fitted(fitted)
        site.forget(*WORKING)
    labels = step.judge.judged_labels(site)
    rows = sample(site, labels, math.ceil(step.share * (labels != NO_LABEL).sum()))
    scores = calibration.as_scores(site.state[FITTED].numpy()[rows])
    return NoiseSums(
        *map(torch.from_numpy, calibration.e_step(step.judge.noise, scores, labels[rows]))
    )


JUDGE_TASKS = (judge_inputs, judge_gram, judge_errors, judge_weights, judge_noise)
