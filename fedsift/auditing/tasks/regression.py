"""Stages 1 and 2: the three tasks that fit the kernel judge's regressions, in the order of use.

`judge.fit_judge` calls them. `site_regression` explains the regressions, and does the arithmetic.
"""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch

from fedsift.auditing.stages import leave_one_out
from fedsift.auditing.tasks.inputs import judged_inputs
from fedsift.auditing.tasks.site_regression import (
    BOTH_OUTPUTS,
    Setup,
    SiteRegression,
    group_ids,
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
    """Asks for a site's `InputSums`.

    Attributes:
        inputs: d, the width of a row as `as_vectors` gives it.
        all_rows: Whether the held-out rows take part.
    """

    inputs: int
    all_rows: bool


@dataclass(frozen=True)
class InputSums:
    """Each column's sum, sum of squares and nonzero count; counts of labels and groups; a sketch.

    Attributes:
        sums: d, Σ x.
        squares: d, Σ x².
        counts: C, the number of labels of each class.
        nonzero: d, the number of rows in which each input is not 0.
        sketch: From `hiding.sketch`, which shows whether several sites hold the same rows.
        groups: The number of groups, where a row in no group counts as one.
        rows: The number of rows in these sums.
    """

    sums: Annotated[Array, Shape("inputs")]
    squares: Annotated[Array, Shape("inputs"), NON_NEGATIVE]
    counts: Annotated[Array, Shape("classes"), NON_NEGATIVE]
    nonzero: Annotated[Array, Shape("inputs"), NON_NEGATIVE]
    sketch: Annotated[Array, Shape(1 + hiding.SKETCH_LENGTH)]
    groups: Annotated[Array, Shape(1), NON_NEGATIVE]
    rows: RowCount


@task
def judge_inputs(context: AuditContext, request: InputsRequest) -> InputSums:
    """Describe the site's rows, so that the server can plan the features."""
    site = context.site.unreviewed()
    rows = summed_rows(context, request.all_rows)
    inputs = judged_inputs(site)[rows]
    group_count = len(np.unique(group_ids(site, rows)))
    return InputSums(
        sums=inputs.sum(0, dtype=np.float64),
        squares=np.einsum("ij,ij->j", inputs, inputs, dtype=np.float64),
        counts=site.evidence[rows].sum(0),
        nonzero=np.count_nonzero(inputs, 0),
        sketch=hiding.sketch(inputs),
        groups=np.array([group_count]),
        rows=len(rows),
    )


@dataclass(frozen=True)
class GramSums:
    """Σ φφᵀ and Σ φyᵀ of the narrow features, and a local regression's weights, all with jitter.

    Attributes:
        moments: Σ φyᵀ, for the shared regression.
        weights: Those of the site's local regression on the wide features, for the averaged one.
        gram: One triangle of Σ φφᵀ, for the shared regression.
    """

    moments: Annotated[Array, Shape("features.narrow.width", "classes")]
    weights: Annotated[Array, Shape("features.wide.width", "classes")]
    gram: Annotated[Array, Shape("features.triangle")]


@task
def judge_gram(context: AuditContext, setup: Setup) -> GramSums:
    """Return the site's terms of the shared and of the averaged regression."""
    regression = SiteRegression(setup, context)
    targets = regression.jittered(regression.given_targets(), "labels")
    return GramSums(
        moments=regression.moments(targets),
        weights=regression.local_weights(targets),
        gram=pack_triangles(torch.from_numpy(regression.gram())).numpy(),
    )


@dataclass(frozen=True)
class ErrorsRequest:
    """Both regressions, as the server has solved them.

    Attributes:
        setup: The features and the labels' shares.
        ridge: The shared regression's factored Gram matrix, which gives each row's leverage.
        shared_weights: D × C, on the narrow features.
        averaged_weights: D × C, on the wide features.
        usual_error: The shared regression's mean squared error for a row, over all sites.
    """

    setup: Setup
    ridge: RidgeSolver
    shared_weights: Array
    averaged_weights: Array
    usual_error: float


@dataclass(frozen=True)
class ErrorSums:
    """Inner products of two regressions' outputs and the labels; Σ φyᵀ weighted by its reliability.

    Attributes:
        products: Of the shared outputs, the averaged outputs and the targets. They give the blend.
        moments: Σ φyᵀ with jitter, where each residual is weighted by the site's reliability w.
        reliability: The site's rows times w and times w². They show how much the sites differ.
    """

    products: Annotated[Array, Shape(3, 3), SEMIDEFINITE]
    moments: Annotated[Array, Shape("setup.features.narrow.width", "classes")]
    reliability: Annotated[Array, Shape(2), NON_NEGATIVE]


@task
def judge_errors(context: AuditContext, request: ErrorsRequest) -> ErrorSums:
    """Score both regressions, and offer sums in which a reliable site counts for more.

    To weigh the rows exactly would take a second Σ φφᵀ, and the two together would show single
    sites' terms. Weighing the residuals comes close: it is one Newton step towards that regression.
    With f for a row's shared output, its target y becomes f + w (y − f).
    """
    regression = SiteRegression(request.setup, context)
    regression.store_leverages(request.ridge)
    shared = regression.shared_outputs(request.shared_weights)
    averaged = regression.averaged_outputs(request.averaged_weights)
    both_outputs = np.stack([shared, averaged])
    regression.store(BOTH_OUTPUTS, both_outputs)

    rows = regression.rows
    targets = regression.given_targets()
    reliability = leave_one_out.site_reliability(shared[rows], targets[rows], request.usual_error)
    weighted_targets = regression.jittered(shared + reliability * (targets - shared), "weights")
    return ErrorSums(
        products=leave_one_out.inner_products(both_outputs[:, rows], targets[rows]),
        moments=regression.moments(weighted_targets),
        reliability=len(rows) * np.array([reliability, reliability**2]),
    )
