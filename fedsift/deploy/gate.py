"""The gate: all that sites can reach of the SuperLink.

The SuperLink serves three APIs on one port, and two of them would let anybody run code on the
server, or give orders to the sites. The gate passes on the third, the fleet's, and nothing else.
"""

import asyncio
import ssl
import time
from contextlib import closing
from pathlib import Path

import httpx
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fedsift.deploy.keys import registered_sites
from fedsift.runtime.internals.superlink import FLEET_CALLS, FLEET_PATH, Control, is_empty_pull

_OF_ONE_HOP = {"host", "connection", "content-length", "transfer-encoding", "date", "server"}
_HOLD_SECONDS = 20  # a SuperNode gives a call 30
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
        self.app = Starlette(routes=[Route(FLEET_PATH + "{call}", self._pass, methods=["POST"])])

    async def _pass(self, request: Request) -> Response:
        if (call := request.path_params["call"]) not in FLEET_CALLS:
            return Response(status_code=404)
        if int(request.headers.get("content-length", _MOST_BYTES)) >= _MOST_BYTES:
            return Response(status_code=413)
        try:
            if call == "activate-node" and self._sites:
                async with self._registering:
                    await asyncio.to_thread(self._register)
            answer = await self._forward(call, request)
            if _is_early(call, answer):
                answer = await self._hold(call, request, answer)
        except httpx.HTTPError:
            return Response(status_code=502)  # a SuperNode tries again
        headers = {name: text for name, text in answer.headers.items() if name not in _OF_ONE_HOP}
        return Response(answer.content, answer.status_code, headers)

    async def _forward(self, call: str, request: Request) -> httpx.Response:
        headers = {name: text for name, text in request.headers.items() if name not in _OF_ONE_HOP}
        return await self._client.post(call, content=await request.body(), headers=headers)

    async def _hold(self, call: str, request: Request, answer: httpx.Response) -> httpx.Response:
        """Wait for what was asked for, as a SuperNode that does not get it sleeps for seconds."""
        wanted, started = await request.body(), time.monotonic()
        self._waiting[wanted] = request
        while _is_early(call, answer) and (waited := time.monotonic() - started) < _HOLD_SECONDS:
            await asyncio.sleep(0.25 if waited < 5 else 1)
            if self._waiting.get(wanted) is not request or await request.is_disconnected():
                return answer  # a message that is pulled now would be lost
            answer = await self._forward(call, request)
        self._waiting.pop(wanted, None)
        return answer

    def _register(self) -> None:
        """See to it that the SuperLink knows each site's key. It forgets them when it restarts."""
        with closing(Control(self._link, self._keys)) as control:
            control.register(self._sites)


def _is_early(call: str, answer: httpx.Response) -> bool:
    return answer.is_success and is_empty_pull(call, answer.content)


def serve_gate(host: str, port: int, link: str, keys: Path | None) -> None:
    uvicorn.run(
        Gate(link, keys).app,
        host=host,
        port=port,
        ssl_certfile=keys and keys / "server.pem",
        ssl_keyfile=keys and keys / "server.key",
        log_level="warning",
        timeout_graceful_shutdown=1,
    )
