"""A deployed site: it answers the server's questions, and trains as a `Node` of one site."""

import logging
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fedsift.client.node import Node
from fedsift.config.parse import parse
from fedsift.config.sources import gather
from fedsift.data.digests import data_digests
from fedsift.data.traits import Member
from fedsift.errors import InputError, StoreError
from fedsift.messages.checks import Unsound
from fedsift.messages.link import ROLL_CALL
from fedsift.messages.records import Order, Reply, Request
from fedsift.remote.holding import Holding
from fedsift.remote.terms import REFUSED, Document, Marks, Matrix, Terms
from fedsift.schema.summaries import Question
from fedsift.sim.encoding import sizes_at, summary_at
from fedsift.sim.scoring import audit_figures, confusion, label_figures
from fedsift.store.claim import join_run
from fedsift.store.names import folder_names
from fedsift.store.site_folder import SiteFolder
from fedsift.strategies.choice import trainer_for

QUESTIONS = ("header", "matrix", "columns", "summary", "sizes", "census", "join", "score")

log = logging.getLogger(__name__)


class Refusal(InputError):
    """Its message holds nothing of the site's rows, so the server may see it."""


class Host:
    """``node_config`` has the ``site``, its ``data`` and its ``folder``.

    Under ``require.``, it may have settings without which the site takes part in no run.
    """

    def __init__(self, node_config: Mapping[str, Any]) -> None:
        self._name, self._data = str(node_config["site"]), str(node_config["data"])
        self._folder = Path(node_config["folder"])
        self._required = gather(
            {k.removeprefix("require."): v for k, v in node_config.items() if "require." in k}
        )
        self._run: _Run | None = None

    def serve(self, order: Order) -> Reply:
        request = order.request
        if request.task == ROLL_CALL:
            return Reply({}, {self._name: {}}, {})
        try:
            run = self._run_for(Terms.model_validate_json(order.brief))
            if request.task not in QUESTIONS:
                return run.node.serve(order)
            if run.holding.config.privacy.epsilon and request.task != "join":
                raise Refusal("under privacy.epsilon, it answers no question.")
            answer: BaseModel = getattr(run, request.task)(request)
            return Reply({}, {self._name: answer.model_dump(mode="json")}, {})
        except Exception as error:
            self._run = None  # so that a mended file is read again
            return Reply({}, {}, {self._name: _explain(error)})
        finally:
            for note in self._run.holding.new_notes() if self._run else ():
                log.info("Note: %s", note)

    def _run_for(self, terms: Terms) -> "_Run":
        if not self._run or self._run.holding.terms.id != terms.id:
            _check_required(terms.given, self._required)
            folder = self._folder / "runs" / folder_names([terms.run])[terms.run]
            holding = Holding(self._name, self._data, self._folder, terms)
            self._run = _Run(holding, folder, self._required)
        self._run.holding.terms = terms
        return self._run


class _Run:
    """A site's part in one run. Its public methods are the `QUESTIONS`."""

    def __init__(self, holding: Holding, folder: Path, required: dict[str, Any]) -> None:
        self.holding = holding
        self._folder = SiteFolder(folder)
        self._required = required

    @cached_property
    def node(self) -> Node:
        holding, terms = self.holding, self.holding.terms
        assert terms.card
        _check_required(terms.settings, self._required)
        sites, data = holding.population.sites, holding.config.data
        ours, theirs = (each and each.sha256 for each in (holding.frozen, terms.card.backbone))
        if ours != theirs:
            raise Refusal("its copy of model.backbone is not the server's.")
        digests = data_digests(data.model_copy(update={"test": None}), sites)
        try:
            join_run(self._folder.path, terms.id, digests)
        except InputError as error:
            raise Refusal(error) from None
        config = parse(terms.settings | {"device": holding.config.device})
        return Node(config, terms.card, sites, lambda name: self._folder, _explain)

    def header(self, request: Request) -> BaseModel:
        return self.holding.table.header

    def matrix(self, request: Request) -> BaseModel:
        arrays = self.holding.arrays
        return Matrix(width=arrays.features.shape[1], classes=arrays.classes)

    def columns(self, request: Request) -> BaseModel:
        return self.holding.columns()

    def summary(self, request: Request) -> BaseModel:
        question = Question.model_validate(request.options)
        if not {*question.look, *question.measure} <= set(self.holding.cells.columns):
            raise Refusal("it is asked about a column that is no feature.")
        return summary_at(self.holding.bare, self.holding.rows, question)

    def sizes(self, request: Request) -> BaseModel:
        return sizes_at(self.holding.bare, self.holding.rows)

    def census(self, request: Request) -> BaseModel:
        site = self.holding.population.sites[self.holding.name]
        return Member.of(site, trainer_for(self.holding.config, site))

    def join(self, request: Request) -> BaseModel:
        assert self.node
        return Document()

    def score(self, request: Request) -> BaseModel:
        holding, card = self.holding, self.node.card
        scorer = holding.population.scorer(holding.pool, card, holding.config)
        predictions = scorer.predictions(request.arrays, lambda name: self._folder)
        marks = Marks(confusion=confusion(*predictions, len(card.classes)).tolist())
        if scorer.truths:
            outcome = scorer.outcome(lambda name: self._folder, holding.name)
            marks.labels, marks.audit = label_figures(outcome), audit_figures(outcome)
        return marks


def _check_required(settings: dict[str, Any], required: dict[str, Any]) -> None:
    if parse(settings).model_dump() != parse(settings | required).model_dump():
        listed = ", ".join(f"{key}={value}" for key, value in required.items())
        raise Refusal(f"it takes part only with {listed}.")


def _explain(error: Exception) -> str:
    """Log a failure here. Return what the server is told, as a message may quote a row."""
    expected = isinstance(error, InputError | StoreError)
    log.error("Error: %s", error, exc_info=None if expected else error)
    if isinstance(error, InputError):
        told = str(error) if isinstance(error, Refusal) else "its own log says what is wrong."
        return REFUSED + told
    if isinstance(error, StoreError | Unsound | FloatingPointError):
        return str(error)
    return f"{type(error).__name__}; its own log has the rest"
