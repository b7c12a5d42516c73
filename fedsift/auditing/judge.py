"""The kernel judge: a second opinion on each label, from a regression that never saw that label.

Its features are fixed and random, so it has no encoder that could memorise. It audits beside any
strategy, after the last round. Only sift also consults it before the first.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedsift.auditing.site_judge import Judge, SiteJudge, as_vectors
from fedsift.client.context import AuditContext
from fedsift.core.evidence import NO_LABEL
from fedsift.core.federation import Federation, Summed
from fedsift.core.task import NON_NEGATIVE, SEMIDEFINITE, Number, R, RowCount, Shape, Task, task
from fedsift.methods import calibration
from fedsift.methods.calibration import ODDS, SHARPNESSES, EStepStats, as_scores
from fedsift.methods.leave_one_out import Spectrum, Sums
from fedsift.methods.withholding import common_moves
from fedsift.models.spec import ModelSpec

KERNELS = {  # the weights of the blocks of `Expansion`
    "linear": (1, 0, 0, 0),
    "additive": (1, 1, 0, 0),
    "pairwise": (1, 1, 4, 0),
    "radial": (1, 0, 0, 10),
    "all": (1, 1, 1, 1),
}
PENALTIES = [0.003, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0]
LEAST_LABELS = 10
_TRIAL_ROWS = 6000  # over all sites
_E_STEP_ROWS, _E_STEP_VALUES = 20_000, 1_000_000  # likewise; the values are rows × classes
_AVERAGED, _NEAR_BEST = 5, 1.01  # how many regressions are averaged, and within which error
_REFINEMENTS = 2
_MANY_ROWS = 100_000  # past this, more kernels or refinements gain too little for their time
_UNEQUAL = 0.15  # the deviation of the sites' weights at which fitting again pays


@dataclass(frozen=True)
class InputSums:
    """The sum of each feature, and of its square; how many rows there are, and with a label."""

    sums: Annotated[Tensor, Shape("inputs")]
    squares: Annotated[Tensor, Shape("inputs"), NON_NEGATIVE]
    rows: RowCount
    labelled: RowCount


@task
def judge_inputs(context: AuditContext, judge: Judge) -> InputSums:
    local = SiteJudge(judge, context)
    rows = local.inputs() if len(local.labels) >= local.least_rows else local.inputs()[:0]
    sums = rows.sum(0, dtype=np.float64), np.einsum("ij,ij->j", rows, rows, dtype=np.float64)
    labelled = int((local.regression_labels() != NO_LABEL).sum())
    return InputSums(torch.tensor(sums[0]), torch.tensor(sums[1]), len(rows), labelled)


@dataclass(frozen=True)
class GramSums:
    """Σ φφᵀ, Σ φyᵀ and the labels by class. **These can give the rows away.**"""

    gram: Annotated[Tensor, Shape("width", "width"), SEMIDEFINITE]
    moments: Annotated[Tensor, Shape("width", "classes")]
    counts: Annotated[Tensor, Shape("classes"), NON_NEGATIVE]


@task
def judge_gram(context: AuditContext, judge: Judge) -> GramSums:
    local, total = SiteJudge(judge, context), dict[str, Any]()
    for features, targets in local.blocks(local.sample(local.regression_labels())):
        for name, array in vars(Sums.of(features, targets)).items():
            total[name] = total.get(name, np.float64(0)) + array
    return GramSums(**{name: torch.from_numpy(local.weight * a) for name, a in total.items()})


@dataclass(frozen=True)
class TrialErrors:
    """The squared leave-one-out error of each kernel with each penalty."""

    errors: Annotated[Tensor, Shape("kernels", len(PENALTIES))]


@task
def judge_errors(context: AuditContext, judge: Judge) -> TrialErrors:
    local, errors = SiteJudge(judge, context), np.zeros((judge.kernels, len(PENALTIES)))
    sample = local.sample(local.regression_labels(), local.quota(_TRIAL_ROWS))
    for features, targets in local.blocks(sample):
        for place, spectrum in enumerate(judge.spectra.values()):
            fitted = spectrum.left_out(features, targets, local.weight, PENALTIES)
            errors[place] += local.weight * np.square(fitted - targets).sum((1, 2))
    return TrialErrors(torch.from_numpy(errors))


@dataclass(frozen=True)
class Reliability:
    """How closely its labels follow the regression; 1 for a usual site."""

    weight: Annotated[Number, Field(ge=0.01, le=100)]


@task
def judge_weight(context: AuditContext, judge: Judge) -> Reliability:
    local = SiteJudge(judge, context)
    sample = local.sample(local.judged_labels(), 1000)
    fitted, labels = local.fitted(sample), local.labels[sample]
    return Reliability(calibration.reliability(fitted, labels, judge.label_shares))


@dataclass(frozen=True)
class NoiseSums:
    """For each of 15 noise models, sums of probabilities: see `calibration.EStepStats`."""

    likelihoods: Annotated[Tensor, Shape(len(SHARPNESSES), len(ODDS))]
    pairs: Annotated[Tensor, Shape(len(SHARPNESSES), "classes", "classes"), NON_NEGATIVE]
    expected: Annotated[Tensor, Shape(len(SHARPNESSES), "classes"), NON_NEGATIVE]
    unsure: Annotated[Tensor, Shape(len(SHARPNESSES)), NON_NEGATIVE]


@task
def judge_noise(context: AuditContext, judge: Judge) -> NoiseSums:
    """Run one E-step of the noise model. The first call also stores the leave-one-out scores."""
    local, site = SiteJudge(judge, context), context.site
    if judge.spectra:
        most = local.quota(min(_E_STEP_ROWS, _E_STEP_VALUES // site.evidence.shape[1]))
        sample = local.sample(labels := local.judged_labels(), most)
        site.store({"judge.scores": torch.from_numpy(as_scores(local.fitted(sample)))})
        site.store({"judge.labels": torch.from_numpy(labels[sample])})
    scores, labels = (site.state[f"judge.{name}"].numpy() for name in ("scores", "labels"))
    return NoiseSums(*map(torch.from_numpy, calibration.e_step(judge.noise, scores, labels)))


@dataclass(frozen=True)
class TargetMoves:
    """Σ φδᵀ and Σ δ, where δ is a row's probable classes less its label."""

    moments: Annotated[Tensor, Shape("width", "classes")]
    totals: Annotated[Tensor, Shape("classes")]


@task
def judge_moves(context: AuditContext, judge: Judge) -> TargetMoves:
    """Move each row's target from its label to its probable classes, unless it is decided."""
    local = SiteJudge(judge, context)
    rows, site = local.sample(labels := local.regression_labels()), local.site
    rows = rows if site.fixed is None else rows[~site.fixed[rows]]
    moves = np.zeros(site.evidence.shape, np.float32)
    if len(rows):
        probable = local.probabilities()[0][rows] * judge.known_classes()
        given = torch.eye(len(judge.label_shares))[labels[rows]]
        moves[rows] = common_moves(given, probable, local.least_rows)
    site.store({"judge.moves": torch.from_numpy(moves)})
    moments = sum(features.T @ moved for features, moved in local.blocks(rows, moves))
    weight = np.float64(local.weight)
    return TargetMoves(torch.tensor(weight * moments), torch.tensor(weight * moves.sum(0)))


JUDGE_TASKS = (judge_inputs, judge_gram, judge_errors, judge_weight, judge_noise)


class JudgeError(Exception):
    """The judge cannot be fitted; the message says why."""


class JudgeFitter:
    """The server's side. It fits `judge` in ten or twelve exchanges, and refines it in four."""

    def __init__(self, federation: Federation, spec: ModelSpec, seed: int, all_rows: bool) -> None:
        self._federation, self._sites = federation, list(federation.sites)
        blank = np.zeros([1, *spec.architecture.shape], np.uint8)
        self.judge = Judge(seed, all_rows, as_vectors(blank, seed).size)

    def fit(self) -> Judge:
        if all(site.featureless for site in self._federation.sites.values()):
            raise JudgeError("the rows have no features")
        summed = self._sum(judge_inputs, self.judge)
        total = summed.total
        if total.labelled < LEAST_LABELS:
            raise JudgeError(f"fewer than {LEAST_LABELS} rows have a single label")
        labelled = {site: own["labelled"] for site, own in summed.sites.items() if own["labelled"]}
        self._sites, mean = list(labelled), total.sums / total.rows
        variances = (total.squares / total.rows - mean**2).clamp(min=0).float().numpy()
        self.judge = replace(self.judge, rows=total.rows, labelled=total.labelled)
        self.judge = replace(self.judge, mean=mean.float().numpy(), variances=variances)
        self._regress(list(KERNELS), dict.fromkeys(labelled, 1.0))
        self._reweigh(labelled)
        self._calibrate()
        return self.judge

    def refine(self) -> Judge:
        """Fit the regressions again, to the probable classes, which scatter less than the labels.

        They owe a little to each other's labels, so the result is for training, not for an audit.
        """
        first = self.judge.spectra
        for _ in range(_REFINEMENTS if self.judge.rows <= _MANY_ROWS else 1):
            moves = self._sum(judge_moves, self.judge).total
            self.judge = replace(self.judge, moved=self._sites)
            sums = moves.moments.numpy(), moves.totals.numpy()
            self._choose({kernel: first[kernel].moved(*sums) for kernel in self.judge.spectra})
        return self.judge

    def _regress(self, kernels: list[str], weights: dict[str, float]) -> None:
        total = self._sum(judge_gram, replace(self.judge, spectra={}, weights=weights)).total
        self.judge = replace(self.judge, weights={site: weights[site] for site in self._sites})
        sums = Sums(total.gram.numpy(), total.moments.numpy(), total.counts.numpy())
        spectra, widths = {}, self.judge.expansion.widths
        for kernel in kernels:
            shares = np.array(KERNELS[kernel]) / sum(KERNELS[kernel])
            if all(count or not share for count, share in zip(widths, shares, strict=True)):
                spectra[kernel] = Spectrum.fit(sums, np.repeat(np.sqrt(shares), widths))
        self._choose(spectra)

    def _choose(self, spectra: dict[str, Spectrum]) -> None:
        """Keep the regressions that best predict the rows left out."""
        trial = self._sum(judge_errors, replace(self.judge, spectra=spectra))
        errors = trial.total.errors.flatten()
        chosen: dict[str, list[float]] = {}
        for place in errors.argsort(stable=True)[:_AVERAGED].tolist():
            kernel, penalty = [*spectra][place // len(PENALTIES)], PENALTIES[place % len(PENALTIES)]
            affordable = not chosen or kernel in chosen or self.judge.rows <= _MANY_ROWS
            if affordable and errors[place] <= _NEAR_BEST * errors.min():
                chosen.setdefault(kernel, []).append(penalty)
        kept = {kernel: spectrum for kernel, spectrum in spectra.items() if kernel in chosen}
        self.judge = replace(self.judge, spectra=kept, penalties=chosen)

    def _reweigh(self, labelled: dict[str, int]) -> None:
        """Fit again, if some sites are far more reliable than others."""
        sites = self._sum(judge_weight, self.judge).sites
        sizes = [labelled[site] for site in sites]
        weights = np.array([own["weight"] for own in sites.values()])
        weights /= np.average(weights, weights=sizes)
        if np.average((weights - 1) ** 2, weights=sizes) > _UNEQUAL**2:
            self._regress(list(self.judge.spectra), dict(zip(sites, weights.tolist(), strict=True)))

    def _calibrate(self) -> None:
        """Fit the noise model by expectation, at the sites, and maximisation, here."""
        counts = next(iter(self.judge.spectra.values())).counts.astype(np.float64)
        grid, request = calibration.initial_parameters(counts / counts.sum()), self.judge
        for m_step in calibration.STEPS:
            total = self._sum(judge_noise, replace(request, noise=(tried := grid))).total
            stats = EStepStats(**{name: tensor.numpy() for name, tensor in vars(total).items()})
            grid, request = m_step(tried, stats), replace(request, spectra={})
        places, repeats = np.unique(calibration.chosen(tried, stats), return_counts=True)
        noise, shares = [grid[place] for place in places], (repeats / repeats.sum()).tolist()
        self.judge = replace(self.judge, noise=noise, noise_shares=shares)

    def _sum(self, step: Task[Judge, R], judge: Judge) -> Summed[R]:
        """A site that misses one step is left out of all that follow."""
        if not (summed := self._federation.sum(step, judge, self._sites)):
            raise JudgeError(self._federation.last_failure().rstrip("."))
        self._sites = list(summed.sites)
        return summed
