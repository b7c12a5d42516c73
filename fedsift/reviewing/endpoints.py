"""The requests that the review page makes. Each reads its parameters, and hands on the work."""

from contextlib import suppress
from dataclasses import asdict
from typing import Self

from pydantic import BaseModel, Field, Json, NonNegativeInt, model_validator
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from fedsift.core.errors import StoreError
from fedsift.data.identity import row_name
from fedsift.reports.markup.stylesheet import COLOURS
from fedsift.reports.wording.noise import (
    certainty_headline,
    certainty_words,
    decision_words,
    noise_words,
)
from fedsift.reviewing.corrected_table import CorrectedTable
from fedsift.reviewing.download import make_download
from fedsift.reviewing.review import Review
from fedsift.reviewing.selection import Filters, GroupDecision, Selector
from fedsift.reviewing.views import RowViews

_MAX_IMAGE_SIDE = 1024
_MAX_LISTED_ROWS = 100


class _Change(BaseModel):
    """A request to decide rows. Answers are as in `Decisions.answers`.

    Attributes:
        rows: The rows' keys.
        answers: Their new answers.
        was: The answers that the page showed, to notice if somebody else has changed one.
        in_group: Whether the rows were decided together, and not read one by one. An undo gives
            one value for each row.
    """

    rows: list[int]
    answers: list[int]
    was: list[int]
    in_group: bool | list[bool] = False

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if not len(self.rows) == len(self.answers) == len(self.was):
            raise ValueError("Each row needs one answer, and one that it had before.")
        return self


class _SequenceQuery(Filters):
    include: int | None = None


class _GroupQuery(Filters):
    decision: GroupDecision


class _SummariesQuery(BaseModel):
    keys: Json[list[int]]


class _ImageQuery(BaseModel):
    side: int = Field(_MAX_IMAGE_SIDE, ge=1, le=_MAX_IMAGE_SIDE)


class _DownloadQuery(BaseModel):
    only_decisions: bool = False
    start: NonNegativeInt = 0
    count: int = Field(_MAX_LISTED_ROWS, ge=1, le=_MAX_LISTED_ROWS)


class Endpoints:
    """The handlers of one review's requests."""

    def __init__(self, review: Review) -> None:
        self._review = review
        self._views = RowViews(review)
        self._selector = Selector(review, self._views.contents)
        self._learning = {"share": 0.0, "step": ""}

    def routes(self) -> list[Route]:
        """Return each path with its handler. Only the two that are posted to change a decision."""
        return [
            Route("/colours.css", self._colours),
            Route("/review", self._names),
            Route("/figures", self._figures),
            Route("/sequence", self._sequence),
            Route("/summaries", self._summaries),
            Route("/rows/{key:int}", self._row),
            Route("/rows/{key:int}/evidence", self._evidence),
            Route("/rows/{key:int}/image", self._image),
            Route("/group", self._group),
            Route("/decisions", self._decide, methods=["POST"]),
            Route("/learn", self._learn, methods=["POST"]),
            Route("/learn/progress", self._learning_progress),
            Route("/changes", self._changes),
            Route("/corrected", self._corrected),
        ]

    # The whole review

    def _colours(self, request: Request) -> Response:
        return Response(COLOURS, media_type="text/css")

    def _names(self, request: Request) -> Response:
        return JSONResponse({"classes": self._review.classes, "sites": self._review.names})

    def _figures(self, request: Request) -> Response:
        figures = self._review.figures()
        noise = figures["noise"]
        decisions = figures.get("decisions")
        return JSONResponse(
            {
                "rows": len(self._review.rows.site),
                "decided": decisions["total"] if decisions else 0,
                "unlearned": self._review.unlearned,
                "noise": ": ".join(noise_words(noise)),
                "certainty": f"{certainty_headline(noise)} {certainty_words(noise)}",
                "decisions": decision_words(decisions) if decisions else "",
                "files": asdict(self._review.file_status),
            }
        )

    # Rows

    def _sequence(self, request: Request) -> Response:
        query = _SequenceQuery.model_validate(dict(request.query_params))
        self._review.refresh()
        return JSONResponse(self._selector.sequence(query, query.include))

    def _summaries(self, request: Request) -> Response:
        query = _SummariesQuery.model_validate(dict(request.query_params))
        return JSONResponse([self._views.summary(key) for key in query.keys])

    def _row(self, request: Request) -> Response:
        return JSONResponse(self._views.view(request.path_params["key"]))

    def _evidence(self, request: Request) -> Response:
        return JSONResponse(self._views.evidence(request.path_params["key"]))

    def _image(self, request: Request) -> Response:
        query = _ImageQuery.model_validate(dict(request.query_params))
        image = self._views.image(request.path_params["key"], query.side)
        return Response(image, media_type="image/png")

    # Decisions

    def _group(self, request: Request) -> Response:
        query = _GroupQuery.model_validate(dict(request.query_params))
        self._review.refresh()
        return JSONResponse(self._selector.group_plan(query, query.decision))

    async def _decide(self, request: Request) -> Response:
        change = _Change.model_validate_json(await request.body())
        return JSONResponse(await run_in_threadpool(self._save, change))

    def _save(self, change: _Change) -> list[bool]:
        """Store a change. Return which rows had a group's answer before, which an undo restores."""
        states_before = [site.state for site in self._review.sites]
        self._review.decide(change.rows, change.answers, change.was, change.in_group)
        rows = self._review.rows
        return [
            bool(states_before[rows.site[key]].in_group[rows.place[key]]) for key in change.rows
        ]

    def _learn(self, request: Request) -> Response:
        def note_progress(share: float, step: str) -> None:
            self._learning = {"share": share, "step": step}

        note_progress(0, "")
        learned = self._review.learn(note_progress)
        self._selector.changed_by_learning = learned.changed_rows
        return JSONResponse(asdict(learned) | {"changed_rows": len(learned.changed_rows)})

    def _learning_progress(self, request: Request) -> Response:
        return JSONResponse(self._learning)

    # The download

    def _changes(self, request: Request) -> Response:
        query = _DownloadQuery.model_validate(dict(request.query_params))
        self._review.refresh()
        table = CorrectedTable(self._review.sites, query.only_decisions)
        listed = table.change_list(query.start, query.count)
        for change in listed:
            change["name"] = row_name(change.get("id"), change["row"])
        return JSONResponse(table.summary() | {"listed": listed})

    def _corrected(self, request: Request) -> Response:
        query = _DownloadQuery.model_validate(dict(request.query_params))
        with suppress(StoreError):  # A folder that cannot be written must not stop the download.
            self._review.update_files()
        download = make_download(CorrectedTable(self._review.sites, query.only_decisions))
        return Response(download.content, media_type=download.media_type, headers=download.headers)
