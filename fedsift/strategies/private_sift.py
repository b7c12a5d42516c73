"""sift under row-level differential privacy: one ridge regression, from two noisy sums.

This is sufficient statistics perturbation (Dwork et al., STOC 2014; Wang, UAI 2018). The first sum
gives the mean row and the shares of the labels. The second gives Σ φφᵀ and Σ φyᵀ, where φ is a
centred row of length 1. The penalty, the model and the judge's shared part all follow from those.

A row's terms depend on that row and on earlier totals alone. So no label is corrected, and no
class withheld, before it is summed: that would let one row change the terms of others. Each site
then audits with its own rows too, and sends nothing more.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor

from fedsift.auditing.stages.features import FeaturePlan
from fedsift.auditing.stages.leave_one_out import RegressionSums, cross_validate, leave_rows_out
from fedsift.auditing.tasks.judge import Judge
from fedsift.auditing.tasks.site_regression import FITTED, Setup, SiteRegression, judged_inputs
from fedsift.client.context import AuditContext, TaskContext
from fedsift.client.training import SharedModel
from fedsift.config.schema import Config
from fedsift.core.arrays import FloatArray
from fedsift.core.errors import InputError
from fedsift.core.evidence import NO_LABEL
from fedsift.core.federation import Summed
from fedsift.core.site import Site
from fedsift.core.stats import DatasetInfo
from fedsift.core.strategy import Metrics, Outcome, State, Strategy
from fedsift.core.task import PerRow, Q, R, Shape, Task, task
from fedsift.core.tensors import Tensors
from fedsift.data.columns.encoders import usual_length
from fedsift.methods.ridge import RidgeSolver
from fedsift.methods.triangles import pack_triangles, unpack_triangles

MAX_INPUTS = 4096  # their Gram matrix is 64 MiB under masks
_CONSTANT = 0.25  # the first feature, beside a usual row of length 1
_BLOCK_ROWS = 4096


@dataclass(frozen=True)
class Scale:
    mean: FloatArray
    length: float  # of a usual row, as far as the encoder tells
    shares: FloatArray  # of the labels

    def __post_init__(self) -> None:
        """With other shapes or sizes, whether a site's sum fails could depend on its rows."""
        are_vectors = self.mean.ndim == self.shares.ndim == 1
        are_shares = ((self.shares >= 0) & (self.shares <= 1)).all() and len(self.shares) > 1
        if not (are_vectors and are_shares and np.isfinite(self.mean).all() and self.length > 0):
            raise ValueError("The scale of the rows is not a possible one.")

    @property
    def inputs(self) -> int:
        return len(self.mean)

    @property
    def width(self) -> int:
        return 1 + self.inputs

    @property
    def triangle(self) -> int:
        return self.width * (self.width + 1) // 2

    @property
    def longest_target(self) -> float:
        return float(np.linalg.norm(np.eye(len(self.shares)) - self.shares, axis=1).max())

    def features(self, rows: FloatArray) -> FloatArray:
        """Return n × width, each row of length 1."""
        centred = np.nan_to_num((rows.astype(np.float64) - self.mean) / self.length)
        features = np.hstack([np.full((len(rows), 1), _CONSTANT), centred])
        return np.asarray(features / np.linalg.norm(features, axis=1, keepdims=True))


def _labelled(context: TaskContext) -> Iterator[tuple[FloatArray, FloatArray]]:
    """Yield the training rows that have a single label, some at a time, and those one-hot."""
    site = context.site
    rows, places = site.flat_rows(), np.flatnonzero(site.given != NO_LABEL)
    for block in np.array_split(places, len(places) // _BLOCK_ROWS + 1):
        yield rows[block], site.evidence[block].astype(np.float64)


@dataclass(frozen=True)
class RowMeans:
    """The sum of its rows, each shortened to length 1 at most, and its labels by class."""

    sums: Annotated[Tensor, Shape("inputs"), PerRow(0.03)]
    counts: Annotated[Tensor, Shape("classes"), PerRow(0.02)]


@task
def private_means(context: TaskContext, scale: Scale) -> RowMeans:
    sums, counts = np.zeros(scale.inputs), np.zeros(len(scale.shares))
    for rows, labels in _labelled(context):
        rows = np.nan_to_num(rows.astype(np.float64) / scale.length)
        sums += (rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1)).sum(0)
        counts += labels.sum(0)
    return RowMeans(torch.from_numpy(sums), torch.from_numpy(counts))


@dataclass(frozen=True)
class RowGram:
    """Σ φφᵀ and Σ φyᵀ, with φ and y of length 1 at most."""

    gram: Annotated[Tensor, Shape("triangle"), PerRow(0.25)]
    moments: Annotated[Tensor, Shape("width", "classes"), PerRow(0.7)]


@task
def private_gram(context: TaskContext, scale: Scale) -> RowGram:
    gram, moments = np.zeros((scale.width,) * 2), np.zeros((scale.width, len(scale.shares)))
    for rows, labels in _labelled(context):
        gram += (features := scale.features(rows)).T @ features
        moments += features.T @ (labels - scale.shares) / scale.longest_target
    lower = pack_triangles(torch.from_numpy(gram * _twice(scale.width)))
    return RowGram(lower, torch.from_numpy(moments))


def _twice(width: int) -> FloatArray:
    """An entry off the diagonal stands for two. With this factor, a row's triangle has length 1."""
    return np.where(np.eye(width), 1, math.sqrt(2))


@dataclass(frozen=True)
class Fit:
    scale: Scale
    regression: RidgeSolver
    weights: FloatArray  # width × C
    trust: float  # from 1 down to 0, where half of the outputs' variance is the noise's

    def __post_init__(self) -> None:
        width, root = self.scale.width, self.regression.root
        has_shapes = root.ndim == 2 and len(root) == width
        if not has_shapes or self.weights.shape != (width, len(self.scale.shares)):
            raise ValueError("The regression does not have the shapes of its scale.")

    def outputs(self, site: Site, trained: int) -> FloatArray:
        """Return n × C fitted values less the shares, each without its own row."""
        targets, rows, fitted = site.evidence - self.scale.shares, site.flat_rows(), []
        took_part = (np.arange(len(rows)) < trained) & (site.given.numpy() != NO_LABEL)
        for block in np.array_split(np.arange(len(rows)), len(rows) // _BLOCK_ROWS + 1):
            features = self.scale.features(rows[block])
            leverages = self.regression.leverages(features) * took_part[block]
            fitted.append(leave_rows_out(features @ self.weights, targets[block], leverages))
        return np.vstack(fitted)


@task
def judge_privately(context: AuditContext, fit: Fit) -> None:
    """Blend the shared regression with the site's own, on features scaled to its own rows."""
    site = context.site
    shared = fit.outputs(site, len(context.training.site.evidence))
    inputs = judged_inputs(site.unreviewed())
    plan = FeaturePlan(site.seed, inputs.mean(0), inputs.var(0))
    regression = SiteRegression(Setup(plan, fit.scale.shares, all_rows=True), context)
    regression.store(FITTED, regression.as_fitted(regression.with_own(shared, fit.trust)))


@dataclass(frozen=True, kw_only=True)
class PrivateSiftState(State):
    fit: Fit
    sites: int  # that answered


class PrivateSift(Strategy[PrivateSiftState]):
    config: Config
    tasks = (private_means, private_gram, judge_privately)
    state_type, model_type = PrivateSiftState, SharedModel

    @classmethod
    def defaults(cls, config: Config, info: DatasetInfo) -> dict[str, Any]:
        return {"model.name": "linear", "rounds": 1}

    @classmethod
    def check(cls, config: Config, info: DatasetInfo) -> None:
        if config.model.name != "linear" or config.model.scaling != "none":
            raise InputError("privacy.unit=row fits model.name=linear, without model.scaling.")
        if (inputs := math.prod(info.shape)) > MAX_INPUTS:
            raise InputError(
                f"privacy.unit=row takes {MAX_INPUTS:,} features, not {inputs:,}. "
                "Set model.backbone or data.drop."
            )

    def init(self, weights: Tensors) -> PrivateSiftState:
        self.federation.wait_for(list(self.federation.sites))  # no sum can be asked for twice
        scale, rows = self._scale()
        noisy = self._sum(private_gram, scale)
        fit, usual = _fitted(scale, rows, noisy)
        weights, sites = _linear(fit, usual), len(noisy.sites)
        return PrivateSiftState(weights=weights, fit=fit, sites=sites)

    def round(self, state: PrivateSiftState, number: int) -> tuple[PrivateSiftState, Metrics]:
        return replace(state, done=True), {"sites": state.sites}

    def finish(self, state: PrivateSiftState) -> Outcome:
        if self.config.audit.judge == "kernel":
            self.federation.gather(judge_privately, state.fit)
        scale = state.fit.scale
        no_plan = FeaturePlan(self.config.seed, scale.mean, np.zeros(scale.inputs))
        judge = Judge(Setup(no_plan, scale.shares, all_rows=True))
        shares = (state.sites * scale.shares).tolist()
        return replace(super().finish(state), judge=judge, class_shares=shares)

    def _scale(self) -> tuple[Scale, float]:
        """Also return the number of labelled rows, as far as the noise lets it show."""
        inputs, classes = math.prod(self.spec.architecture.shape), len(self.spec.classes)
        scale = Scale(np.zeros(inputs), usual_length(self.spec.encoder), np.zeros(classes))
        noisy = self._sum(private_means, scale)
        counts = noisy.total.counts.numpy().clip(min=noisy.noise["counts"] / classes)
        sums, rows = noisy.total.sums.numpy(), float(counts.sum())
        believed = max(1 - inputs * noisy.noise["sums"] ** 2 / (sums @ sums), 0)  # James and Stein
        return Scale(believed * scale.length * sums / rows, scale.length, counts / rows), rows

    def _sum(self, step: Task[Q, R], request: Q) -> Summed[R]:
        return self.federation.sum(step, request) or self.federation.fail("add up their noisy sums")


def _fitted(scale: Scale, rows: float, noisy: Summed[RowGram]) -> tuple[Fit, float]:
    """Also return the usual factor by which `Scale.features` shortens a row."""
    gram = unpack_triangles(noisy.total.gram).numpy() / _twice(scale.width)
    usual = math.sqrt(max(gram[0, 0], noisy.noise["gram"]) / rows) / _CONSTANT
    ridge = noisy.noise["gram"] * math.sqrt(2 * scale.width)  # the noise's largest eigenvalue
    gram[np.diag_indices_from(gram)] = gram.diagonal().clip(min=0) + ridge
    eigenvalues, vectors = np.linalg.eigh(gram)
    gram = vectors * eigenvalues.clip(min=1e-6 * ridge) @ vectors.T  # should the noise be larger
    moments = scale.longest_target * noisy.total.moments.numpy()
    noise = (scale.longest_target * noisy.noise["moments"]) ** 2
    sums = RegressionSums(
        gram, moments, rows * float(1 - scale.shares @ scale.shares), noise, ridge
    )
    regression = cross_validate(sums, rows, [np.ones(scale.inputs)]).ridge
    whitened = regression.root.T @ moments
    spurious = noise * len(scale.shares) * np.square(regression.root).sum()
    trust = max(1 - 2 * float(spurious / np.square(whitened).sum()), 0)
    return Fit(scale, regression, regression.solve(moments).astype(np.float32), trust), usual


def _linear(fit: Fit, usual: float) -> Tensors:
    """Return the network's weights. Near even odds, softmax(C f) is about f.

    A linear model cannot divide by each row's own length, so it takes the usual one.
    """
    scale, weights = fit.scale, usual * fit.weights
    slopes = weights[1:] / scale.length
    bias = scale.shares + _CONSTANT * weights[0] - scale.mean @ slopes
    arrays = {"head.first.weight": slopes.T, "head.first.bias": bias}
    return {
        name: torch.tensor(len(bias) * a, dtype=torch.float32).contiguous()
        for name, a in arrays.items()
    }
