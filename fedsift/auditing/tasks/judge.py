"""Stages 1 to 3 at the server: fit the judge, and assess the labels by it.

`fit_judge` fits the *kernel judge*. That has fixed random features, and so no encoder that could
memorise a label. It blends two ridge regressions:

- The *shared* one equals a regression on the pooled rows. It needs the sum Σ φφᵀ, from which rows
  could be rebuilt if they were few for the number of features. So it gets only as many features as
  the rows can *hide*, which are called the *narrow* features.
- The *averaged* one is the sum of those that the sites fit for themselves. It needs no Σ φφᵀ, and
  so gets many more features, the *wide* ones.

`judge_by_model` takes the trained model's scores instead, and so has only stage 3 to do.
"""

from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import torch

from fedsift.auditing.stages import leave_one_out
from fedsift.auditing.stages.assessment import Assessment, Summary, smoothed_shares
from fedsift.auditing.stages.features import plan_features
from fedsift.auditing.stages.feedback import Correction
from fedsift.auditing.tasks import noise, regression
from fedsift.auditing.tasks.inputs import as_vectors
from fedsift.auditing.tasks.site_regression import MIN_LABELS, Setup
from fedsift.client.shared_model import SharedModel
from fedsift.core.arrays import Array
from fedsift.core.federation import Federation, Summed
from fedsift.core.stats import label_counts
from fedsift.core.task import Q, R, Task
from fedsift.methods.ridge import RidgeSolver
from fedsift.methods.triangles import unpack_triangles
from fedsift.models.spec import ModelSpec
from fedsift.privacy import hiding

JUDGE_TASKS = (
    regression.judge_inputs,
    regression.judge_gram,
    regression.judge_errors,
    noise.judge_survey,
    noise.judge_tallies,
)
"""The tasks that `fit_judge` calls."""

MODEL_JUDGE_TASKS = (noise.model_survey, noise.model_tallies)
"""The tasks that `judge_by_model` calls."""

# Sites are weighted if their reliabilities' standard deviation is above this share of the mean.
MIN_RELIABILITY_SPREAD = 0.15
# When the penalty is chosen, up to so many rows of a group count as one independent row.
_MAX_ALIKE_ROWS = 4


class JudgeError(Exception):
    """The judge cannot be fitted. The message says why."""


@dataclass(frozen=True)
class Judge:
    """All that a site needs from the server, to turn its scores into verdicts.

    The default is that of a site which audits alone, by the trained model.

    Attributes:
        setup: The kernel judge's features and label shares, or None if the model gives the scores.
            So ``if judge.setup`` asks whether this is the kernel judge.
        assessment: The totals of stage 3. None if nothing more may be summed, so that each site
            assesses itself.
        missed: The sites that missed an exchange. Each audits alone, by the model.
        correction: What decisions have taught the judge, in stage 4.
    """

    setup: Setup | None = None
    assessment: Assessment | None = None
    missed: list[str] = field(default_factory=list)
    correction: Correction = field(default_factory=Correction)


@dataclass(frozen=True)
class KernelJudge:
    """A fitted kernel judge, with those of its sums that help to train a model next.

    Attributes:
        judge: What the sites are sent.
        ridge: The shared regression's factored Gram matrix.
        column_gram: Σ xxᵀ of the centred and scaled columns among the narrow features.
        curve_gain: By what share curves and interactions raise the ratio of signal to noise, over
            a linear regression: see `leave_one_out.signal_gain`.
    """

    judge: Judge
    ridge: RidgeSolver
    column_gram: Array
    curve_gain: float


class SummingSites:
    """Runs a series of sums over the same sites. One that misses a sum is left out from then on.

    Args:
        federation: The way to the sites.
        missed: Those to leave out from the start.

    Attributes:
        sites: The names of those that have answered every time so far.
    """

    def __init__(self, federation: Federation, missed: list[str] | None = None) -> None:
        self._federation = federation
        self.sites = [site for site in federation.sites if site not in (missed or ())]

    @property
    def missed(self) -> list[str]:
        """The sorted names of the sites that are left out."""
        return sorted(self._federation.sites.keys() - self.sites)

    def sum(self, site_task: Task[Q, R], request: Q) -> Summed[R]:
        """Return the sum of a task's results, with NumPy's arrays in the place of tensors.

        Raises:
            JudgeError: Too few sites have answered.
        """
        summed = self._federation.sum(site_task, request, self.sites)
        if not summed:
            raise JudgeError(self._federation.last_failure().rstrip("."))
        self.sites = list(summed.sites)
        return replace(summed, total=with_arrays(summed.total))


def fit_judge(federation: Federation, spec: ModelSpec, seed: int, all_rows: bool) -> KernelJudge:
    """Fit the kernel judge, and assess the labels by it, in five exchanges.

    Args:
        federation: The way to the sites.
        spec: Gives the shape of a row.
        seed: The run's seed, from which the features are drawn.
        all_rows: Whether the held-out rows take part. They must not if a model is to be trained.

    Raises:
        JudgeError: The rows cannot be judged in this way, or too few sites have answered.
    """
    if all(site.featureless for site in federation.sites.values()):
        raise JudgeError("the rows have no features")
    sites = SummingSites(federation)

    # Stage 1: plan the features.
    input_width = as_vectors(np.zeros([1, *spec.architecture.shape], np.uint8), seed).size
    inputs = sites.sum(regression.judge_inputs, regression.InputsRequest(input_width, all_rows))
    row_count = inputs.total.rows
    if row_count < MIN_LABELS:
        raise JudgeError(f"fewer than {MIN_LABELS} rows have a single label")
    setup = _plan_regressions(inputs, seed, all_rows)
    narrow = setup.features.narrow

    # Stage 2: solve both regressions.
    gram_sums = sites.sum(regression.judge_gram, setup).total
    sums = _shared_regression_sums(gram_sums, setup)
    # A group's rows predict each other, which would pass for a good fit.
    independent_rows = max(float(inputs.total.groups[0]), row_count / _MAX_ALIKE_ROWS)
    ridge, kernel_errors = leave_one_out.cross_validate(sums, independent_rows, narrow.kernels())
    solutions = regression.ErrorsRequest(
        setup,
        ridge,
        shared_weights=ridge.solve(gram_sums.moments).astype(np.float32),
        averaged_weights=gram_sums.weights.astype(np.float32),
        usual_error=min(kernel_errors) / row_count,
    )

    # Still stage 2: blend them by their leave-one-out errors.
    error_sums = sites.sum(regression.judge_errors, solutions).total
    blend_weights, blended_error = leave_one_out.fit_blend(error_sums.products)
    reweighted = _weights_by_reliability(ridge, error_sums, row_count)
    blend = noise.Blend(setup, blend_weights, _majority_site(inputs), reweighted)

    # Stage 3: assess the noise.
    survey = sites.sum(noise.judge_survey, blend).total
    summary = Summary.of(survey, smoothed_shares(row_count * setup.label_shares))
    tallies = sites.sum(noise.judge_tallies, noise.TalliesRequest(setup, summary)).total
    judge = Judge(setup, Assessment(summary, tallies, len(sites.sites)), sites.missed)

    # For a model that is trained next. Both errors are shares of the targets' sum of squares.
    linear_error = kernel_errors[0] / max(sums.squares, 1e-9)
    curved_error = blended_error / max(error_sums.products[-1, -1], 1e-9)
    curve_gain = leave_one_out.signal_gain(linear_error, float(curved_error), row_count)
    columns = slice(1, 1 + len(narrow.columns))  # they follow the constant feature
    return KernelJudge(judge, ridge, sums.gram[columns, columns], curve_gain)


def judge_by_model(federation: Federation, model: SharedModel) -> Judge:
    """Assess the labels by the trained model's scores, in two exchanges.

    Raises:
        JudgeError: Too few sites have answered.
    """
    sites = SummingSites(federation)
    request = noise.ModelJudgeRequest(model, label_counts(federation.sites))
    survey = sites.sum(noise.model_survey, request).total
    summary = Summary.of(survey, smoothed_shares(np.array(request.counts)))
    tallies = sites.sum(noise.model_tallies, replace(request, summary=summary)).total
    return Judge(assessment=Assessment(summary, tallies, len(sites.sites)), missed=sites.missed)


def with_arrays(total: Any) -> Any:
    """Return a copy of a dataclass in which the tensors have become NumPy's arrays."""
    arrays = {}
    for total_field in fields(total):
        value = getattr(total, total_field.name)
        if torch.is_tensor(value):
            arrays[total_field.name] = value.numpy()
    return replace(total, **arrays)


def _plan_regressions(inputs: Summed[regression.InputSums], seed: int, all_rows: bool) -> Setup:
    """Choose as many features as the rows can hide, from the sums of their columns."""
    total = inputs.total
    mean = total.sums / total.rows
    variances = (total.squares / total.rows - mean**2).clip(min=0)
    site_rows = [site["rows"] for site in inputs.sites.values()]
    hidden_rows = hiding.anonymity_set_size(site_rows) / hiding.copies_per_row(total.sketch)
    features = plan_features(
        seed,
        mean.astype(np.float32),
        variances.astype(np.float32),
        nonzero_shares=total.nonzero / total.rows,
        rows=total.rows,
        hidden_rows=hidden_rows,
        classes=len(total.counts),
    )
    return Setup(features, total.counts / total.rows, all_rows)


def _shared_regression_sums(
    gram_sums: regression.GramSums, setup: Setup
) -> leave_one_out.RegressionSums:
    """Unpack Σ φφᵀ, and add Σ ‖y‖². For centred one-hot labels, that follows from their shares."""
    gram = unpack_triangles(torch.from_numpy(gram_sums.gram)).numpy()
    target_squares = setup.features.rows * float(1 - setup.label_shares @ setup.label_shares)
    return leave_one_out.RegressionSums(gram, gram_sums.moments, target_squares)


def _weights_by_reliability(
    ridge: RidgeSolver, error_sums: regression.ErrorSums, row_count: int
) -> Array | None:
    """Solve the shared regression with reliable sites counting for more, if the sites differ."""
    mean, mean_square = error_sums.reliability / row_count
    sites_differ = mean_square > (1 + MIN_RELIABILITY_SPREAD**2) * mean**2
    if not sites_differ:
        return None
    return ridge.solve(error_sums.moments).astype(np.float32)


def _majority_site(inputs: Summed[regression.InputSums]) -> str | None:
    """Return the name of the site that has more than half of the rows, if any has."""
    for name, site in inputs.sites.items():
        if 2 * site["rows"] > inputs.total.rows:
            return name
    return None
