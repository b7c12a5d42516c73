"""The gate: a proxy that is all that sites can reach of the SuperLink.

The SuperLink serves three APIs on one port, and two of them would let anybody run code on the
server, or give orders to the sites. The gate forwards the third, the fleet API, and nothing else.

It also makes up for three habits of Flower that cost time, or lose messages on a poor connection:

- A SuperNode sleeps for seconds after a pull that finds nothing. The gate holds such a pull open.
- The SuperLink hands out each message once. The gate repeats one that did not reach its node.
- The SuperLink refuses a push that is repeated. The gate gives the repeat the first response.
"""

import asyncio
import hashlib
import ssl
import time
from collections.abc import Mapping
from contextlib import closing
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

import httpx
import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from fedsift.deploy.keys import registered_sites
from fedsift.runtime.internals.superlink import (
    ACTIVATE,
    FLEET_CALLS,
    FLEET_PATH,
    HEARTBEAT,
    NODE_HEADER,
    PULL,
    PUSHES,
    ControlClient,
    is_empty_pull,
)

HOLD_SECONDS = 20  # for which an empty pull is held open. A SuperNode's timeout is 30.

_PUSH_MEMORY_SECONDS = 300
_MAX_BODY_BYTES = 2**26  # Flower sends arrays in pieces of 5 MB.
_RETRY_STATUS = HTTPStatus.BAD_GATEWAY  # at which a SuperNode tries again
_HOP_HEADERS = {"host", "connection", "content-length", "transfer-encoding", "date", "server"}


def serve_gate(host: str, port: int, link: str, keys: Path | None) -> None:
    """Run a `Gate` at a host and port until the process is stopped. With keys, it uses TLS."""
    uvicorn.run(
        Gate(link, keys).app,
        host=host,
        port=port,
        ssl_certfile=keys / "server.pem" if keys else None,
        ssl_keyfile=keys / "server.key" if keys else None,
        log_level="warning",
        # Longer than a SuperNode's, which would otherwise send into a closing connection.
        timeout_keep_alive=30,
        timeout_graceful_shutdown=1,
    )


class _Delivery(NamedTuple):
    """A message that was sent to a node, and may not have arrived."""

    request_body: bytes
    response: Response


class Gate:
    """The proxy. Its ``app`` is what a web server runs.

    Args:
        link: The SuperLink's address, as HOST:PORT.
        keys: The server's keys/ folder, or None for a SuperLink without TLS.
    """

    def __init__(self, link: str, keys: Path | None) -> None:
        self._link = link
        self._keys = keys
        self._site_names = registered_sites(keys) if keys else {}
        scheme = "https" if keys else "http"
        self._client = httpx.AsyncClient(
            base_url=f"{scheme}://{link}{FLEET_PATH}",
            verify=ssl.create_default_context(cafile=keys / "ca.pem" if keys else None),
            limits=httpx.Limits(max_connections=None),
            timeout=30,
            trust_env=False,
        )
        self._registration_lock = asyncio.Lock()
        self._held_pulls: dict[bytes, Request] = {}  # the latest for each body, which names a node
        self._unconfirmed: dict[str, _Delivery] = {}  # by node
        self._pushes: dict[bytes, asyncio.Task[Response]] = {}  # by the hash of the body
        route = Route(FLEET_PATH + "{call}", self._handle, methods=["POST"])
        self.app = Starlette(routes=[route])

    async def _handle(self, request: Request) -> Response:
        call = request.path_params["call"]
        if call not in FLEET_CALLS:
            return Response(status_code=404)
        # A request that does not state its size is refused too.
        size = int(request.headers.get("content-length", _MAX_BODY_BYTES))
        if size >= _MAX_BODY_BYTES:
            return Response(status_code=413)

        try:
            await request.body()  # The request keeps it, so later reads cannot fail.
            if call == ACTIVATE and self._site_names:
                async with self._registration_lock:
                    await asyncio.to_thread(self._register_sites)
        except (ClientDisconnect, httpx.HTTPError):
            return Response(status_code=_RETRY_STATUS)

        if call not in (PULL, HEARTBEAT):
            # A node that has got a message goes on to fetch its pieces, which confirms it.
            self._unconfirmed.pop(_node_of(request), None)
        if call in PUSHES:
            return await self._handle_push(call, request)
        return await self._handle_query(call, request)

    async def _handle_push(self, call: str, request: Request) -> Response:
        """Forward a push once, and give any repeat the same response.

        A node repeats a push whose response was lost. The SuperLink would refuse the repeat, and
        the node would then drop the rest of its reply. A failure is forgotten at once.
        """
        digest = hashlib.sha256(await request.body()).digest()
        if digest not in self._pushes:
            self._pushes[digest] = asyncio.create_task(self._forward(call, request))
        response = await self._pushes[digest]
        forget_after = _PUSH_MEMORY_SECONDS if response.status_code == HTTPStatus.OK else 0
        asyncio.get_running_loop().call_later(forget_after, self._pushes.pop, digest, None)
        return response

    async def _handle_query(self, call: str, request: Request) -> Response:
        """Forward any call but a push. An empty pull gets a lost message, or waits for a new one.

        The SuperLink hands out a message once, though the connection may be down at that moment.
        So a node that pulls again, and has not confirmed its last message, gets that one again.
        """
        node = _node_of(request)
        body = await request.body()
        # This comes first even for a lost message, as the SuperLink checks the node's signature.
        response = await self._forward(call, request)
        if _is_empty(call, response):
            lost = self._unconfirmed.get(node)
            if lost is not None and lost.request_body == body:
                response = lost.response
            else:
                response = await self._hold_open(call, request, response)
        if call == PULL and response.status_code == HTTPStatus.OK and response.body:
            self._unconfirmed[node] = _Delivery(body, response)
        return response

    async def _hold_open(self, call: str, request: Request, response: Response) -> Response:
        """Repeat an empty pull until it finds something, time is up, or the node stops waiting."""
        body = await request.body()
        started = time.monotonic()
        self._held_pulls[body] = request
        while _is_empty(call, response):
            waited = time.monotonic() - started
            if waited >= HOLD_SECONDS:
                break
            await asyncio.sleep(0.25 if waited < 5 else 1)
            is_superseded = self._held_pulls.get(body) is not request
            if is_superseded or await request.is_disconnected():
                return response
            response = await self._forward(call, request)
        self._held_pulls.pop(body, None)
        return response

    async def _forward(self, call: str, request: Request) -> Response:
        """Send a request to the SuperLink, and return its response."""
        body = await request.body()
        headers = _end_to_end_headers(request.headers)
        try:
            response = await self._client.post(call, content=body, headers=headers)
        except httpx.HTTPError:
            return Response(status_code=_RETRY_STATUS)
        headers = _end_to_end_headers(response.headers)
        return Response(response.content, response.status_code, headers)

    def _register_sites(self) -> None:
        """Make sure that the SuperLink knows each site's key. It forgets them when it restarts."""
        with closing(ControlClient(self._link, self._keys)) as control:
            control.register(self._site_names)


def _node_of(request: Request) -> str:
    return request.headers.get(NODE_HEADER, "")


def _is_empty(call: str, response: Response) -> bool:
    """Say whether a call was a pull for something that is not there yet."""
    return response.status_code == HTTPStatus.OK and is_empty_pull(call, bytes(response.body))


def _end_to_end_headers(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name not in _HOP_HEADERS}
