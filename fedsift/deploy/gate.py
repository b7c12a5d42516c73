"""The gate: all that sites can reach of the SuperLink.

The SuperLink serves three APIs on one port, and two of them would let anybody run code on the
server, or give orders to the sites. The gate passes on the third, the fleet's, and nothing else.
"""

import asyncio
import hashlib
import ssl
import time
from collections.abc import Mapping
from contextlib import closing
from http import HTTPStatus
from pathlib import Path

import httpx
import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from fedsift.deploy.keys import registered_sites
from fedsift.runtime.internals.superlink import (
    FLEET_CALLS,
    FLEET_PATH,
    HEARTBEAT,
    NODE_HEADER,
    PULL,
    PUSHES,
    Control,
    is_empty_pull,
)

_OF_ONE_HOP = {"host", "connection", "content-length", "transfer-encoding", "date", "server"}
_HOLD_SECONDS = 20  # a SuperNode gives a call 30
_REPEAT_SECONDS = 300  # for which a push is remembered
_TRY_AGAIN = HTTPStatus.BAD_GATEWAY  # as a SuperNode then does
_MOST_BYTES = 2**26  # of one call; Flower sends arrays in pieces of 5 MB


class Gate:
    def __init__(self, link: str, keys: Path | None) -> None:
        self._link, self._keys = link, keys
        self._sites = registered_sites(keys) if keys else {}
        self._client = httpx.AsyncClient(
            base_url=f"{'https' if keys else 'http'}://{link}{FLEET_PATH}",
            verify=ssl.create_default_context(cafile=keys and keys / "ca.pem"),
            limits=httpx.Limits(max_connections=None),
            timeout=30,
            trust_env=False,
        )
        self._registering = asyncio.Lock()
        self._waiting: dict[bytes, Request] = {}  # by its body, which names a node, the last pull
        self._unconfirmed: dict[str, tuple[bytes, Response]] = {}  # by node, a pull and its message
        self._pushes: dict[bytes, asyncio.Task[Response]] = {}  # by the hash of the body
        self.app = Starlette(routes=[Route(FLEET_PATH + "{call}", self._pass, methods=["POST"])])

    async def _pass(self, request: Request) -> Response:
        if (call := request.path_params["call"]) not in FLEET_CALLS:
            return Response(status_code=404)
        if int(request.headers.get("content-length", _MOST_BYTES)) >= _MOST_BYTES:
            return Response(status_code=413)
        try:
            await request.body()
            if call == "activate-node" and self._sites:
                async with self._registering:
                    await asyncio.to_thread(self._register)
        except (ClientDisconnect, httpx.HTTPError):
            return Response(status_code=_TRY_AGAIN)
        if call not in (PULL, HEARTBEAT):
            self._unconfirmed.pop(request.headers.get(NODE_HEADER, ""), None)
        return await (self._push if call in PUSHES else self._ask)(call, request)

    async def _push(self, call: str, request: Request) -> Response:
        """Give a repeat the first one's answer.

        A node repeats a push whose answer was lost. The SuperLink would refuse it, and the node
        would then drop the rest of its reply.
        """
        key = hashlib.sha256(await request.body()).digest()
        if key not in self._pushes:
            self._pushes[key] = asyncio.create_task(self._forward(call, request))
        answer = await self._pushes[key]
        kept = _REPEAT_SECONDS if answer.status_code == HTTPStatus.OK else 0
        asyncio.get_running_loop().call_later(kept, self._pushes.pop, key, None)
        return answer

    async def _ask(self, call: str, request: Request) -> Response:
        """The SuperLink hands out a message once, though the line may be down at that moment.

        A node that has got it goes on to fetch its pieces. One that pulls anew gets it again.
        """
        node, body = request.headers.get(NODE_HEADER, ""), await request.body()
        answer = await self._forward(call, request)  # which checks the node's signature
        if _is_early(call, answer):
            asked, lost = self._unconfirmed.get(node, (None, answer))
            answer = lost if asked == body else await self._hold(call, request, answer)
        if call == PULL and answer.status_code == HTTPStatus.OK and answer.body:
            self._unconfirmed[node] = body, answer
        return answer

    async def _forward(self, call: str, request: Request) -> Response:
        content, headers = await request.body(), _end_to_end(request.headers)
        try:
            answer = await self._client.post(call, content=content, headers=headers)
        except httpx.HTTPError:
            return Response(status_code=_TRY_AGAIN)
        return Response(answer.content, answer.status_code, _end_to_end(answer.headers))

    async def _hold(self, call: str, request: Request, answer: Response) -> Response:
        """Wait for what was asked for, as a SuperNode that does not get it sleeps for seconds."""
        wanted, started = await request.body(), time.monotonic()
        self._waiting[wanted] = request
        while _is_early(call, answer) and (waited := time.monotonic() - started) < _HOLD_SECONDS:
            await asyncio.sleep(0.25 if waited < 5 else 1)
            if self._waiting.get(wanted) is not request or await request.is_disconnected():
                return answer
            answer = await self._forward(call, request)
        self._waiting.pop(wanted, None)
        return answer

    def _register(self) -> None:
        """See to it that the SuperLink knows each site's key. It forgets them when it restarts."""
        with closing(Control(self._link, self._keys)) as control:
            control.register(self._sites)


def _is_early(call: str, answer: Response) -> bool:
    return answer.status_code == HTTPStatus.OK and is_empty_pull(call, bytes(answer.body))


def _end_to_end(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in headers.items() if name not in _OF_ONE_HOP}


def serve_gate(host: str, port: int, link: str, keys: Path | None) -> None:
    uvicorn.run(
        Gate(link, keys).app,
        host=host,
        port=port,
        ssl_certfile=keys and keys / "server.pem",
        ssl_keyfile=keys and keys / "server.key",
        log_level="warning",
        timeout_keep_alive=30,  # past a SuperNode's, which else sends into a closing connection
        timeout_graceful_shutdown=1,
    )
