"""Step 2: a logistic regression on the noisy labels, fitted over all sites.

`methods.logistic` has the objective and its solver. Each of the solver's steps is one exchange, in
which the sites sum the loss and its gradient at the current weights. The last exchange also finds
the temperature that calibrates the model.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np
import torch

from fedsift.auditing.stages.calibration import TEMPERATURES, best_temperature, temperature_losses
from fedsift.auditing.tasks.judge import KernelJudge, with_arrays
from fedsift.client.context import TaskContext
from fedsift.client.shared_model import SharedModel
from fedsift.core.arrays import Array, Mask
from fedsift.core.evidence import NO_LABEL, class_counts
from fedsift.core.federation import Federation
from fedsift.core.result_fields import NON_NEGATIVE, Shape
from fedsift.core.site import Site
from fedsift.core.task import task
from fedsift.core.tensors import Tensors
from fedsift.methods.logistic import LogisticFit, LossSums, loss_sums
from fedsift.privacy import hiding
from fedsift.privacy.limits import Limits
from fedsift.strategies.sift.labels import (
    MAX_VALIDATION_ROWS,
    POSTERIOR,
    PRIOR,
    validation_rows,
    weighted_likelihoods,
)

STEPS = 8
"""The number of the solver's steps, and so of exchanges."""

LAYER = "head.first"
"""The name of the only layer in the network `linear`."""


@dataclass(frozen=True)
class LinearModel:
    """A model whose logits are weight · x + bias.

    Attributes:
        weight: C × d.
        bias: C.
        mean_logits: C, those of the mean row. A temperature scales only what differs from them,
            so that it leaves the classes' shares alone.
    """

    weight: Array
    bias: Array
    mean_logits: Array

    @classmethod
    def of(cls, fit: LogisticFit) -> Self:
        """Return the model at the solver's current weights."""
        return cls(fit.weights.T.astype(np.float32), fit.bias, fit.mean_logits)

    def logits(self, rows: Array) -> Array:
        """Return the n × C logits of n × d rows."""
        return np.asarray(rows @ self.weight.T + self.bias)

    def at_temperature(self, temperature: float) -> Self:
        """Return the model whose logits are mean + (logits − mean) / temperature."""
        bias = self.mean_logits + (self.bias - self.mean_logits) / temperature
        return replace(self, weight=self.weight / temperature, bias=bias)

    def as_layer(self, name: str) -> Tensors:
        """Return the model as the float32 tensors of a network's layer with this name."""
        return {
            f"{name}.weight": torch.tensor(np.ascontiguousarray(self.weight, np.float32)),
            f"{name}.bias": torch.tensor(np.ascontiguousarray(self.bias, np.float32)),
        }


# At a site.


@dataclass(frozen=True)
class LinearRequest:
    """Asks for the sums at one set of weights.

    Attributes:
        model: The weights, as those of a network `linear`.
        mean_logits: C, as in `LinearModel`.
        jitter: The standard deviation of the noise on each entry of the gradient, at a site whose
            residuals' squares add up to C.
        exposed: C, marks the classes that even the total would not hide: see
            `Limits.exposed_classes`.
        calibration_share: The share of the rows on which to try temperatures. It is 0 except in the
            last step.
    """

    model: SharedModel
    mean_logits: Array
    jitter: float
    exposed: Array
    calibration_share: float

    @property
    def linear(self) -> LinearModel:
        """The model at these weights."""
        weight = self.model.weights[f"{LAYER}.weight"].numpy()
        bias = self.model.weights[f"{LAYER}.bias"].numpy()
        return LinearModel(weight, bias, self.mean_logits)

    @property
    def inputs(self) -> int:
        """The width d of a row."""
        return int(self.linear.weight.shape[1])


@dataclass(frozen=True)
class LinearSums:
    """The gradient with jitter, the loss, its curvature and the rows; last, losses by temperature.

    Attributes:
        gradient: d × C, as in `LossSums`, with jitter.
        bias_gradient: C, as in `LossSums`.
        squares: C, as in `LossSums`.
        totals: The loss, and the sum of the rows' weights.
        calibration: A loss at each of `TEMPERATURES`. They are 0 except in the last step.
    """

    gradient: Annotated[Array, Shape("inputs", "classes")]
    bias_gradient: Annotated[Array, Shape("classes")]
    squares: Annotated[Array, Shape("classes"), NON_NEGATIVE]
    totals: Annotated[Array, Shape(2)]
    calibration: Annotated[Array, Shape(len(TEMPERATURES)), NON_NEGATIVE]


@task
def train_linear(context: TaskContext, request: LinearRequest) -> LinearSums:
    """Sum the loss and its gradient over the site's rows, at the request's weights."""
    site = context.site
    model = request.linear
    logits = model.logits(site.features)
    takes_part = _rows_that_may_be_sent(context, request.exposed)
    sums = loss_sums(site.features, logits, weighted_likelihoods(site) * takes_part[:, None])

    # Exact gradients at several weights would span the rows, and let a wide one be rebuilt.
    secret = site.cached("secret", lambda: hiding.secret(site.features, site.evidence))
    rng = hiding.private_generator("gradient", secret, model.weight, model.bias)
    deviation = request.jitter * np.sqrt(sums.squares.mean())
    jitter = deviation * rng.standard_normal(sums.gradient.shape, np.float32)
    return LinearSums(
        gradient=sums.gradient + jitter,
        bias_gradient=sums.bias_gradient,
        squares=sums.squares,
        totals=np.array([sums.loss, sums.rows]),
        calibration=_calibration_losses(site, logits, request),
    )


def _rows_that_may_be_sent(context: TaskContext, exposed: Array) -> Mask:
    """Mark all rows but those of a class that is too rare both here and in the total."""
    site = context.site
    is_withheld_class = exposed & ~context.limits.allows_sum(class_counts(site.evidence))
    labels = site.given.numpy()
    return np.asarray(~is_withheld_class[labels] | (labels == NO_LABEL))


def _calibration_losses(site: Site, logits: Array, request: LinearRequest) -> Array:
    """Return the loss at each temperature, on a sample of the rows with these n × C logits.

    The model has seen their labels, and would seem too right by the posteriors. The judge's prior
    has not seen them, but is blunter than the model. So the targets lie halfway between the two.
    """
    rows = validation_rows(site, request.calibration_share)
    if not len(rows):
        return np.zeros(len(TEMPERATURES))
    targets = (site.state[POSTERIOR][rows] + site.state[PRIOR][rows]).numpy() / 2
    return temperature_losses(logits[rows], targets, request.mean_logits)


# At the server.


def fit_linear(
    federation: Federation, sites: list[str], kernel: KernelJudge, limits: Limits
) -> LinearModel:
    """Fit and calibrate the logistic regression, in `STEPS` exchanges.

    Args:
        federation: The way to the sites.
        sites: The names of those that train.
        kernel: The judge, whose sums give the rows' scale and a first guess at the Hessian.
        limits: What the sites may send.
    """
    setup = kernel.judge.setup
    assessment = kernel.judge.assessment
    assert setup
    assert assessment
    plan = setup.features
    fit = LogisticFit(
        mean=plan.mean,
        variances=plan.variances,
        gram_columns=plan.narrow.columns,
        gram=kernel.column_gram,
        rows=plan.rows,
        class_shares=assessment.summary.label_shares,
    )
    jitter = plan.usual_value * hiding.gradient_jitter(plan.hidden_rows)
    site_counts = np.array([federation.sites[site].counts for site in sites])
    exposed = limits.exposed_classes(site_counts)

    for step in range(1, STEPS + 1):
        model = SharedModel(LinearModel.of(fit).as_layer(LAYER))
        calibration_share = MAX_VALIDATION_ROWS / plan.rows if step == STEPS else 0
        request = LinearRequest(model, fit.mean_logits, jitter, exposed, calibration_share)
        summed = federation.sum(train_linear, request, sites)
        if not summed:
            federation.fail("train")
        total = with_arrays(summed.total)
        loss, rows = total.totals
        fit.step(LossSums(loss, total.gradient, total.bias_gradient, total.squares, rows))

    temperature, _ = best_temperature(total.calibration)
    return LinearModel.of(fit).at_temperature(temperature)
