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
from fedsift.deploy.keys import site_key
from fedsift.runtime.internals.flower import shorten_waits
from fedsift.runtime.internals.supernode import (
    SUPERNODE,
    error_reply,
    runtime_client,
    serve_one,
    sign_off,
)
from fedsift.store.files import write_atomically

_POLL_SECONDS = 0.2

log = logging.getLogger(__name__)


@dataclass
class SiteService:
    gate: str
    port: int  # of the SuperNode's runtime API, on loopback
    keys: Path | None
    node_config: dict[str, str]  # see `deploy.host.Host`

    def serve(self) -> None:
        """Go on for ever. A SuperNode that ends, as one does that is refused, is started again."""
        shorten_waits()
        pause = 1.0
        while True:
            started = time.monotonic()
            with self._supernode() as supernode, runtime_client(self.port) as client:
                from fedsift.deploy.host import site_app  # as slow as the SuperNode's start

                while supernode.poll() is None:
                    if not serve_one(client, self.port, partial(self._answer, site_app)):
                        time.sleep(_POLL_SECONDS)
            pause = min(2 * pause, 30) if time.monotonic() - started < 20 else 1
            log.warning("The SuperNode has ended, and starts again in %.0f s.", pause)
            time.sleep(pause)

    @contextmanager
    def _supernode(self) -> Iterator["subprocess.Popen[bytes]"]:
        command = [*SUPERNODE, f"--superlink={self.gate}", f"--port={self.port}"]
        command += ["--isolation=process"]
        if self.keys:
            with suppress(OSError, ValueError, httpx.HTTPError):  # the node before it, if any
                authority, node = (self.keys / "ca.pem").read_bytes(), self._id_file.read_text()
                sign_off(self.gate, authority, site_key(self.keys), int(node))
            command += [f"--root-certificates={self.keys / 'ca.pem'}"]
            command += [f"--auth-supernode-private-key={self.keys / 'node.key'}"]
        supernode = processes.start(command if self.keys else [*command, "--insecure"])
        try:
            yield supernode
        finally:
            processes.stop([supernode], 2)

    @property
    def _id_file(self) -> Path:
        return Path(self.node_config["folder"], "runs", ".node")

    def _answer(self, app: ClientApp, message: Message, context: Context) -> Message:
        started = time.monotonic()
        with suppress(StoreError):
            if not self._id_file.exists() or self._id_file.read_text() != str(context.node_id):
                write_atomically(self._id_file, str(context.node_id))
        context.node_config = dict(self.node_config)
        try:
            reply = app(message, context)
        except Exception as error:
            log.error("The message is not one of this fedsift's.", exc_info=error)
            reply = error_reply(message, "it serves only messages of its own version of fedsift")
        kind, round = message.metadata.message_type, message.metadata.group_id
        log.info("Round %.9s: %.9s in %.2f s", round, kind, time.monotonic() - started)
        return reply
