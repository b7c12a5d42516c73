"""The server's side of opening a deployed run: the sites agree on their classes and columns."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from flwr.serverapp import Grid
from pydantic import BaseModel

from fedsift.config.registry import STRATEGIES, TRAINERS
from fedsift.config.schema import Config
from fedsift.data.digests import data_digests
from fedsift.data.encoders import ImageEncoder, MatrixEncoder, row_shape
from fedsift.data.labels import find_classes, in_order
from fedsift.data.layout import Header, common_layout
from fedsift.data.traits import Member, Traits
from fedsift.errors import InputError, RunError, some
from fedsift.messages.link import Link
from fedsift.messages.records import Request
from fedsift.messages.waits import shorten_waits
from fedsift.models.device import choose_device
from fedsift.models.frozen import Frozen
from fedsift.models.pretrained import starting_weights
from fedsift.remote.scoring import RemoteScorer, own_scorer
from fedsift.remote.terms import REFUSED, Columns, Document, Matrix, Terms
from fedsift.schema.pictures import Sizes, common_shape
from fedsift.schema.summaries import Question, Summary
from fedsift.server.job import Job, Watcher
from fedsift.sim.encoding import table_encoder, through_frozen
from fedsift.sim.pool import Agreed
from fedsift.sim.public import public_terms
from fedsift.sim.suiting import model_card, suited, told
from fedsift.store.claim import Start, claimed, read_start
from fedsift.store.run_folder import RunFolder
from fedsift.strategies.choice import asked_for

_GRACE_SECONDS = 60  # for sites to come back, before a run resumes without them

M = TypeVar("M", bound=BaseModel)


class Opening(BaseModel):
    """What start.json keeps, so that resuming needs only a quorum of the sites."""

    terms: Terms
    members: dict[str, Member]


@contextmanager
def open_deployed(
    grid: Grid, config: Config, out: Path, watcher: Watcher, started: float, resume: bool
) -> Iterator[tuple[Job, Link]]:
    shorten_waits()
    names = in_order(config.sites.names or ())
    link = Link(grid, deployed=names, timeout=config.sites.timeout)
    device = choose_device(config.device)
    frozen = Frozen.of(config, device)
    earlier = read_start(out)
    start = earlier or Start()
    if not earlier:
        terms = Terms(run=out.name, id=start.id, given=config.flat())
        config, opening = _Talks(link, config, terms, frozen, start.notes).held()
        start.opening = opening.model_dump(mode="json")
    opening = Opening.model_validate(start.opening)
    card, link.brief = opening.terms.card, opening.terms.model_dump_json()
    assert card
    weights = starting_weights(card.architecture, config)
    scorer = RemoteScorer(link, config, card, own_scorer(config, card, frozen, device, start.notes))
    start.digests = data_digests(config.data.model_copy(update={"path": None, "edges": None}), {})
    with claimed(out, config, start, resume) as start:
        config, folder = config.model_copy(update={"device": device}), RunFolder(out, [])
        members, checkpoint = opening.members, folder.read_checkpoint()
        job = Job(
            config,
            card,
            members,
            weights,
            folder,
            scorer,
            start.notes,
            watcher,
            started,
            checkpoint,
        )
        if earlier and not job.finished:
            link.hosts(names, len(names), _GRACE_SECONDS)
            _raise_refusals(link.question(Request("join"), Document, names, 1)[1])
        yield job, link


def _raise_refusals(failures: dict[str, str]) -> None:
    for site, reason in failures.items():
        if reason.startswith(REFUSED):
            raise InputError(f"{site} refuses: {reason.removeprefix(REFUSED)}")


class _Talks:
    """The questions before the first round. Every site must answer them."""

    def __init__(
        self, link: Link, config: Config, terms: Terms, frozen: Frozen | None, notes: list[str]
    ) -> None:
        self._link, self._config, self._terms = link, config, terms
        self._frozen, self._notes = frozen, notes

    def held(self) -> tuple[Config, Opening]:
        config, terms = self._config, self._terms
        if config.privacy.epsilon:
            terms.agreed, typical = public_terms(config, self._frozen, self._notes)
            asked = {name: asked_for(config, name) for name in self._link.deployed}
            own = STRATEGIES.line(config.strategy.name).trainer
            members = {
                name: typical.model_copy(update={"trainer": own if trainer == "auto" else trainer})
                for name, trainer in asked.items()
            }
        else:
            terms.agreed = self._on_tables() if config.data.is_table() else self._on_matrices()
            members = self._census()
        assert terms.agreed.encoder
        traits = Traits(row_shape(terms.agreed.encoder), config.data.is_graph(), True, members)
        config = suited(config, traits, {}, self._notes)
        terms.settings = config.flat()
        terms.card = model_card(config, traits, terms.agreed, self._frozen)
        self._ask("join", Document)
        return config, Opening(terms=terms, members=told(config, members))

    def _ask(self, task: str, answer: type[M], **options: Any) -> dict[str, M]:
        link = self._link
        link.brief = self._terms.model_dump_json()
        request = Request(task, options=options)
        answers, failures = link.question(request, answer, link.deployed, len(link.deployed))
        _raise_refusals(failures)
        if failures:
            causes = some(f"{site}: {reason}" for site, reason in failures.items())
            raise RunError(f"A run needs every site to start. {causes}.")
        return answers

    def _on_matrices(self) -> Agreed:
        matrices = self._ask("matrix", Matrix)
        width = _common({site: matrix.width for site, matrix in matrices.items()}, "features")
        first, *others = (matrix.classes for matrix in matrices.values())
        classes = first if all(o == first for o in others) else in_order(set(first).union(*others))
        return Agreed(classes=classes, encoder=MatrixEncoder(width=width))

    def _on_tables(self) -> Agreed:
        data, agreed = self._config.data, self._terms.agreed
        agreed.layout = common_layout(
            self._ask("header", Header), data.named_columns(), self._notes
        )
        told = self._ask("columns", Columns)
        parts = {site: (c.features, c.keep, c.unused, c.image) for site, c in told.items()}
        features, keep, agreed.unused, image = _common(parts, "features, label or images")
        labels = sum((Counter(columns.labels) for columns in told.values()), Counter[str]())
        agreed.classes = find_classes(labels, agreed.unused[0], self._notes)
        if image:
            sizes = self._ask("sizes", Sizes).values()
            pictures = ImageEncoder(column=image, shape=common_shape(sizes))
            agreed.encoder = through_frozen(pictures, self._frozen, self._config)
        else:
            graph, frozen = data.is_graph(), self._frozen
            agreed.encoder = table_encoder(self._survey, features, keep, graph, frozen, self._notes)
        return agreed

    def _survey(self, question: Question) -> list[Summary]:
        summaries = self._ask("summary", Summary, **question.model_dump())
        for site, summary in summaries.items():
            if [*summary.looks] != question.look or [*summary.measures] != [*question.measure]:
                raise RunError(f"{site} describes other columns than it was asked about.")
        return list(summaries.values())

    def _census(self) -> dict[str, Member]:
        members, classes = self._ask("census", Member), len(self._terms.agreed.classes)
        for site, member in members.items():
            known = member.trainer in TRAINERS.names() and not member.boundary
            if not (known and member.rows and len(member.counts) == classes):
                raise RunError(f"{site}'s totals are unsound.")
        if not any(member.labelled for member in members.values()):
            raise InputError("No training row has a label.")
        return members


def _common(by_site: dict[str, Any], what: str) -> Any:
    (first, value), *others = by_site.items()
    for site, other in others:
        if other != value:
            raise InputError(f"{site} and {first} differ in their {what}.")
    return value
