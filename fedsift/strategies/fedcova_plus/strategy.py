"""fedcova-plus: FedCova with a common target, and with a noise matrix for each site.

Write z for a row's d features, ỹ for its given label, and p(c | x) for the network's prediction.
Unlike FedCova's, this network ends in a linear layer, and trains on a form of cross-entropy. That
layer's weights are drawn at random and never trained. They are the *class targets*, and as all
sites share them, also the *common target*.

By default, rounds 1, 4, 7 and so on begin with a *correction*. It has four steps, in four exchanges
with all sites:

1. Covariance aggregation. The sites sum z by class, and zzᵀ over all rows.

2. External classifier. Each site takes its own sums out of the total, and fits a linear
   discriminant to the rest. That is blended with the network's scores. Of five shares s, the
   server picks the one whose predictions match the most given labels over all sites:

       score = (1 − s) · log p(· | x) + s · log p_discriminant(· | z)

3. Memory. From the sites' sums, the server fits the *sharpness* of those scores, which is an
   inverse temperature. Each site keeps, for each row, a weighted mean of its calibrated scores over
   all corrections so far. If the scores do not beat chance, the correction ends without a change.

4. Noise model. Each site fits to those means its matrix T, from true class to label. That gives
   the posterior of each row's class:

       q[c] ∝ prior(c | mean scores) · T[c, ỹ]

   T and q stay at the site. Every site takes this step, and each single label becomes the likeliest
   class of q at once. The next correction weights its class sums by q, but fits T to ỹ again.

Every round has the other two steps:

5. Each site k trains the weights w to w_k. It *tilts* its logits, by adding the log ratio of its
   class shares to the federation's. The weight b of the loss's second term rises linearly over the
   rounds, to ``strategy.blend``:

       (1 − b) · −log Σ_c p(c | x) T[c, ỹ]  +  b · −Σ_c q[c] log p(c | x)

6. The server steps along the sites' mean change, with Nesterov's momentum. A site's weight r_k is
   its expected number of right labels:

       Δ = Σ_k r_k (w_k − w) / Σ_k r_k

At the end, steps 1 to 3 run once more for the audit, and the blend of step 2 becomes the model's
classifier. No site has to be clean, and the server needs only totals for a correction.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from typing_extensions import override

from fedsift.auditing.stages.assessment import Summary, smoothed_shares
from fedsift.auditing.tasks.judge import with_arrays
from fedsift.client.shared_model import ModelRequest
from fedsift.config.schema import Config
from fedsift.config.strategies import FedCovaPlusSettings
from fedsift.core.arrays import Array
from fedsift.core.federation import Summed
from fedsift.core.seeds import generator
from fedsift.core.stats import DatasetInfo, label_counts
from fedsift.core.strategy import Metrics, TrainingOutcome
from fedsift.core.tensors import Tensors, add_prefix
from fedsift.methods.averaging import apply_mean_change, nesterov_step
from fedsift.methods.fedcova import plus
from fedsift.strategies.fedavg import FedAvg, FedAvgState
from fedsift.strategies.fedcova_plus.correction import (
    DISCRIMINANT_SHARES,
    CorrectionRequest,
    SurveyRequest,
    correct_labels,
    survey_scores,
    try_blends,
)
from fedsift.strategies.fedcova_plus.covariances import (
    CovarianceAggregator,
    count_copies,
    sketch_rows,
    sum_features,
)
from fedsift.strategies.fedcova_plus.model import ExternalModel, LastLayer
from fedsift.strategies.fedcova_plus.training import TrainRequest, train


@dataclass(frozen=True, kw_only=True)
class PlusState(FedAvgState):
    """What fedcova-plus keeps from round to round, beside FedAvg's state.

    Attributes:
        velocity: The momentum of the server's steps, for each parameter.
        class_shares: The C classes' shares over all sites, by the labels as corrected so far.
        corrections: The number of corrections so far.
        copies: The number of sites that hold a typical row, from `count_copies`.
    """

    velocity: Tensors = field(default_factory=dict)
    class_shares: list[float] = field(default_factory=list)
    corrections: int = 0
    copies: float = 1


class FedCovaPlus(FedAvg[PlusState]):
    """Our FedCova, for networks from scratch: fixed class targets, and a noise matrix per site."""

    settings: FedCovaPlusSettings
    tasks = (train, sketch_rows, sum_features, try_blends, survey_scores, correct_labels)
    state_type = PlusState
    model_type = ExternalModel
    # The rate is low, because the server's momentum lengthens every step.
    model_defaults: ClassVar[dict[str, dict[str, Any]]] = {"mlp": {"trainer.learning-rate": 0.03}}

    @classmethod
    @override
    def defaults(cls, config: Config, info: DatasetInfo) -> dict[str, Any]:
        # Features that are trained already should not have to move to random targets.
        if config.model.pretrained:
            return {"strategy.common-target": False}
        return {}

    @override
    def init(self, weights: Tensors) -> PlusState:
        layer = self._last_layer
        if self.settings.common_target and layer.name:
            rng = generator(self.config.seed, "class targets")
            targets = plus.class_targets(len(self.spec.classes), layer.width, rng)
            weights = weights | {f"{layer.name}.weight": targets}
        copies = count_copies(self.federation, weights)
        state = super().init(weights)
        return replace(state, class_shares=self._given_shares.tolist(), copies=copies)

    @override
    def round(self, state: PlusState, number: int) -> tuple[PlusState, Metrics]:
        # 1–4. In some rounds, the sites estimate each row's true class anew.
        correction_metrics: Metrics = {}
        if self.settings.corrector and (number - 1) % self.settings.correct_every == 0:
            state, correction_metrics = self._correct(state)

        # 5–6. The sites train, and the server steps: FedAvg's round, with the `request` and the
        # `aggregate` below.
        state, training_metrics = super().round(state, number)
        return state, training_metrics | correction_metrics

    def _correct(self, state: PlusState) -> tuple[PlusState, Metrics]:
        """Take steps 1 to 4. If too few sites answer, or the scores say nothing, labels stay."""
        # 1–2. Aggregate the covariances, and choose the external classifier's blend.
        model = self._external_classifier(state)
        if model is None:
            return state, {}
        state = replace(state, class_shares=model.class_shares)

        # 3. Fit the sharpness of its scores, and their weight in each row's mean.
        request = self._calibrate(state, model)
        if request is None:
            return state, {}

        # 4. Each site updates those means, and fits its noise matrix to them.
        corrected = self.federation.sum(correct_labels, request)
        if corrected is None:
            return state, {}
        state = replace(state, corrections=state.corrections + 1, labels_changed=True)
        return state, {"relabelled": round(float(corrected.total.changed))}

    def _external_classifier(self, state: PlusState) -> ExternalModel | None:
        """Take steps 1 and 2. Return None if too few sites answer."""
        if not self.settings.covariances:  # the ablation, in which the network judges alone
            return ExternalModel(state.weights, class_shares=state.class_shares)

        aggregator = CovarianceAggregator(
            self.federation, self.config, self.spec, self._last_layer, state.copies
        )
        model = aggregator.aggregate(state.weights, list(self.federation.sites))
        if model is None:
            return None

        agreement = self.federation.sum(try_blends, ModelRequest(model=model))
        if agreement is None:
            return None
        best_blend = int(agreement.total.rows.argmax())
        return replace(model, discriminant_share=DISCRIMINANT_SHARES[best_blend])

    def _calibrate(self, state: PlusState, model: ExternalModel) -> CorrectionRequest | None:
        """Take the server's part of step 3, and return the request that has the sites do the rest.

        Return None if too few sites answer, or if the scores say nothing about the labels.
        """
        counts = label_counts(self.federation.sites)
        request = SurveyRequest(model=model, counts=counts, probe_share=self._probe_share)
        summed = self.federation.sum(survey_scores, request)
        if summed is None:
            return None
        survey = with_arrays(summed.total)
        summary = Summary.of(survey, self._given_shares)
        if not summary.learned:
            return None
        weight = plus.score_weight(state.corrections + 1, survey.disputes, survey.rows)
        return CorrectionRequest(**vars(request), summary=summary, weight=weight, is_last=False)

    @override
    def request(self, state: PlusState) -> TrainRequest:
        """Return what a site needs for step 5."""
        fedavg_request = super().request(state)
        return TrainRequest(
            **vars(fedavg_request), class_shares=state.class_shares, probe_share=self._probe_share
        )

    @override
    def aggregate(self, state: PlusState, number: int, update: Summed[Any]) -> PlusState:
        """Take step 6. BatchNorm's statistics have no momentum, and take the sites' mean."""
        mean = apply_mean_change(state.weights, update.total.change, float(update.total.weight))
        parameters = {name: state.weights[name] for name in self.layout.parameters_in(mean)}
        stepped, velocity = nesterov_step(
            parameters,
            mean,
            state.velocity,
            self.settings.server_rate,
            self.settings.server_momentum,
        )
        return replace(state, weights=mean | stepped, velocity=velocity)

    @override
    def finish(self, state: PlusState) -> TrainingOutcome:
        """Take steps 1 to 3 once more for the audit, and make the blend the model's classifier."""
        chosen_weights = super().finish(state).shared.weights  # early stopping may have chosen
        state = replace(state, weights=chosen_weights)
        model = self._external_classifier(state)
        if model is None:
            self.federation.fail("describe their classes")
        request = self._calibrate(state, model)
        if request is not None:
            self.federation.sum(correct_labels, replace(request, is_last=True))

        weights = model.weights
        if self._last_layer.name:
            weights = model.with_blend_in(self._last_layer.name)
        return TrainingOutcome(add_prefix("network", weights), ExternalModel(weights))

    @cached_property
    def _last_layer(self) -> LastLayer:
        return LastLayer.of(self.spec)

    @cached_property
    def _probe_share(self) -> float:
        """The share of the labels that never train. Only the weights of step 3 need any."""
        if not (self.settings.corrector and self.settings.memory):
            return 0.0
        return plus.probe_share(sum(label_counts(self.federation.sites)))

    @cached_property
    def _given_shares(self) -> Array:
        """The C classes' shares of the given labels, over all sites."""
        return smoothed_shares(np.array(label_counts(self.federation.sites)))
