"""sift's first model: `methods.logistic`, over the federation."""

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch

from fedsift.auditing.stages.calibration import TEMPERATURES, best_temperature, temperature_losses
from fedsift.auditing.tasks.judge import KernelJudge, with_arrays
from fedsift.client.context import TaskContext
from fedsift.client.shared_model import SharedModel
from fedsift.core.arrays import Array
from fedsift.core.evidence import NO_LABEL, class_counts
from fedsift.core.federation import Federation
from fedsift.core.result_fields import NON_NEGATIVE, Shape
from fedsift.core.site import CLASS_PROBABILITIES
from fedsift.core.task import task
from fedsift.methods.logistic import LogisticFit, LossSums, loss_sums
from fedsift.privacy import hiding
from fedsift.privacy.limits import Limits
from fedsift.strategies.sift.labels import (
    MAX_VALIDATION_ROWS,
    PRIOR,
    validation_rows,
    weighted_likelihoods,
)

STEPS = 8
LAYER = "head.first"  # of the model `linear`


@dataclass(frozen=True)
class LinearModel:
    """logits = weight · x + bias.

    Attributes:
        weight: C × d.
        bias: C.
        mean_logits: C, those of the mean row. A temperature scales only what differs from them,
            so that it leaves the classes' shares alone.
    """

    weight: Array
    bias: Array
    mean_logits: Array

    def logits(self, rows: Array) -> Array:
        return np.asarray(rows @ self.weight.T + self.bias)

    def at_temperature(self, temperature: float) -> "LinearModel":
        bias = self.mean_logits + (self.bias - self.mean_logits) / temperature
        return replace(self, weight=self.weight / temperature, bias=bias)

    def as_layer(self, name: str) -> dict[str, torch.Tensor]:
        arrays = {f"{name}.weight": self.weight, f"{name}.bias": self.bias}
        return {key: torch.tensor(np.ascontiguousarray(a, np.float32)) for key, a in arrays.items()}


@dataclass(frozen=True)
class LinearRequest:
    """Asks for the sums at one set of weights.

    Attributes:
        model: The weights of a network `linear`.
        jitter: Its deviation on a gradient's entry, for residuals whose squares add up to C.
        exposed: C, from `Limits.exposed_classes`.
        calibration_share: Of the rows, on which to try temperatures; 0 but in the last step.
    """

    model: SharedModel
    mean_logits: Array
    jitter: float
    exposed: Array
    calibration_share: float

    @property
    def linear(self) -> LinearModel:
        weight, bias = (self.model.weights[f"{LAYER}.{n}"].numpy() for n in ("weight", "bias"))
        return LinearModel(weight, bias, self.mean_logits)

    @property
    def inputs(self) -> int:
        return int(self.linear.weight.shape[1])


@dataclass(frozen=True)
class LinearSums:
    """The gradient, with jitter; the loss, curvature and rows; last, a loss by temperature."""

    gradient: Annotated[Array, Shape("inputs", "classes")]
    bias_gradient: Annotated[Array, Shape("classes")]
    squares: Annotated[Array, Shape("classes"), NON_NEGATIVE]
    totals: Annotated[Array, Shape(2)]
    calibration: Annotated[Array, Shape(len(TEMPERATURES)), NON_NEGATIVE]


@task
def train_linear(context: TaskContext, request: LinearRequest) -> LinearSums:
    site = context.site
    linear = request.linear
    logits = linear.logits(site.features)
    counts = class_counts(site.evidence)
    is_withheld = request.exposed & ~context.limits.allows_sum(counts)
    takes_part = ~is_withheld[site.given.numpy()] | (site.given.numpy() == NO_LABEL)
    sums = loss_sums(site.features, logits, weighted_likelihoods(site) * takes_part[:, None])

    # Exact gradients at several weights would span the rows, and let a wide one be rebuilt.
    secret = site.cached("secret", lambda: hiding.secret(site.features, site.evidence))
    rng = hiding.private_generator("gradient", secret, linear.weight, linear.bias)
    deviation = request.jitter * np.sqrt(sums.squares.mean())
    gradient = sums.gradient + deviation * rng.standard_normal(sums.gradient.shape, np.float32)

    losses = np.zeros(len(TEMPERATURES))
    rows = validation_rows(site, request.calibration_share)
    if len(rows):
        # The model has seen these labels, and would seem too right by them. The judge has not, but
        # is blunter than the model. So the targets lie halfway.
        targets = (site.state[CLASS_PROBABILITIES][rows] + site.state[PRIOR][rows]).numpy() / 2
        losses = temperature_losses(logits[rows], targets, linear.mean_logits)
    totals = np.array([sums.loss, sums.rows])
    return LinearSums(gradient, sums.bias_gradient, sums.squares, totals, losses)


def fit_linear(
    federation: Federation, sites: list[str], kernel: KernelJudge, limits: Limits
) -> LinearModel:
    """Fit and calibrate the logistic regression, in `STEPS` exchanges."""
    setup, assessment = kernel.judge.setup, kernel.judge.assessment
    assert setup
    assert assessment
    plan = setup.features
    fit = LogisticFit(
        plan.mean,
        plan.variances,
        plan.narrow.columns,
        kernel.column_gram,
        plan.rows,
        assessment.summary.label_shares,
    )
    jitter = plan.usual_value * hiding.gradient_jitter(plan.hidden_rows)
    site_counts = np.array([federation.sites[site].counts for site in sites])
    exposed = limits.exposed_classes(site_counts)

    for number in range(1, STEPS + 1):
        model = SharedModel(_as_model(fit).as_layer(LAYER))
        share = MAX_VALIDATION_ROWS / plan.rows if number == STEPS else 0
        request = LinearRequest(model, fit.mean_logits, jitter, exposed, share)
        summed = federation.sum(train_linear, request, sites) or federation.fail("train")
        total = with_arrays(summed.total)
        loss, rows = total.totals
        fit.step(LossSums(loss, total.gradient, total.bias_gradient, total.squares, rows))
    temperature, _ = best_temperature(total.calibration)
    return _as_model(fit).at_temperature(temperature)


def _as_model(fit: LogisticFit) -> LinearModel:
    return LinearModel(fit.weights.T.astype(np.float32), fit.bias, fit.mean_logits)
