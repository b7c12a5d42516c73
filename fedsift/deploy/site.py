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
from pathlib import Path

import httpx
from flwr.app import Error, Message
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode, SubStatus
from flwr.proto.fleet_pb2 import DeactivateNodeRequest
from flwr.proto.runtime_pb2 import AcquireTaskRequest, SendTaskHeartbeatRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

from fedsift.deploy import processes
from fedsift.deploy.keys import site_key
from fedsift.errors import StoreError
from fedsift.messages.waits import shorten_waits
from fedsift.store.files import write_atomically

_POLL_SECONDS = 0.2

log = logging.getLogger(__name__)


@dataclass
class SiteService:
    gate: str
    port: int  # of the SuperNode's runtime API, on loopback
    keys: Path | None
    node_config: dict[str, str]  # see `remote.host.Host`

    def serve(self) -> None:
        """Go on for ever. A SuperNode that ends, as one does that is refused, is started again."""
        shorten_waits()
        pause = 1.0
        while True:
            started = time.monotonic()
            with self._supernode() as supernode, self._client() as client:
                from fedsift.apps import client_app  # which takes as long as the SuperNode's start

                while supernode.poll() is None:
                    if not self._serve_task(client, client_app):
                        time.sleep(_POLL_SECONDS)
            pause = min(2 * pause, 30) if time.monotonic() - started < 20 else 1
            log.warning("The SuperNode has ended, and starts again in %.0f s.", pause)
            time.sleep(pause)

    @contextmanager
    def _supernode(self) -> Iterator["subprocess.Popen[bytes]"]:
        command = ["flower-supernode", f"--superlink={self.gate}", f"--port={self.port}"]
        command += ["--isolation=process"]
        if self.keys:
            self._sign_off(self.keys)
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

    def _sign_off(self, keys: Path) -> None:
        """The SuperLink takes a killed node for alive, and would refuse its key, for a minute."""
        key = site_key(keys)
        signed = [NodeAuthHttpInterceptor(key, key.public_key())]
        with (
            suppress(OSError, ValueError, httpx.HTTPError),
            FleetHttpClient.from_server_address(
                self.gate, False, (keys / "ca.pem").read_bytes(), signed
            ) as fleet,
        ):
            fleet.DeactivateNode(DeactivateNodeRequest(node_id=int(self._id_file.read_text())))

    def _client(self, token: str = "") -> RuntimeHttpClient:
        signed = [RuntimeTokenHttpInterceptor(token)] if token else []
        return RuntimeHttpClient(f"http://127.0.0.1:{self.port}", interceptors=signed, verify=False)

    def _serve_task(self, client: RuntimeHttpClient, app: ClientApp) -> bool:
        """Say whether there was one."""
        try:
            task = client.AcquireTask(
                AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP])
            )
        except httpx.HTTPError:  # the SuperNode is starting, or has ended
            return False
        if not task.token:
            return False
        with self._client(task.token) as own, _heartbeats(own):
            try:
                self._answer(own, app)
            except (httpx.HTTPError, RuntimeError) as error:
                log.warning("A message was lost: %s", error)
        return True

    def _answer(self, client: RuntimeHttpClient, app: ClientApp) -> None:
        started = time.monotonic()
        message, context, _, _ = pull_task_input(client)
        with suppress(StoreError):
            if not self._id_file.exists() or self._id_file.read_text() != str(context.node_id):
                write_atomically(self._id_file, str(context.node_id))
        context.node_config = dict(self.node_config)
        try:
            reply = app(message, context)
        except Exception as error:
            log.error("The message is not one of fedsift's.", exc_info=error)
            reason = Error(
                ErrorCode.CLIENT_APP_RAISED_EXCEPTION, "it serves only fedsift's messages"
            )
            reply = Message(reason, reply_to=message)
        push_message(client, reply, context)
        push_task_output(client, None, SubStatus.COMPLETED, "")
        kind, round = message.metadata.message_type, message.metadata.group_id
        log.info("Round %.9s: %.9s in %.2f s", round, kind, time.monotonic() - started)


@contextmanager
def _heartbeats(client: RuntimeHttpClient) -> Iterator[None]:
    """Without them, the SuperNode gives a long task up."""

    def beat() -> bool:
        with suppress(httpx.HTTPError):
            client.SendTaskHeartbeat(SendTaskHeartbeatRequest())
        return True

    sender = HeartbeatSender(beat)
    sender.start()
    try:
        yield
    finally:
        sender.stop()
