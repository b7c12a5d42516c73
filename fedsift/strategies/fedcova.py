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
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor

from fedsift.client.cohorts import cohort_outputs, form_cohorts, train_cohort
from fedsift.client.context import TaskContext
from fedsift.client.trainers.exchanges import init_trainers, propagate, trainers_of
from fedsift.client.training import (
    ModelRequest,
    SharedModel,
    Update,
    infer_labels,
    local_update,
)
from fedsift.config.schema import Config
from fedsift.config.strategies import FedCovaSettings
from fedsift.core.errors import some
from fedsift.core.federation import Summed
from fedsift.core.site import PROPOSED
from fedsift.core.stats import DatasetInfo, SiteStats, label_counts
from fedsift.core.strategy import Metrics, Outcome, State, Strategy
from fedsift.core.task import ROUNDING, Check, Like, Shapes, indefinite, task
from fedsift.core.tensors import Tensors
from fedsift.core.trainer import TrainerInputs
from fedsift.methods import covariance
from fedsift.methods.averaging import apply_mean_change
from fedsift.methods.covariance import EMPTY, Moments, packed, unpacked
from fedsift.methods.hiding import hidden_rows
from fedsift.models.backbones import BACKBONES
from fedsift.models.network import infer
from fedsift.models.spec import ModelSpec
from fedsift.strategies.corrector import (
    Disagreement,
    accept,
    classifier_for,
    moved_anchors,
    propose,
)
from fedsift.strategies.covariance_model import CovarianceModel, covariance_model, sent_memberships
from fedsift.strategies.participants import able_sites, sample, training_metrics

_LEAST_SAMPLE = 32  # rows of a class, at one site
_LEAST_DIM = 8  # to which masks narrow the features
_MUCH_WITHHELD = 0.1  # the share of the labels at which a note says so


# At each site


@dataclass(frozen=True, kw_only=True)
class MomentsRequest(ModelRequest):
    shapes: Shapes
    adopting: list[str]  # the sites that are to adopt their proposed labels first
    sample: int | None = None  # the most rows of a class to sum over

    @cached_property
    def told(self) -> set[str]:
        return set(self.adopting)


def _impossible(moments: Tensors, rows: float) -> str | None:
    """Features have unit length, so a class's Σ zzᵀ has a trace of its count at most."""
    counts, scatters = moments["counts"], unpacked(moments["triangles"])
    slack = ROUNDING * (counts.sum() + 100)
    if (counts < 0).any() or counts.sum() > rows + slack:
        return "has a negative count, or more rows than the site"
    if (scatters.diagonal(dim1=1, dim2=2).sum(1) > counts + slack).any():
        return "is too large for its counts"
    return indefinite(scatters, rows)


@dataclass(frozen=True, kw_only=True)
class ClassMoments:
    """For each class, its count and the lower triangle of Σ zzᵀ; with strategy.means, also Σ z."""

    moments: Annotated[Tensors, Like("shapes"), Check(_impossible)]


@dataclass(frozen=True, kw_only=True)
class CovarianceUpdate(Update, ClassMoments):
    """The change to the encoder times the rows that trained; the moments of `class_moments`."""


def _adopt_if_told(context: TaskContext, request: MomentsRequest) -> None:
    if context.site.name in request.told:
        context.site.relabel(context.site.state[PROPOSED])


def _summed_weights(context: TaskContext, request: MomentsRequest) -> Tensor:
    sent = sent_memberships(context)
    if not request.sample or sent.numpy().sum(0).max() <= request.sample:
        return sent
    return covariance.thinned(sent, request.sample, context.site.rng("sample"))


def _training_features(
    context: TaskContext, model: SharedModel, chosen: Tensor | None = None
) -> Tensor:
    """Return the features of all rows, or of those that a mask has ``chosen``.

    Images are augmented, as in the authors' code. Each task of a round gets the same draw, so
    that the corrector takes out of the total just what the site has put in.
    """
    device = context.config.device
    weights = model.weights_on(device)
    rows = context.site.rows_on(device)
    if chosen is not None:
        rows = rows[chosen]
    if context.config.trainer.augment != "none":
        return context.augmented_outputs(weights, rows)
    return context.outputs(weights) if chosen is None else infer(context.network(weights), rows)


def _training_moments(context: TaskContext, request: MomentsRequest) -> Tensors:
    model = request.model
    assert isinstance(model, CovarianceModel)
    sent = _summed_weights(context, request)
    chosen = sent.any(1)
    if request.sample and chosen.any() and not chosen.all():
        return model.sent(_training_features(context, model, chosen), sent[chosen]).to_arrays()
    return model.sent(_training_features(context, model), sent).to_arrays()


def _cohort_moments(contexts: list[TaskContext], request: MomentsRequest) -> Tensors:
    for context in contexts:
        _adopt_if_told(context, request)
    model = request.model
    assert isinstance(model, CovarianceModel)
    features = cohort_outputs(contexts, model.weights)
    sent = [_summed_weights(context, request) for context in contexts]
    if not model.coarse:
        return model.sent(torch.cat(features), torch.cat(sent)).to_arrays()
    each = [model.sent(*own).to_arrays() for own in zip(features, sent, strict=True)]
    return {name: torch.stack([own[name] for own in each]).sum(0) for name in each[0]}


@task
def train(context: TaskContext, request: MomentsRequest) -> CovarianceUpdate:
    _adopt_if_told(context, request)
    infer_labels(context, request.model)
    moments = _training_moments(context, request)
    return CovarianceUpdate(moments=moments, **vars(local_update(context, request)))


@train.for_cohorts
def _train_together(contexts: list[TaskContext], request: MomentsRequest) -> list[CovarianceUpdate]:
    def losses(features: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
        return request.model.head_loss(features, targets * shares[..., None])

    moments = _cohort_moments(contexts, request)
    trained = train_cohort(contexts, request.model.weights, losses)
    return [CovarianceUpdate(moments=moments, **own) for own in trained]


@task
def class_moments(context: TaskContext, request: MomentsRequest) -> ClassMoments:
    """Sum over the rows as they are, since the final model and the audit take them so."""
    _adopt_if_told(context, request)
    model = request.model
    assert isinstance(model, CovarianceModel)
    moments = model.sent(context.outputs(model.weights), sent_memberships(context))
    return ClassMoments(moments=moments.to_arrays())


@class_moments.for_cohorts
def _describe_together(contexts: list[TaskContext], request: MomentsRequest) -> list[ClassMoments]:
    return [ClassMoments(moments=_cohort_moments(contexts, request))] * len(contexts)


@dataclass(frozen=True, kw_only=True)
class CorrectionRequest(ModelRequest):
    counts: list[int]  # the federation's given labels, by class


def _proposal(context: TaskContext, request: CorrectionRequest, features: Tensor) -> Disagreement:
    assert isinstance(request.model, CovarianceModel)
    site, scores = context.site, request.model.scores_of(context, features)
    fixed = None if site.fixed is None else torch.tensor(site.fixed)
    proposed, answer = propose(
        context.settings, scores, site.labels, site.given, request.counts, fixed
    )
    if answer.changes:  # no other site is told to adopt them
        site.store({PROPOSED: proposed.clone()})
    return answer


@task
def propose_labels(context: TaskContext, request: CorrectionRequest) -> Disagreement:
    return _proposal(context, request, _training_features(context, request.model))


@propose_labels.for_cohorts
def _propose_together(
    contexts: list[TaskContext], request: CorrectionRequest
) -> list[Disagreement]:
    features = cohort_outputs(contexts, request.model.weights)
    return [_proposal(c, request, own) for c, own in zip(contexts, features, strict=True)]


# On the server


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
    state_type, model_type, scored_late = FedCovaState, CovarianceModel, True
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
        uneven, defaults = max(info.counts) > 2 * min(info.counts), dict[str, Any]()
        if uneven and config.data.is_table() and not (info.images or info.graph):
            defaults["strategy.classifier"] = "gaussian"
        if config.privacy.level == "masked":  # fewer features cost less than coarse classes
            hidden = _hidden_by_class(config, info.sites)
            enough = min((rows for rows in hidden if rows > _LEAST_DIM), default=0)
            dim = max(math.ceil(enough) - 1, _LEAST_DIM, len(hidden))
            if dim < BACKBONES["cnn" if info.images else "mlp"].dim:
                defaults["model.dim"] = dim
        return defaults

    def init(self, weights: Tensors) -> FedCovaState:
        trainer, none = init_trainers(self.federation, self.config), self._no_moments
        return FedCovaState(weights=weights, trainer=trainer, moments=none, anchors=none.scatters)

    def round(self, state: FedCovaState, number: int) -> tuple[FedCovaState, Metrics]:
        federation, settings = self.federation, self.settings
        sites = sample(self.config, able_sites(federation), number)
        due = number in settings.correction_rounds(self.config.rounds) and len(federation.sites) > 1
        if state.labels_changed:
            propagate(federation)
            state = replace(state, labels_changed=False)

        model = CovarianceModel(state.weights, settings, packed(settings.anchor * state.anchors))
        request = self._request(state, model)
        if any(trainer.infers_labels for trainer in trainers_of(federation).values()):
            request = self._request(state, replace(model, moments=state.moments.to_arrays()))
        elif settings.sample and not due:  # then the covariances only anchor the loss
            share = math.ceil(settings.sample * self.spec.architecture.dim / len(sites))
            most = max(share, _LEAST_SAMPLE, self.config.privacy.least_rows)
            request = replace(request, sample=most)
        request = replace(request, trainer=state.trainer)
        cohorts = [] if state.trainer.totals else self._cohorts(state, sites)
        update = federation.sum(train, request, sites, cohorts)
        metrics = training_metrics(update)
        if not (update and update.total.rows):
            return state, metrics
        state = self._with_moments(state, update)

        if due:  # before the new encoder is taken, as the moments belong to the old one
            changes = accept(settings, list(federation.sites), partial(self._ask, state))
            metrics |= {"correcting_sites": len(changes), "relabelled": sum(changes.values())}
            relabelled = (state.relabelled or 0) + metrics["relabelled"]
            state = replace(state, adopting=list(changes), relabelled=relabelled)
        total = update.total
        weights = apply_mean_change(state.weights, total.change, total.rows)
        trainer = state.trainer.after(total.statistics)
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
        notes = self._notes(last.moments) + self._idle_note(last)
        return Outcome(model, self._external(last), notes, metrics=metrics)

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

    def _notes(self, moments: Moments) -> list[str]:
        least, sites, notes = self.config.privacy.least_rows, self.federation.sites, []
        totals = label_counts(sites)
        withheld = sum(n for site in sites.values() for n in site.counts if n < least)
        if withheld > _MUCH_WITHHELD * sum(totals):
            notes.append(
                f"{withheld / sum(totals):.0%} of the labels are of classes with fewer than "
                f"{least} rows at their site, whose covariances are withheld. "
                "privacy.least-rows=1 may be more accurate, but gives those rows' features away."
            )
        counts = zip(self.spec.classes, totals, moments.counts, strict=True)
        if unseen := [repr(name) for name, given, sent in counts if given and sent <= EMPTY]:
            notes.append(f"Never predicted, as every site withholds them: {some(unseen)}.")
        if coarse := [repr(self.spec.classes[j]) for j in self._coarse]:
            notes.append(
                "Too few rows hide each other for a covariance, so privacy.level=masked describes "
                f"these classes by their means: {some(coarse)}."
            )
        return notes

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
        """Under masks, the classes that have no more rows to hide in than there are features."""
        if self.config.privacy.level != "masked":
            return []
        hidden = _hidden_by_class(self.config, self.federation.sites)
        return [j for j, rows in enumerate(hidden) if rows <= self.spec.architecture.dim]

    @cached_property
    def _no_moments(self) -> Moments:
        classes, dim = self.spec.architecture.classes, self.spec.architecture.dim
        return Moments.of(torch.zeros(0, dim), torch.zeros(0, classes), self.settings.means)


def _hidden_by_class(config: Config, sites: Mapping[str, SiteStats]) -> list[float]:
    """Return about how many rows hide each other in each class's sums, in a round."""
    spread = [[n + s.ambiguous / len(s.counts) for n in s.counts] for s in sites.values()]
    sent = (
        [n for n in rows if n >= config.privacy.least_rows] for rows in zip(*spread, strict=True)
    )
    return [config.sites.fraction * hidden_rows(rows) for rows in sent]
