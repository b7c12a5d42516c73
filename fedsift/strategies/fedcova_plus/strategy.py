"""fedcova-plus: FedCova with a common target, and with a noise matrix for each site.

At the start, the classifier's weights become fixed class targets. Then:

1. The first round, and then every third, is preceded by a correction.
   a. Covariance aggregation: the sites sum the shared network's features z by class, and zzᵀ.
   b. External classifier: the total, less a site's own sums, gives that site a discriminant. It is
      blended with the network's own scores, as predicts most labels.
   c. Memory: the sites agree on how sharp those scores are, and average them with earlier ones.
   d. Noise model: each site fits its matrix T, from true class to label, and so gets the posterior
      q of each row's class.
2. Each site trains on (1 − b) · −log Σ_c p(c | x) T[c, label] + b · −Σ_c q[c] log p(c | x), where b
   rises evenly over the rounds. Its logits are tilted to its own mix of classes.
3. The server takes a step along the sites' mean change, with Nesterov's momentum. Each site weighs
   as much as it is expected to have right labels.

At the end, the blend of step 1b becomes the model's classifier. No site has to be clean, and all
that the server sees of a correction is totals.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from fedsift.auditing.stages.assessment import Summary, smoothed_shares
from fedsift.auditing.tasks.judge import with_arrays
from fedsift.client.training import ModelRequest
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
from fedsift.methods.fedcova.discriminant import PooledMoments, leading_basis
from fedsift.methods.fedcova.plus import class_targets
from fedsift.models.networks.network import Network
from fedsift.privacy import hiding
from fedsift.privacy.limits import Limits
from fedsift.strategies.fedavg import FedAvg, FedAvgState
from fedsift.strategies.fedcova_plus.correction import (
    DISCRIMINANT_SHARES,
    CorrectionRequest,
    SumsRequest,
    SurveyRequest,
    correct_labels,
    sketch_rows,
    sum_features,
    survey_scores,
    try_blends,
)
from fedsift.strategies.fedcova_plus.model import ExternalModel
from fedsift.strategies.fedcova_plus.training import TrainRequest, train


@dataclass(frozen=True, kw_only=True)
class PlusState(FedAvgState):
    velocity: Tensors = field(default_factory=dict)  # of the server's steps
    class_shares: list[float] = field(default_factory=list)  # by the labels as corrected so far
    corrections: int = 0  # so far
    copies: float = 1  # how many sites hold a usual row


class FedCovaPlus(FedAvg[PlusState]):
    """Our FedCova, for networks from scratch: fixed class targets, and a noise matrix per site."""

    settings: FedCovaPlusSettings
    tasks = (train, sketch_rows, sum_features, try_blends, survey_scores, correct_labels)
    state_type = PlusState
    model_type = ExternalModel
    # The server's momentum lengthens every step.
    model_defaults: ClassVar[dict[str, dict[str, Any]]] = {"mlp": {"trainer.learning-rate": 0.03}}

    @classmethod
    def defaults(cls, config: Config, info: DatasetInfo) -> dict[str, Any]:
        """Features that are trained already should not have to move to random targets."""
        return {"strategy.common-target": False} if config.model.pretrained else {}

    def init(self, weights: Tensors) -> PlusState:
        if self.settings.common_target and self._classifier:
            rng = generator(self.config.seed, "class targets")
            targets = class_targets(len(self.spec.classes), self._feature_width, rng)
            weights = weights | {f"{self._classifier}.weight": targets}
        sketches = self.federation.sum(sketch_rows, ModelRequest(model=ExternalModel(weights)))
        if not sketches:
            self.federation.fail("count their rows")
        return replace(
            super().init(weights),
            class_shares=self._label_shares.tolist(),
            copies=hiding.copies_per_row(np.asarray(sketches.total.sketch)),
        )

    def round(self, state: PlusState, number: int) -> tuple[PlusState, Metrics]:
        corrections: Metrics = {}
        if self.settings.corrector and (number - 1) % self.settings.correct_every == 0:
            model = self._external_classifier(state)
            if model:
                state, corrections = self._correct(state, model)
        state, metrics = super().round(state, number)
        return state, metrics | corrections

    def _correct(
        self, state: PlusState, model: ExternalModel, is_last: bool = False
    ) -> tuple[PlusState, Metrics]:
        """Steps 1c and 1d. If too few sites answer, or the scores say nothing, the labels stay."""
        state = replace(state, class_shares=model.class_shares)
        counts = label_counts(self.federation.sites)
        request = SurveyRequest(model=model, counts=counts, probe_share=self._probe_share)
        summed = self.federation.sum(survey_scores, request)
        if not summed:
            return state, {}
        survey = with_arrays(summed.total)
        summary = Summary.of(survey, self._label_shares)
        if not summary.learned:
            return state, {}

        number = state.corrections + 1
        weight = plus.score_weight(number, survey.disputes, survey.rows)
        correction = CorrectionRequest(
            **vars(request), summary=summary, weight=weight, is_last=is_last
        )
        corrected = self.federation.sum(correct_labels, correction)
        if not corrected:
            return state, {}
        metrics = {"relabelled": round(float(corrected.total.changed))}
        return replace(state, corrections=number, labels_changed=True), metrics

    def request(self, state: PlusState) -> TrainRequest:
        """Step 2."""
        plain = vars(super().request(state))
        return TrainRequest(**plain, class_shares=state.class_shares, probe_share=self._probe_share)

    def aggregate(self, state: PlusState, number: int, update: Summed[Any]) -> PlusState:
        """Step 3. BatchNorm's statistics take the plain mean."""
        mean = apply_mean_change(state.weights, update.total.change, float(update.total.weight))
        trained = {name: state.weights[name] for name in self.layout.parameters_in(mean)}
        stepped, velocity = nesterov_step(
            trained, mean, state.velocity, self.settings.server_rate, self.settings.server_momentum
        )
        return replace(state, weights=mean | stepped, velocity=velocity)

    def finish(self, state: PlusState) -> TrainingOutcome:
        """Score the rows once more for the audit, and choose the model's classifier."""
        state = replace(state, weights=super().finish(state).shared.weights)
        model = self._external_classifier(state)
        if not model:
            self.federation.fail("describe their classes")
        self._correct(state, model, is_last=True)
        weights = model.with_blend_in(self._classifier) if self._classifier else model.weights
        return TrainingOutcome(add_prefix("network", weights), ExternalModel(weights))

    def _external_classifier(self, state: PlusState) -> ExternalModel | None:
        """Steps 1a and 1b. Return None if too few sites answer."""
        if not self.settings.covariances:
            return ExternalModel(state.weights, class_shares=state.class_shares)
        model = self._aggregate_covariances(state, list(self.federation.sites))
        if not model:
            return None
        agreement = self.federation.sum(try_blends, ModelRequest(model=model))
        if not agreement:
            return None
        best = int(agreement.total.rows.argmax())
        return replace(model, discriminant_share=DISCRIMINANT_SHARES[best])

    def _aggregate_covariances(self, state: PlusState, sites: list[str]) -> ExternalModel | None:
        """Step 1a, with as many features as the rows of ``sites`` can hide."""
        width = self._safe_width(sites, state.copies)
        model = ExternalModel(state.weights, self._basis(state.weights, width))
        empty = PooledMoments.of(torch.zeros(0, width), torch.zeros(0, len(self.spec.classes)))
        shapes = {name: list(array.shape) for name, array in empty.to_arrays().items()}
        summed = self.federation.sum(sum_features, SumsRequest(model=model, shapes=shapes), sites)
        if not summed:
            return None
        answered = list(summed.sites)
        if self._safe_width(answered, state.copies) < width:  # no site may see that total
            return self._aggregate_covariances(state, answered)

        # Labels that are not in the sums count as they were given.
        all_counts = np.array(label_counts(self.federation.sites))
        other_counts = all_counts - self._summed_counts(answered).sum(0)
        shares = smoothed_shares(summed.total.moments["counts"].numpy() + other_counts)
        included = frozenset(answered)
        moments = summed.total.moments
        return replace(model, moments=moments, included=included, class_shares=shares.tolist())

    def _summed_counts(self, sites: list[str]) -> Array:
        """Return their labels by site and class, without those that are too rare to be sent."""
        counts = np.array([self.federation.sites[site].counts for site in sites])
        return np.asarray(counts * Limits.of(self.config).allows_sum(counts))

    def _safe_width(self, sites: list[str], copies: float) -> int:
        candidate_sets = [self.federation.sites[site].ambiguous for site in sites]
        site_rows = self._summed_counts(sites).sum(1) + candidate_sets
        hidden_rows = hiding.anonymity_set_size(site_rows.tolist()) / copies
        width = hiding.gram_width(hidden_rows, math.prod(self.spec.architecture.shape))
        return min(max(width, 1), self._feature_width)

    def _basis(self, weights: Tensors, width: int) -> Tensor | None:
        """Return the d × ``width`` directions to which the sums are narrowed, if they are."""
        if width >= self._feature_width:
            return None
        drawn = generator(self.config.seed, "basis").standard_normal((self._feature_width, width))
        random = torch.from_numpy(drawn).float()
        directions = weights[f"{self._classifier}.weight"] if self._classifier else random.T
        return leading_basis(directions, width, random)

    @cached_property
    def _classifier(self) -> str | None:
        """The name of the last layer. A network that comes whole names none."""
        network = Network(self.spec.architecture)
        if not isinstance(network.last_layer, nn.Linear):
            return None
        names = {layer: str(name) for name, layer in network.named_modules()}
        return names[network.last_layer]

    @cached_property
    def _feature_width(self) -> int:
        layer = Network(self.spec.architecture).last_layer
        return layer.in_features if isinstance(layer, nn.Linear) else len(self.spec.classes)

    @cached_property
    def _probe_share(self) -> float:
        if not (self.settings.corrector and self.settings.memory):
            return 0.0
        return plus.probe_share(sum(label_counts(self.federation.sites)))

    @cached_property
    def _label_shares(self) -> Array:
        return smoothed_shares(np.array(label_counts(self.federation.sites)))
