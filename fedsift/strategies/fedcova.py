"""FedCova (Zhong, Yuan and Zhang, arXiv 2603.04062): classes told apart by their covariances.

An ordinary round is one exchange. Each site sums its class moments under the encoder that it
has just received, and then trains that encoder. A correction round adds Flower's evaluate
exchange: each site is judged by everybody else's moments and prepares new labels. The noisiest
sites are told to adopt theirs with the next request that they get.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, cast

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from torch import Tensor

from fedsift.config.registry import TRAINERS
from fedsift.config.schema import Config
from fedsift.config.strategies import FedCovaSettings
from fedsift.data.evidence import NO_LABEL
from fedsift.data.traits import Traits
from fedsift.errors import some
from fedsift.messages.courier import Courier
from fedsift.messages.records import Answer, Reply, Request, shapes_of
from fedsift.methods.audit import unverifiable
from fedsift.methods.corrector import corrected, noisiest
from fedsift.methods.covariance import EMPTY, CovarianceClassifier, Moments, thinned
from fedsift.methods.neighbours import Array
from fedsift.methods.noise_model import as_probabilities, fit_noise_model, is_proven
from fedsift.methods.triangles import packed
from fedsift.methods.withholding import without_rare
from fedsift.models.card import ModelCard
from fedsift.models.network import State, infer, part, state_of, under
from fedsift.strategies.base import require_answers
from fedsift.strategies.fedavg import FedAvg, FedAvgRole

if TYPE_CHECKING:
    from fedsift.client.site import Site

_LEAST_SAMPLE = 32  # rows of a class, at one site
_MUCH_WITHHELD = 0.1  # the share of the labels at which a note says so


def fitted(settings: FedCovaSettings, moments: Moments) -> CovarianceClassifier:
    ridge = settings.ridge(moments.scatters.shape[-1])
    return CovarianceClassifier.fit(moments, ridge, settings.classifier, settings.alpha)


class FedCovaRole(FedAvgRole):
    tasks: ClassVar[tuple[str, ...]] = (*FedAvgRole.tasks, "describe", "judge")
    has_priors = False  # even the Gaussian rule's count for little beside its distances

    @cached_property
    def settings(self) -> FedCovaSettings:
        return cast(FedCovaSettings, self.config.strategy)

    @cached_property
    def moments(self) -> Moments:
        """The federation's."""
        return Moments.from_arrays(part("moments", self.request.arrays))

    @cached_property
    def classifier(self) -> CovarianceClassifier:
        return fitted(self.settings, self.moments)

    @cached_property
    def included(self) -> frozenset[str]:
        """The sites whose rows are in those moments."""
        return frozenset(self.request.options.get("included", ()))

    def describe(self, site: Site) -> Answer:
        """Return the site's class moments, after adopting its new labels if it is told to."""
        if site.name in self.request.options["adopt"]:
            site.relabel(site.state["proposed"])
        if self.request.task == "train":
            site.infer_labels(self)
        return Answer(under("moments", self._sampled_moments(site).to_arrays()))

    def train(self, site: Site) -> Answer:
        moments = self.describe(site).sums
        trained = self.trained(site, {})
        return Answer(trained.sums | moments, trained.figures)

    def scores(self, site: Site) -> Tensor:
        """Score single labels with the external classifier, to which they added nothing.

        Other rows get the whole federation's. Every site has some weight on its false candidates,
        so without this site, a class that it alone truly holds would be described by those.
        """
        features, moments = site.outputs(self.weights), self.moments
        if (moments.counts <= EMPTY).any():  # every site withholds some class, or lacks it
            moments = moments.filled_from(
                Moments.of(features, site.memberships, self.settings.means)
            )
        single = site.labels != NO_LABEL
        scores = torch.empty(len(features), len(moments.counts))
        # A site that withholds all its classes has nothing to take out, and needs no refit.
        external = single & (site.name in self.included and bool(self._told(site).any()))
        if external.any():
            others = moments.without(self.told_moments(site, features))
            scores[external] = fitted(self.settings, others)(features[external])
        if not external.all():
            whole = self.classifier if moments is self.moments else fitted(self.settings, moments)
            scores[~external] = whole(features[~external])
        return scores

    def classify(self, site: Site, rows: Tensor) -> Tensor:
        scores: Tensor = self.classifier(super().classify(site, rows))
        return scores

    def opinion(self, site: Site) -> Array:
        return as_probabilities(self.scores(site)).numpy()

    def judge(self, site: Site) -> Answer:
        """Prepare new labels, and say how often everybody else disagrees with the current ones."""
        settings, labels = self.settings, site.labels
        judged = (labels != NO_LABEL) & ~unverifiable(site.given, self.request.options["counts"])
        if not judged.any():
            return Answer()
        scores = self.scores(site)
        # Fitted to the given labels: the corrected ones agree with the classifier by design.
        noise = fit_noise_model(scores, site.given)
        eligible = judged
        if settings.guard:
            trust = noise.posterior(scores, site.given)[torch.arange(len(labels)), site.given]
            eligible = judged & ((trust < 0.5) | (labels != site.given))
        if site.fixed is not None:
            eligible = eligible & ~torch.tensor(site.fixed)
        probabilities = (scores / (settings.temperature or noise.temperature)).softmax(1)
        proposed = corrected(
            labels, probabilities, eligible, settings.threshold, settings.correct_rows
        )
        site.remember({"proposed": proposed})
        disagreement = (scores.argmax(1) != labels)[judged].double().mean()
        return Answer(figures={"disagreement": float(disagreement), "agreement": noise.agreement})

    def told_moments(self, site: Site, features: Tensor) -> Moments:
        """Return the site's moments, as far as it tells them."""
        return Moments.of(features, self._told(site), self.settings.means)

    def _told(self, site: Site) -> Tensor:
        return without_rare(site.memberships, self.config.privacy.least_rows)

    def _sampled_moments(self, site: Site) -> Moments:
        """Return `told_moments`, from a sample of each class if the request allows one."""
        if most := self.request.options.get("sample"):
            told = thinned(self._told(site), most, site.rng("sample"))
            if (chosen := told.any(1)).any() and not chosen.all():
                features = infer(site.network(self.weights), site.placed_rows[chosen])
                return Moments.of(features, told[chosen], self.settings.means)
        return self.told_moments(site, site.outputs(self.weights))


class FedCova(FedAvg):
    """Aggregate class covariances, and let everybody else correct each site's labels."""

    role: ClassVar[type[FedAvgRole]] = FedCovaRole
    memory: ClassVar[tuple[str, ...]] = ("moments", "included", "anchors", "adopting")
    defaults: ClassVar[dict[str, dict[str, Any]]] = {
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

    def __init__(self, config: Config, card: ModelCard, courier: Courier) -> None:
        super().__init__(config, card, courier)
        self.settings = cast(FedCovaSettings, config.strategy)
        classes, dim = card.architecture.classes, card.architecture.dim
        self.moments = Moments.of(torch.zeros(0, dim), torch.zeros(0, classes), self.settings.means)
        self.included: list[str] = []  # the sites whose rows are in those moments
        self.anchors = torch.zeros(classes, dim, dim)  # G, their moving average
        self.adopting: set[str] = set()  # sites that have yet to adopt their new labels

    @classmethod
    def suit(cls, config: Config, traits: Traits) -> dict[str, Any]:
        """The published rule ignores how common a class is, which real tables cannot afford."""
        uneven = max(traits.counts) > 2 * min(traits.counts)
        own = config.data.is_table() and not (traits.images or traits.graph)
        return {"strategy.classifier": "gaussian"} if own and uneven else {}

    def train_request(self, round: int, weights: State) -> Request:
        plain = super().train_request(round, weights)
        arrays = plain.arrays | self.anchor_arrays()
        ridge = self.settings.ridge(self.card.architecture.dim)
        options = {"adopt": sorted(self.adopting), "tolerance": ridge}
        if self._labels_are_inferred:
            arrays |= self.moment_arrays()
        elif self.settings.sample and not self._corrects(round):  # they only anchor the loss
            share = (
                self.settings.sample * self.card.architecture.dim / len(self.participants(round))
            )
            options["sample"] = max(math.ceil(share), _LEAST_SAMPLE, self.config.privacy.least_rows)
        expects = plain.expects | shapes_of(self.moment_arrays())
        return replace(plain, arrays=arrays, options=options, expects=expects)

    def absorb(self, reply: Reply) -> None:
        summed = Moments.from_arrays(part("moments", reply.sums))
        # Under partial participation, a round may see no row of some class.
        self.moments = summed.filled_from(self.moments)
        self.included = list(reply.figures)
        self.labels_changed = bool(self.adopting & reply.figures.keys())
        self.adopting -= reply.figures.keys()
        keep = self.settings.anchor_momentum
        self.anchors = keep * self.anchors + (1 - keep) * self.moments.covariances()

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if not self._corrects(server_round):
            return []
        # The moments belong to the encoder that this round sent out, not to the new one.
        request = self._external_request("judge", server_round, self.sent)
        return self.courier.ask(request, list(self.courier.members), "evaluate")

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        if not self._corrects(server_round):
            return None
        answers = self.courier.collect(replies).figures.items()
        judged = {site: f for site, f in answers if f.keys() >= {"agreement", "disagreement"}}
        if self.settings.guard and not is_proven(f["agreement"] for f in judged.values()):
            judged = {}
        disagreement = {site: figures["disagreement"] for site, figures in judged.items()}
        self.adopting = set(noisiest(disagreement, self.settings.correct_sites))
        return MetricRecord({"correcting_sites": len(self.adopting)})

    def model(self, weights: State) -> State:
        classifier = state_of(fitted(self.settings, self.moments))
        return under("network", weights) | under("classifier", classifier)

    def notes(self) -> list[str]:
        least, totals, notes = self.config.privacy.least_rows, self.class_counts(), []
        withheld = sum(n for m in self.courier.members.values() for n in m.counts if n < least)
        if withheld > _MUCH_WITHHELD * sum(totals):
            notes.append(
                f"{withheld / sum(totals):.0%} of the labels are of classes with fewer than "
                f"{least} rows at their site, whose covariances are withheld. "
                "privacy.least-rows=1 may be more accurate, but gives those rows' features away."
            )
        counts = zip(self.card.classes, totals, self.moments.counts, strict=True)
        if unseen := [repr(name) for name, given, told in counts if given and told <= EMPTY]:
            notes.append(f"Never predicted, as every site withholds them: {some(unseen)}.")
        return notes

    def audit_request(self, weights: State) -> Request:
        """Refresh the moments first, from all sites and under the final encoder."""
        request = Request(
            "describe",
            self.config.rounds,
            under("network", weights),
            {"adopt": sorted(self.adopting)},
            shapes_of(self.moment_arrays()),
        )
        self.absorb(require_answers(self.courier, request, "describe their classes"))
        return self._external_request("audit", self.config.rounds, weights)

    def _corrects(self, round: int) -> bool:
        due = round in self.settings.correction_rounds(self.config.rounds)
        return due and len(self.courier.members) > 1

    def _external_request(self, task: str, round: int, weights: State) -> Request:
        options = {"included": self.included, "counts": self.class_counts()}
        return Request(task, round, under("network", weights) | self.moment_arrays(), options)

    def moment_arrays(self) -> State:
        return under("moments", self.moments.to_arrays())

    def anchor_arrays(self) -> State:
        return {"anchors": packed(self.settings.anchor * self.anchors)}

    @cached_property
    def _labels_are_inferred(self) -> bool:
        return any(TRAINERS[m.trainer].infers_labels for m in self.courier.members.values())
