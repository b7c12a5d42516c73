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
from functools import partial
from pathlib import Path

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedsift.client.node import create_client_app
from fedsift.core.errors import one_line
from fedsift.deploy.folder.keys import read_site_key
from fedsift.deploy.folder.manifest import LOOPBACK
from fedsift.deploy.network.connection import Connection
from fedsift.deploy.run.host import serve_site
from fedsift.deploy.run.recording import stage_of
from fedsift.messages import Call, Reply
from fedsift.runtime.internals.flower import error_reply

log = logging.getLogger(__name__)


@dataclass
class SiteService:
    """The process that keeps one site connected, and answers its messages.

    Attributes:
        gate: The gate's address, as HOST:PORT.
        port: The `HealthPort`.
        keys: The site's keys/ folder, or None to connect without TLS.
        node_config: The site's name, paths and rules. See `deploy.run.host.Host`.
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
        app = create_client_app(_serve_and_log)
        Connection(self.gate, self.keys, health.set_open).serve(partial(self._answer, app))

    def _answer(self, app: ClientApp, message: Message) -> Message:
        context = Context(
            run_id=message.metadata.run_id,
            node_id=message.metadata.dst_node_id,
            node_config=dict(self.node_config),
            state=RecordDict(),
            run_config={},
        )
        try:
            return app(message, context)
        except Exception as error:
            log.error("The message is not one of this fedsift's.", exc_info=error)
            return error_reply(message, "it serves only messages of its own version of fedsift")


def _serve_and_log(call: Call, context: Context) -> Reply:
    """Answer a call, and log how long that took."""
    started = time.monotonic()
    reply = serve_site(call, context)
    stage = stage_of(call)
    if stage:
        is_in_round = stage == "training" and call.round
        when = f"Round {call.round:d}" if is_in_round else stage.capitalize()
        # The server has chosen the task's name, so the log takes only its start.
        task_name = one_line(call.task, max_length=40)
        log.info("%s: %s in %.2f s", when, task_name, time.monotonic() - started)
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
