"""The gate: a proxy that is all that sites can reach of the SuperLink.

The SuperLink serves three APIs on one port, and two of them would let anybody run code on the
server, or give orders to the sites. The gate forwards the third, the fleet API, and only for a key
that the server admits. It also does three things that the SuperLink does not:

- It registers a site's key as the site connects, since the SuperLink forgets keys at a restart.
- It repeats a message that did not reach its site. The SuperLink hands out each only once.
- It says which sites are connected at this moment, for ``fedsift deploy status``.
"""

import asyncio
import gzip
import math
import ssl
import time
from collections.abc import Awaitable
from contextlib import closing
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path

import httpx
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from fedsift.deploy.network.admission import Admission
from fedsift.deploy.network.gate_client import CONNECTED, LINK_IS_DOWN
from fedsift.runtime.internals import fleet
from fedsift.runtime.internals.control import ControlClient
from fedsift.runtime.internals.superlink import SERVER_HOLD_SECONDS, SITE_HOLD_SECONDS
from fedsift.runtime.web_server import serve_app

_MAX_BODY_BYTES = 2**26  # Flower sends arrays in pieces of 5 MB.
_MAX_COMPRESSED_BYTES = 2**18
_PULL_GAP_SECONDS = 2  # between two pulls of a site that counts as connected throughout
_GAP_POLL_SECONDS = 0.05
_REVOCATION_POLL_SECONDS = 1


def serve_gate(host: str, port: int, link: str, keys: Path | None) -> None:
    """Run a `Gate` at a host and port until the process is stopped. With keys, it uses TLS."""
    serve_app(Gate(link, keys).app, host, port, keys)


@dataclass
class _Site:
    """What the gate keeps for one key.

    Attributes:
        link: Its own connections to the SuperLink. One pool for all sites would be slow.
        pull: Its latest pull at the SuperLink, which outlasts the site's connection.
        open_pulls: How many of the site's calls are waiting for that.
        answered_at: When its activation or a pull last succeeded, by `time.monotonic`. It is
            forgotten once a pull fails, or the site hangs up.
        activation: Lets one process at a time connect with the key.
    """

    link: httpx.AsyncClient
    pull: asyncio.Task[Response] | None = None
    open_pulls: int = 0
    answered_at: float = -math.inf
    activation: asyncio.Lock = field(default_factory=asyncio.Lock)

    def is_connected(self) -> bool:
        return self.open_pulls > 0 or time.monotonic() - self.answered_at < _PULL_GAP_SECONDS

    def note_answer(self, response: Response) -> None:
        """Count the site as connected for a moment, if this response leads it to pull again."""
        has_succeeded = response.status_code == HTTPStatus.OK
        self.answered_at = time.monotonic() if has_succeeded else -math.inf

    async def require_disconnected(self) -> None:
        """Raise `PermissionError` if a process is still connected with the key.

        Between two pulls, a live process looks like one that was killed. So the gap is waited out.
        """
        while self.is_connected():
            if self.open_pulls:
                raise PermissionError("another process is connected with this site's key")
            await asyncio.sleep(_GAP_POLL_SECONDS)


class Gate:
    """The proxy. Its ``app`` is what a web server runs.

    Args:
        link: The SuperLink's address, as HOST:PORT.
        keys: The server's keys/ folder, or None to admit any key, and use no TLS.
    """

    def __init__(self, link: str, keys: Path | None) -> None:
        self._link = link
        self._keys = keys
        self._admission = Admission(keys)
        self._tls = ssl.create_default_context(cafile=keys / "ca.pem" if keys else None)
        self._sites: dict[bytes, _Site] = {}  # by public key
        route = Route(fleet.FLEET_PATH + "{call}", self._handle, methods=["POST"])
        self.app = Starlette(routes=[route])

    async def _handle(self, request: Request) -> Response:
        call = request.path_params["call"]
        if call not in (*fleet.FLEET_CALLS, CONNECTED):
            return Response(status_code=HTTPStatus.NOT_FOUND)
        # A request that does not state its size is refused too.
        size = int(request.headers.get("content-length", _MAX_BODY_BYTES))
        if size >= _MAX_BODY_BYTES:
            return Response(status_code=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)

        try:
            key = fleet.signer_of(request.headers)
            if call == CONNECTED:
                self._admission.check_observer(key)
                return JSONResponse(self._connected_sites())
            await self._require_admitted(key, request)
            await request.body()  # The request keeps it, so later reads cannot fail.
            if call == fleet.ACTIVATE:
                return await self._activate(key, request)
            if call == fleet.PULL:
                return await self._pull(key, request)
            return await self._forward(key, call, request)
        except PermissionError as reason:
            return PlainTextResponse(str(reason), HTTPStatus.FORBIDDEN)
        except (ClientDisconnect, httpx.HTTPError, asyncio.CancelledError):
            # A call is cancelled when the gate shuts down.
            return Response(status_code=LINK_IS_DOWN)

    async def _require_admitted(self, key: bytes, request: Request) -> None:
        """Raise `PermissionError` unless the key is admitted. A revoked key's node is deactivated.

        The SuperLink would otherwise take the node for alive, and a run would wait for its replies.
        """
        try:
            self._admission.check_site(key)
        except PermissionError:
            site = self._sites.get(key)
            if site and site.pull:
                site.pull.cancel()
                site.pull = None
                await self._deactivate(key, request)
            raise

    async def _deactivate(self, key: bytes, request: Request) -> bool:
        """Tell the SuperLink that the node with this key has gone. Say whether it knew one."""
        node_id = await asyncio.to_thread(self._node_of, key)
        if node_id is None:
            return False
        await self._forward(key, fleet.DEACTIVATE, request, fleet.deactivation(node_id))
        return True

    def _node_of(self, key: bytes) -> int | None:
        with closing(ControlClient(self._link, self._keys)) as control:
            return control.node_of(key)

    def _connected_sites(self) -> list[str]:
        names = self._admission.names()
        connected = [key for key, site in self._sites.items() if site.is_connected()]
        return sorted({names[key] for key in connected if key in names})

    async def _activate(self, key: bytes, request: Request) -> Response:
        """Let a site connect, whether it is new to the SuperLink or has been restarted."""
        site = self._site(key)
        async with site.activation:
            await site.require_disconnected()
            # The SuperLink takes a killed site for alive, and the server may await its reply. Both
            # must see that it has gone, or the run would wait until its timeout.
            was_registered = await self._deactivate(key, request)
            if was_registered:
                await asyncio.sleep(1.5 * SERVER_HOLD_SECONDS)  # outlasts one pull of the server's
            else:
                await asyncio.to_thread(self._register, key)
            if site.pull and site.pull.done():
                site.pull = None  # The server no longer expects a reply to its message.
            response = await self._forward(key, fleet.ACTIVATE, request)
            site.note_answer(response)
            return response

    def _register(self, key: bytes) -> None:
        with closing(ControlClient(self._link, self._keys)) as control:
            control.register(key, self._admission.name_of(key))

    async def _pull(self, key: bytes, request: Request) -> Response:
        """Answer a pull with the site's next message, or with the last if that did not arrive."""
        site = self._site(key)
        if site.pull is None or _is_spent(site.pull, await request.body()):
            site.pull = asyncio.create_task(self._forward(key, fleet.PULL, request))
        site.open_pulls += 1
        try:
            response = await _unless_disconnected(self._answer_to(site.pull, key, request), request)
        except ClientDisconnect:
            site.answered_at = -math.inf
            raise
        finally:
            site.open_pulls -= 1
        site.note_answer(response)
        return _compressed(response)

    async def _answer_to(
        self, pull: asyncio.Task[Response], key: bytes, request: Request
    ) -> Response:
        """Wait for a pull's response, for as long as the key is admitted."""
        while True:
            await asyncio.wait([pull], timeout=_REVOCATION_POLL_SECONDS)
            await self._require_admitted(key, request)
            if pull.done():
                return pull.result()

    async def _forward(
        self, key: bytes, call: str, request: Request, body: bytes | None = None
    ) -> Response:
        """Make a call of the SuperLink with a request's signature, and by default its body."""
        headers = {name: request.headers.get(name, "") for name in fleet.CALL_HEADERS}
        content = await request.body() if body is None else body
        try:
            response = await self._site(key).link.post(call, content=content, headers=headers)
        except httpx.HTTPError:
            return Response(status_code=LINK_IS_DOWN)
        return Response(response.content, response.status_code)

    def _site(self, key: bytes) -> _Site:
        if key not in self._sites:
            scheme = "https" if self._keys else "http"
            link = httpx.AsyncClient(
                base_url=f"{scheme}://{self._link}{fleet.FLEET_PATH}",
                verify=self._tls,
                limits=httpx.Limits(keepalive_expiry=60),
                timeout=httpx.Timeout(SITE_HOLD_SECONDS + 60, connect=30),
                trust_env=False,
            )
            self._sites[key] = _Site(link)
        return self._sites[key]


def _is_spent(pull: asyncio.Task[Response], next_pull: bytes) -> bool:
    """Say whether a pull has ended, and leaves nothing to deliver again.

    That is so if it failed or was empty, or if the site's next pull names its message as received.
    """
    if not pull.done():
        return False
    response = pull.result()
    has_failed = response.status_code != HTTPStatus.OK
    return has_failed or fleet.is_received(bytes(response.body), next_pull)


def _compressed(response: Response) -> Response:
    """Compress a small message, which is largely text or zeros. A large one is a network's weights.

    Those would hardly shrink, and neither would a site's masked reply.
    """
    if not 0 < len(response.body) <= _MAX_COMPRESSED_BYTES:
        return response
    content = gzip.compress(response.body, compresslevel=1)
    return Response(content, response.status_code, {"content-encoding": "gzip"})


async def _unless_disconnected(work: Awaitable[Response], request: Request) -> Response:
    """Wait for some work, or raise `ClientDisconnect` once the request's client has gone."""
    response = asyncio.ensure_future(work)
    disconnect = asyncio.ensure_future(request.receive())  # all that can follow the body
    try:
        await asyncio.wait([response, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not response.done():
            raise ClientDisconnect
        return response.result()
    finally:
        response.cancel()
        disconnect.cancel()
