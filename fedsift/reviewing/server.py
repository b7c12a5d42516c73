"""Serve the review page on loopback, under a path that nobody can guess.

The handlers are coroutines that never yield while they work. So they run one at a time, and the
`Review` needs no lock.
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
from fedsift.data.images.decoding import encode_image, open_picture
from fedsift.reviewing.review import Review
from fedsift.reviewing.site_review import SiteReview
from fedsift.reviewing.views import Filters, overview, row_view
from fedsift.store.audit_file import Conflict

_HOST = "127.0.0.1"
_MAX_IMAGE_SIDE = 1024
# These keep the page from loading anything from elsewhere, and from leaking its address or rows.
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
# An error gets the status of the first type that it is an instance of.
_STATUS_BY_ERROR = {
    ValidationError: 400,
    Conflict: 409,
    InputError: 422,
    StoreError: 500,
    OSError: 500,
}


def serve(review: Review, port: int) -> None:
    """Print the page's address, and serve it until interrupted. Port 0 is any free one."""
    try:
        listener = socket.create_server((_HOST, port))
    except (OSError, OverflowError) as error:
        raise InputError(f"--port: {port} cannot be used ({error}).") from None
    token = secrets.token_urlsafe(24)
    server = uvicorn.Server(uvicorn.Config(create_app(review, token), log_level="warning"))
    print(f"Review at http://{_HOST}:{listener.getsockname()[1]}/{token}/")
    print("Anyone on this machine who has that link can see the rows. Ctrl-C ends it.", flush=True)
    with listener, suppress(KeyboardInterrupt):
        server.run([listener])


def create_app(review: Review, token: str) -> Starlette:
    """Return the web app for a review. It serves nothing outside the path ``/token/``."""
    handlers = _Handlers(review)
    row_path = "/rows/{at:int}/{place:int}"
    routes = [
        Route("/rows", handlers.list_rows),
        Route(row_path, handlers.show_row),
        Route(row_path, handlers.decide, methods=["POST"]),
        Route(f"{row_path}/image", handlers.show_image),
        Route("/learn", handlers.learn, methods=["POST"]),
        Route("/corrected", handlers.download_corrected),
        Mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True)),
    ]
    middleware = [
        Middleware(TrustedHostMiddleware, allowed_hosts=[_HOST, "localhost"]),
        Middleware(BaseHTTPMiddleware, dispatch=_finish_response),
    ]
    return Starlette(routes=[Mount(f"/{token}", routes=routes)], middleware=middleware)


class Decision(BaseModel):
    """The page's request to decide one row. Both numbers are as in `Decisions.answers`.

    Attributes:
        answer: The new decision.
        was: The decision that the page showed, to notice if somebody else has changed it.
    """

    answer: int = Field(ge=DROPPED)
    was: int


class _Handlers:
    """The endpoints that the page calls."""

    def __init__(self, review: Review) -> None:
        self._review = review

    async def list_rows(self, request: Request) -> Response:
        self._review.refresh()
        filters = Filters.model_validate(dict(request.query_params))
        return JSONResponse(overview(self._review, filters))

    async def show_row(self, request: Request) -> Response:
        site, place = self._find_row(request)
        return JSONResponse(row_view(site, place) | {"at": request.path_params["at"]})

    async def decide(self, request: Request) -> Response:
        decision = Decision.model_validate_json(await request.body())
        if decision.answer >= len(self._review.classes):
            raise HTTPException(400, "There is no such class.")
        site, place = self._find_row(request)
        site.decide({place: decision.answer}, {place: decision.was})
        return JSONResponse({})

    async def show_image(self, request: Request) -> Response:
        site, place = self._find_row(request)
        picture = site.picture(place)
        if picture is None:
            raise HTTPException(404, "The row has no image.")
        image = open_picture(picture, _MAX_IMAGE_SIDE)
        image.thumbnail((_MAX_IMAGE_SIDE, _MAX_IMAGE_SIDE))
        return Response(encode_image(image), media_type="image/png")

    async def learn(self, request: Request) -> Response:
        return JSONResponse({"taught": self._review.learn()})

    async def download_corrected(self, request: Request) -> Response:
        self._review.refresh()
        name, content = self._review.corrected()
        headers = {"Content-Disposition": f'attachment; filename="{name}"'}
        return Response(content, headers=headers, media_type="application/octet-stream")

    def _find_row(self, request: Request) -> tuple[SiteReview, int]:
        """Return the site that a request's path names, freshly read, and the row's place there."""
        sites = self._review.sites
        site_index = request.path_params["at"]
        place = request.path_params["place"]
        if site_index >= len(sites) or place >= len(sites[site_index].table):
            raise HTTPException(404, "There is no such row.")
        site = sites[site_index]
        site.refresh()
        return site, place


async def _finish_response(
    request: Request, call_next: Callable[[Request], Awaitable[Response]]
) -> Response:
    """Turn an expected error into its message and status, and add the security headers."""
    try:
        response = await call_next(request)
    except tuple(_STATUS_BY_ERROR) as error:
        statuses = [status for kind, status in _STATUS_BY_ERROR.items() if isinstance(error, kind)]
        response = PlainTextResponse(str(error), statuses[0])
    response.headers.update(_SECURITY_HEADERS)
    return response
