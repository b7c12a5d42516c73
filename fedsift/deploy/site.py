"""A site's service: it stays connected to the gate, and gives each message to the ClientApp.

That is always the ClientApp of the fedsift that is installed. The code that comes with a run is
never fetched, and PyTorch and the data are loaded once.
"""

import logging
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from flwr.app import Context, Message, RecordDict

from fedsift.deploy.connection import Connection
from fedsift.deploy.host import site_app
from fedsift.deploy.keys import read_site_key
from fedsift.deploy.manifest import LOOPBACK
from fedsift.runtime.internals.flower import error_reply

log = logging.getLogger(__name__)


@dataclass
class SiteService:
    """The process that keeps one site connected, and answers its messages.

    Attributes:
        gate: The gate's address, as HOST:PORT.
        port: The `HealthPort`.
        keys: The site's keys/ folder, or None to connect without TLS.
        node_config: The site's name, paths and rules. See `deploy.host.Host`.
    """

    gate: str
    port: int
    keys: Path | None
    node_config: dict[str, str]

    def serve(self) -> None:
        """Serve until the process is stopped."""
        if self.keys:
            read_site_key(self.keys)  # Later on, an unreadable key is only logged.
        health = HealthPort(self.port)
        Connection(self.gate, self.keys, health.set_open).serve(self._answer)

    def _answer(self, message: Message) -> Message:
        started = time.monotonic()
        metadata = message.metadata
        context = Context(
            metadata.run_id, metadata.dst_node_id, dict(self.node_config), RecordDict(), {}
        )
        try:
            reply = site_app(message, context)
        except Exception as error:
            log.error("The message is not one of this fedsift's.", exc_info=error)
            reply = error_reply(message, "it serves only messages of its own version of fedsift")

        # The server chose these two texts, so the log takes only their first characters.
        seconds = time.monotonic() - started
        log.info("Round %.9s: %.9s in %.2f s", metadata.group_id, metadata.message_type, seconds)
        return reply


class HealthPort:
    """A port on loopback that is open while the site is well, for whatever supervises the site."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._listener: socket.socket | None = None

    def set_open(self, is_open: bool) -> None:
        """Open the port or close it."""
        if is_open and not self._listener:
            self._listener = socket.create_server((LOOPBACK[0], self._port))
            threading.Thread(target=_hang_up_on_all, args=[self._listener], daemon=True).start()
        elif self._listener and not is_open:
            with suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)  # which ends the wait for a caller
            self._listener.close()
            self._listener = None


def _hang_up_on_all(listener: socket.socket) -> None:
    with suppress(OSError):  # The port has been closed.
        while True:
            caller, _ = listener.accept()
            caller.close()
