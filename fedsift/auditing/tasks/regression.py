"""The three exchanges that fit the judge's regressions, in the order in which they are asked."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch

from fedsift.auditing.stages.leave_one_out import inner_products as products
from fedsift.auditing.stages.leave_one_out import site_reliability as reliability
from fedsift.auditing.tasks.site_regression import (
    PARTS,
    Setup,
    SiteRegression,
    judged_inputs,
    summed_rows,
)
from fedsift.client.context import AuditContext
from fedsift.core.arrays import Array
from fedsift.core.result_fields import NON_NEGATIVE, SEMIDEFINITE, RowCount, Shape
from fedsift.core.task import task
from fedsift.methods.ridge import RidgeSolver
from fedsift.methods.triangles import pack_triangles
from fedsift.privacy import hiding


@dataclass(frozen=True)
class InputsRequest:
    inputs: int  # the width of a row, as `as_vectors` gives it
    all_rows: bool


@dataclass(frozen=True)
class InputSums:
    """For each input, its sum, squares and values; the labels by class; a sketch; the groups."""

    sums: Annotated[Array, Shape("inputs")]
    squares: Annotated[Array, Shape("inputs"), NON_NEGATIVE]
    counts: Annotated[Array, Shape("classes"), NON_NEGATIVE]
    nonzero: Annotated[Array, Shape("inputs"), NON_NEGATIVE]
    sketch: Annotated[Array, Shape(1 + hiding.SKETCH_LENGTH)]
    groups: Annotated[Array, Shape(1), NON_NEGATIVE]
    rows: RowCount


@task
def judge_inputs(context: AuditContext, request: InputsRequest) -> InputSums:
    site = context.site.unreviewed()
    rows = summed_rows(context, request.all_rows)
    inputs = judged_inputs(site)[rows]
    groups = site.groups.firsts[rows] if site.groups else rows
    return InputSums(
        sums=inputs.sum(0, dtype=np.float64),
        squares=np.einsum("ij,ij->j", inputs, inputs, dtype=np.float64),
        counts=site.evidence[rows].sum(0),
        nonzero=np.count_nonzero(inputs, 0),
        sketch=hiding.sketch(inputs),
        groups=np.array([len(np.unique(groups))]),
        rows=len(rows),
    )


@dataclass(frozen=True)
class GramSums:
    """Σ φφᵀ and Σ φyᵀ of narrow features, and its own regression's weights, all with jitter."""

    moments: Annotated[Array, Shape("features.narrow.width", "classes")]
    weights: Annotated[Array, Shape("features.wide.width", "classes")]
    gram: Annotated[Array, Shape("features.triangle")]


@task
def judge_gram(context: AuditContext, setup: Setup) -> GramSums:
    regression = SiteRegression(setup, context)
    targets = regression.jittered(regression.given_targets(), "labels")
    return GramSums(
        moments=regression.moments(targets),
        weights=regression.own_weights(targets),
        gram=pack_triangles(torch.from_numpy(regression.gram())).numpy(),
    )


@dataclass(frozen=True)
class Solutions:
    setup: Setup
    ridge: RidgeSolver
    shared_weights: Array  # narrow × C
    averaged_weights: Array  # wide × C
    usual_error: float  # the shared regression's, squared, for a row


@dataclass(frozen=True)
class Errors:
    """The outputs' inner products; Σ φyᵀ weighted by its reliability w; its rows times w and w²."""

    products: Annotated[Array, Shape(3, 3), SEMIDEFINITE]
    moments: Annotated[Array, Shape("setup.features.narrow.width", "classes")]
    reliability: Annotated[Array, Shape(2), NON_NEGATIVE]


@task
def judge_errors(context: AuditContext, request: Solutions) -> Errors:
    """Score both regressions, and offer sums in which a reliable site counts for more.

    To weigh the rows exactly would take a second Σ φφᵀ, and the two would show single sites'.
    Weighing their residuals comes close: it is one Newton step towards that regression.
    """
    regression = SiteRegression(request.setup, context)
    regression.store_leverages(request.ridge)
    shared = regression.shared_outputs(request.shared_weights)
    averaged = regression.averaged_outputs(request.averaged_weights)
    parts = np.stack([shared, averaged])
    regression.store(PARTS, parts)

    rows = regression.rows
    targets = regression.given_targets()
    weight = reliability(shared[rows], targets[rows], request.usual_error)
    weighted_targets = regression.jittered(shared + weight * (targets - shared), "weights")
    return Errors(
        products=products(parts[:, rows], targets[rows]),
        moments=regression.moments(weighted_targets),
        reliability=len(rows) * np.array([weight, weight**2]),
    )
