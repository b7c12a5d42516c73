"""Fit the shared regression again, to the probable classes, which scatter less than labels.

Those owe a little to each other's labels, so the result is for training, not for an audit.
"""

import math
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from fedsift.auditing.judge import JudgeFitter
from fedsift.auditing.probabilities import Judge
from fedsift.auditing.site_judge import FITTED, WORKING, SiteJudge
from fedsift.client.context import AuditContext
from fedsift.core.task import NON_NEGATIVE, Shape, task
from fedsift.methods.leave_one_out import Regression
from fedsift.methods.neighbours import Array

STEPS = 8

_REFITTED = "judge.refitted"  # in a site's state: its fitted values after each step
_UNEQUAL = 0.25  # the deviation of the sites' weights from which there are several steps
_POWER = 4  # a site's reliability is its share of right labels, to this
_WORSE = 0.99  # of the best agreement so far
_HEAVIEST = 2  # residuals with more weight would overshoot


@dataclass(frozen=True)
class Refit:
    judge: Judge
    step: int = 0
    weights: Array | None = None  # of the regression, from the last step's sums
    regression: Regression | None = None  # sent once, after the first step
    usual: float = 1  # the sites' mean reliability


@dataclass(frozen=True)
class ProbableSums:
    """Σ φyᵀ and Σ ‖y‖², with jitter, where y is now a row's probable classes; its reliability."""

    moments: Annotated[Tensor, Shape("judge.features.narrow.width", "classes")]
    squares: Annotated[Tensor, Shape(1), NON_NEGATIVE]
    # Its rows, and those whose labels agree with this step's and the last step's fitted values,
    reliable: Annotated[Tensor, Shape(3), NON_NEGATIVE]  # each times its reliability


def refitted(context: AuditContext, request: Refit) -> Array:
    """Return the fitted values after a step. Its ``weights`` are needed only the first time."""
    assert request.judge.features
    local, name = SiteJudge(request.judge.features, context), f"{_REFITTED}.{request.step}"
    if request.regression:
        local.store_leverages(request.regression)
    if request.weights is not None:
        local.store(
            name, request.judge.label_shares + local.for_copies(local.shared(request.weights))
        )
    return local.stored(name if request.step else FITTED)


def rescaled(context: AuditContext, judge: Judge, fitted: Array) -> Array:
    """Give refitted values the spread of the first ones, for which the noise model was fitted.

    Else each step would be surer of itself, until a hard class is lost to its neighbour.
    """
    shares = judge.label_shares
    first, now = (np.linalg.norm(f - shares) for f in (refitted(context, Refit(judge)), fitted))
    return np.asarray(fitted + (fitted - shares) * (first - now) / max(now, 1e-9), fitted.dtype)


def forget_refits(context: AuditContext) -> None:
    context.site.forget(*WORKING, *(f"{_REFITTED}.{step}" for step in range(STEPS + 1)))


@task
def judge_refit(context: AuditContext, request: Refit) -> ProbableSums:
    """Move each row's target to its probable classes: further, the more reliable the site is."""
    judge, fitted = request.judge, refitted(context, request)
    assert judge.features
    local = SiteJudge(judge.features, context)
    rows, targets, labels = local.rows, local.given_targets(), local.site.given.numpy()[local.rows]
    probable = judge.probabilities(local.site, rescaled(context, judge, fitted)).believed[rows]
    reliability = (probable[np.arange(len(rows)), labels].sum() / max(len(rows), 1)) ** _POWER
    weight = min(reliability / request.usual, _HEAVIEST) if request.step else 1
    targets[rows] = fitted[rows] + weight * (probable - fitted[rows]) - judge.label_shares
    # Jitter averages out, so the later steps have more: together, they tell as much as the first.
    times = math.sqrt(STEPS - 1) if request.step else 1
    targets = local.jittered(targets, f"probable{request.step or ''}", times)
    last = refitted(context, Refit(judge, max(request.step - 1, 0)))
    agreeing = [(values[rows].argmax(1) == labels).sum() for values in (fitted, last)]
    sums = (
        [np.square(targets[rows]).sum(dtype=np.float64)],
        reliability * np.array([len(rows), *agreeing]),
    )
    return ProbableSums(*map(torch.tensor, (local.moments(targets), *sums)))


def refine(fitter: JudgeFitter, judge: Judge) -> Refit:
    """Return the step whose fitted values the sites are to train with.

    Where some sites are far more reliable, their word spreads a little with each step, so it goes
    on until their labels agree worse. Otherwise there is one step, or none for a regression that
    is short of features, which would only repeat its errors.
    """
    spec = judge.features
    assert spec
    short = any(spec.wide_size) or 2 * spec.narrow_size[1] < spec.most_waves
    unequal = fitter.inequality > _UNEQUAL
    request = Refit(judge)
    if spec.largest or not judge.learned or (short and not unequal):
        return request
    of_best = 1.0
    for step in range(STEPS if unequal else 1):
        total = fitter.sum(judge_refit, request).total
        rows, agreeing, before = total.reliable.tolist()
        of_best = min(of_best * agreeing / max(before, 1e-9), 1)
        if step and of_best < (1 if step == 1 and short else _WORSE):
            return Refit(judge, step - 1)
        sums = replace(fitter.sums, moments=total.moments.numpy(), squares=float(total.squares))
        if not step:
            regression = Regression.best(sums, spec.rows, spec.narrow.kernels())
        fit = regression.weights(sums.moments), None if step else regression
        request = Refit(judge, step + 1, *fit, max(rows / spec.rows, 1e-6))
    return request
