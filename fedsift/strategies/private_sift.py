"""sift under row-level differential privacy: one ridge regression, from two noisy sums.

This is sufficient statistics perturbation (Dwork et al., STOC 2014; Wang, UAI 2018).

1. The first sum gives the mean row and the shares of the labels (`private_means`).
2. The second gives Σ φφᵀ and Σ φyᵀ, where φ is a centred row of length 1 and y its centred label
   (`private_gram`). The penalty, the model and the judge's shared part all follow from those.
3. Each site audits with that regression and with its own rows, and sends nothing more
   (`judge_privately`).

A row's terms depend on that row and on earlier totals alone. So no label is corrected, and no
class withheld, before it is summed: that would let one row change the terms of others. No noise is
added here: a field's `PerRow` mark gives its share of the budget, and the federation does the rest.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from typing_extensions import override

from fedsift.auditing.stages.features import FeaturePlan
from fedsift.auditing.stages.leave_one_out import RegressionSums, cross_validate, leave_rows_out
from fedsift.auditing.tasks.inputs import judged_inputs
from fedsift.auditing.tasks.judge import Judge
from fedsift.auditing.tasks.site_regression import FITTED, Setup, SiteRegression
from fedsift.client.context import AuditContext, TaskContext
from fedsift.client.shared_model import SharedModel
from fedsift.config.schema import Config
from fedsift.core.arrays import FloatArray
from fedsift.core.errors import InputError
from fedsift.core.evidence import NO_LABEL
from fedsift.core.federation import Summed
from fedsift.core.result_fields import PerRow, Shape
from fedsift.core.site import Site
from fedsift.core.stats import DatasetInfo
from fedsift.core.strategy import Metrics, State, Strategy, TrainingOutcome
from fedsift.core.task import Q, R, Task, task
from fedsift.core.tensors import Tensors
from fedsift.data.columns.encoders import usual_length
from fedsift.methods.ridge import RidgeSolver
from fedsift.methods.triangles import pack_triangles, unpack_triangles

MAX_INPUTS = 4096  # their Gram matrix is 64 MiB under masks
_INTERCEPT = 0.25  # the constant first feature, beside a typical row of length 1
_BLOCK_ROWS = 4096


@dataclass(frozen=True)
class Scale:
    """How rows and labels are centred and scaled, so that no row's terms are longer than 1.

    Attributes:
        mean: d, the mean row.
        length: The length of a typical row, as far as the encoder tells.
        shares: C, each class's share of the labels.
    """

    mean: FloatArray
    length: float
    shares: FloatArray

    def __post_init__(self) -> None:
        """Refuse other shapes and values, with which a site's failure could depend on its rows."""
        are_vectors = self.mean.ndim == self.shares.ndim == 1
        are_shares = ((self.shares >= 0) & (self.shares <= 1)).all() and len(self.shares) > 1
        if not (are_vectors and are_shares and np.isfinite(self.mean).all() and self.length > 0):
            raise ValueError("The scale of the rows is not a possible one.")

    @property
    def inputs(self) -> int:
        """The number d of values in a row."""
        return len(self.mean)

    @property
    def width(self) -> int:
        """The number of features in φ: the intercept, and the inputs."""
        return 1 + self.inputs

    @property
    def triangle(self) -> int:
        """The number of distinct entries in Σ φφᵀ."""
        return self.width * (self.width + 1) // 2

    @property
    def longest_target(self) -> float:
        """The maximum length of a one-hot label less the shares."""
        centred_labels = np.eye(len(self.shares)) - self.shares
        return float(np.linalg.norm(centred_labels, axis=1).max())

    def features(self, rows: FloatArray) -> FloatArray:
        """Return φ, n × width, with each row of length 1."""
        centred = np.nan_to_num((rows.astype(np.float64) - self.mean) / self.length)
        features = np.hstack([np.full((len(rows), 1), _INTERCEPT), centred])
        return np.asarray(features / np.linalg.norm(features, axis=1, keepdims=True))


@dataclass(frozen=True)
class Fit:
    """The shared regression, as the sites are sent it for their audits.

    Attributes:
        scale: Turns rows into its features.
        regression: The factored Gram matrix, which gives each row's leverage.
        weights: width × C.
        trust: From 1 down to 0, where half of the outputs' variance is the privacy noise's.
    """

    scale: Scale
    regression: RidgeSolver
    weights: FloatArray
    trust: float

    def __post_init__(self) -> None:
        width = self.scale.width
        root = self.regression.root
        root_fits = root.ndim == 2 and len(root) == width
        weights_fit = self.weights.shape == (width, len(self.scale.shares))
        if not (root_fits and weights_fit):
            raise ValueError("The regression does not have the shapes of its scale.")

    def outputs(self, site: Site, training_rows: int) -> FloatArray:
        """Return n × C fitted values less the shares, each as if its own row had been left out.

        Args:
            site: All of a site's rows, the training rows first.
            training_rows: The number of those. No other row was in the sums.
        """
        targets = site.evidence - self.scale.shares
        rows = site.flat_rows()
        indices = np.arange(len(rows))
        was_summed = (indices < training_rows) & (site.given.numpy() != NO_LABEL)
        fitted = []
        for block in _blocks(indices):
            features = self.scale.features(rows[block])
            leverages = self.regression.leverages(features) * was_summed[block]
            fitted.append(leave_rows_out(features @ self.weights, targets[block], leverages))
        return np.vstack(fitted)


# At a site.


@dataclass(frozen=True)
class RowMeans:
    """The sum of its rows, each shortened to length 1 at most, and its labels by class."""

    sums: Annotated[Tensor, Shape("inputs"), PerRow(0.03)]
    counts: Annotated[Tensor, Shape("classes"), PerRow(0.02)]


@task
def private_means(context: TaskContext, scale: Scale) -> RowMeans:
    """Sum the labelled rows, in units of the typical length, and count their labels (step 1)."""
    sums = np.zeros(scale.inputs)
    counts = np.zeros(len(scale.shares))
    for rows, labels in _labelled_blocks(context.site):
        scaled = np.nan_to_num(rows.astype(np.float64) / scale.length)
        lengths = np.linalg.norm(scaled, axis=1, keepdims=True)
        sums += (scaled / lengths.clip(min=1)).sum(0)
        counts += labels.sum(0)
    return RowMeans(torch.from_numpy(sums), torch.from_numpy(counts))


@dataclass(frozen=True)
class RowGram:
    """Σ φφᵀ and Σ φyᵀ, with φ and y of length 1 at most."""

    gram: Annotated[Tensor, Shape("triangle"), PerRow(0.25)]
    moments: Annotated[Tensor, Shape("width", "classes"), PerRow(0.7)]


@task
def private_gram(context: TaskContext, scale: Scale) -> RowGram:
    """Return the regression's sums over the labelled rows (step 2)."""
    gram = np.zeros((scale.width, scale.width))
    moments = np.zeros((scale.width, len(scale.shares)))
    for rows, labels in _labelled_blocks(context.site):
        features = scale.features(rows)
        gram += features.T @ features
        moments += features.T @ (labels - scale.shares) / scale.longest_target
    triangle = pack_triangles(torch.from_numpy(gram * _triangle_factors(scale.width)))
    return RowGram(triangle, torch.from_numpy(moments))


@task
def judge_privately(context: AuditContext, fit: Fit) -> None:
    """Blend the shared regression with the site's own, on features scaled to its rows (step 3)."""
    site = context.site
    shared_outputs = fit.outputs(site, len(context.training.site.evidence))
    inputs = judged_inputs(site.unreviewed())
    plan = FeaturePlan(site.seed, inputs.mean(0), inputs.var(0))
    regression = SiteRegression(Setup(plan, fit.scale.shares, all_rows=True), context)
    blended = regression.blend_with_local(shared_outputs, fit.trust)
    regression.store(FITTED, regression.as_fitted(blended))


def _labelled_blocks(site: Site) -> Iterator[tuple[FloatArray, FloatArray]]:
    """Yield the rows that have a single label, a block at a time, with their one-hot labels."""
    rows = site.flat_rows()
    for block in _blocks(np.flatnonzero(site.given != NO_LABEL)):
        yield rows[block], site.evidence[block].astype(np.float64)


def _blocks(indices: NDArray[Any]) -> list[NDArray[Any]]:
    return np.array_split(indices, len(indices) // _BLOCK_ROWS + 1)


def _triangle_factors(width: int) -> FloatArray:
    """Return width × width factors with which one triangle of a row's φφᵀ has length 1.

    An entry off the diagonal stands for two, so its factor is √2.
    """
    return np.where(np.eye(width), 1, math.sqrt(2))


# At the server.


@dataclass(frozen=True, kw_only=True)
class PrivateSiftState(State):
    """The fitted regression, and the number of sites that are in its sums."""

    fit: Fit
    sites: int


class PrivateSift(Strategy[PrivateSiftState]):
    """Fit a linear model from two noisy sums. All the work is done before its one round."""

    config: Config
    tasks = (private_means, private_gram, judge_privately)
    state_type = PrivateSiftState
    model_type = SharedModel

    @override
    def init(self, weights: Tensors) -> PrivateSiftState:
        self.federation.wait_for(list(self.federation.sites))  # no sum can be asked for twice
        scale, row_count = self._scale()
        noisy = self._noisy_sum(private_gram, scale)
        fit, typical_factor = _fit_regression(scale, row_count, noisy)
        weights = _network_weights(fit, typical_factor)
        return PrivateSiftState(weights=weights, fit=fit, sites=len(noisy.sites))

    @override
    def round(self, state: PrivateSiftState, number: int) -> tuple[PrivateSiftState, Metrics]:
        return replace(state, done=True), {"sites": state.sites}

    @override
    def finish(self, state: PrivateSiftState) -> TrainingOutcome:
        if self.config.audit.judge == "kernel":
            self.federation.gather(judge_privately, state.fit)
        scale = state.fit.scale
        # Each site has planned its own features, so the judge's plan is only a placeholder.
        placeholder = FeaturePlan(self.config.seed, scale.mean, np.zeros(scale.inputs))
        judge = Judge(Setup(placeholder, scale.shares, all_rows=True))
        class_shares = (state.sites * scale.shares).tolist()
        return replace(super().finish(state), judge=judge, class_shares=class_shares)

    def _scale(self) -> tuple[Scale, float]:
        """Estimate the `Scale` and the number of labelled rows, from the first noisy sum."""
        inputs = math.prod(self.spec.architecture.shape)
        classes = len(self.spec.classes)
        length = usual_length(self.spec.encoder)
        noisy = self._noisy_sum(private_means, Scale(np.zeros(inputs), length, np.zeros(classes)))

        counts = noisy.total.counts.numpy().clip(min=noisy.noise["counts"] / classes)
        row_count = float(counts.sum())

        # The James–Stein estimate shrinks the mean towards zero, as far as noise explains it.
        sums = noisy.total.sums.numpy()
        shrinkage = max(1 - inputs * noisy.noise["sums"] ** 2 / (sums @ sums), 0)
        mean = shrinkage * length * sums / row_count
        return Scale(mean, length, counts / row_count), row_count

    def _noisy_sum(self, site_task: Task[Q, R], request: Q) -> Summed[R]:
        """Sum a task over all sites. If that fails, so does the run."""
        summed = self.federation.sum(site_task, request)
        if summed is None:
            self.federation.fail("add up their noisy sums")
        return summed

    @classmethod
    @override
    def defaults(cls, config: Config, info: DatasetInfo) -> dict[str, Any]:
        return {"model.name": "linear", "rounds": 1}

    @classmethod
    @override
    def check(cls, config: Config, info: DatasetInfo) -> None:
        if config.model.name != "linear" or config.model.scaling != "none":
            raise InputError("privacy.unit=row fits model.name=linear, without model.scaling.")
        inputs = math.prod(info.shape)
        if inputs > MAX_INPUTS:
            raise InputError(
                f"privacy.unit=row takes {MAX_INPUTS:,} features, not {inputs:,}. "
                "Set model.backbone or data.drop."
            )


def _fit_regression(scale: Scale, row_count: float, noisy: Summed[RowGram]) -> tuple[Fit, float]:
    """Fit the regression to the noisy sums, with a penalty that cross-validation chooses.

    Returns:
        The fit, and the factor by which `Scale.features` brings a typical row to length 1.
    """
    gram = unpack_triangles(noisy.total.gram).numpy() / _triangle_factors(scale.width)
    gram_noise = noisy.noise["gram"]
    # The first entry is the sum over the rows of (factor × intercept)².
    typical_factor = math.sqrt(max(gram[0, 0], gram_noise) / row_count) / _INTERCEPT

    added_diagonal = gram_noise * math.sqrt(2 * scale.width)  # the noise's largest eigenvalue
    gram = _positive_definite(gram, added_diagonal)

    moments = scale.longest_target * noisy.total.moments.numpy()
    noise_variance = (scale.longest_target * noisy.noise["moments"]) ** 2
    target_squares = row_count * float(1 - scale.shares @ scale.shares)
    sums = RegressionSums(gram, moments, target_squares, noise_variance, added_diagonal)
    regression = cross_validate(sums, row_count, [np.ones(scale.inputs)]).ridge

    # Compare the outputs' variance with what the noise on the moments would give by itself.
    output_variance = np.square(regression.root.T @ moments).sum()
    variance_from_noise = noise_variance * len(scale.shares) * np.square(regression.root).sum()
    trust = max(1 - 2 * float(variance_from_noise / output_variance), 0)

    weights = regression.solve(moments).astype(np.float32)
    return Fit(scale, regression, weights, trust), typical_factor


def _positive_definite(gram: FloatArray, added_diagonal: float) -> FloatArray:
    """Return a noisy Gram matrix made positive definite. The argument's diagonal is overwritten."""
    gram[np.diag_indices_from(gram)] = gram.diagonal().clip(min=0) + added_diagonal
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    eigenvalues = eigenvalues.clip(min=1e-6 * added_diagonal)  # in case the noise was larger
    return np.asarray((eigenvectors * eigenvalues) @ eigenvectors.T)


def _network_weights(fit: Fit, typical_factor: float) -> Tensors:
    """Return the linear network that predicts as the regression does.

    A linear model cannot divide by each row's own length, so it takes the typical one. Its logits
    are C times the fitted values f, since near even odds softmax(C f) is about f.
    """
    scale = fit.scale
    weights = typical_factor * fit.weights
    slopes = weights[1:] / scale.length
    bias = scale.shares + _INTERCEPT * weights[0] - scale.mean @ slopes
    classes = len(bias)
    return {
        "head.first.weight": torch.tensor(classes * slopes.T, dtype=torch.float32).contiguous(),
        "head.first.bias": torch.tensor(classes * bias, dtype=torch.float32),
    }
