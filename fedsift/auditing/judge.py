"""The kernel judge: a second opinion on each label, from regressions that never saw that label.

Its features are fixed and random, so it has no encoder that could memorise. It blends two
regressions. The shared one is exact, but needs Σ φφᵀ, and so may have only as many features as the
rows can hide. The other is the sum of those that the sites fit for themselves, on many more.
"""

import math
from dataclasses import replace

import numpy as np

from fedsift.auditing import judge_tasks as tasks
from fedsift.auditing.features import MOST_COLUMNS, FeatureSpec, as_vectors
from fedsift.auditing.probabilities import Judge
from fedsift.auditing.site_judge import Weights
from fedsift.core.federation import Federation, Summed
from fedsift.core.task import Q, R, Task
from fedsift.methods import calibration, hiding
from fedsift.methods.calibration import EStepStats
from fedsift.methods.covariance import unpacked
from fedsift.methods.expansion import by_variance
from fedsift.methods.leave_one_out import Regression, Sums, blend
from fedsift.methods.mistakes import NoiseParameters
from fedsift.models.spec import ModelSpec

LEAST_LABELS = 10
_MOST_SHARED = 2048  # columns in the shared regression
_E_STEP_ROWS, _E_STEP_VALUES = 20_000, 1_000_000  # over all sites; the values are rows × classes
_PAIRS_AT_ONCE = 1_000_000  # values in a message: with many classes, few C × C models fit in one
_ALIKE_ROWS = 4  # of a group, at most
_BY_CHANCE = (
    9  # what the regressions may explain of random labels, in units of one value's variance
)
_UNEQUAL = 0.15  # the deviation of the sites' weights at which they are used


class JudgeError(Exception):
    """The judge cannot be fitted; the message says why."""


class JudgeFitter:
    """The server's side. It fits the judge in ten exchanges, or more with many classes."""

    def __init__(self, federation: Federation, spec: ModelSpec, seed: int, all_rows: bool) -> None:
        self._federation, self.sites = federation, list(federation.sites)
        blank = np.zeros([1, *spec.architecture.shape], np.uint8)
        self._features = FeatureSpec(seed, all_rows, as_vectors(blank, seed).size)

    def fit(self) -> Judge:
        if all(site.featureless for site in self._federation.sites.values()):
            raise JudgeError("the rows have no features")
        inputs = self.sum(tasks.judge_inputs, tasks.Asked(self._features))
        if (rows := inputs.total.rows) < LEAST_LABELS:
            raise JudgeError(f"fewer than {LEAST_LABELS} rows have a single label")
        spec = self._features = _described(self._features, inputs)
        total = self.sum(tasks.judge_gram, tasks.Asked(spec)).total
        squares = rows * float(1 - spec.label_shares @ spec.label_shares)
        self.sums = Sums(unpacked(total.gram).numpy(), total.moments.numpy(), squares)
        # A group's rows predict each other, which would pass for a good fit.
        distinct = max(float(inputs.total.groups), rows / _ALIKE_ROWS)
        regression = Regression.best(self.sums, distinct, spec.narrow.kernels())
        trial = tasks.Trial(spec, regression, _weights(regression, total))
        inner = self.sum(tasks.judge_errors, trial).total.products
        blended = tasks.Blend(spec, blend(inner.numpy()))

        weighted = self.sum(tasks.judge_weights, blended).total
        mean, square = (weighted.powers / rows).tolist()
        self.inequality = math.sqrt(max(square / mean**2 - 1, 0))  # of the sites' reliabilities
        if self.inequality > _UNEQUAL:
            blended = replace(blended, weights=_weights(regression, weighted))
        explained = float(blended.shares @ inner[-1, :-1].numpy() / inner[-1, -1].clamp(min=1e-9))
        free = int(np.count_nonzero(spec.label_shares)) - 1
        judge = self._calibrated(blended, rows)
        return replace(judge, features=spec, learned=explained * distinct * free > _BY_CHANCE)

    def _calibrated(self, blended: tasks.Blend, rows: int) -> Judge:
        """Fit the noise model by expectation, at the sites, and maximisation, here."""
        spec, shares, firsts = self._features, self._features.label_shares, [blended]
        share = min(_E_STEP_ROWS, _E_STEP_VALUES // len(shares)) / rows

        batch = max(_PAIRS_AT_ONCE // len(shares) ** 2, 1)

        def summed(models: list[NoiseParameters]) -> EStepStats:
            first = firsts.pop() if firsts else None
            step = tasks.NoiseStep(Judge(shares, models), share, spec.all_rows, first)
            total = self.sum(tasks.judge_noise, step).total
            return EStepStats(**{name: tensor.numpy() for name, tensor in vars(total).items()})

        def e_step(grid: list[NoiseParameters]) -> EStepStats:
            parts = [summed(grid[:batch])]
            sites = self.sites
            parts += [summed(grid[at : at + batch]) for at in range(batch, len(grid), batch)]
            if self.sites != sites:  # the models' likelihoods would be of different rows
                raise JudgeError("a site left while the noise models were compared")
            return EStepStats(*map(np.concatenate, zip(*parts, strict=True)))

        noise, cautious, unsure = calibration.fit(shares, e_step)
        missed = sorted(self._federation.sites.keys() - self.sites)
        return Judge(shares, noise, missed=missed, cautious=cautious, unsure=unsure)

    def sum(self, step: Task[Q, R], request: Q) -> Summed[R]:
        """A site that misses one step is left out of all that follow."""
        if not (summed := self._federation.sum(step, request, self.sites)):
            raise JudgeError(self._federation.last_failure().rstrip("."))
        self.sites = list(summed.sites)
        return summed


def _weights(regression: Regression, total: tasks.Moments) -> Weights:
    return Weights(regression.weights(total.moments.numpy()), total.weights.float().numpy())


def _described(spec: FeatureSpec, inputs: Summed[tasks.InputSums]) -> FeatureSpec:
    """Fill in the inputs' scales, and as many features as the rows can hide."""
    total, by_site = inputs.total, {site: own["rows"] for site, own in inputs.sites.items()}
    mean, width = total.sums / total.rows, spec.inputs
    variances = (total.squares / total.rows - mean**2).clamp(min=0).float().numpy()
    hidden = hiding.hidden_rows([*by_site.values()]) / hiding.copies(total.sketch.numpy())
    # A usual row's values that are not zero, among the first so many columns.
    among = total.nonzero.numpy()[by_variance(variances)].cumsum() / total.rows
    values, classes = max(among[-1], 1e-9), len(total.counts)

    narrow = hiding.gram_width(hidden, values)
    allowed = [hiding.gram_width(hidden, own) for own in among[:_MOST_SHARED]]
    columns = max((k for k, most in enumerate(allowed, 1) if k <= most), default=0)
    narrow = narrow if columns == len(allowed) else columns
    waves = min(narrow - columns, spec.most_waves)
    more = min(max(hiding.moments_width(hidden, values, classes) - width, 0), spec.most_waves)
    gains = narrow and (columns < width or more > 2 * waves)
    return replace(
        spec,
        mean=mean.float().numpy(),
        variances=variances,
        value=math.sqrt(variances.sum() / values),
        label_shares=(total.counts / total.rows).numpy(),
        rows=total.rows,
        hidden=hidden,
        largest=next((site for site, rows in by_site.items() if 2 * rows > total.rows), ""),
        narrow_size=(columns, waves),
        wide_size=(min(width, MOST_COLUMNS), more) if gains else (0, 0),
    )
