"""Signed calls to the gate, and plain words for why one has failed."""

import json
import socket
import ssl
import urllib.request
from collections.abc import Iterator
from contextlib import closing
from http import HTTPStatus
from pathlib import Path

import httpx

from fedsift.core.errors import InputError, RunError, one_line
from fedsift.deploy.folder.keys import (
    SERVER_KEY,
    PrivateKey,
    generate_key,
    read_server_key,
    read_site_key,
)
from fedsift.deploy.folder.manifest import LOOPBACK
from fedsift.runtime.internals import fleet

CONNECTED = "connected-sites"  # the gate's own call, beside those of the fleet API
LINK_IS_DOWN = HTTPStatus.BAD_GATEWAY  # the gate's answer while it cannot reach the SuperLink

# A pull is held open for 20 seconds. A connection that cannot be made is soon tried afresh, as TCP
# would wait ever longer, and so miss the end of an outage.
_TIMEOUT = httpx.Timeout(30, connect=5)
_KEEP_ALIVE_SECONDS = 60
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")  # as versions of OpenSSL call it


class ConnectionProblem(RunError):
    """A call to the gate has failed. Its text names the address and the cause.

    Attributes:
        server_is_down: Whether the server's services are not running, as between two runs.
        is_transient: Whether the same call may work later. If not, the site must connect anew.
    """

    def __init__(self, text: str, server_is_down: bool = False, is_transient: bool = False) -> None:
        super().__init__(text)
        self.server_is_down = server_is_down
        self.is_transient = is_transient or server_is_down


class GateClient:
    """A pool of connections to the gate, which several threads may use.

    Args:
        address: The gate's HOST:PORT.
        keys: The keys/ folder of a site or of the server. With None, the client uses no TLS, and
            signs with a new key.

    Attributes:
        key: The private key with which it signs.
    """

    def __init__(self, address: str, keys: Path | None) -> None:
        self.key = _signing_key(keys) if keys else generate_key()
        self._address = address
        self._url = httpx.URL(f"{'https' if keys else 'http'}://{address}{fleet.FLEET_PATH}")
        self._proxy = _proxy_for(self._url)
        self._client = httpx.Client(
            verify=_trusting(keys / "ca.pem") if keys else False,
            proxy=self._proxy,
            trust_env=False,
            timeout=_TIMEOUT,
            limits=httpx.Limits(keepalive_expiry=_KEEP_ALIVE_SECONDS),
        )
        self._client.headers.clear()  # The gate needs none of httpx's default headers.

    def close(self) -> None:
        """Close the connections."""
        self._client.close()

    def post(self, call: str, body: bytes, timeout: httpx.Timeout | float = _TIMEOUT) -> bytes:
        """Make a call, and return the body of its response, or raise `ConnectionProblem`."""
        headers = fleet.signed_headers(self.key)
        try:
            response = self._client.post(
                self._url.join(call), content=body, headers=headers, timeout=timeout
            )
        except httpx.HTTPError as error:
            raise self._explain_error(error) from None
        if response.status_code != HTTPStatus.OK:
            raise self._explain_status(response)
        return response.content

    def _explain_status(self, response: httpx.Response) -> ConnectionProblem:
        server = f"The server at {self._address}"
        if response.status_code == LINK_IS_DOWN:
            return ConnectionProblem(f"{server} is starting or stopping.", server_is_down=True)
        if response.status_code == HTTPStatus.UNAUTHORIZED:  # The SuperLink forgets at a restart.
            return ConnectionProblem(f"{server} no longer knows this site, as after a restart.")
        if response.status_code == HTTPStatus.NOT_FOUND:
            return ConnectionProblem(
                f"{server} is not a gate of this version of fedsift. Check the host and the port."
            )
        if response.status_code == HTTPStatus.FORBIDDEN:
            return ConnectionProblem(f"{server} refuses: {one_line(response.text)}.")
        return ConnectionProblem(
            f"{server} answers with the error {response.status_code}: {one_line(response.text)}",
            is_transient=response.is_server_error,
        )

    def _explain_error(self, error: httpx.HTTPError) -> ConnectionProblem:
        server = f"The server at {self._address}"
        route = f" through the proxy {self._proxy.netloc.decode()}" if self._proxy else ""
        reason = str(error) or type(error).__name__
        for cause in _causes(error):
            if isinstance(cause, ssl.SSLCertVerificationError):
                return ConnectionProblem(
                    f"{server} has a certificate that this folder does not trust "
                    f"({cause.verify_message.rstrip('.')}). If its operator has run "
                    "`fedsift deploy renew`, take up its roster.txt with `fedsift deploy accept`."
                )
            if isinstance(cause, ConnectionRefusedError) and not self._proxy:
                text = f"{server} is not running: nothing listens there."
                return ConnectionProblem(text, server_is_down=True)
            if isinstance(cause, ssl.SSLError) and cause.reason in _NOT_TLS:
                reason = (
                    "what answers there does not use TLS, so it is not the gate. Check the port"
                )
            if isinstance(cause, socket.gaierror):
                reason = "the host's name is not known"
        if isinstance(error, httpx.TimeoutException):
            reason = "no answer came in time. The line may be down, or a firewall may be in the way"
        return ConnectionProblem(f"{server} cannot be reached{route}: {reason}.", is_transient=True)


def connected_sites(address: str, keys: Path) -> list[str]:
    """Ask the gate which sites are connected, and return their sorted names.

    Args:
        address: The gate's HOST:PORT.
        keys: The keys/ folder of a site, or that of the server.

    Raises:
        ConnectionProblem: If the gate cannot be reached, or refuses.
    """
    with closing(GateClient(address, keys)) as client:
        names = json.loads(client.post(CONNECTED, b"", timeout=5))
    return [one_line(str(name)) for name in names]


def _signing_key(keys: Path) -> PrivateKey:
    """Return the server's key from the server's folder, and else the site's."""
    if (keys / SERVER_KEY).exists():
        return read_server_key(keys)
    return read_site_key(keys)


def _trusting(authority: Path) -> ssl.SSLContext:
    """Return the TLS settings that trust only the authorities in a file."""
    try:
        return ssl.create_default_context(cafile=authority)
    except OSError as error:
        raise InputError(f"{authority} is not a readable certificate ({error}).") from None


def _proxy_for(url: httpx.URL) -> httpx.URL | None:
    """Return the proxy that the environment names for an address. Loopback never has one."""
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or url.host in LOOPBACK or urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    return httpx.URL(proxy if "://" in proxy else f"http://{proxy}")


def _causes(error: BaseException) -> Iterator[BaseException]:
    """Yield an error, the one that led to it, and so on."""
    cause: BaseException | None = error
    while cause:
        yield cause
        cause = cause.__cause__ or cause.__context__
