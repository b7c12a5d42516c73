"""The server's side of stages 1 to 3: fit the judge, and assess the labels by it.

The *kernel judge* has fixed random features, and so no encoder that could memorise. It blends two
regressions. The shared one is exact, but needs Σ φφᵀ, and so may have only as many features as the
rows can hide. The other is the sum of those that the sites fit for themselves, on many more.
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
from fedsift.auditing.tasks.site_regression import LEAST_LABELS, Setup, as_vectors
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
MODEL_JUDGE_TASKS = (noise.model_survey, noise.model_tallies)

_UNEQUAL = 0.15  # the relative deviation of the sites' reliabilities, from which they are used
_MAX_ALIKE_ROWS = 4  # of a group: so many count as one row when the penalty is chosen


class JudgeError(Exception):
    """The judge cannot be fitted; the message says why."""


@dataclass(frozen=True)
class Judge:
    """What turns a site's scores into verdicts.

    Attributes:
        setup: That of the regressions, or None if the model gives the scores.
        assessment: None if nothing more may be summed, so that each site assesses itself.
        missed: The sites that missed an exchange. Each audits alone, by the model.
        correction: What decisions have taught it.
    """

    setup: Setup | None = None
    assessment: Assessment | None = None
    missed: list[str] = field(default_factory=list)
    correction: Correction = field(default_factory=Correction)


@dataclass(frozen=True)
class KernelJudge:
    """A fitted judge, with what a model that is trained next can use of its sums.

    Attributes:
        ridge: The shared regression.
        column_gram: Σ xxᵀ of the centred and scaled columns that it has.
        curve_gain: From `leave_one_out.signal_gain`, that of curves and interactions.
    """

    judge: Judge
    ridge: RidgeSolver
    column_gram: Array
    curve_gain: float


class SummingSites:
    """Sums over the same sites again and again. One that misses a sum is left out from then on."""

    def __init__(self, federation: Federation, missed: list[str] | None = None) -> None:
        self._federation = federation
        self.sites = [site for site in federation.sites if site not in (missed or ())]

    @property
    def missed(self) -> list[str]:
        return sorted(self._federation.sites.keys() - self.sites)

    def sum(self, step: Task[Q, R], request: Q) -> Summed[R]:
        """Return the sum, with NumPy's arrays in the place of tensors."""
        summed = self._federation.sum(step, request, self.sites)
        if not summed:
            raise JudgeError(self._federation.last_failure().rstrip("."))
        self.sites = list(summed.sites)
        return replace(summed, total=with_arrays(summed.total))


def with_arrays(total: Any) -> Any:
    """Turn the tensors among a dataclass's fields into NumPy's arrays."""
    values = {each.name: getattr(total, each.name) for each in fields(total)}
    return replace(total, **{name: v.numpy() for name, v in values.items() if torch.is_tensor(v)})


def fit_judge(federation: Federation, spec: ModelSpec, seed: int, all_rows: bool) -> KernelJudge:
    """Fit the kernel judge, in five exchanges.

    Raises:
        JudgeError: The rows cannot be judged so, or too few sites have answered.
    """
    if all(site.featureless for site in federation.sites.values()):
        raise JudgeError("the rows have no features")
    sites = SummingSites(federation)

    # Stage 1: the features.
    input_width = as_vectors(np.zeros([1, *spec.architecture.shape], np.uint8), seed).size
    inputs = sites.sum(regression.judge_inputs, regression.InputsRequest(input_width, all_rows))
    rows = inputs.total.rows
    if rows < LEAST_LABELS:
        raise JudgeError(f"fewer than {LEAST_LABELS} rows have a single label")
    setup = _setup_for(inputs, seed, all_rows)
    shares = setup.label_shares

    # Stage 2: the scores.
    total = sites.sum(regression.judge_gram, setup).total
    gram = unpack_triangles(torch.from_numpy(total.gram)).numpy()
    sums = leave_one_out.RegressionSums(gram, total.moments, rows * float(1 - shares @ shares))
    # A group's rows predict each other, which would pass for a good fit.
    independent_rows = max(float(inputs.total.groups[0]), rows / _MAX_ALIKE_ROWS)
    narrow = setup.features.narrow
    ridge, errors = leave_one_out.cross_validate(sums, independent_rows, narrow.kernels())
    weights = ridge.solve(total.moments).astype(np.float32), total.weights.astype(np.float32)
    solutions = regression.Solutions(setup, ridge, *weights, usual_error=min(errors) / rows)
    tried = sites.sum(regression.judge_errors, solutions).total
    products = tried.products
    blend, blended_error = leave_one_out.fit_blend(products)
    mean_weight, mean_square = tried.reliability / rows
    reweighted = None
    if mean_square > (1 + _UNEQUAL**2) * mean_weight**2:
        reweighted = ridge.solve(tried.moments).astype(np.float32)

    # Stage 3: the noise.
    largest = next((name for name, site in inputs.sites.items() if 2 * site["rows"] > rows), None)
    survey = sites.sum(noise.judge_survey, noise.Blend(setup, blend, largest, reweighted)).total
    summary = Summary.of(survey, smoothed_shares(rows * shares))
    tallies = sites.sum(noise.judge_tallies, noise.RegressionSummary(setup, summary)).total
    judge = Judge(setup, Assessment(summary, tallies, len(sites.sites)), sites.missed)

    columns = slice(1, 1 + len(narrow.columns))
    linear_error = errors[0] / max(sums.squares, 1e-9)
    curved_error = blended_error / max(products[-1, -1], 1e-9)
    curve_gain = leave_one_out.signal_gain(linear_error, float(curved_error), rows)
    return KernelJudge(judge, ridge, gram[columns, columns], curve_gain)


def judge_by_model(federation: Federation, model: SharedModel) -> Judge:
    """Assess the labels by the trained model's scores, in two exchanges.

    Raises:
        JudgeError: Too few sites have answered.
    """
    sites = SummingSites(federation)
    request = noise.TrainedModel(model, label_counts(federation.sites))
    survey = sites.sum(noise.model_survey, request).total
    summary = Summary.of(survey, smoothed_shares(np.array(request.counts)))
    tallies = sites.sum(noise.model_tallies, replace(request, summary=summary)).total
    return Judge(None, Assessment(summary, tallies, len(sites.sites)), sites.missed)


def _setup_for(inputs: Summed[regression.InputSums], seed: int, all_rows: bool) -> Setup:
    total = inputs.total
    mean = total.sums / total.rows
    variances = (total.squares / total.rows - mean**2).clip(min=0)
    site_rows = [site["rows"] for site in inputs.sites.values()]
    features = plan_features(
        seed,
        mean.astype(np.float32),
        variances.astype(np.float32),
        nonzero_shares=total.nonzero / total.rows,
        rows=total.rows,
        hidden_rows=hiding.anonymity_set_size(site_rows) / hiding.copies_per_row(total.sketch),
        classes=len(total.counts),
    )
    return Setup(features, total.counts / total.rows, all_rows)
