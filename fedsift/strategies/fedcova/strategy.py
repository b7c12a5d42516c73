"""FedCova (Zhong, Yuan and Zhang, arXiv 2603.04062): classes told apart by their covariances.

With z a row's features, m_j the rows of class j, and t = e / d:

    covariances   Σ_j = Σ_k Σ_{z of class j at site k} zzᵀ / m_j
    loss          `CodingRateLoss`, anchored on G_j ← 0.7 G_j + 0.3 Σ_j, from the untrained Σ_j
    classifier    score_j(z) = −(zᵀ(Σ_j + tI)^(−α) z)^(1/α)
    corrector     site k is judged by Σ_j^(−k) = (Σ_j − p Σ_j^k) / (1 − p), p its share of class j

An ordinary round is one exchange: a site sums its covariances under the encoder that it has just
received, and then trains that encoder. So a round's model is complete, and scored, one exchange
later. A correction adds an exchange, in which each site proposes new labels. The noisiest sites are
told to adopt theirs with the next request that they get.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from fedsift.client.cohorts import form_cohorts
from fedsift.client.trainers.exchanges import init_trainers, propagate, trainers_of
from fedsift.config.schema import Config
from fedsift.config.strategies import FedCovaSettings
from fedsift.core.federation import Summed
from fedsift.core.stats import DatasetInfo, label_counts
from fedsift.core.strategy import Metrics, Outcome, State, Strategy
from fedsift.core.tensors import Tensors
from fedsift.core.trainer import TrainerInputs
from fedsift.methods.averaging import apply_mean_change
from fedsift.methods.fedcova.covariance import Moments
from fedsift.methods.triangles import pack_triangles
from fedsift.models.networks.backbones import BACKBONES
from fedsift.models.spec import ModelSpec
from fedsift.strategies.fedcova import withheld
from fedsift.strategies.fedcova.corrector import Disagreement, accept, classifier_for, moved_anchors
from fedsift.strategies.fedcova.model import CovarianceModel, covariance_model
from fedsift.strategies.fedcova.tasks import (
    CorrectionRequest,
    CovarianceUpdate,
    MomentsRequest,
    class_moments,
    propose_labels,
    train,
)
from fedsift.strategies.participants import able_sites, sample, training_metrics

_LEAST_SAMPLE = 32  # rows of a class, at one site


@dataclass(frozen=True, kw_only=True)
class FedCovaState(State):
    trainer: TrainerInputs
    moments: Moments  # under the encoder of the round before
    anchors: Tensor  # G, C × d × d
    included: list[str] = field(default_factory=list)  # the sites whose rows are in the moments
    adopting: list[str] = field(default_factory=list)  # those yet to adopt their new labels
    labels_changed: bool = True  # since trainers last spread them across sites
    relabelled: int | None = None  # so far; None before the first correction


class FedCova(Strategy[FedCovaState]):
    """Aggregate class covariances, and let everybody else correct each site's labels."""

    config: Config
    spec: ModelSpec
    settings: FedCovaSettings
    tasks = (train, propose_labels, class_moments)
    state_type = FedCovaState
    model_type = CovarianceModel
    scored_late = True
    model_defaults: ClassVar[dict[str, dict[str, Any]]] = {
        "mlp": {"trainer.batch-size": 256},
        # With SGD, or with crops, the small CNN learns little from this loss in 40 rounds.
        "cnn": {
            "trainer.optimizer": "adam",
            "trainer.learning-rate": 0.004,
            "trainer.batch-size": 256,
            "trainer.epochs": 2,
            "trainer.augment": "flip",
        },
        "resnet18": {"trainer.batch-size": 625},  # as published
    }

    @classmethod
    def defaults(cls, config: Config, info: DatasetInfo) -> dict[str, Any]:
        """The published rule ignores how common a class is, which real tables cannot afford."""
        defaults: dict[str, Any] = {}
        is_uneven = max(info.counts) > 2 * min(info.counts)
        if is_uneven and config.data.is_table() and not (info.images or info.graph):
            defaults["strategy.classifier"] = "gaussian"
        max_dim = withheld.max_dim(config, info.sites)
        if max_dim < BACKBONES["resnet6" if info.images else "mlp"].dim:
            defaults["model.dim"] = max_dim
        return defaults

    def init(self, weights: Tensors) -> FedCovaState:
        trainer = init_trainers(self.federation, self.config)
        empty = self._no_moments
        return FedCovaState(weights=weights, trainer=trainer, moments=empty, anchors=empty.scatters)

    def round(self, state: FedCovaState, number: int) -> tuple[FedCovaState, Metrics]:
        if state.labels_changed:
            propagate(self.federation)
            state = replace(state, labels_changed=False)

        # 1. Each site sums its class covariances, and trains the encoder on the covariance loss.
        update = self._train_sites(state, number)
        metrics = training_metrics(update)
        if not (update and update.total.rows):
            return state, metrics

        # 2. The server aggregates the covariances, and moves the anchors towards them.
        state = self._with_moments(state, update)

        # 3. Now and then, the noisiest sites take labels from the external classifier.
        if self._is_correction_round(number):
            state, corrections = self._correct(state)
            metrics |= corrections

        # 4. The server averages the encoders. That comes last, as the moments are the old one's.
        weights = apply_mean_change(state.weights, update.total.change, update.total.rows)
        trainer = state.trainer.after(update.total.statistics)
        return replace(state, weights=weights, trainer=trainer), metrics

    def scored(self, state: FedCovaState, later: FedCovaState) -> tuple[Tensors | None, Metrics]:
        if later.moments is state.moments:  # the later round did not count
            return None, {}
        classifier = classifier_for(self.settings, later.moments)
        figures = {"orthogonality": classifier.orthogonality()}
        return covariance_model(state.weights, classifier), figures

    def relabelling(self, state: FedCovaState) -> list[str]:
        return state.adopting

    def finish(self, state: FedCovaState) -> Outcome:
        """Refresh the moments, from all sites and under the final encoder."""
        request = self._request(state, CovarianceModel(state.weights, self.settings))
        cohorts = self._cohorts(state, self.federation.sites)
        summed = self.federation.sum(class_moments, request, cohorts=cohorts)
        last = self._with_moments(state, summed or self.federation.fail("describe their classes"))
        model, metrics = self.scored(state, last)
        notes = withheld.notes_on_withheld(
            self.config, self.federation.sites, self.spec.classes, last.moments, self._coarse
        )
        return Outcome(model, self._external(last), notes + self._idle_note(last), metrics=metrics)

    def _train_sites(self, state: FedCovaState, number: int) -> Summed[CovarianceUpdate] | None:
        settings = self.settings
        sites = sample(self.config, able_sites(self.federation), number)
        model = CovarianceModel(
            state.weights, settings, pack_triangles(settings.anchor * state.anchors)
        )
        sampled_rows = None
        if any(trainer.infers_labels for trainer in trainers_of(self.federation).values()):
            model = replace(model, moments=state.moments.to_arrays())
        elif settings.sample and not self._is_correction_round(number):
            # The covariances then only anchor the loss, so a sample of each class will do.
            share = math.ceil(settings.sample * self.spec.architecture.dim / len(sites))
            sampled_rows = max(share, _LEAST_SAMPLE, self.config.privacy.least_rows)
        request = replace(self._request(state, model), sample=sampled_rows, trainer=state.trainer)
        cohorts = [] if state.trainer.totals else self._cohorts(state, sites)
        return self.federation.sum(train, request, sites, cohorts)

    def _is_correction_round(self, number: int) -> bool:
        is_due = number in self.settings.correction_rounds(self.config.rounds)
        return is_due and len(self.federation.sites) > 1

    def _correct(self, state: FedCovaState) -> tuple[FedCovaState, Metrics]:
        """Have all sites propose labels, and choose those that are to adopt theirs."""
        changes = accept(self.settings, list(self.federation.sites), partial(self._ask, state))
        metrics = {"correcting_sites": len(changes), "relabelled": sum(changes.values())}
        relabelled = (state.relabelled or 0) + metrics["relabelled"]
        return replace(state, adopting=list(changes), relabelled=relabelled), metrics

    def _request(self, state: FedCovaState, model: CovarianceModel) -> MomentsRequest:
        shapes = {name: list(t.shape) for name, t in self._no_moments.to_arrays().items()}
        return MomentsRequest(
            model=replace(model, coarse=self._coarse), shapes=shapes, adopting=state.adopting
        )

    def _with_moments(self, state: FedCovaState, summed: Summed[Any]) -> FedCovaState:
        # Under partial participation, a round may see no row of some class.
        moments = Moments.from_arrays(summed.total.moments).filled_from(state.moments)
        waiting = [site for site in state.adopting if site not in summed.sites]
        anchors = moved_anchors(self.settings, state.anchors, moments)
        state = replace(state, moments=moments, anchors=anchors, included=list(summed.sites))
        return replace(state, adopting=waiting, labels_changed=waiting != state.adopting)

    def _ask(
        self, state: FedCovaState, sites: list[str], external: bool
    ) -> dict[str, Disagreement]:
        model = self._external(state if external else replace(state, included=[]))
        request = CorrectionRequest(model=model, counts=label_counts(self.federation.sites))
        summed = self.federation.sum(propose_labels, request, sites, self._cohorts(state, sites))
        return {site: Disagreement(**own) for site, own in summed.sites.items()} if summed else {}

    def _cohorts(self, state: FedCovaState, sites: Iterable[str]) -> list[list[str]]:
        stats = {name: self.federation.sites[name] for name in sites}
        return form_cohorts(self.config, self.spec.architecture, state.weights, stats)

    def _external(self, state: FedCovaState) -> CovarianceModel:
        moments, included = state.moments.to_arrays(), frozenset(state.included)
        return CovarianceModel(state.weights, self.settings, None, moments, included, self._coarse)

    def _idle_note(self, state: FedCovaState) -> list[str]:
        """Scores differ by d / e at most, and by far less while the classes share directions."""
        settings, dim = self.settings, self.spec.architecture.dim
        if state.relabelled != 0 or not settings.temperature:
            return []
        return [
            "The corrector changed no label. If there are wrong ones, "
            f"strategy.temperature={settings.temperature:g} may leave every class "
            f"below strategy.threshold={settings.threshold:g}. The published 10 needs "
            f"model.dim=128 (here {dim}) and classes that are nearly orthogonal. Unset, it is "
            "calibrated."
        ]

    @cached_property
    def _coarse(self) -> list[int]:
        dim = self.spec.architecture.dim
        return withheld.coarse_classes(self.config, self.federation.sites, dim)

    @cached_property
    def _no_moments(self) -> Moments:
        classes, dim = self.spec.architecture.classes, self.spec.architecture.dim
        return Moments.of(torch.zeros(0, dim), torch.zeros(0, classes), self.settings.means)
