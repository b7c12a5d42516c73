"""A site's service: a SuperNode, and beside it the ClientApp of the fedsift that is installed.

Left to itself, a SuperNode starts a process for each message, and runs whatever code the server
sends. Here it only carries messages. The code that comes with a run is never unpacked, and
PyTorch and the data are loaded once.
"""

import logging
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx
from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedsift.core.errors import StoreError
from fedsift.deploy import processes
from fedsift.deploy.keys import read_site_key
from fedsift.runtime.internals.flower import shorten_waits
from fedsift.runtime.internals.supernode import (
    SUPERNODE_COMMAND,
    deactivate_node,
    error_reply,
    runtime_client,
    serve_one_message,
)
from fedsift.store.files import write_atomically

_POLL_SECONDS = 0.2
_STOP_SECONDS = 2
_SHORT_LIFE_SECONDS = 20  # A SuperNode that ends sooner doubles the pause before the next.
_MAX_PAUSE_SECONDS = 30

log = logging.getLogger(__name__)


@dataclass
class SiteService:
    """The process that keeps one site connected, and answers its messages.

    Attributes:
        gate: The gate's address, as HOST:PORT.
        port: The port of the SuperNode's runtime API, on loopback.
        keys: The site's keys/ folder, or None to connect without TLS.
        node_config: The site's name, paths and rules. See `deploy.host.Host`.
    """

    gate: str
    port: int
    keys: Path | None
    node_config: dict[str, str]

    def serve(self) -> None:
        """Serve for ever. A SuperNode that ends, as one does that is refused, is started again."""
        shorten_waits()
        pause = 1.0
        while True:
            started = time.monotonic()
            self._serve_until_supernode_ends()
            if time.monotonic() - started < _SHORT_LIFE_SECONDS:
                pause = min(2 * pause, _MAX_PAUSE_SECONDS)
            else:
                pause = 1
            log.warning("The SuperNode has ended, and starts again in %.0f s.", pause)
            time.sleep(pause)

    def _serve_until_supernode_ends(self) -> None:
        with self._run_supernode() as supernode, runtime_client(self.port) as client:
            # This import is as slow as the SuperNode's start, so the two overlap.
            from fedsift.deploy.host import site_app

            answer = partial(self._answer, site_app)
            while supernode.poll() is None:
                had_message = serve_one_message(client, self.port, answer)
                if not had_message:
                    time.sleep(_POLL_SECONDS)

    @contextmanager
    def _run_supernode(self) -> Iterator["subprocess.Popen[bytes]"]:
        command = [
            *SUPERNODE_COMMAND,
            f"--superlink={self.gate}",
            f"--port={self.port}",
            "--isolation=process",  # It leaves the messages to another process: this one.
        ]
        if self.keys:
            self._deactivate_previous_node(self.keys)
            command.append(f"--root-certificates={self.keys / 'ca.pem'}")
            command.append(f"--auth-supernode-private-key={self.keys / 'node.key'}")
        else:
            command.append("--insecure")

        supernode = processes.start(command)
        try:
            yield supernode
        finally:
            processes.stop([supernode], _STOP_SECONDS)

    def _deactivate_previous_node(self, keys: Path) -> None:
        """Free the site's key at the SuperLink, in case the last SuperNode was killed."""
        with suppress(OSError, ValueError, httpx.HTTPError):  # There may have been none.
            authority = (keys / "ca.pem").read_bytes()
            node_id = self._node_id_path.read_text()
            deactivate_node(self.gate, authority, read_site_key(keys), int(node_id))

    @property
    def _node_id_path(self) -> Path:
        return Path(self.node_config["folder"], "runs", ".node")

    def _store_node_id(self, node_id: int) -> None:
        """Keep the id for `_deactivate_previous_node`. Without it, a restart is only slower."""
        path = self._node_id_path
        with suppress(StoreError):
            if not path.exists() or path.read_text() != str(node_id):
                write_atomically(path, str(node_id))

    def _answer(self, app: ClientApp, message: Message, context: Context) -> Message:
        started = time.monotonic()
        self._store_node_id(context.node_id)
        context.node_config = dict(self.node_config)
        try:
            reply = app(message, context)
        except Exception as error:
            log.error("The message is not one of this fedsift's.", exc_info=error)
            reply = error_reply(message, "it serves only messages of its own version of fedsift")

        # The server chose these two texts, so the log takes only their first characters.
        round_name = message.metadata.group_id
        message_type = message.metadata.message_type
        log.info("Round %.9s: %.9s in %.2f s", round_name, message_type, time.monotonic() - started)
        return reply
