"""Run Flower's SuperLink so that a pull waits for its message, and wakes as soon as that comes.

Left to itself, the SuperLink answers every pull at once, so all its clients must poll. Here an
empty pull is held open until something is stored for it. The calls and their responses stay as
they are.
"""

import asyncio
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus
from importlib import import_module
from pathlib import Path
from typing import Any

from flwr.app import Message
from flwr.proto import fleet_pb2, message_pb2
from flwr.superlink.main import create_app
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.types import Message as Event

from fedsift.runtime.internals.fleet import FLEET_PATH, PULL, PULL_PIECE
from fedsift.runtime.internals.flower import SERVER_NODE
from fedsift.runtime.web_server import serve_app

SITE_HOLD_SECONDS = 20
SERVER_HOLD_SECONDS = 1  # The SuperLink notices a node that has gone only as it answers a pull.

_FORGET_SECONDS = 60
_RUNTIME_PATH = "/v1/runtime/"  # the API that the ServerApp calls

# Its package exports a function of the same name, which hides it from an import statement.
_flower_cli = import_module("flwr.superlink.cli.flower_superlink")

Awaited = int | str
"""What a pull waits for: a message for the node with this id, or the piece with this id."""


def run_superlink(host: str, port: int, keys: Path | None, more_options: Sequence[str]) -> None:
    """Run the SuperLink of `create_superlink` until the process is stopped."""
    app = create_superlink(host, port, keys, more_options)
    threading.Thread(target=_forget_regularly, args=[app.state], daemon=True).start()
    serve_app(app, host, port, keys)


def create_superlink(
    host: str, port: int, keys: Path | None, more_options: Sequence[str]
) -> "HeldPulls":
    """Return the SuperLink's web app.

    Args:
        host: The address on which it will listen.
        port: Its port.
        keys: The server's keys/ folder, or None to do without TLS.
        more_options: Further options of ``flower-superlink``.
    """
    options = [f"--host={host}", f"--port={port}", "--disable-runtime-dependency-installation"]
    if keys:
        options += [
            f"--ssl-ca-certfile={keys / 'ca.pem'}",
            f"--ssl-certfile={keys / 'server.pem'}",
            f"--ssl-keyfile={keys / 'server.key'}",
            "--enable-supernode-auth",
        ]
    else:
        options.append("--insecure")
    sys.argv = ["flower-superlink", *options, *more_options]  # Flower's parser takes no arguments.
    config = _flower_cli._parse_superlink_lifespan_config()
    app = create_app(config, _flower_cli.SuperLinkLifespan)
    return HeldPulls(app, app.state.linkstate_factory.state())


@dataclass(frozen=True)
class _Pull:
    """A kind of call that is held open while it finds nothing.

    Attributes:
        awaited: Says what a call waits for, from its body.
        is_empty: Says whether a call has found nothing, from the body of its response.
        hold_seconds: The longest wait.
    """

    awaited: Callable[[bytes], Awaited]
    is_empty: Callable[[bytes], bool]
    hold_seconds: float


def _pulling_node(request: bytes) -> int:
    return int(fleet_pb2.PullMessagesRequest.FromString(request).node.node_id)


def _pulled_piece(request: bytes) -> str:
    return str(message_pb2.PullObjectRequest.FromString(request).object_id)


def _has_no_message(response: bytes) -> bool:
    return not response


def _is_on_its_way(response: bytes) -> bool:
    piece = message_pb2.PullObjectResponse.FromString(response)
    return piece.object_found and not piece.object_available


_PULLS = {
    FLEET_PATH + PULL: _Pull(_pulling_node, _has_no_message, SITE_HOLD_SECONDS),
    FLEET_PATH + PULL_PIECE: _Pull(_pulled_piece, _is_on_its_way, SITE_HOLD_SECONDS),
    _RUNTIME_PATH + PULL: _Pull(lambda _: SERVER_NODE, _has_no_message, SERVER_HOLD_SECONDS),
    _RUNTIME_PATH + PULL_PIECE: _Pull(_pulled_piece, _is_on_its_way, SERVER_HOLD_SECONDS),
}


class HeldPulls:
    """The SuperLink's web app, with its pulls held open.

    Args:
        app: Flower's app.
        state: That app's store of messages, in memory. Two of its methods are wrapped.
    """

    def __init__(self, app: ASGIApp, state: Any) -> None:
        self.state = state
        self._app = app
        self._loop: asyncio.AbstractEventLoop | None = None
        self._waiting: dict[Awaited, set[asyncio.Event]] = defaultdict(set)
        self._wake_at_stores(state)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve one call."""
        self._loop = asyncio.get_running_loop()
        pull = _PULLS.get(scope.get("path", ""))
        if pull is None:
            await self._app(scope, receive, send)
            return
        try:
            response = await self._hold(pull, Request(scope, receive))
        except (asyncio.CancelledError, ClientDisconnect):
            # A call is cancelled when the SuperLink shuts down.
            await Response(status_code=HTTPStatus.BAD_GATEWAY)(scope, receive, send)
            return
        for event in response:
            await send(event)

    async def _hold(self, pull: _Pull, request: Request) -> list[Event]:
        """Repeat a pull at each store for it, until it finds something or its time is up."""
        body = await request.body()
        deadline = asyncio.get_running_loop().time() + pull.hold_seconds
        while True:
            # Listening starts before the pull, so that nothing is stored unnoticed between them.
            with self._listening(pull.awaited(body)) as stored:
                response = await self._ask_flower(request.scope, body)
                start, *parts = response
                content = b"".join(part.get("body", b"") for part in parts)
                if start["status"] != HTTPStatus.OK or not pull.is_empty(content):
                    return response
                try:
                    async with asyncio.timeout_at(deadline):
                        await stored.wait()
                except TimeoutError:
                    return response
            if await request.is_disconnected():  # The message would be handed to nobody.
                return response

    async def _ask_flower(self, scope: Scope, body: bytes) -> list[Event]:
        """Make a call of Flower's app, and return the events of its response."""
        request: asyncio.Queue[Event] = asyncio.Queue()
        request.put_nowait({"type": "http.request", "body": body})
        response: list[Event] = []

        async def collect(event: Event) -> None:
            response.append(event)

        await self._app({**scope, "state": {}}, request.get, collect)
        return response

    @contextmanager
    def _listening(self, awaited: Awaited) -> Iterator[asyncio.Event]:
        stored = asyncio.Event()
        self._waiting[awaited].add(stored)
        try:
            yield stored
        finally:
            self._waiting[awaited].remove(stored)
            if not self._waiting[awaited]:
                del self._waiting[awaited]

    def _wake_at_stores(self, state: Any) -> None:
        store_message = state.store_message_and_object_tree
        store_piece = state.store_object

        def store_message_and_wake(message: Message, tree: Any, session_id: str) -> Any:
            outcome = store_message(message, tree, session_id)
            self._wake(message.metadata.dst_node_id)
            return outcome

        def store_piece_and_wake(run_id: int, session: str, piece_id: str, content: bytes) -> Any:
            outcome = store_piece(run_id, session, piece_id, content)
            self._wake(piece_id)
            return outcome

        state.store_message_and_object_tree = store_message_and_wake
        state.store_object = store_piece_and_wake

    def _wake(self, awaited: Awaited) -> None:
        """Wake the pulls that wait for this. Flower calls it from its own threads."""

        def set_events() -> None:
            for stored in self._waiting.get(awaited, ()):
                stored.set()

        assert self._loop
        self._loop.call_soon_threadsafe(set_events)


def forget_old_pushes(state: Any) -> None:
    """Delete the SuperLink's records of pushes that have expired, and whose messages have gone.

    After each message, Flower expects an upload of its root object, and keeps a record of the push
    until that comes. An inline message (see `parcels`) has no upload, so the records would pile up
    until the run's end.
    """
    now = datetime.now(UTC)
    with state.lock:
        stored_ids = state.message_ins_store.keys() | state.message_res_store.keys()
        for session_id, session in list(state._object_push_sessions.items()):
            if session.expires_at < now and stored_ids.isdisjoint(session.root_object_ids):
                state._cleanup_push_session(session_id, cleanup_messages=True)


def _forget_regularly(state: Any) -> None:
    while True:
        time.sleep(_FORGET_SECONDS)
        forget_old_pushes(state)
