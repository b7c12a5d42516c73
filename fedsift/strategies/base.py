"""The two halves of a strategy: `Strategy` runs on the server, and `Role` at every site."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy as FlowerStrategy
from torch import Tensor

from fedsift.config.registry import TRAINERS
from fedsift.config.schema import Config
from fedsift.data.traits import Traits
from fedsift.errors import RunError
from fedsift.messages.courier import Courier
from fedsift.messages.records import Answer, Reply, Request
from fedsift.methods.neighbours import Array
from fedsift.models.card import ModelCard
from fedsift.models.network import State, infer, part, under
from fedsift.seeds import generator
from fedsift.strategies.auditing import audit_site
from fedsift.strategies.candidate_sets import SharedSets, list_sets
from fedsift.strategies.judge_role import JudgeRole
from fedsift.strategies.relay import relay_step

if TYPE_CHECKING:
    from fedsift.client.site import Site


TRAINED = ("rows", "loss")  # the figures of a site that has trained


class Role:
    """What sites do for one request. A request's task names a method that takes a site."""

    tasks: ClassVar[tuple[str, ...]] = ("train", "consult", "audit", "relay", "list_sets")
    has_priors: ClassVar[bool] = True  # whether `scores` favours the common classes

    def __init__(self, config: Config, request: Request) -> None:
        self.config = config
        self.request = request
        self.weights = part("network", request.arrays)

    def train(self, site: Site) -> Answer:
        raise NotImplementedError

    def scores(self, site: Site) -> Tensor:
        """Return the n × C class scores by which the site's labels are judged."""
        return site.outputs(self.weights_for(site))

    def weights_for(self, site: Site) -> State:
        return self.weights

    def class_counts(self, site: Site) -> list[int] | None:
        """Return the federation's given labels by class, unless the site is on its own."""
        return self.request.options.get("counts")

    def opinion(self, site: Site) -> Array:
        """Return the model's n × C probabilities, for a trainer that infers labels."""
        return self.scores(site).softmax(1).numpy()

    def classify(self, site: Site, rows: Tensor) -> Tensor:
        """Return the class scores of rows that took no part in training."""
        return infer(site.network(self.weights_for(site)), rows)

    @cached_property
    def judge_role(self) -> JudgeRole:
        return JudgeRole(self.config, self.request)

    def consult(self, site: Site) -> Answer:
        return self.judge_role.serve(site)

    def audit(self, site: Site) -> Answer:
        return Answer(figures=audit_site(site, self))

    def relay(self, site: Site) -> Answer:
        return relay_step(site, self)

    def list_sets(self, site: Site) -> Answer:
        return list_sets(site, self.config)


class Strategy(FlowerStrategy):
    """A Flower strategy that addresses sites, through a `Courier`, rather than nodes.

    A subclass supplies ``configure_train`` and ``aggregate_train``. The arrays that pass
    through them are the network's state.
    """

    role: ClassVar[type[Role]]
    defaults: ClassVar[dict[str, dict[str, Any]]] = {}  # by model: keys whose defaults differ
    apart: ClassVar[bool] = False  # whether the server holds each site's network, not their sum
    reference: ClassVar[Literal["clean", "pooled"] | None] = None  # see `sim.references`
    memory: ClassVar[tuple[str, ...]] = ("finished", "sets")  # see `memories`

    def __init__(self, config: Config, card: ModelCard, courier: Courier) -> None:
        self.config = config
        self.card = card
        self.courier = courier
        self.sets = SharedSets()
        self.finished = False  # set to end the run before its last round

    @classmethod
    def memories(cls) -> list[str]:
        """Return the attributes that last from round to round, which checkpoints therefore hold.

        Each class names its own in ``memory``. Dots reach into an attribute.
        """
        return [path for base in cls.__mro__ for path in vars(base).get("memory", ())]

    @classmethod
    def suit(cls, config: Config, traits: Traits) -> dict[str, Any]:
        """Return more keys whose defaults differ, on such data."""
        return {}

    @classmethod
    def check(cls, config: Config, traits: Traits) -> None:
        """Raise `InputError` if it cannot run with these settings, on such data."""

    def able(self) -> list[str]:
        """Return the sites that have something to learn from."""
        return list(self._able)

    @cached_property
    def _able(self) -> list[str]:
        members = self.courier.members.items()
        return sorted(n for n, m in members if m.labelled or not TRAINERS[m.trainer].needs_labels)

    def participants(self, round: int) -> list[str]:
        """Draw the sites that train in a round."""
        able = self.able()
        return [able[place] for place in drawn(self.config, len(able), round)]

    def class_counts(self) -> list[int]:
        """Return how many rows of the whole federation are given each class."""
        counts = (member.counts for member in self.courier.members.values())
        return [sum(column) for column in zip(*counts, strict=True)]

    def kept(self, weights: State) -> State:
        """Return the weights that the run ends with, given the last round's."""
        return weights

    def model(self, weights: State) -> State | None:
        """Return the state of the `Model` that predicts, or None if sites share no model."""
        return under("network", weights)

    def guarantee(self) -> dict[str, Any]:
        """Return what result.json says of differential privacy."""
        return {}

    def notes(self) -> list[str]:
        """Return what the user should know of the final model."""
        return []

    def audit_request(self, weights: State) -> Request:
        """Return the request that has sites audit their labels, after the last round."""
        options = {"counts": self.class_counts()}
        return Request("audit", self.config.rounds, under("network", weights), options)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return []

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return None

    def summary(self) -> None:
        logging.getLogger("flwr").info("\t└──> %s", self.config.strategy)


def drawn(config: Config, sites: int, round: int) -> list[int]:
    """Return the places, among this many sites, of those that train in a round."""
    count = max(1, int(config.sites.fraction * sites + 0.5))
    order = generator(config.seed, "participants", round=round).permutation(sites)
    return sorted(order[:count].tolist())


def training_metrics(reply: Reply) -> MetricRecord:
    """Return how many sites and rows trained in a round, and their mean loss."""
    rows = sum(figures["rows"] for figures in reply.figures.values())
    metrics = MetricRecord({"sites": len(reply.figures), "rows": rows})
    if rows:
        metrics["loss"] = sum(f["loss"] * f["rows"] for f in reply.figures.values()) / rows
    return metrics


def require_answers(
    courier: Courier, request: Request, purpose: str, sites: list[str] | None = None
) -> Reply:
    """Make an exchange that the run cannot do without."""
    if not (reply := courier.exchange(request, sites)).figures:
        raise RunError(f"The sites could not {purpose}. {courier.last_trouble()}")
    return reply
