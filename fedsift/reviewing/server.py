"""Serve the review page on loopback, under a path that nobody can guess.

Each request runs in a thread of its own, as `Review` allows. So a decision never waits for slow
work, such as learning, the figures or a row's evidence.
"""

import os
import secrets
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import uvicorn
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from fedsift.core.errors import InputError, StoreError
from fedsift.reviewing.endpoints import Endpoints
from fedsift.reviewing.review import Review
from fedsift.store.audit_file import Conflict

_NextHandler = Callable[[Request], Awaitable[Response]]

_HOST = "127.0.0.1"
# These keep the page from loading anything from elsewhere, and from leaking its address or rows.
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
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
_OLD_LINK = (
    "This link is out of date or incomplete. Use the new link that fedsift review printed when it "
    "last started. All saved decisions are there."
)


def serve(review: Review, port: int) -> None:
    """Print the page's address, and serve it until interrupted. Port 0 is any free one."""
    # A container has its own loopback, so Docker forwards the machine's to another interface.
    interface = os.environ.get("FEDSIFT_REVIEW_INTERFACE") or _HOST
    try:
        listener = socket.create_server((interface, port))
    except (OSError, OverflowError) as error:
        raise InputError(f"--port: {port} cannot be used ({error}).") from None
    # Connections inherit this. Without it, a response's body can wait 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    token = secrets.token_urlsafe(24)
    server = uvicorn.Server(uvicorn.Config(create_app(review, token), log_level="warning"))
    print(f"Review at http://{_HOST}:{listener.getsockname()[1]}/{token}/")
    print("Anyone on this machine who has that link can see the rows. Ctrl-C ends it.", flush=True)
    with listener, suppress(KeyboardInterrupt):
        server.run([listener])


def create_app(review: Review, token: str) -> Starlette:
    """Return the web app for a review. It serves nothing of it outside the path ``/token/``."""
    page_files = StaticFiles(directory=Path(__file__).with_name("page"), html=True)
    routes = [
        Mount(f"/{token}", routes=[*Endpoints(review).routes(), Mount("/", page_files)]),
        Route(f"/{token}", RedirectResponse(f"/{token}/")),
        Route("/{path:path}", _refuse_old_link, methods=["GET", "POST"]),
    ]

    async def respond(request: Request, call_next: _NextHandler) -> Response:
        review.give_way()
        return await _finish_response(request, call_next)

    middleware = [
        Middleware(TrustedHostMiddleware, allowed_hosts=[_HOST, "localhost"]),
        Middleware(BaseHTTPMiddleware, dispatch=respond),
    ]
    return Starlette(routes=routes, middleware=middleware)


def _refuse_old_link(request: Request) -> Response:
    return PlainTextResponse(_OLD_LINK, 404)


async def _finish_response(request: Request, call_next: _NextHandler) -> Response:
    """Turn an expected error into its message and status, and add the security headers."""
    try:
        response = await call_next(request)
    except tuple(_STATUS_BY_ERROR) as error:
        statuses = [status for kind, status in _STATUS_BY_ERROR.items() if isinstance(error, kind)]
        response = PlainTextResponse(str(error), statuses[0])
    response.headers.update(_SECURITY_HEADERS)
    return response
