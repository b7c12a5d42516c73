"""What the kernel judge asks of the sites, in the order in which it asks."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from fedsift.auditing.site_judge import (
    FITTED,
    LEVERAGES,
    PARTS,
    WORKING,
    FeatureSpec,
    Judge,
    SiteJudge,
    Weights,
    sample,
)
from fedsift.client.context import AuditContext
from fedsift.core.evidence import NO_LABEL
from fedsift.core.task import NON_NEGATIVE, SEMIDEFINITE, RowCount, Shape, task
from fedsift.methods import calibration, hiding
from fedsift.methods.calibration import ODDS, SHARPNESSES
from fedsift.methods.leave_one_out import Regression, products
from fedsift.methods.neighbours import Array

_WEIGHED_ROWS = 1000
_HEAVIEST = 2  # residuals with more weight would overshoot


@dataclass(frozen=True)
class Asked:
    features: FeatureSpec


@dataclass(frozen=True)
class InputSums:
    """For each input, its sum, squares and values; the labels by class; a sketch of the rows."""

    sums: Annotated[Tensor, Shape("features.inputs")]
    squares: Annotated[Tensor, Shape("features.inputs"), NON_NEGATIVE]
    counts: Annotated[Tensor, Shape("classes"), NON_NEGATIVE]
    nonzero: Annotated[Tensor, Shape("features.inputs"), NON_NEGATIVE]
    sketch: Annotated[Tensor, Shape(1 + hiding.SKETCH)]
    rows: RowCount


@task
def judge_inputs(context: AuditContext, request: Asked) -> InputSums:
    local = SiteJudge(request.features, context)
    rows, counts = local.inputs[local.rows], local.site.evidence[local.rows].sum(0)
    sums = rows.sum(0, dtype=np.float64), np.einsum("ij,ij->j", rows, rows, dtype=np.float64)
    arrays = *sums, counts, np.count_nonzero(rows, 0), hiding.sketch(rows)
    total, squares, labels, nonzero, sketch = map(torch.tensor, arrays)
    return InputSums(total, squares, labels, nonzero, sketch, len(rows))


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
    return GramSums(*map(torch.from_numpy, (*local.moments(), gram[np.tril_indices_from(gram)])))


@dataclass(frozen=True)
class Trial(Asked):
    weights: Weights
    regression: Regression | None = None  # the first time


@dataclass(frozen=True)
class Products:
    """The inner products of the two regressions' outputs and the labels."""

    products: Annotated[Tensor, Shape(3, 3), SEMIDEFINITE]


@task
def judge_errors(context: AuditContext, request: Trial) -> Products:
    local = SiteJudge(request.features, context)
    if request.regression:
        leverages = np.zeros(len(local.inputs))
        for features, block in local.blocks(request.features.narrow, local.rows):
            leverages[block] = request.regression.leverages(features)
        local.store(LEVERAGES, leverages)
    local.store(PARTS, parts := local.parts(request.weights))
    inner = products(parts[:, local.rows], local.given_targets()[local.rows])
    return Products(torch.from_numpy(inner))


@dataclass(frozen=True)
class Blend(Asked):
    weights: Array  # of the two regressions


@dataclass(frozen=True)
class Weighted(Moments):
    """Σ φyᵀ and its own weights again, times its reliability w; its rows times w and times w²."""

    powers: Annotated[Tensor, Shape(2), NON_NEGATIVE]


@task
def judge_weights(context: AuditContext, request: Blend) -> Weighted:
    local, shares = SiteJudge(request.features, context), request.features.label_shares
    rows = sample(local.site, labels := Judge(shares).judged_labels(local.site), _WEIGHED_ROWS)
    fitted = shares + local.blended(request.weights)[rows]
    weight = min(calibration.reliability(fitted, labels[rows], shares), _HEAVIEST)
    powers = len(local.rows) * np.array([weight, weight**2])
    return Weighted(*map(torch.from_numpy, (*local.moments(weight), powers)))


@dataclass(frozen=True)
class NoiseStep:
    judge: Judge  # with the noise models to try
    share: float  # of the labels to try them on
    all_rows: bool
    blend: Blend | None = None  # in the first step


@dataclass(frozen=True)
class NoiseSums:
    """For each of 15 noise models, sums of probabilities: see `calibration.EStepStats`."""

    likelihoods: Annotated[Tensor, Shape(len(SHARPNESSES), len(ODDS))]
    pairs: Annotated[Tensor, Shape(len(SHARPNESSES), "classes", "classes"), NON_NEGATIVE]
    expected: Annotated[Tensor, Shape(len(SHARPNESSES), "classes"), NON_NEGATIVE]
    unsure: Annotated[Tensor, Shape(len(SHARPNESSES)), NON_NEGATIVE]


@task
def judge_noise(context: AuditContext, step: NoiseStep) -> NoiseSums:
    """Run one E-step of the noise model. The first call also stores the fitted values."""
    site = context.site if step.all_rows else context.training.site
    if step.blend:
        local = SiteJudge(spec := step.blend.features, context)
        fitted = local.blended(step.blend.weights)
        if site.name == spec.largest:  # the others' few rows let little be sent
            fitted = local.with_own(fitted)
        local.store(FITTED, spec.label_shares + fitted)
        site.forget(*WORKING)
    labels = step.judge.judged_labels(site)
    rows = sample(site, labels, math.ceil(step.share * (labels != NO_LABEL).sum()))
    scores = calibration.as_scores(site.state[FITTED].numpy()[rows])
    return NoiseSums(
        *map(torch.from_numpy, calibration.e_step(step.judge.noise, scores, labels[rows]))
    )


JUDGE_TASKS = (judge_inputs, judge_gram, judge_errors, judge_weights, judge_noise)
