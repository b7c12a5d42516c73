"""sift: judge every label before training, and train on what the labels probably are.

The kernel judge comes from sums over all sites, so it needs no clean site, and no network has to
learn from wrong labels before they can be found. With q a row's probable classes, a site minimises
the cross-entropy of softmax(logits + log(π_site / π)) against q, where π are the shares of the
classes: the logit adjustment of Menon et al. (ICLR 2021). The server's step is FedAvgM's.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from fedsift.auditing.judge import JudgeError, JudgeFitter
from fedsift.auditing.judge_tasks import JUDGE_TASKS
from fedsift.auditing.probabilities import Judge
from fedsift.auditing.refit import Refit, forget_refits, judge_refit, refine, refitted, rescaled
from fedsift.auditing.teacher import TEACHING_TASKS, class_shares, lesson_rows, taught
from fedsift.client.cohorts import train_cohort
from fedsift.client.context import AuditContext, TaskContext
from fedsift.client.trainers.losses import CrossEntropy
from fedsift.client.training import ModelRequest, SharedModel
from fedsift.config.schema import Config
from fedsift.core.evidence import NO_LABEL, is_informative
from fedsift.core.site import Site
from fedsift.core.stats import DatasetInfo, label_counts
from fedsift.core.strategy import Outcome
from fedsift.core.task import task
from fedsift.core.tensors import Tensors
from fedsift.core.trainer import Batch
from fedsift.methods.audit import RELABEL_ABOVE, unverifiable
from fedsift.methods.expansion import FEW_COLUMNS
from fedsift.models.network import Network
from fedsift.strategies.baselines.fedavgm import FedAvgM
from fedsift.strategies.fedavg import scored_update
from fedsift.strategies.from_flower import OptimizerState
from fedsift.strategies.rescaling import TARGETS, rescale, rescaled_weights
from fedsift.strategies.stopping import ScoredUpdate

_LEAST_HIDDEN, _MOST_HIDDEN = 64, 256
_STEPS, _MOST_STEPS = 8, 32  # at a site, in a round on a table
_FEW_ROWS, _FEW_SITES = 500, 100
_SMALL_TABLE = 1024  # rows, which half the width and fewer, longer rounds learn nearly as well
_SMALL_ROUNDS, _SMALL_STEPS = 18, 12  # with more steps, sites of unlike classes drift apart
_LAST_LAYER = "head.layers.3"  # of the model piecewise
_DECIDED = 4  # the weight of a row whose class a person has decided
_MIX_ROWS = 10  # how strongly π_site is drawn to π


@dataclass(frozen=True)
class SiftRequest:
    refit: Refit  # with the judge
    counts: list[int]  # the federation's given labels, by class
    mix: Tensor  # π


@task
def sift(context: AuditContext, request: SiftRequest) -> None:
    """Store q for cross-entropy. Any other loss gets new single labels."""
    site, judge, given = context.training.site, request.refit.judge, context.training.site.given
    fitted = rescaled(context, judge, refitted(context, request.refit))
    forget_refits(context)
    believed = torch.from_numpy(
        lesson_rows(context, judge, fitted).corrected(judge.correction)
    ).float()
    kept = unverifiable(given, request.counts) | ~judge.known_classes()[given]
    if site.fixed is not None:
        kept |= torch.tensor(site.fixed)
    kept &= given != NO_LABEL
    believed[kept] = torch.tensor(site.evidence).float()[kept]
    if isinstance(context.training.trainer, CrossEntropy):
        labelled, mix = torch.from_numpy(is_informative(site.evidence)), request.mix
        own = believed[labelled].sum(0)
        tilt = ((own + _MIX_ROWS * mix) / (own.sum() + _MIX_ROWS) / mix).log().float()
        site.store({"believed": believed, "tilt": tilt})
        if context.training.config.model.name == "piecewise":
            unlabelled = torch.from_numpy(judge.probabilities(site, fitted).unlabelled).float()
            # The judge's own view has not learned from decisions, nor of a class that it lacks.
            unlabelled = unlabelled.where(~kept[:, None] & (not judge.correction.rows), believed)
            site.store({TARGETS: (believed + unlabelled) / 2 * labelled[:, None]})
    else:
        confidence, likeliest = believed.max(1)
        site.relabel(likeliest.where((given != NO_LABEL) & (confidence > RELABEL_ABOVE), given))


def _targets(site: Site) -> Tensor:
    if site.fixed is None:
        return site.state["believed"]
    return site.state["believed"] * torch.tensor(np.where(site.fixed, _DECIDED, 1))[:, None]


@task
def train(context: TaskContext, request: ModelRequest) -> ScoredUpdate:
    if "believed" not in (site := context.site).state:
        return scored_update(context, request)
    believed, tilt = _targets(site), site.state["tilt"].to(context.config.device)

    def loss(network: Network, batch: Batch) -> Tensor:
        targets = believed[batch.indices].to(tilt.device)
        return nn.functional.cross_entropy(network(batch.rows) + tilt, targets)

    return scored_update(context, request, loss)


@train.for_cohorts
def _train_together(contexts: list[TaskContext], request: ModelRequest) -> list[ScoredUpdate]:
    sites = [context.site for context in contexts]
    tilts = torch.stack([site.state["tilt"] for site in sites]).to(contexts[0].config.device)

    def losses(logits: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
        return -(((logits + tilts[:, None]).log_softmax(2) * targets).sum(2) * shares).sum(1)

    trained = train_cohort(contexts, request.model.weights, losses, [*map(_targets, sites)])
    return [ScoredUpdate(**own) for own in trained]


def _for_tables(info: DatasetInfo, hidden: int) -> dict[str, Any]:
    """The penalties are priors, which count for less the more rows there are."""
    sizes = np.array([*info.rows.values()], float).clip(min=1)
    rows, usual = float(sizes.sum()), float(sizes @ sizes / sizes.sum())  # at a row's site
    batch = int(np.clip(usual / _MOST_STEPS, 256, 2048))
    steps, size = _STEPS, {"model.hidden": min(hidden, _MOST_HIDDEN // 2)}
    if rows <= _SMALL_TABLE:
        steps, size = _SMALL_STEPS, {"model.hidden": hidden // 2, "rounds": _SMALL_ROUNDS}
    return size | {
        "model.name": "piecewise",
        "model.dropout": 0.2,
        "model.sparsity": 0.5 / max(rows, _FEW_ROWS),
        "trainer.weight-decay": 1 / max(rows, _FEW_ROWS),
        "trainer.learning-rate": 0.2,
        "trainer.max-gradient": 1.0,  # else a site of a few wide rows can diverge
        "trainer.batch-size": batch,
        "trainer.epochs": max(round(steps / math.ceil(usual / batch)), 1),
    }


@dataclass(frozen=True, kw_only=True)
class SiftState(OptimizerState):
    judge: Judge | None = None  # which also audits, so that its sums are asked for only once
    judge_error: str = ""  # why the labels were not judged


class Sift(FedAvgM[SiftState]):
    """Judge all labels first, and train on the probable classes. Needs no clean site."""

    tasks, state_type = (
        (train, sift, rescale, judge_refit, *JUDGE_TASKS, *TEACHING_TASKS),
        SiftState,
    )

    model_defaults: ClassVar[dict[str, dict[str, Any]]] = FedAvgM.model_defaults | {
        "linear": {"trainer.learning-rate": 2.0, "trainer.batch-size": 256}
    }

    @classmethod
    def defaults(cls, config: Config, info: DatasetInfo) -> dict[str, Any]:
        """A network's changes are sums over rows too, so it is no wider than the rows call for."""
        name, rows = config.model.name, max(sum(info.rows.values()), 1)
        if info.images or info.graph or name not in ("auto", "mlp", "piecewise"):
            return {}
        hidden = 2 ** math.ceil(math.log2(2 * math.sqrt(rows)))
        hidden = min(max(hidden, _LEAST_HIDDEN), _MOST_HIDDEN)
        plain = info.numbers is not None and len(info.numbers) <= FEW_COLUMNS and not info.words
        if name == "piecewise" or (name == "auto" and plain and len(info.sites) <= _FEW_SITES):
            return _for_tables(info, hidden)
        return {"model.hidden": hidden} | ({"model.name": "linear"} if info.words else {})

    def init(self, weights: Tensors) -> SiftState:
        federation, judge, error = self.federation, None, ""
        fitter = JudgeFitter(federation, self.spec, self.config.seed, all_rows=False)
        try:
            judge = fitter.fit()
            refit = refine(fitter, judge)
            judge = taught(federation, judge) if self.config.data.decisions else judge
            mix = class_shares(federation, judge)
            request = SiftRequest(replace(refit, judge=judge), label_counts(federation.sites), mix)
            federation.gather(sift, request, [site for site in fitter.sites if site in self.able])
        except JudgeError as reason:
            error = str(reason)
        return replace(super().init(weights), judge=judge, judge_error=error)

    def finish(self, state: SiftState) -> Outcome:
        note = f"sift trained on the labels as given: {state.judge_error}."
        notes = [note] if state.judge_error else []
        summed = None
        if state.judge and self.spec.architecture.name == "piecewise":
            summed = self.federation.sum(rescale, ModelRequest(model=SharedModel(state.weights)))
        if calibrated := bool(summed and summed.total.losses.any()):
            assert summed
            state = replace(
                state, weights=rescaled_weights(state.weights, _LAST_LAYER, summed.total)
            )
        return replace(super().finish(state), notes=notes, judge=state.judge, calibrated=calibrated)
