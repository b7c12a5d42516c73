"""sift, from top to bottom.

1. The kernel judge scores every label, and each site gets a noise matrix. No site has to be clean.
2. A logistic regression is fitted to the given labels, through those matrices.
3. Where the judge has found curves, a network trains in the same way, under FedAvgM.
4. Validation rows choose how much of the network to add to that model.

On images and graphs, or with another network, step 1 is followed by that network's rounds alone.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from fedsift.auditing.tasks.judge import (
    JUDGE_TASKS,
    Judge,
    JudgeError,
    KernelJudge,
    SummingSites,
    fit_judge,
)
from fedsift.auditing.tasks.teaching import TEACHING_TASKS, teach
from fedsift.client.shared_model import ModelRequest
from fedsift.config.schema import Config
from fedsift.core.stats import DatasetInfo, label_counts
from fedsift.core.strategy import Metrics, TrainingOutcome
from fedsift.core.tensors import Tensors
from fedsift.privacy import hiding
from fedsift.privacy.limits import Limits
from fedsift.strategies.baselines.fedavgm import FedAvgM
from fedsift.strategies.from_flower import OptimizerState
from fedsift.strategies.sift import labels, linear, network

_LEAST_CURVE_GAIN = 0.1  # of the judge's signal: below it, a network would not repay its rounds
_REFIT_TRUST = 0.2  # from which the judge has so much say in training that it is improved first
_REFITS = 3

_HIDDEN_RANGE = 64, 256
_LOCAL_STEPS = 8  # of `piecewise`, at a site in a round
_BATCH_RANGE = 256, 2048
_FEW_ROWS = 500  # with fewer, the penalties grow no further


@dataclass(frozen=True, kw_only=True)
class SiftState(OptimizerState):
    """What sift keeps from round to round.

    Attributes:
        is_sifted: Whether the steps before the rounds are done. Earlier releases took other steps.
        kernel_judge: It also audits, so that its sums are asked for only once.
        judge_error: Why there is none.
        linear_model: That of step 2.
        trains_network: Whether there are rounds.
    """

    is_sifted: bool = False
    kernel_judge: Judge | None = None
    judge_error: str = ""
    linear_model: linear.LinearModel | None = None
    trains_network: bool = True


class Sift(FedAvgM[SiftState]):
    """Judge all labels first, and train through each site's noise. Needs no clean site."""

    tasks = (
        network.train,
        network.validate,
        linear.train_linear,
        labels.sift,
        labels.judge_refit,
        *JUDGE_TASKS,
        *TEACHING_TASKS,
    )
    state_type = SiftState
    model_defaults: ClassVar[dict[str, dict[str, Any]]] = FedAvgM.model_defaults | {
        "linear": {"trainer.learning-rate": 2.0, "trainer.batch-size": 256}
    }

    @classmethod
    def defaults(cls, config: Config, info: DatasetInfo) -> dict[str, Any]:
        """A network's changes are sums over rows too, so it is no wider than the rows call for."""
        name = config.model.name
        if info.images or info.graph or name not in ("auto", "mlp", "piecewise"):
            return {}
        rows = max(sum(info.rows.values()), 1)
        hidden = int(np.clip(2 ** math.ceil(math.log2(2 * math.sqrt(rows))), *_HIDDEN_RANGE))
        if name == "auto" and info.words:
            return {"model.name": "linear", "model.hidden": hidden}
        if name == "mlp":
            return {"model.hidden": hidden}
        return _piecewise_defaults(info, hidden)

    def init(self, weights: Tensors) -> SiftState:
        return self._sifted(super().init(weights))

    def round(self, state: SiftState, number: int) -> tuple[SiftState, Metrics]:
        if not state.is_sifted:
            state = self._sifted(state)
        if not state.trains_network:
            return replace(state, done=True), {"sites": len(self.able)}
        return super().round(state, number)

    def request(self, state: SiftState) -> network.NetworkRequest:
        plain: ModelRequest = super().request(state)
        return network.NetworkRequest(
            model=plain.model,
            trainer=plain.trainer,
            validation_share=self._validation_share if state.linear_model else 0,
            with_jitter=not self._rows_span_inputs,
        )

    def finish(self, state: SiftState) -> TrainingOutcome:
        notes = []
        if state.judge_error:
            notes.append(f"sift trained on the labels as given: {state.judge_error}.")
        if state.linear_model and state.trains_network:
            request = network.Candidates(**vars(self.request(state)), linear=state.linear_model)
            summed = self.federation.sum(network.validate, request, self.able)
            losses = (summed or self.federation.fail("validate")).total.losses.numpy()
            share, temperature = network.best_blend(losses)
            weights = network.blended(state.weights, state.linear_model, share, temperature)
            state = replace(state, weights=weights)
            notes.append(f"The network has a share of {share:.0%} beside the logistic regression.")
        elif state.linear_model:
            notes.append("The model is a logistic regression, which needs no rounds.")
        calibrated = state.linear_model is not None
        outcome = super().finish(state)
        return replace(outcome, notes=notes, judge=state.kernel_judge, calibrated=calibrated)

    def _sifted(self, state: SiftState) -> SiftState:
        """Take steps 1 and 2."""
        state = replace(state, is_sifted=True)
        try:
            kernel = fit_judge(self.federation, self.spec, self.config.seed, all_rows=False)
            judge = self._judge_labels(kernel)
        except JudgeError as reason:
            return replace(state, judge_error=str(reason))
        state = replace(state, kernel_judge=judge)
        if not self._starts_linear:
            return state

        model = linear.fit_linear(self.federation, self.able, kernel, Limits.of(self.config))
        state = replace(state, linear_model=model)
        if self.spec.architecture.name == "linear":
            return replace(state, weights=model.as_layer(linear.LAYER), trains_network=False)
        if kernel.curve_gain > _LEAST_CURVE_GAIN and self._rows_span_inputs:
            return state
        weights = network.blended(state.weights, model, share=0, temperature=1)
        return replace(state, weights=weights, trains_network=False)

    def _judge_labels(self, kernel: KernelJudge) -> Judge:
        """Have each site store what its labels say of its rows. Return the judge as taught."""
        judge = kernel.judge
        assert judge.setup
        assert judge.assessment
        request = labels.LabelRequest(judge, label_counts(self.federation.sites))
        sites = SummingSites(self.federation, judge.missed)
        if judge.assessment.trust > _REFIT_TRUST and judge.setup.features.shares_all_columns:
            for _ in range(_REFITS):
                moments = sites.sum(labels.judge_refit, request).total.moments
                weights = kernel.ridge.solve(moments).astype(np.float32)
                request = replace(request, refitted_weights=weights, refits=request.refits + 1)
        judge = replace(judge, missed=sites.missed)
        if self.config.data.decisions:
            judge = teach(self.federation, judge)

        training_sites = [site for site in sites.sites if site in self.able]
        self.federation.gather(labels.sift, replace(request, judge=judge), training_sites)
        return judge

    @property
    def _starts_linear(self) -> bool:
        """Whether the model is linear in the rows that the judge sees, or has such a part."""
        architecture = self.spec.architecture
        is_linear = architecture.name == "linear" and architecture.scaling == "none"
        is_table = len(architecture.shape) == 1 and not self.spec.graph
        trainers = {self.federation.sites[site].trainer for site in self.able}
        return (is_linear or architecture.skip) and is_table and trainers == {"ce"}

    @property
    def _rows_span_inputs(self) -> bool:
        site_rows = [site.labelled for site in self.federation.sites.values()]
        return hiding.span_everything(site_rows, math.prod(self.spec.architecture.shape))

    @property
    def _validation_share(self) -> float:
        return labels.validation_share_for(self._rows)


def _piecewise_defaults(info: DatasetInfo, hidden: int) -> dict[str, Any]:
    """The penalties are priors, which count for less the more rows there are."""
    site_rows = np.array(list(info.rows.values()), float).clip(min=1)
    rows = max(float(site_rows.sum()), _FEW_ROWS)
    rows_at_a_rows_site = float(site_rows @ site_rows / site_rows.sum())
    batch = int(np.clip(rows_at_a_rows_site / (4 * _LOCAL_STEPS), *_BATCH_RANGE))
    steps_per_epoch = math.ceil(rows_at_a_rows_site / batch)
    return {
        "model.name": "piecewise",
        "model.skip": True,
        "model.hidden": min(hidden, _HIDDEN_RANGE[1] // 2),
        "model.dropout": 0.1,
        "model.sparsity": 0.5 / rows,
        "trainer.weight-decay": 1 / rows,
        "trainer.learning-rate": 0.5,
        "trainer.max-gradient": 1.0,  # else a site of a few wide rows can diverge
        "trainer.batch-size": batch,
        "trainer.epochs": max(round(_LOCAL_STEPS / steps_per_epoch), 1),
    }
