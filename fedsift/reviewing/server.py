"""Serve the review page on loopback, under a path that nobody can guess.

The handlers are coroutines that never yield while they work, so they take turns.
"""

import secrets
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import uvicorn
from pydantic import BaseModel, Field, ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from fedsift.core.decisions import DROPPED
from fedsift.core.errors import InputError, StoreError
from fedsift.data.images.decoding import encoded, open_picture
from fedsift.reviewing.review import Review
from fedsift.reviewing.site_review import SiteReview
from fedsift.reviewing.views import Filters, overview, row_view
from fedsift.store.audit_file import Conflict

_HOST = "127.0.0.1"
_PICTURE_SIDE = 1024
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_STATUSES = {ValidationError: 400, Conflict: 409, InputError: 422, StoreError: 500, OSError: 500}


class Decision(BaseModel):
    """Both are as in `Decisions.answers`."""

    answer: int = Field(ge=DROPPED)
    was: int  # as the page showed it


def create_app(review: Review, token: str) -> Starlette:
    def located(request: Request) -> tuple[SiteReview, int]:
        at, place = request.path_params["at"], request.path_params["place"]
        if at >= len(review.sites) or place >= len(review.sites[at].table):
            raise HTTPException(404, "There is no such row.")
        review.sites[at].refresh()
        return review.sites[at], place

    async def rows(request: Request) -> Response:
        review.refresh()
        return JSONResponse(overview(review, Filters.model_validate(dict(request.query_params))))

    async def row(request: Request) -> Response:
        return JSONResponse(row_view(*located(request)) | {"at": request.path_params["at"]})

    async def decide(request: Request) -> Response:
        decision = Decision.model_validate_json(await request.body())
        if decision.answer >= len(review.classes):
            raise HTTPException(400, "There is no such class.")
        site, place = located(request)
        site.decide({place: decision.answer}, {place: decision.was})
        return JSONResponse({})

    async def image(request: Request) -> Response:
        site, place = located(request)
        if (picture := site.picture(place)) is None:
            raise HTTPException(404, "The row has no image.")
        (opened := open_picture(picture, _PICTURE_SIDE)).thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
        return Response(encoded(opened), media_type="image/png")

    async def learn(request: Request) -> Response:
        return JSONResponse({"taught": review.learn()})

    async def corrected(request: Request) -> Response:
        review.refresh()
        name, content = review.corrected()
        headers = {"Content-Disposition": f'attachment; filename="{name}"'}
        return Response(content, headers=headers, media_type="application/octet-stream")

    one = "/rows/{at:int}/{place:int}"
    routes = [
        Route("/rows", rows),
        Route(one, row),
        Route(one, decide, methods=["POST"]),
        Route(f"{one}/image", image),
        Route("/learn", learn, methods=["POST"]),
        Route("/corrected", corrected),
        Mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True)),
    ]
    middleware = [
        Middleware(TrustedHostMiddleware, allowed_hosts=[_HOST, "localhost"]),
        Middleware(BaseHTTPMiddleware, dispatch=_guarded),
    ]
    return Starlette(routes=[Mount(f"/{token}", routes=routes)], middleware=middleware)


async def _guarded(request: Request, inner: Callable[[Request], Awaitable[Response]]) -> Response:
    """Turn an error into its message, and keep the page from loading or leaking anything."""
    try:
        response = await inner(request)
    except tuple(_STATUSES) as error:
        status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
        response = PlainTextResponse(str(error), status)
    response.headers.update(_HEADERS)
    return response


def serve(review: Review, port: int) -> None:
    """Print the page's address, and serve it until interrupted."""
    try:
        listening = socket.create_server((_HOST, port))
    except (OSError, OverflowError) as error:
        raise InputError(f"--port: {port} cannot be used ({error}).") from None
    token = secrets.token_urlsafe(24)
    server = uvicorn.Server(uvicorn.Config(create_app(review, token), log_level="warning"))
    print(f"Review at http://{_HOST}:{listening.getsockname()[1]}/{token}/")
    print("Anyone on this machine who has that link can see the rows. Ctrl-C ends it.", flush=True)
    with listening, suppress(KeyboardInterrupt):
        server.run([listening])
